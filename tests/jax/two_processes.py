"""One of the two processes of test_processes.py: `python two_processes.py PORT INDEX FOLDER`."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import parcomp.jax
from parcomp.errors import ParcompError


def train_step(params, x):
    def loss_of(params):
        return jnp.mean((jnp.tanh(x @ params["up"]) @ params["down"] - x) ** 2)

    loss, grads = jax.value_and_grad(loss_of)(params)
    return jax.tree.map(lambda p, g: p - 0.1 * g, params, grads), loss


def arguments():
    rng = np.random.default_rng(0)
    up, down, x = (0.2 * rng.standard_normal(s, np.float32) for s in [(8, 32), (32, 8), (12, 8)])
    return {"up": up, "down": down}, x


def refuse_bad_saves(folder, index):
    """A fault of either process reaches both."""
    rows = jax.NamedSharding(jax.make_mesh((4,), ("x",)), jax.sharding.PartitionSpec("x"))
    params = {"up": jax.make_array_from_callback((4,), rows, np.ones(4, np.float32).__getitem__)}
    parcomp.jax.save(f"{folder}/rows", params)
    if index == 1:
        assert parcomp.jax.restore(f"{folder}/rows", {"up": np.zeros(4)})["up"].sum() == 4
    for culprit in range(2):
        at_fault = index == culprit
        with pytest.raises(ParcompError, match="gs:// URL"):
            parcomp.jax.save("gs://bucket/run" if at_fault else folder, params)
        with pytest.raises(ParcompError, match="gs:// URL"):
            parcomp.jax.restore("gs://bucket/run" if at_fault else f"{folder}/rows", params)
        with pytest.raises(ParcompError, match="plain JSON"):
            parcomp.jax.save(folder, params, {"step": print if at_fault else 1})
        with pytest.raises(ParcompError, match=r"is missing.*all hosts share"):
            parcomp.jax.save(f"{folder}/own-disk" if at_fault else folder, params)


def main(address, index, folder):
    index = int(index)
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(address, 2, index)
    params, x = arguments()
    # Each process finds another plan, and must run that of process 0.
    step = parcomp.jax.parallelize(train_step, donate_argnums=0, random_plan=index + 1)
    for _ in range(2):
        params, loss = step(params, x)
    assert not params["up"].is_fully_addressable
    parcomp.jax.save(folder, params)
    refuse_bad_saves(folder, index)
    params, loss = step(parcomp.jax.restore(folder, params), x)
    print(float(loss))
    with pytest.raises(ParcompError, match="process 1 traced another program"):
        step(params, x[: 4 + index])
    with pytest.raises(ParcompError, match="process 1 traced another program"):
        body = (jnp.sin, jnp.cos)[index]
        parcomp.jax.parallelize(lambda x: jax.lax.fori_loop(0, 50, lambda _, y: body(y), x))(x)
    with pytest.raises(ParcompError, match="leave a process with none"):
        parcomp.jax.parallelize(jnp.sin, devices=2)(x)


if __name__ == "__main__":
    main(*sys.argv[1:])
