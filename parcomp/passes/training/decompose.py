"""Replaces composites by the primitives that they stand for."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from parcomp.analysis.graph import Graph
from parcomp.dialects.nn.base import Composite
from parcomp.ir.attributes import Value
from parcomp.ir.builder import Builder
from parcomp.ir.function import Function, Result
from parcomp.ir.op import Signature
from parcomp.ir.rewriting import Rewriter
from parcomp.ir.template import Template, trace
from parcomp.passes.base import Pass
from parcomp.passes.training.expansion import expand
from parcomp.sharding.rule import RESULT
from parcomp.sharding.spec import Dims


@lru_cache(maxsize=1 << 12)
def expansion(signature: Signature, buffers: Dims = ()) -> Template:
    """The op's result, then the next value of each slot in `buffers` that the op advances.

    The latest values of those slots are further inputs, as another op may have advanced them.
    """
    kind: Any = signature.kind
    arity = len(signature.operands)

    def build(b: Builder, *inputs: Value) -> list[Value | None]:
        result = kind.decompose(b, *inputs[:arity], **signature.attrs)
        latest = dict(enumerate(inputs[:arity])) | dict(zip(buffers, inputs[arity:]))
        updates = kind.updates(b, *latest.values(), **signature.attrs) if buffers else {}
        return [result, *map(updates.get, buffers)]

    return trace([*signature.operands, *(signature.operands[slot] for slot in buffers)], build)


def decompose(function: Function, training: bool) -> bool:
    """Whether anything changed."""
    if not any(isinstance(op, Composite) for op in function.ops):
        return False
    graph, rewriter = Graph(function), Rewriter(function)
    updated = {result.updates for result in function.results}
    roles = enumerate(argument.role for argument in function.arguments)
    advancing = {n for n, role in roles if training and role == "buffer" and n not in updated}
    latest: dict[int, Value] = {}
    for node, op in enumerate(function.ops, graph.first_op):
        if not isinstance(op, Composite):
            rewriter.copy(op)
            continue
        nodes, operands = graph.operands[node], rewriter.operands(op)
        slots = tuple(s for s, n in enumerate(nodes) if n in advancing and op.updates)
        boundary = None
        if graph.placements[node]:
            layouts = graph.layouts(node)
            held = [layouts[slot] for slot in slots]
            boundary = [*layouts[:RESULT], *held], [layouts[RESULT], *held]
        rewriter.b.location = op.location
        inputs = [*operands, *(latest.get(nodes[slot], operands[slot]) for slot in slots)]
        template = expansion(op.signature, slots)
        result, *updates = expand(
            rewriter.b, template, inputs, op.label, op.origin, op.phase, boundary, graph.devices
        )
        assert result is not None
        rewriter.define(op, result)
        latest.update({nodes[slot]: new for slot, new in zip(slots, updates) if new is not None})
    results = [*function.results, *(Result(updates=node) for node in latest)]
    function.replace(rewriter.b, [*rewriter.outputs, *latest.values()], results=results)
    if any(isinstance(op, Composite) for op in Function(function.module).ops):
        decompose(Function(function.module), training)
    return True


@dataclass(frozen=True)
class DecomposePass(Pass):
    """Replaces each composite by primitives, which inherit its placement if it has one.

    When training, the buffers that an op advances, such as batch norm's running statistics,
    become further results.
    """

    name = "decompose"

    train: bool = False

    @property
    def changes_meaning(self) -> bool:
        return self.train

    def is_needed(self, function: Function) -> bool:
        return any(isinstance(op, Composite) for op in function.ops)

    def transform(self, function: Function) -> None:
        decompose(function, self.train)
