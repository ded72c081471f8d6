"""A plan as one self-contained HTML page. It has no script, and loads nothing."""

from __future__ import annotations

import html
from collections.abc import Hashable, Iterable, Sequence
from functools import cache
from importlib.resources import files

from parcomp.api.plan import Collective, Plan
from parcomp.api.plan_rows import ArgumentRow, OpRow, Tensor, Unit
from parcomp.cost.timeline import COMPUTE, EXPOSED, LINK, SEND, Repeat, Timeline
from parcomp.errors import printable
from parcomp.ir.op import PHASES
from parcomp.report import facts
from parcomp.report.facts import WORDING, counted, kind_text, repeated, shape_text
from parcomp.report.folding import runs
from parcomp.report.pictures import layout_picture, memory_chart
from parcomp.report.timeline_chart import KINDS, drawn_stages, timeline_chart
from parcomp.search.outcome import BEST_RECIPE
from parcomp.sharding.layout import count
from parcomp.sharding.routes import Traffic
from parcomp.support.units import show_bytes, show_seconds

_SMALL_MODEL = 80
"""A larger model shows only its contractions and lookups."""
_MOST_ROWS = 400
_MOST_COLLECTIVES = 20
_MOST_MODULES = 30
_MOST_TENSORS = 10
_MOST_OPERANDS = 4
_COLLECTIVE_COLUMN = {
    Unit.SECONDS: ("time before overlap", show_seconds),
    Unit.BYTES: ("sent", show_bytes),
}
"""For each unit that collectives are ranked in, the title of their column and how to write it."""
_SPAN_WORDS = {EXPOSED: "waiting for a collective", SEND: "sends between stages"}
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_LONGEST_TEXT = 300


def _text(words: object) -> str:
    """Every name and path passes through here."""
    text = str(words)
    return html.escape(printable(text[:_LONGEST_TEXT] + "..." * (len(text) > _LONGEST_TEXT)))


def _flags(settings: str) -> str:
    """A line may break only between two words, and not after the dashes of a flag."""
    words = (f'<span class="flag">{_text(word)}</span>' for word in settings.split(" "))
    return f"<code>{' '.join(words)}</code>"


