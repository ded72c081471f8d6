"""Each family of ops against XLA, from the pretty text and from the generic one."""

import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from parcomp.engines.interpreter import interpret
from parcomp.importers.stablehlo import algebra, from_stablehlo
from parcomp.ir.verifier import verify

jax = pytest.importorskip("jax")
jnp, lax, random = jax.numpy, jax.lax, jax.random

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(2, 6, 8)).astype(np.float32)
IMAGES = RNG.normal(size=(4, 4, 7, 6)).astype(np.float32)
KERNELS = RNG.normal(size=(6, 2, 3, 2)).astype(np.float32)
INTS = RNG.integers(-4, 5, (6, 8), dtype=np.int32)
ROWS = np.array([1, 5, 1, -2, 9, 0], np.int32)
ODD = np.array([[0.0, -0.0, np.nan, np.inf, -np.inf, 2.5, -0.5, 2.5]], np.float32)
KEY = np.array([3, 4], np.uint32)
ONE = np.int32(1)


def quick(examples):
    return settings(max_examples=examples, derandomize=True, deadline=None)


def check(fn, *args):
    lowered = jax.jit(fn, keep_unused=True).lower(*args)
    compiled = lowered.compile({"xla_backend_optimization_level": 0})
    wanted = [np.asarray(y) for y in jax.tree.leaves(compiled(*args))]
    generic = lowered.compiler_ir().operation.get_asm(
        print_generic_op_form=True, enable_debug_info=True
    )
    for text in (lowered.as_text(), generic):
        verify(module := from_stablehlo(text))
        for found, y in zip(interpret(module, args), wanted, strict=True):
            assert (found.shape, found.dtype) == (y.shape, y.dtype)
            if y.dtype.kind in "biu":
                np.testing.assert_array_equal(found, y)
            else:
                np.testing.assert_allclose(found.astype(float), y.astype(float), 2e-5, 2e-5)


def with_gradient(fn):
    def both(*args):
        y, pull = jax.vjp(fn, *args)
        return y, pull(jnp.cos(y + 1))

    return both


def early_stop(x):
    def unfinished(state):
        return (state[0] < 9) & (state[1].sum() < 400)

    return lax.while_loop(unfinished, lambda state: (state[0] + 1, abs(state[1]) * 2), (0, x))


def pool(x, init, combine):
    return lax.reduce_window(x, init, combine, (1, 1, 3, 2), (1, 1, 2, 1), "SAME")


