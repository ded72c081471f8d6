"""Finding the batch in JAX programs, whose authors know where it is."""

import itertools
import random

import jax
import jax.numpy as jnp
import pytest

import parcomp
from parcomp.analysis.graph import Graph
from parcomp.analysis.sub_factors import batch_sub_factors
from parcomp.ir.function import Function

CLUSTER = "a100:1x8"


def f32(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def sgd(loss):
    def step(w, x):
        value, gradients = jax.value_and_grad(loss)(w, x)
        return jax.tree.map(lambda p, g: p - 0.1 * g, w, gradients), value

    return step


def inferred(fn, *args, **jit_options):
    module = parcomp.from_jax(fn, *args, **jit_options)
    return Function(parcomp.PassManager("infer-batch").run(module).lowered)


def batch_dims(fn, *args, **jit_options):
    arguments = inferred(fn, *args, **jit_options).arguments
    return {a.name: a.batch_dim for a in arguments if a.batch_dim is not None}


def data_parallel(step, *args):
    module = parcomp.from_jax(step, *args, donate_argnums=0)
    return parcomp.parallelize(module, cluster=CLUSTER, mode="data-parallel")


def rnn_loss(w, x):
    def cell(h, inputs):
        return jnp.tanh(inputs @ w["in"] + h @ w["hidden"]), None

    h, _ = jax.lax.scan(cell, jnp.zeros((x.shape[1], w["hidden"].shape[0])), x)
    return jnp.mean(h**2)


def mlp_loss(w, x):
    return jnp.mean((jnp.tanh(x @ w["up"]) @ w["down"] - x) ** 2)


def accumulating_step(w, x):
    def add(total, rows):
        return jax.tree.map(jnp.add, total, jax.grad(mlp_loss)(w, rows)), None

    micro_batches = x.reshape(2, -1, x.shape[-1])
    total, _ = jax.lax.scan(add, jax.tree.map(jnp.zeros_like, w), micro_batches)
    return jax.tree.map(lambda p, g: p - 0.05 * g, w, total)


def attention(w, x):
    scores = jnp.einsum("btd,bsd->bts", x @ w["q"], x @ w["k"])
    return jax.nn.softmax(scores) @ x @ w["out"]


def running_sum(w, x):
    return (x + jnp.cumsum(x @ w["q"], axis=1)) @ w["out"]


def pooling(w, x):
    return jnp.mean(jnp.tanh(x @ w["q"]), axis=1) @ w["out"]


def convolution(w, x):
    numbers = ("NWC", "WIO", "NWC")
    kernel = jnp.stack([w["q"], w["k"]])
    return jax.lax.conv_general_dilated(x, kernel, (1,), "SAME", None, None, numbers) @ w["out"]


def experts(w, x):
    """Most of the arithmetic is in the experts, where tokens no longer have their batch."""
    h = attention(w, x)
    routes = jax.nn.softmax(h @ w["router"])
    y = jnp.einsum("btc,btd->cd", routes, h)
    for _ in range(2):
        y = y + jnp.tanh(y @ w["up"]) @ w["down"]
    return jnp.einsum("btc,cd->btd", routes, y)


SQUARE = {name: f32(16, 16) for name in ("q", "k", "out")}
EXPERTS = SQUARE | {"router": f32(16, 64), "up": f32(16, 4096), "down": f32(4096, 16)}
MLP = {"up": f32(512, 2048), "down": f32(2048, 512)}
RNN = {"in": f32(64, 512), "hidden": f32(512, 512)}


@pytest.mark.parametrize("model", [attention, running_sum, pooling, convolution])
def test_the_batch_is_found_in_any_order_of_dims(model):
    rng = random.Random(model.__name__)
    for order in rng.sample(list(itertools.permutations(range(3))), 4):
        sizes = rng.choice([4, 16, 40]), rng.choice([4, 16, 40]), 16

        def forward(w, x, order=order):
            return model(w, x.transpose([order.index(dim) for dim in range(3)]))

        fn = rng.choice([forward, sgd(lambda w, x, f=forward: jnp.sum(f(w, x) ** 2))])
        donated = () if fn is forward else rng.choice([(), 0])
        x = f32(*(sizes[dim] for dim in order))
        assert batch_dims(fn, SQUARE, x, donate_argnums=donated) == {"x": order.index(0)}


def test_a_time_major_rnn_is_split_by_its_batch():
    program = data_parallel(sgd(rnn_loss), RNN, f32(8, 4096, 64))
    assert program.plan.slices["x"] == (8, 512, 64)
    assert {collective.kind for collective in program.plan.collectives} == {"all_reduce"}


@pytest.mark.parametrize("shape", [(2, 32768, 512), (65536, 512)])
def test_accumulating_costs_what_the_whole_batch_does(shape):
    whole = data_parallel(sgd(mlp_loss), MLP, f32(65536, 512)).plan
    accumulated = data_parallel(accumulating_step, MLP, f32(*shape)).plan
    assert accumulated.step_seconds == pytest.approx(whole.step_seconds, rel=0.15)
    assert accumulated.bytes_sent == pytest.approx(whole.bytes_sent, rel=0.01)


def test_the_batch_of_flat_data_is_the_rows_of_a_micro_batch():
    function = inferred(accumulating_step, MLP, f32(96, 512), donate_argnums=0)
    graph, x = Graph(function), len(MLP)
    by_node = batch_sub_factors(graph)
    assert function.arguments[x].batch_dim == 0
    assert [(f, sub.start, sub.end) for f, sub in by_node[x].items()] == [(0, 2, 96)]
    products = [node for node in graph.computed if graph.signatures[node].rule.flops]
    assert products
    assert all([sub.size for sub in by_node[node].values()] == [48] for node in products)


def test_labels_and_a_cache_hold_the_batch_too():
    def decode(w, cache, x, mask):
        cache = cache + (x @ w["q"])[None]
        return cache, jnp.sum(cache * mask[:, :, None], axis=0) @ w["out"]

    dims = batch_dims(decode, SQUARE, f32(5, 8, 16), f32(8, 16), f32(5, 8), donate_argnums=1)
    assert dims == {"cache": 1, "x": 0, "mask": 1}


def test_the_width_is_no_batch_though_it_runs_through_more_arithmetic():
    step = sgd(lambda w, x: jnp.sum(experts(w, x.transpose(2, 1, 0)) ** 2))
    assert batch_dims(step, EXPERTS, f32(16, 8, 4), donate_argnums=0) == {"x": 2}


def test_a_contrastive_loss_keeps_its_batch():
    def loss(w, x):
        views = pooling(w, x.transpose(1, 0, 2))
        return -jnp.trace(jax.nn.log_softmax(views @ views.T))

    assert batch_dims(sgd(loss), SQUARE, f32(24, 8, 16), donate_argnums=0) == {"x": 1}


def test_the_sequence_of_a_single_example_is_no_batch():
    step = sgd(lambda w, x: jnp.sum(attention(w, x) ** 2))
    assert batch_dims(step, SQUARE, f32(1, 32, 16), donate_argnums=0) == {}
