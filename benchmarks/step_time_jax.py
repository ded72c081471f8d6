"""The JAX half of step_time.py: parcomp with no annotation, beside shardings pinned by hand."""

import math
import os
import re
import statistics
import time
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import parcomp.jax

DEVICES, HEADS = 8, 8


class Model(NamedTuple):
    """A stack of transformer blocks, trained with SGD on a squared error."""

    batch: int
    context: int
    width: int
    layers: int

    def arguments(self):
        rng, w = np.random.default_rng(0), self.width
        shapes = dict.fromkeys(("q", "k", "v", "out"), (w, w))
        shapes |= {"up": (w, 4 * w), "down": (4 * w, w)}
        params = [
            {name: 0.02 * rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
            for _ in range(self.layers)
        ]
        return params, *rng.standard_normal((2, self.batch, self.context, w), np.float32)


MODELS = {"batch-heavy": Model(128, 32, 128, 2), "weight-heavy": Model(8, 16, 1024, 2)}


def _unpinned(x, *axes):
    return x


def train_step(params, x, y, pin=_unpinned):
    """`pin(array, *mesh_axes)` constrains every activation, and every weight where it is used."""

    def linear(x, weight, *axes):
        return pin(x @ pin(weight, *axes), "data", None, axes[1])

    def loss_of(params, x):
        for block in params:
            h = jax.nn.standardize(x)
            q, k, v = (
                linear(h, block[name], None, "model").reshape(*x.shape[:2], HEADS, -1)
                for name in "qkv"
            )
            mixed = pin(
                jax.nn.dot_product_attention(q, k, v, is_causal=True), "data", None, "model"
            )
            x += linear(mixed.reshape(x.shape), block["out"], "model", None)
            h = jax.nn.gelu(linear(jax.nn.standardize(x), block["up"], None, "model"))
            x += linear(h, block["down"], "model", None)
        return jnp.mean((x - y) ** 2)

    loss, grads = jax.value_and_grad(loss_of)(params, x)
    return jax.tree.map(lambda p, g: p - 0.01 * g, params, grads), loss


def pinned(params, data_ways, fsdp=False):
    """The jitted step on a data x model mesh, and the shardings of its arguments."""
    mesh = Mesh(np.reshape(jax.devices()[:DEVICES], (data_ways, -1)), ("data", "model"))

    def sharding(*axes):
        return NamedSharding(mesh, PartitionSpec(*axes))

    def stored(name):
        if fsdp:
            return sharding("data")
        return sharding("model") if name in ("out", "down") else sharding(None, "model")

    weights = [{name: stored(name) for name in block} for block in params]
    shardings = weights, sharding("data"), sharding("data")
    step = partial(train_step, pin=lambda x, *a: jax.lax.with_sharding_constraint(x, sharding(*a)))
    outputs = weights, sharding()
    return jax.jit(step, in_shardings=shardings, out_shardings=outputs, donate_argnums=0), shardings


_COLLECTIVE = re.compile(
    r"= (.*?) (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)(?:-start)?\((.*)"
)


def _group_size(attributes):
    if listed := re.search(r"replica_groups=\{\{([\d,]*)", attributes):
        return listed[1].count(",") + 1
    if mesh := re.search(r"replica_groups=mesh\[(.*?)\].*? \{(.*?)\}", attributes):
        sizes = dict(axis.split("=") for axis in mesh[1].split(","))
        return math.prod(int(sizes[axis]) for axis in mesh[2].split(","))
    return int(re.search(r"replica_groups=\[\d+,(\d+)\]", attributes)[1])


def bytes_sent(hlo):
    """By one device in a step, if the collectives of the compiled program ran as rings."""
    total = 0
    for result, kind, attributes in _COLLECTIVE.findall(hlo):
        size = sum(
            int(bits) // 8 * math.prod(map(int, re.findall(r"\d+", dims)))
            for bits, dims in re.findall(r"[a-z](\d+)\[([\d,]*)\]", result)
        )
        if kind != "collective-permute":
            ways = _group_size(attributes)
            size *= (ways - 1) / ways * {"all-reduce": 2, "reduce-scatter": ways}.get(kind, 1)
        total += size
    return round(total)


def _compare(name, model, steps, cluster, clock):
    arguments = model.arguments()
    ours = parcomp.jax.parallelize(train_step, donate_argnums=0, devices=DEVICES, cluster=cluster)
    plans = {
        "parcomp": (ours, ours.plan(*arguments).in_shardings),
        "data parallel": pinned(arguments[0], DEVICES),
        "FSDP": pinned(arguments[0], DEVICES, fsdp=True),
        "Megatron 1x8": pinned(arguments[0], 1),
        "Megatron 2x4": pinned(arguments[0], 2),
    }
    placed = {plan: list(jax.device_put(arguments, where)) for plan, (_, where) in plans.items()}
    times, warm_up = {plan: [] for plan in plans}, 1
    for _ in range(warm_up + steps):
        losses = []
        for plan, (step, _) in plans.items():
            start = clock()
            placed[plan][0], loss = jax.block_until_ready(step(*placed[plan]))
            times[plan].append(clock() - start)
            losses.append(float(loss))
        np.testing.assert_allclose(losses, losses[0], rtol=1e-3)
    for plan, (step, _) in plans.items():
        compiled = step.lower(*placed[plan]).compile()
        memory = compiled.memory_analysis()
        yield {
            "model": name,
            "plan": plan,
            "seconds": statistics.median(times[plan][warm_up:]),
            "bytes_sent": bytes_sent(compiled.as_text()),
            "memory": memory.argument_size_in_bytes + memory.temp_size_in_bytes,
        }


def cpu_seconds():
    """This process's CPU time for each core: a stand-in for wall time where other work runs."""
    return time.process_time() / os.cpu_count()


def measure(steps=20, cluster=None, clock=time.perf_counter):
    jax.config.update("jax_num_cpu_devices", DEVICES)
    for name, model in MODELS.items():
        yield list(_compare(name, model, steps, cluster, clock))
