"""A list scheduler that lets collectives travel while other ops run.

The ops that compute keep their order. The scheduler follows them with the clocks of `Streams`, and
whenever the link would stand idle it starts the most pressing collective that suits the moment.
"""

from __future__ import annotations

import bisect
import math

from xdsl.ir import Operation

from parcomp._native.ops import relink
from parcomp.cost.prices import Prices
from parcomp.cost.streams import Streams
from parcomp.dialects.dist import WaitOp
from parcomp.ir.function import Function
from parcomp.ir.op import Body, Op
from parcomp.passes.lowering.headroom import Headroom
from parcomp.passes.lowering.slack import Kind, Slack, Traits, group_of, groups_in
from parcomp.sharding.layout import Axes

_MOST_CONSIDERED = 12
"""Only this many of the most pressing collectives are looked at before an op."""
_WINDOWS_AHEAD = 8
_GOOD_ENOUGH = 0.5
"""A collective that outlasts its window starts all the same, if this hides that share of what the
best of the next windows would."""
_PRODUCTS_QUEUED = 4
"""While gathers are to come, the link has a queue for about this many products."""
_SHORT_STALL = 0.3
"""Waiting for the end of one collective may cost this share of what the next can then hide."""


class _Scheduler:
    """Orders one body. Ops are known by their positions, and `cursor` walks over those."""

    def __init__(self, body: Body, traits: Traits, memory: Headroom) -> None:
        self.body, self.traits, self.memory = body, traits, memory
        self.slack = slack = Slack(body, traits)
        self.ops, self.cursor = slack.ops, 0
        self.streams = Streams(overlap=1)
        """Its clocks count seconds of work, into which `Traits` has turned the collectives'."""
        self.order: list[int] = []
        """A collective stands in it twice: where it starts, and where it is awaited."""
        self.is_done = [False] * len(self.ops)
        self.in_flight: dict[int, float] = {}
        """The time at which each ends, the oldest first. All of them use `group`."""
        self.group: Axes = ()
        self.late: dict[int, None] = {}
        """The ops that the cursor has passed and that are not done, the oldest first."""
        self.unpackers: dict[int, list[int]] = {}
        """For an op, the late ones other than collectives that read it."""
        self.unreleased = sorted(slack.release, key=slack.release.__getitem__, reverse=True)
        self.candidates: list[int] = []
        """The collectives that may start now, the most pressing first."""
        self.prefetches_left = {i for i, release in slack.release.items() if self._moves_up(i)}

    def run(self) -> None:
        slack = self.slack
        for position, kind in enumerate(slack.kinds):
            self.cursor = position
            if self.late:
                self._make_room()
            if self.is_done[self.cursor]:
                continue
            if slack.deferrable[self.cursor]:
                self._visit_deferrable(self.cursor)
            else:
                self._visit_work(self.cursor, kind)
        while self.late:
            self._finish(next(iter(self.late)))
        self._rewrite()

    def _moves_up(self, collective: int) -> bool:
        return self.slack.products_between(self.slack.release[collective], collective) > 0

    def _visit_deferrable(self, op: int) -> None:
        slack = self.slack
        has_operands = all([self.is_done[maker] for maker in slack.makers[op]])
        if slack.kinds[op] is not Kind.COLLECTIVE:
            if has_operands:
                self._run(op)
                return
            for maker in slack.makers[op]:
                self.unpackers.setdefault(maker, []).append(op)
        elif op in slack.urgent and has_operands:
            self._start(op)
        elif op in slack.urgent:
            bisect.insort(self.candidates, op, key=self._priority)
        self.late[op] = None
        self.memory.keep_operands(self.ops[op])

    def _visit_work(self, op: int, kind: Kind) -> None:
        self._release()
        if self.late and self.candidates and kind is Kind.PRODUCT and self._will_stall(op):
            self._fill_link(op)  # Or the link would idle while what arrives is unpacked.
        for maker in self.slack.makers[op]:
            if not self.is_done[maker]:
                self._finish(maker)
        if self.candidates and kind is not Kind.FREE:
            self._fill_link(op)
        if self.is_done[op]:
            return  # It prepared a collective that has just started.
        if kind is Kind.LOOP:
            loop = self.ops[op]
            if not groups_in(loop) <= {self.group}:
                self._await_all()
            _Scheduler(loop.body, self.traits, self.memory).run()
        self._run(op)
        self.streams.compute(self.slack.work[op])

    def _will_stall(self, op: int) -> bool:
        """Whether all the collectives that it needs have started, and one is yet to end."""
        needed = [each for each in self._missing(op) if self.slack.kinds[each] is Kind.COLLECTIVE]
        ends = [self.in_flight.get(collective, math.inf) for collective in needed]
        return self.streams.now < max(ends, default=0) < math.inf

    def _priority(self, collective: int) -> tuple[float, int]:
        """A reduction holds a whole gradient, so it does not wait for its far deadline."""
        slack = self.slack
        deadline = min(slack.clock[slack.due[collective]], slack.clock[collective] + slack.horizon)
        return deadline, collective

    def _release(self) -> None:
        while self.unreleased and self.slack.release[self.unreleased[-1]] <= self.cursor:
            collective = self.unreleased.pop()
            if not self.is_done[collective] and collective not in self.in_flight:
                bisect.insort(self.candidates, collective, key=self._priority)

    def _fill_link(self, op: int) -> None:
        """Starts the collectives that should travel beside the op."""
        slack = self.slack
        windows = slack.windows_from(op, _WINDOWS_AHEAD)
        is_product = slack.kinds[op] is not Kind.KERNEL
        room = math.inf  # The link's time that more pressing collectives can do without.
        for collective in self.candidates[:_MOST_CONSIDERED]:
            if collective in self.prefetches_left and not slack.window_has_product(op):
                continue
            seconds = slack.traits[collective].seconds
            ends_in = self._link_busy() + seconds
            is_last_chance = is_product and not slack.products_between(
                op + 1, slack.due[collective]
            )
            is_wanted = is_last_chance or (
                ends_in <= room and self._is_good_moment(collective, windows)
            )
            patience = 1 if is_last_chance else _SHORT_STALL
            if not (is_wanted and windows[0] and self._try_to_start(collective, patience)):
                room = min(room, slack.clock[slack.due[collective]] - slack.clock[op]) - seconds

    def _link_busy(self) -> float:
        return max(self.streams.link_free - self.streams.now, 0)

    def _is_good_moment(self, collective: int, windows: list[float]) -> bool:
        """Whether the link's queue is short, and enough of the collective hides in this window."""
        busy, seconds = self._link_busy(), self.slack.traits[collective].seconds
        if self.prefetches_left and busy >= self.slack.work_ahead(self.cursor, _PRODUCTS_QUEUED):
            return False
        if len(windows) == 1:
            return True
        if self._priority(collective)[0] <= self.slack.clock[self.cursor]:
            return busy < windows[0]
        return windows[0] - busy >= _GOOD_ENOUGH * min(seconds, max(windows))

    def _try_to_start(self, collective: int, patience: float) -> bool:
        """It starts unless that takes too much memory, or a wait for another that is longer than
        the share `patience` of what it could hide now."""
        slack, needed = self.slack, self._missing(collective)
        awaited = [op for op in needed if slack.kinds[op] is Kind.COLLECTIVE]
        if not all(op in self.in_flight for op in awaited):
            return False
        if group_of(self.ops[collective]) != self.group:
            awaited = list(self.in_flight)
        stall = max([self.in_flight[op] for op in awaited], default=0) - self.streams.now
        if stall > patience * min(slack.traits[collective].seconds, slack.work[self.cursor]):
            return False
        moving = [self.ops[op] for op in (*needed, collective) if op not in self.in_flight]
        if not self.memory.move_up(moving, before=self.ops[self.cursor]):
            return False
        for op in needed:
            self._finish(op)
        self._start(collective)
        return True

    def _missing(self, op: int) -> list[int]:
        """The ops that it depends on and that are not done, in their order."""
        found: set[int] = set()
        unvisited = [op]
        while unvisited:
            for maker in self.slack.makers[unvisited.pop()]:
                if not self.is_done[maker] and maker not in found:
                    found.add(maker)
                    unvisited.append(maker)
        return sorted(found)

    def _make_room(self) -> None:
        """What has arrived is let go at the program's own peak, and all else at the ceiling."""
        memory, op = self.memory, self.ops[self.cursor]
        while self.late and (held := memory.held_during(op)) > min(memory.peak, memory.ceiling):
            oldest = next(iter(self.in_flight), None)
            if oldest is not None and self.in_flight[oldest] <= self.streams.now:
                self._finish(oldest)
            elif held > memory.ceiling:
                self._finish(next(iter(self.late)))
            else:
                break

    def _start(self, collective: int) -> None:
        group = group_of(self.ops[collective])
        if group != self.group:
            # Torch asks that one group's collectives be awaited before another group is used.
            self._await_all()
            self.group = group
        if collective in self.candidates:
            self.candidates.remove(collective)
        self.prefetches_left.discard(collective)
        self.in_flight[collective] = self.streams.start(self.slack.traits[collective].seconds)
        self.order.append(collective)

    def _await_all(self) -> None:
        for collective in list(self.in_flight):
            self._finish(collective)

    def _finish(self, op: int) -> None:
        """Does all that is left to do for the op to give its result."""
        for each in (*self._missing(op), op):
            if self.slack.kinds[each] is Kind.COLLECTIVE and not self.is_done[each]:
                if each not in self.in_flight:
                    self._start(each)
                self.streams.wait(self.in_flight.pop(each))
            if not self.is_done[each]:
                self._run(each)

    def _run(self, op: int) -> None:
        """Runs or awaits the op, and then the late ops that waited only for it."""
        ready = [op]
        while ready:
            op = ready.pop()
            self.order.append(op)
            self.is_done[op] = True
            if op in self.late:
                del self.late[op]
                self.memory.release_operands(self.ops[op])
            for reader in dict.fromkeys(reversed(self.unpackers.pop(op, ()))):
                if all([self.is_done[maker] for maker in self.slack.makers[reader]]):
                    ready.append(reader)

    def _rewrite(self) -> None:
        """A collective with no work beside it stays synchronous."""
        ops: list[Operation] = []
        work_at_start: dict[int, int] = {}
        work = 0
        for number in self.order:
            op, kind = self.ops[number], self.slack.kinds[number]
            if number not in work_at_start:
                ops.append(op)
            elif work > work_at_start[number]:
                ops.append(_wait_for(op))
            if kind is Kind.COLLECTIVE:
                work_at_start[number] = work
            elif kind is not Kind.FREE and not self.slack.deferrable[number]:
                work += 1
        assert self.body.block.last_op is not None
        relink(self.body.block, [*ops, self.body.block.last_op])


def _wait_for(collective: Op) -> Op:
    collective.set_attribute("async", True)
    wait = WaitOp.serving(collective, [collective.result])
    collective.result.replace_uses_with_if(wait.result, lambda use: use.operation is not wait)
    return wait


def overlap_collectives(function: Function, prices: Prices, memory_limit: int | None) -> None:
    """Reorders the ops and places waits, so the caller must make a new `Function`."""
    _Scheduler(function, Traits(prices), Headroom(function, memory_limit)).run()
