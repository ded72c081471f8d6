"""Whole training steps against XLA, and what `from_jax` keeps of a function."""

from collections import Counter
from functools import cache

import numpy as np
import pytest

import parcomp
from parcomp.engines.interpreter import interpret
from parcomp.errors import ParcompError
from parcomp.importers.jax import from_jax
from parcomp.ir.function import Function
from parcomp.ir.op import place_of

jax = pytest.importorskip("jax")
jnp = jax.numpy

from tests import jax_models  # noqa: E402


@cache
def model(name):
    """The module, its arguments, and XLA's results."""
    step, args = jax_models.training_step(name)
    compiled = jax.jit(step).lower(*args).compile({"xla_backend_optimization_level": 0})
    module = from_jax(step, *args, donate_argnums=(0, 1))
    return module, jax.tree.leaves(args), jax.tree.leaves(compiled(*args))


def assert_close(found, wanted):
    for x, y in zip(found, wanted, strict=True):
        np.testing.assert_allclose(x, y, rtol=1e-4, atol=1e-5)


def kinds(module):
    return Counter(op.name.removeprefix("nn.") for op in Function(module).walk())


@pytest.mark.parametrize("name", jax_models.MODELS)
def test_a_step_agrees_with_xla(name):
    module, arrays, wanted = model(name)
    assert_close(interpret(module, arrays), wanted)


@pytest.mark.parametrize("name", jax_models.MODELS)
@pytest.mark.parametrize("devices", [4, 6])
def test_a_randomly_split_step_agrees_with_xla(name, devices):
    module, arrays, wanted = model(name)
    assert_close(parcomp.parallelize(module, devices=devices, random_plan=1).run(arrays), wanted)


def test_state_is_named_by_its_path_and_paired_with_its_result():
    function = Function(model("gpt")[0])
    names = [argument.name for argument in function.arguments]
    assert (names[0], names[-3]) == ("params.blocks.0.down", "velocity.position")
    assert [result.updates for result in function.results] == [*range(len(names) - 2), None]


def test_ops_are_placed_in_the_users_file():
    ops = Function(model("scan")[0]).walk()
    places = {place_of(op.location) for op in ops if op.name == "nn.dot"}
    assert all(place.startswith(jax_models.__file__) for place in places)


def test_a_scan_leaves_no_dynamic_slices():
    counts = kinds(model("scan")[0])
    assert not counts["dynamic_slice"] and not counts["dynamic_update"]
    assert (counts["control.scan"], counts["concat"]) == (2, 1)  # That is the fused QKV gradient.


def test_a_checkpointed_scan_still_recomputes():
    def count(wrap):
        def loss(x, ws):
            return jax.lax.scan(wrap(lambda x, w: (jnp.tanh(x @ w), None)), x, ws)[0].sum()

        return kinds(from_jax(jax.grad(loss), np.ones((2, 4)), np.ones((3, 4, 4))))["tanh"]

    assert count(lambda f: f) == 1
    assert count(lambda f: jax.checkpoint(f, prevent_cse=False)) == 2


def test_counting_indices_become_a_batch_dim():
    logits, labels = np.ones((128, 10), np.float32), np.ones(128, np.int32)
    module = from_jax(lambda x, i: x[jnp.arange(128), i], logits, labels)
    (gather,) = (op for op in Function(module).ops if op.name == "nn.gather")
    assert gather.signature.attrs == {"dims": (1,), "batch": ((0, 0),)}


def test_common_patterns_become_one_op():
    found = kinds(from_jax(lambda x: (x.argmax(1), x.cumsum(0)), np.ones((4, 6), np.float32)))
    assert found == {"argmax": 1, "cumulative": 1}


def test_unused_arguments_stay_and_static_ones_go():
    huge = jax.ShapeDtypeStruct((1 << 20, 1 << 20), jnp.bfloat16)
    module = from_jax(lambda unused, n, x: x * n, {"w": huge}, 3, huge, static_argnums=1)
    assert [argument.name for argument in Function(module).arguments] == ["unused.w", "x"]


def test_a_function_that_jax_cannot_trace_is_an_error():
    with pytest.raises(ParcompError, match="JAX cannot trace the function"):
        from_jax(lambda x: x if x > 0 else -x, 1.0)


def test_an_op_without_a_rule_is_placed_in_the_users_file():
    (op,) = Function(from_jax(lambda x: jax.lax.lgamma(x), 1.0)).ops
    assert op.signature.attrs["what"] == "lgamma" and "test_jax.py:" in place_of(op.location)
