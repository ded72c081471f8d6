"""A plan as one self-contained HTML page. It has no script, and loads nothing."""

from __future__ import annotations

import html
from collections.abc import Hashable, Iterable, Sequence
from functools import cache
from importlib.resources import files

from parcomp.analysis.graph import Graph
from parcomp.analysis.liveness import memory_profile
from parcomp.api.plan import Collective, Plan
from parcomp.cost.prices import Prices
from parcomp.errors import printable
from parcomp.ir.op import PHASES, place_of
from parcomp.report.folding import runs
from parcomp.report.pictures import layout_picture, memory_chart
from parcomp.report.text import memory_limit, summary
from parcomp.sharding.layout import Layout, count
from parcomp.sharding.routes import Traffic
from parcomp.sharding.rule import RESULT
from parcomp.sharding.spec import Spec
from parcomp.support.units import show_bytes, show_seconds

_SMALL_MODEL = 80
"""A larger model shows only its contractions and lookups."""
_MOST_ROWS = 400
_MOST_COLLECTIVES = 20
_MOST_OPERANDS = 4
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


def _text(words: object) -> str:
    """Every name and path passes through here."""
    return html.escape(printable(str(words)[:300]))


def _table(header: Sequence[str], styles: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def row(tag: str, cells: Sequence[str]) -> str:
        return "<tr>" + "".join(f'<{tag} class="{s}">{c}</{tag}>' for s, c in zip(styles, cells))

    body = "\n".join(row("td", cells) for cells in rows)
    return f'<div class="scroll"><table>{row("th", header) if header else ""}\n{body}</table></div>'


def _headline(plan: Plan) -> str:
    if (limit := memory_limit(plan)) and plan.peak_memory > limit:
        return f"It does not fit: a device needs {show_bytes(plan.peak_memory)}"
    if not plan.cluster:
        return f"The plan costs {plan.cost:,.0f}" + ", which is optimal" * plan.optimal
    start = f"It fits, at a modelled {show_seconds(plan.cost)} a step"
    fitting = {name: b.step_seconds for name, b in plan.baselines.items() if b.fits}
    if not fitting:
        return f"{start}, where no expert recipe does"
    best = min(fitting, key=fitting.__getitem__)
    ratio = fitting[best] / plan.cost if plan.cost else 1
    if abs(ratio - 1) < 0.005:
        return f"{start}: level with {best}, the best recipe"
    return f"{start}: {ratio:.2f} times the speed of {best}, the best recipe"


def _verdict(plan: Plan, model: str) -> str:
    title, facts = summary(plan)
    listed = "".join(f"<dt>{key}</dt><dd>{_text(fact)}</dd>" for key, fact in facts.items())
    lead = f'<p class="faint">{_text(model)}: {_text(title)}</p>'
    return f'<header id="verdict">{lead}<h1>{_headline(plan)}</h1><dl>{listed}</dl></header>'


def _baselines(plan: Plan) -> str:
    if not plan.baselines:
        return ""
    fits = plan.peak_memory <= (memory_limit(plan) or 0)
    entries = {
        "this plan": (plan.cost, plan.bytes_sent, plan.peak_memory, fits, ""),
        **plan.baselines,
    }
    longest = max(entry[0] for entry in entries.values()) or 1
    rows = []
    for name, (seconds, sent, peak, fits, mesh) in entries.items():
        style = "over" if not fits else "ours" if name not in plan.baselines else ""
        bar = f'<div class="bar {style}" style="width:{seconds / longest:.1%}"></div>'
        memory = (
            show_bytes(peak) if fits else f'<span class="bad">{show_bytes(peak)}, no fit</span>'
        )
        rows.append((name, mesh, bar, show_seconds(seconds), show_bytes(sent), memory))
    header = "plan", "mesh", "modelled step", "", "sent by a device", "peak memory"
    table = _table(header, ("word", "word", "track", *["number"] * 3), rows)
    return f'<section id="baselines"><h2>Beside the expert recipes</h2>{table}</section>'


def _memory(plan: Plan) -> str:
    phases = [op.phase for op in plan._final.walk() if op.inputs]
    times = [time for time, op in enumerate(plan._final.walk(), 1) if op.inputs]
    last_seen, starts, start = dict(zip(phases, times)), {}, 0
    for phase in PHASES:
        if last_seen.get(phase, 0) > start:
            starts[phase], start = start, last_seen[phase]
    chart = memory_chart(memory_profile(plan._final), starts, memory_limit(plan))
    note = "What one device holds while each op of its program runs. A dashed line is the limit."
    head = f'<h2>Memory over the step</h2><p class="faint">{note}</p>'
    return f'<section id="memory">{head}{chart}</section>'


@cache
def _tensor(spec: Spec, layout: Layout, devices: int) -> str:
    sizes = (f"{n}/{k}" if k > 1 else str(n) for n, k in zip(spec.shape, layout.counts))
    copies = devices // count(layout.axes) // count(layout.partial)
    notes = [spec.dtype, *[f"{copies} copies"] * (copies > 1)]
    notes += [f"{layout.reduce} of {count(layout.partial)} pending"] * bool(layout.partial)
    caption = f"{' &times; '.join(sizes) or 'scalar'}<br>{', '.join(notes)}"
    picture = layout_picture(spec.shape, layout)
    return f'<figure title="{layout}">{picture}<figcaption>{caption}</figcaption></figure>'


def _op_row(graph: Graph, node: int) -> tuple[str, str]:
    op, signature = graph.op(node), graph.signatures[node]
    specs = signature.tensors
    *operands, result = (_tensor(*pair, graph.devices) for pair in zip(specs, graph.layouts(node)))
    shown = "".join(operands[:_MOST_OPERANDS]) + "&hellip;" * (len(operands) > _MOST_OPERANDS)
    name = f'<span title="{_text(place_of(op.location) or "")}">{_text(op.label)}</span>'
    return (
        f'{name}<br><span class="faint">{_text(op.name)}</span>',
        f'<div class="tensors">{shown}&rarr;{result}</div>',
    )


def _layers(graph: Graph, nodes: list[int], opened: bool) -> str:
    keys = [(graph.signatures[node], graph.layouts(node)) for node in nodes]
    parts, room = [], _MOST_ROWS
    for start, length, times in runs(keys):
        members = nodes[start : start + min(length, room)]
        room -= len(members)
        if members:
            title = f"{length} op{'s' * (length > 1)}" + f", repeated {times} times" * (times > 1)
            title += f" (the first {len(members)} are shown)" * (len(members) < length)
            table = _table((), ("name", ""), (_op_row(graph, node) for node in members))
            parts.append(f"<details{' open' * opened}><summary>{title}</summary>{table}</details>")
    return "".join(parts) + '<p class="faint">Later ops are left out.</p>' * (not room)


def _arguments(graph: Graph) -> str:
    families: dict[Hashable, list[int]] = {}
    for node, argument in enumerate(graph.arguments):
        families.setdefault((argument.role, graph.spec(node), graph.layouts(node)), []).append(node)
    rows = []
    for first, *others in sorted(
        families.values(), key=lambda f: -len(f) * graph.spec(f[0]).nbytes
    ):
        more = f" and {len(others)} more" if others else ""
        role = f'<span class="faint">{graph.arguments[first].role}</span>'
        picture = _tensor(graph.spec(first), graph.layouts(first)[RESULT], graph.devices)
        rows.append((f"{_text(graph.name(first))}{more}<br>{role}", picture))
    table = _table((), ("name", ""), rows[:_MOST_ROWS])
    return (
        f"<h3>arguments</h3><details><summary>{graph.first_op} tensors</summary>{table}</details>"
    )


def _model(graph: Graph) -> str:
    def matters(node: int) -> bool:
        rule = graph.signatures[node].rule
        return bool(rule.flops) or any(factor.contiguous for factor in rule.factors)

    nodes = graph.computed
    chosen = [node for node in nodes if matters(node)] if len(nodes) > _SMALL_MODEL else nodes
    note = (
        "A square is a tensor, and the filled part is on device 0. <i>768/4</i> is a dim of 768 in "
    )
    note += "four pieces; orange is a pending reduction."
    note += " Only contractions, windows and lookups are listed." * (0 < len(chosen) < len(nodes))
    parts = [f'<h2>The model, by layer</h2><p class="faint">{note}</p>']
    for phase in PHASES:
        if own := [node for node in chosen or nodes if graph.phases[node] == phase]:
            parts.append(f"<h3>{phase}</h3>{_layers(graph, own, phase == 'forward')}")
    return f'<section id="model">{"".join(parts)}{_arguments(graph)}</section>'


def _collectives(plan: Plan) -> str:
    timing = plan.cluster and Prices(plan.cluster)
    families: dict[Hashable, list[Collective]] = {}
    for c in plan.collectives:
        families.setdefault((c.kind, c.bytes, c.axes, c.phase), []).append(c)

    def price(family: list[Collective]) -> float:
        first = family[0]
        moved = Traffic(first.kind, first.axes, first.bytes, first.group_size)
        return len(family) * (sum(timing.collective(moved, 1)) if timing else first.bytes_sent)

    show = show_seconds if timing else show_bytes
    rows = [
        (
            f'{family[0].kind}<br><span class="faint">{family[0].phase}</span>',
            f"{len(family)} &times; {show_bytes(family[0].bytes)}",
            str(family[0].group_size),
            show(price(family)),
            f"{_text(family[0].reason)}<br>"
            f'<span class="faint">{_text(family[0].place or "")}</span>',
        )
        for family in sorted(families.values(), key=price, reverse=True)[:_MOST_COLLECTIVES]
    ]
    total = "time before overlap" if timing else "sent"
    header = "collective", "size", "devices", total, "reason and source line of the first"
    table = (
        _table(header, ("word", *["number"] * 3, ""), rows) if rows else "<p>There are none.</p>"
    )
    return f'<section id="collectives"><h2>The most expensive collectives</h2>{table}</section>'


def plan_page(plan: Plan, model: str) -> str:
    style = files("parcomp.report").joinpath("page.css").read_text(encoding="utf-8")
    sections = _verdict(plan, model), _baselines(plan), _memory(plan), _model(plan._graph)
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
