"""Ops that look elements up by index, put them back, or order them.

An index outside the table reads zero and writes nothing. So a device that holds only some rows
just subtracts its offset, and the sum over the devices is the answer.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from parcomp.dialects.nn.base import (
    Composite,
    Gradients,
    Site,
    TensorOp,
    check_dims,
    check_lengths,
    check_same_shape,
    common_dtype,
)
from parcomp.dialects.nn.elementwise import broadcast_factors
from parcomp.dialects.nn.reductions import COMBINE, along, reduced_dtype
from parcomp.dialects.nn.slicing import sliced
from parcomp.ir.attributes import Reduction, Value, spec_of
from parcomp.ir.builder import Builder, register
from parcomp.ir.op import require
from parcomp.sharding.rule import RESULT, Factor, Rule, factors_of
from parcomp.sharding.spec import BOOL, INTEGERS, Dims, Pairs, Spec, dtype_of, identity


def _lookup(shape: Dims, indices: Sequence[Spec], dims: Dims, batch: Pairs) -> list[Any]:
    """The dims of the table, of the looked-up elements, and of each index."""
    check_lengths(len(indices), dims=dims)
    common_dtype(*indices, among=("i32", "i64"))
    index_dims, points = broadcast_factors([index.shape for index in indices])
    check_dims("dims and batch", [*dims, *(d for d, _ in batch)], len(shape))
    check_dims("batch", [i for _, i in batch], len(points))
    table = [Factor(size, contiguous=d in dims) for d, size in enumerate(shape)]
    for d, i in batch:
        require(shape[d] == points[i].size, f"batch dim {d} must match dim {i} of the indices")
        table[d] = points[i]
    rest = [f for d, f in enumerate(table) if d not in dims and f not in points]
    return [table, points + rest, index_dims]


def _addresses(
    shape: Dims, indices: Sequence[np.ndarray], dims: Dims, batch: Pairs
) -> tuple[list[int], np.ndarray, tuple[np.ndarray, ...]]:
    """An order of the table's dims with the addressed ones first; which points are valid; those."""
    points = np.broadcast_arrays(*indices)
    grid = np.indices(points[0].shape, sparse=True)
    valid = np.asarray(np.all([(p >= 0) & (p < shape[d]) for p, d in zip(points, dims)], axis=0))
    addressed = [*dims, *(d for d, _ in batch)]
    order = addressed + [d for d in range(len(shape)) if d not in addressed]
    columns = (*points, *(np.broadcast_to(grid[i], valid.shape) for _, i in batch))
    return order, valid, tuple(column[valid] for column in columns)


def _rebased(
    b: Builder, site: Site, slot: int, indices: Sequence[Value], dims: Dims
) -> list[Value]:
    return [
        b.sub(index, site.offset(b, slot, d, spec_of(index).dtype)) if site.axes(slot, d) else index
        for index, d in zip(indices, dims)
    ]


@register
class GatherOp(TensorOp):
    """Looks `table` up along `dims`, with one index tensor for each; these broadcast together.

    A pair in `batch` ties a dim of the table to a dim of the indices. The result has the dims of
    the indices, and then the table's remaining ones.
    """

    name = "nn.gather"

    @staticmethod
    def rule(table: Spec, index: Spec, *more: Spec, dims: Dims, batch: Pairs = ()) -> Rule:
        rows, result, indices = _lookup(table.shape, (index, *more), dims, batch)
        reduce = "max" if table.dtype == BOOL else "sum"
        points = result[: max(map(len, indices))]
        return Rule([rows, *indices], result, table.dtype, order=points, reduce=reduce)

    @staticmethod
    def evaluate(table: np.ndarray, *indices: np.ndarray, dims: Dims, batch: Pairs) -> np.ndarray:
        order, valid, address = _addresses(table.shape, indices, dims, batch)
        found = table.transpose(order)[address]
        result = np.zeros(valid.shape + found.shape[1:], table.dtype)
        result[valid] = found
        return result

    @staticmethod
    def vjp(
        b: Builder, g: Value, y: Value, table: Value, *indices: Value, **attrs: Any
    ) -> Gradients:
        return b.scatter(g, *indices, shape=spec_of(table).shape, **attrs), *[None] * len(indices)

    @classmethod
    def localize(cls, b: Builder, site: Site, *operands: Value, **attrs: Any) -> Value:
        return b.gather(operands[0], *_rebased(b, site, 0, operands[1:], attrs["dims"]), **attrs)


