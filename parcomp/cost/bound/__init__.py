"""A lower bound on the step time of any plan. docs/lower-bound.md has the proof."""

from parcomp.cost.bound.fill import filled_seconds
from parcomp.cost.bound.total import least_step_seconds
from parcomp.cost.bound.work import LeastWork

__all__ = ["LeastWork", "filled_seconds", "least_step_seconds"]
