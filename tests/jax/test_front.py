"""How `parallelize` fits a JAX code base."""

import contextlib
from argparse import Namespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import parcomp.jax
from parcomp.engines.xla import ops
from parcomp.errors import ParcompError
from parcomp.jax.devices import in_torus_order
from parcomp.sharding.layout import Axis
from tests.jax.agreement import assert_same, mesh_of_four
from tests.jax.programs import W, X, normal

MESH = mesh_of_four()
DEVICES = list(MESH.devices.flat)


def parallelize(fn, **options):
    return parcomp.jax.parallelize(fn, **{"devices": DEVICES} | options)


def train_step(w, x):
    with jax.named_scope("hidden"):
        loss, grad = jax.value_and_grad(lambda w: jnp.tanh(x @ w).var())(w)
    return w - grad, loss


def test_callbacks_run_once_in_order_and_only_in_the_branch_that_is_taken(capsys):
    def fn(x, w):
        def layer(x, i):
            log(i)
            lax.cond(i == 1, lambda: log(x.sum()), lambda: None)
            return x @ w, None

        x, _ = lax.scan(layer, x, jnp.arange(3.0))
        x = lax.while_loop(lambda x: x.max() < 9, lambda x: (log(x.max()), x @ w * 2)[1], x)
        jax.debug.print("done {}", x.shape[0])
        return x + io_callback(lambda: np.float32(len(seen)), jax.typeof(1.0), ordered=True)

    def log(value):
        jax.debug.callback(lambda value: seen.append(float(value)), value, ordered=True)

    outcomes = []
    for step in (jax.jit(fn), parallelize(fn), parallelize(fn, random_plan=0)):
        seen = []
        outcomes.append((jax.block_until_ready(step(X, W)), jnp.array(seen)))
        jax.effects_barrier()
        assert capsys.readouterr().out == "done 8\n"
    for outcome in outcomes[1:]:
        assert_same(outcome[1], outcomes[0][1])
    assert_same(outcomes[1][0], outcomes[2][0])


def test_callbacks_run_in_a_condition_and_on_each_device_of_a_shard_map():
    def log(x):
        jax.debug.callback(lambda value: seen.append(float(value)), x.max())

    def fn(x):
        mapped = jax.shard_map(log, mesh=MESH, in_specs=P("data"), out_specs=None)
        for flag in (x.max() > 0, x.max() < 0):
            lax.cond(flag, mapped, lambda x: None, x)
        return lax.while_loop(lambda x: (log(x), x.max() < 9)[1], lambda x: x * 2, x)

    outcomes = []
    for step in (jax.jit(fn), parallelize(fn)):
        seen = []
        result = jax.block_until_ready(step(X))
        jax.effects_barrier()
        outcomes.append((result, np.sort(seen)))
    assert_same(*outcomes)


def test_nothing_runs_for_a_loop_without_trips():
    def fn(x, count):
        def endless():
            return lax.while_loop(lambda x: x.max() < 1, lambda x: x @ jnp.eye(16), -jnp.abs(x))

        return lax.fori_loop(0, count, lambda _, y: y @ W + endless(), x)

    assert_same(parallelize(fn)(X, 0), X)


def test_results_get_out_shardings_that_the_mesh_of_the_plan_lacks():
    line = Mesh(np.array(DEVICES[::-1]), ("all",))
    wanted = NamedSharding(line, P("all")), None
    step = parallelize(
        lambda x: (-x, {"sum": x.sum()}), devices=np.array(DEVICES), out_shardings=wanted
    )
    assert step(X)[0].sharding == step.plan(X).out_shardings[0] == wanted[0]
    with jax.set_mesh(line):
        assert_same(parallelize(lambda x: lax.with_sharding_constraint(-x, P("all")))(X), -X)


