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
    platform: str = "cpu",
    **jit_options: Any,
) -> ModuleOp:
    """`fn` traced on pytrees of arrays or of `jax.ShapeDtypeStruct`.

    The module takes the leaves of the arguments that are not static, used or not, and gives the
    leaves of the result. Each is named by its path, as in `params.mlp.0`. The keywords are those
    of `jax.jit`: donated arguments are state, and `in_shardings` and `out_shardings` are pins.
    `platform` is the one that the module is to run on: `cpu`, `cuda`, `rocm` or `tpu`.
    """
    jax = extras.require("jax")
    from parcomp.importers.jax_lowering import lowered_for

    name = f"<{getattr(fn, '__name__', type(fn).__name__).strip('<>')}>"
    options = jit_options | {"keep_unused": True}
    try:
        jitted = jax.jit(
            fn, donate_argnums=donate_argnums, static_argnums=static_argnums, **options
        )
        traced = jitted.trace(*example_args)
    except (TypeError, ValueError, IndexError, NotImplementedError) as error:
        fix = "it must run under jax.jit with these arguments"
        raise ParcompError(f"JAX cannot trace the function; {fix}: {error}", name) from error
    return from_stablehlo(lowered_for(traced, platform, keeps_callbacks=False).text, name)
