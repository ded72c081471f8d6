"""The main facts of a plan, worded once for the text and for the page."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from parcomp.api.plan import Collective, Plan
from parcomp.api.plan_rows import Unit
from parcomp.cost.cluster import has_published_runs
from parcomp.search.outcome import BEST_RECIPE
from parcomp.sharding.routes import Traffic
from parcomp.sharding.spec import Dims
from parcomp.support.units import counted, show_bytes, show_seconds

_WORTH_STAGES = 0.25
_STAGES_HINT = "much of the step waits for other hosts, so --stages auto may be faster"
_WHOLE_PERCENT = 10
"""From here on, a percentage has no decimals."""
_TINY_SHARE = 0.002
"""A row that costs less than this share of all is left out of a folded table."""


_LEVEL = 0.005
"""Two plans whose times differ by less than this share are level."""
_NO_SECONDS = 1e-12


class Wording(NamedTuple):
    """How figures in one unit are written."""

    label: str
    show: Callable[[float], str]
    show_in_column: Callable[[float], str]
    """At one scale for all values, so that a column of them can be compared."""


WORDING = {
    Unit.SECONDS: Wording("step", show_seconds, lambda seconds: f"{seconds * 1e6:,.2f} us"),
    Unit.SCORE: Wording("cost", "{:,.2f}".format, "{:,.2f}".format),
}
"""For the units that a plan's cost can have."""


def repeated(name: str, times: int) -> str:
    return f"{name} x{times}" if times > 1 else name


def shape_text(shape: Dims) -> str:
    return "x".join(map(str, shape)) or "scalar"


def kind_text(kind: str) -> str:
    return kind.replace("_", " ")


def place_text(place: str | None) -> str:
    """A line of an installed package is given from the package's own folder."""
    return (place or "").rpartition("site-packages/")[2]


def reason_text(plan: Plan, collective: Collective) -> str:
    """With the value that a loop's port passes on in place of the port."""
    return " ".join(plan.rows.ports.get(word, word) for word in collective.reason.split(" "))


def heaviest(weights: Sequence[float], most: int) -> list[int]:
    """The positions of the rows that a folded table keeps, rising."""
    ranked = sorted(range(len(weights)), key=lambda position: -weights[position])[:most]
    least = _TINY_SHARE * sum(weights)
    return sorted(position for position in ranked if weights[position] >= least) or ranked[:1]


def collective_families(plan: Plan) -> list[list[Collective]]:
    families: dict[Hashable, list[Collective]] = {}
    for c in plan.collectives:
        families.setdefault((c.kind, c.bytes, c.axes, c.phase), []).append(c)
    return list(families.values())


def title(plan: Plan) -> str:
    devices = counted(plan.devices, "device")
    machine = f"{plan.cluster.name} ({devices})" if plan.cluster else devices
    subject = "Plan" if plan.fits else "Plan that does not fit,"
    return f"{subject} for {machine}, by the {plan.cost_model} cost model"


def _no_plan_faster(plan: Plan) -> str:
    """By steps a second, and rounded up, so that it is true of the step's time too."""
    percent = 100 * max(plan.cost / plan.lower_bound - 1, 0)
    digits = 1 if percent < _WHOLE_PERCENT else 0
    rounded = math.ceil(percent * 10**digits) / 10**digits
    return f"no plan is more than {rounded:.{digits}f}% faster"


def _standing(plan: Plan) -> str:
    if plan.optimal:
        return f"optimal among {plan.space}"
    if not plan.lower_bound:
        return "not proven optimal"
    if plan.rows.cost_unit is Unit.SECONDS:
        return f"and {_no_plan_faster(plan)} ({plan.space.removesuffix(' of this program')})"
    gap = math.ceil(max(1 - plan.lower_bound / plan.cost, 0) * 1e4) / 1e4
    return f"not proven optimal; gap {gap:.2%} to a lower bound on {plan.space}"


