"""A step's timeline in the Trace Event Format, which Perfetto and `chrome://tracing` open."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from parcomp.api.plan import Plan
from parcomp.cost.timeline import COMPUTE, SEND, STREAMS, Span, Timeline
from parcomp.errors import ParcompError

_MOST_SPANS = 200_000
"""About 30 MB. Past this, only the first runs of each loop and task show their ops."""
_NANOSECONDS, _NANOSECONDS_A_TICK = 1e9, 1000


def _size(timeline: Timeline, detailed: int, seen: Counter[Timeline]) -> int:
    """The number of spans, if the first `detailed` runs of each body show theirs."""
    size = len(timeline.spans)
    for repeat in timeline.repeats:
        shown = min(repeat.times, max(detailed - seen[repeat.inner], 0))
        seen[repeat.inner] += shown
        size += shown * (1 + _size(repeat.inner, detailed, Counter())) + (shown < repeat.times)
    return size


def _runs_to_detail(stages: Sequence[Timeline]) -> int:
    detailed = _MOST_SPANS
    while detailed > 1 and sum(_size(each, detailed, Counter()) for each in stages) > _MOST_SPANS:
        detailed //= 2
    return detailed


def _flattened(timeline: Timeline, offset: float, scale: float, detailed: int) -> Iterator[Span]:
    """A run of a loop or a task becomes a span around those of its ops."""
    for span in timeline.spans:
        yield span._replace(start=offset + scale * span.start, end=offset + scale * span.end)
    seen: Counter[Timeline] = Counter()
    for repeat in timeline.repeats:
        start, end = offset + scale * repeat.start, offset + scale * repeat.end
        period = (end - start) / repeat.times
        shown = min(repeat.times, max(detailed - seen[repeat.inner], 0))
        seen[repeat.inner] += shown
        for run in range(shown):
            begin = start + run * period
            yield Span(COMPUTE, "run", repeat.name, begin, begin + period)
            yield from _flattened(repeat.inner, begin, scale * repeat.stretch, detailed)
        if rest := repeat.times - shown:
            name = f"{repeat.name}, {rest} more runs" if repeat.times > 1 else repeat.name
            yield Span(COMPUTE, "run", name, start + shown * period, end)


def _events(stage: int, spans: Iterator[Span]) -> Iterator[dict[str, Any]]:
    """Slices of one track must nest, so times are whole nanoseconds, and an outer one is first."""
    slices = [(round(x.start * _NANOSECONDS), round(x.end * _NANOSECONDS), x) for x in spans]
    slices.sort(key=lambda each: (each[0], -each[1], each[2].kind != "run"))
    sent_until = 0
    for start, end, span in slices:
        if span.stream == SEND:
            start, sent_until = max(start, sent_until), max(end, sent_until)
        if end > start:
            times = {"ts": start / _NANOSECONDS_A_TICK, "dur": (end - start) / _NANOSECONDS_A_TICK}
            track = {"pid": stage, "tid": STREAMS.index(span.stream)}
            yield {"name": span.name, "cat": span.kind, "ph": "X", **times, **track}


def plan_trace(plan: Plan) -> str:
    """A process for each stage, with a thread for each of its streams."""
    if plan.rows.timing is None:
        raise ParcompError("the classic cost model has no times for --trace; give a cluster")
    stages = plan.rows.timing.stages

    def naming(what: str, name: str, stage: int, thread: int = 0) -> dict[str, Any]:
        return {"name": what, "ph": "M", "pid": stage, "tid": thread, "args": {"name": name}}

    events, detailed = [], _runs_to_detail(stages)
    for number, stage in enumerate(stages):
        events.append(naming("process_name", f"a device of stage {number}", number))
        for thread, stream in enumerate(STREAMS):
            if stage.busy(stream):
                events.append(naming("thread_name", stream, number, thread))
        events += _events(number, _flattened(stage, 0, 1, detailed))
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}) + "\n"
