"""`ragged_dot` and the sort around it, against `jax.jit`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import parcomp
import parcomp.jax
from parcomp.engines.interpreter import interpret
from parcomp.engines.xla.replicas import local_devices
from parcomp.ir.function import Function
from parcomp.ir.verifier import verify
from tests import ragged_models as models
from tests.ragged_models import EXPERTS, TOP, arguments, layer, scanned, step
from tests.torch.ranks import run_on_ranks

pytestmark = pytest.mark.filterwarnings("error::parcomp.ParcompWarning")

SORTING = {"nn.argsort", "nn.group_ids"}
STEP = step(layer())


def assert_close(results, function, args):
    for result, wanted in zip(results, jax.tree.leaves(jax.jit(function)(*args)), strict=True):
        np.testing.assert_allclose(result, wanted, rtol=1e-4, atol=1e-5)


def imported(function, *args, module=None):
    """The kinds of the ops of a module that computes what `function` does."""
    module = module or parcomp.from_jax(function, *args)
    verify(module)
    assert_close(interpret(module, jax.tree.leaves(args)), function, args)
    return [op.name for op in Function(module).walk()]


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


@pytest.mark.parametrize(
    "sort, count, unsort",
    [
        ("divide", "bincount", "argsort"),
        ("repeat", "sorted", "take"),
        ("numbers", "one_hot", "matrix"),
        ("divide", "equal", "set"),
        ("repeat", "add", "segments"),
    ],
)
def test_the_sort_of_a_differentiated_layer_is_cancelled(sort, count, unsort):
    kinds = imported(step(layer(sort, count, unsort)), *arguments())
    assert (kinds.count("nn.grouped_matmul"), kinds.count("nn.grouped_outer")) == (6, 3)
    assert SORTING.isdisjoint(kinds)


@pytest.mark.parametrize("checkpoint", [True, False])
def test_a_scan_stays_rolled_unless_it_stacks_sorted_rows(checkpoint):
    apply = jax.checkpoint(layer()) if checkpoint else layer()
    kinds = imported(step(scanned(apply)), *arguments(layers=(2,)))
    assert SORTING.isdisjoint(kinds) and ("control.scan" in kinds) == checkpoint


def test_the_sort_of_millions_of_rows_is_cancelled():
    params, x = arguments()
    x = jax.ShapeDtypeStruct((1 << 17, *x.shape[1:]), x.dtype)
    ops = Function(parcomp.from_jax(step(layer()), params, x)).ops
    assert SORTING.isdisjoint(op.name for op in ops)


def test_padding_may_go_to_a_spare_expert_and_products_may_widen():
    def loss(w, x):
        ids = jnp.where(x[:, 0] > 0, x[:, :EXPERTS].argmax(1), EXPERTS)
        order, sizes = jnp.argsort(ids), jnp.bincount(ids, length=EXPERTS + 1)[:EXPERTS]
        narrow = x[order].astype(jnp.bfloat16), w.astype(jnp.bfloat16)
        return lax.ragged_dot(*narrow, sizes, preferred_element_type=jnp.float32).sum()

    kinds = imported(jax.value_and_grad(loss, (0, 1)), normal(EXPERTS, 6, 3), normal(20, 6))
    assert SORTING.isdisjoint(kinds) and "nn.dot" not in kinds


MISCOUNTS = {
    "reversed": lambda ids, order: jnp.bincount(EXPERTS - 1 - ids.reshape(-1), length=EXPERTS),
    "capped": lambda ids, order: jnp.minimum(jnp.bincount(ids.reshape(-1), length=EXPERTS), 15),
    "first choice": lambda ids, order: jnp.bincount(ids[:, 0].repeat(TOP), length=EXPERTS),
    "twice": lambda ids, order: jnp.zeros(EXPERTS, int).at[ids].add(2),
    "shifted": lambda ids, order: jax.nn.one_hot(ids - 1, EXPERTS, dtype=int).sum((0, 1)),
}


@pytest.mark.parametrize("count", MISCOUNTS)
def test_sizes_that_count_something_else_keep_their_meaning(count):
    assert "nn.group_ids" in imported(layer(count=MISCOUNTS[count]), *arguments())


@pytest.mark.parametrize("count, is_proved", [("bincount", True), ("one_hot", False)])
def test_given_ids_may_name_no_expert(count, is_proved):
    def product(x, w, ids):
        order = jnp.argsort(ids.T.reshape(-1))
        rows = x[order % len(x)]
        y = lax.ragged_dot(rows, w, models.COUNTS[count](ids.T, order))
        return jnp.zeros((len(x), 3)).at[order % len(x)].add(jnp.cos(y))

    ids = np.random.default_rng(0).integers(-2, EXPERTS + 2, (20, TOP), np.int32)
    kinds = imported(product, normal(20, 5), normal(EXPERTS, 5, 3), ids)
    assert SORTING.isdisjoint(kinds) == is_proved and "nn.scatter" not in kinds[-3:]


@pytest.mark.parametrize(
    "change",
    [
        {"between": lambda rows: jnp.cumsum(rows, 0)},
        {"between": lambda rows: rows * jnp.arange(len(rows), dtype=float)[:, None] / 50},
        {"between": lambda rows: rows[::-1]},
        {"unsort": lambda y, order, gates: y[order].reshape(len(gates), TOP, -1).sum(1)},
    ],
)
def test_rows_whose_order_matters_stay_sorted_with_a_warning(change):
    with pytest.warns(parcomp.ParcompWarning, match=r"\.py:\d+:\d+: these rows stay sorted"):
        assert "nn.grouped_matmul" in imported(layer(**change), *arguments())


SIZES = np.int32([[3, 0, 5], [0, 9, 0]])
GENERAL = {
    "plain": ((9, 4), (3, 4, 5), (1, 1), (), 0, [0], SIZES[0]),
    "transposed": ((4, 9), (5, 3, 4), (0, 2), (), 1, [1], SIZES[0]),
    "two summed": ((9, 2, 4), (3, 4, 2, 5), ((1, 2), (2, 1)), (), 0, [0], SIZES[1]),
    "outer rows": ((2, 9, 4), (3, 4, 5), (2, 1), (), 1, [0], SIZES),
    "batched": ((2, 9, 4), (2, 3, 4, 5), (2, 2), (0, 0), 1, [1], SIZES),
    "batched alike": ((2, 9, 4), (3, 2, 4, 5), (2, 2), (0, 1), 1, [0], SIZES[0]),
    "vector": ((9, 1), (3, 1, 1), (1, 1), (), 0, [0], SIZES[0]),
    "summed": ((4, 9), (9, 5), (1, 0), (), 1, [], SIZES[0]),
    "summed in batches": ((2, 4, 9), (2, 9, 5), (2, 1), (0, 0), 2, [], SIZES),
}


def lowered_for(platform, function, *args):
    if platform == "serialised":
        return jax.export.export(jax.jit(function), platforms=["tpu"])(*args).mlir_module()
    return jax.jit(function).trace(*args).lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize("name", GENERAL)
def test_each_form_of_the_general_product_is_sparse_on_any_platform(name):
    left, right, summed, batch, ragged, group, sizes = GENERAL[name]
    pairs = [
        [np.atleast_1d(dims).tolist() for dims in pair] or [[], []] for pair in (summed, batch)
    ]
    numbers = lax.RaggedDotDimensionNumbers(pairs, [ragged], group)

    def product(x, y, sizes):
        return lax.ragged_dot_general(x, y, sizes, numbers)

    args = normal(*left), normal(*right), sizes
    # JAX itself fails to serialise the product with outer rows.
    for platform in ["cpu", "cuda"] + ["serialised"] * (name != "outer rows"):
        module = parcomp.from_stablehlo(lowered_for(platform, product, *args))
        assert "nn.dot" not in imported(product, *args, module=module)


@pytest.mark.parametrize("sizes", [(10, 10, 10), (0, 25, 2), ((3, 9, 9), (0, 1, 20))])
def test_constant_sizes_give_a_sparse_product(sizes):
    def loss(x, w):
        product = jax.vmap(lax.ragged_dot) if outer else lax.ragged_dot
        return product(x, w, jnp.array(sizes)).sum()

    outer = np.shape(sizes)[:-1]
    args = normal(*outer, 30, 4), normal(*outer, 3, 4, 5)
    assert "nn.dot" not in imported(jax.grad(loss, (0, 1)), *args)


def test_sizes_from_outside_a_scan_give_a_sparse_product():
    def layers(x, w, sizes):
        return lax.scan(lambda x, w: (lax.ragged_dot(x, w, sizes), None), x, w)[0]

    assert "nn.dot" not in imported(layers, normal(9, 4), normal(2, 3, 4, 4), SIZES[0])


def test_overlapping_groups_only_look_like_a_ragged_product():
    def product(x, w, sizes):
        ends, rows = jnp.cumsum(sizes)[:, None, None], jnp.arange(9)[:, None]
        mask = (ends - 6 <= rows) & (rows < ends)
        return jnp.einsum("gmk,gkn->mn", jnp.where(mask, x, 0), w)

    assert "nn.dot" in imported(product, normal(9, 4), normal(3, 4, 5), SIZES[0])


def test_a_product_of_integers_stays_dense_with_a_warning():
    x, w = np.arange(36, dtype=np.int32).reshape(9, 4), np.ones((3, 4, 5), np.int32)
    with pytest.warns(parcomp.ParcompWarning, match="ragged product stays dense"):
        imported(lax.ragged_dot, x, w, SIZES[0])


def test_a_split_batch_moves_no_token_and_passes_through_micro_batches_once():
    module = parcomp.from_jax(step(layer()), *arguments(batch=64))

    def lowered(**options):
        program = parcomp.parallelize(module, mode="data-parallel", **options)
        return [op.name for op in Function(program.lowered).walk()]

    moves = {"dist.all_gather", "dist.all_to_all", "dist.exchange"}
    assert moves.isdisjoint(lowered(devices=4, pins={"x": [4, 1, 1]}))
    assert lowered(devices=1, micro_batches=2).count("control.scan") == 1


@pytest.mark.parametrize(
    "choice, preference",
    [({}, (0, -9, 0, 0)), ({"micro_batches": 2}, (9, 0, 0, 9)), ({"random_plan": 1}, (0, 0, 0, 0))],
    ids=["an empty expert", "all tokens on two", "an even load"],
)
def test_a_planned_step_matches_jax_on_every_engine(choice, preference):
    args = arguments(preference=preference)
    program = parcomp.parallelize(parcomp.from_jax(STEP, *args), cluster="h100:1x2", **choice)
    arrays = jax.tree.leaves(args)
    for results in (program.run(arrays), program.run(arrays, "xla"), run_on_ranks(program, arrays)):
        assert_close(results, STEP, args)


def test_the_stand_in_for_jit_runs_a_layer():
    planned = parcomp.jax.parallelize(STEP, devices=local_devices(2))
    assert_close(jax.tree.leaves(planned(*arguments())), STEP, arguments())
