"""Improving on the starting plans, by a best-first search over moves.

A descent ends at a local optimum, and a start's time says little about where. So many lines of
plans are open at once, and the move that promises the fastest plan is made next, whichever line it
belongs to. A move promises to close some share of the gap between its plan and the lower bound.
"""

from __future__ import annotations

import heapq
import itertools
import math
import operator
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from parcomp.analysis.strategies import divisors
from parcomp.cost.step import StepCostModel
from parcomp.search.timed.descent import CandidatePlan, CoordinateDescent
from parcomp.search.timed.mesh import Mesh, borders_of, rearrangements, subdivided
from parcomp.search.timed.recipes import Recipe

# The share of the gap that each kind of move hopes to close. benchmarks/search_rivals.py and
# benchmarks/search_quality.py show what a change to these does.
_HOPE_OF_START = 0.6
_HOPE_OF_LATER_START = 0.3
"""For a start that is not the best on its mesh."""
_HOPE_OF_NEW_AXIS = 0.25
"""For an axis that has not been open since its line came to this mesh."""
_HOPE_OF_SWEEP = 0.21
"""For an axis that has been open, before another one changed the plan."""
_HOPE_OF_LINK_BORDER = 0.2
_HOPE_OF_OTHER_BORDER = 0.15
_HOPE_OF_REARRANGING = 0.2
_HOPE_OF_RESTART = 0.12
_HOPE_OF_PAIR = 0.1

_NOTABLE_GAIN = 0.005
"""The share of the step that a move must promise, and must gain for its line to go on."""
_MAX_AXES = 4
_EXCESS_POWER = 2
"""A plan that is too large counts as slower by this power of its peak over the limit."""

# Effort is counted in replans of one axis. Unlike a time limit, that gives the same plan on every
# machine.
_EFFORT_OF_REARRANGING, _EFFORT_OF_RESTART, _EFFORT_OF_PAIR = 0.35, 1.5, 12
_LEAST_EFFORT = 10
_EFFORT_TIMES_SIZE = 100_000
"""A smaller `CostGraph.size` affords more replans. This is about two seconds of them."""
_MANY_DIVISORS = 10
"""A number of devices with fewer divisors has fewer meshes, and gets less effort."""
_SWEEPS_TO_FIT = 4
"""The extra sweeps for a plan that is still too large, since the alternative is a refusal."""


class _Move(NamedTuple):
    promise: float
    number: int
    """Breaks ties in favour of the earlier move."""
    effort: float
    make: Callable[[], None]


class _Line(NamedTuple):
    """A descent on one mesh that is under way."""

    plan: CandidatePlan
    pending: tuple[int, ...]
    """The axes to replan, in this order."""
    unopened: frozenset[int]
    to_beat: float = math.inf
    """The score of the plan whose mesh it subdivides. Unless it gains on that, it ends."""


def pinned_borders(model: StepCostModel) -> list[int]:
    """The borders that a mesh needs if other ops are to be split as the pinned ones are."""
    return [border for info in model.infos if info.fixed for border in borders_of(info.fixed.axes)]


def improve(
    descent: CoordinateDescent, starts: Sequence[CandidatePlan], recipe: Recipe
) -> CandidatePlan:
    """A plan that is no worse than any of `starts`. What it changes keeps to `recipe`."""
    variety = min(len(divisors(descent.devices)) / _MANY_DIVISORS, 1)
    most_effort = variety * _EFFORT_TIMES_SIZE / descent.cost_graph.size
    return _BestFirst(descent, starts, recipe, most_effort).run()


def adjust(
    descent: CoordinateDescent, starts: Sequence[CandidatePlan], recipe: Recipe
) -> CandidatePlan:
    """As `improve` with the least effort, for a search that goes on under another limit."""
    return _BestFirst(descent, starts, recipe, most_effort=0).run()


def _inner_first(mesh: Mesh) -> tuple[int, ...]:
    return tuple(reversed(range(len(mesh))))


