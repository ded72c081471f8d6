"""The search for graphs that are too wide to eliminate."""

import itertools
import os

import numpy as np
import pytest
from hypothesis import given, settings

from parcomp._native.memory import Memory
from parcomp._native.prices import Prices
from parcomp.errors import ParcompError
from parcomp.solver import Interrupted, exact, search, solve
from parcomp.solver.kernels import NeighborhoodSearch
from parcomp.solver.problem import graph_of
from tests.solver.reference import Case, cases, random_case


def wide_case(seed=0, room=0.2):
    return random_case(seed, 150, 5, 900, top=1000, forbidden=0.01, room=room)


@pytest.mark.parametrize("max_table", [1, 9])
@pytest.mark.parametrize("reduced", [False, True])
@given(case=cases())
@settings(max_examples=100, derandomize=True, deadline=None)
def test_plan_fits_and_bound_holds_when_elimination_is_out_of_reach(max_table, reduced, case):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(exact, "MAX_TABLE", max_table)
        if not reduced:
            original = search.reduce
            patch.setattr(search, "reduce", lambda graph, memory, _: original(graph, memory, 0))
        solution = solve(case.problem(), work=10**7)
    assert case.fits(solution.choices)
    assert solution.peak == case.peak(solution.choices)
    assert solution.lower_bound <= case.optimum() <= solution.cost == case.cost(solution.choices)


@pytest.mark.parametrize("room", [None, 0.2])
@pytest.mark.parametrize("seed", range(4))
def test_search_comes_close_to_the_exact_optimum(seed, room, monkeypatch):
    case = random_case(seed, 60, 4, 110, top=1000, forbidden=0.03, room=room)
    proven = solve(case.problem())
    assert proven.optimal
    monkeypatch.setattr(exact, "MAX_TABLE", 1)
    found = solve(case.problem(), work=10**8)
    assert 0.8 * proven.cost <= found.lower_bound <= proven.cost <= found.cost <= 1.01 * proven.cost


def test_work_budget_gives_the_same_plan_on_any_number_of_cores(monkeypatch):
    problem, answers = wide_case().problem(), set()
    for cores in (1, 7):
        monkeypatch.setattr(os, "sched_getaffinity", lambda _, n=cores: range(n), raising=False)
        solution = solve(problem, work=4 * 10**8, seed=3)
        answers.add((solution.choices.tobytes(), solution.lower_bound))
        assert not solution.optimal
    assert len(answers) == 1


@pytest.mark.parametrize("budget", [{"work": 0}, {"work": 10**6}, {"time_limit": 0}])
@pytest.mark.parametrize("room", [None, 0.2])
def test_never_worse_than_a_start_that_fits(budget, room):
    case = wide_case(room=room)
    good = solve(case.problem(), work=5 * 10**7)
    again = solve(case.problem(), start=good.choices, **budget)
    assert again.cost <= good.cost
    assert case.fits(again.choices)


def test_a_start_that_overflows_is_not_returned():
    case = wide_case()
    heaviest = [row.index(max(row)) for row in case.usages]
    assert case.fits(solve(case.problem(), start=heaviest, work=0).choices)


def test_stops_once_within_the_gap():
    solution = solve(wide_case().problem(), gap=0.6, work=10**15)
    assert 0 < solution.gap <= 0.6


def test_time_limit_ends_a_search_on_all_cores():
    case = wide_case()
    solution = solve(case.problem(), time_limit=0.5)
    assert case.fits(solution.choices)
    assert solution.lower_bound < solution.cost == case.cost(solution.choices)


def test_progress_only_improves_and_ends_at_the_answer():
    case, seen = wide_case(), []
    solution = solve(case.problem(), work=3 * 10**8, progress=seen.append)
    assert all(case.fits(s.choices) and case.cost(s.choices) == s.cost for s in seen)
    for before, after in itertools.pairwise(seen):
        assert after.cost <= before.cost
        assert after.lower_bound >= before.lower_bound
    assert seen[0].cost > seen[-1].cost == solution.cost


def test_interrupt_carries_the_best_plan():
    seen = []

    def press_ctrl_c(solution):
        seen.append(solution)
        if len(seen) == 3:
            raise KeyboardInterrupt

    with pytest.raises(Interrupted) as caught:
        solve(wide_case().problem(), work=10**15, progress=press_ctrl_c)
    assert caught.value.solution.cost <= seen[-1].cost < seen[0].cost


@pytest.mark.parametrize(
    "option",
    [{"gap": -1}, {"time_limit": np.nan}, {"work": -5}, {"seed": 0.5}, {"start": [0]}],
    ids=str,
)
def test_bad_option_is_refused(option):
    with pytest.raises(ParcompError):
        solve(wide_case().problem(), **option)


@pytest.mark.parametrize("seed", range(8))
def test_branching_closes_the_gap_that_prices_leave(seed, monkeypatch):
    # On a chain, messages are exact, so memory is the only cause of a gap.
    random = np.random.default_rng(seed)
    costs, usages = random.integers(0, 1000, (2, 8, 3)).tolist()
    edges = [(node, node + 1, node) for node in range(7)]
    tables = random.integers(0, 300, (7, 3, 3)).tolist()
    case = Case(costs, edges, tables, usages, [[0, 1]] * 8, sum(map(min, usages)) + 700)
    monkeypatch.setattr(exact, "MAX_ENTRIES", 0)
    found = solve(case.problem())
    assert found.lower_bound == case.optimum() == found.cost


def test_walk_improves_a_plan_where_memory_has_no_price():
    problem = random_case(0, 30, 4, 40).problem()
    graph = graph_of(problem)
    memory = Memory.unlimited(graph)
    neighborhoods = NeighborhoodSearch(graph, memory, Prices(graph, memory), 0)
    neighborhoods.rank(np.zeros(graph.choices))
    neighborhoods.restart(np.zeros(graph.nodes, np.int32))
    neighborhoods.steer(np.zeros(0), np.inf, False)
    neighborhoods.wander(1e7, 60, 4, 1e4, 0)
    assert neighborhoods.cost == problem.cost(neighborhoods.plan) == solve(problem).cost


def test_endless_limits_are_accepted():
    assert solve(wide_case().problem(), time_limit=np.inf, gap=0.6).gap <= 0.6
