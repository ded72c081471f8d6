"""The entry point: exact elimination where it is affordable, else a search."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from parcomp._native.exact import Exact
from parcomp.solver.problem import (
    Infeasible,
    Problem,
    Solution,
    checked_choices,
    graph_of,
    highest_usage,
)

DEFAULT_WORK = 2_000_000_000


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
    """The best plan found within the budget. A unit of `work` is about a nanosecond."""
    budget = DEFAULT_WORK if work is None else work
    graph = graph_of(problem)
    exact = Exact(graph, seed)
    size = exact.plan(2**26, False, False)
    if size is None or size[0] > 4000 * len(problem):
        other = Exact(graph, seed)
        if (tighter := other.plan(2**26, True, False)) and (size is None or tighter < size):
            exact, size = other, tighter
    narrow = size is not None and size[0] <= max(budget, 2000 * len(problem)) and size[1] < 3e7
    limit = problem.usage_limit
    first = np.zeros(len(problem), np.int32) if start is None else checked_choices(problem, start)

    def minimise(extra: np.ndarray | None, budget: float) -> np.ndarray:
        choices = first.copy()
        if narrow:
            exact.minimise(choices, extra)
            return choices
        for _ in range(30):
            budget -= 3 * exact.plan(1000, False, True)[0]
            exact.minimise(choices, extra)
            if budget < 0:
                break
        return choices

    best = minimise(None, budget)
    cost, peak = graph.cost(best), problem.peak(best)
    bound = cost if narrow else 0
    if limit is None or problem.usages is None or peak <= limit:
        return Solution(best, cost, bound, peak)
    rows = np.split(problem.usages, problem.node_start[1:-1])
    lean = np.array([row.argmin() for row in rows], np.int32)
    least, time = highest_usage(problem.usages[problem.node_start[:-1] + lean], problem.intervals)
    if least > limit:
        raise Infeasible(least, time, limit)
    plans, low, high = [lean, first], -30.0, 30.0
    for _ in range(20):
        middle = (low + high) / 2
        plans.append(minimise(np.minimum(problem.usages * 2**middle, 1e18), budget / 20))
        low, high = (low, middle) if problem.peak(plans[-1]) <= limit else (middle, high)
    best = min((plan for plan in plans if problem.peak(plan) <= limit), key=graph.cost)
    return Solution(best, graph.cost(best), bound, problem.peak(best))
