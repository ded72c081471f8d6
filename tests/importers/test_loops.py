"""JAX's loops stay rolled, and compute what `jax.jit` does."""

import random
import time

import numpy as np
import pytest

import parcomp
from parcomp.engines.interpreter import interpret
from parcomp.errors import ParcompError
from parcomp.importers.stablehlo import rolling
from parcomp.ir.function import Function

jax = pytest.importorskip("jax")
jnp, lax = jax.numpy, jax.lax

TRIPS, ROWS, WIDTH = 5, 4, 6
_rng = np.random.default_rng(0)
X = _rng.normal(size=(ROWS, WIDTH)).astype(np.float32)
WS = _rng.normal(size=(TRIPS, WIDTH, WIDTH)).astype(np.float32) / 3


def loops(module):
    return [op for op in Function(module).walk() if op.has_body]


def kinds(module):
    return [op.name for op in Function(module).walk()]


def by_jit(fn, *args):
    compiled = jax.jit(fn).lower(*args).compile({"xla_backend_optimization_level": 0})
    return jax.tree.leaves(compiled(*args))


def assert_close(results, wanted):
    for x, y in zip(results, wanted, strict=True):
        assert x.shape == y.shape
        np.testing.assert_allclose(x, y, rtol=2e-4, atol=2e-5)


def layer(x, w):
    return jnp.tanh(x @ w)


def stacked(x, ws, step=layer, **options):
    return lax.scan(lambda x, w: (step(x, w), x), x, ws, **options)


def gradient(fn):
    return jax.grad(lambda x, ws: sum((y**2).sum() for y in jax.tree.leaves(fn(x, ws))), (0, 1))


def nested(x, ws):
    return stacked(x, ws, lambda x, w: stacked(x, ws, lambda y, v: layer(y, v + w))[0])


def with_dropout(x, ws):
    def step(carry, w):
        x, key = carry
        key, mine = jax.random.split(key)
        return (layer(x, w) * jax.random.bernoulli(mine, 0.7, x.shape), key), None

    return lax.scan(step, (x, jax.random.key(3)), ws)[0][0]


def counted_down(x, ws):
    def step(state):
        i, x = state
        return i - 2, layer(x, ws[0]) * i

    return lax.while_loop(lambda state: state[0] >= 1, step, (7, x))


def filled_in_part(x, ws):
    def step(i, state):
        x, rows = state
        return layer(x, ws[TRIPS - i]), lax.dynamic_update_index_in_dim(rows, x @ ws[i], i, 0)

    return lax.fori_loop(1, 4, step, (x, ws[:, :ROWS]))


def reads_what_it_fills(x, ws):
    def step(i, rows):
        return lax.dynamic_update_index_in_dim(rows, layer(rows[i - 1], ws[i]), i, 0)

    return lax.fori_loop(0, TRIPS, step, ws)


def stacks_views(x, ws):
    def step(x, w):
        return layer(x, w), (w[None], ws[0], jnp.ones(3), jnp.broadcast_to(x, (2, *x.shape)), x)

    return lax.scan(step, x, ws, reverse=True)


def overhanging(x, ws):
    return lax.fori_loop(0, 7, lambda i, x: layer(x, lax.dynamic_index_in_dim(ws, i, 0, False)), x)


def indexed_by_a_range(x, ws):
    return stacked(x, jnp.arange(TRIPS), lambda x, i: layer(x, ws[i]) + i, reverse=True)


ROLLED = {
    "scan": (stacked, 1),
    "reverse": (lambda x, ws: stacked(x, ws, reverse=True), 1),
    "unroll": (lambda x, ws: stacked(x, ws, unroll=2), 1),
    "map": (lambda x, ws: lax.map(lambda w: layer(x, w), ws), 1),
    "map in batches": (lambda x, ws: lax.map(lambda w: layer(x, w), ws, batch_size=2), 1),
    "fori_loop": (lambda x, ws: lax.fori_loop(1, TRIPS, lambda i, x: layer(x, ws[i]), x), 1),
    "call": (lambda x, ws: stacked(x, ws, jax.jit(layer)), 1),
    "gradient": (gradient(stacked), 2),
    "checkpoint": (gradient(lambda x, ws: stacked(x, ws, jax.checkpoint(layer))), 2),
    "nested": (nested, 2),
    "nested gradient": (gradient(nested), 4),
    "dropout": (gradient(with_dropout), 2),
    "filled in part": (filled_in_part, 1),
    "views": (stacks_views, 1),
    "range": (indexed_by_a_range, 1),
    "counted down": (counted_down, 1),
}
WITH_DYNAMIC_INDICES = {"own rows": reads_what_it_fills, "overhanging": overhanging}


