"""A solver `Problem` as the integer linear program that Alpa and XLA use, solved by HiGHS."""

from __future__ import annotations

import time
from dataclasses import dataclass

import highspy
import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import sparse

from parcomp.solver import FORBIDDEN, Problem


@dataclass(frozen=True)
class PeerResult:
    """`choices` is None if no plan was found. `seconds` leaves out building the model."""

    choices: NDArray[np.int64] | None
    lower_bound: float
    optimal: bool
    seconds: float


def solve_ilp(problem: Problem, time_limit: float | None = None) -> PeerResult:
    """Solves to a gap of zero. The time limit includes building the model."""
    started = time.perf_counter()
    program = _Program()
    program.add_columns(problem.node_costs, upper=problem.node_costs < FORBIDDEN)
    owners = np.repeat(np.arange(len(problem)), problem.sizes)
    program.add_terms(program.add_rows(len(problem), 1) + owners, np.arange(len(owners)), 1)
    _add_edges(program, problem)
    if problem.usage_limit is not None and problem.usages is not None:
        _add_memory(program, problem, owners)

    highs = highspy.Highs()
    highs.setOptionValue("output_flag", False)
    highs.setOptionValue("mip_rel_gap", 0.0)
    scale = program.pass_to(highs, integers=len(owners))
    built = time.perf_counter()
    if time_limit is not None:
        highs.setOptionValue("time_limit", max(time_limit - (built - started), 0.01))
    highs.run()
    seconds, info = time.perf_counter() - built, highs.getInfo()
    choices = None
    if info.primal_solution_status == highspy.kSolutionStatusFeasible:
        taken = np.array(highs.getSolution().col_value[: len(owners)]) > 0.5
        choices = np.flatnonzero(taken) - problem.node_start[:-1]
    optimal = highs.getModelStatus() == highspy.HighsModelStatus.kOptimal
    return PeerResult(choices, max(info.mip_dual_bound * scale, 0), optimal, seconds)


def _add_edges(program: _Program, problem: Problem) -> None:
    """A variable for each allowed pair; its row and column sums equal the nodes' variables."""
    sizes, start = problem.sizes, problem.node_start
    for u, v, table in problem.edges.tolist():
        costs = problem.table_costs[problem.table_start[table] : problem.table_start[table + 1]]
        allowed = np.flatnonzero(costs < FORBIDDEN)
        pairs = program.add_columns(costs[allowed], upper=1) + np.arange(len(allowed))
        for node, choices in zip((u, v), np.divmod(allowed, sizes[v])):
            first, own = program.add_rows(sizes[node], 0), np.arange(sizes[node])
            program.add_terms(first + choices, pairs, 1)
            program.add_terms(first + own, start[node] + own, -1)


def _add_memory(program: _Program, problem: Problem, owners: NDArray[np.int64]) -> None:
    """A running total, as a share of the limit, at each time when some node starts."""
    intervals = np.tile([0, 1], (len(problem), 1))
    if problem.intervals is not None:
        intervals = problem.intervals
    times = np.unique(intervals[:, 0])
    first, last = np.searchsorted(times, intervals[owners]).T
    steps = np.arange(len(times))
    rows = program.add_rows(len(times), 0)
    totals = program.add_columns(np.zeros(len(times)), upper=1e6) + steps
    program.add_terms(rows + steps, totals, -1)
    program.add_terms(rows + steps[1:], totals[:-1], 1)
    millionths = problem.usages * (1e6 / (problem.usage_limit or 1e-6))
    for step, sign in ((first, 1), (last, -1)):
        live = np.flatnonzero((first < last) & (step < len(times)) & (millionths > 0))
        program.add_terms(rows + step[live], live, sign * millionths[live])


class _Program:
    """Equality rows over columns that run from 0 to an upper bound."""

    def __init__(self) -> None:
        self.rows = self.columns = 0
        self.costs: list[NDArray] = []
        self.uppers: list[NDArray] = []
        self.sums: list[NDArray] = []
        self.terms: list[tuple[NDArray, NDArray, NDArray]] = []

    def add_columns(self, costs: NDArray, upper: ArrayLike) -> int:
        self.costs.append(np.where(costs < FORBIDDEN, costs, 0))
        self.uppers.append(np.full(len(costs), upper, float))
        self.columns += len(costs)
        return self.columns - len(costs)

    def add_rows(self, count: int, total: float) -> int:
        self.sums.append(np.full(count, total, float))
        self.rows += count
        return self.rows - count

    def add_terms(self, rows: NDArray, columns: NDArray, factors: ArrayLike) -> None:
        self.terms.append((rows, columns, np.full(len(rows), factors, float)))

    def pass_to(self, highs: highspy.Highs, integers: int) -> float:
        """Gives the unit of cost, which grows where costs are too large for HiGHS."""
        rows, columns, factors = map(np.concatenate, zip(*self.terms))
        matrix = sparse.csc_array((factors, (rows, columns)), (self.rows, self.columns))
        costs = np.concatenate(self.costs).astype(float)
        scale = 2.0 ** max(0, np.frexp(costs.max(initial=1))[1] - 40)
        lp = highspy.HighsLp()
        lp.num_row_, lp.num_col_ = matrix.shape
        lp.col_cost_ = costs / scale
        lp.col_lower_, lp.col_upper_ = np.zeros(self.columns), np.concatenate(self.uppers)
        lp.row_lower_ = lp.row_upper_ = np.concatenate(self.sums)
        lp.a_matrix_.start_, lp.a_matrix_.index_ = matrix.indptr, matrix.indices
        lp.a_matrix_.value_ = matrix.data
        highs.passModel(lp)
        highs.changeColsIntegrality(integers, np.arange(integers), np.ones(integers, np.uint8))
        return scale
