"""Micro-batches give the result of the whole batch, however its examples are coupled."""

import numpy as np
import pytest

import parcomp
from parcomp import nn
from parcomp.ir.function import Function
from parcomp.passes.memory.rewrites import split_in_time
from tests.commands import SMALL, call
from tests.search.test_timed import slow
from tests.torch.ranks import run_on_ranks

pytest.importorskip("jax")
import jax

from tests.memory.steps import LOSSES, assert_right, imported


def loops(program):
    return [op for op in Function(program.lowered).ops if op.label.startswith("micro_batches")]


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize(
    ("count", "recompute"), [(3, "none"), (4, "full"), (5, "full"), (8, "none")]
)
def test_the_step_is_that_of_the_whole_batch(name, count, recompute):
    module, expected = imported(name)
    options = {"micro_batches": count, "recompute": recompute, "random_plan": count}
    program = parcomp.parallelize(module, devices=2, **options)
    assert {loop.trips for loop in loops(program)} == {count}
    assert (program.plan.micro_batches, program.plan.recompute) == (count, recompute)
    assert_right(program, expected)


@pytest.mark.parametrize("name", ["masked_mean", "contrastive", "scan"])
@pytest.mark.parametrize("engine", ["xla", "torch"])
def test_the_loop_runs_on_real_engines(name, engine):
    module, expected = imported(name)
    program = parcomp.parallelize(module, cluster=slow(2), micro_batches=3, recompute="full")
    if engine == "xla":
        assert "stablehlo.while" in program.emit("stablehlo")
        assert_right(program, expected, lambda program, arrays: program.run(arrays, "xla"))
    else:
        assert_right(program, expected, run_on_ranks)


@pytest.mark.parametrize("name", ["masked_mean", "dropout", "scan"])
@pytest.mark.parametrize("count", [3, 4])
def test_work_is_done_once_and_gradients_are_reduced_once(name, count):
    def arithmetic(program):
        ops = Function(program.lowered).walk()
        return sum(op.signature.rule.flops * op.runs for op in ops if op.name == "nn.dot")

    module, _ = imported(name)
    options = {"cluster": slow(2), "mode": "data-parallel"}
    whole = parcomp.parallelize(module, **options)
    split = parcomp.parallelize(module, micro_batches=count, **options)
    # Three trips pad the batch to 9 rows, and two devices then pad each trip's 3 to 4.
    assert arithmetic(split) == arithmetic(whole) * (1.5 if count == 3 else 1)
    assert all(each.runs == 1 for each in split.plan.collectives if "reduce" in each.kind)


def test_a_further_loop_says_what_forced_it():
    program = parcomp.PassManager("split-batch", micro_batches=2).run(imported("masked_mean")[0])
    counting, main = loops(program)
    assert "need all of" in counting.attribute("reason")
    assert not any(op.signature.rule.flops for op in counting.body.ops)
    assert sum(op.name == "nn.dot" for op in main.body.ops) > 15


def test_means_of_unequal_parts_are_not_averaged():
    def loss(x, counted):
        return (x * counted).sum() / counted.sum()

    module = nn.trace(loss, nn.Batch((2, 3)), nn.Batch((2, 3)))
    program = parcomp.parallelize(module, devices=1, micro_batches=2)
    assert program.run(
        [np.array([[4.0, 9, 9], [1, 1, 1]]), np.array([[1.0, 0, 0], [1, 1, 1]])]
    ) == [7 / 4]


@pytest.mark.parametrize("count", [2, 4])
@pytest.mark.parametrize("name", ["softmax", "log_softmax", "layer_norm", "rms_norm"])
def test_an_op_that_normalises_over_the_batch_sees_all_of_it(name, count):
    whole = {
        "softmax": lambda x: jax.nn.softmax(x, 0),
        "log_softmax": lambda x: jax.nn.log_softmax(x, 0),
        "layer_norm": lambda x: (x - x.mean(0)) / (x.var(0) + 1e-5) ** 0.5,
        "rms_norm": lambda x: x / ((x * x).mean(0) + 1e-5) ** 0.5,
    }[name]
    over_batch = {"axes": (0,)} if "norm" in name else {"dim": 0}
    module = nn.trace(lambda x: getattr(nn, name)(x + x, **over_batch), nn.Batch((6, 4)))
    options = {"micro_batches": count, "objectives": parcomp.Objective(loss=None, wrt=("x",))}
    x, cotangent = np.random.default_rng(0).standard_normal((2, 6, 4), np.float32)
    y, pull_back = jax.vjp(lambda x: whole(x + x), x)
    results = parcomp.parallelize(module, devices=2, **options).run([x, cotangent])
    np.testing.assert_allclose(results, [y, *pull_back(cotangent)], atol=1e-5)


