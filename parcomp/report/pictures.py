"""The report's drawings, as inline SVG. They hold numbers and fixed words only."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from parcomp.sharding.layout import Layout, count, held
from parcomp.sharding.spec import Dims
from parcomp.support.units import show_bytes

_SIDE, _THIN = 40, 10
_MOST_LINES = 12
_WIDTH, _HEIGHT, _LEFT, _TOP = 1000, 170, 78, 22


def _runs(size: int, layout: Layout, dim: int | None, side: int) -> list[tuple[float, float]]:
    """Where device 0's elements lie along one side of the picture, and how long each run is."""
    if dim is None or not layout.dims[dim]:
        return [(0, side)]
    if size > 1 << 20:
        return [(0, max(side / count(layout.dims[dim]), 1.5))]
    indices = held(size, layout.dims[dim], 0)
    pieces = np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1)
    shown = pieces[:: -(-len(pieces) // _MOST_LINES)]
    return [(run[0] * side / size, max(len(run) * side / size, 1.5)) for run in shown]


def layout_picture(shape: Dims, layout: Layout) -> str:
    """The tensor as a square, on its two most split dims, with device 0's piece filled."""
    by_pieces = sorted(range(len(shape)), key=lambda d: (-count(layout.dims[d]), -shape[d]))
    drawn: list[int | None] = [None, None, *sorted(by_pieces[:2])]
    down, across = drawn[-2:]
    height, width = (_THIN if dim is None else _SIDE for dim in (down, across))
    rows = _runs(shape[down] if down is not None else 1, layout, down, height)
    columns = _runs(shape[across] if across is not None else 1, layout, across, width)
    fill = "pending" if layout.partial else "own"
    parts = [f'<rect class="whole" width="{width}" height="{height}"/>']
    parts += [
        f'<rect class="{fill}" x="{x:.1f}" y="{y:.1f}" width="{w:.1f}" height="{h:.1f}"/>'
        for y, h in rows
        for x, w in columns
    ]
    lines = ""
    for dim, runs, line in ((down, rows, "M0 {:.1f}H{}"), (across, columns, "M{:.1f} 0V{}")):
        pieces = 1 if dim is None else count(layout.dims[dim]) * len(runs)
        span = width if dim == down else height
        if pieces <= _MOST_LINES:
            lines += "".join(line.format(i * _SIDE / pieces, span) for i in range(1, pieces))
    parts.append(f'<path class="cuts" d="{lines}"/>' if lines else "")
    return f'<svg width="{_SIDE}" height="{height}" aria-hidden="true">{"".join(parts)}</svg>'


def memory_chart(held_bytes: np.ndarray, phase_starts: Mapping[str, int], limit: int | None) -> str:
    """Bytes over the ops of a step. A limit far above the peak would only flatten the curve."""
    peak, span = float(held_bytes.max()), _WIDTH - _LEFT
    limit = limit if limit and limit < 4 * peak else None
    top = max(peak, limit or 0, 1)
    columns = np.array_split(held_bytes, min(len(held_bytes), span // 2))

    def y(size: float) -> str:
        return f"{_TOP + _HEIGHT * (1 - size / top):.1f}"

    steps = (
        f"V{y(column.max())}H{_LEFT + span * (i + 1) / len(columns):.1f}"
        for i, column in enumerate(columns)
    )
    parts = [f'<path class="area" d="M{_LEFT} {y(0)}{"".join(steps)}V{y(0)}Z"/>']
    marks = {0.0: "grid", top / 2: "grid", top: "limit" if top == limit else "grid"}
    if limit:
        marks[limit] = "limit"
    for size, style in marks.items():
        parts.append(f'<path class="{style}" d="M{_LEFT} {y(size)}H{_WIDTH}"/>')
        parts.append(f'<text x="{_LEFT - 6}" y="{y(size)}" dy="4" text-anchor="end">')
        parts.append(f"{show_bytes(round(size))}</text>")
    for phase, start in phase_starts.items():
        x = _LEFT + span * start / len(held_bytes)
        parts.append(f'<path class="grid" d="M{x:.1f} {_TOP}V{y(0)}"/>')
        parts.append(f'<text x="{min(x + 4, _WIDTH - 60):.1f}" y="{_TOP - 7}">{phase}</text>')
    label = f"Memory over the step, with a peak of {show_bytes(peak)}"
    box = f"0 0 {_WIDTH} {_TOP + _HEIGHT + 10}"
    return (
        f'<svg class="chart" viewBox="{box}" role="img" aria-label="{label}">{"".join(parts)}</svg>'
    )
