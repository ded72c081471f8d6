"""Imports a JAX function by way of the StableHLO that JAX lowers it to."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from parcomp.errors import ParcompError
from parcomp.importers.stablehlo import from_stablehlo
from parcomp.support import extras


def from_jax(
    fn: Callable[..., Any],
    *example_args: Any,
    donate_argnums: int | Sequence[int] = (),
    static_argnums: int | Sequence[int] = (),
    **jit_options: Any,
) -> ModuleOp:
    """`fn` traced on pytrees of arrays or of `jax.ShapeDtypeStruct`.

    The module takes the leaves of the arguments that are not static, used or not, and gives the
    leaves of the result. Each is named by its path, as in `params.mlp.0`. The keywords are those
    of `jax.jit`: donated arguments are state, and `in_shardings` and `out_shardings` are pins.
    """
    jax = extras.require("jax")
    name = f"<{getattr(fn, '__name__', type(fn).__name__).strip('<>')}>"
    options = jit_options | {"keep_unused": True}
    try:
        jitted = jax.jit(
            fn, donate_argnums=donate_argnums, static_argnums=static_argnums, **options
        )
        # For the CPU, JAX emits no kernels that only one accelerator has.
        lowered = jitted.trace(*example_args).lower(lowering_platforms=("cpu",))
    except (TypeError, ValueError, IndexError, NotImplementedError) as error:
        fix = "it must run under jax.jit with these arguments"
        raise ParcompError(f"JAX cannot trace the function; {fix}: {error}", name) from error
    return from_stablehlo(lowered.as_text(debug_info=True), name)
