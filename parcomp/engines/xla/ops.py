"""Each `nn` op that has no decomposition, in `jax.lax`.

An entry takes the result's spec, the operands and the attributes. Its result is never empty, and
is cast to the spec's dtype afterwards.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from parcomp.dialects.nn.windows import Window, windows
from parcomp.engines.xla.experts import grouped_matmul, grouped_outer
from parcomp.engines.xla.precision import lax_precision
from parcomp.sharding.spec import (
    DTYPE_NAMED,
    FLOATS,
    Dims,
    DType,
    Pairs,
    Spec,
    identity,
    numpy_dtype,
)

Kernel = Callable[..., Array]

_COMBINE = {"sum": lax.add, "prod": lax.mul, "max": lax.max, "min": lax.min}
_RUNNING = {"sum": lax.cumsum, "prod": lax.cumprod, "max": lax.cummax, "min": lax.cummin}
_SCATTER: dict[str, Kernel] = {
    "sum": lax.scatter_add,
    "prod": lax.scatter_mul,
    "max": lax.scatter_max,
    "min": lax.scatter_min,
}


def is_float(x: Array) -> bool:
    return DTYPE_NAMED[x.dtype.name] in FLOATS


def cast(x: Array, dtype: DType) -> Array:
    return lax.convert_element_type(x, numpy_dtype(dtype))


def zeros(spec: Spec) -> Array:
    return lax.full(spec.shape, 0, numpy_dtype(spec.dtype))


def widened(x: Array) -> Array:
    """`x` in a type to accumulate in: 16-bit floats round only once, and booleans are numbers."""
    if x.dtype == bool:
        return cast(x, "ui8")
    return cast(x, "f32") if is_float(x) and x.dtype.itemsize == 2 else x


def _identity(reduce: str, x: Array) -> np.ndarray:
    return np.array(identity(reduce, DTYPE_NAMED[x.dtype.name]), x.dtype)


def _index_dtype(size: int) -> np.dtype[Any]:
    return numpy_dtype("i32" if size < 1 << 31 else "i64")


def _pointwise(function: Kernel) -> Kernel:
    return lambda out, *xs: function(*(jnp.broadcast_to(x, out.shape) for x in xs))


def _floor_div(x: Array, y: Array) -> Array:
    if not is_float(x):
        return lax.select(y == 0, lax.full_like(x, 0), jnp.floor_divide(x, y))
    # XLA would multiply by the reciprocal of a constant or broadcast, and 49 // 49 would be 0.
    x, y = widened(x), widened(y)
    return lax.floor(lax.div(x, lax.select(lax.ne(x, x), x, y)))


def _pow(x: Array, y: Array) -> Array:
    if is_float(x):
        return lax.pow(x, y)

    def square_and_multiply(_: Any, state: tuple[Array, ...]) -> tuple[Array, ...]:
        total, base, rest = state
        return lax.select(rest & 1 == 1, total * base, total), base * base, rest >> 1

    start = lax.full_like(x, 1), x, y
    total, _, _ = lax.fori_loop(0, 8 * x.dtype.itemsize, square_and_multiply, start)
    return lax.select((y < 0) & (jnp.abs(x) != 1), lax.full_like(x, 0), total)


def _extreme(reduce: str, x: Array, y: Array) -> Array:
    if not is_float(x):
        return _COMBINE[reduce](x, y)
    # Fused into a long sum, XLA's own maximum and minimum lose NaN on CPU.
    return lax.select((x > y if reduce == "max" else x < y) | (x != x), x, y)


def _compare(out: Spec, x: Array, y: Array, *, test: str) -> Array:
    return _pointwise(getattr(lax, test))(out, x, y)


def _constant(out: Spec, *, value: bytes, shape: Dims, dtype: DType) -> Array:
    array = np.frombuffer(value, numpy_dtype(dtype))
    return lax.broadcast(array[0], shape) if array.size == 1 else lax.reshape(array, shape)


def _iota(out: Spec, *, dim: int, shape: Dims, dtype: DType) -> Array:
    return lax.broadcasted_iota(_index_dtype(shape[dim]), shape, dim)


def _dot(
    out: Spec, x: Array, y: Array, *, batch: Pairs, contract: Pairs, dtype: DType, precision: str
) -> Array:
    if numpy_dtype(dtype).itemsize < x.dtype.itemsize and is_float(x):
        x, y = (cast(side, "f32") for side in (x, y))
    elif not is_float(x) or dtype == "f64":
        x, y = (cast(side, dtype) for side in (x, y))
    # GPUs sum 16-bit products in f32 anyway, but a CPU does so for f16 only when asked.
    total = "f32" if dtype == "f16" or (dtype == "bf16" and x.dtype.name != "bfloat16") else dtype
    sides: Any = [
        [[pair[side] for pair in pairs] for side in (0, 1)] for pairs in (contract, batch)
    ]
    return lax.dot_general(
        x, y, sides, lax_precision(precision), preferred_element_type=numpy_dtype(total)
    )


def _padded(x: Array, slides: Sequence[Window], fill: np.ndarray) -> Array:
    """`x` with its last dims spread and padded. A cut may reach into the far side's padding."""
    lead = x.ndim - len(slides)
    grown = [(max(w.low, 0), max(w.high, 0), w.spread - 1) for w in slides]
    cut = [(min(w.low, 0), min(w.high, 0), 0) for w in slides]
    for config in (grown, cut):
        if any(map(any, config)):
            x = lax.pad(x, fill, [(0, 0, 0)] * lead + config)
    return x


