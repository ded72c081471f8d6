"""The prices that a few known plans suggest (the master problem of column generation)."""

from __future__ import annotations

import numpy as np

from parcomp._native.prices import Prices
from parcomp.solver.problem import Choices, Floats


class MasterProblem:
    """Finds the cheapest weighted mean of its plans that fits on average, by the simplex method.

    Its dual values are the prices at which these plans give the highest Lagrangian bound. Any
    prices give a true bound, so rounding here can cost time but not correctness.
    """

    def __init__(self, prices: Prices) -> None:
        self._prices = prices
        self._plans: dict[bytes, Choices] = {}
        self._costs: list[float] = []
        self._excess: list[Floats] = []

    def add(self, plan: Choices, cost: int) -> bool:
        """False if the plan is known already."""
        if (key := plan.tobytes()) in self._plans:
            return False
        self._plans[key] = np.frombuffer(key, np.int32)
        self._costs.append(float(cost))
        return True

    def best_prices(self) -> tuple[Floats, float]:
        """A price for each watched time, and the bound that they give if no other plan exists."""
        times = len(self._prices)
        if self._excess and len(self._excess[0]) != times:
            self._excess = []
        self._excess += map(self._prices.excess, [*self._plans.values()][len(self._excess) :])
        # A plan at one price beyond all others stands in for those that fit, in case none is known.
        excess = np.array([np.zeros(times), *self._excess]).T
        scale = np.abs(excess).max(axis=1, keepdims=True) + 1
        excess[:, :1] = -1e-3 * scale
        costs = np.array([*np.zeros(times), 2 * max(self._costs) + 1, *self._costs])
        columns = np.block(
            [[np.eye(times), excess / scale], [np.zeros(times), np.ones(excess.shape[1])]]
        )
        duals = _dual_values(columns, costs)
        return np.maximum(-duals[:-1], 0) / scale[:, 0], float(duals[-1])


def _dual_values(columns: Floats, costs: Floats) -> Floats:
    """Of `min costs @ x` with `columns @ x = (0, ..., 0, 1)`; the first columns are feasible."""
    # SciPy's linprog would add 0.4 s of imports, and takes over ten times as long on these sizes.
    basis = np.arange(len(columns))
    inverse = np.eye(len(columns))
    inverse[:-1, -1] = -columns[:-1, basis[-1]]
    for _ in range(20 * len(columns) + 20):
        duals = (costs[basis, None] * inverse).sum(axis=0)
        reduced = costs - (duals[:, None] * columns).sum(axis=0)
        reduced[basis] = 0
        entering = reduced.argmin()
        direction = (inverse * columns[:, entering]).sum(axis=1)
        rows = np.flatnonzero(direction > 1e-11)
        if reduced[entering] >= -1e-12 * abs(duals[-1]) or not len(rows):
            break
        leaving = rows[(inverse[rows, -1] / direction[rows]).argmin()]
        pivot = inverse[leaving] / direction[leaving]
        inverse -= np.outer(direction, pivot)
        inverse[leaving], basis[leaving] = pivot, entering
    return duals
