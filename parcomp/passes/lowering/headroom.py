"""The memory that a schedule may take beyond the program as it was written."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence

from parcomp.analysis.liveness import buffers
from parcomp.dialects.dist import DistOp, is_collective
from parcomp.ir.function import Function
from parcomp.ir.op import Op

_BUFFERS_IN_FLIGHT = 4
"""The peak may rise by this many of the largest collective's buffers, if the limit allows it. More
would only let a queue grow in front of a link that is busy anyway."""


class Headroom:
    """An op that moves up holds its results for longer, and one that ends late its operands.

    Without a memory limit nothing says what there is to spare, so the peak stays as it is.
    """

    def __init__(self, function: Function, memory_limit: int | None) -> None:
        self._buffers = buffers(function)
        self._held = self._buffers.profile()
        self._times = dict(zip(function.walk(), itertools.count(1)))
        self._readers: Counter[int] = Counter()
        """For each buffer, how many unfinished ops keep it."""
        self._kept_bytes = 0.0
        self.peak = self.ceiling = float(self._held.max())
        if memory_limit:
            moved = (op.signature.tensors for op in function.find(DistOp) if is_collective(op))
            largest = max([spec.nbytes for specs in moved for spec in specs], default=0)
            self.ceiling = min(self.peak + _BUFFERS_IN_FLIGHT * largest, memory_limit)

    def held_during(self, op: Op) -> float:
        time = self._times[op]
        if op.has_body:
            inner = sum(1 for _ in op.body.walk())
            return self._held[time : time + inner + 1].max() + self._kept_bytes
        return self._held[time] + self._kept_bytes

    def move_up(self, ops: Sequence[Op], before: Op) -> bool:
        """Makes room for the results of those ops that stood later, unless there is none."""
        now = self._times[before]
        later = [op for op in ops if self._times[op] > now]
        if not later:
            return True
        sizes = [sum([spec.nbytes for spec in op.signature.specs]) for op in later]
        last = max(self._times[op] for op in later)
        most = max(self._held[now:last].max(), self.held_during(before))
        if most + sum(sizes) > self.ceiling:
            return False
        for op, size in zip(later, sizes):
            self._held[now : self._times[op]] += size
        return True

    def _kept_by(self, op: Op) -> set[int]:
        """The buffers that the op reads, but for those that stay to the end anyway. Its own count
        too if nothing reads them, as the profile has those only where the op stood."""
        _, _, lasts, end, buffer_of = self._buffers
        unread = [result for result in op.results if result.first_use is None]
        kept = {buffer_of[id(value)] for value in (*op.inputs, *unread)}
        return {buffer for buffer in kept if lasts[buffer] < end}

    def keep_operands(self, op: Op) -> None:
        for buffer in self._kept_by(op):
            self._readers[buffer] += 1
            if self._readers[buffer] == 1:
                self._kept_bytes += self._buffers.sizes[buffer]

    def release_operands(self, op: Op) -> None:
        for buffer in self._kept_by(op):
            self._readers[buffer] -= 1
            if not self._readers[buffer]:
                self._kept_bytes -= self._buffers.sizes[buffer]
