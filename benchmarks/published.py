"""The time model against published step times of MPT under FSDP on H100s, in bf16.

The source is scripts/train/benchmarking/README.md of github.com/mosaicml/llm-foundry at commit
061f2c7. Its runs use no pipeline and no recomputation; seconds are from its tokens a second.
"""

from __future__ import annotations

import sys

import networks

import parcomp

RUNS = [
    ("MPT 6.66B", networks.MPT_7B, 48, "h100:1x8", 1.155),
    ("MPT 12.85B", networks.MPT_13B, 16, "h100:1x8", 0.855),
    ("MPT 12.85B", networks.MPT_13B, 128, "h100:8x8", 0.853),
]


def main() -> int:
    print("| model | batch | cluster | published s | modelled s | error |\n" + "|---" * 6 + "|")
    errors = []
    for name, network, batch, cluster, published in RUNS:
        # Only the recipe's time is wanted, so neither the search nor the memory limit matters.
        settings = {"mode": "data-parallel", "memory_limit": "1PB", "optimizer": "adamw"}
        plan = parcomp.parallelize(network.build(batch), cluster=cluster, **settings).plan
        modelled = plan.baselines["fsdp"].step_seconds
        errors.append(modelled / published - 1)
        print(
            f"| {name} | {batch} | {cluster} | {published} | {modelled:.3f} | {errors[-1]:+.0%} |"
        )
    return int(max(map(abs, errors)) > 0.25)


if __name__ == "__main__":
    sys.exit(main())
