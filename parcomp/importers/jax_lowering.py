"""The StableHLO of a traced JAX function for one platform, which need not be this machine's."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
from jax._src.callback import io_callback_p
from jax._src.interpreters.mlir import refine_polymorphic_shapes
from jax.extend import core
from jax.interpreters import mlir

from parcomp.dialects.custom import CustomOp
from parcomp.dialects.xla import CALLBACK
from parcomp.errors import ParcompError
from parcomp.ir.builder import KINDS

PLATFORMS = ("cpu", "cuda", "rocm", "tpu")

_DYNAMIC_DIM = re.compile(r"tensor<(?:\d+x)*\?x")
_GIVING_CALLBACKS = ("pure_callback", "io_callback")
_CALLBACKS = (*_GIVING_CALLBACKS, "debug_callback", "debug_print")


class Lowering(NamedTuple):
    text: str
    callbacks: Sequence[Callable[..., Any]]
    """The Python functions that the text calls by number. They take and give flat arrays."""


def equations(jaxpr: Any) -> Iterator[Any]:
    """Those of a jaxpr and of all jaxprs in it."""
    pending, seen = [jaxpr], set[int]()
    while pending:
        yield from (current := pending.pop()).eqns
        inner = [each for each in core.subjaxprs(current) if id(each) not in seen]
        seen.update(map(id, inner))
        pending += inner


def lowered_for(traced: Any, platform: str, keeps_callbacks: bool) -> Lowering:
    """JAX itself lowers a callback only for a platform that it has, and to a mere address."""
    if platform not in PLATFORMS:
        raise ParcompError(f"platform cannot be {platform!r}; use one of {', '.join(PLATFORMS)}")
    callbacks: list[Callable[..., Any]] = []
    target = CALLBACK if keeps_callbacks else f"xla_ffi_python_{platform}_callback"
    rules: dict[Any, Any] = {}
    for equation in equations(traced.jaxpr.jaxpr):
        primitive = equation.primitive
        if primitive.name in _CALLBACKS:
            rules[primitive] = partial(_callback, primitive, target, callbacks)
        elif primitive.name == "pallas_call" and _registered_name(equation.params):
            rules[primitive] = partial(_pallas_call, primitive)
        elif primitive.name == "custom_partitioning":
            rules[primitive] = _unpartitioned
    try:
        lowered = _with_rules(traced, platform, rules)
        text = lowered.as_text(debug_info=True)
        if _DYNAMIC_DIM.search(text):
            # An exported function with symbolic shapes. JAX itself resolves those as it compiles.
            module = refine_polymorphic_shapes(lowered.compiler_ir())
            text = str(module.operation.get_asm(enable_debug_info=True))
    except (TypeError, ValueError, NotImplementedError, ImportError) as error:
        fix = "jax.jit must be able to, and the cluster or `platform` chooses it"
        message = f"JAX cannot lower the function for {platform}; {fix}: {error}"
        raise ParcompError(message, f"<{traced.fun_name.strip('<>')}>") from error
    return Lowering(text, callbacks)


def lowered_to_read(traced: Any, platform: str) -> Any:
    """For a platform that JAX lacks. Its callbacks are calls without a function behind them."""
    stand_in = partial(_callback, io_callback_p, f"xla_ffi_python_{platform}_callback", [])
    return _with_rules(traced, platform, {io_callback_p: stand_in})


def _with_rules(traced: Any, platform: str, rules: dict[Any, Any]) -> Any:
    overrides: Any = tuple(rules.items()) or None
    parameters = mlir.LoweringParameters(override_lowering_rules=overrides)
    return traced.lower(lowering_platforms=(platform,), _private_parameters=parameters)


def _callback(
    primitive: Any,
    target: str,
    callbacks: list[Callable[..., Any]],
    ctx: Any,
    *operands: Any,
    **params: Any,
) -> Sequence[Any]:
    """All side effects stay in their order, so an ordered one just hands its token on."""
    gives_results = primitive.name in _GIVING_CALLBACKS
    callbacks.append(params["callback"] if gives_results else partial(primitive.impl, **params))
    if ctx.tokens_in.effects():
        ctx.set_tokens_out(ctx.tokens_in)
    call = jax.ffi.ffi_lowering(target, has_side_effect=primitive.name != "pure_callback")
    return call(ctx, *operands, what=primitive.name, number=len(callbacks) - 1)


def _registered_name(params: dict[str, Any]) -> str | None:
    name = params.get("name") or params["jaxpr"].debug_info.func_name
    return name if issubclass(KINDS.get(f"nn.{name}", object), CustomOp) else None


def _pallas_call(primitive: Any, ctx: Any, *operands: Any, **params: Any) -> Sequence[Any]:
    """A kernel that has a registered rule becomes a call of that op."""
    if (name := _registered_name(params)) is None:
        return mlir._lowerings[primitive].rule(ctx, *operands, **params)
    kind: Any = KINDS[f"nn.{name}"]
    if kind.kernel is None:
        cause = f"the Pallas kernel {name} has a grid for its whole operands"
        raise ParcompError(f"{cause}; give register_op the function that calls it as kernel=")
    return jax.ffi.ffi_lowering(name)(ctx, *operands)


def _unpartitioned(ctx: Any, *operands: Any, call: Any, **params: Any) -> Sequence[Any]:
    """What JAX makes of `custom_partitioning` on one device. XLA partitions nothing here."""
    return mlir.lower_fun(core.jaxpr_as_fun(call), multiple_results=True)(ctx, *operands)
