import subprocess
import sys
from argparse import Namespace
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import parcomp.jax
from parcomp.engines.xla.replicas import local_devices
from parcomp.errors import ParcompError
from parcomp.ir.function import Function
from parcomp.jax.hardware import cluster_of
from tests.jax.two_processes import arguments, train_step


def parallelize(fn, devices=4, **options):
    return parcomp.jax.parallelize(fn, devices=local_devices(8)[:devices], **options)


def assert_trees_close(found, expected):
    jax.tree.map(
        partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-6, strict=True), found, expected
    )


@pytest.mark.parametrize(
    "options",
    [{}, {"devices": 1}, {"devices": 6, "random_plan": 0}, {"devices": 8, "random_plan": 1}],
)
def test_donated_state_stays_sharded_between_steps(options):
    step, reference = parallelize(train_step, donate_argnums=0, **options), jax.jit(train_step)
    expected, x = arguments()
    planned = step.plan(expected, x)
    params = jax.device_put(expected, planned.in_shardings[0])
    for _ in range(3):
        before, (params, loss) = params, step(params, x)
        expected, expected_loss = reference(expected, x)
        assert all(leaf.is_deleted() for leaf in before.values())
        assert {name: leaf.sharding for name, leaf in params.items()} == planned.in_shardings[0]
    assert_trees_close((params, loss), (expected, expected_loss))
    assert step.plan(params, x) is planned


def test_layouts_that_jax_cannot_name_are_cut_inside():
    def fused(x, w):
        q, k, v = jnp.split(x @ w, 3, axis=1)
        return q * k + v, w * 2

    rng, odd = np.random.default_rng(0), 0
    x, w = rng.standard_normal((7, 5), np.float32), rng.standard_normal((5, 18), np.float32)
    for seed in range(4):
        step = parallelize(fused, 6, random_plan=seed, plain_boundaries=False)
        assert_trees_close(step(x, w), fused(x, w))
        planned = step.plan(x, w)
        inputs = Function(planned.program.lowered).inputs
        for array, sharding, piece in zip((x, w), planned.in_shardings, inputs):
            odd += sharding.shard_shape(array.shape) != piece.type.get_shape()
    assert odd


def test_partition_specs_serve_plain_jit():
    params, x = arguments()
    planned = parallelize(train_step, pins={"params.up": (1, 4)}).plan(params, x)
    assert planned.in_shardings[0]["up"].shard_shape((8, 32)) == (8, 8)
    with jax.set_mesh(planned.mesh):
        plain = jax.jit(train_step, in_shardings=planned.in_specs, out_shardings=planned.out_specs)
        found = plain(params, x)
    assert_trees_close(found, train_step(params, x))


def test_a_plan_needs_no_devices_but_a_call_does():
    step, x = (
        parcomp.jax.parallelize(jnp.matmul, devices=64),
        jax.ShapeDtypeStruct((8192, 8192), "float32"),
    )
    planned = step.plan(x, x)
    assert planned.mesh.size == 64 and any(planned.out_specs)
    with pytest.raises(ParcompError, match="JAX_NUM_CPU_DEVICES=64"):
        step(np.ones((2, 2), np.float32), np.ones((2, 2), np.float32))


