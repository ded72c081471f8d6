"""A JAX primitive that is a piece of StableHLO text."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax._src.ffi import FfiEffect
from jax.experimental import io_callback
from jax.extend.core import AbstractToken, Primitive
from jax.extend.mlir import ir
from jax.interpreters import batching, mlir
from jaxlib.mlir.dialects import func

from parcomp.dialects.xla import CALLBACK
from parcomp.errors import ParcompError
from parcomp.sharding.foreign import TOKEN, foreign
from parcomp.sharding.spec import BOOL, Spec, numpy_dtype

Callback = Callable[..., Sequence[Any]]

_SHARDINGS = ("sdy.sharding", "sdy.sharding_rule", "mhlo.sharding")
_HINTS = ("sdy.sharding_constraint", "sdy.reshard")

_verbatim_p = Primitive("parcomp_verbatim")
_verbatim_p.multiple_results = True


@_verbatim_p.def_effectful_abstract_eval
def _abstract(*operands: Any, results: Any, has_effect: bool, **_: Any) -> tuple[Any, set[Any]]:
    return results, {FfiEffect()} if has_effect else set()


def abstract(spec: Spec) -> Any:
    """JAX's abstract value for any type of StableHLO's that parcomp can hold."""
    if spec.dtype == TOKEN:
        return AbstractToken()
    held = foreign(spec.dtype)
    return jax.core.ShapedArray(spec.shape, held.numpy if held else numpy_dtype(spec.dtype))


def verbatim(
    what: str,
    code: str,
    operands: Sequence[Any],
    results: Sequence[Any],
    has_effect: bool = False,
    callbacks: Sequence[Callback] = (),
) -> list[Any]:
    """Calls the `@main` of `code`. Where that is one op, the shapes may be those of pieces.

    `results` has the abstract value of each result, and errors call the code `what`. It may call
    `callbacks` by their numbers.
    """
    params = {"what": what, "code": code, "results": tuple(results), "has_effect": has_effect}
    return _verbatim_p.bind(*operands, **params, callbacks=tuple(callbacks))


def retyped(x: jax.Array, weak_type: bool = False) -> jax.Array:
    """`x` as it is and where it is. To JAX, it is then in a device's memory, and perhaps weak."""
    (same,) = verbatim("", "", [x], [jax.core.ShapedArray(x.shape, x.dtype, weak_type)])
    return same


def _unsharded(op: Any) -> Any:
    """A device's program has nothing left to partition."""
    for key in _SHARDINGS:
        if key in op.attributes:
            del op.attributes[key]
    if op.name in _HINTS:
        op.result.replace_all_uses_with(op.operands[0])
    if op.name in (*_HINTS, "sdy.mesh"):
        op.erase()
    return ir.WalkResult.ADVANCE


def _retype(main: Any, operands: Sequence[Any], results: Sequence[Any]) -> None:
    block = main.regions[0].blocks[0]
    *_, end = block.operations
    for value, type_ in zip((*block.arguments, *end.operands), (*operands, *results), strict=True):
        value.set_type(type_)
    main.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(operands, results))


def _callback_calls(module: Any) -> list[Any]:
    calls = []

    def visit(op: Any) -> Any:
        if (
            op.name == "stablehlo.custom_call"
            and op.attributes["call_target_name"].value == CALLBACK
        ):
            calls.append(op)
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    return calls


def _call_python(ctx: Any, call: Any, callbacks: Sequence[Callback]) -> None:
    """Puts JAX's own callback in the place of `call`. Each device makes it with its own arrays."""

    def aval(value: Any) -> Any:
        dtype = str(value.type.element_type)
        return abstract(Spec(tuple(value.type.shape), BOOL if dtype == "i1" else dtype))

    callback = callbacks[call.attributes["mhlo.backend_config"]["number"].value]
    taken, given = ([*map(aval, values)] for values in (call.operands, call.results))
    calling = mlir.lower_fun(partial(io_callback, lambda *xs: list(callback(*xs)), given))
    with ir.InsertionPoint(call):
        own = ctx.replace(avals_in=taken, avals_out=given, tokens_out=None)
        for old, new in zip(call.results, calling(own, *call.operands)):
            old.replace_all_uses_with(new)
    call.erase()


def _lower(
    ctx: Any, *operands: Any, what: str, code: str, results: Any, callbacks: Any, **_: Any
) -> Sequence[Any]:
    if not code:
        return operands
    context = ctx.module_context
    types = [
        mlir.token_type()
        if isinstance(aval, AbstractToken)
        else ir.RankedTensorType.get(aval.shape, mlir.dtype_to_ir_type(aval.dtype))
        for aval in results
    ]
    try:
        module = ir.Module.parse(code)
        module.operation.walk(_unsharded)
        _retype(ir.SymbolTable(module.operation)["main"], [x.type for x in operands], types)
        module.operation.verify()
    except (ir.MLIRError, KeyError, ValueError) as error:
        cause = " ".join(str(error).splitlines()[:2])
        raise ParcompError(f"XLA cannot read {what} ({cause}); fix it, or its rule") from None
    calls = _callback_calls(module) if callbacks else []
    name = mlir.merge_mlir_modules(context.module, "verbatim", module, context.symbol_table)
    for call in calls:
        _call_python(ctx, call, callbacks)
    return func.CallOp(types, ir.FlatSymbolRefAttr.get(name), list(operands)).results


def _mapped(operands: Any, dims: Any, *, what: str, code: str, results: Any, **_: Any) -> Any:
    if not code:
        return [retyped(operands[0], results[0].weak_type)], dims
    raise ParcompError(f"jax.vmap cannot map {what} in a plan; parallelize the mapped function")


mlir.register_lowering(_verbatim_p, _lower)
batching.primitive_batchers[_verbatim_p] = _mapped
