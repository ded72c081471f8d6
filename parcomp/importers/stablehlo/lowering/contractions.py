"""Matrix products and convolutions."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from parcomp.dialects.nn.base import inverse
from parcomp.importers.stablehlo.algebra import Algebra
from parcomp.importers.stablehlo.forms import Form
from parcomp.importers.stablehlo.graph import Node
from parcomp.importers.stablehlo.lowering.shapes import reversed_along
from parcomp.importers.stablehlo.lowering.table import Refusal, lowers
from parcomp.importers.stablehlo.scanner import Scanner
from parcomp.sharding.spec import (
    BOOL,
    FLOATS,
    ITEMSIZE,
    Dims,
    Pairs,
)

_ALGORITHM_KEYS = (
    *("lhs_precision_type", "rhs_precision_type", "accumulation_type"),
    *("lhs_component_count", "rhs_component_count", "num_primitive_operations"),
    "allow_imprecise_accumulation",
)


def _precision(g: Algebra, op: Form) -> str:
    """In the words of `nn.dot`."""
    if algorithm := op.attrs.get("algorithm"):
        fields = algorithm if isinstance(algorithm, dict) else Scanner(f"{{{algorithm}}}").value()
        *words, imprecise = (str(fields[key]) for key in _ALGORITHM_KEYS)
        return " ".join([*words, imprecise.lower()])
    sides = [str(side).lower() for side in op.ints("precision") or op.ints("precision_config")]
    if set(sides) <= {"default"}:
        return "default" if g.names_precisions else ""
    return ",".join(dict.fromkeys(sides))


def _product(g: Algebra, op: Form, x: Node, y: Node, batch: Pairs, contract: Pairs) -> Node:
    dtype, precision = op.spec.dtype, _precision(g, op)
    # An algorithm rounds its operands itself, so widening one of them first changes nothing.
    only_widens = {x.dtype, y.dtype, dtype} in ({"bf16", "f32"}, {"f16", "f32"})
    if " " in precision and x.dtype != y.dtype:
        if not only_widens:
            raise Refusal("with an algorithm for operands of two types")
        x, y = g.cast(x, "f32"), g.cast(y, "f32")
    wide = "i32" if dtype == BOOL else dtype
    # A narrower dtype is kept where the product may widen by itself: it is what travels.
    if x.dtype != y.dtype or x.dtype == BOOL or (x.dtype in FLOATS) != (wide in FLOATS):
        x, y = g.cast(x, wide), g.cast(y, wide)
    if x.dtype in FLOATS and ITEMSIZE[x.dtype] > ITEMSIZE[wide] > 2:
        wide = x.dtype
    product = g.op("dot", x, y, batch=batch, contract=contract, dtype=wide, precision=precision)
    return g.cast(product, dtype)


@lowers("dot_general")
def _dot_general(g: Algebra, op: Form, x: Node, y: Node) -> Node:
    numbers = op.attrs["dot_dimension_numbers"]
    batch, contract = (
        tuple(
            zip(*(numbers.get(f"{s}_{kind}_dimensions", ()) for s in ("lhs", "rhs")), strict=True)
        )
        for kind in ("batching", "contracting")
    )
    return _product(g, op, x, y, batch, contract)


@lowers("dot")
def _dot(g: Algebra, op: Form, x: Node, y: Node) -> Node:
    return _product(g, op, x, y, (), ((x.ndim - 1, 0),))


_RAGGED_KEYS = (
    *("lhs_batching", "rhs_batching", "lhs_contracting", "rhs_contracting"),
    *("lhs_ragged", "rhs_group"),
)
"""In the order in which a serialised module lists them."""


@lowers("chlo.ragged_dot")
def _ragged_dot(g: Algebra, op: Form, x: Node, y: Node, sizes: Node) -> Node:
    """The masked product that JAX writes for a CPU, which `importers.experts` makes sparse."""
    numbers = op.attrs["ragged_dot_dimension_numbers"]
    if isinstance(numbers, dict):
        lists = [list(numbers.get(f"{key}_dimensions", ())) for key in _RAGGED_KEYS]
    else:
        lists = [np.broadcast_to(dims.array(), dims.spec.shape).tolist() for dims in numbers]
    x_batch, y_batch, x_summed, y_summed, (ragged,), y_group = lists
    batch = tuple(zip(x_batch, y_batch, strict=True))
    contract = tuple(zip(x_summed, y_summed, strict=True))
    if ragged in x_batch:
        return _product(g, op, x, y, batch, contract)
    if ragged in x_summed:
        before = x_summed.index(ragged)
        x = _in_groups(g, x, sizes, x_batch + x_summed[:before], ragged)
        y = _in_groups(g, y, sizes, y_batch + y_summed[:before], y_summed[before])
        batch = ((0, 0), *((i + 1, j + 1) for i, j in batch))
        return _product(g, op, x, y, batch, tuple((i + 1, j + 1) for i, j in contract))
    outer = [d for d in range(ragged) if d not in x_batch + x_summed]
    x, (group,) = _in_groups(g, x, sizes, x_batch + outer, ragged), y_group
    contract = (*((i + 1, j) for i, j in contract), (0, group))
    return _product(g, op, x, y, tuple((i + 1, j) for i, j in batch), contract)


def _in_groups(g: Algebra, x: Node, sizes: Node, outer: list[int], ragged: int) -> Node:
    """`x` once for each group, along a new dim 0, with zeros outside the group's run of `ragged`.

    Sizes of more than one dim give other runs for each position in the dims `outer`.
    """
    last, shape = sizes.ndim - 1, (sizes.shape[-1], *x.shape)
    sizes = sizes if sizes.dtype == "i64" else g.cast(sizes, "i32")
    ends = g.op("cumulative", sizes, dim=last)
    zeros = g.full((*sizes.shape[:-1], 1), 0, sizes.dtype)
    starts = g.concat([zeros, g.cut(ends, last, 0, shape[0] - 1)], last)
    dims = [*(d + 1 for d in outer if last), 0]
    starts, ends = (g.broadcast(bound, dims, shape) for bound in (starts, ends))
    rows = g.iota(shape, ragged + 1, sizes.dtype)
    return g.select(g.bit_and(g.compare(starts, "le", rows), g.compare(rows, "lt", ends)), x, 0)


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
    window = window_attrs(op, "rhs_dilation", "lhs_dilation")
    y = g.op("conv", x, w, groups=groups, precision=_precision(g, op), **window)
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
