"""A `Problem` checks everything that the native code relies on."""

import numpy as np
import pytest

from parcomp.errors import ParcompError
from parcomp.solver import Problem

GOOD = {
    "node_costs": [[1, 2], [3, 4, 5]],
    "edges": [(0, 1, 0)],
    "tables": [np.arange(6).reshape(2, 3)],
    "usages": [[1, 2], [3, 4, 5]],
    "intervals": [[0, 2], [2, 3]],
    "usage_limit": 4,
}


def test_cost_and_peak():
    problem = Problem.build(**GOOD)
    assert problem.cost([1, 2]) == 2 + 5 + 5
    assert problem.peak([1, 2]) == 5  # Intervals are half open, so the two never meet.
    assert Problem.build(**GOOD | {"intervals": None}).peak([1, 2]) == 7


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"node_costs": [[1, 2], []], "usages": None}, "node 1 has no choices"),
        ({"node_costs": [[1, -2], [3, 4, 5]]}, "node_costs must hold whole numbers"),
        ({"node_costs": [[1, 2.5], [3, 4, 5]]}, "node_costs must hold whole numbers"),
        ({"node_costs": [[1, 2**63], [3, 4, 5]]}, "node_costs must hold whole numbers"),
        ({"edges": [(0, 2, 0)]}, "edge 0 names node 2, but there are 2"),
        ({"edges": [(0, 2**32 + 1, 0)]}, "edge 0 names node 4294967297"),
        ({"edges": [(0, 1, 1)]}, "edge 0 names table 1"),
        ({"edges": [(0, 1)]}, "give rows of 3"),
        ({"edges": [(0, 0, 0)]}, "edge 0 has 6 costs.*give it 4"),
        ({"usages": [[1], [2, 3, 4, 5]]}, "give a usage per choice"),
        ({"intervals": [[0, 1]]}, "1 intervals for 2 nodes"),
        ({"usage_limit": -1}, "usage_limit is -1"),
        ({"usage_limit": 1.5}, "usage_limit is 1.5"),
    ],
)
def test_bad_problem_is_refused(change, message):
    with pytest.raises(ParcompError, match=message):
        Problem.build(**GOOD | change)


@pytest.mark.parametrize("starts", [[], [1, 2], [0, 3], [0, 3, 2]])
def test_bad_offsets_are_refused(starts):
    with pytest.raises(ParcompError, match="node_start must rise from 0 to 2"):
        Problem(np.array(starts), np.array([1, 2]), np.empty((0, 3)), np.array([0]), np.empty(0))


@pytest.mark.parametrize("plan", [[0], [0, 3], [-1, 0], [0.5, 0]])
def test_bad_plan_is_refused(plan):
    with pytest.raises(ParcompError):
        Problem.build(**GOOD).cost(plan)
