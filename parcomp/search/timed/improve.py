"""Improving on the starting plans, by a best-first search over moves.

A descent ends at a local optimum, and a start's time says little about where. So many lines of
plans are open at once, and the move that promises the fastest plan is made next, whichever line it
belongs to. A move promises to close some share of the gap between its plan and the lower bound.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from parcomp.analysis.strategies import divisors
from parcomp.cost.step import StepCostModel
from parcomp.search.timed.baselines import batch_size
from parcomp.search.timed.descent import CandidatePlan, CoordinateDescent
from parcomp.search.timed.mesh import Mesh, borders_of, mesh_of, rearrangements, subdivided
from parcomp.search.timed.recipes import AxisRecipe, batch_or


class _Kind(NamedTuple):
    """A kind of move. benchmarks/search_rivals.py shows what a change to its numbers does."""

    name: str
    hope: float
    """The share of the gap that it promises to close."""
    effort: float
    """In replans of one axis. Unlike a time limit, that gives the same plan on every machine."""
    patience: float
    """After this many moves of the kind in a row have given no better plan, its hope is half."""


_START = _Kind("the first replan of a start", hope=0.6, effort=1, patience=math.inf)
_NEW_AXIS = _Kind("an axis that its line has not opened", hope=0.3, effort=1, patience=20)
_SWEEP = _Kind("an axis again, after another has gained", hope=0.21, effort=1, patience=10)
_SUBDIVIDE = _Kind("subdivide", hope=0.2, effort=1, patience=6)
_REARRANGE = _Kind("rearrange", hope=0.2, effort=0.4, patience=8)
_RESTART = _Kind("restart", hope=0.3, effort=2, patience=4)
_REWEIGH = _Kind("reweigh", hope=0.25, effort=0.3, patience=4)
_SQUEEZE = _Kind("squeeze", hope=0.15, effort=1, patience=3)
_PAIR = _Kind("pair", hope=0.1, effort=12, patience=2)

_SECOND_CHOICE = 0.5
"""The part of its hope that is left to a start which is not the best on its mesh, and to a restart
of a mesh with more than two axes."""
_PLAIN_BORDER = 0.75
"""The same for a border that is neither a level of links nor a pin's."""
_NOTABLE_GAIN = 0.005
"""The share of the step that a move must promise, and must gain for its line to go on."""
_MAX_AXES = 4
_SATURATIONS = (0, 0.5, 1)
_SQUEEZED = 0.75
"""The share of its memory that a plan is to keep when it is squeezed."""
_EXCESS_POWER = 2
"""A plan that is too large counts as slower by this power of its peak over the limit."""

_LEAST_EFFORT, _MOST_EFFORT = 10, 100
_EFFORT_TIMES_SIZE = 100_000
"""A smaller `CostGraph.size` affords more replans. This is a few seconds of them."""
_MANY_DIVISORS = 10
"""A number of devices with fewer divisors has fewer meshes, and gets less effort."""
_UNLIMITED = 1 << 62
_SWEEPS_TO_FIT = 4
"""The extra sweeps for a plan that is still too large, since the alternative is a refusal."""


class _Move(NamedTuple):
    kind: _Kind
    score: float
    """That of the plan from which it starts."""
    share: float
    """The part of its kind's hope that it has."""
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
    descent: CoordinateDescent, starts: Sequence[CandidatePlan], recipe: AxisRecipe
) -> CandidatePlan:
    """A plan that is no worse than any of `starts`. What it changes keeps to `recipe`.

    The path of a long search turns on small things, so under each limit it would end somewhere
    else. It therefore ignores the limit at first, and goes on only if its plan is too large.
    """
    most_effort = _most_effort(descent)
    if descent.memory_limit <= 0 or not is_long_search(descent, starts):
        return _BestFirst(descent, starts, recipe, most_effort).run()
    with descent.limited_to(_UNLIMITED):
        starts = [*starts, *_more_starts(descent, {plan.mesh for plan in starts}, recipe)]
        fastest = _BestFirst(descent, starts, recipe, most_effort).run()
    if descent.fits(fastest):
        return fastest
    return _BestFirst(descent, [fastest, *descent.front, *starts], recipe, most_effort / 2).run()


def adjust(
    descent: CoordinateDescent, starts: Sequence[CandidatePlan], recipe: AxisRecipe
) -> CandidatePlan:
    """As `improve` with the least effort, for a search that goes on under another limit."""
    return _BestFirst(descent, starts, recipe, most_effort=0).run()


def is_long_search(descent: CoordinateDescent, starts: Sequence[CandidatePlan]) -> bool:
    """Whether `improve` would spend much more effort than `adjust`."""
    fastest = min(starts, key=lambda plan: plan.seconds)
    return _gap(descent, fastest) * _most_effort(descent) >= 2 * _LEAST_EFFORT