def _conv(out: Spec, x: Array, w: Array, *, groups: int, precision: str, **attrs: Any) -> Array:
    if not x.size:
        return zeros(out)
    slides = windows(x.shape[2:], w.shape[2:], **attrs)
    if any(min(s.low, s.high) < 0 for s in slides):
        x = _padded(x, slides, _identity("sum", x))
        slides = [s._replace(low=0, high=0, spread=1) for s in slides]
    return lax.conv_general_dilated(
        x,
        w,
        window_strides=[s.stride for s in slides],
        padding=[(s.low, s.high) for s in slides],
        lhs_dilation=[s.spread for s in slides],
        rhs_dilation=[s.dilation for s in slides],
        feature_group_count=groups,
        precision=lax_precision(precision),
        preferred_element_type=np.float32 if out.dtype == "f16" else None,
    )


def _slide(operands: Any, fills: Any, combine: Any, slides: Sequence[Window]) -> Any:
    taps, strides, dilation = (
        [getattr(w, f) for w in slides] for f in ("taps", "stride", "dilation")
    )
    return lax.reduce_window(operands, fills, combine, taps, strides, "VALID", None, dilation)


def _reduce_window(out: Spec, x: Array, *, reduce: str, window: Dims, **attrs: Any) -> Array:
    if reduce in ("max", "min") and is_float(x):
        slid = partial(_reduce_window, out, reduce=reduce, window=window, **attrs)
        return keeping_nan(slid, x, reduce)
    slides, wide = windows(x.shape, window, **attrs), widened(x)
    padded = _padded(wide, slides, _identity(reduce, wide))
    return _slide(padded, _identity(reduce, wide), _COMBINE[reduce], slides)


def _window_gradient(
    out: Spec, x: Array, g: Array, *, reduce: str, window: Dims, **attrs: Any
) -> Array:
    if not g.size:
        return zeros(out)
    slides, beats = windows(x.shape, window, **attrs), lax.gt if reduce == "max" else lax.lt

    def first_extreme(left: Any, right: Any) -> tuple[Array, Array]:
        (a, i), (b, j) = left, right
        tied = (a == b) | ((a != a) & (b != b))
        keeps = lax.select(tied, i < j, beats(a, b) | (a != a))
        return lax.select(keeps, a, b), lax.select(keeps, i, j)

    # Padding lies at a position past the end, so it loses every tie and its share is dropped.
    x, g = widened(x), widened(g)
    fills = _identity(reduce, x), np.array(x.size, _index_dtype(x.size))
    positions = lax.iota(fills[1].dtype, x.size).reshape(x.shape)
    padded = tuple(_padded(side, slides, fill) for side, fill in zip((x, positions), fills))
    _, chosen = _slide(padded, fills, first_extreme, slides)
    return jnp.zeros(x.size, g.dtype).at[chosen].add(g, mode="drop").reshape(x.shape)