def test_a_count_in_a_scan_is_finished_before_it_is_divided():
    def step(x):
        return jax.lax.scan(lambda h, _: (h - 1, jax.lax.div((h > 0).sum(), 4)), x, length=40)[1]

    x = np.full((6, 1), 40, np.float32)
    program = parcomp.parallelize(parcomp.from_jax(step, x), devices=1, micro_batches=2)
    assert program.run([x])[0].tolist() == step(x).tolist() == [1] * 40


@pytest.mark.parametrize(("dtype", "big"), [("f16", 60000.0), ("bf16", 256.0)])
def test_sixteen_bit_terms_are_added_in_f32(dtype, big):
    module = nn.trace(lambda x: x.sum(0), nn.Batch((6, 2), dtype))
    rows = [big, big, 1, 0, -big, -big] if dtype == "f16" else [big, 0, 1, 0, -big, 0]
    program = parcomp.parallelize(module, devices=1, micro_batches=3)
    assert program.run([np.array([rows, rows]).T])[0].tolist() == [1, 1]


class Normed(nn.Layer):
    def __init__(self):
        self.fc, self.norm, self.drop = nn.Dense(4, 6), nn.BatchNorm(6), nn.Dropout(0.5)

    def forward(self, x):
        return nn.tanh(self.drop(self.norm(self.fc(x)))).mean()


def test_buffers_advance_once_a_step_and_dropout_draws_the_same_mask():
    module = nn.trace(Normed(), nn.Batch((7, 4)))
    x = [np.random.default_rng(0).standard_normal((7, 4), np.float32)]
    whole = parcomp.parallelize(module, devices=1, optimizer="momentum")
    split = parcomp.parallelize(module, devices=2, optimizer="momentum", micro_batches=3)
    for result, wanted in zip(split.run(x), whole.run(x), strict=True):
        np.testing.assert_allclose(result, wanted, atol=1e-5)


@pytest.mark.parametrize(("count", "parts"), [(1, 2), (4, 4), (3, 3)])
def test_the_loss_runs_in_parts_without_whole_logits(count, parts):
    module, expected = imported("masked_mean")
    function = Function(parcomp.PassManager("").run(module).lowered)
    function = split_in_time(function, count, parts)
    logits = [op.signature.spec for op in function.walk() if op.signature.spec.shape[2:] == (64,)]
    assert logits and {spec.shape[1] for spec in logits} == {-(-4 // parts)}
    assert_right(parcomp.parallelize(function.module, cluster=slow(2)), expected)


def test_a_maximum_of_the_logits_runs_in_parts_and_in_micro_batches():
    def loss(w, x):
        logits = x @ w
        return (logits**2).mean(), logits.max()

    step, rng = jax.value_and_grad(loss, has_aux=True), np.random.default_rng(0)
    arrays = [rng.standard_normal(shape, np.float32) for shape in ((4, 32), (6, 5, 4))]
    function = Function(parcomp.PassManager("").run(parcomp.from_jax(step, *arrays)).lowered)
    module = split_in_time(function, micro_batches=3, loss_parts=2).module
    results = parcomp.parallelize(module, devices=1).run(arrays)
    for result, wanted in zip(results, jax.tree.leaves(step(*arrays)), strict=True):
        np.testing.assert_allclose(result, wanted, atol=1e-5)


def test_a_refusal_tells_a_batch_from_the_factor_that_can_be_split():
    module = nn.trace(lambda x: x.reshape(8, 8, 4).sum(), nn.Batch((64, 4)))
    with pytest.raises(parcomp.ParcompError, match="batch of 64 rows, which leaves a factor of 8"):
        parcomp.parallelize(module, devices=1, micro_batches=16)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--micro-batches 9", "as its batch has 8 rows; use fewer"),
        ("--micro-batches 0", "micro_batches must be auto or a whole number"),
        ("--micro-batches 2 --cost-model classic", "the classic cost model plans neither"),
        ("--recompute some", "use one of auto, none, selective, full"),
    ],
)
def test_what_cannot_be_done_is_refused(tmp_path, flags, message):
    (tmp_path / "net.mlir").write_text(SMALL)
    assert message in call(f"parcomp plan {tmp_path}/net.mlir --train {flags}").error
