"""A plan as text for a terminal: the verdict, then the ops, then the collectives."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from parcomp.api.plan import Plan
from parcomp.api.plan_rows import OpRow, Unit
from parcomp.errors import printable
from parcomp.search.outcome import Alternative
from parcomp.support.units import show_bytes, show_seconds

_LONGEST_TABLE = 200
"""A table with more rows is folded."""
_FOLDED_ROWS = 40
_MOST_OPERANDS = 6
_WIDEST_COLUMN = 56
"""A longer cell pushes the rest of its own row aside, and no other."""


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


class _Row(NamedTuple):
    cells: tuple[str, ...]
    kin: Hashable
    """Rows that fold into one."""
    weight: float


def _table(header: Sequence[str], rows: Iterable[Sequence[str]], right: str) -> list[str]:
    """`right` holds the names of the columns that align to the right, between commas."""
    lines = [header, *([printable(cell) for cell in row] for row in rows)]
    widths = [min(max(map(len, column)), _WIDEST_COLUMN) for column in zip(*lines)]
    pads = [str.rjust if title in right.split(",") else str.ljust for title in header]
    return [
        "  ".join(pad(cell, width) for pad, cell, width in zip(pads, line, widths)).rstrip()
        for line in lines
    ]


def _folded_table(
    header: Sequence[str], rows: list[_Row], right: str, show: Callable[[float], str], fold: bool
) -> list[str]:
    """A long table lists equal rows once, and only the heaviest of those, in program order."""
    if not fold or len(rows) <= _LONGEST_TABLE:
        return _table(header, (row.cells for row in rows), right)
    families: dict[Hashable, list[_Row]] = {}
    for row in rows:
        families.setdefault(row.kin, []).append(row)
    weights = {kin: sum(row.weight for row in family) for kin, family in families.items()}
    shown = set(sorted(weights, key=lambda kin: -weights[kin])[:_FOLDED_ROWS])
    folded = ((f"{len(f):,}", *f[0].cells) for kin, f in families.items() if kin in shown)
    rest = [row.weight for row in rows if row.kin not in shown]
    note = "Equal rows are folded into the first"
    if rest:
        note += f", and {len(rest):,} lesser ones are left out ({show(sum(rest))} in all)"
    return [*_table(("count", *header), folded, f"count,{right}"), f"{note}; --all lists each."]


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def _abridged(items: Iterable[Any]) -> str:
    texts = list(map(str, items))
    if len(texts) > _MOST_OPERANDS:
        texts[_MOST_OPERANDS:] = ["..."]
    return ", ".join(texts)


def _strategy_text(strategy: Sequence[Sequence[int]]) -> str:
    """As `--pin` takes it."""
    return f"[{_abridged(map(list, strategy))}]".replace(" ", "")


def _shapes_text(op: OpRow) -> str:
    operands, results = (
        _abridged("x".join(map(str, tensor.local_shape)) or "scalar" for tensor in tensors)
        for tensors in (op.operands, op.results)
    )
    return f"{operands} -> {results}"


def _standing(plan: Plan) -> str:
    if plan.optimal:
        return f"optimal among {plan.space}"
    if not plan.lower_bound:
        return "not proven optimal"
    gap = math.ceil(max(1 - plan.lower_bound / plan.cost, 0) * 1e4) / 1e4
    return f"not proven optimal; gap {gap:.2%} to a lower bound on {plan.space}"


def summary(plan: Plan) -> tuple[str, dict[str, str]]:
    """A title, and the main facts by name."""
    devices = counted(plan.devices, "device")
    machine = f"{plan.cluster.name} ({devices})" if plan.cluster else devices
    memory, limit = f"{show_bytes(plan.peak_memory)} a device at the peak", plan.rows.memory_limit
    if limit:
        memory += f", {'of' if plan.peak_memory <= limit else 'OVER the'} {show_bytes(limit)}"
    wording = WORDING[plan.rows.cost_unit]
    collectives = counted(len(plan.collectives), "collective")
    facts = {
        wording.label: f"{wording.show(plan.cost)}, {_standing(plan)}",
        "memory": memory,
        "traffic": f"{show_bytes(plan.bytes_sent)} sent by a device, in {collectives}",
    }
    return f"Plan for {machine}, by the {plan.cost_model} cost model", facts


def _verdict(plan: Plan) -> list[str]:
    title, facts = summary(plan)
    return [printable(title), *(f"  {key:8} {fact}" for key, fact in facts.items())]


def _baselines(plan: Plan) -> list[str]:
    rows = [
        (
            name,
            show_seconds(baseline.step_seconds),
            f"{baseline.step_seconds / plan.cost:.2f}x" if plan.cost else "",
            show_bytes(baseline.bytes_sent),
            show_bytes(baseline.peak_memory),
            "yes" if baseline.fits else "no",
            baseline.mesh,
        )
        for name, baseline in plan.baselines.items()
    ]
    header = ("baseline", "step", "vs plan", "sent", "memory", "fits", "mesh")
    return _table(header, rows, "step,vs plan,sent,memory") if rows else []


def _ops(plan: Plan, fold: bool) -> list[str]:
    show, rows = WORDING[plan.rows.cost_unit].show_in_column, []
    for op in plan.rows.ops:
        kind, strategy = op.kind.removeprefix("nn."), _strategy_text(op.strategy)
        cells = (op.name, kind, strategy, _shapes_text(op), show(op.cost))
        rows.append(_Row(cells, cells[1:], op.cost))
    header = ("op", "kind", "strategy", "local shapes", "cost")
    return _folded_table(header, rows, "cost", show, fold) if rows else []


def _collectives(plan: Plan, fold: bool) -> list[str]:
    rows = []
    for collective in plan.collectives:
        sizes = show_bytes(collective.bytes), f"{collective.group_size:,}"
        cells = (collective.kind, *sizes, collective.phase, collective.reason)
        rows.append(_Row(cells, (cells[:-1], collective.axes), collective.bytes_sent))
    header = ("collective", "bytes", "group", "phase", "reason")
    return _folded_table(header, rows, "bytes,group", show_bytes, fold) if rows else []


def plan_text(plan: Plan, fold: bool = True) -> str:
    sections = _verdict(plan), _baselines(plan), _ops(plan, fold), _collectives(plan, fold)
    return "\n\n".join("\n".join(lines) for lines in sections if lines) + "\n"


def alternatives_text(plan: Plan, op: str, alternatives: Sequence[Alternative]) -> str:
    """`alternatives` starts with the chosen one."""
    show, rows = WORDING[plan.rows.cost_unit].show, []
    for alternative in alternatives:
        change = alternative.cost - alternatives[0].cost
        sign = "-" if change < 0 else "+"
        rows.append(
            (
                _strategy_text(alternative.strategy),
                show(alternative.cost),
                "chosen" if alternative.chosen else sign + show(abs(change)),
                f"{_abridged(alternative.layouts[:-1])} -> {alternative.layouts[-1]}",
            )
        )
    title = f"{op}: the whole plan's cost, by the {plan.cost_model} model, if only this op changes"
    table = _table(("strategy", "cost", "change", "layouts"), rows, "cost,change")
    return "\n".join([printable(title), "", *table, ""])
