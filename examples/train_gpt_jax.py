"""Trains a small GPT on Python's language reference, with no sharding annotation.

    python examples/train_gpt_jax.py --devices 8 --steps 25 --checkpoint run --compare
    python examples/train_gpt_jax.py --devices 2 --steps 50 --checkpoint run --compare

The second command resumes the first on fewer devices.
"""

import argparse
import sys
from pathlib import Path
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np

import parcomp.jax
from parcomp.checkpoint import Checkpoint

TEXT = np.frombuffer("\n".join(topics.values()).encode(), np.uint8).astype(np.int32)
VOCABULARY, WIDTH, HEADS, LAYERS, CONTEXT, BATCH = 256, 64, 4, 2, 32, 16
RATE, TOLERANCE = 3e-3, 1e-3


def initial_state():
    keys = iter(jax.random.split(jax.random.key(0), 2 + 4 * LAYERS))

    def weight(*shape):
        return 0.02 * jax.random.normal(next(keys), shape)

    def block():
        attention = {"qkv": weight(WIDTH, 3 * WIDTH), "out": weight(WIDTH, WIDTH)}
        return attention | {"up": weight(WIDTH, 4 * WIDTH), "down": weight(4 * WIDTH, WIDTH)}

    params = {
        "tokens": weight(VOCABULARY, WIDTH),
        "positions": weight(CONTEXT, WIDTH),
        "blocks": [block() for _ in range(LAYERS)],
    }
    m, v = (jax.tree.map(jnp.zeros_like, params) for _ in range(2))
    return {"params": params, "m": m, "v": v, "count": jnp.int32(0)}


def loss_of(params, tokens, targets):
    x = params["tokens"][tokens] + params["positions"]
    for block in params["blocks"]:
        qkv = (jax.nn.standardize(x) @ block["qkv"]).reshape(*tokens.shape, 3, HEADS, -1)
        mixed = jax.nn.dot_product_attention(*jnp.unstack(qkv, axis=2), is_causal=True)
        x += mixed.reshape(x.shape) @ block["out"]
        x += jax.nn.gelu(jax.nn.standardize(x) @ block["up"]) @ block["down"]
    scores = jax.nn.log_softmax(jax.nn.standardize(x) @ params["tokens"].T)
    return -jnp.take_along_axis(scores, targets[..., None], -1).mean()


def train_step(state, tokens, targets):
    """One step of Adam."""
    loss, grads = jax.value_and_grad(loss_of)(state["params"], tokens, targets)
    count = state["count"] + 1
    m = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, state["m"], grads)
    v = jax.tree.map(lambda v, g: 0.99 * v + 0.01 * g * g, state["v"], grads)
    rate = RATE * jnp.sqrt(1 - 0.99**count) / (1 - 0.9**count)
    params = jax.tree.map(
        lambda p, m, v: p - rate * m / (jnp.sqrt(v) + 1e-6), state["params"], m, v
    )
    return {"params": params, "m": m, "v": v, "count": count}, loss


def batch(number):
    starts = np.random.default_rng(number).integers(len(TEXT) - CONTEXT, size=(BATCH, 1))
    window = TEXT[starts + np.arange(CONTEXT + 1)]
    return window[:, :-1], window[:, 1:]


def single_device_losses(steps):
    state, step = initial_state(), jax.jit(train_step)
    for number in range(steps):
        state, loss = step(state, *batch(number))
        yield float(loss)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--devices", type=int, default=8, help="virtual ones, on a CPU")
    parser.add_argument("--steps", type=int, default=50, help="the step to stop at")
    parser.add_argument("--checkpoint", type=Path, help="a folder to resume from and save to")
    parser.add_argument("--compare", action="store_true", help="check each loss on one device")
    args = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", args.devices)

    step = parcomp.jax.parallelize(train_step, donate_argnums=0, devices=args.devices)
    abstract = jax.eval_shape(initial_state)
    shardings, _, _ = step.plan(abstract, *batch(0)).in_shardings
    if args.checkpoint and (args.checkpoint / "checkpoint.json").exists():
        first = Checkpoint(args.checkpoint).metadata["steps"]
        state = parcomp.jax.restore(args.checkpoint, abstract, shardings)
    else:
        first, state = 0, jax.jit(initial_state, out_shardings=shardings)()

    expected = list(single_device_losses(args.steps)) if args.compare else []
    for number in range(first, args.steps):
        state, loss = step(state, *batch(number))
        beside = f"  one device {expected[number]:.6f}" if expected else ""
        print(f"step {number + 1:3}  loss {loss:.6f}{beside}")
        if expected and not abs(loss - expected[number]) <= TOLERANCE:
            sys.exit(f"the losses differ by more than {TOLERANCE}")
    if args.checkpoint:
        parcomp.jax.save(args.checkpoint, state, {"steps": max(first, args.steps)})


if __name__ == "__main__":
    main()
