"""Searched plans beside the best recipe, for real models at the batches that they are trained with.

python benchmarks/plans.py CONFIGS [--only TEXT]

CONFIGS is a folder of Hugging Face configs, named as in the rows below. All times are modelled.
"""

from __future__ import annotations

import argparse
import statistics
import sys
import time
from pathlib import Path
from typing import NamedTuple

import parcomp

_TIE = 1.01


class Job(NamedTuple):
    model: str
    cluster: str
    batch: int
    seq: int


JOBS = [
    Job("llama-3-8b", "h100:1x8", 512, 8192),
    Job("llama-3-8b", "a100-40gb:8x8", 512, 8192),
    Job("llama-3-8b", "h100:32x8", 512, 8192),
    Job("llama-3-8b", "h100:8x8", 32, 131072),
    Job("llama-3-70b", "h100:8x8", 512, 8192),
    Job("llama-3-70b", "a100:32x8", 512, 8192),
    Job("llama-3-70b", "h100:64x8", 512, 8192),
    Job("llama-3-405b", "h100:128x8", 1024, 8192),
    Job("llama-3-405b", "h100:2048x8", 2048, 8192),
    Job("mixtral-8x7b", "h100:8x8", 1024, 4096),
    Job("qwen3-235b-a22b", "h100:32x8", 2048, 4096),
]


def measure(job: Job, configs: Path) -> tuple[list[str], float | None]:
    """The cells of a row, and the speed-up if a recipe fits."""
    start = time.process_time()
    module = parcomp.load(configs / f"{job.model}.json", batch=job.batch, seq=job.seq)
    plan = parcomp.parallelize(module, cluster=job.cluster).plan
    best = plan.baselines["best-recipe"]
    gain = best.step_seconds / plan.cost if best.fits else None
    verdict = "only ours fits" if gain is None else f"{gain:.2f}"
    if gain is not None and gain < _TIE:
        verdict += " (a tie)"
    cells = [job.model, job.cluster, f"{job.batch:,} x {job.seq:,}", f"`{plan.best_recipe}`"]
    cells += [f"{best.step_seconds:.2f}", f"{plan.cost:.2f}", f"{plan.mfu:.1%}", verdict]
    return [*cells, f"{time.process_time() - start:.0f}"], gain


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("configs", type=Path, metavar="CONFIGS")
    parser.add_argument("--only", default="", help="the rows whose model or cluster has this text")
    args = parser.parse_args()
    head = "model,cluster,batch x sequence,best recipe,its s,our s,our MFU,speed-up,planning s"
    print("|", head.replace(",", " | "), "|\n" + "|---" * (head.count(",") + 1) + "|")
    gains = []
    for job in JOBS:
        if args.only in f"{job.model} {job.cluster}":
            cells, gain = measure(job, args.configs)
            gains += [gain] if gain else []
            print("|", " | ".join(cells), "|", flush=True)
    if gains:
        mean = statistics.geometric_mean(gains)
        print(f"\nThe geometric mean of the modelled speed-ups is {mean:.3f}.")
    return int(min(gains, default=1) < 1)


if __name__ == "__main__":
    sys.exit(main())
