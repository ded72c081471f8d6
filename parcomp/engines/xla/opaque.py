"""The ops that parcomp does not look into: StableHLO, callbacks, and the user's kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.experimental import io_callback

from parcomp.dialects.custom import own_attributes
from parcomp.dialects.xla import CALLBACK
from parcomp.engines.xla.collectives import Collectives
from parcomp.engines.xla.ops import cast, zeros
from parcomp.engines.xla.packing import joined, split
from parcomp.engines.xla.verbatim import Callback, abstract, verbatim
from parcomp.errors import ParcompError
from parcomp.ir.op import Signature
from parcomp.sharding.foreign import TOKEN, foreign
from parcomp.sharding.spec import Spec


def _grouped(types: Sequence[str], parts: Sequence[Any]) -> list[tuple[Spec, Sequence[Any]]]:
    """For each of the code's own values, its type and its parts."""
    groups, at = [], 0
    for dtype in types:
        held = foreign(dtype)
        count = 0 if dtype == TOKEN else len(held.parts) if held else 1
        groups.append((Spec(parts[at].shape if count else (), dtype), parts[at : at + count]))
        at += count
    return groups


def _in_own_types(
    signature: Signature, operands: Sequence[Array], run: Callable[..., Sequence[Any]]
) -> list[Array]:
    """`run(values, abstract results)` between the parts of the operands and of the results."""
    specs = signature.specs[: -1 if signature.attrs["once"] else None]
    if not (types := signature.attrs["types"]):
        return list(run(operands, list(map(abstract, specs))))
    taken, given = (side.split() for side in types.split("->"))
    values = [
        joined(parts, abstract(spec).dtype) if parts else lax.create_token()
        for spec, parts in _grouped(taken, operands)
    ]
    results = run(values, [abstract(spec) for spec, _ in _grouped(given, specs)])
    return [part for x, dtype in zip(results, given) if dtype != TOKEN for part in split(x)]


def run_opaque(
    collectives: Collectives,
    callbacks: Sequence[Callback],
    signature: Signature,
    operands: Sequence[Array],
) -> Sequence[Array]:
    what, code, mesh = (signature.attrs[key] for key in ("what", "code", "mesh"))
    if mesh and np.prod(mesh) != collectives.devices:
        cause = f"{what} is written for {np.prod(mesh)} devices, not {collectives.devices}"
        raise ParcompError(f"{cause}; plan for as many as its mesh has")
    if not signature.attrs["once"]:
        taken = operands if "%a0" in code else ()
        return _in_own_types(signature, taken, partial(verbatim, what, code))
    *operands, token, holds = operands
    errors: list[Exception] = []
    if code and (callbacks or f"@{CALLBACK}(" not in code):
        effect = partial(_run_code, signature, operands, token, callbacks)
    elif 0 <= signature.attrs["callback"] < len(callbacks):
        callback = callbacks[signature.attrs["callback"]]
        effect = partial(_call_back, callback, errors, signature, operands, token)
    else:
        cause = f"{what} calls a Python function, which a module does not hold"
        raise ParcompError(f"{cause}; run the JAX function with parcomp.jax.parallelize")
    runs = holds if mesh else holds & (collectives.rank == 0)
    results = lax.cond(runs, effect, lambda: list(map(zeros, signature.specs)))
    if mesh:
        return results
    *results, token = (_from_first_device(collectives, x) for x in results)
    if code:
        return [*results, token]

    def fail(token: Array) -> Array:
        raise errors[-1] if errors else RuntimeError(f"{what} failed on the first device")

    # All devices must fail together, or the others would wait in their next collective.
    failing = partial(io_callback, fail, jax.typeof(token))
    return lax.optimization_barrier([*results, lax.cond(token != 0, failing, lambda x: x, token)])


def _run_code(
    signature: Signature, operands: Sequence[Array], token: Array, callbacks: Sequence[Callback]
) -> list[Array]:
    """Barriers put it after the last side effect, and the next one after its results."""
    operands, token = lax.optimization_barrier((operands, token))
    run = partial(
        verbatim,
        signature.attrs["what"],
        signature.attrs["code"],
        has_effect=True,
        callbacks=callbacks,
    )
    return lax.optimization_barrier([*_in_own_types(signature, operands, run), token])


def _call_back(
    callback: Callback,
    errors: list[Exception],
    signature: Signature,
    operands: Sequence[Array],
    token: Array,
) -> list[Array]:
    """The token passes through the host, which keeps callbacks in order. It is 1 after an error."""
    tokens = [token]

    def run(values: Sequence[Array], avals: Sequence[Any]) -> Sequence[Array]:
        def on_host(token: Array, *values: Array) -> tuple[Any, list[Any]]:
            try:
                return token, _checked(callback(*values), avals)
            except Exception as error:
                errors[:] = [error]
                return np.int32(1), [np.zeros(aval.shape, aval.dtype) for aval in avals]

        shapes = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals]
        tokens[0], results = io_callback(on_host, (jax.typeof(token), shapes), token, *values)
        return results

    return [*_in_own_types(signature, operands, run), tokens[0]]


def _checked(results: Sequence[Any], avals: Sequence[Any]) -> list[np.ndarray]:
    arrays = list(map(np.asarray, results))
    found = [(x.shape, jax.dtypes.canonicalize_dtype(x.dtype)) for x in arrays]
    if found != (wanted := [(aval.shape, aval.dtype) for aval in avals]):
        raise ParcompError(f"a callback gave {found}, and was declared to give {wanted}; fix one")
    return arrays


def _from_first_device(collectives: Collectives, x: Array) -> Array:
    """The others hold zeros. Summed as integers, the bits of `-0.0` and of NaN survive."""
    if x.dtype == bool:
        return lax.psum(cast(x, "ui8"), collectives.names) != 0
    bits = lax.bitcast_convert_type(x, f"uint{8 * x.dtype.itemsize}")
    return lax.bitcast_convert_type(lax.psum(bits, collectives.names), x.dtype)


def run_annotation(signature: Signature, x: Array) -> Array:
    what, code = signature.attrs["what"], signature.attrs["code"]
    return verbatim(what, code, [x], [abstract(signature.spec)])[0]


def run_kernel(signature: Signature, operands: Sequence[Array]) -> Sequence[Array] | None:
    """A registered op by its `kernel`, or else as the custom call that it came from."""
    kind: Any = signature.kind
    avals = list(map(abstract, signature.specs))
    if kind.kernel is None:
        code = signature.attrs.get("custom_call")
        return verbatim(kind.name, code, operands, avals) if code else None
    results = jax.tree.leaves(kind.kernel(*operands, **own_attributes(signature.attrs)))
    if [(x.shape, x.dtype) for x in results] != [(aval.shape, aval.dtype) for aval in avals]:
        found, wanted = (", ".join(map(str, side)) for side in (map(jax.typeof, results), avals))
        raise ParcompError(f"{kind.name}: kernel gives ({found}), and the rule ({wanted}); fix one")
    return results