@pytest.mark.parametrize("name", [*ROLLED, *WITH_DYNAMIC_INDICES])
def test_a_loop_stays_rolled_and_agrees_with_jit(name):
    fn, count = ROLLED.get(name) or (WITH_DYNAMIC_INDICES[name], 1)
    module, wanted = parcomp.from_jax(fn, X, WS), by_jit(fn, X, WS)
    assert len(loops(module)) == count
    assert ("nn.dynamic_slice" in kinds(module)) == (name in WITH_DYNAMIC_INDICES)
    assert_close(interpret(module, [X, WS]), wanted)
    assert_close(parcomp.parallelize(module, devices=4, random_plan=1).run([X, WS]), wanted)


def test_a_searched_plan_reaches_xla_rolled():
    fn, _ = ROLLED["checkpoint"]
    program = parcomp.parallelize(parcomp.from_jax(fn, X, WS), cluster="cpu:1x4")
    assert program.emit("stablehlo").count("stablehlo.while") == 2
    assert_close(program.run([X, WS], "xla"), by_jit(fn, X, WS))


def random_loop(rng, depth=0):
    """A function of `x` and `ws` that gives a tensor like `x`, and whatever the loop stacked."""
    first, stride = rng.randrange(-1, 3), rng.choice([1, 1, 1, 2, -1])
    trips, style = rng.randrange(2, TRIPS + 1), rng.choice(["scan", "while"])
    inner = random_loop(rng, depth + 1) if depth < 1 and rng.random() < 0.3 else None
    indices = [lambda i: i, lambda i: TRIPS - 1 - i, lambda i: i + 1, lambda i: i * i, lambda i: 1]
    read, write = rng.choice(indices), rng.choice(indices)
    options = {"reverse": rng.random() < 0.5, "unroll": rng.choice([1, 1, 2])}
    picks = [rng.randrange(6) for _ in range(3)]

    def work(x, y, w, i, ws):
        new = layer(x, w) + jnp.sin(y) * i / 4
        if inner:
            new = inner(new, ws)[0]
        values = [new, x, y, w[:ROWS], ws[0, :ROWS], jnp.broadcast_to(new[0], x.shape)]
        return new, *(values[pick] for pick in picks[:2])

    def by_scan(x, ws):
        def step(carry, xs):
            new, y, row = work(*carry, xs[0], xs[1], ws)
            return (new, y), row

        xs = ws[:trips], first + stride * jnp.arange(trips)
        carry, rows = lax.scan(step, (x, jnp.ones_like(x)), xs, **options)
        return carry[0], rows

    def by_while(x, ws):
        def step(state):
            i, x, y, rows = state
            new, y, row = work(x, y, ws[read(i)], i, ws)
            if picks[2] == 0:
                new = new + rows[0]
            return i + stride, new, y, lax.dynamic_update_index_in_dim(rows, row, write(i), 0)

        def unfinished(state):
            stop = first + stride * trips
            if picks[2] == 1:
                return state[0] != stop
            return state[0] < stop if stride > 0 else stop + 1 <= state[0]

        i, x, _, rows = lax.while_loop(unfinished, step, (first, x, x, ws[:, :ROWS]))
        return x + i, rows

    return by_scan if style == "scan" else by_while


@pytest.mark.parametrize("seed", range(12))
def test_a_random_loop_agrees_with_jit(seed):
    fn = random_loop(random.Random(seed))
    module, wanted = parcomp.from_jax(fn, X, WS), by_jit(fn, X, WS)
    assert_close(interpret(module, [X, WS]), wanted)
    assert_close(parcomp.parallelize(module, devices=4, random_plan=seed).run([X, WS]), wanted)


def test_only_what_is_needed_is_carried_and_stacked():
    (loop,) = loops(parcomp.from_jax(stacks_views, X, WS))
    assert (loop.reverse, loop.carries, len(loop.results)) == (True, 1, 2)

    def spare_carry(x, ws):
        step = lambda i, state: (layer(state[0], ws[0]), state[1] @ ws[1])  # noqa: E731
        return lax.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, step(*s)), (0, (x, x)))[1][0]

    module = parcomp.from_jax(spare_carry, X, WS)
    assert (len(loops(module)[0].results), kinds(module).count("nn.dot")) == (1, 1)


def test_a_huge_trip_count_is_quick():
    start = time.process_time()
    module = parcomp.from_jax(lambda x: lax.fori_loop(0, 10**9, lambda i, x: x * 0.5 + i, x), X)
    parcomp.parallelize(module, devices=4)
    assert [loop.trips for loop in loops(module)] == [10**9]
    assert time.process_time() - start < 5


def switching(x, ws):
    return lax.fori_loop(
        0, 4, lambda i, x: lax.cond(i % 2 == 0, layer, lambda x, w: -x, x, ws[i]), x
    )


def triangular(x, ws):
    return lax.fori_loop(0, 2, lambda i, x: lax.fori_loop(0, i, lambda j, x: layer(x, ws[j]), x), x)


def bounded_by_an_earlier_loop(x, ws):
    x, n = lax.fori_loop(0, 2, lambda i, s: (layer(s[0], ws[i]), s[1] * 2), (x, 1))
    return lax.while_loop(lambda s: s[0] < n, lambda s: (s[0] + 1, s[1] * 2), (0, x))


