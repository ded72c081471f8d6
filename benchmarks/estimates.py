"""The search's estimate of a step beside the simulation of its schedule. Both are modelled.

python -m benchmarks.estimates
"""

from __future__ import annotations

import itertools
import statistics

import parcomp
from benchmarks.networks import Transformer
from parcomp.dialects.dist import AllGatherOp, DistOp, WaitOp
from parcomp.ir.function import Function

NETWORKS = {
    "width 1,024": Transformer(4, 1024, 8, 2816, 8000, 1024, gated=True),
    "width 2,048": Transformer(6, 2048, 16, 8192, 16000, 1024),
    "width 4,096": Transformer(6, 4096, 32, 11008, 32000, 2048, gated=True),
}
JOBS = [("h100:1x8", 8), ("h100:4x8", 32), ("h100:8x8", 32), ("a100:4x8", 16)]
"""A cluster and a batch. The batches are small, so that there is much traffic to hide."""


def gathers_beside_products(function: Function) -> tuple[int, int]:
    """How many gathers have a product between their start and their wait, and of how many."""
    products_before, hidden, products = {}, 0, 0
    for op in function.walk():
        if isinstance(op, AllGatherOp):
            products_before[op.result] = products
        elif isinstance(op, WaitOp):
            hidden += products > products_before.get(op.inputs[0], products)
        elif not isinstance(op, DistOp) and not op.has_body:
            products += op.signature.rule.flops > 0
    return hidden, len(products_before)


def main() -> None:
    print("| network | cluster | simulated ms | over the estimate | exposed | gathers hidden |")
    print("|---" * 6 + "|")
    ratios = []
    for (name, network), (cluster, batch) in itertools.product(NETWORKS.items(), JOBS):
        program = parcomp.parallelize(network.build(batch), cluster=cluster, optimizer="adam")
        plan, lowered = program.plan, Function(program.lowered)
        ratios.append(plan.cost / float(lowered.setting("dist.plan")["cost"]))
        hidden, gathers = gathers_beside_products(lowered)
        figures = f"{plan.cost * 1e3:.2f} | {ratios[-1]:.2f} | {plan.rows.timing.exposed:.0%}"
        print(f"| {name} | {cluster} | {figures} | {hidden} of {gathers} |", flush=True)
    print(f"\nmean {statistics.mean(ratios):.2f}, from {min(ratios):.2f} to {max(ratios):.2f}")


if __name__ == "__main__":
    main()
