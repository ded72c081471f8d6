"""The memory that a program holds as it runs."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from parcomp.dialects.control import ScanOp
from parcomp.ir.attributes import Value, spec_of
from parcomp.ir.function import Function
from parcomp.ir.op import Body


class Lifetimes(NamedTuple):
    """When each value is made and last read. Time 0 is the entry, and `walk` numbers the ops."""

    values: list[Value]
    starts: np.ndarray
    lasts: np.ndarray
    end: int


def profile(starts: np.ndarray, lasts: np.ndarray, sizes: np.ndarray, length: int) -> np.ndarray:
    """The bytes held at each time, when each buffer lives from its start through its last time."""
    changes = np.bincount(starts, sizes, length + 1) - np.bincount(lasts + 1, sizes, length + 1)
    return changes.cumsum()[:length]


class _Timeline:
    def __init__(self) -> None:
        self.now = 0
        self.values: list[Value] = []
        self.starts: list[int] = []
        self.lasts: dict[int, int] = {}

    def make(self, value: Value, start: int) -> None:
        self.values.append(value)
        self.starts.append(start)
        self.lasts[id(value)] = self.now

    def run(self, body: Body) -> None:
        lasts = self.lasts
        for op in body.ops:
            self.now += 1
            for operand in op.inputs:
                lasts[id(operand)] = self.now
            if isinstance(op, ScanOp):
                self._run_loop(op)
            else:
                for result in op.results:
                    self.make(result, self.now)
        for output in body.outputs:
            lasts[id(output)] = self.now

    def _run_loop(self, op: ScanOp) -> None:
        """A carried value takes over from its operand, and a stack is filled in place."""
        entry, body = self.now, op.body
        carried, sliced, _ = op.roles(body.inputs)
        for value in (*carried, *sliced):
            self.make(value, entry + 1)
        self.run(body)
        for operand in op.inputs[op.carries :]:
            self.lasts[id(operand)] = self.now
        for k, result in enumerate(op.results):
            self.make(result, self.now + 1 if k < op.carries else entry)


def lifetimes(function: Function) -> Lifetimes:
    """An argument stays throughout, unless a result updates it: then it goes after its last use."""
    timeline = _Timeline()
    for value in function.inputs:
        timeline.make(value, 0)
    timeline.run(function)
    donated = {result.updates for result in function.results}
    for i, value in enumerate(function.inputs):
        if i not in donated:
            timeline.lasts[id(value)] = timeline.now
    lasts = np.array([timeline.lasts[id(value)] for value in timeline.values], int)
    return Lifetimes(timeline.values, np.array(timeline.starts, int), lasts, timeline.now)


def memory_profile(function: Function) -> np.ndarray:
    """The bytes held on entry, and then while each op of `function.walk()` runs."""
    values, starts, lasts, end = lifetimes(function)
    sizes = np.array([spec_of(value).nbytes for value in values], float)
    return profile(starts, lasts, sizes, end + 1)
