"""The rewrites of `canonicalize`. Each keeps all elements, the sign of zero, and the gradient."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from parcomp.dialects.nn.base import replaced
from parcomp.dialects.nn.sources import ConstantOp
from parcomp.ir.attributes import Value, spec_of
from parcomp.ir.op import Op
from parcomp.sharding.spec import BOOL, FLOATS, ITEMSIZE, DType, numpy_dtype

_DECISIONS = ("strategy", "placement", "pending", "pending_each", "follows")
_RESHAPES = ("nn.reshape", "nn.flatten", "nn.squeeze")
_COMMUTATIVE = ("nn.add", "nn.mul", "nn.bit_and", "nn.bit_or", "nn.bit_xor")


class NewOp(NamedTuple):
    """An op to stand in another's place."""

    kind: str
    operands: tuple[Value, ...]
    attrs: dict[str, Any]


Rewrite = Value | NewOp | None
"""What an op's result is more simply; None if nothing."""


def is_decided(op: Op) -> bool:
    """Whether a pin or a plan speaks of this very op, so that it must stay."""
    return any(key in op.attributes for key in _DECISIONS)


def _producer(op: Op, *kinds: str) -> Op | None:
    """The op that makes the first operand, if it is of these kinds and `op` may skip it."""
    inner = op.inputs[0].owner
    if not isinstance(inner, Op) or inner.name not in kinds or is_decided(inner):
        return None
    # Reading its operand from another phase would keep that alive in between.
    same_time = (inner.phase, inner.attribute("scope")) == (op.phase, op.attribute("scope"))
    return inner if same_time else None


def splat_of(value: Value) -> np.ndarray | None:
    """As a scalar array, the one value of all elements of a constant."""
    if not isinstance(value.owner, ConstantOp):
        return None
    stored = np.frombuffer(value.owner.signature.attrs["value"], numpy_dtype(spec_of(value).dtype))
    return stored.reshape(()) if stored.size == 1 else None


def _stretched(x: Value, op: Op) -> Rewrite:
    """`x`, broadcast as the elementwise `op` would have."""
    shape = op.signature.spec.shape
    if spec_of(x).shape == shape:
        return x
    dims = tuple(range(len(shape) - spec_of(x).ndim, len(shape)))
    return NewOp("nn.broadcast", (x,), {"dims": dims, "shape": shape})


def _reshape(op: Op) -> Rewrite:
    (x,), shape = op.inputs, op.signature.spec.shape
    if spec_of(x).shape == shape:
        return x
    if inner := _producer(op, *_RESHAPES):
        return NewOp("nn.reshape", inner.inputs, {"shape": shape})
    return None


def _transpose(op: Op) -> Rewrite:
    (x,), perm = op.inputs, op.signature.attrs["perm"]
    if list(perm) == sorted(perm):
        return x
    if inner := _producer(op, "nn.transpose"):
        first = inner.signature.attrs["perm"]
        return NewOp("nn.transpose", inner.inputs, {"perm": tuple(first[d] for d in perm)})
    return None


def _broadcast(op: Op) -> Rewrite:
    (x,), attrs = op.inputs, op.signature.attrs
    if spec_of(x).shape == attrs["shape"]:
        return x
    if inner := _producer(op, "nn.broadcast"):
        dims = tuple(attrs["dims"][d] for d in inner.signature.attrs["dims"])
        return NewOp("nn.broadcast", inner.inputs, attrs | {"dims": dims})
    return None


def _ranges(op: Op) -> list[range]:
    attrs = op.signature.attrs
    steps = attrs["step"] or (1,) * len(attrs["start"])
    return list(map(range, attrs["start"], attrs["stop"], steps))


def _slice_of(x: Value, ranges: list[range] | tuple[range, ...]) -> NewOp:
    steps = tuple(r.step for r in ranges)
    attrs = {"start": tuple(r[0] for r in ranges), "stop": tuple(r[-1] + 1 for r in ranges)}
    return NewOp("nn.slice", (x,), attrs | {"step": steps if max(steps) > 1 else ()})


