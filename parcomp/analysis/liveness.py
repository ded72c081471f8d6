"""The memory that a program holds as it runs."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from parcomp._native.ops import map_alike
from parcomp._native.timeline import Timeline
from parcomp.dialects import expert_parallel
from parcomp.dialects.control import ScanOp
from parcomp.dialects.dist import MarkerOp, WaitOp
from parcomp.dialects.nn.attention import Attention
from parcomp.ir.attributes import Value, spec_of
from parcomp.ir.function import Function
from parcomp.ir.op import Body, Op, Signature


class Buffers(NamedTuple):
    """When each buffer is made and last read. Time 0 is the entry, and `walk` numbers the ops."""

    sizes: np.ndarray
    starts: np.ndarray
    lasts: np.ndarray
    end: int
    of_value: dict[int, int]
    """The buffer that holds each value, by the value's `id`."""

    def profile(self) -> np.ndarray:
        return profile(self.starts, self.lasts, self.sizes, self.end + 1)


def profile(starts: np.ndarray, lasts: np.ndarray, sizes: np.ndarray, length: int) -> np.ndarray:
    """The bytes held at each time, when each buffer lives from its start through its last time."""
    changes = np.bincount(starts, sizes, length + 1) - np.bincount(lasts + 1, sizes, length + 1)
    return changes.cumsum()[:length]


def is_view(op: Op) -> bool:
    return op.declared_by == "rule" and op.signature.rule.view


def shares_memory(op: Op) -> bool:
    """Whether each result lies in the buffer of the operand at the same position."""
    return isinstance(op, MarkerOp)


@lru_cache(maxsize=1 << 14)
def working_bytes(signature: Signature) -> int:
    """What an engine holds while the op runs, beside its operands and its results."""
    if issubclass(signature.kind, Attention):
        return signature.kind.working_bytes(signature.operands)
    return expert_parallel.working_bytes(signature)


def values_read(op: Op) -> Sequence[Value]:
    """The op's operands, and for a wait also that of its collective."""
    if isinstance(op, WaitOp) and isinstance(collective := op.inputs[0].owner, Op):
        return (*op.inputs, *collective.inputs)
    return op.inputs


def _footprint(op: Op) -> tuple[tuple[int, ...], int] | None:
    if op.has_body or shares_memory(op):
        return None
    return op.signature.result_bytes, working_bytes(op.signature)


def _run(timeline: Timeline, body: Body) -> None:
    def run_other(op: Op) -> None:
        if isinstance(op, ScanOp):
            _run_loop(timeline, op)
        else:
            timeline.read(values_read(op))
            timeline.share(op.results, op.inputs)

    timeline.run(body.ops, map_alike(_footprint, body.ops), run_other)
    timeline.read(body.outputs)


def _run_loop(timeline: Timeline, op: ScanOp) -> None:
    """A carried value takes over from its operand, and a stack is filled in place."""
    entry, body = timeline.now, op.body
    carried, sliced, invariant = op.roles(body.inputs)
    for value in (*carried, *sliced):
        timeline.make(value, spec_of(value).nbytes, entry + 1)
    timeline.share(invariant, op.roles(op.inputs).invariant)
    _run(timeline, body)
    timeline.read(op.inputs[op.carries :])
    for k, (result, size) in enumerate(zip(op.results, op.signature.result_bytes)):
        timeline.make(result, size, timeline.now + 1 if k < op.carries else entry)


def buffers(function: Function) -> Buffers:
    """An argument stays throughout, unless a result updates it: then it goes after its last use."""
    timeline = Timeline()
    for value in function.inputs:
        timeline.make(value, spec_of(value).nbytes, 0)
    _run(timeline, function)
    donated = {result.updates for result in function.results}
    timeline.read([value for i, value in enumerate(function.inputs) if i not in donated])
    return Buffers(
        np.array(timeline.sizes, float),
        np.array(timeline.starts, int),
        np.array(timeline.lasts, int),
        timeline.now,
        timeline.buffer_of,
    )


def memory_profile(function: Function) -> np.ndarray:
    """The bytes held on entry, and then while each op of `function.walk()` runs."""
    return buffers(function).profile()
