"""The compiler options under which XLA's CPU backend keeps to a plan's memory."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax.extend

_DISABLED_PASSES = "xla_disable_hlo_passes"
_BARRIER_REMOVAL = "cse_barrier_expander"
"""This pass drops barriers before equal ops are merged."""


def true_to_plan(options: Mapping[str, Any]) -> dict[str, Any]:
    """Adds to `options`. Passes that they or `XLA_FLAGS` disable stay disabled."""
    # `flags` points into these two, and does not keep them alive.
    defaults = jax.extend.backend.get_compile_options(1, 1)
    build = defaults.executable_build_options
    flags = build.debug_options
    disabled = options.get(_DISABLED_PASSES, flags.xla_disable_hlo_passes)
    return {**options, _DISABLED_PASSES: ",".join(filter(None, [disabled, _BARRIER_REMOVAL]))}
