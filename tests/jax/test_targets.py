"""What a program keeps when it is lowered for an accelerator that this machine lacks."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.scheduling_groups import scheduling_group

import parcomp
import parcomp.jax
from parcomp.engines.xla.fused_attention import Splash
from parcomp.errors import ParcompError
from parcomp.ir.builder import KINDS
from tests.jax.agreement import assert_same, mesh_of_four
from tests.jax.programs import PROGRAMS, W, X, normal, positive_definite

MESH = mesh_of_four()
DEVICES = list(MESH.devices.flat)
KEPT = re.compile(
    r"precision = \[.*?\]|precision (?:HIGH|HIGHEST)>|algorithm = <.*?>|optimization_barrier"
    r'|_xla_\w+ = "\w+"|stage = "\w+"|custom_call @\w+|result_accuracy<.*?>|stablehlo\.(?:co)?sine'
    r"|reduce_precision|scheduling_group"
)


@pytest.fixture(autouse=True)
def forget_registered_ops():
    before = set(KINDS)
    yield
    for name in set(KINDS) - before:
        del KINDS[name]


def text_for(platform, jitted, *args):
    return jitted.trace(*args).lower(lowering_platforms=(platform,)).as_text()


def accelerator_products(mesh):
    def fn(x, w):
        y = jnp.dot(x, w, precision="TF32_TF32_F32") + jnp.dot(x, w, precision="BF16_BF16_F32_X3")
        return lax.exp(y, accuracy=lax.Tolerance(atol=1e-3)) @ w

    return fn, (X, W)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize(
    "build",
    [
        PROGRAMS["precisions_and_barriers"],
        PROGRAMS["offloaded_activations"],
        PROGRAMS["metadata_and_host_compute"],
        PROGRAMS["platform_branches"],
        lambda mesh: (jnp.linalg.qr, (positive_definite(4, 5, 5),)),
        accelerator_products,
        PROGRAMS["rounding_to_bfloat16"],
        lambda mesh: (scheduling_group("first")(jnp.sin), (X,)),
    ],
)
def test_a_lowered_program_keeps_what_jit_gives_the_platform(build, platform):
    fn, args = build(MESH)
    ours = text_for(platform, parcomp.jax.parallelize(fn, devices=DEVICES), *args)
    wanted = set(KEPT.findall(text_for(platform, jax.jit(fn), *args)))
    assert wanted and set(KEPT.findall(ours)) - {"optimization_barrier"} <= wanted
    assert wanted <= set(KEPT.findall(ours))


def test_the_cluster_chooses_the_platform_of_a_plan_and_the_devices_that_of_a_call():
    def fn(x):
        return lax.platform_dependent(x, cpu=jnp.sin, cuda=jnp.cos, tpu=jnp.tanh)

    for cluster, op in (("h100:1x4", "cos_0"), ("tpu-v5e:1x4", "tanh_0")):
        step = parcomp.jax.parallelize(fn, cluster=cluster, devices=DEVICES)
        assert list(step.plan(X).program.plan.strategies) == [op]
        assert_same(step(X), jnp.sin(X))
    assert "cosine" in parcomp.jax.parallelize(fn, cluster="h100:64x8").lower(X).as_text()
    with pytest.raises(ParcompError, match="lowered for tpu, and the devices are cpu"):
        step.trace(X).lower(lowering_platforms=("tpu",)).compile()


def test_attention_keeps_the_default_precision_that_it_was_traced_under():
    step, x = parcomp.jax.parallelize(jax.nn.dot_product_attention, devices=4), normal(4, 8, 2, 8)
    with jax.default_matmul_precision("highest"):
        assert "DEFAULT" not in text_for("tpu", step, x, x, x)
    half = x.astype("float16")
    assert "dot_general" in text_for("cuda", step, half, half, half)


def precisions(text):
    """Of each product: its precision, and the type that its algorithm multiplies in."""
    return re.findall(r"precision = \[(.*?)\](?:, algorithm = <\w+ = (\w+))?", text)


@pytest.mark.parametrize(
    ("asked", "is_fused"),
    [(None, True), ("high", True), ("BF16_BF16_F32", True), (("high", "default"), False)],
)
def test_attention_and_ragged_products_keep_their_own_precisions(asked, is_fused, recwarn):
    def attention(x):
        weights = jax.nn.softmax(jnp.matmul(x, x.mT, precision=asked))
        return jnp.matmul(weights, x, precision="high")

    def ragged(x):
        sizes = jnp.bincount(x[0, :, :4].argmax(1), length=4)
        return lax.ragged_dot(x[0], x, sizes, precision=asked)

    def loss(layer, x):
        return jnp.dot(layer(x), x[0], precision="highest").var()

    x, highest = normal(4, 8, 8), ("HIGHEST, HIGHEST", "")
    # JAX itself drops the algorithm of a ragged product, except for a CPU.
    for layer, fused, platform in ((attention, "attention", "cuda"), (ragged, "grouped", "cpu")):
        fn = jax.grad(partial(loss, layer))
        step = parcomp.jax.parallelize(fn, devices=DEVICES, platform=platform, random_plan=0)
        assert any(fused in op.name for op in step.plan(x).program.lowered.walk()) == is_fused
        ours, theirs = (precisions(text_for(platform, each, x)) for each in (step, jax.jit(fn)))
        assert set(ours) == set(theirs)
        assert ours.count(highest) == theirs.count(highest)


def test_a_fused_kernel_does_not_take_the_precision_of_other_products(monkeypatch):
    seen, forward = [], Splash.forward

    def noting(*arguments):
        seen.append(jax.config.jax_default_matmul_precision)
        return forward(*arguments)

    monkeypatch.setattr(Splash, "forward", noting)
    x = jax.ShapeDtypeStruct((4, 128, 1, 128), "bfloat16")
    step = parcomp.jax.parallelize(jax.nn.dot_product_attention, devices=DEVICES)
    assert "tpu_custom_call" in text_for("tpu", step, x, x, x) and set(seen) == {None}


def test_a_product_is_priced_at_its_precision():
    x, seconds = jax.ShapeDtypeStruct((8192, 8192), "float32"), {}
    for precision in (None, "highest", "TF32_TF32_F32", "TF32_TF32_F32_X3"):
        module = parcomp.from_jax(partial(jnp.dot, precision=precision), x, x, platform="cuda")
        seconds[precision] = (plan := parcomp.parallelize(module, cluster="h100:1x1").plan).cost
    assert seconds["highest"] == pytest.approx(2 * 8192**3 / plan.cluster.exact_f32, rel=0.05)
    assert seconds["TF32_TF32_F32"] == seconds[None] < seconds["highest"] / 4
    assert seconds["TF32_TF32_F32_X3"] == pytest.approx(3 * seconds[None], rel=0.05)


def test_callbacks_are_planned_for_a_platform_that_is_absent():
    fn, args = PROGRAMS["pure_callbacks"](MESH)
    plan = parcomp.jax.parallelize(fn, cluster="tpu-v5e:1x8").plan(*args).program.plan
    assert re.search(r"no rule for pure_callback \(whole, [\d.]+ [nu]s\)", plan.summary)
    assert [op["what"] for op in plan.to_json()["opaque_ops"]] == ["pure_callback"]
    assert "python_tpu_callback" in text_for(
        "tpu", parcomp.jax.parallelize(fn, devices=DEVICES), *args
    )


def scaled_and_summed(x, interpret=False):
    def kernel(x, doubled, sums):
        doubled[...], sums[...] = 2 * x[...], x[...].sum(1, keepdims=True) + jnp.zeros(x.shape)

    shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return pl.pallas_call(kernel, (shape, shape), name="rows", interpret=interpret)(x)


def kernel_operands(text):
    return re.findall(r"@tpu_custom_call.* : \(tensor<(\w+)>\)", text)


def test_a_pallas_kernel_stays_and_a_rule_splits_it():
    x, step = normal(32, 128), parcomp.jax.parallelize(scaled_and_summed, devices=DEVICES)
    assert kernel_operands(text_for("tpu", step, x)) == ["32x128xf32"]
    with pytest.raises(ParcompError, match="JAX cannot lower the function for cpu"):
        step(x)

    parcomp.register_op("rows", "bN -> bN, bN")
    step.clear_cache()
    with pytest.raises(ParcompError, match="give register_op the function that calls it"):
        text_for("tpu", step, x)
    parcomp.register_op("rows", "bN -> bN, bN", kernel=scaled_and_summed)
    assert kernel_operands(text_for("tpu", step, x)) == ["8x128xf32"]

    parcomp.register_op("rows", "bN -> bN, bN", kernel=lambda x: scaled_and_summed(x, True))
    step.clear_cache()
    assert_same(step(x), scaled_and_summed(x, interpret=True))


def test_a_rule_splits_a_custom_call_with_several_results():
    def factored(a):
        shapes = jax.typeof(a), jax.ShapeDtypeStruct(a.shape[:1], "int32")
        layouts = {"input_layouts": [(0, 2, 1)], "output_layouts": [(0, 2, 1), (0,)]}
        return jax.ffi.ffi_call("lapack_spotrf_ffi", shapes, **layouts)(a, uplo=np.uint8(ord("L")))

    a = positive_definite(8, 4, 4)
    jnp.linalg.cholesky(a)  # JAX loads LAPACK only when it is first needed.
    parcomp.register_op("lapack_spotrf_ffi", "bNN -> bNN, b")
    step = parcomp.jax.parallelize(factored, devices=DEVICES)
    assert re.search(r"@lapack_spotrf_ffi.*\(tensor<2x4x4xf32>\)", step.lower(a).as_text())
    assert_same(step(a), jax.jit(factored)(a))
    with pytest.raises(ParcompError, match="has no evaluate"):
        step.plan(a).program.run([a])


def test_an_ffi_call_with_a_side_effect_stays():
    def fn(x):
        jax.ffi.ffi_call("my_log", (), has_side_effect=True)(x)
        return -x

    assert "@my_log" in text_for("cuda", parcomp.jax.parallelize(fn, devices=DEVICES), X)
