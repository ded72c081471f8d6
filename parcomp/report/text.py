"""A plan as text for a terminal: what it is and what it costs, then its modules and collectives."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from parcomp.api.plan import Collective, Plan
from parcomp.api.plan_rows import OpRow, Unit
from parcomp.errors import printable
from parcomp.report import facts
from parcomp.report.facts import WORDING, counted, kind_text, repeated, shape_text
from parcomp.search.outcome import Alternative
from parcomp.support.units import show_bytes, show_seconds

_LONGEST_OP_TABLE, _LONGEST_COLLECTIVE_TABLE = 60, 20
"""A table with more rows is folded."""
_MOST_MODULES, _MOST_COLLECTIVES, _MOST_TENSORS = 24, 8, 10
"""With these, the text for a large model takes about two screens."""
_MOST_OPERANDS = 6
_WIDEST_COLUMN = 56
"""A longer cell pushes the rest of its own row aside, and no other."""


def _table(header: Sequence[str], rows: Iterable[Sequence[str]], right: str) -> list[str]:
    """`right` holds the names of the columns that align to the right, between commas."""
    lines = [header, *([printable(cell) for cell in row] for row in rows)]
    widths = [min(max(map(len, column)), _WIDEST_COLUMN) for column in zip(*lines)]
    pads = [str.rjust if title in right.split(",") else str.ljust for title in header]
    return [
        "  ".join(pad(cell, width) for pad, cell, width in zip(pads, line, widths)).rstrip()
        for line in lines
    ]


def _left_out(rows: int, total: str) -> str:
    if rows:
        return f"This leaves out {counted(rows, 'lesser row')} ({total} in all); --all lists each."
    return "Equal rows are folded; --all lists each."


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
        _abridged(shape_text(tensor.local_shape) for tensor in tensors)
        for tensors in (op.operands, op.results)
    )
    return f"{operands} -> {results}"


def _labelled(label: str, lines: Iterable[str]) -> list[str]:
    return [f"  {'' if n else label:8} {printable(line)}" for n, line in enumerate(lines)]


def _verdict(plan: Plan) -> list[str]:
    lines = [printable(facts.title(plan)), *_labelled("plan", plan.rows.clauses)]
    for label, figure in facts.figures(plan).items():
        lines += _labelled(label, [figure])
        if label == "memory":
            sizes = plan.memory_by_kind.items()
            parts = [f"{kind_text(kind)} {show_bytes(size)}" for kind, size in sizes if size]
            lines += _labelled("", [", ".join(parts)] if parts else [])
    return lines


def _largest_tensors(plan: Plan, fold: bool) -> list[str]:
    rows = [
        (
            repeated(row.name, row.times),
            kind_text(row.kind),
            f"{shape_text(row.local.shape)} {row.local.dtype}",
            show_bytes(row.bytes),
            facts.place_text(row.place),
        )
        for row in plan.rows.largest[: _MOST_TENSORS if fold else None]
    ]
    return _table(("largest at the peak", "kind", "on a device", "bytes", "source"), rows, "bytes")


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
    if not rows:
        return []
    has_stages = any("stages" in baseline.mesh for baseline in plan.baselines.values())
    note = ["Each row is an estimate for the best of its kind, with pipeline stages if they help."]
    return _table(header, rows, "step,vs plan,sent,memory") + note * has_stages


def _best_recipe(plan: Plan) -> list[str]:
    settings = facts.best_recipe(plan).items()
    lines = [f"  {tool:10} {printable(flags)}" for tool, flags in settings]
    subject = "Your recipe" if plan.recipe else "This plan"
    return [f"{subject} is modelled {facts.against_best(plan)}, which is", *lines] if lines else []


def _beside_search(plan: Plan) -> list[str]:
    if not plan.recipe:
        return []
    if plan.searched is None:
        return ["A search without the recipe finds no plan that fits."]
    sentence, rows = facts.beside_search(plan, plan.searched)
    rows.append(("memory", show_bytes(plan.peak_memory), show_bytes(plan.searched.peak_memory), ""))
    table = _table(("modelled", "recipe", "searched", "saved"), rows, "recipe,searched,saved")
    return [sentence, *_labelled("searched", plan.searched.rows.clauses), "", *table]


def _op_cells(op: OpRow) -> tuple[str, str, str]:
    return op.kind.removeprefix("nn."), _strategy_text(op.strategy), _shapes_text(op)


def _modules(plan: Plan) -> list[str]:
    modules, show = plan.rows.modules, WORDING[plan.rows.cost_unit].show
    total = sum(module.cost for module in modules) or 1
    shown = [modules[n] for n in facts.heaviest([module.cost for module in modules], _MOST_MODULES)]
    rows = []
    for name, times, main, cost in shown:
        kind, strategy, _ = _op_cells(main)
        figures = shape_text(main.results[0].local_shape), show(cost), f"{cost / total:.1%}"
        rows.append((repeated(name, times), kind, strategy, *figures))
    header = ("module", "main op", "strategy", "local result", "a step", "share")
    rest = max(total - sum(module.cost for module in shown), 0)
    left_out = _left_out(len(modules) - len(shown), show(rest))
    return [*_table(header, rows, "a step,share"), left_out, *_beside_step(plan)]


def _beside_step(plan: Plan) -> list[str]:
    """Why the modules' times do not add up to the step's."""
    if plan.rows.cost_unit is not Unit.SECONDS:
        return []
    stages = plan.rows.stages
    work = show_seconds(sum(module.cost for module in plan.rows.modules) / stages)
    whose = f"the mean of {stages} stages" if stages > 1 else "a device"
    return [
        f"The ops keep {whose} busy for {work} of the step. The rest is resharding and waiting."
    ]


def _ops(plan: Plan, fold: bool) -> list[str]:
    ops, show = plan.rows.ops, WORDING[plan.rows.cost_unit].show_in_column
    if fold and len(ops) > _LONGEST_OP_TABLE:
        return _modules(plan)
    rows = [(op.name, *_op_cells(op), show(op.cost)) for op in ops]
    return _table(("op", "kind", "strategy", "local shapes", "cost"), rows, "cost") if rows else []


def _collectives(plan: Plan, fold: bool) -> list[str]:
    def cells(c: Collective) -> tuple[str, ...]:
        reason = facts.reason_text(plan, c)
        return c.kind, show_bytes(c.bytes), f"{c.group_size:,}", c.phase, reason

    header = ("collective", "bytes", "group", "phase", "reason")
    if not plan.collectives:
        return []
    if not fold or len(plan.collectives) <= _LONGEST_COLLECTIVE_TABLE:
        return _table(header, map(cells, plan.collectives), "bytes,group")
    families = facts.collective_families(plan)
    sent = [sum(collective.bytes_sent for collective in family) for family in families]
    shown, rows = facts.heaviest(sent, _MOST_COLLECTIVES), []
    for family in (families[n] for n in shown):
        *figures, reason = cells(family[0])
        runs = sum(collective.runs for collective in family)
        what = reason.partition(": ")[2]
        rows.append((f"{runs:,}", *figures, what.rpartition(" to ")[0] or what))
    table = _table(("runs", *header[:-1], "for example"), rows, "runs,bytes,group")
    rest = show_bytes(round(sum(sent) - sum(sent[n] for n in shown)))
    return [*table, _left_out(len(families) - len(shown), f"{rest} sent")]


def _joined(sections: Iterable[list[str]]) -> str:
    return "\n\n".join("\n".join(lines) for lines in sections if lines) + "\n"


def plan_text(plan: Plan, fold: bool = True) -> str:
    tensors = [] if plan.fits and fold else _largest_tensors(plan, fold)
    tables = [_beside_search(plan), _baselines(plan), _best_recipe(plan)]
    tables += [_ops(plan, fold), _collectives(plan, fold)]
    return _joined([_verdict(plan), tensors, *tables])


def refusal_text(leanest: Plan, remedies: Sequence[str], fold: bool = True) -> str:
    """What takes the memory in the plan that comes nearest to fitting, and what would fit."""
    advice = ["What would fit", *(f"  {printable(remedy)}" for remedy in remedies)]
    return _joined([_verdict(leanest), _largest_tensors(leanest, fold), advice if remedies else []])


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