def keeping_nan(extreme: Kernel, x: Array, reduce: str) -> Array:
    """`extreme(x)`, taken on integers of the same order in which NaN wins.

    XLA's collectives and long reductions lose NaN in a maximum or minimum of floats.
    """

    def flip_negatives(bits: Array) -> Array:
        return lax.select(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)

    bits = lax.bitcast_convert_type(x, f"int{8 * x.dtype.itemsize}")
    winner = lax.full_like(bits, getattr(np.iinfo(bits.dtype), reduce))
    keys = extreme(lax.select(x != x, winner, flip_negatives(bits)))
    found = lax.bitcast_convert_type(flip_negatives(keys), x.dtype)
    of_nothing = keys == _identity(reduce, keys)
    return lax.select(of_nothing, lax.full_like(found, _identity(reduce, x)), found)


def reduced(x: Array, reduce: str, axes: Dims) -> Array:
    if reduce in ("max", "min") and is_float(x):
        return keeping_nan(lambda keys: reduced(keys, reduce, axes), x, reduce)
    wide = widened(x)
    return lax.reduce(wide, _identity(reduce, wide), _COMBINE[reduce], axes).astype(x.dtype)


def _reduce(reduce: str, out: Spec, x: Array, *, axes: Dims, keep_dims: bool) -> Array:
    return lax.reshape(reduced(x, reduce, axes), out.shape)


def _cumulative(out: Spec, x: Array, *, dim: int, reduce: str, reverse: bool) -> Array:
    if reduce in ("max", "min") and is_float(x):
        return keeping_nan(lambda keys: _RUNNING[reduce](keys, dim, reverse), x, reduce)
    return _RUNNING[reduce](widened(x), dim, reverse)


def _argsort(out: Spec, x: Array, *, dim: int, descending: bool) -> Array:
    operands = x, lax.broadcasted_iota(np.int32, x.shape, dim)
    flipped = (dim,) if descending else ()
    _, order = lax.sort([lax.rev(side, flipped) for side in operands], dim, is_stable=True)
    return lax.rev(order, flipped)


def _addressing(
    shape: Dims, indices: Sequence[Array], dims: Dims, batch: Pairs
) -> tuple[Array, tuple[Dims, ...]]:
    """The stacked indices, and the dimension numbers that gather and scatter share."""
    points = np.broadcast_shapes(*(index.shape for index in indices))
    # Just outside is as far outside as any, and survives XLA's narrowing of indices.
    near = [jnp.clip(i, -1, min(shape[d], np.iinfo(i.dtype).max)) for i, d in zip(indices, dims)]
    stacked = jnp.stack([jnp.broadcast_to(index, points) for index in near], -1)
    rest = range(len(points), len(points) + len(shape) - len(dims) - len(batch))
    ties = (tuple(pair[side] for pair in sorted(batch)) for side in (0, 1))
    return stacked, (tuple(rest), tuple(sorted(dims)), dims, *ties)


def _gather(out: Spec, table: Array, *indices: Array, dims: Dims, batch: Pairs) -> Array:
    if not table.size:
        return zeros(out)
    stacked, numbers = _addressing(table.shape, indices, dims, batch)
    sizes = [1 if d in dims or d in dict(batch) else n for d, n in enumerate(table.shape)]
    spelled = lax.GatherDimensionNumbers(*numbers)
    return lax.gather(table, stacked, spelled, sizes, mode="fill", fill_value=0)


def _scatter(
    out: Spec, updates: Array, *indices: Array, dims: Dims, batch: Pairs, reduce: str, shape: Dims
) -> Array:
    wide = widened(updates)
    table = lax.broadcast(_identity(reduce, wide), shape)
    if not updates.size:
        return table
    stacked, numbers = _addressing(shape, indices, dims, batch)
    spelled = lax.ScatterDimensionNumbers(*numbers)
    return _SCATTER[reduce](table, stacked, wide, spelled, mode="drop")


