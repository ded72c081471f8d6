"""Expert layers on `ragged_dot`, in the ways that people sort, count and unsort their tokens."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

EXPERTS, TOP, WIDTH, HIDDEN, BATCH, LENGTH = 4, 2, 6, 10, 8, 5

SORTS = {
    "divide": lambda x, order: x[order // TOP],
    "repeat": lambda x, order: jnp.take(jnp.repeat(x, TOP, axis=0), order, axis=0),
    "numbers": lambda x, order: x[jnp.repeat(jnp.arange(len(x)), TOP)[order]],
}

COUNTS = {
    "bincount": lambda ids, order: jnp.bincount(ids.reshape(-1), length=EXPERTS),
    "sorted": lambda ids, order: jnp.bincount(ids.reshape(-1)[order], length=EXPERTS),
    "one_hot": lambda ids, order: jax.nn.one_hot(ids, EXPERTS).sum((0, 1)).astype(jnp.int32),
    "equal": lambda ids, order: (ids.reshape(-1, 1) == jnp.arange(EXPERTS)).sum(0),
    "add": lambda ids, order: jnp.zeros(EXPERTS, jnp.int32).at[ids].add(1),
}


def _weighted(rows, gates):
    return (rows.reshape(*gates.shape, -1) * gates[..., None]).sum(1)


def _inverse(order):
    return jnp.zeros_like(order).at[order].set(jnp.arange(len(order)))


UNSORTS = {
    "argsort": lambda y, order, gates: _weighted(y[jnp.argsort(order)], gates),
    "take": lambda y, order, gates: _weighted(jnp.take(y, _inverse(order), axis=0), gates),
    "matrix": lambda y, order, gates: _weighted(y[_inverse(order).reshape(gates.shape)], gates),
    "set": lambda y, order, gates: _weighted(jnp.zeros_like(y).at[order].set(y), gates),
    "segments": lambda y, order, gates: jax.ops.segment_sum(
        y * gates.reshape(-1)[order, None], order // TOP, len(gates)
    ),
}


def layer(sort="divide", count="bincount", unsort="argsort", between=lambda rows: rows):
    """Each choice is a key of its table, or a function like those in it."""
    sort, count, unsort = (
        SORTS.get(sort, sort),
        COUNTS.get(count, count),
        UNSORTS.get(unsort, unsort),
    )

    def apply(params, x):
        tokens = x.reshape(-1, WIDTH)
        scores = jax.nn.softmax(tokens @ params["router"])
        ids = lax.top_k(scores + params["preference"], TOP)[1]
        order = jnp.argsort(ids.reshape(-1))
        rows, sizes = sort(tokens, order), count(ids, order)
        gate = lax.ragged_dot(rows, params["gate"], sizes) + params["bias"][ids.reshape(-1)[order]]
        hidden = between(jax.nn.silu(gate) * lax.ragged_dot(rows, params["up"], sizes))
        y = lax.ragged_dot(hidden, params["down"], sizes)
        return x + unsort(y, order, jnp.take_along_axis(scores, ids, 1)).reshape(x.shape)

    return apply


def arguments(layers=(), preference=(0, 0, 0, 0), batch=BATCH):
    """A large `preference` sends every token to an expert, and a very negative one none."""
    rng = np.random.default_rng(0)
    shapes = {
        "router": (WIDTH, EXPERTS),
        "bias": (EXPERTS, HIDDEN),
        "down": (EXPERTS, HIDDEN, WIDTH),
    }
    shapes |= dict.fromkeys(("gate", "up"), (EXPERTS, WIDTH, HIDDEN))
    params = {k: rng.normal(0, 0.4, (*layers, *s)).astype(np.float32) for k, s in shapes.items()}
    params["preference"] = np.broadcast_to(np.float32(preference), (*layers, EXPERTS)).copy()
    return params, rng.normal(size=(batch, LENGTH, WIDTH)).astype(np.float32)


def step(apply):
    return jax.value_and_grad(lambda params, x: jnp.mean(apply(params, x) ** 2), (0, 1))


def scanned(apply):
    return lambda params, x: lax.scan(lambda x, own: (apply(own, x), None), x, params)[0]
