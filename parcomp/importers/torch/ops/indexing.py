"""Ops that read or write by index. All of them are `nn.gather` and `nn.scatter`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from parcomp.dialects.nn.base import inverse, replaced
from parcomp.dialects.nn.indexing import take_along
from parcomp.dialects.nn.slicing import sliced
from parcomp.importers.torch.ops.table import AtenBuilder, Operand, at_least_1d, aten, axis
from parcomp.importers.torch.tensors import DATA_DEPENDENT, concrete
from parcomp.ir.attributes import Value, spec_of
from parcomp.ir.op import require
from parcomp.sharding.spec import BOOL, FLOATS, Dims, Spec

_REDUCTIONS = {"add": "sum", "mean": "sum", "multiply": "prod", "amax": "max", "amin": "min"}
_COMBINERS = {"sum": "add", "prod": "mul", "max": "maximum", "min": "minimum"}


@aten("embedding")
def embedding(
    b: AtenBuilder, table: Value, ids: Value, padding: int, by_frequency: bool, sparse: bool
) -> Value:
    require(not by_frequency, "with scale_grad_by_freq")
    rows = b.gather(table, ids, dims=(0,))
    if padding < 0:
        return rows
    padded = b.shaped(b.compare(ids, padding, test="eq"), (*spec_of(ids).shape, 1))
    return b.select(padded, b.stop_gradient(rows), rows)


@aten("embedding_bag _embedding_bag _embedding_bag_forward_only")
def embedding_bag(
    b: AtenBuilder,
    table: Value,
    ids: Value,
    offsets: Value,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: Value | None,
    last_offset_ends: bool,
    padding: int | None = None,
) -> list[Value | None]:
    count = spec_of(ids).size
    rows = embedding(b, table, ids, -1, by_frequency, sparse)
    if weights:
        rows = b.mul(rows, b.shaped(weights, (count, 1)))
    starts = b.scatter(b.full(spec_of(offsets).shape, 1, "i32"), offsets, dims=(0,), shape=(count,))
    bags = b.sub(b.cumulative(starts, dim=0), 1)
    if padding is not None and padding >= 0:
        bags = b.select(b.compare(ids, padding, test="eq"), -1, bags)
    reduce = ("sum", "mean", "amax")[mode]
    pooled = _reduced_into(b, b.filled(b.out, 0), rows, [bags], {"dims": (0,)}, reduce, False)
    return [pooled, None, None, None]


@aten("one_hot")
def one_hot(b: AtenBuilder, x: Value, classes: int) -> Value:
    return b.one_hot(x, b.typed(1), b.typed(0), depth=b.out.shape[-1])


@aten("index_select")
def index_select(b: AtenBuilder, x: Value, dim: int, index: Value) -> Value:
    gathered = b.gather(at_least_1d(b, x), at_least_1d(b, index), dims=(axis(x, dim),))
    return b.moved(gathered, 0, axis(x, dim))


def _cropped(b: AtenBuilder, x: Value, shape: Dims) -> Value:
    for d, size in enumerate(shape):
        x = sliced(b, x, d, 0, size)
    return x


@aten("gather")
def gather(b: AtenBuilder, x: Value, dim: int, index: Value, sparse_grad: bool) -> Value:
    x, index = at_least_1d(b, x), at_least_1d(b, index)
    dim = axis(x, dim)
    x = _cropped(b, x, replaced(spec_of(index).shape, dim, spec_of(x).shape[dim]))
    return take_along(b, x, index, dim)


def _is_mask(index: Value | None) -> bool:
    return index is not None and spec_of(index).dtype in (BOOL, "ui8")


def _advanced(
    b: AtenBuilder, x: Value, indices: Sequence[Value | None]
) -> tuple[list[Value], Dims, Dims, int]:
    """The indices from zero up, their dims, their common shape, and where it goes in the result."""
    require(not any(map(_is_mask, indices)), DATA_DEPENDENT)
    given = {d: b.to(index, "i64") for d, index in enumerate(indices) if index}
    dims, shape = tuple(given), spec_of(x).shape
    wrapped = [
        b.select(b.compare(i, 0, test="lt"), b.add(i, shape[d]), i) for d, i in given.items()
    ]
    points = np.broadcast_shapes(*(spec_of(index).shape for index in wrapped))
    return wrapped, dims, points, dims[0] if dims[-1] - dims[0] < len(dims) else 0


@aten("index _unsafe_index")
def index(b: AtenBuilder, x: Value, indices: Sequence[Value | None]) -> Value:
    wrapped, dims, points, position = _advanced(b, x, indices)
    return b.moved(b.gather(x, *wrapped, dims=dims), 0, position, len(points))


def _row_major(b: AtenBuilder, shape: Dims, dims: Sequence[int]) -> Value:
    """Numbers the positions in `dims`, in a tensor of `shape`."""
    number = b.scalar(0, "i64")
    for d in dims:
        number = b.add(b.mul(number, shape[d]), b.positions(shape, d, "i64"))
    return b.expanded(number, shape)


def _addressed(x: Value, indices: Sequence[Value], where: dict[str, Any]) -> tuple[Dims, Dims]:
    """The shape of `x` with size 1 in the dims that no index addresses, and that of the points."""
    dims = {*where["dims"], *(d for d, _ in where.get("batch", ()))}
    thin = tuple(size if d in dims else 1 for d, size in enumerate(spec_of(x).shape))
    points = np.broadcast_shapes(*(spec_of(index).shape for index in indices))
    return thin, points + (1,) * (len(thin) - len(dims))


def _written_into(
    b: AtenBuilder, x: Value, updates: Value, indices: Sequence[Value], where: dict[str, Any]
) -> Value:
    """`x` with `updates` in place. Of several for one element, the last stays."""
    thin, points = _addressed(x, indices, where)
    batch = [d for _, d in where.get("batch", ())]
    turn = _row_major(b, points, [d for d, n in enumerate(points) if n != 1 and d not in batch])
    last = b.scatter(turn, *indices, reduce="max", shape=thin, **where)
    if spec_of(updates).ndim:
        stays = b.compare(b.gather(last, *indices, **where), turn, test="eq")
        kept, reduce = b.select(stays, updates, 0), b.summable(x)
        updates = b.scatter(kept, *indices, reduce=reduce, shape=spec_of(x).shape, **where)
    return b.select(b.compare(last, 0, test="ge"), updates, x)


def _reduced_into(
    b: AtenBuilder,
    x: Value,
    updates: Value,
    indices: Sequence[Value],
    where: dict[str, Any],
    how: str,
    include_self: bool = True,
) -> Value:
    shape, dtype = spec_of(x)
    reduce = _REDUCTIONS.get(how, how)
    if dtype == BOOL:
        reduce = {"sum": "max", "prod": "min"}.get(reduce, reduce)
    thin, points = _addressed(x, indices, where)
    hits = b.scatter(b.full(points, 1, "i32"), *indices, shape=thin, **where)
    result = b.scatter(updates, *indices, reduce=reduce, shape=shape, **where)
    if include_self:
        result = getattr(b, _COMBINERS[reduce])(x, result)
    if how == "mean":
        count = b.to(b.add(hits, 1) if include_self else b.maximum(hits, 1), dtype)
        result = (b.div if dtype in FLOATS else b.floor_div)(result, count)
    return result if include_self else b.select(b.compare(hits, 0, test="gt"), result, x)


@aten("index_put _unsafe_index_put")
def index_put(
    b: AtenBuilder, x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool
) -> Value:
    shape, dtype = spec_of(x)
    *skipped, last = indices
    if last and _is_mask(last) and not any(skipped):
        return _masked_put(b, x, len(skipped), b.to(last, BOOL), b.to(values, dtype), accumulate)
    wrapped, dims, points, position = _advanced(b, x, indices)
    rest = tuple(size for d, size in enumerate(shape) if d not in dims)
    if not accumulate and spec_of(values).size == 1:
        return _written_into(b, x, b.shaped(b.to(values, dtype), ()), wrapped, {"dims": dims})
    values = b.cast_like(values, Spec(rest[:position] + points + rest[position:], dtype))
    updates = b.moved(values, position, 0, len(points))
    if accumulate:
        return _reduced_into(b, x, updates, wrapped, {"dims": dims}, "sum")
    return _written_into(b, x, updates, wrapped, {"dims": dims})


def _ranks(b: AtenBuilder, mask: Value) -> Value:
    """For each true element, how many come before it in row-major order."""
    shape = spec_of(mask).shape
    counts = b.cumulative(b.shaped(b.to(mask, "i32"), (math.prod(shape),)), dim=0)
    return b.shaped(b.sub(counts, 1), shape)


def _masked_put(
    b: AtenBuilder, x: Value, first: int, mask: Value, values: Value, accumulate: bool
) -> Value:
    """`x[..., mask] = values`, where the mask starts at dim `first`."""
    masked, after = spec_of(mask).shape, spec_of(x).ndim - first - spec_of(mask).ndim
    given = spec_of(values).shape
    if (dim := len(given) - after - 1) >= 0 and given[dim] != 1:
        values = b.moved(b.gather(values, _ranks(b, mask), dims=(dim,)), 0, dim, len(masked))
    elif dim >= 0:
        values = b.shaped(values, given[:dim] + (1,) * len(masked) + given[dim + 1 :])
    if accumulate:
        values = getattr(b, _COMBINERS[b.summable(x)])(x, values)
    return b.select(b.shaped(mask, masked + (1,) * after), values, x)


@aten("masked_scatter")
def masked_scatter(b: AtenBuilder, x: Value, mask: Value, source: Value) -> Value:
    mask, source = b.expanded(mask, b.out.shape), b.shaped(source, (spec_of(source).size,))
    return b.select(mask, b.gather(source, _ranks(b, mask), dims=(0,)), x)


@aten("scatter scatter_reduce")
def scatter(
    b: AtenBuilder,
    x: Value,
    dim: int,
    index: Value,
    source: Operand,
    reduce: str | None = None,
    include_self: bool = True,
) -> Value:
    x, index, updates = at_least_1d(b, x), at_least_1d(b, index), b.typed(source)
    dim, shape, points = axis(x, dim), spec_of(x).shape, spec_of(index).shape
    if not math.prod(points):
        return x
    if spec_of(updates).ndim:
        updates = _cropped(b, updates, points)
    elif reduce:
        updates = b.expanded(updates, points)
    # Where the index is shorter than `x`, positions stand in for the batch dims.
    batch = tuple((d, d) for d in range(len(shape)) if d != dim and points[d] == shape[d])
    dims = tuple(d for d in range(len(shape)) if (d, d) not in batch)
    indices = [index if d == dim else b.positions(points, d, spec_of(index).dtype) for d in dims]
    where = {"dims": dims, "batch": batch}
    if reduce:
        return _reduced_into(b, x, updates, indices, where, reduce, include_self)
    return _written_into(b, x, updates, indices, where)


@aten("scatter_add")
def scatter_add(b: AtenBuilder, x: Value, dim: int, index: Value, source: Value) -> Value:
    return scatter(b, x, dim, index, source, "sum")


@aten("diagonal_scatter")
def diagonal_scatter(
    b: AtenBuilder, x: Value, line: Value, offset: int, first: int, second: int
) -> Value:
    steps, ndim = b.positions(spec_of(line).shape[-1:], 0), spec_of(line).ndim
    indices = b.add(steps, max(-offset, 0)), b.add(steps, max(offset, 0))
    where = {"dims": (axis(x, first), axis(x, second))}
    return _written_into(b, x, b.moved(b.typed(line), ndim - 1, 0), indices, where)


def _in_memory_order(
    b: AtenBuilder, x: Value, shape: Dims, strides: Dims, offset: int | None
) -> tuple[list[int], Value, Value]:
    """The order of the dims in memory, `x` flat in that order, and a view's index into it."""
    example = b.examples[0]
    order = sorted(range(example.ndim), key=lambda d: -concrete(example.stride(d)))
    start = 0 if offset is None else offset - concrete(example.storage_offset())
    end = start + sum((size - 1) * stride for size, stride in zip(shape, strides))
    inside = start >= 0 and end < spec_of(x).size and example.permute(order).is_contiguous()
    require(inside, "it reaches memory outside its operand")
    index = b.scalar(start, "i64")
    for d, stride in enumerate(strides):
        index = b.add(index, b.mul(b.positions(shape, d, "i64"), stride))
    return order, b.shaped(b.permuted(x, order), (spec_of(x).size,)), index


