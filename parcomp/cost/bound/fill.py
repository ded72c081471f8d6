"""The time for which the stages of a pipeline wait for the first micro-batch under any schedule."""

from __future__ import annotations

import numpy as np

from parcomp.cost.bound.work import LeastWork


def _stages_of_nodes(work: LeastWork, repeated: np.ndarray) -> np.ndarray:
    """Only the cuts are certain, so all but the marked ops of the forward pass get -1."""
    graph = work.graph
    stages = np.full(len(graph), -1)
    for node in work.ops:
        if graph.phases[node] == "forward" and not repeated[node] and not graph.is_port(node):
            chunk = graph.op(node).attribute("chunk")
            stages[node] = -1 if chunk is None else chunk % graph.function.stages
    return stages


def _earliest_ends(work: LeastWork, stages: list[int], seconds: list[float]) -> np.ndarray:
    graph, ends = work.graph, [0.0] * len(seconds)
    message = work.prices.cluster.launch
    for node, operands in enumerate(graph.operands):
        start, stage = 0.0, stages[node]
        for x in operands or [graph.leaders[node]]:
            crosses = stage != stages[x] and min(stage, stages[x]) >= 0
            start = max(start, ends[x] + crosses * message)
        ends[node] = start + seconds[node]
    return np.array(ends)


def filled_seconds(work: LeastWork, micro_batches: int) -> float:
    """A bound for a step that is cut into chunks, and runs in at most so many micro-batches."""
    graph = work.graph
    repeated = np.zeros(len(graph), bool)
    for loop in graph.loops:
        repeated[loop.inputs.start : loop.body.stop] |= not loop.op.attribute("pipelined")
    stages = _stages_of_nodes(work, repeated)
    first_trip = np.array(work.own) / graph.devices / micro_batches
    ends = _earliest_ends(work, stages.tolist(), first_trip.tolist())
    starts = np.where(repeated, 0, ends - first_trip)
    seconds = (np.array(work.own) + work.movable) / graph.devices

    # Until any time, a stage can work only on the ops that may start sooner.
    idle, latest = 0.0, 0.0
    for stage in range(graph.function.stages):
        if len(own := np.flatnonzero(stages == stage)):
            own = own[np.argsort(starts[own])]
            waits = starts[own] - (seconds[own].cumsum() - seconds[own])
            idle, latest = idle + waits.max(), max(latest, starts[own[waits.argmax()]])
    is_before_update = np.array(graph.phases) != "update"
    anywhere = seconds[(stages < 0) & (starts < latest) & is_before_update].sum()
    mean = (seconds.sum() + max(idle - anywhere, 0)) / graph.function.stages
    return float(max(mean, ends.max(initial=0)))