@register
class ScatterOp(TensorOp):
    """The transpose of `gather`: reduces `updates` into a table that starts as the identity."""

    name = "nn.scatter"

    @staticmethod
    def rule(
        updates: Spec,
        index: Spec,
        *more: Spec,
        dims: Dims,
        batch: Pairs = (),
        reduce: Reduction = "sum",
        shape: Dims,
    ) -> Rule:
        require(min(shape, default=0) >= 0, f"the shape {list(shape)} has a negative size")
        table, written, indices = _lookup(shape, (index, *more), dims, batch)
        check_same_shape("updates", updates.shape, tuple(f.size for f in written))
        return Rule([written, *indices], table, reduced_dtype(updates, reduce), reduce=reduce)

    @staticmethod
    def evaluate(
        updates: np.ndarray, *indices: np.ndarray, reduce: Reduction, shape: Dims, **attrs: Any
    ) -> np.ndarray:
        order, valid, address = _addresses(shape, indices, **attrs)
        table = np.full(shape, identity(reduce, dtype_of(updates)), updates.dtype)
        COMBINE[reduce].at(table.transpose(order), address, updates[valid])
        return table

    @staticmethod
    def vjp(
        b: Builder,
        g: Value,
        y: Value,
        x: Value,
        *indices: Value,
        reduce: Reduction,
        shape: Dims,
        **attrs: Any,
    ) -> Gradients:
        def back(table: Value) -> Value:
            return b.gather(table, *indices, **attrs)

        def met(values: Value, how: str) -> Value:
            return b.scatter(values, *indices, reduce=how, shape=shape, **attrs)

        grad = back(g)
        if reduce == "prod":
            is_zero = b.compare(x, 0, test="eq")
            safe, zero = b.select(is_zero, 1, x), b.to(is_zero, "i32")
            alone = b.compare(back(met(zero, "sum")), zero, test="eq")
            grad = b.select(alone, b.mul(grad, b.div(back(met(safe, "prod")), safe)), 0)
        elif reduce != "sum":
            wins = b.compare(x, back(y), test="eq")
            ties = b.maximum(back(met(b.to(wins, "i32"), "sum")), 1)
            grad = b.select(wins, b.div(grad, b.to(ties, spec_of(g).dtype)), 0)
        return grad, *[None] * len(indices)

    @classmethod
    def localize(cls, b: Builder, site: Site, *operands: Value, **attrs: Any) -> Value:
        indices = _rebased(b, site, RESULT, operands[1:], attrs["dims"])
        return b.scatter(operands[0], *indices, **attrs | {"shape": site.shape})


def take_along(b: Builder, x: Value, index: Value, dim: int) -> Value:
    """NumPy's `take_along_axis`, for an index that matches `x` in the other dims."""
    batch = tuple((d, d) for d in range(spec_of(x).ndim) if d != dim)
    return b.gather(x, index, dims=(dim,), batch=batch)


@register
class OneHotOp(Composite):
    """Adds a last dim of size `depth`: the scalar `on` at each index, and `off` elsewhere.

    The first list of its strategy describes the result.
    """

    name = "nn.one_hot"

    @staticmethod
    def rule(indices: Spec, on: Spec, off: Spec, *, depth: int) -> Rule:
        common_dtype(indices, among=INTEGERS)
        check_same_shape("on", on.shape, ())
        check_same_shape("off", off.shape, ())
        require(depth >= 0, "depth cannot be negative")
        factors = factors_of(indices)
        return Rule([factors, [], []], [*factors, Factor(depth)], common_dtype(on, off))

    @classmethod
    def strategy_slots(cls, operands: int) -> Dims:
        return (RESULT, 1, 2)

    @staticmethod
    def evaluate(indices: np.ndarray, on: np.ndarray, off: np.ndarray, *, depth: int) -> np.ndarray:
        return np.where(indices[..., None] == np.arange(depth), on, off)

    @staticmethod
    def decompose(b: Builder, indices: Value, on: Value, off: Value, *, depth: int) -> Value:
        shape, dtype = spec_of(indices)
        dtype = "i32" if dtype == "i32" else "i64"
        column = b.shaped(b.to(indices, dtype), (*shape, 1))
        classes = b.iota(dim=0, shape=(depth,), dtype=dtype)
        return b.select(b.compare(column, classes, test="eq"), on, off)


@register
class ArgsortOp(TensorOp):
    """The i32 indices that sort `dim`. Equal elements keep their order, and NaN is greatest."""

    name = "nn.argsort"

    @staticmethod
    def rule(x: Spec, *, dim: int, descending: bool = False) -> Rule:
        return along(x, dim, dtype="i32")

    @staticmethod
    def evaluate(x: np.ndarray, *, dim: int, descending: bool) -> np.ndarray:
        if not descending:
            return np.argsort(x, dim, stable=True)
        return x.shape[dim] - 1 - np.flip(np.argsort(np.flip(x, dim), dim, stable=True), dim)


@register
class SortOp(Composite):
    """The elements along `dim`, in the order of `argsort`."""

    name = "nn.sort"

    @staticmethod
    def rule(x: Spec, *, dim: int, descending: bool = False) -> Rule:
        return along(x, dim)

    @staticmethod
    def evaluate(x: np.ndarray, *, dim: int, descending: bool) -> np.ndarray:
        return np.flip(np.sort(x, dim), (dim,) if descending else ())

    @staticmethod
    def decompose(b: Builder, x: Value, *, dim: int, descending: bool) -> Value:
        return take_along(b, x, b.argsort(x, dim=dim, descending=descending), dim)


@register
class TopKOp(Composite):
    """The `k` greatest elements along `dim` in falling order, or their i32 `indices`."""

    name = "nn.top_k"

    @staticmethod
    def rule(x: Spec, *, dim: int, k: int, indices: bool = False) -> Rule:
        rule = along(x, dim, max(k, 0), "i32" if indices else None)
        require(0 <= k <= x.shape[dim], f"k must be from 0 to {x.shape[dim]}, not {k}")
        return rule

    @staticmethod
    def evaluate(x: np.ndarray, *, dim: int, k: int, indices: bool) -> np.ndarray:
        ordered = (ArgsortOp if indices else SortOp).evaluate(x, dim=dim, descending=True)
        return ordered.take(np.arange(k), dim)

    @staticmethod
    def decompose(b: Builder, x: Value, *, dim: int, k: int, indices: bool) -> Value:
        first = sliced(b, b.argsort(x, dim=dim, descending=True), dim, 0, k)
        return first if indices else take_along(b, x, first, dim)
