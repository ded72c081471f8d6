"""A stand-in for `jax.jit` that plans the sharding itself, and checkpoints for its arrays."""

from parcomp.support.extras import require

require("jax")

from parcomp.jax.checkpoints import restore, save  # noqa: E402
from parcomp.jax.jit import parallelize  # noqa: E402

__all__ = ["parallelize", "restore", "save"]
