"""One core's share of the anytime search."""

from __future__ import annotations

from copy import copy
from itertools import cycle

import numpy as np

from parcomp._native.messages import Messages
from parcomp._native.prices import Prices
from parcomp._native.walk import Walk
from parcomp.solver.exact import prove_core, prove_whole
from parcomp.solver.problem import Choices
from parcomp.solver.record import CHUNK, Record, Task, within
from parcomp.solver.steering import Steering

# The walk's regions, as (nodes, choices of each, largest table): from broad to deep.
_REGIONS = ((400, 3, 800), (100, 4, 1000), (30, 8, 3000), (10, 30, 10_000), (4, 200, 50_000))
_FUSION_TABLE = 1000
_PRICE_JITTER = 0.5

# Episodes are measured in sweeps.
_FIRST_EPISODE = 300
_LONGEST_EPISODE = 2000
_CERTIFICATE = 10

_PYTHON_WORK = 6e4  # Of one turn of a loop in this file.


class Lane:
    """Repeats ever longer episodes: pass messages, walk from their plans, and try to prove."""

    def __init__(self, record: Record, index: int, seed: int) -> None:
        graph, memory = record.graph, record.memory
        self.record, self.index = record, index
        self.random = np.random.default_rng([seed, index])
        self.prices = Prices(graph, memory)
        self.steering = Steering(self.prices)
        self.walk = Walk(graph, memory, self.prices, int(self.random.integers(1 << 63)))
        self.regions = cycle(_REGIONS)
        self.scores = np.zeros(graph.choices)

    def run(self, horizon: float, may_be_narrow: bool) -> Task[None]:
        """Never ends. `horizon` is the work that it can expect, so that an episode fits."""
        record, proves = self.record, self.index == 0
        if proves and may_be_narrow:
            horizon -= yield from within(horizon / 2, prove_whole(record, horizon / 2))
        messages = Messages(record.graph, self.prices)
        sweep = messages.sweep_work + _PYTHON_WORK
        yield sweep
        longest = max(2, min(_LONGEST_EPISODE, int(0.3 * horizon / sweep)))
        sweeps = min(_FIRST_EPISODE, longest)
        regrets = np.empty(record.graph.choices)
        while True:
            plans = yield from self._sweep(messages, sweeps, watching=True)
            self.walk.rank(self.scores)
            if certified := sweeps >= _CERTIFICATE:
                bound = messages.certify(regrets)
                record.raise_bound(bound)
                yield _CERTIFICATE * sweep
            plans = (yield from self._round(messages, 1 + sweeps // 2)) + plans[:4]
            yield from self._improve(plans, sweeps * sweep)
            if proves and certified:
                work = sweeps * sweep / 2
                yield from within(work, prove_core(record, bound, regrets, work))
            sweeps = min(sweeps * 3 // 2, longest)

    def _round(self, messages: Messages, sweeps: int) -> Task[list[Choices]]:
        """Sweeps under reinforcement, and then puts messages and prices back."""
        steering = copy(self.steering)
        messages.reinforce(min(0.3 * 10 ** self.random.random() / sweeps, 0.3))
        plans = yield from self._sweep(messages, sweeps, watching=False)
        messages.reinforce(0)
        self.steering = steering
        return plans

    def _sweep(self, messages: Messages, sweeps: int, watching: bool) -> Task[list[Choices]]:
        """Sweeps while the prices settle. Gives some plans rounded on the way, latest first."""
        record, steering = self.record, self.steering
        rounded, favourite = np.zeros((2, record.graph.nodes), np.int32)
        # Steering by each node's favourite gives better bounds, by whole plans truer prices.
        guide = favourite if self.index % 2 else rounded
        plans: list[Choices] = []
        for left in reversed(range(sweeps)):
            self.prices.set(steering.prices)
            estimate = messages.sweep(rounded, favourite, self.scores)
            if left % (4 + sweeps // 12) == 0:
                plans.insert(0, rounded.copy())
                record.offer(rounded)
            if left and record.memory.checkpoints:
                steering.follow(self.prices.excess(guide), 0.03 * (0.05 + left / sweeps))
                if watching and (left % 4 == 0 or not len(self.prices)):
                    steering.watch(record.memory.overflow(guide), estimate)
            yield messages.sweep_work + _PYTHON_WORK
        return plans

    def _improve(self, plans: list[Choices], work: float) -> Task[None]:
        """Walks from the plans' fusion while the penalty on memory hardens into the limit."""
        record, walk, steering = self.record, self.walk, self.steering
        walk.restart(plans[0])
        stages = int(np.clip(work / 2e6, 5, 100))
        # No one softness suits both many small tensors and a few huge ones.
        first_softness = 0.3 * 0.02 ** self.random.random()
        boosts = np.zeros(len(self.prices))
        for stage, progress in enumerate(np.linspace(0, 1, stages)):
            softness = steering.least_room * first_softness / 30**progress
            prices = steering.prices * np.exp(boosts)
            walk.steer(prices, softness, progress > 0.8)
            for plan in plans[1:] if stage == 0 else ():
                yield walk.fuse(plan, _FUSION_TABLE, 0)
            # Joining the best plan late leaves the walk time to find a different one.
            if progress > 0.7 and (stages - stage) % 4 == 2 and record.plan is not None:
                yield walk.fuse(record.plan, _FUSION_TABLE, _PRICE_JITTER)
            left = work / stages
            while left > 0:
                done = walk.wander(
                    min(work / stages / 5, CHUNK), *next(self.regions), _PRICE_JITTER
                )
                self._keep_best()
                left -= done
                yield done
            plan = walk.plan
            boosts += 0.5 * (self.prices.excess(plan) / softness + 0.2).clip(-1, 1)
            boosts = boosts.clip(-1, 30)
            if (added := steering.watch(record.memory.overflow(plan), walk.cost)) is not None:
                boosts = np.insert(boosts, added, 0)
            yield _PYTHON_WORK + 20 * record.graph.nodes

        if record.plan is not None:
            walk.restart(record.plan)
            walk.steer(steering.prices * np.exp(boosts), softness, True)
            done = walk.fuse(plan, _FUSION_TABLE, 0)
            self._keep_best()
            yield done

    def _keep_best(self) -> None:
        if (better := self.walk.best_plan(self.record.cost)) is not None:
            self.record.offer(better)
