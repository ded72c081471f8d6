"""How much of each value a stage of a pipeline holds, as far as an estimate can tell."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from parcomp.analysis.graph import Graph, Loop
from parcomp.pipeline.record import ZERO_BUBBLE_2P, PipelineRecord
from parcomp.pipeline.scheduler import in_flight_limit


class StageShares(NamedTuple):
    """For each node, how much of its value and of its resharded copies counts."""

    values: np.ndarray
    copies: np.ndarray


def stage_shares(graph: Graph, last_uses: np.ndarray) -> list[StageShares]:
    """For each stage that may be the fullest. Unless a folding knows better, that is the first."""
    if not (graph.folding and graph.folding.stages):
        return [_even_shares(graph)]
    is_forward = np.array(graph.phases) == "forward"
    is_kept = is_forward & ~is_forward[last_uses]
    found = []
    for stage, owned in graph.folding.stages.items():
        shares = owned.copy()
        for loop in _pipelined(graph):
            kept = owned * _in_flight(graph, loop, stage)
            shares[loop.body] = np.where(is_kept, kept, owned > 0)[loop.body]
            shares[_sums(graph, loop)] = owned[_sums(graph, loop)]
        copies = shares.copy()
        for loop in _pipelined(graph):
            copies[loop.inputs] = owned[loop.inputs] > 0
        found.append(StageShares(shares, copies))
    return found


def _even_shares(graph: Graph) -> StageShares:
    """A stage has its share of the weights and their sums, and that share of the activations of
    each micro-batch in flight. A copy inside the loop is gone soon, but is there whole."""
    stages = graph.function.stages
    values = np.full(len(graph), 1 / stages)
    copies = values.copy()
    for loop in _pipelined(graph):
        values[loop.body] = _in_flight(graph, loop, stage=0) / stages
        values[_sums(graph, loop)] = 1 / stages
        copies[loop.inputs.start : loop.body.stop] = 1
    return StageShares(values, copies)


def _pipelined(graph: Graph) -> list[Loop]:
    return [loop for loop in graph.loops if loop.op.attribute("pipelined")]


def _sums(graph: Graph, loop: Loop) -> list[int]:
    return [graph.operands[node][0] for node in loop.results]


def _in_flight(graph: Graph, loop: Loop, stage: int) -> float:
    """The micro-batches whose activations the stage holds for all of its chunks."""
    record, stages = PipelineRecord.of(graph.function), graph.function.stages
    chunks = record.chunks_a_stage(stages)
    # Plain zero-bubble puts off only as many weight gradients as fit.
    deferred = record.deferred if record.schedule == ZERO_BUBBLE_2P else 0
    limit = in_flight_limit(record.schedule, stages, stage, deferred, chunks)
    return min(limit / chunks, loop.op.trips)
