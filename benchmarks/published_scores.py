"""How well predictions agree with published runs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from statistics import mean, median
from typing import NamedTuple

import numpy as np
from published_runs import GIB, Run

from parcomp.cost.cluster import Cluster

_LEAST_SWEEP = 4
"""A group with fewer timed rows says little about a ranking."""


class Prediction(NamedTuple):
    run: Run
    step_seconds: float
    peak_memory: int
    """Of the tensors alone."""
    device_memory: int
    """With what the allocator, the runtime and the communicators take."""
    fits: bool

    @staticmethod
    def on(cluster: Cluster, run: Run, seconds: float, peak: int) -> Prediction:
        return Prediction(run, seconds, peak, cluster.memory_taken(peak), peak <= cluster.capacity)

    @property
    def time_error(self) -> float | None:
        measured = self.run.number("step_seconds")
        return self.step_seconds / measured - 1 if measured else None

    @property
    def memory_error(self) -> float | None:
        """Each reading is held against its like."""
        measured = self.run.number("peak_gib") * GIB
        like = self.peak_memory if self.run.text("mem") == "allocated" else self.device_memory
        return like / measured - 1 if measured else None

    @property
    def is_fit_right(self) -> bool | None:
        if self.run.count("oom"):
            return not self.fits
        return self.fits if self.run.number("step_seconds") else None


def grouped(
    predictions: Iterable[Prediction], key: Callable[[Run], str]
) -> dict[str, list[Prediction]]:
    groups = defaultdict(list)
    for prediction in predictions:
        groups[key(prediction.run)].append(prediction)
    return dict(groups)


def _known(values: Iterable[float | None]) -> list[float]:
    return [value for value in values if value is not None]


def time_error(predictions: Iterable[Prediction]) -> float | None:
    """The median, without its sign."""
    errors = _known(each.time_error for each in predictions)
    return median(map(abs, errors)) if errors else None


def _ranks(values: Sequence[float]) -> np.ndarray:
    """Equal values share their mean rank."""
    column = np.array(values)[:, None]
    return (column > column.T).sum(axis=1) + (column == column.T).sum(axis=1) / 2


class Sweep(NamedTuple):
    rank_correlation: float
    regret: float
    """How much slower the layout that we rank first ran than the fastest one."""

    @staticmethod
    def of(timed: Sequence[Prediction]) -> Sweep:
        ours = [each.step_seconds for each in timed]
        measured = [each.run.number("step_seconds") for each in timed]
        varies = min(len(set(ours)), len(set(measured))) > 1
        correlation = np.corrcoef(_ranks(ours), _ranks(measured))[0, 1] if varies else 0
        return Sweep(float(correlation), measured[int(np.argmin(ours))] / min(measured) - 1)


def sweeps(predictions: Iterable[Prediction]) -> list[Sweep]:
    timed = (each for each in predictions if each.time_error is not None)
    groups = grouped(timed, lambda run: run.text("group") or run.text("id")).values()
    return [Sweep.of(group) for group in groups if len(group) >= _LEAST_SWEEP]


def shown(values: Sequence[float], form: str, summary: Callable = median) -> str:
    return format(summary(values), form) if values else ""


def _cells(predictions: Sequence[Prediction]) -> list[str]:
    times = _known(each.time_error for each in predictions)
    memories = _known(each.memory_error for each in predictions)
    ranked = sweeps(predictions)
    return [
        str(len(predictions)),
        shown([abs(error) for error in times], ".1%"),
        shown(times, "+.1%"),
        shown([abs(error) for error in memories], ".1%"),
        shown(memories, "+.1%"),
        shown(_known(each.is_fit_right for each in predictions), ".1%", mean),
        str(len(ranked) or ""),
        shown([sweep.rank_correlation for sweep in ranked], ".2f"),
        shown([sweep.regret for sweep in ranked], ".1%"),
    ]


def report(predictions: Sequence[Prediction]) -> str:
    """Errors, biases, rank correlations and regrets are medians."""
    header = "source,rows,time error,bias,memory error,bias,fit told rightly,sweeps"
    lines = [[*header.split(","), "rank correlation", "regret"], ["---"] * 10]
    sources = grouped(predictions, lambda run: run.text("source") or "unnamed")
    lines += [[source, *_cells(own)] for source, own in sorted(sources.items())]
    lines.append(["all", *_cells(predictions)])
    text = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    if errors := _known(map(time_error, sources.values())):
        text += f"\n\nThe mean over sources of the median error in step time is {mean(errors):.1%}."
    return text
