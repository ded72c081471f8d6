"""Lets collectives travel while the ops after them run."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field

from xdsl.ir import Operation

from parcomp.analysis.liveness import buffers, is_view
from parcomp.dialects.dist import DistOp, ExchangeOp, WaitOp, is_collective
from parcomp.ir.function import Function
from parcomp.ir.op import Body, Op
from parcomp.sharding.layout import Axes, Layout, as_set

_UNPACKING = {
    f"nn.{name}" for name in ("slice", "concat", "pad", "cast", "add", "mul", "div", "select")
}
"""With views, these cut a bucket up and scale its gradients, which is no reason to wait for it."""


def _group_of(collective: Op) -> Axes:
    attrs = collective.signature.attrs
    if isinstance(collective, ExchangeOp):
        return as_set(Layout(attrs["source"]).axes)
    return attrs["over"]


def _computes(op: Op) -> bool:
    """Whether a collective can hide behind the op."""
    return op.has_body or (bool(op.inputs) and not isinstance(op, DistOp) and not is_view(op))


@dataclass(eq=False)
class _Transfer:
    """A collective that has started and is not yet awaited."""

    collective: Op
    work_before: int
    """How many ops had computed when it started."""
    unpacking: list[Op] = field(default_factory=list)
    """The ops that are put off until it has arrived."""
    held: dict[int, float] = field(default_factory=dict)
    """The bytes of each buffer that may live longer for it."""


class _Memory:
    """The program's memory before any wait was placed, and a clock that follows `walk`."""

    def __init__(self, function: Function) -> None:
        self.buffers = buffers(function)
        self.held: list[float] = self.buffers.profile().tolist()
        self.clock = itertools.count(1)

    def freed_operands(self, op: Op) -> dict[int, float]:
        """The bytes of each buffer that the op reads, but for those that stay to the end."""
        sizes, _, lasts, end, buffer_of = self.buffers
        read = [buffer_of[id(operand)] for operand in op.inputs]
        return {buffer: sizes[buffer] for buffer in read if lasts[buffer] < end}


class _Scheduler:
    """Places the waits of one body, so that no more than `most_bytes` are held for their sake."""

    def __init__(self, body: Body, memory: _Memory, most_bytes: float) -> None:
        self.body, self.memory, self.most_bytes = body, memory, most_bytes
        self.in_flight: dict[_Transfer, None] = {}
        """The oldest first. All use one group."""
        self.arriving: dict[int, _Transfer] = {}
        self.extra_bytes = 0.0
        self.work = 0

    def run(self) -> None:
        for op in self.body.ops:
            now = next(self.memory.clock)
            if op.has_body:
                self._visit_loop(op, now)
            elif self.in_flight or is_collective(op):
                self._visit(op, now)
        self._finish_all(self.body.block.last_op)

    def _visit(self, op: Op, now: int) -> None:
        needed = self._needed_by(op)
        if len(needed) == 1 and self._only_unpacks(op):
            (transfer,) = needed
            self._make_room(op, self.memory.held[now] + self._newly_held(transfer, op))
            if transfer in self.in_flight:
                transfer.unpacking.append(op)
                self._put_off(transfer, op)
                return
        self._prepare(op, {_group_of(op)} if is_collective(op) else set(), self.memory.held[now])
        if is_collective(op):
            transfer = _Transfer(op, self.work)
            self.in_flight[transfer] = None
            self._put_off(transfer, op)
        elif _computes(op):
            self.work += 1

    def _visit_loop(self, loop: Op, now: int) -> None:
        inner = list(loop.body.walk())
        groups = {_group_of(op) for op in inner if is_collective(op)}
        self._prepare(loop, groups, max(self.memory.held[now : now + len(inner) + 1]))
        _Scheduler(loop.body, self.memory, self.most_bytes - self.extra_bytes).run()
        self.work += 1

    def _prepare(self, op: Op, groups: set[Axes], held_bytes: float) -> None:
        """Awaits what the op needs: its operands, its process groups, and its memory."""
        for transfer in self._needed_by(op):
            self._finish(transfer, op)
        oldest = next(iter(self.in_flight), None)
        if oldest and not groups <= {_group_of(oldest.collective)}:
            # Torch asks that one group's collectives be awaited before another group is used.
            self._finish_all(op)
        self._make_room(op, held_bytes)

    def _needed_by(self, op: Op) -> list[_Transfer]:
        arriving = self.arriving
        return list({arriving[id(x)]: None for x in op.inputs if id(x) in arriving})

    def _only_unpacks(self, op: Op) -> bool:
        if op.name not in _UNPACKING and not is_view(op):
            return False
        others = [x.owner for x in op.inputs if id(x) not in self.arriving]
        return all([isinstance(maker, Op) and not maker.inputs for maker in others])

    def _newly_held(self, transfer: _Transfer, op: Op) -> float:
        read = self.memory.freed_operands(op)
        return sum([size for buffer, size in read.items() if buffer not in transfer.held])

    def _put_off(self, transfer: _Transfer, op: Op) -> None:
        self.extra_bytes += self._newly_held(transfer, op)
        transfer.held.update(self.memory.freed_operands(op))
        self.arriving[id(op.result)] = transfer

    def _make_room(self, op: Op, held_bytes: float) -> None:
        while self.in_flight and held_bytes + self.extra_bytes > self.most_bytes:
            self._finish(next(iter(self.in_flight)), op)

    def _finish_all(self, before: Operation | None) -> None:
        assert before is not None
        for transfer in list(self.in_flight):
            self._finish(transfer, before)

    def _finish(self, transfer: _Transfer, before: Operation) -> None:
        collective, block = transfer.collective, self.body.block
        del self.in_flight[transfer]
        self.extra_bytes -= sum(transfer.held.values())
        for op in (collective, *transfer.unpacking):
            del self.arriving[id(op.result)]
        if transfer.work_before == self.work:
            return
        collective.set_attribute("async", True)
        started = collective.result
        wait = WaitOp.serving(collective, [started])
        started.replace_uses_with_if(wait.result, lambda use: use.operation is not wait)
        buffer_of = self.memory.buffers.of_value
        buffer_of[id(wait.result)] = buffer_of[id(started)]
        for op in transfer.unpacking:
            op.detach()
        block.insert_ops_before([wait, *transfer.unpacking], before)


def place_waits(function: Function, memory_limit: int | None) -> None:
    """Makes each collective that has something to overlap `async`, and awaits it late."""
    memory = _Memory(function)
    peak = max(memory.held)
    _Scheduler(function, memory, min(peak, memory_limit or peak)).run()
