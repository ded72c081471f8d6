"""The time of a step: its computation, and the communication that computation does not hide."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from parcomp.cost.priced_plan import PricedPlan


class StepTime(NamedTuple):
    seconds: float
    compute: float
    """The seconds of local work."""
    overlappable: float
    """The seconds of the collectives of weights and gradients, before any is hidden."""
    bytes_sent: int


def step_time(plan: PricedPlan, op_runs: np.ndarray, overlap: float) -> StepTime:
    """`op_runs` says how many times each node group runs, and `overlap` is the cluster's.

    Communication that is not overlappable is `blocking`. That includes all within an op.
    """
    per_op = [(price.compute, price.communication, price.bytes_sent) for price in plan.op_prices]
    compute, blocking, bytes_sent = (op_runs @ np.array(per_op).reshape(-1, 3)).tolist()
    overlappable = 0.0
    # A gradient pays for latency by its share of a full bucket. The last bucket is sent however
    # empty it is, so the largest saving is paid back.
    last_bucket_latency = 0.0
    for resharding in plan.reshardings:
        runs, hops = resharding.values.runs, resharding.hop_prices
        compute += runs * sum([hop.compute for hop in hops])
        bytes_sent += runs * sum([hop.bytes_sent for hop in hops])
        communication = runs * sum([hop.communication for hop in hops])
        if resharding.producer.overlappable:
            overlappable += communication
        else:
            blocking += communication
        for hop in hops:
            last_bucket_latency = max(last_bucket_latency, hop.saved_latency)
    exposed = overlappable - min(overlap * overlappable, compute)
    seconds = compute + blocking + last_bucket_latency + exposed
    return StepTime(seconds, compute, overlappable, round(bytes_sent))


def exposed_fraction(time: StepTime, overlap: float) -> float:
    """What one more second of overlappable communication would add to the step."""
    if overlap * time.overlappable <= time.compute:
        return 1 - overlap
    return 1.0
