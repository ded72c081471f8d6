"""Replaces composites by the primitives that they stand for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from parcomp.analysis.graph import Graph
from parcomp.dialects.nn.base import Composite
from parcomp.ir.attributes import Value
from parcomp.ir.builder import Builder
from parcomp.ir.flattening import flatten
from parcomp.ir.function import Function, Result
from parcomp.ir.op import Body, Op, Signature
from parcomp.ir.rewriting import Rewriter
from parcomp.ir.template import Template, trace
from parcomp.passes.base import Pass
from parcomp.passes.control_flow import InlinePass
from parcomp.passes.training.expansion import expand
from parcomp.sharding.spec import Dims


@lru_cache(maxsize=1 << 12)
def expansion(signature: Signature, buffers: Dims = ()) -> Template:
    """The op's results, then the next value of each slot in `buffers` that the op advances.

    The latest values of those slots are further inputs, as another op may have advanced them.
    """
    kind: Any = signature.kind
    arity = len(signature.operands)

    def build(b: Builder, *inputs: Value) -> list[Value | None]:
        results = signature.results_of(kind.decompose(b, *inputs[:arity], **signature.attrs))
        latest = dict(enumerate(inputs[:arity])) | dict(zip(buffers, inputs[arity:]))
        updates = kind.updates(b, *latest.values(), **signature.attrs) if buffers else {}
        return [*results, *map(updates.get, buffers)]

    return trace([*signature.operands, *(signature.operands[slot] for slot in buffers)], build)


def _has_composites(function: Function) -> bool:
    return any(isinstance(op, Composite) for op in function.walk())


def _advances_buffers(op: Op) -> bool:
    return any(getattr(inner, "updates", None) for inner in op.body.walk())


class _Decomposer:
    def __init__(self, function: Function, training: bool) -> None:
        self.graph = Graph(function)
        updated = {result.updates for result in function.results}
        buffers = {n for n, argument in enumerate(function.arguments) if argument.role == "buffer"}
        self.advancing = buffers - updated if training else set()
        self.latest: dict[int, Value] = {}
        """The next value of each buffer that an op has advanced."""

    def rewrite(self, body: Body) -> Rewriter:
        rewriter = Rewriter(body)
        for op in body.ops:
            if isinstance(op, Composite):
                self._expand(rewriter, op)
            else:
                rewriter.copy(op, self.rewrite)
        return rewriter

    def _expand(self, rewriter: Rewriter, op: Composite) -> None:
        graph, latest, node = self.graph, self.latest, self.graph.node_of(op.result)
        nodes, operands = graph.operands[node], rewriter.operands(op)
        slots = tuple(s for s, n in enumerate(nodes) if n in self.advancing and op.updates)
        boundary = None
        if graph.placements[node]:
            needed, given = graph.boundary(node)
            held = [needed[slot] for slot in slots]
            boundary = [*needed, *held], [*given, *held]
        rewriter.b.location = op.location
        inputs = [*operands, *(latest.get(nodes[slot], operands[slot]) for slot in slots)]
        template = expansion(op.signature, slots)
        made: list[Any] = expand(
            rewriter.b,
            template,
            inputs,
            op.label,
            op.origin,
            op.phase,
            boundary,
            graph.devices,
            recompute=op.attribute("recompute", False),
        )
        rewriter.define(op, *made[: len(op.results)])
        for slot, advanced in zip(slots, made[len(op.results) :]):
            if advanced is not None:
                latest[nodes[slot]] = advanced


def decompose(function: Function, training: bool) -> None:
    module = function.module
    while _has_composites(function):
        if training and any(op.has_body and _advances_buffers(op) for op in function.ops):
            flatten(function, unrolls=_advances_buffers)
            function = Function(module)
        decomposer = _Decomposer(function, training)
        rewriter, latest = decomposer.rewrite(function), decomposer.latest
        results = [*function.results, *(Result(updates=node) for node in latest)]
        function.replace(rewriter.b, [*rewriter.outputs, *latest.values()], results=results)
        function = Function(module)


@dataclass(frozen=True)
class DecomposePass(Pass):
    """Replaces each composite by primitives, which inherit its placement if it has one.

    When training, the buffers that an op advances, such as batch norm's running statistics,
    become further results. A loop that holds such an op is then unrolled.
    """

    name = "decompose"

    train: bool = False

    @property
    def changes_meaning(self) -> bool:
        return self.train

    def is_needed(self, function: Function) -> bool:
        return _has_composites(function)

    def prerequisites(self) -> Sequence[Pass]:
        return (InlinePass(),)

    def transform(self, function: Function) -> None:
        decompose(function, self.train)
