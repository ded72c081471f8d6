"""The anytime search on a graph of any width."""

from __future__ import annotations

from copy import copy
from itertools import cycle

import numpy as np

from parcomp._native.messages import Messages
from parcomp._native.prices import Prices
from parcomp.solver.exact import prove_core
from parcomp.solver.incumbent import CHUNK, Incumbent, Task, within
from parcomp.solver.kernels import NeighborhoodSearch
from parcomp.solver.multipliers import MultiplierUpdate
from parcomp.solver.problem import Choices, Floats

# The neighborhoods, as (nodes, choices of each, largest table): from broad to deep.
_REGIONS = ((400, 3, 800), (100, 4, 1000), (30, 8, 3000), (10, 30, 10_000), (4, 200, 50_000))
_FUSION_TABLE = 1000
_PRICE_JITTER = 0.5

_CERTIFICATE = 10  # Its work, in sweeps.
_PYTHON_WORK = 6e4  # Of one turn of a loop in this file.


class Episodes:
    """Each episode passes messages, searches near the plans they suggest, and may try to prove.

    Afterwards no plan costs less than `bound`, in fixed point, plus any of its choices' `regrets`.
    """

    def __init__(
        self, incumbent: Incumbent, random: np.random.Generator, by_favourites: bool
    ) -> None:
        graph, memory = incumbent.graph, incumbent.memory
        self.incumbent, self.random, self.by_favourites = incumbent, random, by_favourites
        self.prices = Prices(graph, memory)
        self.multipliers = MultiplierUpdate(self.prices)
        self.messages = Messages(graph, self.prices)
        self.sweep_work = self.messages.sweep_work + _PYTHON_WORK
        self.neighborhoods = NeighborhoodSearch(
            graph, memory, self.prices, int(random.integers(1 << 63))
        )
        self.regions = cycle(_REGIONS)
        self.scores = np.zeros(graph.choices)
        self.bound, self.regrets = 0, np.zeros(graph.choices)
        self.plans: list[Choices] = []

    def charges(self) -> Floats:
        """What the memory of each choice costs at the present prices."""
        self.prices.set(self.multipliers.prices)
        return self.prices.charges()

    def run(self, sweeps: int, prove: bool) -> Task[None]:
        """One episode, of about three times the work of its sweeps."""
        incumbent, work = self.incumbent, sweeps * self.sweep_work
        self.plans = yield from self._sweep(sweeps, watching=True)
        self.neighborhoods.rank(self.scores)
        if certified := sweeps >= _CERTIFICATE:
            self.bound = self.messages.certify(self.regrets)
            incumbent.raise_bound(self.bound)
            yield _CERTIFICATE * self.sweep_work
        if incumbent.closed:
            return
        rounded = yield from self._round(1 + sweeps // 2)
        yield from self._improve(rounded + self.plans[:4], work)
        if prove and certified:
            core = prove_core(
                incumbent, self.bound, self.regrets, self.neighborhoods.plan, work / 2
            )
            yield from within(work / 2, core)

    def explore(self, sweeps: int, starts: list[Choices]) -> Task[None]:
        """A short episode at prices well away from the settled ones, which favour other choices."""
        self.multipliers.prices = self.multipliers.prices * np.exp(
            self.random.uniform(-2, 1, len(self.prices))
        )
        self.prices.set(self.multipliers.prices)
        rounded, favourite = np.zeros((2, self.incumbent.graph.nodes), np.int32)
        for _ in range(sweeps):
            self.messages.sweep(rounded, favourite, self.scores)
            yield self.messages.sweep_work
        self.neighborhoods.rank(self.scores)
        yield from self._improve([*starts, rounded], 2 * sweeps * self.sweep_work)

    def _round(self, sweeps: int) -> Task[list[Choices]]:
        """Sweeps under reinforcement, and then puts messages and prices back."""
        multipliers = copy(self.multipliers)
        self.messages.reinforce(min(0.3 * 10 ** self.random.random() / sweeps, 0.3))
        plans = yield from self._sweep(sweeps, watching=False)
        self.messages.reinforce(0)
        self.multipliers = multipliers
        return plans

    def _sweep(self, sweeps: int, watching: bool) -> Task[list[Choices]]:
        """Sweeps while the prices settle. Gives some plans rounded on the way, latest first."""
        incumbent, multipliers = self.incumbent, self.multipliers
        rounded, favourite = np.zeros((2, incumbent.graph.nodes), np.int32)
        # Following each node's favourite gives better bounds, and whole plans truer prices.
        guide = favourite if self.by_favourites else rounded
        plans: list[Choices] = []
        for left in reversed(range(sweeps)):
            self.prices.set(multipliers.prices)
            estimate = self.messages.sweep(rounded, favourite, self.scores)
            if left % (4 + sweeps // 12) == 0:
                plans.insert(0, rounded.copy())
                incumbent.offer(rounded)
            if left and incumbent.memory.checkpoints:
                multipliers.follow(self.prices.excess(guide), 0.03 * (0.05 + left / sweeps))
                if watching and (left % 4 == 0 or not len(self.prices)):
                    multipliers.watch(incumbent.memory.overflow(guide), estimate)
            yield self.sweep_work
        return plans

    def _improve(self, plans: list[Choices], work: float) -> Task[None]:
        """Searches near the plans' fusion while the penalty on memory hardens into the limit."""
        incumbent, neighborhoods, multipliers = self.incumbent, self.neighborhoods, self.multipliers
        neighborhoods.restart(plans[0])
        stages = int(np.clip(work / 2e6, 5, 100))
        # No one softness suits both many small tensors and a few huge ones.
        first_softness = 0.3 * 0.02 ** self.random.random()
        boosts = np.zeros(len(self.prices))
        for stage, progress in enumerate(np.linspace(0, 1, stages)):
            softness = multipliers.least_room * first_softness / 30**progress
            prices = multipliers.prices * np.exp(boosts)
            neighborhoods.steer(prices, softness, progress > 0.8)
            for plan in plans[1:] if stage == 0 else ():
                yield neighborhoods.fuse(plan, _FUSION_TABLE, 0)
            # Joining the best plan late leaves the search time to find a different one.
            if progress > 0.7 and (stages - stage) % 4 == 2 and incumbent.plan is not None:
                yield neighborhoods.fuse(incumbent.plan, _FUSION_TABLE, _PRICE_JITTER)
            left = work / stages
            while left > 0:
                done = neighborhoods.wander(
                    min(work / stages / 5, CHUNK), *next(self.regions), _PRICE_JITTER
                )
                self._keep_best()
                left -= done
                yield done
            plan = neighborhoods.plan
            boosts += 0.5 * (self.prices.excess(plan) / softness + 0.2).clip(-1, 1)
            boosts = boosts.clip(-1, 30)
            if (
                added := multipliers.watch(incumbent.memory.overflow(plan), neighborhoods.cost)
            ) is not None:
                boosts = np.insert(boosts, added, 0)
            yield _PYTHON_WORK + 20 * incumbent.graph.nodes

        if incumbent.plan is not None:
            neighborhoods.restart(incumbent.plan)
            neighborhoods.steer(multipliers.prices * np.exp(boosts), softness, True)
            done = neighborhoods.fuse(plan, _FUSION_TABLE, 0)
            self._keep_best()
            yield done

    def _keep_best(self) -> None:
        if (better := self.neighborhoods.best_plan(self.incumbent.cost)) is not None:
            self.incumbent.offer(better)
