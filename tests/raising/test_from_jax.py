"""Steps that JAX has differentiated, against `jax.jit`."""

import json
from functools import partial

import numpy as np
import pytest

import parcomp
from parcomp.engines.interpreter import interpret
from parcomp.ir.function import Function
from tests.raising import spellings
from tests.raising.spellings import QUERIES, attention_ops, raised, squares

jax = pytest.importorskip("jax")
jnp = jax.numpy

CHECKPOINTS = {
    "none": lambda f: f,
    "all": jax.checkpoint,
    "dots": partial(jax.checkpoint, policy=jax.checkpoint_policies.dots_saveable),
}


def step_of(layer, checkpoint="none", loops=0):
    """Each trip of the loops feeds the next one's queries."""
    layer = CHECKPOINTS[checkpoint](layer)

    def loss(floats, ids):
        def trip(q, factor, loops):
            if loops:
                factors = factor * jnp.array([1.0, 0.5], q.dtype)
                return jax.lax.scan(lambda q, x: (trip(q, x, loops - 1), None), q, factors)[0]
            own = {"q": q, "k": floats["k"] * factor, "v": floats["v"] + factor}
            y = layer(floats | own, ids)
            return jnp.sin(y[..., : q.shape[-1]] + y[..., -1:])

        return trip(floats["q"], 1.0, loops).sum()

    return jax.value_and_grad(loss)


def raised_and_checked(step, *arguments, tolerance=2e-4):
    module = raised(parcomp.from_jax(step, *arguments))
    got = interpret(module, jax.tree.leaves(arguments))
    for ours, theirs in zip(got, jax.tree.leaves(jax.jit(step)(*arguments)), strict=True):
        ours, theirs = np.asarray(ours, np.float32), np.asarray(theirs, np.float32)
        scale = np.abs(np.nan_to_num(theirs)).max() + 1
        np.testing.assert_allclose(ours, theirs, atol=tolerance * scale)
    return module


@pytest.mark.parametrize("seed", range(3, 9))
def test_a_random_spelling_is_raised_and_matches(seed):
    s = spellings.draw(seed)
    floats, ids = spellings.inputs(s, seed)

    def layer(floats, ids):
        return spellings.attention(jnp, jax.nn, s, **floats, ids=ids)

    step = step_of(layer, list(CHECKPOINTS)[seed % 3], loops=seed // 3 % 3)
    module = raised_and_checked(step, floats, ids)
    assert attention_ops(module)
    assert spellings.needs_a_square(s) or not squares(module, QUERIES, s.keys)


def operands(dtype=np.float32, length=QUERIES):
    rng = np.random.default_rng(0)
    shapes = {"q": (2, length, 4, 4), "k": (2, length, 2, 4), "v": (2, length, 2, 4)}
    floats = {name: rng.normal(size=shape).astype(dtype) for name, shape in shapes.items()}
    return floats, np.sort(rng.integers(0, 3, (2, length), np.int32))


LIBRARY = {
    "causal": lambda ids: {"is_causal": True},
    "window": lambda ids: {"local_window_size": (3, 1)},
    "lengths": lambda ids: {
        "query_seq_lengths": ids.sum(1) - 5,
        "key_value_seq_lengths": ids[:, 5],
    },
    "packed": lambda ids: {"is_causal": True, "mask": ids[:, None, :, None] == ids[:, None, None]},
    "left padding": lambda ids: {"is_causal": True, "mask": ids[:, None, None] > 0},
}


def library_layer(form):
    return lambda x, ids: jax.nn.dot_product_attention(x["q"], x["k"], x["v"], **LIBRARY[form](ids))


@pytest.mark.parametrize("form", LIBRARY)
def test_the_attention_of_jax_nn_keeps_its_grouped_heads_and_needs_no_square(form):
    module = raised_and_checked(step_of(library_layer(form)), *operands())
    forward, _ = attention_ops(module)
    q, k, *_ = forward.signature.operands
    assert q.size == 2 * k.size and not squares(module, QUERIES, QUERIES)


@pytest.mark.parametrize("form", LIBRARY)
def test_masks_are_understood_at_lengths_too_long_to_compute_them(form):
    length = 1 << 17
    floats, ids = jax.eval_shape(lambda: operands(jnp.bfloat16))
    long = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((2, length, *x.shape[2:]), x.dtype), (floats, ids)
    )
    module = raised(parcomp.from_jax(step_of(library_layer(form), "all", loops=1), *long))
    assert not squares(module, length, length)
    assert {op.signature.spec.dtype for op in attention_ops(module)} == {"bf16"}


