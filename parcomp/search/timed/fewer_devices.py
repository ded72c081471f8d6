"""Plans that use only the first devices of a cluster, while the others repeat their work."""

from __future__ import annotations

from collections.abc import Iterator

from parcomp.analysis.strategies import divisors
from parcomp.search.timed.baselines import expert_plans
from parcomp.search.timed.descent import CandidatePlan, CoordinateDescent
from parcomp.search.timed.improve import adjust, improve, is_long_search
from parcomp.search.timed.recipes import AxisRecipe

_RECIPE_RATIO = 4
"""The counts on which only recipes are tried lie this far apart, as nobody asked for that."""
_CONTENDER = 1.25
"""A count gets the full search if a short one comes within this ratio of the best plan."""


def best_on_fewer_devices(
    descent: CoordinateDescent, plan: CandidatePlan, recipe: AxisRecipe
) -> CandidatePlan:
    """`plan`, or a faster one on any number of devices that divides theirs."""
    best, tried = plan, []
    for fewer in _smaller(descent, ratio=1):
        if fewer.least_seconds >= best.seconds and descent.fits(best):
            break
        starts = [expert.plan for expert in expert_plans(fewer)]
        found = adjust(fewer, starts, recipe)
        if not fewer.fits(found):
            break
        tried.append((found, fewer, starts))
        best = min(best, found, key=descent.sort_key)
    for found, fewer, starts in sorted(tried, key=lambda each: each[0].seconds):
        promise = max(found.seconds / _CONTENDER, fewer.least_seconds)
        if promise < best.seconds and is_long_search(fewer, starts):
            best = min(best, improve(fewer, starts, recipe), key=descent.sort_key)
    return best


def best_recipe_on_fewer_devices(descent: CoordinateDescent, plan: CandidatePlan) -> CandidatePlan:
    """`plan`, or a faster expert plan on a few smaller numbers of devices."""
    best = plan
    for fewer in _smaller(descent, _RECIPE_RATIO):
        if fewer.least_seconds >= best.seconds:
            break
        found = min((expert.plan for expert in expert_plans(fewer)), key=fewer.sort_key)
        if not fewer.fits(found):
            break
        best = min(best, found, key=descent.sort_key)
    return best


def _smaller(descent: CoordinateDescent, ratio: int) -> Iterator[CoordinateDescent]:
    """For ever fewer devices, each count at least `ratio` times smaller than the last."""
    last = descent.devices
    for devices in reversed(divisors(descent.devices)[:-1]):
        if devices * ratio <= last and not descent.out_of_time:
            last = devices
            yield CoordinateDescent(descent.cost_graph, descent.memory_limit, devices)