def _more_starts(
    descent: CoordinateDescent, known: Container[Mesh], recipe: AxisRecipe
) -> Iterator[CandidatePlan]:
    """On each other mesh of two axes, a plan whose outer axis splits the batch."""
    devices, rows = descent.devices, batch_size(descent.model)
    for outer in divisors(devices)[1:-1]:
        mesh = mesh_of(outer, devices // outer)
        if outer <= rows and mesh not in known and not descent.out_of_time:
            yield descent.follow_recipes(mesh, [batch_or(recipe), recipe])


def _most_effort(descent: CoordinateDescent) -> float:
    """What a search may spend if its best plan is as far from the bound as can be."""
    variety = min(len(divisors(descent.devices)) / _MANY_DIVISORS, 1)
    return variety * min(_EFFORT_TIMES_SIZE / descent.cost_graph.size, _MOST_EFFORT)


def _gap(descent: CoordinateDescent, plan: CandidatePlan) -> float:
    return 1 - descent.least_seconds / plan.seconds if plan.seconds else 0


def _inner_first(mesh: Mesh) -> tuple[int, ...]:
    return tuple(reversed(range(len(mesh))))


class _BestFirst:
    def __init__(
        self,
        descent: CoordinateDescent,
        starts: Sequence[CandidatePlan],
        recipe: AxisRecipe,
        most_effort: float,
    ) -> None:
        self.descent, self.recipe, model = descent, recipe, descent.model
        self.best = min(starts, key=descent.sort_key)
        self._most_effort, self._spent = most_effort, 0.0
        self._bound = descent.least_seconds
        sizes = (link.size for link in model.prices.cluster.links)
        self._link_borders = [*pinned_borders(model), *itertools.accumulate(sizes, operator.mul)]
        self._moves: list[_Move] = []
        self._failures: dict[_Kind, int] = defaultdict(int)
        self._met: set[tuple[Mesh, float]] = set()
        self._restarted: set[Mesh] = set()
        meshes = set()
        for start in sorted(starts, key=self._score):
            if start.mesh not in meshes:
                self._open_line(start, _START)
            elif len(start.mesh) > 1 or start is self.best:
                self._open_line(start, _START, _SECOND_CHOICE)
            meshes.add(start.mesh)

    def run(self) -> CandidatePlan:
        """A deadline or Ctrl-C ends it too, with the best plan so far."""
        descent = self.descent
        while move := self._take_move():
            if descent.out_of_time:
                return min(self.best, *descent.front, key=descent.sort_key)
            before = self._score(self.best)
            move.make()
            has_gained = self._score(self.best) < before * (1 - _NOTABLE_GAIN)
            self._failures[move.kind] = 0 if has_gained else self._failures[move.kind] + 1
        if descent.fits(self.best):
            return self.best
        leaner = descent.descend(self.best, self.recipe, sweeps=_SWEEPS_TO_FIT)
        if not descent.fits(leaner) and descent.out_of_time:
            return min(descent.front, key=descent.sort_key)
        return leaner

    def _take_move(self) -> _Move | None:
        """The most promising that there is effort left for, if it promises enough."""
        best = self.best
        effort_left = max(_LEAST_EFFORT, _gap(self.descent, best) * self._most_effort) - self._spent
        affordable = (move for move in self._moves if move.kind.effort <= effort_left)
        move = min(affordable, key=self._promise, default=None)
        if move is None:
            return None
        if self.descent.fits(best) and self._promise(move) > best.seconds * (1 - _NOTABLE_GAIN):
            return None
        self._moves.remove(move)
        self._spent += move.kind.effort
        return move

    def _promise(self, move: _Move) -> float:
        hope = move.share * move.kind.hope / (1 + self._failures[move.kind] / move.kind.patience)
        return move.score - hope * (move.score - self._bound)

    def _score(self, plan: CandidatePlan) -> float:
        """Lower is better. A fast plan that is a little too large is worth working on."""
        limit = self.descent.memory_limit
        if limit <= 0:
            return plan.peak_bytes
        return plan.seconds * max(plan.peak_bytes / limit, 1) ** _EXCESS_POWER

    def _offer(
        self, kind: _Kind, plan: CandidatePlan, make: Callable[[], None], share: float = 1
    ) -> None:
        self._moves.append(_Move(kind, self._score(plan), share, make))

    def _note(self, plan: CandidatePlan) -> bool:
        """Whether the plan is new. Lines often run into each other, and then one is enough."""
        self.best = min(self.best, plan, key=self.descent.sort_key)
        key = plan.mesh, self._score(plan)
        is_new = key not in self._met
        self._met.add(key)
        return is_new

    def _open_line(self, plan: CandidatePlan, kind: _Kind, share: float = 1) -> None:
        if not self._note(plan) or not plan.mesh:
            return
        axes = _inner_first(plan.mesh)
        orders = [axes]
        if not self.descent.fits(plan) and len(axes) > 1:
            # The first axis frees all the memory it can, even where another would pay less for it.
            orders.append(axes[::-1])
        for order in orders:
            line = _Line(plan, order, frozenset(axes))
            self._offer(kind, plan, partial(self._replan, line), share)

    def _replan(self, line: _Line) -> None:
        axis, *pending = line.pending
        plan = self.descent.replan(line.plan, [axis], self.recipe)
        score, before = self._score(plan), self._score(line.plan)
        if not self._note(plan) and score != before:
            return
        if abs(score - before) > _NOTABLE_GAIN * before:
            pending += [a for a in _inner_first(plan.mesh) if a != axis and a not in pending]
            if not self.descent.fits(plan):
                pending.append(axis)  # It held back some memory that it could free.
        if pending:
            rest = _Line(plan, tuple(pending), line.unopened - {axis}, line.to_beat)
            self._offer(_NEW_AXIS if rest.unopened else _SWEEP, plan, partial(self._replan, rest))
        elif score < line.to_beat * (1 - _NOTABLE_GAIN):
            self._branch(plan)
        elif len(plan.mesh) == 2:
            # Neither of the two axes gains alone. Together they are searched exactly.
            self._offer(_PAIR, plan, partial(self._pair, plan, _inner_first(plan.mesh)))

    def _branch(self, plan: CandidatePlan) -> None:
        """Offers the ways out of a plan that no single axis improves."""
        mesh = plan.mesh
        finer_meshes: dict[Mesh, float] = {}
        for border in (*self._link_borders, *divisors(self.descent.devices)):
            share = 1 if border in self._link_borders else _PLAIN_BORDER
            finer_meshes.setdefault(subdivided(mesh, [border], _MAX_AXES), share)
        for finer, share in finer_meshes.items():
            if finer != mesh:
                self._offer(_SUBDIVIDE, plan, partial(self._subdivide, plan, finer), share)
        for other, sources, distance in rearrangements(mesh):
            make = partial(self._rearrange, plan, other, sources)
            self._offer(_REARRANGE, plan, make, 1 / math.sqrt(distance))
        for pair in itertools.combinations(_inner_first(mesh), 2):
            self._offer(_PAIR, plan, partial(self._pair, plan, pair))
        self._offer_restart(plan)
        if self.descent.fits(plan):
            self._offer_other_prices(plan)

    def _offer_other_prices(self, plan: CandidatePlan) -> None:
        """The solver's costs are true only near a plan, so others can lead to a better one."""
        # Other weights can change only what overlappable communication adds to the gap.
        time, gap = plan.estimate.time, plan.seconds - self._bound
        share = min(time.overlappable / gap, 1) if gap > 0 else 0
        others = [other for other in _SATURATIONS if other != self.descent.saturation(plan)]
        for axis in range(len(plan.mesh)):
            self._offer(_SQUEEZE, plan, partial(self._squeeze, plan, axis))
            for saturation in others:
                self._offer(_REWEIGH, plan, partial(self._reweigh, plan, axis, saturation), share)

    def _subdivide(self, plan: CandidatePlan, finer: Mesh) -> None:
        """On a finer mesh, the two parts of one axis can do different things."""
        parts = tuple(axis for axis in _inner_first(finer) if finer[axis] not in plan.mesh)
        self._replan(_Line(plan.on_mesh(finer), parts, frozenset(parts), self._score(plan)))

    def _rearrange(self, plan: CandidatePlan, mesh: Mesh, sources: Sequence[int]) -> None:
        moved = self.descent.rearranged(plan, mesh, sources, self.recipe)
        self._open_line(moved, _NEW_AXIS)
        self._offer_restart(moved)

    def _offer_restart(self, plan: CandidatePlan) -> None:
        """Once for each mesh. On a single axis, any replan is as good as a restart."""
        if len(plan.mesh) > 1 and plan.mesh not in self._restarted:
            self._restarted.add(plan.mesh)
            share = 1 if len(plan.mesh) == 2 else _SECOND_CHOICE
            self._offer(_RESTART, plan, partial(self._restart, plan.mesh), share)

    def _restart(self, mesh: Mesh) -> None:
        """Plans the mesh from nothing, so that no axis has a role that an expert gave it."""
        plan = self.descent.follow_recipes(mesh, [self.recipe] * len(mesh))
        self._open_line(plan, _START, _SECOND_CHOICE if len(mesh) > 2 else 1)

    def _squeeze(self, plan: CandidatePlan, axis: int) -> None:
        """A leaner plan has split more weights, and from there other changes may gain."""
        with self.descent.limited_to(int(_SQUEEZED * plan.peak_bytes)):
            leaner = self.descent.replan(plan, [axis], self.recipe)
        # Replanning the same axis first would only undo it.
        others = tuple(other for other in _inner_first(plan.mesh) if other != axis)
        if self._note(leaner):
            line = _Line(leaner, (*others, axis), frozenset(), self._score(plan))
            self._offer(_SWEEP, leaner, partial(self._replan, line))

    def _reweigh(self, plan: CandidatePlan, axis: int, saturation: float) -> None:
        self._follow_gain(plan, self.descent.reweighed(plan, axis, self.recipe, saturation))

    def _pair(self, plan: CandidatePlan, axes: Sequence[int]) -> None:
        self._follow_gain(plan, self.descent.replan(plan, axes, self.recipe))

    def _follow_gain(self, old: CandidatePlan, new: CandidatePlan) -> None:
        if self._score(new) < self._score(old) * (1 - _NOTABLE_GAIN):
            self._open_line(new, _NEW_AXIS)
        else:
            self._note(new)
