"""Replaces composites by the primitives that they stand for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from parcomp.analysis.graph import Graph
from parcomp.api.options import default_of
from parcomp.dialects.nn.attention import AttentionForwardOp, AttentionOp
from parcomp.dialects.nn.base import Composite, Fused
from parcomp.ir.attributes import Value
from parcomp.ir.builder import Builder
from parcomp.ir.flattening import flatten
from parcomp.ir.function import Function, Result
from parcomp.ir.memory_record import OPENED
from parcomp.ir.op import Body, Op, Signature, signature_of
from parcomp.ir.rewriting import Rewriter
from parcomp.ir.template import Template, trace
from parcomp.passes.base import Pass
from parcomp.passes.control_flow import InlinePass
from parcomp.passes.training.expansion import expand
from parcomp.passes.training.opening import is_opened, names_opened_step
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


def _is_decomposed(op: Op, training: bool, opened: bool) -> bool:
    if isinstance(op, Fused):
        return opened or (training and op.vjp is None)
    return isinstance(op, Composite)


def _gains_log_sum(op: Op, training: bool, opened: bool) -> bool:
    return training and not opened and isinstance(op, AttentionOp)


def _has_work(function: Function, training: bool, opened: bool) -> bool:
    return any(
        _is_decomposed(op, training, opened) or _gains_log_sum(op, training, opened)
        for op in function.find(Composite | Fused | AttentionOp)
    )


def _advances_buffers(op: Op) -> bool:
    return any(getattr(inner, "updates", None) for inner in op.body.walk())


def _add_log_sum(rewriter: Rewriter, op: Op) -> None:
    """The two rules have the same factors, so a pin or a placement carries over."""
    signature = signature_of(AttentionForwardOp, op.signature.operands, op.signature.attrs)
    rewriter.b.location = op.location
    rewriter.define(op, rewriter.b.emit_op(signature, rewriter.operands(op), op.attributes).result)


class _Decomposer:
    def __init__(self, function: Function, training: bool, opened: bool) -> None:
        self.graph, self.training, self.opened = Graph(function), training, opened
        updated = {result.updates for result in function.results}
        buffers = {n for n, argument in enumerate(function.arguments) if argument.role == "buffer"}
        self.advancing = buffers - updated if training else set()
        self.latest: dict[int, Value] = {}
        """The next value of each buffer that an op has advanced."""

    def rewrite(self, body: Body) -> Rewriter:
        rewriter = Rewriter(body)
        for op in body.ops:
            if _is_decomposed(op, self.training, self.opened):
                self._expand(rewriter, op)
            elif _gains_log_sum(op, self.training, self.opened):
                _add_log_sum(rewriter, op)
            else:
                rewriter.copy(op, self.rewrite)
        return rewriter

    def _expand(self, rewriter: Rewriter, op: Any) -> None:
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
            chunk=op.attribute("chunk"),
        )
        rewriter.define(op, *made[: len(op.results)])
        for slot, advanced in zip(slots, made[len(op.results) :]):
            if advanced is not None:
                latest[nodes[slot]] = advanced


def decompose(function: Function, training: bool, opened: bool = False) -> None:
    module = function.module
    while _has_work(function, training, opened):
        if training and any(op.has_body and _advances_buffers(op) for op in function.ops):
            flatten(function, unrolls=_advances_buffers)
            function = Function(module)
        decomposer = _Decomposer(function, training, opened)
        rewriter, latest = decomposer.rewrite(function), decomposer.latest
        results = [*function.results, *(Result(updates=node) for node in latest)]
        function.replace(rewriter.b, [*rewriter.outputs, *latest.values()], results=results)
        function = Function(module)


@dataclass(frozen=True)
class DecomposePass(Pass):
    """Replaces each composite by primitives, which inherit its placement if it has one.

    When training, the buffers that an op advances, such as batch norm's running statistics,
    become further results. A loop that holds such an op is then unrolled. `nn.attention` becomes
    `nn.attention_forward`, whose second result the backward pass needs.

    Norms and softmaxes stay whole, unless a pin names one of their steps, as `norm$3` does, or
    the plan file was made with such steps.
    """

    name = "decompose"

    train: bool = False
    opened_plan: bool = False
    pins: Mapping[str, Any] = default_of("pins")

    @property
    def changes_meaning(self) -> bool:
        return self.train

    def _opens(self, function: Function) -> bool:
        return self.opened_plan or is_opened(function) or names_opened_step(function, self.pins)

    def is_needed(self, function: Function) -> bool:
        opened = self._opens(function)
        if opened and self.train and not is_opened(function):
            return True
        return _has_work(function, self.train, opened)

    def prerequisites(self) -> Sequence[Pass]:
        return (InlinePass(),)

    def transform(self, function: Function) -> None:
        opened = self._opens(function)
        if opened and (self.train or any(isinstance(op, Fused) for op in function.walk())):
            function.set(OPENED, True)
        decompose(function, self.train, opened)
