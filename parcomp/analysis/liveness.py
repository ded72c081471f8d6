"""The memory that a program holds as it runs."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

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


class _Timeline:
    def __init__(self) -> None:
        self.now = 0
        self.sizes: list[int] = []
        self.starts: list[int] = []
        self.lasts: list[int] = []
        self.buffer_of: dict[int, int] = {}

    def make(self, value: Value, start: int) -> None:
        self.buffer_of[id(value)] = len(self.sizes)
        self._allocate(spec_of(value).nbytes, start)

    def _allocate(self, size: int, start: int) -> None:
        self.sizes.append(size)
        self.starts.append(start)
        self.lasts.append(self.now)

    def read(self, values: Sequence[Value]) -> None:
        for value in values:
            self.lasts[self.buffer_of[id(value)]] = self.now

    def share(self, values: Sequence[Value], originals: Sequence[Value]) -> None:
        for value, original in zip(values, originals):
            self.buffer_of[id(value)] = self.buffer_of[id(original)]

    def run(self, body: Body) -> None:
        for op in body.ops:
            self.now += 1
            self.read(values_read(op))
            if isinstance(op, ScanOp):
                self._run_loop(op)
            elif shares_memory(op):
                self.share(op.results, op.inputs)
            else:
                for result, size in zip(op.results, op.signature.result_bytes):
                    self.buffer_of[id(result)] = len(self.sizes)
                    self._allocate(size, self.now)
                if size := working_bytes(op.signature):
                    self._allocate(size, self.now)
        self.read(body.outputs)

    def _run_loop(self, op: ScanOp) -> None:
        """A carried value takes over from its operand, and a stack is filled in place."""
        entry, body = self.now, op.body
        carried, sliced, invariant = op.roles(body.inputs)
        for value in (*carried, *sliced):
            self.make(value, entry + 1)
        self.share(invariant, op.roles(op.inputs).invariant)
        self.run(body)
        self.read(op.inputs[op.carries :])
        for k, result in enumerate(op.results):
            self.make(result, self.now + 1 if k < op.carries else entry)


def buffers(function: Function) -> Buffers:
    """An argument stays throughout, unless a result updates it: then it goes after its last use."""
    timeline = _Timeline()
    for value in function.inputs:
        timeline.make(value, 0)
    timeline.run(function)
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
