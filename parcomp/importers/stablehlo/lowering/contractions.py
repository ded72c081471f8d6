"""Matrix products and convolutions."""

from __future__ import annotations

import re
from typing import Any

from parcomp.dialects.nn.base import inverse
from parcomp.importers.stablehlo.algebra import Algebra
from parcomp.importers.stablehlo.forms import Form
from parcomp.importers.stablehlo.graph import Node
from parcomp.importers.stablehlo.lowering.shapes import reversed_along
from parcomp.importers.stablehlo.lowering.table import lowers
from parcomp.sharding.spec import (
    BOOL,
    FLOATS,
    ITEMSIZE,
    Dims,
    DType,
    Pairs,
)


def _product(g: Algebra, x: Node, y: Node, batch: Pairs, contract: Pairs, dtype: DType) -> Node:
    wide = "i32" if dtype == BOOL else dtype
    # A narrower dtype is kept where the product may widen by itself: it is what travels.
    if x.dtype != y.dtype or x.dtype == BOOL or (x.dtype in FLOATS) != (wide in FLOATS):
        x, y = g.cast(x, wide), g.cast(y, wide)
    if x.dtype in FLOATS and ITEMSIZE[x.dtype] > ITEMSIZE[wide] > 2:
        wide = x.dtype
    return g.cast(g.op("dot", x, y, batch=batch, contract=contract, dtype=wide), dtype)


@lowers("dot_general")
def _dot_general(g: Algebra, op: Form, x: Node, y: Node) -> Node:
    numbers = op.attrs["dot_dimension_numbers"]
    batch, contract = (
        tuple(
            zip(*(numbers.get(f"{s}_{kind}_dimensions", ()) for s in ("lhs", "rhs")), strict=True)
        )
        for kind in ("batching", "contracting")
    )
    return _product(g, x, y, batch, contract, op.spec.dtype)


@lowers("dot")
def _dot(g: Algebra, op: Form, x: Node, y: Node) -> Node:
    return _product(g, x, y, (), ((x.ndim - 1, 0),), op.spec.dtype)


def _orders(numbers: str) -> list[Dims]:
    """For the image, the kernel and the result, their dims in the order of `nn.conv`."""
    lists = [re.findall(r"\w+", part) for part in re.findall(r"\[(.*?)\]", numbers)]
    return [
        tuple(labels.index(label) for label in (*lead, *map(str, range(len(labels) - 2))))
        for labels, lead in zip(lists, ("bf", "oi", "bf"), strict=True)
    ]


@lowers("convolution")
def _convolution(g: Algebra, op: Form, x: Node, w: Node) -> Node:
    shape, dtype = op.spec
    if 0 in (*shape, *x.shape, *w.shape):
        return g.full(shape, 0, dtype)
    image, kernel, result = _orders(op.attrs["dimension_numbers"])
    wide = max(dtype, x.dtype, key=lambda d: (d in FLOATS, ITEMSIZE[d]))
    wide = "i32" if wide == BOOL else wide
    x, w = g.transpose(g.cast(x, wide), image), g.transpose(g.cast(w, wide), kernel)
    w = reversed_along(g, w, [2 + d for d, flip in enumerate(op.ints("window_reversal")) if flip])
    groups = op.attrs.get("feature_group_count", 1)
    if (batch_groups := op.attrs.get("batch_group_count", 1)) > 1:
        # The weight gradient of a grouped convolution: the groups move over to the channels.
        groups, (rows, channels, *space) = batch_groups, x.shape
        x = g.reshape(x, (groups, rows // groups, channels, *space))
        x = g.transpose(x, (1, 0, *range(2, x.ndim)))
        x = g.reshape(x, (rows // groups, groups * channels, *space))
    y = g.op("conv", x, w, groups=groups, **window_attrs(op, "rhs_dilation", "lhs_dilation"))
    return g.cast(g.transpose(y, inverse(result)), dtype)


def window_attrs(op: Form, dilation: str, spread: str) -> dict[str, Any]:
    """How a window slides, in `nn`'s words and without what changes nothing."""
    keys = {
        "strides": ("window_strides", 1),
        "padding": ("padding", (0, 0)),
        "dilation": (dilation, 1),
        "spread": (spread, 1),
    }
    return {
        ours: op.ints(theirs) if set(op.ints(theirs)) - {idle} else ()
        for ours, (theirs, idle) in keys.items()
    }
