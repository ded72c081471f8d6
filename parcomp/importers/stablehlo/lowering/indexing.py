"""Gather and scatter, with windows.

A window is more points: its start plus each offset. No dims are merged on the way, so a split of
the batch passes through.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from parcomp.dialects.nn.base import check_dims, inverse
from parcomp.importers.stablehlo.algebra import Algebra, common_shape
from parcomp.importers.stablehlo.forms import Form
from parcomp.importers.stablehlo.graph import Node, splat
from parcomp.importers.stablehlo.lowering.reductions import (
    COMBINERS,
    Reducer,
    applied,
    is_iota,
    reduction_of,
    scalars,
)
from parcomp.importers.stablehlo.lowering.table import Refusal, lowers
from parcomp.ir.op import require
from parcomp.sharding.spec import (
    BOOL,
    INTEGERS,
    ITEMSIZE,
    Dims,
    identity,
)

_GATHER_KEYS = (
    "offset_dims",
    "collapsed_slice_dims",
    "operand_batching_dims",
    "start_indices_batching_dims",
    "start_index_map",
)
_SCATTER_KEYS = (
    "update_window_dims",
    "inserted_window_dims",
    "input_batching_dims",
    "scatter_indices_batching_dims",
    "scatter_dims_to_operand_dims",
)


class _Access:
    """Which elements of a table a gather reads or a scatter writes.

    `nn` lays them out as the points, then the windows of the indexed dims, then the other dims.
    """

    def __init__(
        self, g: Algebra, table: Dims, indices: Node, numbers: dict[str, Any], keys: Sequence[str]
    ) -> None:
        self.g, self.table = g, table
        positions, dropped, batched, partners, indexed = (numbers.get(key, ()) for key in keys)
        check_dims("the dimension numbers", [*indexed, *batched], len(table))
        vector = numbers.get("index_vector_dim", 0)
        self.points = indices.shape[:vector] + indices.shape[vector + 1 :]
        self.batch = {d: i - (i > vector) for d, i in zip(batched, partners, strict=True)}
        spanned = [d for d in range(len(table)) if d not in dropped and d not in batched]
        self.positions: dict[int, int] = dict(zip(spanned, positions, strict=True))
        """Where each dim of the window lies in StableHLO's layout."""
        self.starts: dict[int, Node] = {}
        for k, d in enumerate(indexed):
            column = g.cut(indices, vector, k, k + 1) if vector < indices.ndim else indices
            self.starts[d] = _as_index(g, g.reshape(column, self.points))

    def settle(self, sizes: Dims) -> None:
        """Takes the window's sizes. An index that counts along the points is a batch dim."""
        self.sizes = sizes
        for d, start in list(self.starts.items()):
            for i, size in enumerate(self.points):
                free = len(self.starts) > 1 and i not in self.batch.values() and d in self.starts
                if free and (sizes[d], size) == (1, self.table[d]) and is_iota(self.g, start, i):
                    del self.starts[d]
                    self.batch[d] = i

    @property
    def windows(self) -> list[int]:
        return [d for d in self.starts if self.sizes[d] != 1]

    @property
    def rest(self) -> list[int]:
        return [d for d in range(len(self.table)) if d not in self.starts and d not in self.batch]

    @property
    def grid(self) -> Dims:
        """The shape of the points with their windows."""
        return self.points + tuple(self.sizes[d] for d in self.windows)

    @property
    def attrs(self) -> dict[str, Any]:
        return {"dims": tuple(self.starts), "batch": tuple(sorted(self.batch.items()))}

    def indices(self) -> list[Node]:
        g, grid, indices = self.g, self.grid, []
        dtype = max((start.dtype for start in self.starts.values()), key=ITEMSIZE.__getitem__)
        for d, start in self.starts.items():
            index = g.broadcast(g.cast(start, dtype), range(len(self.points)), grid)
            if d in self.windows:
                index = g.add(index, g.iota(grid, len(self.points) + self.windows.index(d), dtype))
            indices.append(index)
        thin = [g.thin(index) for index in indices]
        return thin if common_shape(*(x.shape for x in thin)) == grid else [indices[0], *thin[1:]]

    def order(self) -> tuple[list[int], Dims]:
        """The dims of StableHLO's layout in `nn`'s order, and the shape that `nn` gives them."""
        ndim = len(self.points) + len(self.positions)
        points = [p for p in range(ndim) if p not in self.positions.values()]
        spanned = [self.positions[d] for d in self.windows + self.rest if d in self.positions]
        idle = [p for p in self.positions.values() if p not in spanned]
        return points + spanned + idle, self.grid + tuple(self.sizes[d] for d in self.rest)


def _as_index(g: Algebra, x: Node) -> Node:
    require(x.dtype in INTEGERS, f"indices must be integers, not {x.dtype}")
    if x.dtype in ("ui32", "ui64"):
        signed = x.dtype[1:]
        return g.cast(g.minimum(x, identity("min", signed)), signed)
    return x if x.dtype == "i64" else g.cast(x, "i32")


