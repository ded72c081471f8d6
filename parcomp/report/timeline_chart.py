"""Draws what the streams of each stage do over a step.

A step may have millions of spans, so each column of the picture shows what share of its time went
to each kind of work. A span that is wider than a column is then a plain bar.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import cache

import numpy as np

from parcomp.cost.timeline import COMPUTE, EXPOSED, LINK, SEND, Timeline
from parcomp.ir.op import PHASES
from parcomp.support.units import show_seconds

COMPUTING = (*PHASES, EXPOSED)
TRAVELLING = (LINK, SEND)
KINDS = (*COMPUTING, *TRAVELLING)
"""What a column is divided among. These are also classes of the page's style sheet."""

_WIDTH, _LEFT, _RIGHT = 1000, 128, 988
_COLUMNS = 430
_COMPUTE_HEIGHT, _LINK_HEIGHT, _GAP = 30, 12, 8
_ROOMY_STAGES, _MOST_STAGES = 8, 16
"""More stages than the first get flatter rows. Of more than the second, only so many are drawn."""
_TICKS = 4


class _Totals:
    """The seconds that a timeline has spent on each kind, as a function of time."""

    def __init__(self) -> None:
        self._own = cache(self._own_curves)

    @staticmethod
    def _own_curves(timeline: Timeline) -> dict[int, tuple[np.ndarray, np.ndarray]]:
        by_kind: dict[int, list[tuple[float, float]]] = {}
        for stream, kind, _, start, end in timeline.spans:
            row = KINDS.index(kind if stream == COMPUTE else stream)
            by_kind.setdefault(row, []).append((start, end))
        curves = {}
        for row, spans in by_kind.items():
            times = np.maximum.accumulate(np.array(spans).ravel())
            lengths = np.diff(times, prepend=0)
            lengths[::2] = 0
            curves[row] = times, lengths.cumsum()
        return curves

    def until(self, timeline: Timeline, times: np.ndarray) -> np.ndarray:
        """A row for each kind, and a column for each time."""
        totals = np.zeros((len(KINDS), len(times)))
        for row, curve in self._own(timeline).items():
            totals[row] = np.interp(times, *curve)
        by_body: dict[Timeline, list[tuple[float, float, int]]] = {}
        for _, start, end, runs, inner in timeline.repeats:
            by_body.setdefault(inner, []).append((start, end, runs))
        for inner, repeats in by_body.items():
            starts, ends, counts = np.array(repeats).T
            after = counts.cumsum()
            borders = np.stack([starts, ends], 1).ravel()
            done = np.interp(times, borders, np.stack([after - counts, after], 1).ravel())
            whole_runs, begun = np.divmod(done, 1)
            inside = self.until(inner, np.append(begun, 1) * inner.seconds)
            stretch = (ends - starts).sum() / after[-1] / inner.seconds
            totals += stretch * (inside[:, :-1] + inside[:, -1:] * whole_runs)
        return totals


def shares(timelines: Sequence[Timeline], columns: int = _COLUMNS) -> list[np.ndarray]:
    """For each timeline, the share of each column's time that went to each of `KINDS`."""
    totals, found = _Totals(), []
    for timeline in timelines:
        times = np.linspace(0, timeline.seconds, columns + 1)
        found.append(np.diff(totals.until(timeline, times)) / (timeline.seconds / columns))
    return found


def _bands(kinds: Sequence[str], parts: np.ndarray, top: float, height: float) -> list[str]:
    """Stacks the kinds from the bottom of a row. Each band is painted over those above it."""
    paths, step = [], (_RIGHT - _LEFT) / parts.shape[1]
    levels = np.round(2 * height * np.clip(parts.cumsum(0), 0, 1)) / 2
    for kind, own, level in zip(kinds[::-1], parts[::-1], levels[::-1]):
        if own.max() * height < 0.1:
            continue
        outline, column = [f"M{_LEFT} {top + height:g}"], 0
        for value, run in itertools.groupby(level.tolist()):
            column += len(list(run))
            outline.append(f"V{top + height - value:g}H{_LEFT + column * step:.0f}")
        paths.append(f'<path class="span-{kind}" d="{"".join(outline)}V{top + height:g}Z"/>')
    return paths


def _label(text: str, top: float, height: float) -> str:
    return f'<text x="{_LEFT - 6}" y="{top + height / 2:g}" dy="4" text-anchor="end">{text}</text>'


def drawn_stages(count: int) -> list[int]:
    return sorted({round(stage) for stage in np.linspace(0, count - 1, min(count, _MOST_STAGES))})


def timeline_chart(stages: Sequence[Timeline], label: str) -> str:
    """For each stage a row for its compute stream, and under that one for its links."""
    numbers, parts, top = drawn_stages(len(stages)), [], 0.0
    scale = 1 if len(numbers) <= _ROOMY_STAGES else 0.5
    upper, lower = _COMPUTE_HEIGHT * scale, _LINK_HEIGHT * scale
    for number, own in zip(numbers, shares([stages[number] for number in numbers])):
        parts.append(_label(f"stage {number}" if len(stages) > 1 else COMPUTE, top, upper))
        parts += _bands(COMPUTING, own[: len(COMPUTING)], top, upper)
        top += upper + 1
        if len(stages) == 1:
            parts.append(_label(LINK, top, lower))
        parts += _bands(TRAVELLING, own[len(COMPUTING) :], top, lower)
        top += lower + _GAP * scale
    parts.append(f'<path class="grid" d="M{_LEFT} {top:g}H{_RIGHT}"/>')
    for tick in range(_TICKS + 1):
        x, seconds = _LEFT + (_RIGHT - _LEFT) * tick / _TICKS, stages[0].seconds * tick / _TICKS
        anchor = {0: "start", _TICKS: "end"}.get(tick, "middle")
        parts.append(f'<path class="grid" d="M{x:g} {top:g}v4"/>')
        parts.append(f'<text x="{x:g}" y="{top + 17:g}" text-anchor="{anchor}">')
        parts.append(f"{show_seconds(seconds) if tick else 0}</text>")
    box = f"0 0 {_WIDTH} {top + 22:g}"
    return (
        f'<svg class="chart" viewBox="{box}" role="img" aria-label="{label}">{"".join(parts)}</svg>'
    )
