"""Ops that combine or order the elements along some dims."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from parcomp.dialects.nn.indexing import take_along
from parcomp.dialects.nn.reductions import restored
from parcomp.dialects.nn.slicing import sliced
from parcomp.importers.torch.ops.table import AtenBuilder, at_least_1d, aten, axis, is_float
from parcomp.ir.attributes import Value, spec_of
from parcomp.sharding.spec import BOOL, Dims

Axes = int | Dims | None


def _axes(x: Value, dims: Axes) -> Dims:
    """No dims mean all of them."""
    ndim = spec_of(x).ndim
    listed = [dims] if isinstance(dims, int) else dims or range(ndim)
    return tuple(sorted(d % ndim for d in listed)) if ndim else ()


def _reduce(kind: str, b: AtenBuilder, x: Value, dims: Axes = None, keep: bool = False) -> Value:
    if b.out.dtype == BOOL:
        kind = {"reduce_sum": "reduce_max", "reduce_prod": "reduce_min"}.get(kind, kind)
    return getattr(b, kind)(b.typed(x), axes=_axes(x, dims), keep_dims=keep)


def _logical(kind: str, b: AtenBuilder, x: Value, dims: Axes = None, keep: bool = False) -> Value:
    axes = () if dims == [] else _axes(x, dims)
    return getattr(b, kind)(b.to(x, BOOL), axes=axes, keep_dims=keep)


aten("sum")(partial(_reduce, "reduce_sum"))
aten("mean")(partial(_reduce, "reduce_mean"))
aten("prod")(partial(_reduce, "reduce_prod"))
aten("amax max.default")(partial(_reduce, "reduce_max"))
aten("amin min.default")(partial(_reduce, "reduce_min"))
aten("any")(partial(_logical, "reduce_max"))
aten("all")(partial(_logical, "reduce_min"))


def _opposite(b: AtenBuilder, x: Value) -> Value:
    """Reverses the order of the values, without overflow."""
    return b.neg(x) if is_float(x) else b.bit_not(x)


@aten("argmax")
def argmax(b: AtenBuilder, x: Value, dim: int | None, keep: bool = False) -> Value:
    if dim is None or not spec_of(x).ndim:
        x, dim = b.shaped(x, (spec_of(x).size,)), 0
    return b.argmax(x, dim=axis(x, dim), dtype="i64")


@aten("argmin")
def argmin(b: AtenBuilder, x: Value, dim: int | None, keep: bool = False) -> Value:
    return argmax(b, _opposite(b, x), dim)


def with_index(find: Any, b: AtenBuilder, x: Value, dim: int, keep: bool = False) -> list[Value]:
    """The gradient of such an extreme goes to one element, even among equals."""
    x = at_least_1d(b, x)
    dim = axis(x, dim)
    index = find(b, x, dim)
    return [take_along(b, x, restored(b, index, x, (dim,)), dim), index]


aten("max.dim")(partial(with_index, argmax))
aten("min.dim")(partial(with_index, argmin))


@aten("var_mean.correction")
def var_mean(
    b: AtenBuilder, x: Value, dims: Axes, correction: float | None, keepdim: bool
) -> list[Value]:
    x, axes = b.wide(x), _axes(x, dims)
    mean = b.reduce_mean(x, axes=axes, keep_dims=True)
    centred = b.sub(x, mean)
    count = math.prod(spec_of(x).shape[d] for d in axes) - (1 if correction is None else correction)
    total = b.reduce_sum(b.mul(centred, centred), axes=axes, keep_dims=keepdim)
    return [b.div(total, max(count, 0)), mean]


@aten("var.correction")
def var(b: AtenBuilder, x: Value, dims: Axes, correction: float | None, keepdim: bool) -> Value:
    return var_mean(b, x, dims, correction, keepdim)[0]


def _root(b: AtenBuilder, x: Value, degree: float) -> Value:
    """With a gradient of zero at zero, as PyTorch's norms and deviations have."""
    zero = b.compare(x, 0, test="eq")
    safe = b.select(zero, 1, x)
    root = b.sqrt(safe) if degree == 2 else b.pow(safe, 1 / degree)
    return b.select(zero, 0 if degree > 0 else math.inf, root)


@aten("std.correction")
def std(b: AtenBuilder, x: Value, dims: Axes, correction: float | None, keepdim: bool) -> Value:
    return _root(b, var(b, x, dims, correction, keepdim), 2)


@aten("linalg_vector_norm")
def vector_norm(b: AtenBuilder, x: Value, order: float, dims: Axes, keep: bool) -> Value:
    x, over = b.wide(x), {"axes": _axes(x, dims), "keep_dims": keep}
    if math.isinf(order):
        return (b.reduce_max if order > 0 else b.reduce_min)(b.abs(x), **over)
    if order == 0:
        return b.reduce_sum(b.wide(b.to(x, BOOL)), **over)
    if order == 1:
        return b.reduce_sum(b.abs(x), **over)
    powers = b.mul(x, x) if order == 2 else b.pow(b.abs(x), order)
    return _root(b, b.reduce_sum(powers, **over), order)


