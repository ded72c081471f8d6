"""What benchmarks/solver.py runs in processes of their own. Each prints one JSON object.

python benchmarks/solver_peers.py HiGHS|toulbar2 INSTANCE SECONDS
python benchmarks/solver_peers.py score INSTANCE PLAN
"""

from __future__ import annotations

import json
import sys
import time

import numpy as np

from parcomp.solver import FORBIDDEN, Problem
from parcomp.solver.iopddl import read_problem
from parcomp.support.files import read_text


def highs(problem: Problem, deadline: float) -> dict:
    from peers_ilp import solve_ilp

    result = solve_ilp(problem, deadline - time.monotonic())
    plan = None if result.choices is None else result.choices.tolist()
    return {"solution": plan, "lower_bound": result.lower_bound, "optimal": result.optimal}


def toulbar2(problem: Problem, deadline: float) -> dict:
    """The tables as they are, and a knapsack constraint at each time that could overflow."""
    import pytoulbar2

    top = FORBIDDEN // 1000  # Its sums of forbidden entries must not overflow.
    network = pytoulbar2.CFN(top)
    for node, costs in enumerate(np.split(problem.node_costs, problem.node_start[1:-1])):
        network.AddVariable(f"n{node}", range(len(costs)))
        network.AddFunction([node], costs.clip(max=top).tolist())
    tables = np.split(problem.table_costs.clip(max=top), problem.table_start[1:-1])
    for u, v, table in problem.edges.tolist():
        network.AddFunction([u, v], tables[table].tolist())
    if problem.usage_limit is not None:
        usages = [row.tolist() for row in np.split(problem.usages, problem.node_start[1:-1])]
        most = np.array([max(row) for row in usages])
        first, last = problem.intervals.T
        starts = np.unique(first[first < last])
        ends = np.unique(last[first < last])
        for moment in np.unique(starts[np.searchsorted(starts, ends) - 1]):
            live = np.flatnonzero((first <= moment) & (moment < last))
            if most[live].sum() > problem.usage_limit:
                terms = [(v, i, held) for v in live.tolist() for i, held in enumerate(usages[v])]
                network.AddGeneralizedLinearConstraint(terms, "<=", problem.usage_limit)
    found = network.Solve(timeLimit=max(1, int(deadline - time.monotonic())))
    return {
        "solution": found and found[0],
        "lower_bound": network.GetDDualBound(),
        "optimal": bool(found) and network.Limit is None,
    }


def main(job: str, instance: str, argument: str) -> None:
    started = time.monotonic()
    problem = read_problem(instance)
    if job == "score":
        plan = json.loads(read_text(argument))
        fits = problem.usage_limit is None or problem.peak(plan) <= problem.usage_limit
        print(json.dumps({"feasible": fits, "cost": problem.cost(plan)}))
    else:
        peer = {"HiGHS": highs, "toulbar2": toulbar2}[job]
        print(json.dumps(peer(problem, started + float(argument))))


if __name__ == "__main__":
    main(*sys.argv[1:])
