"""Ops that move, cut and join elements."""

from __future__ import annotations

from collections.abc import Sequence

from parcomp.dialects.nn.base import check_lengths
from parcomp.importers.stablehlo.algebra import Algebra
from parcomp.importers.stablehlo.forms import Form
from parcomp.importers.stablehlo.graph import Node, splat
from parcomp.importers.stablehlo.lowering.table import lowers
from parcomp.ir.op import require
from parcomp.sharding.spec import (
    Dims,
)


@lowers("sdy.propagation_barrier", "sdy.data_flow_edge")
def _identity(g: Algebra, op: Form, *operands: Node) -> Sequence[Node]:
    return operands


@lowers("sdy.sharding_group")
def _hint(g: Algebra, op: Form, x: Node) -> Sequence[Node]:
    return ()


@lowers("iota")
def _iota(g: Algebra, op: Form) -> Node:
    return g.iota(op.spec.shape, op.attrs["iota_dimension"], op.spec.dtype)


@lowers("get_dimension_size")
def _dimension_size(g: Algebra, op: Form, x: Node) -> Node:
    return g.scalar(x.shape[op.attrs["dimension"]], "i32")


@lowers("broadcast_in_dim")
def _broadcast_in_dim(g: Algebra, op: Form, x: Node) -> Node:
    return g.broadcast(x, op.ints("broadcast_dimensions"), op.spec.shape)


@lowers("broadcast")
def _broadcast(g: Algebra, op: Form, x: Node) -> Node:
    return g.expand(x, op.ints("broadcast_sizes") + x.shape)


@lowers("reshape")
def _reshape(g: Algebra, op: Form, x: Node) -> Node:
    return g.reshape(x, op.spec.shape)


@lowers("transpose")
def _transpose(g: Algebra, op: Form, x: Node) -> Node:
    return g.transpose(x, op.ints("permutation"))


def reversed_along(g: Algebra, x: Node, dims: Sequence[int]) -> Node:
    long = tuple(sorted(d for d in dims if x.shape[d] > 1))
    return g.op("reverse", x, dims=long) if long else x


@lowers("reverse")
def _reverse(g: Algebra, op: Form, x: Node) -> Node:
    return reversed_along(g, x, op.ints("dimensions"))


@lowers("slice")
def _slice(g: Algebra, op: Form, x: Node) -> Node:
    return g.slice(x, op.ints("start_indices"), op.ints("limit_indices"), op.ints("strides"))


@lowers("concatenate")
def _concatenate(g: Algebra, op: Form, *operands: Node) -> Node:
    return g.concat(operands, op.attrs["dimension"])


@lowers("pad")
def _pad(g: Algebra, op: Form, x: Node, fill: Node) -> Node:
    keys = ("edge_padding_low", "edge_padding_high", "interior_padding")
    return g.pad(x, fill, *map(op.ints, keys))


def _starts(x: Node, sizes: Dims, starts: Sequence[Node]) -> tuple[Dims, dict[int, Node]]:
    """The starts that are known now, moved inside and 0 elsewhere; and the others by dim."""
    check_lengths(x.ndim, sizes=sizes, starts=starts)
    require(all(0 <= n <= size for n, size in zip(sizes, x.shape)), f"it must fit in {x.spec}")
    rooms = [size - n for size, n in zip(x.shape, sizes)]
    known = tuple(min(max(int(splat(s) or 0), 0), room) for s, room in zip(starts, rooms))
    return known, {d: s for d, s in enumerate(starts) if rooms[d] and splat(s) is None}


@lowers("dynamic_slice")
def _dynamic_slice(g: Algebra, op: Form, x: Node, *starts: Node) -> Node:
    sizes = op.ints("slice_sizes")
    known, moving = _starts(x, sizes, starts)
    stop = tuple(x.shape[d] if d in moving else known[d] + n for d, n in enumerate(sizes))
    x = g.slice(x, known, stop)
    if not moving:
        return x
    lengths = tuple(sizes[d] for d in moving)
    trip = g.trips.get(starts[0].depth) if (list(moving), lengths) == ([0], (1,)) else None
    if trip and (row := trip.read(x, starts[0])):
        return row
    return g.op("dynamic_slice", x, *moving.values(), dims=tuple(moving), sizes=lengths)


@lowers("dynamic_update_slice")
def _dynamic_update_slice(g: Algebra, op: Form, x: Node, new: Node, *starts: Node) -> Node:
    known, moving = _starts(x, new.shape, starts)
    if not moving:
        return g.update(x, new, known)
    dims = tuple(d for d, size in enumerate(new.shape) if size != x.shape[d])
    return g.op("dynamic_update", x, new, *(starts[d] for d in dims), dims=dims)
