"""Searched plans beside the expert recipes. Every step time here is modelled, not measured.

python benchmarks/plans.py [--only TEXT]
"""

from __future__ import annotations

import argparse
import resource
import sys
import time
from typing import Any

import networks

import parcomp

ROWS = [
    ("GPT-2 small", networks.GPT2_SMALL, 64, "a100:1x8"),
    ("GPT-2 small", networks.GPT2_SMALL, 64, "a100:16x8"),
    ("Llama-7B", networks.LLAMA_7B, 8, "a100:1x8"),
    ("Llama-7B", networks.LLAMA_7B, 64, "h100:8x8"),
    ("Llama-7B", networks.LLAMA_7B, 128, "h100:32x8"),
    ("Llama-70B", networks.LLAMA_70B, 16, "h100:16x8"),
    ("Llama-70B", networks.LLAMA_70B, 128, "h100:128x8"),
    ("Mixture of 64 experts", networks.MIXTURE, 96, "h100:2x8"),
    ("Mixture of 64 experts", networks.MIXTURE, 64, "h100:4x8"),
    ("Mixture of 64 experts", networks.MIXTURE, 256, "h100:32x8"),
    ("Wide ResNet-50 x8", networks.WIDE_RESNET, 256, "a100:1x8"),
    ("Wide ResNet-50 x8", networks.WIDE_RESNET, 1024, "v100:8x8"),
]
RECIPES = ("data-parallel", "zero1", "fsdp", "megatron", "megatron+fsdp")


def measure(network: Any, batch: int, cluster: str) -> tuple[list[str], float | None]:
    """The cells of a row, and how many times as fast as the best baseline that fits we are."""
    module, start = network.build(batch), time.process_time()
    plan = parcomp.parallelize(module, cluster=cluster, optimizer="adamw").plan
    seconds = time.process_time() - start
    baselines = [plan.baselines[name] for name in RECIPES]
    fitting = [baseline.step_seconds for baseline in baselines if baseline.fits]
    gain = min(fitting) / plan.cost if fitting else None
    cells = [f"{b.step_seconds * 1e3:.1f}" if b.fits else "no fit" for b in baselines]
    verdict = f"{gain:.2f}" if gain else "only ours fits"
    return [
        *cells,
        f"{plan.cost * 1e3:.1f}",
        verdict,
        f"{plan.peak_memory / 1e9:.1f}",
        f"{seconds:.1f}",
    ], gain


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="the rows whose model or cluster has this text")
    only = parser.parse_args().only
    head = ["model", "batch", "cluster", *RECIPES, "ours", "speed-up", "peak GB", "compile s"]
    print("Modelled milliseconds a step, with AdamW.\n")
    print("|", " | ".join(head), "|\n" + "|---" * len(head) + "|")
    gains = []
    for name, network, batch, cluster in ROWS:
        if only in f"{name} {cluster}":
            cells, gain = measure(network, batch, cluster)
            gains.append(gain or 1)
            print("|", " | ".join([name, str(batch), cluster, *cells]), "|", flush=True)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"\nThis process peaked at {peak:.1f} GB.")
    return int(min(gains, default=1) < 1)


if __name__ == "__main__":
    sys.exit(main())
