"""Chooses one strategy per node, at least cost and within a memory limit. See docs/solver.md."""

from parcomp.solver.problem import FORBIDDEN, Infeasible, Interrupted, Problem, Solution
from parcomp.solver.search import solve

__all__ = ["FORBIDDEN", "Infeasible", "Interrupted", "Problem", "Solution", "solve"]
