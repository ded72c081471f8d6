"""A Llama written in JAX, for memory.py."""

from __future__ import annotations

import time
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from memory_engines import compiled_bytes

import parcomp.jax
from parcomp.engines.xla.replicas import local_devices


def _norm(x: Any, scale: Any) -> Any:
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6) * scale


def _rotated(x: Any) -> Any:
    half = x.shape[-1] // 2
    angles = jnp.arange(x.shape[1])[:, None, None] * 1e4 ** (-jnp.arange(half) / half)
    low, high, cos, sin = x[..., :half], x[..., half:], jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([low * cos - high * sin, high * cos + low * sin], -1)


class Llama(NamedTuple):
    """Trained with Adam's two moments. With `scan`, the layers' weights are stacked."""

    layers: int
    batch: int
    scan: bool = False
    checkpoint: bool = False
    width: int = 128
    sequence: int = 128
    heads: int = 4
    vocabulary: int = 512

    def arguments(self) -> tuple[Any, ...]:
        w, stack = self.width, (self.layers,) if self.scan else ()
        shapes = dict.fromkeys(("q", "k", "v", "out"), (w, w)) | {"norm1": (w,), "norm2": (w,)}
        shapes |= {"gate": (w, 3 * w), "up": (w, 3 * w), "down": (3 * w, w)}
        layer = {k: jax.ShapeDtypeStruct((*stack, *shape), "f4") for k, shape in shapes.items()}
        table = jax.ShapeDtypeStruct((self.vocabulary, w), "f4")
        layers = layer if self.scan else [layer] * self.layers
        weights = {"embedding": table, "head": table, "layers": layers}
        tokens = jax.ShapeDtypeStruct((self.batch, self.sequence), "i4")
        return (weights, weights, weights), tokens, tokens

    def layer(self, x: Any, w: dict[str, Any]) -> Any:
        h = _norm(x, w["norm1"])
        q, k, v = ((h @ w[name]).reshape(*x.shape[:2], self.heads, -1) for name in "qkv")
        mixed = jax.nn.dot_product_attention(_rotated(q), _rotated(k), v, is_causal=True)
        x = x + mixed.reshape(x.shape) @ w["out"]
        h = _norm(x, w["norm2"])
        return x + (jax.nn.silu(h @ w["gate"]) * (h @ w["up"])) @ w["down"]

    def loss(self, weights: dict[str, Any], tokens: Any, targets: Any) -> Any:
        layer = jax.checkpoint(self.layer) if self.checkpoint else self.layer
        x = weights["embedding"][tokens]
        if self.scan:
            x, _ = jax.lax.scan(lambda x, w: (layer(x, w), None), x, weights["layers"])
        else:
            for w in weights["layers"]:
                x = layer(x, w)
        scores = jax.nn.log_softmax(x @ weights["head"].T)
        return -jnp.take_along_axis(scores, targets[..., None], -1).mean()

    def step(self, state: Any, tokens: Any, targets: Any) -> Any:
        weights, first, second = state
        loss, grads = jax.value_and_grad(self.loss)(weights, tokens, targets)
        first = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, first, grads)
        second = jax.tree.map(lambda v, g: 0.99 * v + 0.01 * g * g, second, grads)
        moves = jax.tree.map(lambda m, v: 1e-3 * m / (jnp.sqrt(v) + 1e-8), first, second)
        return (jax.tree.map(jnp.subtract, weights, moves), first, second), loss

    def build(self) -> Any:
        text = jax.jit(self.step, donate_argnums=0).lower(*self.arguments()).as_text()
        return parcomp.from_stablehlo(text)


class Compiled(NamedTuple):
    cpu_seconds: float
    peak_bytes: int


def _compiled(lowered: Any, options: dict[str, Any] | None = None) -> Compiled:
    start = time.process_time()
    analysis = lowered.compile(options).memory_analysis()
    return Compiled(time.process_time() - start, compiled_bytes(analysis))


def beside_jit(model: Llama, cluster: str, devices: int) -> tuple[Compiled, Compiled]:
    """XLA's work on parcomp's plan, and on data-parallel `jax.jit` with the same options."""
    from parcomp.engines.xla.cpu import true_to_plan

    mesh = Mesh(np.array(local_devices(devices)), ("data",))
    whole, rows = NamedSharding(mesh, PartitionSpec()), NamedSharding(mesh, PartitionSpec("data"))
    jitted = jax.jit(
        model.step, in_shardings=(whole, rows, rows), out_shardings=whole, donate_argnums=0
    )
    ours = parcomp.jax.parallelize(model.step, devices=mesh, cluster=cluster, donate_argnums=0)
    arguments = model.arguments()
    return _compiled(ours.lower(*arguments)), _compiled(jitted.lower(*arguments), true_to_plan({}))
