"""Improving on the starting plans. A descent ends at a local optimum, so several are run."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import NamedTuple

from parcomp.analysis.strategies import divisors
from parcomp.cost.step import StepCostModel
from parcomp.dialects.nn.base import Fused
from parcomp.ir.template import decomposition
from parcomp.search.timed.descent import CandidatePlan, CoordinateDescent
from parcomp.search.timed.mesh import Mesh, borders_of, subdivided
from parcomp.search.timed.recipes import Recipe


class _Effort(NamedTuple):
    """How widely to search. The time of the search grows with each of these."""

    meshes: int
    """On how many meshes the best start is descended from."""
    finalists: int
    """How many of the results go on to a finer mesh."""
    max_axes: int
    """How fine that mesh may be."""
    finer_sweeps: int
    """How often the axes of the finer mesh are swept."""
    every_border: bool
    """Whether any divisor of the device count may be a border, and not only a level of links."""
    axis_pairs: bool
    """Whether axes are also replanned two at a time, which squares the number of candidates."""


_THOROUGH = _Effort(
    meshes=6, finalists=3, max_axes=4, finer_sweeps=2, every_border=True, axis_pairs=True
)
"""benchmarks/search_quality.py holds this against an exact search."""
_QUICK = _Effort(
    meshes=2, finalists=1, max_axes=3, finer_sweeps=1, every_border=False, axis_pairs=False
)
"""Three axes are enough for data and tensor parallelism and one more level of links."""

_THOROUGH_UP_TO_GROUPS = 300
"""With more node groups than this, the thorough search would take many seconds."""
_SWEEPS_TO_FIT = 4
"""The extra sweeps for a plan that is still too large, since the alternative is a refusal."""


def pinned_borders(model: StepCostModel) -> list[int]:
    """The borders that a mesh needs if other ops are to be split as the pinned ones are."""
    return [border for info in model.infos if info.fixed for border in borders_of(info.fixed.axes)]


def _size(model: StepCostModel) -> int:
    """The number of node groups. A norm or its like counts as its steps, so that a transformer
    block, whose ops have many factors and so many candidates, is not taken for a small graph."""
    size = 0
    for info in model.infos:
        has_steps = issubclass(info.signature.kind, Fused) and not info.signature.rule.flops
        size += len(decomposition(info.signature).steps) if has_steps else 1
    return size


def improve(
    descent: CoordinateDescent, starts: Sequence[CandidatePlan], recipe: Recipe
) -> CandidatePlan:
    """A plan that is no worse than any of `starts`. What it changes keeps to `recipe`."""
    effort = _THOROUGH if _size(descent.model) <= _THOROUGH_UP_TO_GROUPS else _QUICK
    best_by_mesh: dict[Mesh, CandidatePlan] = {}
    for start in sorted(starts, key=descent.sort_key):
        best_by_mesh.setdefault(start.mesh, start)
    chosen_starts = list(best_by_mesh.values())[: effort.meshes]
    plans = sorted((descent.descend(plan, recipe) for plan in chosen_starts), key=descent.sort_key)
    plans += [_refine(descent, plan, recipe, effort) for plan in plans[: effort.finalists]]
    best = min(plans, key=descent.sort_key)
    if descent.fits(best):
        return best
    return descent.descend(best, recipe, sweeps=_SWEEPS_TO_FIT)


def _refine(
    descent: CoordinateDescent, plan: CandidatePlan, recipe: Recipe, effort: _Effort
) -> CandidatePlan:
    """Descends again on a finer mesh, where the parts of one axis can do different things."""
    cluster = descent.model.prices.cluster
    borders = pinned_borders(descent.model)
    borders += itertools.accumulate((link.size for link in cluster.links), operator.mul)
    if effort.every_border:
        borders += divisors(descent.devices)
    finer = subdivided(plan.mesh, borders, effort.max_axes)
    if finer != plan.mesh:
        plan = descent.descend(plan.on_mesh(finer), recipe, sweeps=effort.finer_sweeps)
    if effort.axis_pairs and len(plan.mesh) > 1:
        plan = descent.descend(plan, recipe, axes_at_once=2)
    return plan
