"""The entry point: exact elimination where it is affordable, else an anytime search."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from numbers import Integral

import numpy as np
from numpy.typing import ArrayLike

from parcomp._native.memory import Memory
from parcomp._native.region import Region
from parcomp.errors import ParcompError
from parcomp.solver.budget import Budget, Spent
from parcomp.solver.exact import eliminate, plan_order
from parcomp.solver.incumbent import ONE, UNBOUNDED, Incumbent
from parcomp.solver.kernels import PairwiseGraph
from parcomp.solver.problem import (
    FORBIDDEN,
    Choices,
    Infeasible,
    Interrupted,
    Problem,
    Solution,
    checked_choices,
    graph_of,
    highest_usage,
)
from parcomp.solver.reduction import Reduction, reduce
from parcomp.solver.worker import run_worker


def solve(
    problem: Problem,
    *,
    time_limit: float | None = None,
    gap: float = 0.0,
    seed: int = 0,
    work: int | None = None,
    start: ArrayLike | None = None,
    progress: Callable[[Solution], object] | None = None,
) -> Solution:
    """The cheapest plan found that fits the memory limit, never worse than a `start` that fits.

    The search ends when the plan is within `gap` of the bound, after `time_limit` seconds, or
    after `work` units (about a nanosecond of one core each; 3e9 if neither limit is given).
    Without a time limit the result depends only on the arguments. `progress` is called with each
    better plan or bound. Raises `Infeasible` if no plan fits, and `Interrupted` on Ctrl-C.
    """
    for name, value in (("time_limit", time_limit), ("gap", gap), ("work", work)):
        if value is not None and not value >= 0:
            raise ParcompError(f"{name} is {value}; use a number that is 0 or more")
    if not isinstance(seed, Integral):
        raise ParcompError(f"seed is {seed!r}; use a whole number")
    search = _Search(problem, Budget(time_limit, work), gap, int(seed) % 2**64, progress)
    if start is not None:
        search.starts.append(checked_choices(problem, start))
    try:
        return search.run()
    except Spent:
        return search.solution()
    except KeyboardInterrupt:
        raise Interrupted(search.solution()) from None


class _Search:
    def __init__(
        self,
        problem: Problem,
        budget: Budget,
        gap: float,
        seed: int,
        progress: Callable[[Solution], object] | None,
    ) -> None:
        self.problem, self.budget, self.gap, self.seed = problem, budget, gap, seed
        self.progress = progress
        self.graph = graph_of(problem)
        self.starts: list[Choices] = []
        self.incumbent: Incumbent | None = None
        self.narrow = False
        self.reported = (-1, -1)

    def run(self) -> Solution:
        self.budget.check_clock()
        limit = self.problem.usage_limit
        plan = self.ignore_limit()
        bound = 0
        if plan is not None:
            bound, peak = self.graph.cost(plan), self.problem.peak(plan)
            if limit is None or peak <= limit:
                return Solution(plan, bound, bound, peak)
        incumbent = self.open_incumbent()
        incumbent.bound = bound
        if not self.is_settled(incumbent):
            self.report()
            # A few sweeps, or a few dozen to find prices, are the least that gives a decent plan.
            least = 5000 if incumbent.memory.checkpoints else 400
            self.budget.work = max(self.budget.work, least * (self.graph.nodes + self.graph.edges))
            reduction = self.budget.finish(
                reduce(incumbent.graph, incumbent.memory, self.budget.left / 4)
            )
            if reduction is None:
                incumbent.raise_bound(FORBIDDEN * ONE)
            else:
                self.search(reduction)
        if not self.is_settled(incumbent) and incumbent.bound >= FORBIDDEN:
            self.search(Reduction(incumbent.graph, incumbent.memory))
        return self.solution()

    def ignore_limit(self) -> Choices | None:
        """The optimum without the limit, if the graph is narrow enough for the budget."""
        region, nodes = Region(self.graph), self.graph.nodes
        region.select()
        work = self.budget.left / (1 if self.problem.usage_limit is None else 2)
        if not plan_order(region, nodes, work + 1000 * nodes):
            return None
        self.narrow, plan = True, np.empty(nodes, np.int32)
        self.budget.finish(eliminate(region, plan, lowest_choices=True))
        return plan

    def open_incumbent(self) -> Incumbent:
        """Starts from the leanest plan, which fits if any does."""
        if self.incumbent is None:
            incumbent = Incumbent(self.graph, _memory_of(self.problem, self.graph))
            for plan in (*self.starts, _leanest(self.problem)):
                incumbent.offer(plan)
            self.incumbent = incumbent
        return self.incumbent

    def search(self, reduction: Reduction) -> None:
        incumbent = self.open_incumbent()
        # A reduced problem says nothing about plans that cost FORBIDDEN or more.
        ceiling = FORBIDDEN if reduction.rounds else UNBOUNDED
        shared = Incumbent(reduction.graph, reduction.memory, bound=incumbent.bound)
        assert incumbent.plan is not None
        shared.offer(reduction.project(incumbent.plan))
        count, horizon = self.budget.workers()
        incumbents = [replace(shared) for _ in range(count)]

        def is_over(known: Incumbent) -> bool:
            return self.is_settled(known) or known.bound >= ceiling

        def meet(resting: list[int]) -> bool:
            before = shared.plan
            for index in resting:
                shared.learn(incumbents[index])
            for index in resting:
                incumbents[index].learn(shared)
            if shared.plan is not None and (shared.plan is not before or not resting):
                incumbent.offer(reduction.expand(shared.plan))
            incumbent.bound = max(incumbent.bound, min(shared.bound, ceiling))
            self.report()
            return is_over(shared) or self.is_settled(incumbent)

        if not meet([]):
            may_be_narrow = self.narrow or bool(reduction.rounds)
            workers = [
                run_worker(known, index, self.seed, horizon, may_be_narrow)
                for index, known in enumerate(incumbents)
            ]
            self.budget.share(workers, lambda index: is_over(incumbents[index]), meet)

    def is_settled(self, incumbent: Incumbent) -> bool:
        gap = min(self.gap, 1)
        return (
            incumbent.plan is not None and incumbent.cost - incumbent.bound <= gap * incumbent.cost
        )

    def solution(self) -> Solution:
        incumbent = self.open_incumbent()
        assert incumbent.plan is not None
        return Solution(
            incumbent.plan, incumbent.cost, incumbent.bound, self.problem.peak(incumbent.plan)
        )

    def report(self) -> None:
        incumbent = self.open_incumbent()
        if self.progress and self.reported != (incumbent.cost, incumbent.bound):
            self.reported = incumbent.cost, incumbent.bound
            self.progress(self.solution())


def _memory_of(problem: Problem, graph: PairwiseGraph) -> Memory:
    if problem.usage_limit is None or problem.usages is None:
        return Memory.unlimited(graph)
    intervals = problem.intervals
    if intervals is None:
        intervals = np.tile(np.array([0, 1], np.int64), (len(problem), 1))
    return Memory.limited(graph, problem.usages, intervals, problem.usage_limit)


def _leanest(problem: Problem) -> Choices:
    """Each node's first choice of least usage; raises `Infeasible` if even that does not fit."""
    if problem.usage_limit is None or problem.usages is None or not len(problem):
        return np.zeros(len(problem), np.int32)
    first = problem.node_start[:-1]
    least = np.minimum.reduceat(problem.usages, first)
    peak, time = highest_usage(least, problem.intervals)
    if peak > problem.usage_limit:
        raise Infeasible(peak, time, problem.usage_limit)
    lean = np.flatnonzero(problem.usages == np.repeat(least, problem.sizes))
    return (lean[np.searchsorted(lean, first)] - first).astype(np.int32)
