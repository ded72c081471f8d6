"""What a device holds when its memory is fullest."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from parcomp.analysis.liveness import buffers
from parcomp.analysis.tensor_kinds import (
    ACTIVATIONS,
    BUFFERS,
    TENSOR_KINDS,
    WEIGHTS,
    TensorKinds,
)
from parcomp.dialects.control import ScanOp
from parcomp.ir.attributes import Value, spec_of
from parcomp.ir.function import Function
from parcomp.ir.op import Body, Op
from parcomp.sharding.spec import Spec


class Held(NamedTuple):
    kind: str
    node: int | None
    """The value of the single-device program that it is a shard or a copy of."""
    local: Spec
    bytes: int


class _Source(NamedTuple):
    kind: str
    node: int | None


_CONSTANT = _Source(BUFFERS, None)


class _Tracer:
    """Follows each value of a per-device program back to the single-device one, by the names of
    ops. What lowering added has no name, and stands for its operand."""

    def __init__(self, kinds: TensorKinds, lowered: Function) -> None:
        graph = kinds.graph
        self._kinds = kinds.of_node
        self._nodes = {graph.name(node): node for node in graph.computed}
        self.sources: dict[Value, _Source] = {
            value: _Source(self._kinds[node], node) for node, value in enumerate(lowered.inputs)
        }
        self._trace(lowered)

    def _trace(self, body: Body) -> None:
        for op in body.ops:
            if isinstance(op, ScanOp):
                self._trace_loop(op)
            elif op.declared_by != "rule" and len(op.inputs) == len(op.results):
                for operand, result in zip(op.inputs, op.results):
                    self.sources[result] = self._source(op, [operand])
            else:
                self.sources.update(dict.fromkeys(op.results, self._source(op, op.inputs)))

    def _source(self, op: Op, operands: Iterable[Value]) -> _Source:
        read = [self.sources[operand] for operand in operands]
        first = next((source for source in read if source.node is not None), _CONSTANT)
        if op.name == "dist.all_gather":
            return first._replace(kind=BUFFERS)
        node = self._nodes.get(op.label)
        if node is None:
            return first
        if self._kinds[node] == WEIGHTS and first.kind == BUFFERS and first.node is not None:
            return _Source(BUFFERS if self._kinds[first.node] == WEIGHTS else WEIGHTS, node)
        return _Source(self._kinds[node], node)

    def _trace_loop(self, op: ScanOp) -> None:
        sources, body = self.sources, op.body
        sources.update(zip(body.inputs, [sources[operand] for operand in op.inputs]))
        self._trace(body)
        yielded = [sources[output] for output in body.outputs]
        sources.update(zip(op.results, yielded))
        for start, carry, last in zip(op.inputs[: op.carries], body.inputs, yielded):
            if sources[start].node is None:  # A sum starts from zeros.
                sources[start] = sources[carry] = last


def held_at_peak(kinds: TensorKinds, lowered: Function) -> list[Held]:
    """`lowered` is the per-device program of the graph that `kinds` describes."""
    lives = buffers(lowered)
    peak = int(lives.profile().argmax())
    is_live = ((lives.starts <= peak) & (peak <= lives.lasts)).tolist()
    held: dict[int, Held] = {}
    seen: set[int | None] = set()
    for value, (kind, node) in _Tracer(kinds, lowered).sources.items():
        buffer = lives.of_value.get(id(value))
        if buffer is not None and is_live[buffer] and buffer not in held:
            own = BUFFERS if node in seen else kind  # A second copy serves some collective.
            held[buffer] = Held(own, node, spec_of(value), int(lives.sizes[buffer]))
            seen.add(node)
    return list(held.values())


def held_values(
    kinds: TensorKinds, lowered: Function, values: Iterable[tuple[Value, Spec]]
) -> list[Held]:
    """Some values of the per-device program, each with the type in which it is held."""
    sources = _Tracer(kinds, lowered).sources
    return [Held(*sources[value], spec, spec.nbytes) for value, spec in values]


def bytes_by_kind(held: Iterable[Held], peak: int) -> dict[str, int]:
    """The sizes sum to `peak`. If that is an estimate, its error falls on the passing tensors."""
    sizes = dict.fromkeys(TENSOR_KINDS, 0)
    for tensor in held:
        sizes[tensor.kind] += tensor.bytes
    for kind in (BUFFERS, ACTIVATIONS, *TENSOR_KINDS):
        sizes[kind] = max(sizes[kind] + peak - sum(sizes.values()), 0)
    return sizes