def test_a_static_argument_may_choose_a_constraint():
    def fn(x, spec):
        return jnp.sin(lax.with_sharding_constraint(-x, NamedSharding(MESH, spec)))

    step = parallelize(fn, static_argnums=1)
    plans = (step.plan(X, spec).program.plan for spec in (P("data"), P(None, "model")))
    assert [plan.strategies["reshape_0"] for plan in plans] == [[[2, 1]], [[1, 2]]]


def test_an_error_in_a_callback_reaches_the_caller():
    def refuse(x):
        raise ValueError("bad batch")

    step = parallelize(lambda x, w: (jax.pure_callback(refuse, jax.typeof(x), x) @ w).sum())
    with pytest.raises(Exception, match="bad batch"):
        jax.block_until_ready(step(X, W))
    with contextlib.suppress(Exception):
        jax.effects_barrier()  # JAX keeps the error for the next one that waits for effects.
    jax._src.dispatch.runtime_tokens.clear()


def test_results_have_the_types_that_jit_gives():
    def fn(count, ids, w):
        return count + 1.0, jax.grad(lambda ids, w: w[ids].sum(), (0, 1), allow_int=True)(ids, w)

    arguments = 2.0, np.arange(4, dtype=np.int32), W
    found, expected = parallelize(fn)(*arguments), jax.jit(fn)(*arguments)
    assert found[0].weak_type and found[1][0].dtype == expected[1][0].dtype
    assert_same(found[1][1], expected[1][1])
    assert parallelize(lambda grads: (grads[0], -grads[1])).verify(found[1]).ok


def test_a_setting_that_jit_traces_again_for_gives_a_new_plan():
    def fn(key):
        return jax.random.bits(key, (8, 4))

    step, key = parallelize(fn), jax.random.key(0)
    for partitionable in (True, False):
        with jax.threefry_partitionable(partitionable):
            assert_same(step(key), jax.jit(fn)(key))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("given", [True, False])
def test_the_current_mesh_names_the_axes(axis_type, given):
    mesh = Mesh(np.array(DEVICES), ("data",), (axis_type,))
    constrain = jax.reshard if axis_type is AxisType.Explicit else lax.with_sharding_constraint

    def fn(w, x):
        return jnp.tanh(constrain(x @ w, P("data"))) @ w, w.T

    with jax.set_mesh(mesh):
        step = parcomp.jax.parallelize(fn, devices=mesh if given else None, random_plan=1)
        w, x = jnp.asarray(W), jax.device_put(X, P("data"))
        found, expected = step(w, x), jax.jit(fn)(w, x)
        assert step.plan(w, x).mesh == found[0].sharding.mesh == mesh
        assert list(map(jax.typeof, found)) == list(map(jax.typeof, expected))
        assert_same(found, expected)
        assert_same(jax.jit(lambda: step(w, x))(), expected)


def test_a_mesh_of_other_devices_may_be_current():
    with jax.set_mesh(MESH):
        assert_same(parallelize(train_step, devices=DEVICES[:2])(W, X), train_step(W, X))


def test_refs_are_updated():
    calls = jax.new_ref(jnp.zeros(4))

    def fn(w, x):
        w[...], loss = train_step(w[...], x)
        calls[...] += 1
        return loss

    step, ours, theirs = parallelize(fn), jax.new_ref(W.copy()), jax.new_ref(W.copy())
    for _ in range(2):
        assert_same((step(ours, X), ours[...]), (jax.jit(fn)(theirs, X), theirs[...]))
    assert calls[0] == 4 and list(step.plan(ours, X).program.plan.slices)[:2] == ["w", "x"]
    assert step.verify(ours, X).ok


def test_a_function_may_close_over_a_tracer():
    outer = jax.jit(lambda w: parallelize(lambda x: x @ w)(X))
    assert_same(outer(W), jnp.dot(X, W))