def _slice(op: Op) -> Rewrite:
    (x,), ranges = op.inputs, _ranges(op)
    if spec_of(x) == op.signature.spec:
        return x
    if not op.signature.spec.size:
        return None
    if inner := _producer(op, "nn.slice"):
        pairs = zip(_ranges(inner), ranges)
        return _slice_of(inner.inputs[0], [first[r.start : r.stop : r.step] for first, r in pairs])
    if inner := _producer(op, "nn.concat"):
        dim, start = inner.signature.attrs["dim"], 0
        taken = ranges[dim]
        for part in inner.inputs:
            end = start + spec_of(part).shape[dim]
            if start <= taken[0] and taken[-1] < end:
                within = range(taken.start - start, taken.stop - start, taken.step)
                return _slice_of(part, replaced(ranges, dim, within))
            start = end
    return None


def _unextended(op: Op) -> Rewrite:
    """Of `concat` and `pad`: if the first operand has the result's shape, nothing was added."""
    return op.inputs[0] if spec_of(op.inputs[0]) == op.signature.spec else None


def _reverse(op: Op) -> Rewrite:
    (x,), dims = op.inputs, set(op.signature.attrs["dims"])
    if all(spec_of(x).shape[d] <= 1 for d in dims):
        return x
    if inner := _producer(op, "nn.reverse"):
        dims ^= set(inner.signature.attrs["dims"])
        return NewOp("nn.reverse", inner.inputs, {"dims": tuple(sorted(dims))})
    return None


def _cast(op: Op) -> Rewrite:
    (x,), dtype = op.inputs, op.signature.spec.dtype
    wide = spec_of(x).dtype
    if wide == dtype:
        return x
    inner = _producer(op, "nn.cast")
    is_lossless = dtype in FLOATS and wide in FLOATS and ITEMSIZE[wide] > ITEMSIZE[dtype]
    if inner and is_lossless and spec_of(inner.inputs[0]).dtype == dtype:
        return inner.inputs[0]
    return None


def _involution(op: Op) -> Rewrite:
    inner = _producer(op, op.name)
    return inner.inputs[0] if inner else None


def _select(op: Op) -> Rewrite:
    condition, x, y = op.inputs
    if x is y:
        return _stretched(x, op)
    if (holds := splat_of(condition)) is not None:
        return _stretched(x if holds else y, op)
    return None


def _is_neutral(kind: str, scalar: np.ndarray, dtype: DType) -> bool:
    """Whether the op gives back its left operand when this is its right one."""
    if kind in ("nn.mul", "nn.div", "nn.pow"):
        return bool(scalar == 1)
    if kind == "nn.bit_and":
        return bool(scalar) if dtype == BOOL else bool(~scalar == 0)
    if scalar != 0:
        return False
    if dtype not in FLOATS:
        return True
    # -0.0 + 0.0 is 0.0, so only adding -0.0 or subtracting 0.0 changes nothing.
    return bool(np.signbit(scalar.astype(np.float64))) == (kind == "nn.add")


def _neutral_operand(op: Op) -> Rewrite:
    x, y = op.inputs
    orders = [(x, y), (y, x)] if op.name in _COMMUTATIVE else [(x, y)]
    for kept, other in orders:
        scalar = splat_of(other)
        if scalar is not None and _is_neutral(op.name, scalar, spec_of(kept).dtype):
            return _stretched(kept, op)
    return None


_WITH_NEUTRAL = (
    *_COMMUTATIVE,
    *("nn.sub", "nn.div", "nn.pow", "nn.shift_left", "nn.shift_right", "nn.shift_right_signed"),
)

RULES: dict[str, Callable[[Op], Rewrite]] = {
    **dict.fromkeys(_RESHAPES, _reshape),
    **dict.fromkeys(_WITH_NEUTRAL, _neutral_operand),
    "nn.transpose": _transpose,
    "nn.broadcast": _broadcast,
    "nn.slice": _slice,
    "nn.concat": _unextended,
    "nn.pad": _unextended,
    "nn.reverse": _reverse,
    "nn.cast": _cast,
    "nn.neg": _involution,
    "nn.bit_not": _involution,
    "nn.select": _select,
}
