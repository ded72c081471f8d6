"""Graphs of small width are solved exactly, with and without a limit."""

import numpy as np
import pytest
from hypothesis import given, settings

from parcomp.solver import FORBIDDEN, Infeasible, Problem, solve
from tests.solver.reference import cases, random_case


@given(cases(rooms=[None]))
@settings(max_examples=200, derandomize=True, deadline=None)
def test_equals_brute_force_and_breaks_ties_by_lowest_choices(case):
    solution = solve(case.problem())
    plan = solution.choices.tolist()
    assert (case.cost(plan), sum(plan)) == min((case.cost(p), sum(p)) for p in case.plans())
    assert solution.cost == solution.lower_bound == case.cost(plan)
    assert solution.peak == case.peak(plan)


@given(cases(rooms=[0, 0.1, 0.3, 0.6]))
@settings(max_examples=400, derandomize=True, deadline=None)
def test_equals_brute_force_under_a_limit(case):
    solution = solve(case.problem())
    assert case.fits(solution.choices)
    assert solution.cost == case.cost(solution.choices) == case.optimum()
    assert solution.optimal
    assert solution.peak == case.peak(solution.choices)


@given(cases(rooms=[0]))
@settings(max_examples=50, derandomize=True, deadline=None)
def test_one_byte_below_the_least_peak_is_infeasible(case):
    least = min(map(case.peak, case.plans()))
    case.limit = max(least - 1, 0)
    if not least:
        assert solve(case.problem()).peak == 0
        return
    with pytest.raises(Infeasible, match="raise the limit") as caught:
        solve(case.problem())
    error = caught.value
    assert (error.least_usage, error.proven) == (least, True)
    live = [min(row) for row, (a, b) in zip(case.usages, case.intervals) if a <= error.time < b]
    assert sum(live) == least


def test_no_nodes():
    solution = solve(Problem.build([], [], [], [], [], 0))
    assert (solution.choices.tolist(), solution.cost, solution.optimal) == ([], 0, True)


def test_many_forbidden_entries_add_up_exactly():
    solution = solve(Problem.build([[FORBIDDEN + 1, FORBIDDEN]] * 100, [], []))
    assert (solution.cost, solution.optimal) == (100 * FORBIDDEN, True)


def test_star_with_a_hub_of_high_degree():
    random = np.random.default_rng(0)
    costs, table = random.integers(0, 99, (20_001, 4)), random.integers(0, 99, (4, 4))
    problem = Problem.build(costs, [(0, leaf, 0) for leaf in range(1, len(costs))], [table])
    by_hub = costs[0] + (costs[1:, None, :] + table).min(axis=2).sum(axis=0)
    solution = solve(problem)
    assert (solution.cost, solution.optimal) == (by_hub.min(), True)


@pytest.mark.parametrize("seed", range(5))
def test_knapsack_over_equal_layers_matches_a_table_of_every_total(seed):
    random = np.random.default_rng(seed)
    width, layers, limit = 6, 40, 700
    costs = random.integers(0, 10**9, (width, 3)).tolist() * layers
    usages = [random.permutation([1, 4, 9]).tolist() for _ in range(width)] * layers
    tables = random.integers(0, 10**8, (width, 3, 3))
    edges = [(node, node + 1, node % width) for node in range(width * layers - 1)]

    best = np.zeros((3, limit + 1))  # By the last choice and the memory allowed.
    for node in range(width * layers):
        table = tables[(node - 1) % width] if node else np.zeros((3, 3))
        arriving = (best[:, None] + table[:, :, None]).min(axis=0)
        best = np.full_like(best, np.inf)
        for choice, held in enumerate(usages[node]):
            best[choice, held:] = arriving[choice, :-held] + costs[node][choice]

    solution = solve(Problem.build(costs, edges, tables, usages, usage_limit=limit))
    assert (solution.cost, solution.optimal) == (best[:, limit].min(), True)
    assert solution.peak <= limit


def test_a_limit_that_does_not_bind_keeps_the_tie_break():
    case = random_case(1, 40, 4, 50, top=1)
    free = solve(case.problem())
    case.limit = free.peak
    assert solve(case.problem()).choices.tolist() == free.choices.tolist()
