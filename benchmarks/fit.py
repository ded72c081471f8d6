"""Fits the time model's constants to published runs, and scores the fit on rows it has not seen.

python benchmarks/fit.py RUNS.csv [--write]

The fit starts from round figures, and reads nothing but the table. `--write` replaces
parcomp/cost/fitted.json, from which the presets take their constants.
"""

from __future__ import annotations

import argparse
import gc
import json
import sys
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from published_runs import GIB, PricedRun, Run, read_runs
from published_scores import Prediction, grouped, report, time_error
from scipy.optimize import least_squares

import parcomp.cost
from parcomp.cli.shell import guarded
from parcomp.cost.data_sheets import DATA_SHEETS, STAND_INS, Constants
from parcomp.support.files import write_text


class Prior(NamedTuple):
    """Where a fit starts, and what a constant stays near unless the runs say otherwise."""

    value: float
    spread: float
    """In its logarithm."""
    most: float = np.inf


_ARCHITECTURES = {sheet.architecture for sheet in DATA_SHEETS.values()}
_MOST_SHARE = 0.95
_PRIORS_OF_ARCHITECTURE = {
    "products": Prior(0.65, 0.5, _MOST_SHARE),
    "attention": Prior(0.75, 0.15, 1),
}
_PRIORS = {
    **{f"{kind}.memory_bandwidth": Prior(0.7, 0.3, _MOST_SHARE) for kind in ("gpu", "tpu")},
    **{f"{kind}.overlap": Prior(0.8, 0.1, _MOST_SHARE) for kind in ("gpu", "tpu")},
    **{
        f"{link}.bandwidth": Prior(0.75, 0.3, _MOST_SHARE)
        for link in ("nvlink", "network", "torus", "tpu-network")
    },
    "nvlink.bulk_latency": Prior(2.8e-6, 0.5),
    "network.bulk_latency": Prior(11e-6, 1),
    **{f"{link}.low_latency_share": Prior(0.35, 0.5, 1) for link in ("nvlink", "network")},
    "torch.host_launch": Prior(15e-6, 0.5),
}
_OWN_LAUNCH = Prior(80e-6, 2)
_MEMORY_PRIORS = {"gpu.allocator_share": 0.1, "gpu.reserved_memory": 2e9}
_NOT_FITTED = {"tpu.allocator_share": 0.0, "tpu.reserved_memory": 0.0}
"""No TPU run states its memory."""

_ROUNDS = 4
_STEP, _LONGEST_MOVE = 0.15, 0.8
"""In logarithms: the step of a difference quotient, and how far one round may go."""
_USUAL_ERROR = 0.05
"""Larger errors count less than their square, as some runs are just slow."""
_SOURCE_POWER = -0.7
"""A row's weight is its source's size to this power, so that no source decides alone."""
_DATA_WEIGHT = 60
"""The rows count as this many independent ones beside the priors."""
_ALLOCATOR_SHARES, _RESERVES = np.linspace(0, 0.3, 31), np.linspace(0, 8e9, 17)


def priced(runs: Sequence[Run], constants: Constants) -> list[PricedRun]:
    rows = []
    for run in runs:
        rows.append(PricedRun(run, constants))
        # The rows stay in memory, and walking them in each collection would take most of the time.
        gc.collect()
        gc.freeze()
    return rows


def _weights(runs: Sequence[Run]) -> np.ndarray:
    sizes = Counter(run.text("source") for run in runs)
    weights = np.array([sizes[run.text("source")] ** _SOURCE_POWER for run in runs])
    return weights / weights.sum()


def _slopes(row: PricedRun, constants: Constants, names: Sequence[str]) -> list[float]:
    """How the logarithm of the time changes with that of each constant."""
    seconds, cluster, slopes = row.seconds_under(constants), row.run.cluster(constants), []
    for name in names:
        varied = {**constants, name: constants[name] * np.exp(_STEP)}
        matters = row.run.cluster(varied) != cluster
        slopes.append(np.log(row.seconds_under(varied) / seconds) / _STEP if matters else 0)
    return slopes


class _Linearised(NamedTuple):
    """The rows' errors near one set of constants. All are logarithms."""

    at: np.ndarray
    errors: np.ndarray
    slopes: np.ndarray