UNROLLED = {
    "random bits": lambda x, ws: jax.random.uniform(jax.random.key(x.argmax()), x.shape),
    "constants": lambda x, ws: stacked(jnp.ones((2, 2)), jnp.ones((3, 2, 2)))[0][0, 0] * x,
    "branches": switching,
    "triangular": triangular,
    "bound": bounded_by_an_earlier_loop,
}


@pytest.mark.parametrize("name", UNROLLED)
def test_a_loop_that_does_not_fit_gives_the_very_ops_of_plain_unrolling(name, monkeypatch):
    fn = UNROLLED[name]
    text = jax.jit(fn, keep_unused=True).lower(X, WS).as_text()
    module = parcomp.from_stablehlo(text)
    assert not loops(module)
    assert_close(interpret(module, [X, WS]), by_jit(fn, X, WS))
    monkeypatch.setattr(rolling, "_survey", lambda *_: None)
    assert parcomp.to_text(parcomp.from_stablehlo(text)) == parcomp.to_text(module)


def test_a_sharding_constraint_in_the_body_pins_it():
    mesh = jax.sharding.AbstractMesh((4,), ("d",))
    rows = jax.sharding.NamedSharding(mesh, jax.P("d"))

    def fn(x, ws):
        return stacked(x, ws, lambda x, w: lax.with_sharding_constraint(layer(x, w), rows))

    module = parcomp.from_jax(fn, X, WS)
    (pinned,) = [op for op in loops(module)[0].body.ops if op.placement]
    program = parcomp.parallelize(module)
    assert program.plan.strategies[pinned.label] == [[4, 1]]
    assert_close(program.run([X, WS]), by_jit(stacked, X, WS))


def test_a_pin_names_an_op_of_the_rolled_or_of_the_unrolled_import(tmp_path):
    module = parcomp.from_jax(lambda x, ws: stacked(x, ws)[0] @ ws[0], X, WS)
    pin = [[1, 2], [2, 1]]
    rolled = parcomp.parallelize(module, devices=2, pins={"scan_0.dot_0": pin})
    assert loops(rolled.lowered) and rolled.plan.strategies["scan_0.dot_0"] == pin
    unrolled = parcomp.parallelize(module, devices=2, pins={"dot_0": pin})
    assert not loops(unrolled.lowered) and unrolled.plan.strategies["dot_0"] == pin
    assert f"dot_{TRIPS}" in unrolled.plan.strategies
    for program in (rolled, unrolled):
        program.plan.save(tmp_path / "plan.json")
        again = parcomp.parallelize(module, plan=tmp_path / "plan.json")
        assert again.plan.strategies == program.plan.strategies
    with pytest.raises(ParcompError, match="no argument or op to pin is named 'dot_0'"):
        parcomp.parallelize(parcomp.parse(parcomp.to_text(module)), pins={"dot_0": pin})


def test_the_classic_model_plans_the_unrolled_import_unless_the_module_was_edited():
    module = parcomp.from_jax(stacked, X, WS)
    assert "dot_4" in parcomp.parallelize(module, devices=2, cost_model="classic").plan.strategies
    (dot,) = [op for op in Function(module).walk() if op.name == "nn.dot"]
    dot.set_attribute("strategy", ((1, 2), (2, 1)))
    strategies = parcomp.parallelize(module, devices=2, cost_model="classic").plan.strategies
    assert strategies[f"main.scan_0.4.{dot.label}"] == [[1, 2], [2, 1]]


def test_gradients_that_a_scan_sums_over_micro_batches_are_reduced_after_it():
    def loss(ws, x):
        return (layer(layer(x, ws[0]), ws[1]) ** 2).mean()

    def step(ws, xs):
        def add(totals, x):
            return jax.tree.map(jnp.add, totals, jax.value_and_grad(loss)(ws, x)), None

        (total, grads), _ = lax.scan(add, (0.0, jax.tree.map(jnp.zeros_like, ws)), xs)
        return jax.tree.map(jnp.subtract, ws, grads), total

    w, xs = (jax.ShapeDtypeStruct(shape, "float32") for shape in ((2048, 2048), (4, 4096, 2048)))
    module = parcomp.from_jax(step, [w, w], xs, donate_argnums=0)
    for mode in ("data-parallel", "auto"):
        program = parcomp.parallelize(module, cluster="a100:1x8", mode=mode)
        # The search may choose tensor-parallel pairs, whose activations move in each trip.
        large = [x for x in program.plan.collectives if x.bytes > w.size and x.group_size > 2]
        assert any("reduce" in each.kind for each in large)
        assert all(each.runs == 1 for each in large)
    dots = [op.phase for op in loops(program.lowered)[0].body.ops if op.name == "nn.dot"]
    assert dots == ["forward"] * 2 + ["backward"] * 3
