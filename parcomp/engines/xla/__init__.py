"""Runs a lowered program on XLA. Its collectives are explicit, so XLA partitions nothing."""

from parcomp.support.extras import require

require("jax")

from parcomp.engines.xla.replicas import Executable, emit  # noqa: E402
from parcomp.engines.xla.running import run  # noqa: E402

__all__ = ["Executable", "emit", "run"]