def test_the_stages_take_and_give_pytrees():
    def fn(tree, power, *, x):
        return {"y": (x @ tree["w"]) ** power}

    step, tree = parallelize(fn, static_argnums=1), {"w": W}
    assert step.eval_shape(tree, 2, x=X)["y"].shape == X.shape
    assert "dot_general" in str(step.trace(tree, 2, x=X).jaxpr)
    compiled = step.lower(tree, 2, x=X).compile()
    found = compiled(tree, x=jnp.asarray(X))
    assert_same(found, fn(tree, 2, x=jnp.asarray(X)))
    assert found["y"].sharding == compiled.output_shardings["y"] == compiled.out_info["y"].sharding
    assert compiled.input_formats[0][0].keys() == {"w"} and compiled.output_formats.keys() == {"y"}
    assert compiled.input_shardings[1]["x"].shard_shape(X.shape) == (2, 16)
    with pytest.raises(ParcompError, match="this was compiled for"):
        compiled(W, x=X)


def test_named_scopes_reach_xla():
    assert "hidden/tanh" in parallelize(train_step).lower(W, X).as_text(debug_info=True)


def test_data_arrives_split_by_its_batch_also_under_tensor_parallelism():
    w, x = (jax.ShapeDtypeStruct(shape, "float32") for shape in ((8192, 8192), (8, 8192)))
    planned = parallelize(train_step, donate_argnums=0).plan(w, x)
    assert planned.in_shardings[1].shard_shape(x.shape) == (2, 8192)
    assert not planned.in_shardings[0].is_fully_replicated


def test_new_sizes_reuse_the_plan():
    step = parallelize(train_step, donate_argnums=0, pins={"w": (1, 4)})
    first = step.plan(W, normal(8, 4, 16))
    for shape in ((16, 4, 16), (8, 7, 16), (6, 4, 16)):
        planned, x = step.plan(W, normal(*shape)), normal(*shape)
        assert planned.program.plan._options.plan, "it searched again"
        assert planned.program.plan.strategies == first.program.plan.strategies
        assert_same(step(W, x), jax.jit(train_step)(W, x))
    assert not step.plan(normal(16, 32), normal(8, 4, 16)).program.plan._options.plan
    step.clear_cache()
    assert not step.plan(W, normal(16, 4, 16)).program.plan._options.plan


def test_a_recipe_is_followed_at_each_size():
    step = parallelize(train_step, recipe="dp=2,tp=2", donate_argnums=0)
    for x in (X, jnp.concatenate([X, X])):
        assert step.plan(W, x).program.plan.recipe == "dp=2,tp=2"
        assert_same(step(jnp.array(W), x), train_step(W, x))


def test_verify_finds_a_planted_fault(monkeypatch):
    w = jnp.asarray(W)
    assert parallelize(train_step, donate_argnums=0).verify(w, X).ok and not w.is_deleted()
    monkeypatch.setitem(ops.KERNELS, "nn.tanh", lambda out, x: jnp.tanh(x * 1.01))
    verdict = parallelize(train_step).verify(W, X)
    assert not verdict.ok and "result[" in verdict.message


def test_state_in_host_memory_stays_there():
    host = NamedSharding(MESH, P("data"), memory_kind="pinned_host")

    def fn(moment, x):
        moment = jax.device_put(moment, jax.memory.Space.Device) + x.T @ x
        return jax.device_put(moment, jax.memory.Space.Host)

    moment, step = jax.device_put(W, host), parallelize(fn, out_shardings=host)
    assert step.plan(moment, X).in_shardings[0].is_equivalent_to(host, 2)
    text = step.trace(moment, X).lower(lowering_platforms=("tpu",)).as_text()
    assert text.count('mhlo.memory_kind = "pinned_host"') == 2


def test_neighbouring_ranks_are_neighbours_on_a_torus():
    class Chip(Namespace):
        __hash__ = object.__hash__

    common = {"platform": "tpu", "device_kind": "TPU v5 lite", "core_on_chip": 0}
    chips = [Chip(id=i, coords=(i % 4, i // 4, 0), process_index=0, **common) for i in range(8)]
    ring = [chip.coords for chip in in_torus_order(chips, [(Axis(8, 1),)])]
    assert np.abs(np.diff(ring + ring[:1], axis=0)).sum(1).tolist() == [1] * 8
