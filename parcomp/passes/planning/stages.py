"""Cuts a step into the stages of a pipeline, before it is given micro-batches and placements."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from parcomp.analysis.graph import Graph
from parcomp.analysis.phases import infer_phases
from parcomp.cost.prices import Prices
from parcomp.cost.step import StepCostModel
from parcomp.errors import ParcompError
from parcomp.ir.flattening import flatten
from parcomp.ir.function import Function
from parcomp.ir.memory_record import MICRO_BATCHES
from parcomp.ir.op import Op
from parcomp.passes.simplifying.dce import eliminate_dead_code
from parcomp.pipeline import cuts
from parcomp.pipeline.chunks import marked_chunks
from parcomp.pipeline.record import (
    INTERLEAVED,
    PIPELINE,
    PipelineRecord,
    most_deferred,
)
from parcomp.support.units import counted

_HEAVY_LOOP = 0.1
"""A loop with this share of the arithmetic is unrolled, since a cut cannot fall inside it."""


def _flops(op: Op) -> int:
    if op.has_body:
        return op.signature.attrs["trips"] * sum(map(_flops, op.body.ops))
    return op.signature.rule.flops


def without_heavy_loops(function: Function) -> Function:
    least = _HEAVY_LOOP * sum(map(_flops, function.ops))
    if heavy := {op for op in function.ops if op.has_body and _flops(op) > least}:
        flatten(function, unrolls=heavy.__contains__)
    eliminate_dead_code(Function(function.module))  # Such as the stacks of activations.
    return Function(function.module)


def _seconds_by_op(function: Function, prices: Prices) -> dict[Op, float]:
    """Unsplit, since only their ratios matter. A loop has those of its body."""
    graph = Graph(function)
    model = StepCostModel(graph, prices, graph.placements)
    outermost = {inner: op for op in function.ops if op.has_body for inner in op.body.walk()}
    seconds: dict[Op, float] = defaultdict(float)
    for node in graph.computed:
        op, whole = graph.op(node), graph.signatures[node].rule.replicated
        seconds[outermost.get(op, op)] += model.op_seconds(node, whole)
    return seconds


def _check_hand_made(function: Function, marks: set[int], schedule: str) -> None:
    stages = function.stages
    if idle := set(range(stages)) - {chunk % stages for chunk in marks}:
        raise ParcompError(
            f"the chunks of the ops leave stage {min(idle)} of {stages} empty; "
            f"give an op `chunk {min(idle)}`, or use fewer stages",
            function.place,
        )
    if schedule == INTERLEAVED and len(marks) == stages:
        raise ParcompError(
            f"the schedule {schedule} needs more chunks than the {stages} that the ops have; "
            "mark more, or use another schedule",
            function.place,
        )


def cut_into_stages(
    function: Function,
    stages: int,
    schedule: str,
    prices: Prices,
    names: Sequence[str] = (),
    chunks_a_stage: int | None = None,
) -> Function:
    """Marks the forward ops with their chunks: evenly by time, or else from the named ops on.

    A module that has such marks keeps them.
    """
    function.set("dist.stages", stages)
    deferred = most_deferred(schedule, stages)
    if marks := marked_chunks(function):
        if PIPELINE not in function.module.attributes:
            _check_hand_made(function, marks, schedule)
        PipelineRecord(schedule, PipelineRecord.of(function).cuts, deferred).store(function)
        return function
    if function.setting(MICRO_BATCHES, 1) > 1:
        message = "this step already runs in micro-batches, so it cannot be cut into stages"
        raise ParcompError(f"{message}; leave out the pass split-batch", function.place)
    infer_phases(Graph(function), assume_step=True)
    function = without_heavy_loops(function)
    chunks = stages * (
        chunks_a_stage or PipelineRecord(schedule, tuple(names)).chunks_a_stage(stages)
    )
    ops = cuts.markable_ops(function, chunks)
    if len(ops) < chunks:
        raise ParcompError(
            f"{stages} stages under the schedule {schedule} need {chunks} forward ops, and this "
            f"model has {len(ops)}; use fewer stages",
            function.place,
        )
    if names:
        if len(names) != chunks - 1:
            needed = counted(chunks - 1, "cut")
            raise ParcompError(f"{chunks} chunks need {needed}, not {len(names)}")
        starts = cuts.starts_named(ops, names)
    else:
        seconds = _seconds_by_op(function, prices)
        starts = cuts.even_starts(function, ops, chunks, seconds.__getitem__)
    cuts.mark(ops, starts)
    PipelineRecord(schedule, tuple(ops[start].label for start in starts), deferred).store(function)
    return function