@lowers("gather")
def _gather(g: Algebra, op: Form, table: Node, indices: Node) -> Node:
    shape, sizes = op.spec.shape, op.ints("slice_sizes")
    if not (op.spec.size and table.spec.size):
        return g.full(shape, 0, table.dtype)
    access = _Access(g, table.shape, indices, op.attrs["dimension_numbers"], _GATHER_KEYS)
    access.settle(sizes)
    for d, size in enumerate(table.shape):
        if d not in access.batch:
            start = g.clamp(access.starts.get(d) or g.scalar(0, "i32"), 0, size - sizes[d])
            first = 0 if size == sizes[d] else splat(start)
            if first is None:
                access.starts[d] = start
            else:
                access.starts.pop(d, None)
                table = g.cut(table, d, int(first), int(first) + sizes[d])
    perm, ours = access.order()
    if access.starts:
        slices = g.op("gather", table, *access.indices(), **access.attrs)
    else:
        dims = access.batch | {d: len(access.points) + i for i, d in enumerate(access.rest)}
        slices = g.broadcast(table, [dims[d] for d in range(table.ndim)], ours)
    return g.transpose(g.reshape(slices, tuple(shape[p] for p in perm)), inverse(perm))


def _written_in_place(
    g: Algebra, access: _Access, reducer: Reducer, tables: Sequence[Node], news: Sequence[Node]
) -> Sequence[Node]:
    """One window at a known place."""
    start = tuple(
        int(splat(access.starts[d])) if d in access.starts else 0 for d in range(len(access.table))
    )
    stop = tuple(map(sum, zip(start, access.sizes)))
    if any(low < 0 or high > size for low, high, size in zip(start, stop, access.table)):
        return tables
    olds = [g.slice(table, start, stop) for table in tables]
    boxes = applied(g, reducer, olds, [g.reshape(new, access.sizes) for new in news])
    return [g.update(table, box, start) for table, box in zip(tables, boxes)]


def _drop_overhanging(g: Algebra, access: _Access) -> None:
    """A window that lies partly outside is not written at all, as in XLA."""
    for d, size in enumerate(access.table):
        length, start = access.sizes[d], access.starts.get(d)
        if start is not None and length == size and splat(start) == 0 and len(access.starts) > 1:
            del access.starts[d]
        elif start is not None and length > 1:
            inside = g.compare(g.clamp(start, 0, size - length), "eq", start)
            access.starts[d] = g.select(inside, start, -length)
        elif start is None and d not in access.batch and (length < size):
            access.starts[d] = g.full(access.points, 0, "i32")
    if not access.starts:
        if not access.rest:
            raise Refusal("with only batching dims")
        access.starts[access.rest[0]] = g.full(access.points, 0, "i32")


def _overwritten(g: Algebra, access: _Access, table: Node, new: Node, unique: bool) -> Node:
    """Of several writes to one element the last wins, so all others write zero into a sum."""
    grid, indices, attrs = access.grid, access.indices(), access.attrs
    marks = tuple(1 if d in access.rest else size for d, size in enumerate(table.shape))
    column = grid + (1,) * len(access.rest)
    turn = g.full(column, 0, "i32" if math.prod(grid) < 1 << 31 else "i64")
    for i in range(0 if unique else len(grid)):
        turn = g.add(turn, g.mul(g.iota(column, i, turn.dtype), math.prod(grid[i + 1 :])))
    last = g.op("scatter", turn, *indices, reduce="max", shape=marks, **attrs)
    if not unique:
        new = g.select(g.compare(g.op("gather", last, *indices, **attrs), "eq", turn), new, 0)
    how = "max" if new.dtype == BOOL else "sum"
    written = g.op("scatter", new, *indices, reduce=how, shape=table.shape, **attrs)
    return written if splat(table) == 0 else g.select(g.compare(last, "ge", 0), written, table)


@lowers("scatter")
def _scatter(g: Algebra, op: Form, *operands: Node) -> Sequence[Node]:
    (reducer,), count = op.regions, len(op.results)
    tables, news = (
        [g.cast(x, spec.dtype) for x, spec in zip(group, op.results, strict=True)]
        for group in (operands[:count], operands[count + 1 :])
    )
    if not (op.spec.size and news[0].spec.size):
        return tables
    shape, numbers = op.spec.shape, op.attrs["scatter_dimension_numbers"]
    access = _Access(g, shape, operands[count], numbers, _SCATTER_KEYS)
    spans = {d: news[0].shape[p] for d, p in access.positions.items()}
    access.settle(tuple(spans.get(d, 1) for d in range(len(shape))))
    single = math.prod(access.points) == 1
    if single and all(splat(start) is not None for start in access.starts.values()):
        return _written_in_place(g, access, reducer, tables, news)
    _drop_overhanging(g, access)
    perm, ours = access.order()
    news = [g.reshape(g.transpose(new, perm), ours) for new in news]

    def met(new: Node, how: str) -> Node:
        return g.op("scatter", new, *access.indices(), reduce=how, shape=shape, **access.attrs)

    if count == 1 and (how := reduction_of(g, reducer, op.spec.dtype)):
        return [g.map(COMBINERS[how], tables[0], met(news[0], how))]
    held, given = scalars(g, tables), scalars(g, tables)
    result, unique = reducer(*held, *given), single or op.attrs.get("unique_indices", False)
    if count == 1 and (result[0].kind, result[0].operands) == ("sub", (*held, *given)):
        return [g.sub(tables[0], met(news[0], "sum"))]
    if result != given:
        if not unique:
            raise Refusal("with its own combiner and indices that may repeat")
        olds = [g.op("gather", table, *access.indices(), **access.attrs) for table in tables]
        news = applied(g, reducer, olds, news)
    return [_overwritten(g, access, table, new, unique) for table, new in zip(tables, news)]