class TimeFit:
    """Gauss-Newton rounds on the logarithms of the times and of the constants."""

    def __init__(self, runs: Sequence[Run]) -> None:
        architectures = sorted(_ARCHITECTURES | {run.sheet.architecture for run in runs})
        launches = sorted(filter(None, {run.launch_constant for run in runs}))
        self._priors = {
            f"{name}.{meaning}": prior
            for meaning, prior in _PRIORS_OF_ARCHITECTURE.items()
            for name in architectures
            if name not in STAND_INS
        }
        self._priors |= _PRIORS | dict.fromkeys(launches, _OWN_LAUNCH)
        self._values, self._spreads, self._most = map(np.array, zip(*self._priors.values()))
        self._is_own_launch = np.array([name in launches for name in self._priors])
        self._usual_launch = list(self._priors).index("torch.host_launch")
        self.start = self._constants(np.log(self._values))
        self._rows: list[PricedRun] = []
        self._last: _Linearised | None = None

    def _constants(self, logs: np.ndarray) -> dict[str, float]:
        return dict(zip(self._priors, np.exp(logs).tolist())) | _MEMORY_PRIORS | _NOT_FITTED

    def _errors(self, rows: Sequence[PricedRun], logs: np.ndarray) -> np.ndarray:
        constants = self._constants(logs)
        return np.log([x.seconds_under(constants) / x.run.number("step_seconds") for x in rows])

    def _solve(self, rows: Sequence[PricedRun], near: _Linearised, reach: float) -> np.ndarray:
        scale = np.sqrt(_DATA_WEIGHT * _weights([row.run for row in rows]))

        def residuals(logs: np.ndarray) -> np.ndarray:
            relative = (near.errors + near.slopes @ (logs - near.at)) / _USUAL_ERROR
            robust = np.sign(relative) * np.sqrt(2 * (np.hypot(1, relative) - 1))
            # A framework's own launch time stays near that of all frameworks.
            expected = np.where(self._is_own_launch, logs[self._usual_launch], np.log(self._values))
            return np.append(scale * robust, (logs - expected) / self._spreads)

        bounds = near.at - reach, np.minimum(near.at + reach, np.log(self._most))
        return least_squares(residuals, near.at.clip(*bounds), bounds=bounds).x

    def to(self, rows: Sequence[PricedRun]) -> dict[str, float]:
        self._rows = rows = [row for row in rows if row.run.number("step_seconds")]
        logs, names = np.log(self._values), list(self._priors)
        for _ in range(_ROUNDS):
            slopes = np.array([_slopes(row, self._constants(logs), names) for row in rows])
            self._last = _Linearised(logs, self._errors(rows, logs), slopes)
            logs = self._solve(rows, self._last, _LONGEST_MOVE)
        return self._constants(logs)

    def to_part(self, part: Sequence[PricedRun]) -> dict[str, float]:
        """A fit to some of the rows that `to` has had. It reads no other row's measurement.

        Slopes take most of the time, and say only how the model responds, so it reuses the last.
        """
        assert self._last is not None
        chosen = set(part)
        is_chosen = np.array([row in chosen for row in self._rows])
        rows, slopes = [x for x in self._rows if x in chosen], self._last.slopes[is_chosen]
        logs = self._solve(
            rows, _Linearised(self._last.at, self._last.errors[is_chosen], slopes), np.inf
        )
        near = _Linearised(logs, self._errors(rows, logs), slopes)
        return self._constants(self._solve(rows, near, _LONGEST_MOVE))


def with_memory(rows: Sequence[PricedRun], constants: Constants) -> dict[str, float]:
    """Adds the overhead that best explains the readings that include it, and which runs fitted."""
    runs, peaks = [row.run for row in rows], np.array([row.peak_memory for row in rows])
    readings = np.array(
        [run.number("peak_gib") * GIB * (run.text("mem") != "allocated") for run in runs]
    )
    memories = np.array([run.cluster(constants).memory for run in runs])
    ran_out = np.array([bool(run.count("oom")) for run in runs])
    is_read = readings > 0

    def loss(overhead: tuple[float, float]) -> float:
        taken = peaks * (1 + overhead[0]) + overhead[1]
        errors = np.abs(np.log(taken[is_read] / readings[is_read]))
        return np.mean((taken > memories) != ran_out) + (np.median(errors) if errors.size else 0)

    best = min(((x, y) for x in _ALLOCATOR_SHARES for y in _RESERVES), key=loss)
    return {**constants, **dict(zip(_MEMORY_PRIORS, map(float, best)))}


def predictions(rows: Sequence[PricedRun], constants: Constants) -> list[Prediction]:
    return [
        Prediction.on(
            row.run.cluster(constants), row.run, row.seconds_under(constants), row.peak_memory
        )
        for row in rows
    ]


def held_out(
    rows: Sequence[PricedRun], time_fit: TimeFit, part_of: Callable[[Run], object]
) -> list[Prediction]:
    """Each part as a fit to all the other parts predicts it."""
    found = []
    for part in dict.fromkeys(part_of(row.run) for row in rows):
        others = [row for row in rows if part_of(row.run) != part]
        constants = with_memory(others, time_fit.to_part(others))
        found += predictions([row for row in rows if part_of(row.run) == part], constants)
    return found


def _half_of(run: Run) -> int:
    return zlib.crc32(run.text("group").encode()) % 2


def _median_errors(by_halves: list[Prediction], by_source: list[Prediction]) -> dict[str, float]:
    """Leaving out the only source of an architecture shows what to expect of an unseen one."""
    seen = grouped(by_halves, lambda run: run.sheet.architecture)
    errors = {name: time_error(own) for name, own in sorted(seen.items())}
    unseen = [
        time_error(own)
        for own in grouped(by_source, lambda run: run.sheet.architecture).values()
        if len({each.run.text("source") for each in own}) == 1
    ]
    errors["unseen"] = max(filter(None, [*unseen, *errors.values()]))
    return {name: round(error, 3) for name, error in errors.items() if error}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("runs", metavar="RUNS.csv")
    parser.add_argument("--write", action="store_true", help="replace the presets' constants")
    args = parser.parse_args()
    runs = read_runs(args.runs)
    time_fit = TimeFit(runs)
    rows = priced(runs, time_fit.start)
    constants = {
        name: float(f"{value:.3g}") for name, value in with_memory(rows, time_fit.to(rows)).items()
    }
    print(json.dumps(constants, indent=2), flush=True)
    by_halves = held_out(rows, time_fit, _half_of)
    print("\nFitted on half of the groups and scored on the others, both ways round:\n")
    print(report(by_halves), flush=True)
    by_source = held_out(rows, time_fit, lambda run: run.text("source"))
    print(f"\nEach source as a fit without it predicts it:\n\n{report(by_source)}")
    if args.write:
        stored = {"constants": constants, "median_errors": _median_errors(by_halves, by_source)}
        write_text(
            Path(parcomp.cost.__file__).with_name("fitted.json"),
            json.dumps(stored, indent=2) + "\n",
        )
    return 0


if __name__ == "__main__":
    sys.exit(guarded(main))