def _rate_text(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"


def _speed(plan: Plan) -> dict[str, str]:
    rows, facts = plan.rows, {}
    amount, unit = (rows.tokens, "tokens") if rows.tokens else (rows.examples, "examples")
    if plan.step_seconds and amount:
        rate = amount / plan.step_seconds
        each = _rate_text(rate / plan.devices)
        facts["speed"] = f"{_rate_text(rate)} {unit} a second, {each} a device (modelled)"
    if plan.mfu is not None and (work := rows.arithmetic):
        source = "the data sheet's" if work.is_data_sheet else "the cluster's reached rate of"
        peak = f"{work.device_rate / 1e12:,.4g} TFLOP/s in {work.dtype}"
        facts["MFU"] = f"{plan.mfu:.1%} of {source} {peak} (modelled)"
    return facts


def _experts(plan: Plan) -> dict[str, str]:
    if plan.expert_imbalance is None:
        return {}
    load = f"the busiest device gets {plan.expert_imbalance:g} times the mean load"
    return {"experts": f"where they are split, {load} (assumed; see --expert-imbalance)"}


def _accuracy(plan: Plan) -> dict[str, str]:
    if plan.cluster is None or plan.expected_error is None:
        return {}
    error = (
        f"half of published LLM runs are within {plan.expected_error:.0%} of their modelled time"
    )
    if has_published_runs(plan.cluster):
        return {"accuracy": f"on such devices, {error}"}
    return {"accuracy": f"no run on this device was fitted; on the worst unseen device, {error}"}


def against_best(plan: Plan) -> str:
    best = plan.baselines[BEST_RECIPE]
    if not best.fits:
        return "where no recipe fits"
    ratio = best.step_seconds / plan.cost if plan.cost else 1
    if abs(ratio - 1) < _LEVEL:
        return "level with the best recipe"
    return f"at {ratio:.2f} times the speed of the best recipe"


def best_recipe(plan: Plan) -> dict[str, str]:
    """By label. The two tools train only transformers."""
    if plan.best_recipe is None or not plan.baselines[BEST_RECIPE].fits:
        return {}
    tools = plan.best_recipe_settings.items() if plan.rows.is_transformer else ()
    return {"parcomp": f"--recipe {plan.best_recipe}"} | {name: str(x) for name, x in tools}


def beside_search(plan: Plan, searched: Plan) -> tuple[str, list[tuple[str, ...]]]:
    """A sentence, and for each kind of time that of the recipe, of the search, and the saving."""
    own = plan.rows.seconds_by_kind | {"step": plan.cost}
    other = searched.rows.seconds_by_kind | {"step": searched.cost}
    saved = {kind: own[kind] - other[kind] for kind in own}
    rows = [
        (kind, *map(_signed_seconds, (own[kind], other[kind], saved[kind])))
        for kind in own
        if max(own[kind], other[kind]) > _LEVEL**2 * plan.cost
    ]
    ratio = plan.cost / searched.cost if searched.cost else 1
    if abs(ratio - 1) < _LEVEL:
        return "The searched plan is level with the recipe.", rows
    verdict = f"The searched plan has {ratio:.2f} times the recipe's speed"
    if ratio < 1:
        return f"{verdict}{'' if plan.fits else ', and it fits'}.", rows
    return f"{verdict}, mostly from less {max(list(saved)[:-1], key=saved.__getitem__)}.", rows


def _signed_seconds(seconds: float) -> str:
    if abs(seconds) < _NO_SECONDS:
        return "0"
    return "-" * (seconds < 0) + show_seconds(abs(seconds))


def _could_use_stages(plan: Plan) -> bool:
    """Whether much of the step waits for other hosts, and nobody has considered a pipeline."""
    if plan.cluster is None or plan.rows.has_considered_stages:
        return False
    host, seconds = plan.cluster.links[0].size, 0.0
    for family in collective_families(plan):
        kind, size, group_size, _, axes, *_ = family[0]
        if any(axis.size * axis.stride > host for axis in axes):
            runs = sum(collective.runs for collective in family)
            seconds += runs * plan.rows.collective_cost(Traffic(kind, axes, size, group_size))
    return min(seconds, plan.cost - plan.lower_bound) > _WORTH_STAGES * plan.cost


def _hints(plan: Plan) -> dict[str, str]:
    if not plan.fits or plan.recipe or plan.cut_short:
        return {}
    if fewer := plan.rows.faster_on_fewer:
        devices, seconds = counted(fewer[0], "device"), show_seconds(fewer[1])
        fix = "--no-fully-use-devices lets the others idle"
        return {"hint": f"{devices} would be faster, at {seconds} or less; {fix}"}
    return {"hint": _STAGES_HINT} if _could_use_stages(plan) else {}


def figures(plan: Plan) -> dict[str, str]:
    """By name, in the order in which a reader wants them."""
    memory, limit = f"{show_bytes(plan.peak_memory)} a device at the peak", plan.rows.memory_limit
    if limit:
        memory += f", {'of' if plan.fits else 'OVER the'} {show_bytes(limit)}"
    wording = WORDING[plan.rows.cost_unit]
    collectives = counted(len(plan.collectives), "collective")
    if (runs := sum(collective.runs for collective in plan.collectives)) > len(plan.collectives):
        collectives = f"{runs:,} collective calls"
    return {
        **({"recipe": plan.recipe} if plan.recipe else {}),
        **({"model": plan.rows.workload} if plan.rows.workload else {}),
        wording.label: f"{wording.show(plan.cost)}, {_standing(plan)}",
        **({"search": plan.cut_short} if plan.cut_short else {}),
        **_speed(plan),
        **_accuracy(plan),
        "memory": memory,
        "traffic": f"{show_bytes(plan.bytes_sent)} sent by a device, in {collectives}",
        **_experts(plan),
        **_hints(plan),
    }
