"""Plans that use only the first devices of a cluster, while the others repeat their work."""

from __future__ import annotations

from collections.abc import Callable

from parcomp.analysis.strategies import divisors
from parcomp.search.timed.descent import CandidatePlan, CoordinateDescent


def best_on_fewer_devices(
    descent: CoordinateDescent,
    plan: CandidatePlan,
    search: Callable[[CoordinateDescent], CandidatePlan],
    ratio: int,
) -> CandidatePlan:
    """`plan`, or a faster one that `search` finds on fewer devices.

    Each count is at least `ratio` times smaller than the last. It ends where even an even split of
    the work would be too slow, or where the plan no longer fits.
    """
    best, last = plan, descent.devices
    work = descent.model.least_seconds() * descent.devices
    for devices in reversed(divisors(descent.devices)):
        if devices * ratio > last:
            continue
        if work / devices >= best.seconds or descent.out_of_time:
            break
        fewer = CoordinateDescent(
            descent.cost_graph, descent.memory_limit, descent.deadline, devices
        )
        found, last = search(fewer), devices
        if not descent.fits(found):
            break
        best = min(best, found, key=descent.sort_key)
    return best