TRIGONOMETRY = (jnp.tan, jnp.sinh, jnp.cosh, jnp.asin, jnp.acos, jnp.atan, jnp.asinh, jnp.acosh)
CASES = {
    "trigonometry": (lambda x: [f(x) for f in (*TRIGONOMETRY, jnp.atanh, jnp.cbrt)], X),
    "odd floats": (lambda x: [f(x) for f in (*TRIGONOMETRY, jnp.isfinite, jnp.sign)], ODD),
    "activations": (
        lambda x: [f(x) for f in (jax.nn.softplus, jax.nn.elu, jax.nn.mish, jax.nn.hard_swish)],
        X,
    ),
    "exact gelu": (with_gradient(lambda x: jax.nn.gelu(x, approximate=False)), X),
    "rounding": (lambda x: (jnp.round(x), lax.round(x), jnp.floor(x), x.astype(int)), ODD),
    "integers": (lambda i: (i // 3, i % 3, lax.div(i, i.T[:1, :1]), i**3, i >> 1, ~i), INTS),
    "bit counts": (lambda i: (lax.population_count(i), lax.clz(i), lax.clz(i.astype("i1"))), INTS),
    "bitcast to narrow": (lambda x: lax.bitcast_convert_type(x, jnp.uint8), X),
    "bitcast to wide": (
        lambda i: lax.bitcast_convert_type(i.astype("i2").reshape(-1, 2), jnp.int32),
        INTS,
    ),
    "next after": (lambda x: jnp.nextafter(x[:, 3:], x.T[3:]).view("i4"), ODD),
    "reduce precision": (
        lambda x: [lax.reduce_precision(x**9, *bits) for bits in ((8, 7), (5, 10), (3, 2))],
        X,
    ),
    "literals": (lambda x: (x + Y, np.arange(200) % 3 == 0, np.float16([1.5, np.inf])), X),
    "lazy broadcasts": (
        lambda x: jnp.exp(jnp.broadcast_to(x[:, None, :1], (6, 3, 8))).T[1:3].reshape(2, 1, 3, 6),
        X,
    ),
    "slices": (with_gradient(lambda x: x[:, :2] * x[:, 2:4] + x[:, 4:6] * x[::-1, ::4]), X),
    "pads": (lambda x: lax.pad(x, 2.0, ((-1, 2, 1), (3, -2, 0))), X),
    "dynamic slices": (
        lambda x, i: lax.dynamic_update_slice(x, lax.dynamic_slice(x, (i, 7), (2, 3)), (1, i)),
        X,
        ONE,
    ),
    "static updates": (lambda x: x.at[1].set(0).at[2:4, 3:].mul(2).at[:, -1].add(x[:, 0]), X),
    "products": (
        lambda x, i: (
            jnp.einsum("ab,cb->ca", x, x * 2),
            (i > 0) @ (i < 0).T,
            jnp.dot(i.astype("i1") * 30, i.astype("i1").T, preferred_element_type=jnp.int32),
            lax.ragged_dot(x, jnp.stack([x.T, -x.T]), jnp.array([2, 4])),
        ),
        X,
        INTS,
    ),
    "grouped convolution": (
        with_gradient(
            lambda x, w: lax.conv_general_dilated(
                x, w, (2, 1), ((1, 2), (0, -1)), (1, 2), (2, 1), feature_group_count=2
            )
        ),
        IMAGES,
        KERNELS,
    ),
    "max pool": (with_gradient(lambda x: pool(x, -np.inf, lax.max)), IMAGES),
    "sum pool": (with_gradient(lambda x: pool(x, 0.0, lax.add)), IMAGES),
    "own pool": (lambda x: pool(x, -np.inf, jnp.logaddexp), IMAGES),
    "pool tangent": (
        lambda x: jax.jvp(lambda x: pool(x, -np.inf, lax.max), (x,), (x * x,)),
        IMAGES,
    ),
    "running": (
        lambda x: (x.cumsum(0), lax.cummax(x, 1, True), lax.cumlogsumexp(x, 1, True), x.cumprod(1)),
        X,
    ),
    "argmax": (lambda i: [f(x, 1) for f in (jnp.argmax, jnp.argmin) for x in (i, i > 0)], INTS),
    "argmax of odd floats": (lambda x: (x.argmax(), x.argmin(), x[:, 5:].argmax()), ODD),
    "own reducers": (
        lambda x, i: (
            lax.reduce(i, 0, lax.bitwise_xor, (0, 1)),
            lax.reduce((x, i), (0.0, 1), lambda a, b: (a[0] + b[0], a[1] * b[1]), (0,)),
            x.max(0, initial=0.5),
            lax.reduce(x, 0.5, lax.max, (1,)),
        ),
        X,
        INTS,
    ),
    "sorts": (
        lambda x, i: (jnp.argsort(i, 0), jnp.argsort(i, descending=True), jnp.median(x, 1)),
        X,
        INTS,
    ),
    "sort by two keys": (lambda x, i: lax.sort((i, jnp.round(x), x), num_keys=2), X, INTS),
    "sort of odd floats": (lambda x: (jnp.argsort(x), lax.top_k(-x, 7)), ODD),
    "top k": (lambda x: (lax.top_k(x, 3), lax.approx_min_k(x, 2)), X),
    "lookups": (
        lambda x, i: (x[i], x[i, i], x[:, i], x[jnp.arange(6), i], jnp.take(x, i, 0), x[i, 2:5]),
        X,
        ROWS,
    ),
    "scatters": (
        lambda x, i: [
            getattr(x.at[i], how)(x * 2) for how in ("set", "add", "subtract", "mul", "max", "min")
        ],
        X,
        ROWS,
    ),
    "scatter into zeros": (
        lambda x, i: jnp.zeros((6, 8)).at[jnp.arange(6), i].set(x[:, 0]),
        X,
        ROWS,
    ),
    "scatter a function": (lambda x, i: x.at[i].apply(jnp.sin), X, ONE),
    "counting": (
        lambda i: (jnp.bincount(i, length=6), jnp.unique(i, size=4), jnp.nonzero(i, size=3)),
        ROWS,
    ),
    "searching": (lambda x: jnp.searchsorted(jnp.sort(x[0]), x[1]), X),
    "resizing": (lambda x: jax.image.resize(x, (9, 5), "bilinear"), X),
    "random": (lambda k: (random.normal(k, (9, 9)), random.permutation(k, 7)), KEY),
    "branches": (
        lambda x, i: (
            lax.cond(i > 0, jnp.sin, jnp.log, x),
            [lax.switch(i + n, (jnp.sin, jnp.cos, jnp.exp), x) for n in (-1, 0, 5)],
        ),
        X,
        ONE,
    ),
    "nested scans": (
        with_gradient(
            lambda x: lax.scan(
                lambda c, row: lax.scan(lambda c, v: (jnp.sin(c) * v + 1, c), c, row[:3]),
                0.0,
                x,
                reverse=True,
            )[1]
        ),
        X,
    ),
    "early stop": (early_stop, X),
    "composite": (lax.composite(lambda x: x * 2 + 1, "my.affine"), X),
    "empty tensors": (lambda x: (x[:0].sum(0), x[:0].T @ x[:0], jnp.concat([x[:0], x])), X),
}


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_xla(name):
    check(*CASES[name])


@st.composite
def accesses(draw):
    """A table's shape, indices, window sizes and the five lists of dimension numbers."""
    table = draw(st.lists(st.integers(1, 4), min_size=1, max_size=4))
    dims = draw(st.permutations(range(len(table))))
    batched = sorted(dims[1 : 1 + draw(st.integers(0, 1))])
    others = [d for d in dims if d not in batched]
    indexed = others[: draw(st.integers(1, len(others)))]
    sizes = [1 if d in batched else draw(st.integers(1, size)) for d, size in enumerate(table)]
    dropped = [d for d in sorted(others) if sizes[d] == 1 and draw(st.booleans())]
    points = draw(st.lists(st.integers(1, 3), max_size=2))
    partners = [draw(st.integers(0, len(points))) for _ in batched]
    for d, i in zip(batched, partners):
        points.insert(i, table[d])
    spanned = len(others) - len(dropped)
    positions = sorted(draw(st.permutations(range(len(points) + spanned)))[:spanned])
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    indices = rng.integers(-1, 4, (*points, len(indexed)), dtype=np.int32)
    lists = tuple(map(tuple, (positions, dropped, indexed, batched, partners)))
    return rng.normal(size=table).astype(np.float32), indices, sizes, lists


@quick(20)
@given(accesses(), st.booleans())
def test_any_gather_and_scatter(access, constant):
    table, given_indices, sizes, lists = access

    def fn(table, indices):
        indices = given_indices if constant else indices
        found = lax.gather(table, indices, lax.GatherDimensionNumbers(*lists), sizes, mode="clip")
        unclipped = lax.gather(
            table, indices, lax.GatherDimensionNumbers(*lists), sizes, mode="promise_in_bounds"
        )
        numbers = lax.ScatterDimensionNumbers(*lists)
        updates = jnp.arange(found.size, dtype=float).reshape(found.shape)
        scatters = (lax.scatter, lax.scatter_add, lax.scatter_max)
        return found, unclipped, [f(table, indices, updates, numbers) for f in scatters]

    check(fn, table, given_indices)


def _view(rng, x):
    dim = rng.integers(x.ndim)
    size = x.shape[dim]
    low, high = sorted(rng.choice(size + 1, 2, replace=False))

    def padded(start, stop):
        widths = [(start, size - stop, 0) if d == dim else (0, 0, 0) for d in range(x.ndim)]
        return lax.pad(lax.slice_in_dim(x, start, stop, axis=dim), 0.0, widths)

    views = (
        lambda: x.transpose(rng.permutation(x.ndim)),
        lambda: jnp.expand_dims(x, dim),
        lambda: jnp.atleast_1d(x.squeeze()),
        lambda: x.reshape(rng.permutation(x.shape)),
        lambda: jnp.broadcast_to(jnp.expand_dims(x, dim), np.insert(x.shape, dim, 2)),
        lambda: lax.slice_in_dim(x, low, high, rng.integers(1, 3), dim),
        lambda: jnp.concat([x, x * 2], axis=dim),
        lambda: lax.dynamic_update_slice_in_dim(
            x, -lax.slice_in_dim(x, low, high, axis=dim), 1, dim
        ),
        lambda: padded(low, high) + padded(0, low) + padded(high, size),
        lambda: x + lax.broadcasted_iota(x.dtype, x.shape, dim),
        lambda: x - x.max(dim, keepdims=True),
        lambda: lax.broadcasted_iota(x.dtype, x.shape, dim),
    )
    return views[rng.integers(len(views))]()


@quick(20)
@given(st.integers(0, 1 << 20))
def test_any_chain_of_views(seed):
    def fn(x):
        rng, chain = np.random.default_rng(seed), [x]
        for _ in range(10):
            chain.append(_view(rng, chain[-1]))
        return chain[2::2]

    check(fn, X[:, :4].reshape(2, 3, 4))


def test_the_lowerings_call_only_methods_that_the_graph_has():
    """Its elementwise methods are made from the dialect, so the type checker accepts any name."""
    sources = Path(algebra.__file__).parent.rglob("*.py")
    used = {name for path in sources for name in re.findall(r"\bg\.(\w+)", path.read_text())}
    assert len(used) > 50 and not [name for name in used if not hasattr(algebra.Algebra(), name)]
