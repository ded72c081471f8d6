"""Attention that runs as products and a softmax, with stored scores."""

import math

import numpy as np
import pytest

import parcomp
from parcomp import Argument, Objective, Spec
from parcomp.dialects.control import LoopBuilder
from parcomp.dialects.nn.attention import Dropout, attend
from parcomp.ir.function import Function
from tests.commands import call
from tests.training.support import arrays_for, assert_close

UNFUSED = {"fused_attention": False}
BATCH, HEADS, QUERIES, KEYS, DEPTH = 4, 4, 6, 10, 8


def names_of(module):
    return [op.name for op in Function(module).walk()]


def self_attention(tokens=16, rate=0.0, **attributes):
    b = parcomp.Builder()
    x, w = b.input(Spec((BATCH, HEADS, tokens, DEPTH), "f32")), b.input(Spec((DEPTH, DEPTH), "f32"))
    key, q = b.input(Spec((), "i32")), b.matmul(x, w)
    dropout = Dropout(key, rate)
    y = attend(b, q, q, q, scale=0.3, causal=True, dropout=dropout, name="heads", **attributes)
    arguments = [Argument("x", "batch"), Argument("w", "parameter"), Argument("key", "buffer")]
    return parcomp.build(b, arguments, [b.l2_loss(b.matmul(y, w))])