class _BestFirst:
    def __init__(
        self,
        descent: CoordinateDescent,
        starts: Sequence[CandidatePlan],
        recipe: Recipe,
        most_effort: float,
    ) -> None:
        self.descent, self.recipe, model = descent, recipe, descent.model
        self.best = min(starts, key=descent.sort_key)
        self._bound = model.least_seconds() * model.graph.devices / descent.devices
        sizes = (link.size for link in model.prices.cluster.links)
        self._link_borders = [*pinned_borders(model), *itertools.accumulate(sizes, operator.mul)]
        self._moves: list[_Move] = []
        self._numbers = itertools.count()
        self._met: set[tuple[Mesh, float]] = set()
        self._restarted: set[Mesh] = set()
        self._spent = 0.0
        self._most_effort = most_effort
        on_mesh: Counter[Mesh] = Counter()
        for start in sorted(starts, key=self._score):
            if not on_mesh[start.mesh]:
                self._open_line(start, _HOPE_OF_START)
            elif len(start.mesh) > 1 or start is self.best:
                self._open_line(start, _HOPE_OF_LATER_START)
            on_mesh[start.mesh] += 1

    def run(self) -> CandidatePlan:
        """A deadline or Ctrl-C ends it too, with the best plan so far."""
        while self._moves and not self.descent.out_of_time:
            move = heapq.heappop(self._moves)
            fits = self.descent.fits(self.best)
            if fits and move.promise > self.best.seconds * (1 - _NOTABLE_GAIN):
                break
            if self._spent + move.effort <= self._budget():
                self._spent += move.effort
                try:
                    move.make()
                except KeyboardInterrupt:
                    self.descent.deadline = -math.inf
        if self.descent.fits(self.best):
            return self.best
        return self.descent.descend(self.best, self.recipe, sweeps=_SWEEPS_TO_FIT)

    def _budget(self) -> float:
        """The effort to spend in all, which is less where less is left to gain."""
        gap = 1 - self._bound / self.best.seconds if self.best.seconds else 0
        return max(_LEAST_EFFORT, gap * self._most_effort)

    def _score(self, plan: CandidatePlan) -> float:
        """Lower is better. A fast plan that is a little too large is worth working on."""
        limit = self.descent.memory_limit
        if limit <= 0:
            return plan.peak_bytes
        return plan.seconds * max(plan.peak_bytes / limit, 1) ** _EXCESS_POWER

    def _offer(
        self, plan: CandidatePlan, hope: float, effort: float, make: Callable[[], None]
    ) -> None:
        score = self._score(plan)
        promise = score - hope * (score - self._bound)
        heapq.heappush(self._moves, _Move(promise, next(self._numbers), effort, make))

    def _is_new(self, plan: CandidatePlan) -> bool:
        """Takes note of a plan. Lines often run into each other, and then one is enough."""
        self.best = min(self.best, plan, key=self.descent.sort_key)
        key = plan.mesh, self._score(plan)
        is_new = key not in self._met
        self._met.add(key)
        return is_new

    def _open_line(self, plan: CandidatePlan, hope: float) -> None:
        if not plan.mesh or not self._is_new(plan):
            return
        axes = _inner_first(plan.mesh)
        orders = [axes]
        if not self.descent.fits(plan) and len(axes) > 1:
            # The first axis frees all the memory it can, even where another would pay less for it.
            orders.append(axes[::-1])
        for order in orders:
            self._offer(plan, hope, 1, partial(self._replan, _Line(plan, order, frozenset(axes))))

    def _replan(self, line: _Line) -> None:
        axis, *pending = line.pending
        plan = self.descent.replan(line.plan, [axis], self.recipe)
        if plan is not line.plan and not self._is_new(plan):
            return
        score, unopened = self._score(plan), line.unopened - {axis}
        gain = abs(1 - score / self._score(line.plan)) if score else 0
        if gain > _NOTABLE_GAIN:
            pending += [a for a in _inner_first(plan.mesh) if a != axis and a not in pending]
            if not self.descent.fits(plan):
                pending.append(axis)  # It held back some memory that it could free.
        if pending:
            hope = _HOPE_OF_NEW_AXIS if unopened else _HOPE_OF_SWEEP
            following = _Line(plan, tuple(pending), unopened, line.to_beat)
            self._offer(plan, hope, 1, partial(self._replan, following))
        elif score < line.to_beat * (1 - _NOTABLE_GAIN):
            self._branch(plan)

    def _branch(self, plan: CandidatePlan) -> None:
        """Offers the ways out of a plan that no single axis improves."""
        mesh, devices = plan.mesh, self.descent.devices
        finer_meshes: dict[Mesh, float] = {}
        for border in (*self._link_borders, *divisors(devices)):
            hope = _HOPE_OF_LINK_BORDER if border in self._link_borders else _HOPE_OF_OTHER_BORDER
            finer_meshes.setdefault(subdivided(mesh, [border], _MAX_AXES), hope)
        for finer, hope in finer_meshes.items():
            if finer != mesh:
                self._offer(plan, hope, 1, partial(self._subdivide, plan, finer))
        for other, sources, distance in rearrangements(mesh):
            move = partial(self._rearrange, plan, other, sources)
            self._offer(plan, _HOPE_OF_REARRANGING / distance**0.5, _EFFORT_OF_REARRANGING, move)
        if len(mesh) > 1 and mesh not in self._restarted:
            self._restarted.add(mesh)
            self._offer(plan, _HOPE_OF_RESTART, _EFFORT_OF_RESTART, partial(self._restart, mesh))
        for pair in itertools.combinations(_inner_first(mesh), 2):
            self._offer(plan, _HOPE_OF_PAIR, _EFFORT_OF_PAIR, partial(self._pair, plan, pair))

    def _subdivide(self, plan: CandidatePlan, finer: Mesh) -> None:
        """On a finer mesh, the two parts of one axis can do different things."""
        parts = tuple(axis for axis in _inner_first(finer) if finer[axis] not in plan.mesh)
        self._replan(_Line(plan.on_mesh(finer), parts, frozenset(parts), self._score(plan)))

    def _rearrange(self, plan: CandidatePlan, mesh: Mesh, sources: Sequence[int]) -> None:
        moved = self.descent.rearranged(plan, mesh, sources, self.recipe)
        self._open_line(moved, _HOPE_OF_NEW_AXIS)

    def _restart(self, mesh: Mesh) -> None:
        """Plans the mesh from nothing, so that no axis has a role that an expert gave it."""
        self._open_line(
            self.descent.follow_recipes(mesh, [self.recipe] * len(mesh)), _HOPE_OF_NEW_AXIS
        )

    def _pair(self, plan: CandidatePlan, axes: Sequence[int]) -> None:
        replanned = self.descent.replan(plan, axes, self.recipe)
        if self._score(replanned) < self._score(plan) * (1 - _NOTABLE_GAIN):
            self._open_line(replanned, _HOPE_OF_NEW_AXIS)
        else:
            self._is_new(replanned)