@pytest.mark.parametrize(
    ("kind", "slices", "name"),
    [
        ("NVIDIA H100 80GB HBM3", 2, "h100:2x4"),
        ("TPU v5 lite", 1, "tpu-v5e:1x8"),
    ],
)
def test_the_default_cluster_follows_the_devices(kind, slices, name):
    common = {"client": jax, "process_index": 0, "memory_stats": lambda: {"bytes_limit": 1 << 30}}
    devices = [Namespace(device_kind=kind, slice_index=i * slices // 8, **common) for i in range(8)]
    cluster = cluster_of(devices)
    assert (cluster.name, cluster.memory) == (name, 1 << 30)


def test_shardings_are_pins_and_choose_the_devices():
    mesh = Mesh(np.reshape(local_devices(8)[::-1], (2, 4)), ("a", "b"))
    before, after = NamedSharding(mesh, P("b", "a")), NamedSharding(mesh, P(None, ("b", "a")))
    step = parcomp.jax.parallelize(lambda x: x @ x, in_shardings=before, out_shardings=after)
    x = np.arange(64, dtype=np.float32).reshape(8, 8)
    assert step.plan(x).in_shardings[0].is_equivalent_to(before, 2)
    assert step(x).sharding.is_equivalent_to(after, 2)
    assert_trees_close(step(x), x @ x)


def test_calling_conventions_are_those_of_jit():
    class Model:
        @parcomp.jax.parallelize(devices=local_devices(8), static_argnums=(0, 2))
        def apply(self, tree, power, unused=None, *, shift=0):
            return {
                "y": [tree["x"] ** power + shift, None],
                "empty": tree["x"][:0],
                "same": tree["x"],
            }

    model, tree = Model(), {"x": np.arange(16.0)}
    plain = jax.jit(Model.apply.__wrapped__, static_argnums=(0, 2))
    for args, kwargs in [((2,), {}), ((3, 1), {"shift": 1.5}), ((), {"power": 3, "shift": 2})]:
        assert_trees_close(model.apply(tree, *args, **kwargs), plain(model, tree, *args, **kwargs))
    with pytest.raises(ParcompError, match="static argument has an unhashable"):
        model.apply(tree, [2])
    with pytest.raises(ParcompError, match="holds a str"):
        model.apply(tree, 2, "text")


def test_random_keys_draw_what_jit_draws():
    def noisy(key, x):
        key, used = jax.random.split(key)
        return key, x * jax.random.bernoulli(used, 0.5, x.shape)

    x, step = np.ones((16, 8), np.float32), parallelize(noisy)
    key = expected_key = jax.random.key(3)
    for _ in range(2):
        (key, y), (expected_key, expected) = step(key, x), noisy(expected_key, x)
        assert_trees_close(y, expected)


def test_64_bits_follow_jax():
    step, x = parallelize(lambda x: (x + 1e-12).sum(0) - 8), np.ones((8, 4))
    assert step(x).dtype == np.float32
    with jax.enable_x64(True):
        np.testing.assert_allclose(step(x), 8e-12, rtol=1e-2)


def test_64_bits_inside_need_no_global_setting():
    def precise(x):
        with jax.enable_x64(True):
            return ((x.astype("float64") + 1e-12).sum(0) - 8).astype("float32")

    np.testing.assert_allclose(parallelize(precise)(np.ones((8, 4), np.float32)), 8e-12, rtol=1e-2)
    assert not jax.enable_x64.value


def test_composes_with_scan_and_refuses_grad():
    step, (params, x) = parallelize(train_step, random_plan=0), arguments()

    def losses(step):
        return jax.jit(lambda p: jax.lax.scan(lambda p, _: step(p, x), p, length=3)[1])(params)

    assert_trees_close(losses(step), losses(train_step))
    with pytest.raises(ParcompError, match=r"parallelize jax\.grad\(fn\)"):
        jax.grad(lambda params: step(params, x)[1])(params)


def test_checkpoints_move_between_meshes(tmp_path):
    def on(shape, *spec):
        devices = np.reshape(local_devices(8)[: np.prod(shape)], shape)
        return NamedSharding(Mesh(devices, ("a", "b")), P(*spec))

    w = np.arange(96, dtype=jnp.bfloat16).reshape(8, 12)
    tree = {"w": [jax.device_put(w, on((2, 4), "b", "a")), w], "key": jax.random.key(5), "n": 3}
    parcomp.jax.save(tmp_path, tree)
    shardings = {"w": on((3, 2), None, ("b", "a")), "key": on((3, 2)), "n": on((3, 2))}
    found = parcomp.jax.restore(tmp_path, jax.eval_shape(lambda: tree), shardings)
    assert found["w"][0].sharding == shardings["w"] and found["n"] == 3
    np.testing.assert_array_equal(found["w"], [w, w])
    np.testing.assert_array_equal(jax.random.key_data(found["key"]), [0, 5])
    with pytest.raises(ParcompError, match=r"no tensor 'w\.2'"):
        parcomp.jax.restore(tmp_path, {"w": [w] * 3})


def test_the_example_resumes_on_fewer_devices_with_the_same_curve(tmp_path):
    script = Path(__file__).parents[2] / "examples" / "train_gpt_jax.py"
    for devices, steps in (("8", "25"), ("2", "50")):
        flags = ["--devices", devices, "--steps", steps, "--checkpoint", tmp_path]
        command = [sys.executable, script, *flags, *["--compare"] * (devices == "2")]
        lines = subprocess.check_output(command, text=True).splitlines()
    assert [line.split()[1] for line in lines] == [str(number) for number in range(26, 51)]
    assert float(lines[-1].split()[3]) < 3.5


def checkpointed_step(weights, x):
    def loss(weights):
        h = x
        for w in weights:
            h = jax.checkpoint(lambda h, w: jnp.tanh(jnp.tanh(h @ w) @ w.T))(h, w)
        return jnp.mean(h * h)

    return jax.grad(loss)(weights)


@pytest.mark.parametrize("disabled", [None, "fusion"])
def test_xla_recomputes_what_a_checkpoint_asks_for(disabled):
    weights, x = [jnp.full((16, 256), 0.01 * i) for i in range(1, 5)], jnp.ones((512, 16))
    options = disabled and {"xla_disable_hlo_passes": disabled}
    step = parallelize(checkpointed_step, mode="data-parallel", compiler_options=options)
    planned = Function(step.plan(weights, x).program.lowered)
    text = step.lower(weights, x).compile().as_text()
    products = sum(op.name in ("nn.matmul", "nn.dot") for op in planned.walk())
    # The last layer is recomputed at once, so XLA may keep it.
    assert products - 2 <= text.count(" dot(") <= products
    assert ("multiply_add_fusion" in text) == (disabled is None)
    assert_trees_close(step(weights, x), checkpointed_step(weights, x))


def test_a_step_with_barriers_runs_inside_another_jit():
    weights, x = [jnp.full((16, 32), 0.01), jnp.full((16, 32), 0.02)], jnp.ones((8, 16))
    step = parallelize(checkpointed_step, devices=1)
    assert_trees_close(jax.jit(lambda: step(weights, x))(), checkpointed_step(weights, x))
