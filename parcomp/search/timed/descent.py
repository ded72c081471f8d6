"""Plans on one mesh: building one from recipes, and improving it one axis at a time."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from parcomp.cost.step import Estimate
from parcomp.cost.step_time import exposed_fraction
from parcomp.search import deadline
from parcomp.search.timed.axis_candidates import AxisCandidates
from parcomp.search.timed.choices import AxisChoices, all_replicated, on_finer_mesh
from parcomp.search.timed.cost_graph import CostGraph, Weights
from parcomp.search.timed.mesh import Mesh
from parcomp.search.timed.recipes import AxisRecipe
from parcomp.sharding.rule import Placement
from parcomp.solver import Infeasible, Problem, solve
from parcomp.support import progress

_SOLVER_WORK = 30_000_000
"""The budget for one problem, in units of about a nanosecond. Unlike a time limit, it gives the
same plan on every machine."""
_WORK_A_VARIABLE = 35_000
"""A replan gets at least this much for each variable. With less, the solver ends on a large graph
before it has found any change that takes many ops at once."""
_RECIPE_GAP, _REPLAN_GAP = 1e-6, 5e-4
"""The solver may stop this close to its bound."""
_LEAST_GAIN = 1e-5
"""A smaller relative improvement does not count, so that near ties do not prolong the search."""
_PROPOSALS = 3
"""How often the solver may try the same axes, each time with prices corrected by its last try."""
_SLACK_DIVISOR = 8
"""An axis that cannot make a plan fit frees all but an eighth of what it could. The last bytes
cost the most time, and another axis may free them for less."""
_MOST_SATURATION = 0.9
"""Work that hides communication is never taken to be quite free, or any amount of it would do."""
_OUTERMOST = 0
"""The position in a mesh of the axis with the largest stride."""


class CandidatePlan(NamedTuple):
    """A plan that the search considers. It has choices and a placement for each variable."""

    mesh: Mesh
    choices: Sequence[AxisChoices]
    placements: Sequence[Placement]
    estimate: Estimate

    @property
    def seconds(self) -> float:
        return self.estimate.time.seconds

    @property
    def peak_bytes(self) -> int:
        return self.estimate.peak.bytes

    def dominates(self, other: CandidatePlan) -> bool:
        return self.seconds <= other.seconds and self.peak_bytes <= other.peak_bytes

    def on_mesh(self, finer: Mesh) -> CandidatePlan:
        """The same plan, on a mesh that has all the borders of its own and more."""
        moved = {own: on_finer_mesh(own, self.mesh, finer) for own in set(self.choices)}
        return self._replace(mesh=finer, choices=[moved[own] for own in self.choices])


class CoordinateDescent:
    """The coordinates are the mesh axes: the solver replans one while the others are held."""

    def __init__(
        self, cost_graph: CostGraph, memory_limit: int, devices: int | None = None
    ) -> None:
        """Meshes cover `devices`, which are all of them unless told."""
        self.cost_graph, self.model = cost_graph, cost_graph.model
        self.devices = devices or self.model.graph.devices
        self.least_seconds = self.model.least_seconds() * self.model.graph.devices / self.devices
        """The work of the step, split evenly over those devices."""
        self.memory_limit = memory_limit
        self.is_optional = False
        """Whether another search has a plan that fits, so that this one may end without one."""
        self._overlap = self.model.prices.cluster.overlap
        self._live_at_peaks: dict[int, np.ndarray] = {}
        """For each time at which some plan has peaked, the live counts then."""
        self.front: list[CandidatePlan] = []
        """The plans so far than which no other is both faster and leaner."""

    @property
    def out_of_time(self) -> bool:
        may_end = self.is_optional or any(map(self.fits, self.front))
        return may_end and deadline.has_passed()

    def excess_bytes(self, plan: CandidatePlan) -> int:
        return max(plan.peak_bytes - self.memory_limit, 0)

    def fits(self, plan: CandidatePlan) -> bool:
        return plan.peak_bytes <= self.memory_limit

    def sort_key(self, plan: CandidatePlan) -> tuple[int, float]:
        """Fitting comes first, and speed second."""
        return self.excess_bytes(plan), plan.seconds

    def _improves(self, new: CandidatePlan, old: CandidatePlan) -> bool:
        """The order of `sort_key`, but by a margin of `_LEAST_GAIN`."""
        new_excess, old_excess = self.excess_bytes(new), self.excess_bytes(old)
        if new_excess < old_excess * (1 - _LEAST_GAIN):
            return True
        return new_excess <= old_excess and new.seconds < old.seconds * (1 - _LEAST_GAIN)

    def _plan(
        self, mesh: Mesh, candidates: Sequence[AxisCandidates], picks: Sequence[int]
    ) -> CandidatePlan:
        """The plan that the solver's picks make. Its estimate ignores the copy variables."""
        choices = [own.choices[pick] for own, pick in zip(candidates, picks)]
        placements = [own.placements[pick] for own, pick in zip(candidates, picks)]
        estimate = self.model.estimate(placements[: len(self.model.infos)])
        progress.count_plan()
        plan = CandidatePlan(mesh, choices, placements, estimate)
        if self.fits(plan):
            deadline.note_plan()
        if not any(other.dominates(plan) for other in self.front):
            self.front = [*(other for other in self.front if not plan.dominates(other)), plan]
        return plan

    def follow_recipes(self, mesh: Mesh, recipes: Sequence[AxisRecipe]) -> CandidatePlan:
        """The fastest plan in which each axis keeps to its recipe, whatever memory it takes.

        The axes are planned one after another, from the innermost.
        """
        choices = [all_replicated(mesh)] * len(self.cost_graph)
        outermost = {_OUTERMOST: recipes[0]} if mesh else {}
        if len(mesh) > 1:
            # The inner axes must see the batch already split over the outer one, so whatever the
            # outer recipe forces is filled in first.
            outer = self.cost_graph.candidates(mesh, choices, outermost, keep_current=False)
            choices = [own.choices[0] if len(own) == 1 else all_replicated(mesh) for own in outer]
        for axis in range(len(mesh) - 1, _OUTERMOST, -1):
            candidates, picks = self._fastest(mesh, choices, {axis: recipes[axis]})
            choices = [own.choices[pick] for own, pick in zip(candidates, picks)]
        return self._plan(mesh, *self._fastest(mesh, choices, outermost))

    def with_recipe(self, plan: CandidatePlan, axis: int, recipe: AxisRecipe) -> CandidatePlan:
        """`plan` with one axis planned anew, whatever memory it takes."""
        return self._plan(plan.mesh, *self._fastest(plan.mesh, plan.choices, {axis: recipe}))

    def rearranged(
        self, plan: CandidatePlan, mesh: Mesh, sources: Sequence[int], recipe: AxisRecipe
    ) -> CandidatePlan:
        """A plan on `mesh`, whose axis `i` does what axis `sources[i]` does in `plan`."""
        moved = {own: tuple(own[axis] for axis in sources) for own in set(plan.choices)}
        wanted = [moved[own] for own in plan.choices]
        candidates = self.cost_graph.carried_over(mesh, wanted, recipe)
        if all(len(own) == 1 for own in candidates):
            return self._plan(mesh, candidates, [0] * len(candidates))
        problem = self.cost_graph.problem(candidates, self._weights(self.saturation(plan)))
        return self._plan(mesh, candidates, _solve(problem))

    def _fastest(
        self, mesh: Mesh, choices: Sequence[AxisChoices], open_axes: Mapping[int, AxisRecipe]
    ) -> tuple[list[AxisCandidates], list[int]]:
        """The candidates, and the solver's picks among them with no memory limit.

        There is no plan yet to take the exposed fraction from, so the overlap is taken to be full.
        """
        candidates = self.cost_graph.candidates(mesh, choices, open_axes, keep_current=False)
        problem = self.cost_graph.problem(candidates, self._weights(0))
        return candidates, solve(problem, work=_SOLVER_WORK, gap=_RECIPE_GAP).choices.tolist()

    def descend(self, plan: CandidatePlan, recipe: AxisRecipe, sweeps: int = 2) -> CandidatePlan:
        """Replans each axis in turn, from the innermost.

        It ends after `sweeps` over all axes, or once none gains. A deadline or Ctrl-C ends it
        too, and the best plan so far is returned.
        """
        axes = list(reversed(range(len(plan.mesh))))
        exhausted = 0  # How many axes in a row have nothing more to give.
        for axis in axes * sweeps:
            if exhausted >= len(axes) or self.out_of_time:
                break
            replanned = self.replan(plan, [axis], recipe)
            if replanned is plan:
                exhausted += 1
            elif self.fits(replanned):
                # This axis has given all it can, until another one changes the plan.
                exhausted = 1
            else:
                # It held back some memory that it could free (see `_SLACK_DIVISOR`).
                exhausted = 0
            plan = replanned
        return plan

    def replan(self, plan: CandidatePlan, axes: Sequence[int], recipe: AxisRecipe) -> CandidatePlan:
        """The solver's best proposal for `axes`, or `plan` itself if none improves on it.

        If a proposal saturates the links and `plan` does not, or the reverse, the best plan lies
        near the edge of saturation, which the next proposals find by bisection.
        """
        candidates = self.candidates_around(plan, axes, recipe)
        best = latest = plan
        saturation, step = self.saturation(plan), 1.0
        for _ in range(_PROPOSALS):
            proposal = self._propose(latest, candidates, saturation)
            if self._improves(proposal, best):
                best = proposal
            miss = self.saturation(proposal) - saturation
            if not miss and (proposal is latest or self.fits(proposal)):
                # What the solver assumed of memory and of overlap came true.
                break
            if self.out_of_time:
                break
            if miss:
                step /= 2
                saturation += math.copysign(step, miss)
            latest = proposal
        return best

    def reweighed(
        self, plan: CandidatePlan, axis: int, recipe: AxisRecipe, saturation: float
    ) -> CandidatePlan:
        """The solver's proposal if the links were this saturated. It may be worse than `plan`."""
        return self._propose(plan, self.candidates_around(plan, [axis], recipe), saturation)

    @contextmanager
    def limited_to(self, memory_limit: int) -> Iterator[None]:
        usual, self.memory_limit = self.memory_limit, memory_limit
        try:
            yield
        finally:
            self.memory_limit = usual

    def candidates_around(
        self, plan: CandidatePlan, axes: Sequence[int], recipe: AxisRecipe
    ) -> list[AxisCandidates]:
        """The placements of `plan`, and those that differ from them only on `axes`."""
        open_axes = dict.fromkeys(axes, recipe)
        return self.cost_graph.candidates(plan.mesh, plan.choices, open_axes, keep_current=True)

    def problem_around(
        self,
        plan: CandidatePlan,
        candidates: Sequence[AxisCandidates],
        saturation: float | None = None,
    ) -> tuple[Problem, list[int]]:
        """The solver's problem with overlap and memory as they are near `plan`, and its picks.

        The picks are those that make `plan`. Memory is counted at one moment, which is the mean of
        the peaks seen so far, so that relieving one does not just bring back another. The peak of
        `plan` counts twice. The solver may add to that count as much as `plan` leaves free.
        """
        peak = plan.estimate.peak
        if peak.time not in self._live_at_peaks:
            self._live_at_peaks[peak.time] = self.model.memory.live_counts(peak.time)
        blend = np.mean([self._live_at_peaks[peak.time], *self._live_at_peaks.values()], axis=0)
        weights = self._weights(self.saturation(plan) if saturation is None else saturation)
        problem = self.cost_graph.problem(candidates, weights, blend)
        picks = [own.placements.index(p) for own, p in zip(candidates, plan.placements)]
        usage_limit = problem.peak(picks) + self.memory_limit - peak.bytes
        return dataclasses.replace(problem, usage_limit=max(usage_limit, 0)), picks

    def _propose(
        self, plan: CandidatePlan, candidates: Sequence[AxisCandidates], saturation: float
    ) -> CandidatePlan:
        """The solver's answer, which is `plan` itself if it changes nothing."""
        problem, start = self.problem_around(plan, candidates, saturation)
        try:
            picks = _solve(problem, start)
        except Infeasible as error:
            slack = (problem.peak(start) - error.least_usage) // _SLACK_DIVISOR
            picks = _solve(dataclasses.replace(problem, usage_limit=error.least_usage + slack))
        return plan if picks == start else self._plan(plan.mesh, candidates, picks)

    def saturation(self, plan: CandidatePlan) -> float:
        """1 if the plan has more communication than its work can hide, and otherwise 0."""
        return float(exposed_fraction(plan.estimate.time, self._overlap) == 1)

    def _weights(self, saturation: float) -> Weights:
        """As the links saturate, communication ceases to be hidden, and work is hidden instead."""
        compute = 1 - _MOST_SATURATION * saturation
        return Weights(compute, overlappable=1 - self._overlap * (1 - saturation))


def _solve(problem: Problem, start: list[int] | None = None) -> list[int]:
    work = max(_SOLVER_WORK, _WORK_A_VARIABLE * len(problem))
    return solve(problem, work=work, gap=_REPLAN_GAP, start=start).choices.tolist()
