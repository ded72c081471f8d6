"""Runs a program of the tables under `parallelize` and under `jax.jit`."""

import jax
import numpy as np
from jax.sharding import Mesh

import parcomp.jax
from parcomp.engines.xla.replicas import local_devices

TOLERANCE = 2e-4
"""As a share of the largest element of a result."""


def mesh_of_four():
    return Mesh(np.reshape(local_devices(8)[:4], (2, 2)), ("data", "model"))


def _as_array(leaf):
    is_key = jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(leaf) if is_key else leaf)


def assert_same(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for (path, ours), theirs in zip(jax.tree.leaves_with_path(found), jax.tree.leaves(expected)):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), path
        ours, theirs = _as_array(ours), _as_array(theirs)
        if theirs.dtype.kind in "fc":
            # A gradient that is truly zero holds only rounding noise.
            reach = TOLERANCE * np.abs(theirs[np.isfinite(theirs)]).max(initial=1e-3)
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=reach, err_msg=str(path))
        else:
            np.testing.assert_array_equal(ours, theirs, err_msg=str(path))


def check(build, seeds):
    """A seed of None stands for the searched plan, and any other for a random one."""
    mesh = mesh_of_four()
    fn, args = build(mesh)
    expected = jax.jit(fn)(*args)
    for seed in seeds:
        step = parcomp.jax.parallelize(fn, devices=list(mesh.devices.flat), random_plan=seed)
        assert_same(step(*args), expected)