def written(change, x, ids):
    """Causal attention with one part changed."""
    q, k, v = x["q"][:, :, :2], x["k"], x["v"]
    causal = jnp.tri(QUERIES, dtype=bool)
    parts = {
        "scores": lambda s: jnp.where(causal, s, -1e9),
        "softmax": jax.nn.softmax,
        "weights": lambda p: p,
        "result": lambda y, p: y,
    } | change(causal, ids[:, None, None] > 0)
    p = parts["softmax"](parts["scores"](jnp.einsum("bthd,bshd->bhts", q, k)))
    return parts["result"](jnp.einsum("bhts,bshd->bthd", parts["weights"](p), v), p)


@jax.custom_vjp
def softmax_with_another_gradient(x):
    return jax.nn.softmax(x)


softmax_with_another_gradient.defvjp(lambda x: (jax.nn.softmax(x),) * 2, lambda p, g: (p * g,))

NEAR_MISSES = {
    "entropy": lambda *_: {"result": lambda y, p: y + (p * jnp.log(p + 1e-3)).sum()},
    "one column": lambda *_: {"result": lambda y, p: y * p[..., 0].mean()},
    "over queries": lambda *_: {"softmax": partial(jax.nn.softmax, axis=-2)},
    "over heads": lambda *_: {"softmax": partial(jax.nn.softmax, axis=1)},
    "over two dims": lambda *_: {"softmax": partial(jax.nn.softmax, axis=(1, 3))},
    "mild fill": lambda causal, _: {"scores": lambda s: jnp.where(causal, s, -3.0)},
    "zero fill": lambda causal, _: {"scores": lambda s: s * causal},
    "clipped": lambda *_: {"scores": lambda s: jnp.clip(s, -1, 1)},
    "squared": lambda *_: {"scores": lambda s: s * s},
    "plus one": lambda *_: {"softmax": lambda s: jnp.exp(s) / (1 + jnp.exp(s).sum(-1)[..., None])},
    "not normalised": lambda *_: {"softmax": lambda s: jnp.exp(s - s.max(-1)[..., None])},
    "masked afterwards": lambda _, real: {"weights": lambda p: p * real},
    "thresholded": lambda *_: {"weights": lambda p: jnp.where(p > 0.1, p, 0)},
    "transposed": lambda *_: {"weights": lambda p: p.mT},
    "heads swapped": lambda *_: {"weights": lambda p: p[:, ::-1]},
    "custom gradient": lambda *_: {"softmax": softmax_with_another_gradient},
    "frozen divisor": lambda *_: {
        "softmax": lambda s: jnp.exp(s) / jax.lax.stop_gradient(jnp.exp(s).sum(-1)[..., None])
    },
    "two levels": lambda causal, real: {
        "scores": lambda s: jnp.where(causal, s, -1e9) + (1 - real) * -1e9
    },
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_what_only_looks_like_attention_stays(name):
    module = parcomp.from_jax(step_of(partial(written, NEAR_MISSES[name])), *operands())
    assert str(raised(module)) == str(module)


BLIND_ROWS = {
    "mean": lambda causal, real: {"scores": lambda s: jnp.where(causal & real, s, -1e9)},
    "added": lambda causal, real: {"scores": lambda s: s + jnp.where(causal & real, 0, -1e9)},
    "zeroed": lambda causal, real: {
        "scores": lambda s: jnp.where(causal & real, s, -1e9),
        "weights": lambda p: jnp.where(causal & real, p, 0),
    },
    "left out": lambda causal, real: {
        "scores": lambda s: s,
        "softmax": partial(jax.nn.softmax, where=causal & real),
    },
    "padding above the future": lambda causal, real: {
        "scores": lambda s: jnp.where(causal, s, -1e30) + (1 - real) * -1e9
    },
    "log-sum-exp": lambda *_: {
        "softmax": lambda s: jnp.exp(s - jax.nn.logsumexp(s, -1)[..., None])
    },
}


@pytest.mark.parametrize("name", BLIND_ROWS)
def test_queries_that_see_no_key_give_what_they_gave(name):
    floats, ids = operands()
    assert (ids[:, 0] == 0).all()
    module = raised_and_checked(step_of(partial(written, BLIND_ROWS[name])), floats, ids)
    assert not squares(module, QUERIES, QUERIES)


def test_a_query_whose_scores_are_all_minus_infinity_still_gives_nan():
    def change(causal, real):
        return {"scores": lambda s: jnp.where(causal & real, s, -jnp.inf)}

    assert attention_ops(raised_and_checked(partial(written, change), *operands()))


@pytest.mark.parametrize("fill", [-jnp.inf, -1e9])
@pytest.mark.parametrize("padded, zeroed", [(False, False), (True, False), (True, True)])
def test_a_softmax_that_guards_its_divisor_still_gives_zeros(fill, padded, zeroed):
    def guarded(s):
        total = jnp.exp(s).sum(-1, keepdims=True)
        return jnp.exp(s) / jnp.where(total == 0, 1, total)

    def change(causal, real):
        seen = causal & real if padded else causal
        return {
            "scores": lambda s: jnp.where(seen, s, fill),
            "softmax": guarded,
            "weights": lambda p: jnp.where(seen, p, 0) if zeroed else p,
        }

    module = raised_and_checked(partial(written, change), *operands())
    assert bool(attention_ops(module)) == (padded == zeroed)


def test_a_constant_bias_that_only_xla_can_compute_is_left_to_it():
    def change(*_):
        bias = jnp.linspace(0, 1, QUERIES).astype(jnp.float8_e4m3fn).astype(np.float32)
        return {"scores": lambda s: s + bias}

    module = raised(parcomp.from_jax(partial(written, change), *operands()))
    assert attention_ops(module) and "xla.opaque" in parcomp.to_text(module)


@pytest.mark.parametrize("checkpoint, loops", [("all", 0), ("all", 1), ("dots", 1)])
def test_mfu_does_not_count_what_a_checkpoint_recomputes(checkpoint, loops):
    def layer(floats, ids):
        mixed = floats | {"q": jnp.tanh(floats["q"] @ floats["k"][0, :4, 0])}
        return library_layer("causal")(mixed, ids)

    def arithmetic(checkpoint):
        module = parcomp.from_jax(step_of(layer, checkpoint, loops), *operands())
        plan = parcomp.parallelize(module, devices=2).plan
        return plan.mfu * plan.step_seconds

    assert arithmetic(checkpoint) == pytest.approx(arithmetic("none"), rel=1e-6)


def test_long_attention_that_stays_is_named_with_the_reason():
    def with_weights(q, k):
        weights = jax.nn.softmax(q @ k.mT)
        return weights @ k, weights

    x = jax.ShapeDtypeStruct((2, 2048, 8), jnp.float32)
    with pytest.warns(parcomp.ParcompWarning, match="dot_0 stores .* as its .* are a result"):
        raised(parcomp.from_jax(with_weights, x, x))


@pytest.mark.parametrize("pins", [{}, {"exp_0": [[2, 1, 1, 1, 1]]}])
def test_a_pin_keeps_its_attention_as_written_and_the_plan_file_says_so(pins, tmp_path):
    floats, ids = operands()
    module = parcomp.from_jax(step_of(library_layer("causal")), floats, ids)
    program = parcomp.parallelize(module, devices=2, pins=pins)
    assert bool(attention_ops(program.lowered)) != bool(pins)
    program.plan.save(path := tmp_path / "plan.json")
    assert json.loads(path.read_text()).get("unraised", []) == list(pins)
    again = parcomp.parallelize(module, plan=str(path))
    assert [op.name for op in Function(again.lowered).ops] == [
        op.name for op in Function(program.lowered).ops
    ]
    assert again.verify().ok
