"""Exact solving of graphs of small width, without and with a memory limit."""

from __future__ import annotations

import numpy as np

from parcomp._native.frontier import Frontier
from parcomp._native.prices import Prices
from parcomp._native.region import Region
from parcomp.solver.incumbent import CHUNK, ONE, UNBOUNDED, Incumbent, Task
from parcomp.solver.master_problem import MasterProblem
from parcomp.solver.problem import Choices, Floats, Mask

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


def prove_whole(incumbent: Incumbent, work: float) -> Task[None]:
    """Tries to close the gap, if the whole graph can be eliminated often within that work."""
    proof = _Proof(incumbent)
    each = min(work / 5, 3e7) if incumbent.memory.checkpoints else work
    if (yield from proof.select(None, UNBOUNDED * ONE, each)):
        yield from proof.run()


def prove_core(
    incumbent: Incumbent, bound: int, regrets: Floats, plan: Choices, work: float
) -> Task[None]:
    """The same, after dropping the choices of most regret until the rest is narrow enough.

    A plan must cost at least `bound`, in fixed point, plus the regret of any of its choices.
    Those of `plan` always stay.
    """
    proof = _Proof(incumbent)
    present = incumbent.graph.node_start[:-1] + plan
    regret = incumbent.needless_regret(bound)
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

    def __init__(self, incumbent: Incumbent) -> None:
        self.incumbent = incumbent
        self.prices = Prices(incumbent.graph, incumbent.memory)
        self.region = Region(incumbent.graph, self.prices)
        self.plan = np.zeros(incumbent.graph.nodes, np.int32)
        self.ceiling = 0

    def select(self, allowed: Mask | None, ceiling: int, work: float) -> Task[bool]:
        """Plans with a choice that is not allowed must cost at least `ceiling`, in fixed point."""
        self.ceiling = ceiling
        self.region.select(None if allowed is None else allowed.view(np.uint8))
        narrow = plan_order(self.region, self.incumbent.graph.nodes, work)
        yield self.region.take_work()
        return narrow

    def run(self) -> Task[None]:
        incumbent = self.incumbent
        master = MasterProblem(self.prices)
        lagrangian = yield from self._price(master)
        window, beam = (
            max(min(incumbent.cost * ONE - lagrangian, abs(lagrangian) >> 8) >> 6, ONE),
            16,
        )
        while not incumbent.closed and beam <= MAX_BEAM:
            gap = (incumbent.cost - 1) * ONE - lagrangian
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
                proven, overflow = (
                    min(proven, incumbent.graph.cost(plan) * ONE),
                    incumbent.offer(plan),
                )
            if frontier.complete:
                incumbent.raise_bound(min(proven, self.ceiling))
            if overflow is not None:
                self.prices.watch(overflow)
                master.add(plan, incumbent.graph.cost(plan))
                lagrangian = yield from self._price(master)
            elif not frontier.complete:
                window, beam = 2 * window, 4 * beam
            elif regret < gap:
                window *= 8
            else:
                return

    def _price(self, master: MasterProblem) -> Task[int]:
        """Cutting planes on the Lagrangian bound. Leaves the region eliminated at its prices."""
        incumbent, expected = self.incumbent, np.inf
        if incumbent.plan is not None:
            master.add(incumbent.plan, incumbent.cost)
        prices = np.zeros(len(self.prices))
        if len(prices):
            prices, expected = master.best_prices()
        while True:
            self.prices.set(prices)
            lagrangian = yield from eliminate(self.region, self.plan)
            incumbent.raise_bound(min(lagrangian, self.ceiling))
            overflow = incumbent.offer(self.plan)
            is_new = master.add(self.plan, incumbent.graph.cost(self.plan))
            settled = not is_new or lagrangian / ONE >= expected * (1 - 1e-9)
            # A time is worth watching only if it overflows once the others have their prices.
            if (settled or not len(prices)) and (
                overflow is None or self.prices.watch(overflow) is None
            ):
                return lagrangian
            prices, expected = master.best_prices()
            yield 3e5 + 40 * incumbent.graph.nodes
