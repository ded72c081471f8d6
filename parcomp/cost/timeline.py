"""What the streams of a device do over a step, as the simulation found it."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

COMPUTE, LINK, SEND = STREAMS = ("compute", "collectives", "sends")
EXPOSED = "exposed"
"""The kind of a span in which the compute stream waits for a collective."""


class Span(NamedTuple):
    stream: str
    kind: str
    """The phase of an op, `EXPOSED`, or the kind of a collective."""
    name: str
    start: float
    end: float


class Repeat(NamedTuple):
    """Equal runs of a loop's body, one after another, or one run of a pipeline's task."""

    name: str
    start: float
    end: float
    times: int
    inner: Timeline

    @property
    def stretch(self) -> float:
        """How much longer the runs take here than alone, as a collective travels beside them."""
        return (self.end - self.start) / (self.times * self.inner.seconds)


@dataclass(eq=False)
class Timeline:
    """Times are seconds from its own start."""

    seconds: float
    spans: list[Span]
    repeats: list[Repeat]

    @cached_property
    def totals(self) -> dict[tuple[str, str], float]:
        """The seconds of each kind of span on each stream."""
        totals: dict[tuple[str, str], float] = defaultdict(float)
        for span in self.spans:
            totals[span.stream, span.kind] += span.end - span.start
        for repeat in self.repeats:
            for key, seconds in repeat.inner.totals.items():
                totals[key] += seconds * repeat.times * repeat.stretch
        return dict(totals)

    def busy(self, stream: str) -> float:
        """For the compute stream, this includes its waits for collectives."""
        return sum(seconds for (own, _), seconds in self.totals.items() if own == stream)
