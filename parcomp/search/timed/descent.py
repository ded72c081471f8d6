"""Plans on a mesh: building one from recipes, and improving it axis by axis."""

from __future__ import annotations

import dataclasses
import itertools
import math
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from parcomp.cost.step import Estimate
from parcomp.search.timed import mesh as meshes
from parcomp.search.timed.cost_graph import Menu, Network
from parcomp.search.timed.mesh import COPY, Choices, Mesh
from parcomp.search.timed.recipes import Recipe
from parcomp.sharding.rule import Placement
from parcomp.solver import Infeasible, Problem, solve

_WORK = 30_000_000
"""The solver's budget for one problem, in units of about a nanosecond."""
_GAP = 1e-6
_GAIN = 1e-5
"""A smaller improvement than this does not count."""


class Draft(NamedTuple):
    mesh: Mesh
    choices: Sequence[Choices]
    placements: Sequence[Placement]
    estimate: Estimate


class Descent:
    """Every draft is judged by its true estimate; the solver's linear costs only propose."""

    def __init__(self, network: Network, limit: int, deadline: float = math.inf) -> None:
        self.network, self.step = network, network.step
        self.limit, self.deadline = limit, deadline
        self.hidden = 1 - self.step.timing.cluster.overlap
        self._peaks: dict[int, np.ndarray] = {}

    @property
    def late(self) -> bool:
        return time.monotonic() > self.deadline

    def rank(self, draft: Draft) -> tuple[int, float]:
        """Fitting comes first, and speed second."""
        return max(draft.estimate.peak - self.limit, 0), draft.estimate.seconds

    def better(self, new: Draft, old: Draft) -> bool:
        (over, seconds), (old_over, old_seconds) = self.rank(new), self.rank(old)
        return over < old_over * (1 - _GAIN) or (
            over <= old_over and seconds < old_seconds * (1 - _GAIN)
        )

    def _draft(self, mesh: Mesh, menus: Sequence[Menu], picked: Sequence[int]) -> Draft:
        choices = [menu.choices[i] for menu, i in zip(menus, picked)]
        placements = [menu.placements[i] for menu, i in zip(menus, picked)]
        return Draft(
            mesh, choices, placements, self.step.estimate(placements[: len(self.step.kinds)])
        )

    def follow(self, mesh: Mesh, recipes: Sequence[Recipe], base: Draft | None = None) -> Draft:
        """One recipe for each axis, innermost first, whatever the memory.

        With `base`, only the outermost axis is planned anew.
        """
        network = self.network
        choices = base.choices if base else [(COPY,) * len(mesh)] * len(network.kinds)
        axes = range(min(len(mesh), 1)) if base else range(len(mesh))
        if not base and len(mesh) > 1:
            # The inner axes are planned with the batch already split over the outer one.
            menus = network.menus(mesh, choices, {0: recipes[0]}, keep=False)
            choices = [
                menu.choices[0] if len(menu.choices) == 1 else (COPY,) * len(mesh) for menu in menus
            ]
        for ruled in [{axis: recipes[axis]} for axis in reversed(axes)] or [{}]:
            menus = network.menus(mesh, choices, ruled, keep=False)
            picked = solve(network.problem(menus, self.hidden, None, None), work=_WORK, gap=_GAP)
            choices = [menu.choices[i] for menu, i in zip(menus, picked.choices.tolist())]
        return self._draft(mesh, menus, picked.choices.tolist())

    def on(self, draft: Draft, finer: Mesh) -> Draft:
        """The same plan on a mesh with more borders."""
        rows = {row: meshes.refined(row, draft.mesh, finer) for row in set(draft.choices)}
        return draft._replace(mesh=finer, choices=[rows[row] for row in draft.choices])

    def problem(
        self, draft: Draft, menus: Sequence[Menu], weight: float
    ) -> tuple[Problem, list[int]]:
        """Memory is weighed at the peaks seen so far, and gets the room that the draft leaves."""
        self._peaks.setdefault(draft.estimate.peak_time, self.step.alive(draft.estimate.peak_time))
        alive = np.mean([self._peaks[draft.estimate.peak_time], *self._peaks.values()], axis=0)
        start = [menu.placements.index(p) for menu, p in zip(menus, draft.placements)]
        problem = self.network.problem(menus, weight, alive, None)
        room = problem.peak(start) + self.limit - draft.estimate.peak
        return dataclasses.replace(problem, usage_limit=max(room, 0)), start

    def _proposal(self, draft: Draft, menus: Sequence[Menu], weight: float) -> Draft:
        problem, start = self.problem(draft, menus, weight)
        try:
            solution = solve(problem, work=_WORK, gap=_GAP, start=start)
        except Infeasible as error:
            # This axis cannot free enough alone, so it frees nearly all that it can.
            room = error.least_usage + (problem.peak(start) - error.least_usage) // 8
            solution = solve(dataclasses.replace(problem, usage_limit=room), work=_WORK, gap=_GAP)
        picked = solution.choices.tolist()
        return draft if picked == start else self._draft(draft.mesh, menus, picked)

    def replan(self, draft: Draft, axes: Sequence[int], recipe: Recipe) -> Draft:
        """The best of the draft and of what the solver proposes for `axes`."""
        menus = self.network.menus(
            draft.mesh, draft.choices, dict.fromkeys(axes, recipe), keep=True
        )
        best = trial = draft
        for _ in range(3):
            weight = self.weight(trial)
            previous, trial = trial, self._proposal(trial, menus, weight)
            best = trial if self.better(trial, best) else best
            # A proposal that overflows, or that changes what can hide, was priced wrongly.
            if trial is previous or not (self.rank(trial)[0] or self.weight(trial) != weight):
                break
        return best

    def weight(self, draft: Draft) -> float:
        """What a further second of background traffic would add to the step."""
        _, compute, background, *_ = draft.estimate
        return self.hidden if (1 - self.hidden) * background <= compute else 1.0

    def descend(self, draft: Draft, recipe: Recipe, together: int = 1, rounds: int = 2) -> Draft:
        """Replans each set of `together` axes in turn, until none gains, time is up or Ctrl-C."""
        sets = list(itertools.combinations(range(len(draft.mesh)), min(together, len(draft.mesh))))
        idle = 0
        for axes in sets[::-1] * rounds:
            if idle >= len(sets) or self.late:
                break
            try:
                previous, draft = draft, self.replan(draft, axes, recipe)
            except KeyboardInterrupt:
                self.deadline = -math.inf
                break
            idle = idle + 1 if draft is previous else 0 if self.rank(draft)[0] else 1
        return draft
