"""Checkpoints that release 1 wrote: every value is there, and training goes on from them."""

from pathlib import Path

import numpy as np
import pytest

from parcomp.checkpoint import Checkpoint
from tests.formats import models

SAMPLES = Path(__file__).with_name("v1")


def test_checkpoint_with_uneven_and_empty_shards():
    source = Checkpoint(SAMPLES / "checkpoint")
    assert source.metadata == {"step": 7} and list(source.specs) == ["w", "count"]
    table = np.arange(30, dtype=np.float32).reshape(5, 6)
    np.testing.assert_array_equal(source.read("w"), table, strict=True)
    np.testing.assert_array_equal(source.read("count"), np.int32(7), strict=True)


def test_jax_training_resumes():
    jax = pytest.importorskip("jax")
    from parcomp.jax import restore

    def arrays(state):
        return jax.tree.leaves(state | {"key": jax.random.key_data(state["key"])})

    step, first, x = models.adam_step()
    step = jax.jit(step)
    assert Checkpoint(SAMPLES / "jax-checkpoint").metadata == {"step": 2}
    stored, expected = restore(SAMPLES / "jax-checkpoint", first), step(step(first, x), x)
    for state, wanted in ((stored, expected), (step(stored, x), step(expected, x))):
        for leaf, other in zip(arrays(state), arrays(wanted), strict=True):
            assert leaf.dtype == other.dtype
            tolerance = 1e-5 if leaf.dtype == np.float32 else 0
            np.testing.assert_allclose(np.float64(leaf), np.float64(other), tolerance, tolerance)


def test_torch_training_resumes():
    pytest.importorskip("torch")
    from tests.torch.ranks import call
    from tests.torch.test_checkpoint import resume_from_version_1

    call(2, resume_from_version_1, SAMPLES / "torch-checkpoint")
