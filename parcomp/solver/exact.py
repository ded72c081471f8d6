"""Exact solving of graphs of small width, without and with a memory limit."""

from __future__ import annotations

import numpy as np

from parcomp._native.frontier import Frontier
from parcomp._native.prices import Prices
from parcomp._native.region import Region
from parcomp.solver.mixture import Mixture
from parcomp.solver.problem import Choices, Floats, Mask
from parcomp.solver.record import CHUNK, ONE, UNBOUNDED, Record, Task

MAX_TABLE = 2.0**26
MAX_ENTRIES = 3e7  # Of 16 bytes each.
MAX_FRONTIER_BYTES = 5e8
MAX_BEAM = 1 << 16


def plan_order(region: Region, nodes: int, work: float) -> bool:
    """Finds an order in which the selected region takes at most that much work, if it can."""
    max_table = min(MAX_TABLE, max(work, 2))
    size = region.plan(max_table, False)
    # Ordering by fill takes a few microseconds a node, and often finds much smaller tables.
    if size is None or size[0] > 4000 * nodes:
        by_fill = region.plan(max_table, True)
        size = (
            region.plan(max_table, False) if size and not (by_fill and by_fill < size) else by_fill
        )
    return size is not None and size[0] <= work and size[1] <= MAX_ENTRIES


def eliminate(region: Region, plan: Choices, lowest_choices: bool = False) -> Task[int]:
    """Writes the best plan of an ordered region, and gives its priced cost in fixed point."""
    region.begin(plan, lowest_choices)
    while not region.advance(CHUNK):
        yield region.take_work()
    cost = region.finish(plan)
    yield region.take_work()
    return cost


def prove_whole(record: Record, work: float) -> Task[None]:
    """Tries to close the gap, if the whole graph can be eliminated often within that work."""
    proof = _Proof(record)
    each = min(work / 5, 3e7) if record.memory.checkpoints else work
    if (yield from proof.select(None, UNBOUNDED * ONE, each)):
        yield from proof.run()


def prove_core(
    record: Record, bound: int, regrets: Floats, plan: Choices, work: float
) -> Task[None]:
    """The same, after dropping the choices of most regret until the rest is narrow enough.

    A plan must cost at least `bound`, in fixed point, plus the regret of any of its choices.
    Those of `plan` always stay.
    """
    proof = _Proof(record)
    present = record.graph.node_start[:-1] + plan
    regret = record.needless_regret(bound)
    for _ in range(6):
        allowed = regrets < regret
        allowed[present] = True
        if (yield from proof.select(allowed, bound + int(regret * ONE), work / 20)):
            yield from proof.run()
            return
        regret /= 4


class _Proof:
    """Solves under the limit by elimination, perhaps among only some of the choices.

    First the prices are found that give the best Lagrangian bound. Then ever wider frontiers
    search the plans that lie within the remaining gap of it.
    """

    def __init__(self, record: Record) -> None:
        self.record = record
        self.prices = Prices(record.graph, record.memory)
        self.region = Region(record.graph, self.prices)
        self.plan = np.zeros(record.graph.nodes, np.int32)
        self.ceiling = 0

    def select(self, allowed: Mask | None, ceiling: int, work: float) -> Task[bool]:
        """Plans with a choice that is not allowed must cost at least `ceiling`, in fixed point."""
        self.ceiling = ceiling
        self.region.select(None if allowed is None else allowed.view(np.uint8))
        narrow = plan_order(self.region, self.record.graph.nodes, work)
        yield self.region.take_work()
        return narrow

    def run(self) -> Task[None]:
        record = self.record
        mixture = Mixture(self.prices)
        lagrangian = yield from self._price(mixture)
        window, beam = max(min(record.cost * ONE - lagrangian, abs(lagrangian) >> 8) >> 6, ONE), 16
        while not record.closed and beam <= MAX_BEAM:
            gap = (record.cost - 1) * ONE - lagrangian
            if gap < 0:
                return
            regret = min(window, gap)
            frontier = Frontier(self.region, self.plan, regret, beam)
            done = False
            while not done:
                work, done = frontier.advance(CHUNK)
                yield work
                if frontier.size > MAX_FRONTIER_BYTES:
                    return
            plan, proven, overflow = self.plan.copy(), lagrangian + regret + 1, None
            if frontier.finish(plan):
                proven, overflow = min(proven, record.graph.cost(plan) * ONE), record.offer(plan)
            if frontier.complete:
                record.raise_bound(min(proven, self.ceiling))
            if overflow is not None:
                self.prices.watch(overflow)
                mixture.add(plan, record.graph.cost(plan))
                lagrangian = yield from self._price(mixture)
            elif not frontier.complete:
                window, beam = 2 * window, 4 * beam
            elif regret < gap:
                window *= 8
            else:
                return

    def _price(self, mixture: Mixture) -> Task[int]:
        """Cutting planes on the Lagrangian bound. Leaves the region eliminated at its prices."""
        record, expected = self.record, np.inf
        if record.plan is not None:
            mixture.add(record.plan, record.cost)
        prices = np.zeros(len(self.prices))
        if len(prices):
            prices, expected = mixture.best_prices()
        while True:
            self.prices.set(prices)
            lagrangian = yield from eliminate(self.region, self.plan)
            record.raise_bound(min(lagrangian, self.ceiling))
            overflow = record.offer(self.plan)
            is_new = mixture.add(self.plan, record.graph.cost(self.plan))
            settled = not is_new or lagrangian / ONE >= expected * (1 - 1e-9)
            # A time is worth watching only if it overflows once the others have their prices.
            if (settled or not len(prices)) and (
                overflow is None or self.prices.watch(overflow) is None
            ):
                return lagrangian
            prices, expected = mixture.best_prices()
            yield 3e5 + 40 * record.graph.nodes
