"""Proves that the sizes of the groups count the very ids that the rows were sorted by.

Then each sorted row falls into the group of its own id, and neither the sort nor the counts are
needed to tell the expert of a row.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from parcomp.dialects.nn.binary import AddOp, MaximumOp
from parcomp.dialects.nn.elementwise import CastOp, CompareOp, Elementwise, SelectOp
from parcomp.dialects.nn.indexing import ArgsortOp, OneHotOp, ScatterOp, TopKOp
from parcomp.dialects.nn.reductions import ArgmaxOp, ReduceSumOp
from parcomp.dialects.nn.slicing import SliceOp
from parcomp.dialects.nn.sources import is_zero
from parcomp.dialects.nn.views import Reshaping, TransposeOp
from parcomp.importers.experts.values import Values, compact, elementwise_result, in_order
from parcomp.ir.attributes import Value, spec_of
from parcomp.sharding.spec import numpy_dtype

_EXACT_UP_TO = {"i32": (1 << 31) - 1, "ui32": (1 << 31) - 1, "f32": 1 << 24}
_EXACT_UP_TO |= dict.fromkeys(("i64", "ui64", "f64"), 1 << 53)
"""The largest count that each dtype holds."""


def counted_ids(values: Values, sizes: Value, key: Value) -> Value | None:
    """The expert of each row, if `sizes` counts the elements of the sort's `key`.

    The result has as many elements as `key`, in any shape.
    """
    rows = spec_of(key).size
    counts: Any = _uncast(sizes, rows)
    if isinstance(counts, ScatterOp) and _is_histogram(counts, rows):
        weights, bins = counts.inputs
        clipped = _clipped_key(values, bins, key)
        if clipped is not None and _is_all(values, weights, 1):
            return clipped
        ids = _choices(values, key)
        proved = (
            ids and _gives(values, bins, key, np.arange(ids)) and _gives(values, weights, key, 1)
        )
        return key if proved else None
    if isinstance(counts, ReduceSumOp) and (hot := _one_hot_sum(values, counts, rows)):
        ids = _choices(values, key)
        return key if ids and _gives(values, hot, key, np.arange(ids)) else None
    return None


def _uncast(counts: Value, rows: int) -> Any:
    """The op that makes the counts, behind all that leaves them as they are."""
    while _EXACT_UP_TO.get(spec_of(counts).dtype, 0) >= rows:
        op: Any = counts.owner
        if isinstance(op, CastOp | Reshaping) or _drops_last_bins(op):
            (counts,) = op.inputs
        elif isinstance(op, AddOp) and is_zero(op.inputs[0]):
            counts = op.inputs[1]
        else:
            return op
    return None


def _drops_last_bins(op: Any) -> bool:
    """Rows that go to no expert, such as padding, are often counted in one more bin."""
    attrs = op.signature.attrs if isinstance(op, SliceOp) else {}
    return attrs.get("start") == (0,) and not attrs["step"]


def _is_histogram(op: ScatterOp, rows: int) -> bool:
    one_dim = len(op.inputs) == 2 and op.signature.spec.ndim == 1
    return one_dim and op.signature.attrs["reduce"] == "sum" and spec_of(op.inputs[1]).size == rows


def _is_all(values: Values, value: Value, wanted: Any) -> bool:
    array = values.array(value)
    return array is not None and bool((compact(array) == wanted).all())


def _unshaped(value: Value) -> Value:
    while isinstance(value.owner, Reshaping):
        (value,) = value.owner.inputs
    return value


def _clipped_key(values: Values, bins: Value, key: Value) -> Value | None:
    """`jnp.bincount` counts `max(key, 0)`, which sorts as `key` does, whatever its range."""
    wrap = _unshaped(bins).owner
    if not (isinstance(wrap, SelectOp) and isinstance(test := wrap.inputs[0].owner, CompareOp)):
        return None
    clipped = wrap.inputs[2]
    is_negative = test.signature.attrs["test"] == "lt" and is_zero(test.inputs[1])
    if not (is_negative and test.inputs[0] is clipped and isinstance(clipped.owner, MaximumOp)):
        return None
    floor, source = sorted(clipped.owner.inputs, key=is_zero, reverse=True)
    same = values.number(_unshaped(source)) == values.number(_unshaped(key))
    return clipped if same and is_zero(floor) else None


def _one_hot_sum(values: Values, op: Any, rows: int) -> Value | None:
    """The ids of which `op` sums the one-hot vectors."""
    hot, experts = op.result, op.signature.spec.size
    while isinstance(hot.owner, ReduceSumOp | CastOp | Reshaping):
        summed = isinstance(hot.owner, ReduceSumOp)
        shape = spec_of(hot.owner.inputs[0]).shape
        if shape[-1:] != (experts,) or (
            summed and len(shape) - 1 in hot.owner.signature.attrs["axes"]
        ):
            return None
        if _EXACT_UP_TO.get(spec_of(hot).dtype, 0) < rows:
            return None
        (hot,) = hot.owner.inputs
    test = hot.owner
    if spec_of(hot).size != rows * experts:
        return None
    if isinstance(test, OneHotOp):
        ids, on, off = test.inputs
        return ids if _is_all(values, on, 1) and is_zero(off) else None
    if isinstance(test, CompareOp) and test.signature.attrs["test"] == "eq":
        for ids, classes in (test.inputs, test.inputs[::-1]):
            is_column = spec_of(ids).size == rows and spec_of(ids).shape[-1:] == (1,)
            if is_column and _is_all(values, classes, np.arange(experts)):
                return ids
    return None


def _formula(values: Values, value: Value) -> tuple[list[Value], list[Value]]:
    """The steps that make `value` element by element, and the tensors that they start from."""

    def operands(x: Value) -> tuple[Value, ...]:
        is_step = isinstance(x.owner, Elementwise | Reshaping) and not values.is_static(x)
        return x.owner.inputs if is_step else ()  # type: ignore[union-attr]

    steps = in_order(value, operands=operands)
    return [x for x in steps if operands(x)], [x for x in steps if not operands(x)]


def _source(values: Values, value: Value) -> Value | None:
    """The one tensor of which `value` is a function, element by element."""
    sources = [x for x in _formula(values, value)[1] if not values.is_static(x)]
    return sources[0] if len(sources) == 1 else None


def _range_of(indices: Value) -> int:
    """How many values the result of a top-k or its like can have; 0 if that is not known."""
    op: Any = indices.owner
    while isinstance(op, Reshaping | TransposeOp | SliceOp):
        op = op.inputs[0].owner
    gives_indices = isinstance(op, TopKOp) and op.signature.attrs["indices"]
    if gives_indices or isinstance(op, ArgmaxOp | ArgsortOp):
        return op.signature.operands[0].shape[op.signature.attrs["dim"]]
    return 0


def _choices(values: Values, key: Value) -> int:
    """`n`, if `key` is a choice among 0 to `n - 1`; else 0."""
    source = _source(values, key)
    count = _range_of(source) if source is not None else 0
    return count if count and _gives(values, key, key, np.arange(count)) else 0


def _gives(values: Values, value: Value, key: Value, wanted: Any) -> bool:
    """Whether `value` is `wanted` for each of the choices that `key` is made from."""
    source: Any = _source(values, key)
    steps, starts = _formula(values, value)
    arrays: dict[Value, np.ndarray] = {}
    for x in starts:
        if values.number(x) == values.number(source):
            arrays[x] = np.arange(_range_of(source)).astype(numpy_dtype(spec_of(x).dtype))
        elif (array := values.array(x)) is not None and compact(array).size == 1:
            arrays[x] = compact(array).reshape(())
        else:
            return False
    for x in steps:
        op: Any = x.owner
        if spec_of(x).size != spec_of(source).size:
            return False
        is_view = isinstance(op, Reshaping)
        arrays[x] = arrays[op.inputs[0]] if is_view else elementwise_result(op, arrays)
    return bool((arrays[value] == wanted).all())