@pytest.mark.parametrize("seed", range(16))
def test_results_and_gradients_are_those_of_torch(seed):
    torch = pytest.importorskip("torch")
    rng = np.random.default_rng(seed)
    causal, windowed, capped, biased, masked, packed, sinks = map(bool, rng.integers(0, 2, 7))
    shared, offset = int(rng.choice([1, 2, HEADS])), int(rng.choice([-2, 0, KEYS - QUERIES]))
    shapes = [(BATCH, HEADS, QUERIES, DEPTH), *[(BATCH, shared, KEYS, DEPTH)] * 2, (HEADS, 1, KEYS)]
    floats = [rng.standard_normal(shape).astype(np.float32) for shape in shapes]
    mask = rng.random((BATCH, 1, QUERIES, KEYS)) < 0.4
    ids = [rng.integers(0, 3, shape, np.int32) for shape in ((QUERIES, 1), (1, KEYS))]

    b = parcomp.Builder()
    q, k, v, bias = (b.input(Spec(shape, "f32")) for shape in shapes)
    y = attend(
        *(b, q, k, v),
        scale=0.4,
        causal=causal,
        window=(2, 1) * windowed,
        offset=offset,
        soft_cap=1.5 * capped,
        biases=[bias] * biased,
        masks=[b.full(mask.shape, mask, "i1")] * masked,
        segments=[tuple(b.full(x.shape, x, "i32") for x in ids)] * packed,
    )
    if sinks:
        y, log_sum = b.attention_forward(*y.owner.inputs, **y.owner.signature.attrs)
        y = b.mul(y, b.shaped(b.sigmoid(log_sum), (BATCH, HEADS, QUERIES, 1)))
    arguments = [Argument(name, "parameter") for name in ("q", "k", "v", "bias")]
    module = parcomp.build(b, arguments, [b.reduce_sum(b.sin(y), axes=(0, 1, 2, 3)), y])
    options = {"devices": 4, "random_plan": seed, "cost_model": ("classic", "time")[seed % 2]}
    program = parcomp.parallelize(module, objectives=Objective(), **options, **UNFUSED)
    assert not any("attention" in name for name in names_of(program.lowered))

    q, k, v, bias = leaves = [torch.tensor(x, requires_grad=True) for x in floats]
    k, v = (x.repeat_interleave(HEADS // shared, 1) for x in (k, v))
    ahead = np.arange(KEYS) - np.arange(QUERIES)[:, None] - offset
    rules = [(causal, ahead <= 0), (windowed, (ahead >= -2) & (ahead <= 1)), (masked, mask)]
    visible = np.ones_like(mask)
    for applies, allowed in (*rules, (packed, ids[0] == ids[1])):
        visible = visible & allowed if applies else visible
    scores = q @ k.mT * 0.4
    scores = (torch.tanh(scores / 1.5) * 1.5 if capped else scores) + bias * biased
    weights = scores.exp() * torch.tensor(visible)
    y = weights / (weights.sum(-1, keepdim=True) + (1 if sinks else 1e-15)) @ v
    loss = y.sin().sum()
    expected = [loss, y, *torch.autograd.grad(loss, leaves)]
    for ours, theirs in zip(program.run(floats), expected, strict=True):
        np.testing.assert_allclose(ours, theirs.detach(), rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("engine", ["numpy", "xla", "torch"])
def test_dropout_draws_the_mask_of_the_fused_op(engine):
    module, options = self_attention(rate=0.3), {"devices": 2, "optimizer": "sgd"}
    expected = parcomp.parallelize(module, **options).run(arrays_for(module))
    found = parcomp.parallelize(module, **options, **UNFUSED).run(arrays_for(module), engine)
    for ours, theirs in zip(found, expected, strict=True):
        assert_close(ours, theirs)


def test_the_backward_pass_keeps_one_tensor_of_16_bit_weights():
    options = {"cluster": "a100:1x1", "train": True, "precision": "bf16-mixed"}
    program = parcomp.parallelize(self_attention(512), **options, **UNFUSED)
    size, ops = BATCH * HEADS * 512 * 512, Function(program.lowered).ops
    scores = [op for op in ops if op.signature.spec.size == size]
    assert {op.signature.spec.dtype for op in scores} == {"bf16"}
    kinds = [op.name.removeprefix("nn.") for op in scores]
    assert kinds == ["matmul", "add", "softmax", "dot", "softmax_gradient"]
    fused = parcomp.parallelize(self_attention(512), **options)
    assert program.plan.peak_memory > fused.plan.peak_memory + 2 * size
    assert "attention not fused" in program.plan.summary


def test_f16_products_are_scaled_before_they_can_overflow():
    b = parcomp.Builder()
    x, bias = b.input(Spec((2, 16), "f16")), b.input(Spec((2, 2), "f16"))
    y = attend(b, x, b.neg(x), x, scale=0.25, biases=[bias])
    module = parcomp.build(b, [Argument("x"), Argument("bias")], [y])
    arrays = [np.full((2, 16), 100.0), np.full((2, 2), np.finfo(np.float16).min)]
    assert (parcomp.parallelize(module, devices=1, **UNFUSED).run(arrays)[0] == 100).all()


def test_attention_in_a_loop_is_replaced_there():
    b, loop = parcomp.Builder(), LoopBuilder()
    x = loop.carry(b.input(Spec((4, 6, 8), "f32")))
    y = attend(loop.b, x, x, x, scale=1 / math.sqrt(8))
    module = parcomp.build(b, [Argument("x")], [loop.finish(b, [y], [], trips=3).result])
    program = parcomp.parallelize(module, cluster="a100:1x2", **UNFUSED)
    assert {"control.scan", "nn.softmax"} <= set(names_of(program.lowered))
    arrays = arrays_for(module)
    assert_close(program.run(arrays)[0], parcomp.parallelize(module, devices=1).run(arrays)[0])


@pytest.mark.parametrize("model", ["classic", "time"])
def test_a_plan_file_keeps_the_option(model, tmp_path):
    module, path = self_attention(), tmp_path / "plan.json"
    options = {"devices": 2, "train": True, "cost_model": model}
    parcomp.parallelize(module, **options, **UNFUSED).plan.save(path)
    again = parcomp.parallelize(module, train=True, plan=path)
    assert "nn.attention_forward" not in names_of(again.lowered) and again.verify().ok
    with pytest.raises(parcomp.ParcompError, match="made without fused attention"):
        parcomp.parallelize(module, train=True, plan=path, fused_attention=True)
    parcomp.parallelize(module, **options).plan.save(path)
    with pytest.raises(parcomp.ParcompError, match="made with fused attention"):
        parcomp.parallelize(module, train=True, plan=path, **UNFUSED)


def test_a_printed_step_stays_as_it_was_made(tmp_path):
    model, step = tmp_path / "model.mlir", tmp_path / "step.mlir"
    model.write_text(parcomp.to_text(self_attention()))
    step.write_text(call(f"parcomp-opt {model} --train --no-fused-attention").out)
    lowered = call(f"parcomp-opt {step} --auto-parallel --cluster a100:1x2").out
    assert "nn.softmax_gradient" in lowered and "nn.attention" not in lowered
    assert "no longer fused" in call(f"parcomp plan {step} --fused-attention").error
    step.write_text(call(f"parcomp-opt {model} --train").out)
    assert "cannot undo the gradient" in call(f"parcomp plan {step} --no-fused-attention").error


def test_a_pin_on_the_fused_op_is_refused():
    by_batch = [[2, 1, 1, 1]] * 3
    for module, pins in (
        (self_attention(), {"heads": by_batch}),
        (self_attention(strategy=by_batch), {}),
    ):
        with pytest.raises(parcomp.ParcompError, match="pin those instead"):
            parcomp.parallelize(module, devices=2, pins=pins, **UNFUSED)
