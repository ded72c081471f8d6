"""The compiler options under which XLA's CPU backend keeps to a plan's memory."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import jax.extend

_DISABLED_PASSES = "xla_disable_hlo_passes"
_BARRIER_REMOVAL = "cse_barrier_expander"
"""This pass drops barriers before equal ops are merged."""
_SCHEDULER = "xla_cpu_scheduler_type"
"""By default, ops run as early as they can, so that much is live at once."""
_SCHEDULER_OPTIONS = (_SCHEDULER, "xla_cpu_enable_concurrency_optimized_scheduler")


def true_to_plan(options: Mapping[str, Any]) -> dict[str, Any]:
    """Adds to `options`. What they or `XLA_FLAGS` choose stays as it is."""
    # `flags` points into these two, and does not keep them alive.
    defaults = jax.extend.backend.get_compile_options(1, 1)
    build = defaults.executable_build_options
    flags = build.debug_options
    disabled = options.get(_DISABLED_PASSES, flags.xla_disable_hlo_passes)
    added = {_DISABLED_PASSES: ",".join(filter(None, [disabled, _BARRIER_REMOVAL]))}
    chosen = " ".join([*options, os.environ.get("XLA_FLAGS", "")])
    if not any(name in chosen for name in _SCHEDULER_OPTIONS):
        added[_SCHEDULER] = "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"
    return {**options, **added}
