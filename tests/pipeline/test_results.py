"""Pipelines give the results of one device. JAX and hand-worked values are the oracles."""

import numpy as np
import pytest

import parcomp
from benchmarks.networks import Transformer
from parcomp import Argument, Spec
from parcomp.engines.stages import run_stages
from parcomp.passes.lowering.pipeline import Pipeline
from parcomp.pipeline.instructions import AwaitReceive, Send
from tests.memory.steps import LOSSES, assert_right, imported
from tests.search.test_timed import slow

TIED = Transformer(3, 16, 2, 32, 40, 4, dtype="f32")


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize(
    ("stages", "each", "schedule", "count", "recompute"),
    [(2, 2, "1f1b", 4, "full"), (3, 1, "zero-bubble", 2, "none"), (2, 1, "interleaved", 3, "none")],
)
def test_the_step_is_that_of_one_device(name, stages, each, schedule, count, recompute):
    module, expected = imported(name)
    options = {"micro_batches": count, "recompute": recompute, "random_plan": count}
    program = parcomp.parallelize(
        module, devices=stages * each, stages=stages, schedule=schedule, **options
    )
    assert (program.plan.stages, program.plan.schedule) == (stages, schedule)
    assert {task.stage for task in program.plan.rows.pipeline.flow.tasks} == set(range(stages))
    assert_right(program, expected)


@pytest.mark.parametrize(
    ("name", "stages", "schedule", "count"),
    [
        ("masked_mean", 2, "1f1b", 4),
        ("contrastive", 3, "zero-bubble", 2),
        ("scan", 2, "interleaved", 1),
    ],
)
def test_xla_runs_a_task_at_a_time(name, stages, schedule, count):
    module, expected = imported(name)
    options = {"stages": stages, "schedule": schedule, "micro_batches": count}
    program = parcomp.parallelize(module, cluster=slow(2, stages), mode="data-parallel", **options)
    assert_right(program, expected, lambda program, arrays: program.run(arrays, "xla"))


def test_a_weight_that_the_first_and_the_last_stage_share_gets_both_gradients():
    b = parcomp.Builder()
    x, w = b.input(Spec((2, 1), "f32")), b.input(Spec((1, 1), "f32"))
    loss = b.reduce_mean(b.matmul(b.matmul(x, w), w), axes=(0, 1))
    module = parcomp.build(b, [Argument("x", "batch"), Argument("w", "parameter")], [loss])
    options = {"optimizer": "sgd", "learning_rate": 0.1, "micro_batches": 2}
    program = parcomp.parallelize(module, devices=2, stages=2, schedule="1f1b", **options)
    _, updated = program.run([np.ones((2, 1), "f4"), np.full((1, 1), 3, "f4")])
    assert updated.item() == pytest.approx(2.4)


@pytest.mark.parametrize("schedule", ["1f1b", "zero-bubble"])
def test_only_the_stream_and_its_gradient_cross_in_each_trip(schedule):
    options = {"optimizer": "adam", "clip_norm": 0.01, "micro_batches": 4, "mode": "data-parallel"}
    program = parcomp.parallelize(TIED.build(8), devices=6, stages=3, schedule=schedule, **options)
    sends = [c for c in program.plan.collectives if c.kind == "send"]
    stream, table = 4 * 16 * 4, 40 * 16 * 4
    assert sorted((c.stage, c.bytes, c.runs) for c in sends if c.runs > 1) == [
        (stage, stream, 4) for stage in (0, 1, 1, 2)
    ]
    # The tied embedding goes to the last stage once, and its gradient comes back once.
    assert [c.stage for c in sends if c.bytes == table] == [0, 2]
    assert program.verify().ok


def test_stacked_results_are_joined_without_a_backward_pass():
    b = parcomp.Builder()
    x, w = b.input(Spec((6, 4), "f32")), b.input(Spec((4, 4), "f32"))
    h = b.matmul(x, w)
    results = [b.matmul(b.tanh(h), w), h, x, b.scalar(2, "f32")]
    module = parcomp.build(b, [Argument("x", "batch"), Argument("w", "parameter")], results)
    x, w = (np.random.default_rng(0).standard_normal(s, "f4") for s in ((6, 4), (4, 4)))
    found = parcomp.parallelize(module, devices=2, stages=2, micro_batches=4).run([x, w])
    for result, wanted in zip(found, [np.tanh(x @ w) @ w, x @ w, x, 2], strict=True):
        np.testing.assert_allclose(result, wanted, rtol=1e-5)


def test_a_deadlock_is_an_error():
    options = {"train": True, "micro_batches": 2, "mode": "data-parallel"}
    pipeline = Pipeline(parcomp.parallelize(TIED.build(2), devices=2, stages=2, **options).lowered)
    first = pipeline.instructions[0]
    gradient = next(x for x in first if isinstance(x, AwaitReceive))
    first.insert(next(n for n, x in enumerate(first) if isinstance(x, Send)), gradient)
    arguments = [None] * len(pipeline.function.inputs)
    with pytest.raises(parcomp.ParcompError, match="deadlock: stage 0 at AwaitReceive"):
        run_stages(pipeline, arguments, lambda *_: [None] * 1000, lambda tensors, _: tensors)
