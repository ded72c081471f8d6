"""The time model against published training runs, by source and inside sweeps.

python benchmarks/published.py RUNS.csv [--json]

Each row's model is built as a graph, and its recipe is priced as the baselines of a search are.
docs/benchmarks.md describes the table. These errors are of rows that the constants were fitted to,
unless the table is another; fit.py gives those of rows that the fit has not seen.
"""

from __future__ import annotations

import argparse
import json
import sys
from concurrent.futures import ProcessPoolExecutor

from published_runs import PricedRun, Run, read_runs
from published_scores import Prediction, report

from parcomp.cli.shell import guarded
from parcomp.cost.data_sheets import FITTED
from parcomp.errors import ParcompError

_ROWS_A_TASK = 8
"""Neighbouring rows often share their model, which a process then builds once."""


def predict(run: Run) -> Prediction:
    try:
        priced = PricedRun(run)
    except ParcompError as error:
        raise ParcompError(error.message, f"the row {run.text('id')}") from None
    return Prediction.on(run.cluster(FITTED), run, priced.seconds, priced.peak_memory)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("runs", metavar="RUNS.csv")
    parser.add_argument("--json", action="store_true", help="print each row's prediction instead")
    args = parser.parse_args()
    with ProcessPoolExecutor() as pool:
        predictions = list(pool.map(predict, read_runs(args.runs), chunksize=_ROWS_A_TASK))
    if args.json:
        keys = Prediction._fields[1:]
        print(json.dumps([{"id": x.run.text("id"), **dict(zip(keys, x[1:]))} for x in predictions]))
    else:
        print(report(predictions))
    return 0


if __name__ == "__main__":
    sys.exit(guarded(main))