@aten("cdist _cdist_forward")
def distances(b: AtenBuilder, x: Value, y: Value, order: float, mode: int | None) -> Value:
    (*xs, width), (*ys, rows, _) = spec_of(x).shape, spec_of(y).shape
    if order != 2 or mode == 2 or (mode != 1 and max(xs[-1], rows) <= 25):
        gaps = b.sub(b.shaped(x, (*xs, 1, width)), b.shaped(y, (*ys, 1, rows, width)))
        return vector_norm(b, gaps, order, -1, False)
    # Many Euclidean distances come from one matrix product, as they do in PyTorch.
    own = b.reduce_sum(b.mul(x, x), axes=(len(xs),), keep_dims=True)
    other = b.shaped(b.reduce_sum(b.mul(y, y), axes=(len(ys) + 1,)), (*ys, 1, rows))
    squares = b.sub(b.add(own, other), b.mul(b.matmul(x, y, transpose_b=True), 2))
    return _root(b, b.relu(squares), 2)


@aten("logsumexp")
def logsumexp(b: AtenBuilder, x: Value, dims: Axes, keep: bool) -> Value:
    x, over = b.wide(x), {"axes": _axes(x, dims), "keep_dims": True}
    top = b.stop_gradient(b.reduce_max(x, **over))
    top = b.select(b.compare(b.abs(top), math.inf, test="eq"), 0, top)
    return b.add(b.log(b.reduce_sum(b.exp(b.sub(x, top)), **over)), top)


def _along(kind: str, b: AtenBuilder, x: Value, dim: int, _: Any = None, **attrs: Any) -> Value:
    return getattr(b, kind)(at_least_1d(b, b.typed(x)), dim=axis(x, dim), **attrs)


aten("softmax _softmax")(partial(_along, "softmax"))
aten("log_softmax _log_softmax")(partial(_along, "log_softmax"))
aten("cumsum")(partial(_along, "cumulative", reduce="sum"))
aten("cumprod")(partial(_along, "cumulative", reduce="prod"))


def _running_extreme(reduce: str, b: AtenBuilder, x: Value, dim: int) -> list[Value]:
    x = at_least_1d(b, x)
    dim = axis(x, dim)
    best = b.cumulative(x, dim=dim, reduce=reduce)
    record = b.bit_or(b.compare(x, best, test="eq"), b.compare(x, x, test="ne"))
    places = b.select(record, b.positions(spec_of(x).shape, dim), 0)
    return [best, b.cumulative(places, dim=dim, reduce="max")]


aten("cummax")(partial(_running_extreme, "max"))
aten("cummin")(partial(_running_extreme, "min"))


@aten("sort")
def sort(b: AtenBuilder, x: Value, dim: int, descending: bool, stable: Any = None) -> list[Value]:
    x = at_least_1d(b, x)
    order = b.argsort(x, dim=axis(x, dim), descending=descending)
    return [take_along(b, x, order, axis(x, dim)), order]


@aten("argsort")
def argsort(b: AtenBuilder, x: Value, dim: int, descending: bool, stable: Any = None) -> Value:
    return sort(b, x, dim, descending)[1]


@aten("kthvalue")
def kthvalue(b: AtenBuilder, x: Value, k: int, dim: int, keep: bool) -> list[Value]:
    return [sliced(b, part, axis(x, dim), k - 1, k) for part in sort(b, x, dim, False)]


@aten("topk")
def topk(b: AtenBuilder, x: Value, k: int, dim: int, largest: bool, _: bool) -> list[Value]:
    x = at_least_1d(b, x)
    dim = axis(x, dim)
    if largest:
        index = b.top_k(x, dim=dim, k=k, indices=True)
    else:
        index = sliced(b, b.argsort(x, dim=dim), dim, 0, k)
    return [take_along(b, x, index, dim), index]


@aten("searchsorted")
def searchsorted(
    b: AtenBuilder, edges: Value, x: Any, out_int32: bool, right: bool, **options: Any
) -> Value:
    """Counts the edges below each value, so their order does not matter."""
    dtype = b.promoted_dtype()
    edges, x = b.to(edges, dtype), b.typed(x, dtype)
    *batch, count = spec_of(edges).shape
    edges = b.shaped(edges, (*batch, 1, count)) if batch else edges
    test = "gt" if right or options.get("side") == "right" else "ge"
    below = b.bit_not(b.compare(edges, b.shaped(x, (*spec_of(x).shape, 1)), test=test))
    return b.reduce_sum(b.typed(below), axes=(b.out.ndim,))


@aten("bucketize")
def bucketize(b: AtenBuilder, x: Any, edges: Value, out_int32: bool, right: bool) -> Value:
    return searchsorted(b, edges, x, out_int32, right)
