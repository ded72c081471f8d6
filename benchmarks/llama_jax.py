"""A Llama written in JAX, with `scan` and `checkpoint`, planned beside the one from its config.

    python benchmarks/llama_jax.py CONFIG [--cluster C] [--batch N] [--seq N] [--only jax|config]

CONFIG is the config.json of a Llama, such as Llama-3-8B. Both steps compute in bf16 on f32 weights,
recompute whole layers and use AdamW. Exits with 1 if their modelled times differ by over 15%.
"""

from __future__ import annotations

import argparse
import json
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from xdsl.dialects.builtin import ModuleOp

import parcomp

LARGEST_RATIO = 1.15
EPSILON, ROPE_BASE = 1e-5, 500_000.0
RATE, BETA1, BETA2, DECAY = 3e-4, 0.9, 0.95, 0.1


class Sizes(NamedTuple):
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    vocab_size: int

    @property
    def head_width(self) -> int:
        return self.hidden_size // self.num_attention_heads


def parameter_shapes(sizes: Sizes) -> dict[str, Any]:
    width, inner = sizes.hidden_size, sizes.intermediate_size
    shared = sizes.num_key_value_heads * sizes.head_width
    layer = {"q": (width, width), "k": (width, shared), "v": (width, shared), "o": (width, width)}
    layer |= {"gate": (width, inner), "up": (width, inner), "down": (inner, width)}
    layer |= {"attention_norm": (width,), "mlp_norm": (width,)}
    floats = partial(jax.ShapeDtypeStruct, dtype=jnp.float32)
    return {
        "embedding": floats((sizes.vocab_size, width)),
        "layers": {name: floats((sizes.num_hidden_layers, *x)) for name, x in layer.items()},
        "norm": floats((width,)),
        "head": floats((width, sizes.vocab_size)),
    }


def rms_norm(x: Array, weight: Array) -> Array:
    wide = x.astype(jnp.float32)
    scale = jax.lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + EPSILON)
    return (wide * scale * weight).astype(x.dtype)


def rotated(x: Array) -> Array:
    _, length, _, width = x.shape
    angles = jnp.arange(length)[:, None, None] * ROPE_BASE ** -(jnp.arange(0, width, 2) / width)
    cos, sin = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


def layer(sizes: Sizes, x: Array, weights: dict[str, Array]) -> tuple[Array, None]:
    def linear(h: Array, name: str) -> Array:
        return h @ weights[name].astype(h.dtype)

    h = rms_norm(x, weights["attention_norm"])
    q, k, v = (linear(h, name).reshape(*x.shape[:2], -1, sizes.head_width) for name in "qkv")
    mixed = jax.nn.dot_product_attention(rotated(q), rotated(k), v, is_causal=True)
    x += linear(mixed.reshape(x.shape), "o")
    h = rms_norm(x, weights["mlp_norm"])
    return x + linear(jax.nn.silu(linear(h, "gate")) * linear(h, "up"), "down"), None


def loss_of(sizes: Sizes, weights: dict[str, Any], tokens: Array, targets: Array) -> Array:
    x = weights["embedding"][tokens].astype(jnp.bfloat16)
    x, _ = jax.lax.scan(jax.checkpoint(partial(layer, sizes)), x, weights["layers"])
    logits = rms_norm(x, weights["norm"]) @ weights["head"].astype(x.dtype)
    log_probabilities = jax.nn.log_softmax(logits.astype(jnp.float32))
    return -jnp.take_along_axis(log_probabilities, targets[..., None], -1).mean()


def train_step(sizes: Sizes, state: Any, tokens: Array, targets: Array) -> tuple[Any, Array]:
    weights, first, second, count = state
    loss, gradients = jax.value_and_grad(partial(loss_of, sizes))(weights, tokens, targets)
    count += 1
    first = jax.tree.map(lambda m, g: BETA1 * m + (1 - BETA1) * g, first, gradients)
    second = jax.tree.map(lambda v, g: BETA2 * v + (1 - BETA2) * g * g, second, gradients)

    def updated(w: Array, m: Array, v: Array) -> Array:
        direction = m / (1 - BETA1**count) / (jnp.sqrt(v / (1 - BETA2**count)) + 1e-8)
        return w - RATE * (direction + DECAY * w)

    return (jax.tree.map(updated, weights, first, second), first, second, count), loss


def imported_step(sizes: Sizes, batch: int, seq: int) -> ModuleOp:
    weights, tokens = parameter_shapes(sizes), jax.ShapeDtypeStruct((batch, seq), jnp.int32)
    state = weights, weights, weights, jax.ShapeDtypeStruct((), jnp.int32)
    return parcomp.from_jax(partial(train_step, sizes), state, tokens, tokens, donate_argnums=0)


def step_seconds(title: str, module: ModuleOp, **options: Any) -> float:
    start = time.process_time()
    plan = parcomp.parallelize(module, **options).plan
    print(f"{title}, planned in {time.process_time() - start:.1f} s of CPU\n{plan}\n")
    return plan.cost


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("config", type=Path)
    parser.add_argument("--cluster", default="h100:1x8")
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--seq", type=int, default=8192)
    parser.add_argument("--only", choices=("jax", "config"))
    args = parser.parse_args()
    fields, seconds = json.loads(args.config.read_text()), []
    if args.only != "config":
        module = imported_step(Sizes(*map(fields.get, Sizes._fields)), args.batch, args.seq)
        seconds.append(step_seconds("From JAX", module, cluster=args.cluster))
    if args.only != "jax":
        module = parcomp.load(args.config, batch=args.batch, seq=args.seq)
        seconds.append(
            step_seconds("From the config", module, cluster=args.cluster, recompute="full")
        )
    if args.only:
        return 0
    print(f"The step from JAX takes {seconds[0] / seconds[1]:.3f} times as long (modelled).")
    return int(max(seconds) > LARGEST_RATIO * min(seconds))


if __name__ == "__main__":
    sys.exit(main())