@aten("as_strided as_strided_copy")
def as_strided(b: AtenBuilder, x: Value, shape: Dims, strides: Dims, offset: int | None) -> Value:
    _, flat, index = _in_memory_order(b, x, shape, strides, offset)
    dense = all(n == 1 or strides[d] == math.prod(shape[d + 1 :]) for d, n in enumerate(shape))
    if dense and b.out.size == spec_of(x).size:
        return b.shaped(flat, shape)
    return b.gather(flat, index, dims=(0,))


@aten("as_strided_scatter")
def as_strided_scatter(b: AtenBuilder, x: Value, part: Value, *view: Any) -> Value:
    order, flat, index = _in_memory_order(b, x, *view)
    written = _written_into(b, flat, b.typed(part), [index], {"dims": (0,)})
    return b.permuted(b.shaped(written, [b.out.shape[d] for d in order]), inverse(order))


@aten("histc")
def histc(b: AtenBuilder, x: Value, bins: int, low: float, high: float) -> Value:
    require(low != high, "without min and max")
    x = b.to(x, "f64" if spec_of(x).dtype == "f64" else "f32")
    inside = b.bit_and(b.compare(x, low, test="ge"), b.compare(x, high, test="le"))
    slot = b.minimum(b.to(b.div(b.mul(b.sub(x, low), bins), high - low), "i32"), bins - 1)
    return b.scatter(b.to(inside, "i32"), slot, dims=(0,), shape=(bins,))
