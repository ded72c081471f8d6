"""The search under the classic model, which is one call of the solver."""

from __future__ import annotations

from typing import NamedTuple

from parcomp.analysis.graph import Graph
from parcomp.api.options import Options
from parcomp.errors import ParcompError
from parcomp.search.classic.alternatives import alternatives
from parcomp.search.classic.costs import UNIT
from parcomp.search.classic.formulation import Formulation
from parcomp.search.classic.memory import Lifetimes, live_lifetimes, peak_bytes, resident_lifetimes
from parcomp.search.deadline import Deadline
from parcomp.search.outcome import Outcome, out_of_memory
from parcomp.solver import Infeasible, Interrupted, Problem, Solution, solve

_OPS_NAMED = 5
"""A warning names only the first few ops, so that it stays short enough to read."""


class _MemoryBudget(NamedTuple):
    counted: Lifetimes
    limit: int | None


class _Solved(NamedTuple):
    formulation: Formulation
    problem: Problem
    solution: Solution


def search(graph: Graph, options: Options, searched: bool) -> Outcome:
    """Places all undecided nodes at the least cost. The graph has no loops.

    `searched` is false if a mode has placed the ops already, so that only arguments are undecided.
    """
    live = live_lifetimes(graph, options)
    if options.memory_limit is not None:
        budget = _MemoryBudget(live, options.memory_limit)
    else:
        capacity = options.device_memory_capacity if searched else None
        budget = _MemoryBudget(resident_lifetimes(graph), capacity)
    deadline = Deadline(options.time_limit)
    formulation, problem, solution = _solve(graph, options, budget, deadline, constrained=True)
    if formulation.breaks_constraints(solution):
        cause = "no plan keeps each shared input in one layout and honours elementwise_follow"
        graph.warn(f"{cause}, so those uses reshard")
        formulation, problem, solution = _solve(graph, options, budget, deadline, constrained=False)
    if formulation.unfiltered:
        _warn_of_unfiltered(graph, formulation.unfiltered)
    formulation.place(solution)
    space = "all splits that the classic model offers" if searched else "none: there was no search"
    return Outcome(
        cost=solution.cost / UNIT,
        lower_bound=solution.lower_bound / UNIT if searched else 0.0,
        optimal=solution.optimal and searched,
        space=space,
        problem=lambda: problem,
        peak_memory=peak_bytes(graph, live),
        op_cost=lambda node: formulation.cost_of(node, solution) / UNIT,
        alternatives=lambda node: alternatives(graph, options, node, solution.cost),
        cut_short=deadline.cut_short if not solution.optimal and deadline.has_passed() else None,
    )


def _solve(
    graph: Graph, options: Options, budget: _MemoryBudget, deadline: Deadline, constrained: bool
) -> _Solved:
    """After Ctrl-C, the solution is the best one so far."""
    formulation = Formulation(graph, options, constrained)
    problem = formulation.problem(budget.counted, budget.limit)
    try:
        solution = solve(problem, time_limit=deadline.seconds_left, gap=options.gap)
    except Interrupted as interruption:
        solution = interruption.solution
        deadline.interrupt()
    except Infeasible as error:
        raise _refusal(graph, options, formulation, budget, error) from None
    return _Solved(formulation, problem, solution)


def _refusal(
    graph: Graph,
    options: Options,
    formulation: Formulation,
    budget: _MemoryBudget,
    error: Infeasible,
) -> ParcompError:
    held = [
        (node, lifetime.tensors * int(formulation.shard_bytes(node).min()))
        for node, lifetime in budget.counted.items()
        if lifetime.start <= error.time < lifetime.end
    ]
    refusal = out_of_memory(graph, budget.limit or 0, error.least_usage, held)
    scope = "This is among the classic model's splits; --cost-model time has more"
    refusal.message += f". {scope}"
    refusal.is_peak = options.memory_limit is not None
    return refusal


def _warn_of_unfiltered(graph: Graph, nodes: list[int]) -> None:
    names = ", ".join(map(graph.name, nodes[:_OPS_NAMED]))
    if len(nodes) > _OPS_NAMED:
        names += ", ..."
    graph.warn(f"no split passes the filters for {names}, so the filters are ignored there")