def _pad(out: Spec, x: Array, fill: Array, *, low: Dims, high: Dims, interior: Dims) -> Array:
    return lax.pad(x, fill, list(zip(low, high, interior or (0,) * x.ndim)))


def _corner(whole: Dims, dims: Dims, starts: Sequence[Array]) -> list[Any]:
    """Starts for every dim in one dtype. XLA then moves the box inside."""
    dtype = _index_dtype(max(whole, default=0))
    corner: list[Any] = [np.zeros((), dtype)] * len(whole)
    for d, start in zip(dims, starts):
        corner[d] = jnp.clip(start, 0, min(whole[d], np.iinfo(start.dtype).max)).astype(dtype)
    return corner


def _dynamic_slice(out: Spec, x: Array, *starts: Array, dims: Dims, sizes: Dims) -> Array:
    corner = _corner(x.shape, dims, starts)
    return lax.dynamic_slice(x, corner, out.shape, allow_negative_indices=False)


def _dynamic_update(out: Spec, x: Array, update: Array, *starts: Array, dims: Dims) -> Array:
    corner = _corner(x.shape, dims, starts)
    return lax.dynamic_update_slice(x, update, corner, allow_negative_indices=False)


_SAME_NAME = """add sub mul div rem atan2 shift_left neg sign floor ceil exp expm1 log log1p sqrt
    rsqrt sin cos tanh erf erfc erf_inv select stop_gradient"""

_POINTWISE: dict[str, Kernel] = {name: getattr(lax, name) for name in _SAME_NAME.split()} | {
    "abs": lambda x: x if x.dtype.kind == "u" else lax.abs(x),
    "round": partial(lax.round, rounding_method=lax.RoundingMethod.TO_NEAREST_EVEN),
    "sigmoid": lambda x: lax.logistic(widened(x)),
    "floor_div": _floor_div,
    "pow": _pow,
    "maximum": partial(_extreme, "max"),
    "minimum": partial(_extreme, "min"),
    "bit_not": lax.bitwise_not,
    "bit_and": lax.bitwise_and,
    "bit_or": lax.bitwise_or,
    "bit_xor": lax.bitwise_xor,
    "shift_right": lax.shift_right_logical,
    "shift_right_signed": lax.shift_right_arithmetic,
}

KERNELS: dict[str, Kernel] = {
    **{f"nn.{name}": _pointwise(function) for name, function in _POINTWISE.items()},
    **{f"nn.reduce_{reduce}": partial(_reduce, reduce) for reduce in _COMBINE},
    "nn.compare": _compare,
    "nn.cast": lambda out, x, dtype: x,
    "nn.bitcast": lambda out, x, dtype: lax.bitcast_convert_type(x, numpy_dtype(dtype)),
    "nn.constant": _constant,
    "nn.iota": _iota,
    "nn.dot": _dot,
    "nn.conv": _conv,
    "nn.grouped_matmul": grouped_matmul,
    "nn.grouped_outer": grouped_outer,
    "nn.reduce_window": _reduce_window,
    "nn.window_gradient": _window_gradient,
    "nn.cumulative": _cumulative,
    "nn.argsort": _argsort,
    "nn.gather": _gather,
    "nn.scatter": _scatter,
    "nn.reshape": lambda out, x, shape: lax.reshape(x, shape),
    "nn.transpose": lambda out, x, perm: lax.transpose(x, perm),
    "nn.broadcast": lambda out, x, dims, shape: lax.broadcast_in_dim(x, shape, dims),
    "nn.slice": lambda out, x, start, stop, step: lax.slice(x, start, stop, step or None),
    "nn.concat": lambda out, *xs, dim: lax.concatenate(xs, dim),
    "nn.pad": _pad,
    "nn.reverse": lambda out, x, dims: lax.rev(x, dims),
    "nn.dynamic_slice": _dynamic_slice,
    "nn.dynamic_update": _dynamic_update,
}
