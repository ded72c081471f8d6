"""Trains a Flax transformer with optax, and saves it with Orbax. It has no sharding annotation.

    python examples/train_flax.py --steps 10 --checkpoint run --join 127.0.0.1:1234 2 0 &
    python examples/train_flax.py --steps 10 --checkpoint run --join 127.0.0.1:1234 2 1
    python examples/train_flax.py --steps 20 --checkpoint run --devices 3 --compare

The first two commands are one job of two processes. The third resumes it on another device count.
"""

import argparse
import sys
from pathlib import Path
from pydoc_data.topics import topics

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import linen as nn
from flax.training.train_state import TrainState

import parcomp.jax

TEXT = np.frombuffer("".join(topics.values()).encode(), np.uint8).astype(np.int32)
VOCABULARY, WIDTH, HEADS, LAYERS = 256, 48, 4, 3
BATCH, CONTEXT = 24, 32
TOLERANCE = 1e-3


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, mask):
        x += nn.MultiHeadDotProductAttention(HEADS, use_bias=False)(nn.RMSNorm()(x), mask=mask)
        return x + nn.Dense(WIDTH)(nn.gelu(nn.Dense(4 * WIDTH)(nn.RMSNorm()(x)))), None


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        embed = nn.Embed(VOCABULARY, WIDTH)
        x = embed(tokens) + self.param("positions", nn.initializers.zeros, (CONTEXT, WIDTH))
        layers = nn.scan(
            nn.checkpoint(Block),
            variable_axes={"params": 0},
            split_rngs={"params": True},
            in_axes=nn.broadcast,
            length=LAYERS,
        )
        x, _ = layers(name="layers")(x, nn.make_causal_mask(tokens))
        return embed.attend(nn.RMSNorm()(x))


MODEL = Transformer()
OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(3e-3))


def initial_state():
    params = MODEL.init(jax.random.key(0), np.zeros((1, CONTEXT), np.int32))
    state = TrainState.create(apply_fn=MODEL.apply, params=params, tx=OPTIMIZER)
    return state.replace(step=np.int32(0))


def train_step(state, window):
    def loss_of(params):
        logits = state.apply_fn(params, window[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, window[:, 1:]).mean()

    loss, grads = jax.value_and_grad(loss_of)(state.params)
    return state.apply_gradients(grads=grads), loss


def rows_of_batch(number, rows=slice(None)):
    starts = np.random.default_rng(number).integers(len(TEXT) - CONTEXT, size=(BATCH, 1))
    return TEXT[starts[rows] + np.arange(CONTEXT + 1)]


def batch(number, sharding):
    """Each process reads only the rows of its own devices."""
    return jax.make_array_from_callback(
        (BATCH, CONTEXT + 1), sharding, lambda index: rows_of_batch(number, index[0])[:, index[1]]
    )


def single_device_losses(steps):
    state, step = jax.jit(initial_state)(), jax.jit(train_step)
    for number in range(steps):
        state, loss = step(state, rows_of_batch(number))
        yield float(loss)


def placed(leaf, sharding):
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--devices", type=int, default=2, help="of each process, on a CPU")
    parser.add_argument("--steps", type=int, default=20, help="the step to stop at")
    parser.add_argument("--checkpoint", type=Path, required=True, help="a folder for Orbax")
    parser.add_argument("--join", nargs=3, metavar=("ADDRESS", "PROCESSES", "INDEX"))
    parser.add_argument("--compare", action="store_true", help="check each loss on one device")
    args = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", args.devices)
    if args.join:
        address, processes, index = args.join
        jax.distributed.initialize(address, int(processes), int(index))

    step = parcomp.jax.parallelize(train_step, donate_argnums=0)
    abstract = jax.eval_shape(initial_state)
    state_shardings, batch_sharding = step.plan(abstract, rows_of_batch(0)).in_shardings
    with ocp.CheckpointManager(args.checkpoint.absolute()) as manager:
        if first := manager.latest_step() or 0:
            wanted = jax.tree.map(placed, abstract, state_shardings)
            state = manager.restore(first, args=ocp.args.StandardRestore(wanted))
        else:
            state = jax.jit(initial_state, out_shardings=state_shardings)()

        expected = list(single_device_losses(args.steps)) if args.compare else []
        for number in range(first, args.steps):
            state, loss = step(state, batch(number, batch_sharding))
            beside = f"  one device {expected[number]:.6f}" if expected else ""
            print(f"step {number + 1:3}  loss {loss:.6f}{beside}")
            if expected and not abs(float(loss) - expected[number]) <= TOLERANCE:
                sys.exit(f"the losses differ by more than {TOLERANCE}")
        if args.steps > first:
            manager.save(args.steps, args=ocp.args.StandardSave(state))


if __name__ == "__main__":
    main()