def _table(header: Sequence[str], styles: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def row(tag: str, cells: Sequence[str]) -> str:
        return "<tr>" + "".join(f'<{tag} class="{s}">{c}</{tag}>' for s, c in zip(styles, cells))

    body = "\n".join(row("td", cells) for cells in rows)
    return f'<div class="scroll"><table>{row("th", header) if header else ""}\n{body}</table></div>'


def _headline(plan: Plan) -> str:
    if not plan.fits:
        return f"It does not fit: a device needs {show_bytes(plan.peak_memory)}"
    if plan.rows.cost_unit is Unit.SCORE:
        cost = f"The plan costs {plan.cost:,.0f}"
        return f"{cost}, which is optimal" if plan.optimal else cost
    verdict = f"It fits and takes a modelled {show_seconds(plan.cost)} a step"
    if BEST_RECIPE not in plan.baselines:
        return f"{verdict}, but the search was cut short"
    return f"{verdict}, {facts.against_best(plan)}"


def _items(lines: Iterable[str]) -> str:
    return "<ul>" + "".join(f"<li>{_text(line)}</li>" for line in lines) + "</ul>"


def _memory_bar(plan: Plan) -> str:
    sizes = {kind: size for kind, size in plan.memory_by_kind.items() if size}
    parts = "".join(
        f'<div class="{kind}" style="flex:{size}"></div>' for kind, size in sizes.items()
    )
    legend = "".join(
        f'<span><i class="{kind}"></i>{kind_text(kind)} {show_bytes(size)}</span>'
        for kind, size in sizes.items()
    )
    return f'<div class="stack">{parts}</div><div class="legend">{legend}</div>'


def _verdict(plan: Plan, model: str, remedies: Sequence[str]) -> str:
    entries = {"plan": _items(plan.rows.clauses)}
    entries |= {label: _text(figure) for label, figure in facts.figures(plan).items()}
    entries["memory"] += _memory_bar(plan)
    listed = "".join(f"<dt>{label}</dt><dd>{entry}</dd>" for label, entry in entries.items())
    lead = f'<p class="faint">{_text(model)}: {_text(facts.title(plan))}</p>'
    advice = f"<h2>What would fit</h2>{_items(remedies)}" if remedies else ""
    return (
        f'<header id="verdict">{lead}<h1>{_headline(plan)}</h1><dl>{listed}</dl>{advice}</header>'
    )


def _baselines(plan: Plan) -> str:
    if not plan.baselines:
        return ""
    entries = {
        "this plan": (plan.cost, plan.bytes_sent, plan.peak_memory, plan.fits, ""),
        **plan.baselines,
    }
    longest = max(entry[0] for entry in entries.values()) or 1
    rows = []
    for name, (seconds, sent, peak, fits, mesh) in entries.items():
        style = "" if name in plan.baselines else "ours"
        if not fits:
            style = "over"
        bar = f'<div class="bar {style}" style="width:{seconds / longest:.1%}"></div>'
        memory = (
            show_bytes(peak) if fits else f'<span class="bad">{show_bytes(peak)}, no fit</span>'
        )
        rows.append((name, mesh, bar, show_seconds(seconds), show_bytes(sent), memory))
    header = "plan", "mesh", "modelled step", "", "sent by a device", "peak memory"
    table = _table(header, ("word", "word", "track", *["number"] * 3), rows)
    settings = [(_text(tool), _flags(x)) for tool, x in facts.best_recipe(plan).items()]
    if settings:
        table += _table(("best recipe for", "settings"), ("word", "text"), settings)
    return f'<section id="baselines"><h2>Beside the expert recipes</h2>{table}</section>'


def _beside_search(plan: Plan) -> str:
    if plan.searched is None:
        return ""
    sentence, rows = facts.beside_search(plan, plan.searched)
    table = _table(("modelled", "recipe", "searched", "saved"), ("word", *["number"] * 3), rows)
    body = f"<p>{_text(sentence)}</p>{_items(plan.searched.rows.clauses)}{table}"
    return f'<section id="searched"><h2>Beside the searched plan</h2>{body}</section>'


def _longest_body(stages: Sequence[Timeline]) -> Repeat | None:
    """A run of the loop or the task that takes the most of the step, if it has collectives."""
    seconds: dict[Timeline, float] = {}
    first: dict[Timeline, Repeat] = {}
    for repeat in (repeat for stage in stages for repeat in stage.repeats):
        if repeat.inner.busy(LINK):
            seconds[repeat.inner] = seconds.get(repeat.inner, 0) + repeat.end - repeat.start
            first.setdefault(repeat.inner, repeat)
    return first[max(seconds, key=seconds.__getitem__)] if seconds else None


def _timeline(plan: Plan) -> str:
    timing = plan.rows.timing
    if timing is None or not timing.seconds:
        return ""
    used = {
        kind if stream == COMPUTE else stream
        for stage in timing.stages
        for stream, kind in stage.totals
    }
    legend = "".join(
        f'<span><i class="span-{kind}"></i>{_SPAN_WORDS.get(kind, kind)}</span>'
        for kind in KINDS
        if kind in used
    )
    note = "What a device does, as modelled. The lower row is its traffic."
    note += f" It waits for collectives for {timing.exposed:.1%} of the step."
    if plan.stages > 1:
        note += f" The gaps are the pipeline's bubble, {timing.bubble:.1%}."
    if (drawn := len(drawn_stages(plan.stages))) < plan.stages:
        note += f" Of the {plan.stages} stages, {drawn} are drawn."
    parts = [f'<h2>The step over time</h2><p class="faint">{note}</p>']
    parts.append(timeline_chart(timing.stages, "The streams of each stage over the step"))
    parts.append(f'<div class="legend">{legend}</div>')
    if closer := _longest_body(timing.stages):
        what = closer.name if plan.stages > 1 else f"one trip of the loop {closer.name}"
        parts.append(f'<p class="faint">A closer look at {_text(what)}:</p>')
        parts.append(timeline_chart([closer.inner], "The streams during one run"))
    return f'<section id="timeline">{"".join(parts)}</section>'


def _memory(plan: Plan) -> str:
    held_bytes, phase_starts = plan.rows.memory
    chart = memory_chart(held_bytes, phase_starts, plan.rows.memory_limit)
    note = "What one device holds while each op runs. Every op has the same width."
    if plan.stages > 1:
        note = "What a device of the fullest stage holds, task by task."
    note += " A dashed line is the limit, if that is near."
    head = f'<h2>Memory over the step</h2><p class="faint">{note}</p>'
    rows = [
        (
            f"{_text(repeated(row.name, row.times))}<br>"
            f'<span class="faint">{_text(facts.place_text(row.place))}</span>',
            kind_text(row.kind),
            f"{shape_text(row.local.shape)} {row.local.dtype}",
            show_bytes(row.bytes),
        )
        for row in plan.rows.largest[:_MOST_TENSORS]
    ]
    header = "tensor and source line", "kind", "on a device", "bytes"
    table = _table(header, ("", "word", "word", "number"), rows)
    details = "<details>" if plan.fits else "<details open>"
    largest = f"{details}<summary>The largest tensors at the peak</summary>{table}</details>"
    return f'<section id="memory">{head}{chart}{largest}</section>'


@cache
def _figure(tensor: Tensor, devices: int) -> str:
    spec, layout = tensor
    sizes = (f"{n}/{k}" if k > 1 else str(n) for n, k in zip(spec.shape, layout.counts))
    copies = devices // count(layout.axes) // count(layout.partial)
    notes = [spec.dtype]
    if copies > 1:
        notes.append(f"{copies} copies")
    if layout.partial:
        notes.append(f"{layout.reduce} of {count(layout.partial)} pending")
    caption = f"{' &times; '.join(sizes) or 'scalar'}<br>{', '.join(notes)}"
    picture = layout_picture(spec.shape, layout)
    return f'<figure title="{layout}">{picture}<figcaption>{caption}</figcaption></figure>'


def _figures(tensors: Sequence[Tensor], devices: int) -> str:
    shown = "".join(_figure(tensor, devices) for tensor in tensors[:_MOST_OPERANDS])
    return f"{shown}&hellip;" if len(tensors) > _MOST_OPERANDS else shown


def _op_cells(op: OpRow, devices: int) -> tuple[str, str]:
    name = f'<span title="{_text(op.place or "")}">{_text(op.name)}</span>'
    operands, results = _figures(op.operands, devices), _figures(op.results, devices)
    return (
        f'{name}<br><span class="faint">{_text(op.kind)}</span>',
        f'<div class="tensors">{operands}&rarr;{results}</div>',
    )


def _modules(plan: Plan) -> str:
    """The most expensive ones, in the order of the program."""
    modules, show = plan.rows.modules, WORDING[plan.rows.cost_unit].show
    shown = facts.heaviest([module.cost for module in modules], _MOST_MODULES)
    rows = []
    for name, times, main, cost in (modules[n] for n in shown):
        op = main._replace(name=repeated(name, times))
        rows.append((*_op_cells(op, plan.devices // plan.stages), show(cost)))
    return _table(("module", "its main op", "a step"), ("name", "", "number"), rows)


def _layers(ops: list[OpRow], devices: int) -> str:
    parts, room = [], _MOST_ROWS
    for start, length, times in runs([op.likeness for op in ops]):
        shown = ops[start : start + min(length, room)]
        room -= len(shown)
        if shown:
            title = counted(length, "op")
            if times > 1:
                title += f", repeated {times} times"
            if len(shown) < length:
                title += f" (the first {len(shown)} are shown)"
            table = _table((), ("name", ""), (_op_cells(op, devices) for op in shown))
            parts.append(f"<details><summary>{title}</summary>{table}</details>")
    if not room:
        parts.append('<p class="faint">Later ops are left out.</p>')
    return "".join(parts)


def _arguments(arguments: list[ArgumentRow], devices: int) -> str:
    families: dict[Hashable, list[ArgumentRow]] = {}
    for argument in arguments:
        families.setdefault((argument.role, argument.tensor), []).append(argument)

    def total_bytes(family: list[ArgumentRow]) -> int:
        return len(family) * family[0].tensor.spec.nbytes

    rows = []
    for first, *others in sorted(families.values(), key=total_bytes, reverse=True)[:_MOST_ROWS]:
        more = f" and {len(others)} more" if others else ""
        role = f'<span class="faint">{first.role}</span>'
        rows.append((f"{_text(first.name)}{more}<br>{role}", _figure(first.tensor, devices)))
    table = _table((), ("name", ""), rows)
    return (
        f"<h3>arguments</h3><details><summary>{len(arguments)} tensors</summary>{table}</details>"
    )


def _model(plan: Plan) -> str:
    note = (
        "A square is a tensor, and the filled part is on device 0. <i>768/4</i> is a dim of 768 in "
        "four pieces; orange is a pending reduction."
    )
    ops = plan.rows.ops
    major = [op for op in ops if op.is_major]
    parts = [f'<h2>The model, by module</h2><p class="faint">{note}</p>', _modules(plan)]
    if len(ops) > _SMALL_MODEL and 0 < len(major) < len(ops):
        ops = major
        parts.append('<p class="faint">Below are only contractions, windows and lookups.</p>')
    for phase in PHASES:
        in_phase = [op for op in ops if op.phase == phase]
        if in_phase:
            parts.append(f"<h3>{phase}</h3>{_layers(in_phase, plan.devices // plan.stages)}")
    parts.append(_arguments(plan.rows.arguments, plan.devices // plan.stages))
    return f'<section id="model">{"".join(parts)}</section>'


def _collectives(plan: Plan) -> str:
    def times_run(family: list[Collective]) -> int:
        return sum(collective.runs for collective in family)

    def price(family: list[Collective]) -> float:
        first = family[0]
        moved = Traffic(first.kind, first.axes, first.bytes, first.group_size)
        return times_run(family) * plan.rows.collective_cost(moved)

    total, show = _COLLECTIVE_COLUMN[plan.rows.collective_unit]
    rows = [
        (
            f'{family[0].kind}<br><span class="faint">{family[0].phase}</span>',
            f"{times_run(family)} &times; {show_bytes(family[0].bytes)}",
            str(family[0].group_size),
            show(price(family)),
            f"{_text(facts.reason_text(plan, family[0]))}<br>"
            f'<span class="faint">{_text(facts.place_text(family[0].place))}</span>',
        )
        for family in sorted(facts.collective_families(plan), key=price, reverse=True)[
            :_MOST_COLLECTIVES
        ]
    ]
    header = "collective", "size", "devices", total, "reason and source line of the first"
    table = (
        _table(header, ("word", *["number"] * 3, ""), rows) if rows else "<p>There are none.</p>"
    )
    return f'<section id="collectives"><h2>The most expensive collectives</h2>{table}</section>'


def plan_page(plan: Plan, model: str, remedies: Sequence[str] = ()) -> str:
    """`remedies` say what would fit, if the plan does not."""
    style = files("parcomp.report").joinpath("page.css").read_text(encoding="utf-8")
    sections = [_verdict(plan, model, remedies), _beside_search(plan), _baselines(plan)]
    sections += [_timeline(plan), _memory(plan), _model(plan)]
    return "\n".join(
        [
            '<!doctype html><html lang="en"><meta charset="utf-8">',
            f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"<title>parcomp: {_text(model)}</title><style>\n{style}</style><body>",
            *sections,
            _collectives(plan),
            "</body></html>\n",
        ]
    )
