"""Training steps in JAX whose examples are coupled in different ways. JAX is their oracle."""

from dataclasses import replace
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np

import parcomp
from parcomp.ir.function import Function

ROWS, LENGTH, WIDTH, CLASSES, LAYERS = 8, 4, 16, 64, 3


def _layer(x, weights):
    return x + jnp.tanh(x @ weights["up"]) @ weights["down"]


def _trunk(params, x, layer=_layer):
    for i in range(LAYERS):
        x = layer(x, {name: params[name][i] for name in ("up", "down")})
    return x


def _token_losses(params, h, labels):
    scores = jax.nn.log_softmax(h @ params["head"])
    return -jnp.take_along_axis(scores, jnp.maximum(labels, 0)[..., None], -1)[..., 0]


def _masked_mean(params, h, labels):
    return jnp.where(labels >= 0, _token_losses(params, h, labels), 0).sum() / (labels >= 0).sum()


def masked_mean(params, x, labels):
    return _masked_mean(params, _trunk(params, x), labels)


def dropout(params, x, labels):
    kept = jax.random.bernoulli(jax.random.key(7), 0.6, x.shape)
    return _token_losses(params, _trunk(params, x) * kept, labels).mean()


def batch_norm(params, x, labels):
    def layer(h, weights):
        return _layer((h - h.mean(0)) / jnp.sqrt(h.var(0) + 0.1), weights)

    return _token_losses(params, _trunk(params, x, layer), labels).mean()


def balance(params, x, labels):
    gates = jax.nn.softmax(_trunk(params, x) @ params["head"])
    return (gates.mean((0, 1)) ** 2).sum() + gates.max()


def contrastive(params, x, labels):
    h = _trunk(params, x) @ params["head"]
    scores = h[:, 0] @ h[:, 1].T / CLASSES
    return -sum(jnp.trace(jax.nn.log_softmax(scores, axis)) for axis in (0, 1))


def row_weights(params, x, labels):
    """A constant and a running sum along the batch, and the batch inside a merged dim."""
    h = _trunk(params, x.transpose(1, 0, 2).reshape(-1, WIDTH)).reshape(LENGTH, ROWS, WIDTH)
    by_row = _token_losses(params, h, labels.T).sum(0) * np.sqrt(np.arange(ROWS, dtype="f4"))
    return jnp.cumsum(by_row).mean()


def _scanned(layer):
    def loss(params, x, labels):
        stacked = {name: params[name] for name in ("up", "down")}
        h, _ = jax.lax.scan(lambda h, weights: (layer(h, weights), None), x, stacked)
        return _masked_mean(params, h, labels)

    return loss


LOSSES = {
    **{
        f.__name__: f for f in (masked_mean, dropout, batch_norm, balance, contrastive, row_weights)
    },
    "scan": _scanned(_layer),
    "checkpointed scan": _scanned(jax.checkpoint(_layer)),
    "batch norm in a scan": _scanned(lambda h, weights: _layer(h - h.mean(0), weights)),
}


def arguments():
    rng = np.random.default_rng(0)
    shapes = {"up": (LAYERS, WIDTH, 2 * WIDTH), "down": (LAYERS, 2 * WIDTH, WIDTH)}
    shapes["head"] = (WIDTH, CLASSES)
    params = {name: rng.standard_normal(shape, np.float32) / 5 for name, shape in shapes.items()}
    labels = rng.integers(-CLASSES // 2, CLASSES, (ROWS, LENGTH), np.int32)
    return params, rng.standard_normal((ROWS, LENGTH, WIDTH), np.float32), labels


@cache
def imported(name, donate=True):
    """The module of an SGD step, and what `jax.jit` makes of `arguments()`."""

    def step(params, x, labels):
        loss, grads = jax.value_and_grad(LOSSES[name])(params, x, labels)
        return jax.tree.map(jnp.subtract, params, grads), loss

    module = parcomp.from_jax(step, *arguments(), donate_argnums=(0,) if donate else ())
    function = Function(module)
    records = [
        replace(a, batch_dim=0) if a.name in ("x", "labels") else a for a in function.arguments
    ]
    function.annotate(records, function.results)
    return module, jax.tree.leaves(jax.jit(step)(*arguments()))


def assert_right(program, expected, run=None):
    arrays = jax.tree.leaves(arguments())
    results = run(program, arrays) if run else program.run(arrays)
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(result, wanted, atol=2e-5 * max(np.abs(wanted).max(), 1))
