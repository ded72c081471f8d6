"""Grouped products, in which each row meets the matrix of its own expert."""

from __future__ import annotations

from typing import Any

from parcomp.dialects.nn.views import TransposeOp
from parcomp.importers.experts.masked import group_of_rows
from parcomp.importers.torch.ops.products import matmul
from parcomp.importers.torch.ops.table import AtenBuilder, aten
from parcomp.ir.attributes import Value, spec_of
from parcomp.ir.op import require


@aten("parcomp.grouped_matmul")
def grouped_matmul(b: AtenBuilder, x: Value, weights: Value, ids: Value, transpose: bool) -> Value:
    return b.grouped_matmul(x, weights, ids, transpose=transpose, dtype=b.out.dtype)


@aten("_grouped_mm transformers.grouped_mm_fallback")
def grouped_mm(
    b: AtenBuilder, x: Value, y: Value, ends: Value | None, bias: Any = None, *_: Any
) -> Value:
    """`ends` cuts one dim of the 2-D operands into runs, one for each group."""
    require(not bias, "with a bias")
    if ends is None:
        return matmul(b, x, y)
    x, y, dtype = b.typed(x), b.typed(y), b.out.dtype
    if spec_of(x).ndim == 3:
        columns = _transposed(b, y)
        return _transposed(b, _by_runs(b, columns, _transposed(b, x), ends))
    if spec_of(y).ndim == 2:
        ids = _ids(b, ends, spec_of(y).shape[0])
        return b.grouped_outer(_transposed(b, x), y, ids, experts=spec_of(ends).size, dtype=dtype)
    return _densely(b, x, y, ends) if b.dense_experts else _by_runs(b, x, y, ends)


def _transposed(b: AtenBuilder, x: Value) -> Value:
    """With the last two dims swapped, or as it was before they were."""
    ndim = spec_of(x).ndim
    swapped = (*range(ndim - 2), ndim - 1, ndim - 2)
    return x.owner.inputs[0] if _is_transposed(x) else b.permuted(x, swapped)  # type: ignore[union-attr]


def _is_transposed(x: Value) -> bool:
    ndim = spec_of(x).ndim
    swapped = (*range(ndim - 2), ndim - 1, ndim - 2)
    return isinstance(x.owner, TransposeOp) and x.owner.signature.attrs["perm"] == swapped


def _ids(b: AtenBuilder, ends: Value, rows: int) -> Value:
    """All products of a layer get one value, by which passes know that they belong together."""
    key = "groups", ends, rows
    if key not in b.memo:
        b.memo[key] = group_of_rows(b, ends, rows)
    return b.memo[key]


def _by_runs(b: AtenBuilder, x: Value, weights: Value, ends: Value) -> Value:
    ids, transpose = _ids(b, ends, spec_of(x).shape[0]), _is_transposed(weights)
    return grouped_matmul(b, x, _transposed(b, weights) if transpose else weights, ids, transpose)


def _densely(b: AtenBuilder, x: Value, weights: Value, ends: Value) -> Value:
    """Each matrix sees all rows, and those of other groups as zeros."""
    rows, groups = spec_of(x).shape[0], spec_of(ends).size
    passed = b.compare(b.positions((rows, 1), 0, spec_of(ends).dtype), ends, test="ge")
    group = b.reduce_sum(b.to(passed, "i32"), axes=(1,), keep_dims=True)
    own = b.compare(group, b.positions((groups, 1, 1), 0), test="eq")
    return b.dot(b.select(own, x, 0), weights, contract=((0, 0), (2, 1)), dtype=b.out.dtype)
