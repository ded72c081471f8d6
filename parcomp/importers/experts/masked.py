"""Turns ragged products that are written out with masks into grouped products.

For a CPU, JAX lowers `ragged_dot_general` to a dense product of `select(mask, x, 0)`, where the
mask `starts[g] <= row < ends[g]` keeps the rows of each group. The dims of the product are
followed back through that by labels, as in an einsum.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from parcomp.dialects.nn.binary import BitAndOp
from parcomp.dialects.nn.contractions import DotOp
from parcomp.dialects.nn.elementwise import CastOp, CompareOp, SelectOp
from parcomp.dialects.nn.reductions import CumulativeOp
from parcomp.dialects.nn.slicing import ConcatOp, SliceOp
from parcomp.dialects.nn.sources import IotaOp, constant_of, is_zero
from parcomp.dialects.nn.views import BroadcastOp, ReshapeOp, TransposeOp
from parcomp.dialects.xla import OWN_PRECISION, precision_word
from parcomp.ir.attributes import Value, spec_of
from parcomp.ir.builder import Builder
from parcomp.ir.function import erase_unused
from parcomp.ir.op import Body, Op
from parcomp.ir.rewriting import Rewriter
from parcomp.sharding.spec import FLOATS

Label = Hashable


class _Labelled(NamedTuple):
    value: Value
    labels: tuple[Label, ...]
    """One for each dim that is longer than 1."""

    def label(self, dim: int) -> Label:
        shape = spec_of(self.value).shape
        return None if shape[dim] == 1 else self.labels[sum(size != 1 for size in shape[:dim])]

    def operand(self, x: Value) -> _Labelled:
        """An operand of the elementwise op that makes this value."""
        shape = spec_of(x).shape
        added = spec_of(self.value).ndim - len(shape)
        return _Labelled(x, tuple(self.label(added + d) for d, n in enumerate(shape) if n != 1))

    def behind_views(self) -> _Labelled:
        op = self.value.owner
        if not isinstance(op, TransposeOp | BroadcastOp | ReshapeOp) or op.placement:
            return self
        (x,), attrs = op.inputs, op.signature.attrs
        long = [d for d, size in enumerate(spec_of(x).shape) if size != 1]
        if isinstance(op, TransposeOp):
            labels = tuple(self.label(attrs["perm"].index(d)) for d in long)
        elif isinstance(op, BroadcastOp):
            labels = tuple(self.label(attrs["dims"][d]) for d in long)
        elif _long_sizes(x) == _long_sizes(self.value):
            labels = self.labels
        else:
            return self
        return _Labelled(x, labels).behind_views()


def _long_sizes(x: Value) -> list[int]:
    return [size for size in spec_of(x).shape if size != 1]


def _labelled(x: Value, labels: Sequence[Label]) -> _Labelled:
    return _Labelled(x, tuple(label for label, n in zip(labels, spec_of(x).shape) if n != 1))


class _Groups(NamedTuple):
    """Consecutive runs of rows."""

    ends: _Labelled
    group: Label
    row: Label


def _groups(mask: _Labelled) -> _Groups | None:
    """If the mask is `starts <= row < ends`."""
    mask = mask.behind_views()
    if not isinstance(both := mask.value.owner, BitAndOp):
        return None
    bounds = []
    for x, test in zip(both.inputs, ("le", "lt")):
        side = mask.operand(x).behind_views()
        op = side.value.owner
        if not (isinstance(op, CompareOp) and op.signature.attrs["test"] == test):
            return None
        bounds += [side.operand(operand).behind_views() for operand in op.inputs]
    starts, rows, same_rows, ends = bounds
    if rows.labels != same_rows.labels or not (_counts_up(rows) and _counts_up(same_rows)):
        return None
    dim = _dim_of_groups(starts.value, ends.value)
    if dim is None or starts.labels != ends.labels or rows.labels[0] in ends.labels:
        return None
    group = ends.label(dim)
    return None if group is None else _Groups(ends, group, rows.labels[0])


def _counts_up(x: _Labelled) -> bool:
    op = x.value.owner
    is_iota = isinstance(op, IotaOp) and x.label(op.signature.attrs["dim"]) is not None
    return is_iota and len(x.labels) == 1


def _dim_of_groups(starts: Value, ends: Value) -> int | None:
    """The dim along which `ends` rises, if each run starts where the one before it ends."""
    first, last = constant_of(starts), constant_of(ends)
    if first is not None and last is not None:
        dim = max((d for d, size in enumerate(last.shape) if size != 1), default=None)
        first, last = np.squeeze(first), np.squeeze(last)
        if dim is None or first.shape != last.shape or first[..., 0].any():
            return None
        return dim if (first[..., 1:] == last[..., :-1]).all() and (first <= last).all() else None
    sums, joined = ends.owner, starts.owner
    if not (isinstance(sums, CumulativeOp) and isinstance(joined, ConcatOp)):
        return None
    dim, (zero, *rest) = sums.signature.attrs["dim"], joined.inputs
    if sums.signature.attrs != {"dim": dim, "reduce": "sum", "reverse": False} or len(rest) != 1:
        return None
    cut = rest[0].owner
    if not (
        isinstance(cut, SliceOp) and cut.inputs[0] is ends and spec_of(starts) == spec_of(ends)
    ):
        return None
    leading = not any(cut.signature.attrs["start"]) and not cut.signature.attrs["step"]
    after_zero = is_zero(zero) and spec_of(zero).shape[dim] == 1
    return dim if leading and after_zero and joined.signature.attrs["dim"] == dim else None


def group_masks(body: Body) -> Iterator[Op]:
    """The ops that make the mask of a ragged product, in loops too."""
    for op in body.find(BitAndOp):
        if _groups(_labelled(op.result, range(op.signature.spec.ndim))):
            yield op


def _masked(x: _Labelled) -> tuple[_Groups, _Labelled] | None:
    """The groups and the rows, if `x` has each row in its own group and zeros in all others."""
    x = x.behind_views()
    if isinstance(x.value.owner, CastOp):  # A product's operands may differ in their dtypes.
        x = x.operand(x.value.owner.inputs[0]).behind_views()
    op = x.value.owner
    if not (isinstance(op, SelectOp) and is_zero(op.inputs[2])):
        return None
    groups, rows = _groups(x.operand(op.inputs[0])), x.operand(op.inputs[1]).behind_views()
    return (groups, rows) if groups and groups.group not in rows.labels else None


class _Product:
    """The labels of a `dot`, which are the numbers of its rule's factors."""

    def __init__(self, op: Op) -> None:
        slots = [[dim[0][1] for dim in dims] for dims in op.signature.rule.slots]
        self.sizes = {f: factor.size for f, factor in enumerate(op.signature.rule.factors)}
        self.dtype = op.signature.operands[0].dtype
        self.left, self.right, self.result = map(_labelled, (*op.inputs, op.result), slots)
        shared = [label for label in self.left.labels if label in self.right.labels]
        self.batch = [label for label in shared if label in self.result.labels]
        self.summed = [label for label in shared if label not in self.result.labels]

    def free(self, x: _Labelled) -> list[Label]:
        return [label for label in x.labels if label not in self.batch + self.summed]

    def size(self, labels: Sequence[Any]) -> int:
        return math.prod(self.sizes[label] for label in labels)

    def arranged(self, b: Builder, x: _Labelled, *dims: Sequence[Label]) -> Value:
        """`x` with one dim for each list of labels. It is repeated along those that it lacks."""
        wanted = [label for dim in dims for label in dim]
        own = sorted(x.labels, key=wanted.index)
        value = x.value
        if own != list(x.labels):
            value = b.permuted(b.shaped(value, _long_sizes(value)), [*map(x.labels.index, own)])
        if own != wanted:
            value = b.broadcast(
                b.shaped(value, _long_sizes(value)),
                dims=tuple(map(wanted.index, own)),
                shape=tuple(self.size([label]) for label in wanted),
            )
        return b.shaped(value, [self.size(dim) for dim in dims])

    def as_result(self, b: Builder, x: Value, labels: Sequence[Label]) -> Value:
        """`x`, whose dims hold `labels` in this order, in the shape of the dot's result."""
        if list(labels) != list(self.result.labels):
            x = b.shaped(x, [self.size([label]) for label in labels])
            x = b.permuted(x, [labels.index(label) for label in self.result.labels])
        return b.shaped(x, spec_of(self.result.value).shape)


class Unmasker(Rewriter):
    """The new body, with a grouped product for each masked one of floats."""

    def __init__(self, body: Body) -> None:
        super().__init__(body)
        self._ids: dict[Any, Value] = {}
        self._kept: dict[str, str | None] = {}
        """What the product that is being replaced hands on to the grouped one."""
        for op in body.ops:
            is_candidate = isinstance(op, DotOp) and op.signature.spec.dtype in FLOATS
            if is_candidate and op.signature.rule.flops and (result := self._grouped(op)):
                self.define(op, result)
            else:
                self.copy(op, Unmasker)
        erase_unused(self.b, self.outputs)

    def _new(self, x: _Labelled) -> _Labelled:
        return x._replace(value=self.values[id(x.value)])

    def _rows(self, p: _Product, x: _Labelled, rows: list, features: list) -> Value:
        return self.b.to(p.arranged(self.b, self._new(x), rows, features), p.dtype)

    def _grouped(self, op: Op) -> Value | None:
        self.stand_in_for(op)
        if (word := precision_word([op])) is None:
            return None
        self._kept = {OWN_PRECISION: word or None, "named_scope": op.attribute("named_scope")}
        p, dtype = _Product(op), op.signature.spec.dtype
        left, right = _masked(p.left), _masked(p.right)
        if left and right and left[0] == right[0] and left[0].group in p.batch:
            return self._outer(p, left[0], left[1], right[1], dtype)
        for masked, dense, weights in ((left, p.left, p.right), (right, p.right, p.left)):
            if masked and masked[0].group in p.summed:
                return self._matmul(p, *masked, p.free(dense), weights, dtype)
        return None

    def _matmul(
        self, p: _Product, groups: _Groups, x: _Labelled, free: list, w: _Labelled, dtype: str
    ) -> Value | None:
        b, rows, columns = self.b, p.batch + free, p.free(w)
        inner = [label for label in p.summed if label != groups.group]
        if not {groups.row, *groups.ends.labels} <= {groups.group, *rows}:
            return None
        transpose = bool(inner and columns) and w.labels[-1] in inner
        matrix = (columns, inner) if transpose else (inner, columns)
        product = b.grouped_matmul(
            self._rows(p, x, rows, inner),
            p.arranged(b, self._new(w), [*p.batch, groups.group], *matrix),
            self._experts(p, groups, p.batch, rows),
            transpose=transpose,
            dtype=dtype,
            **self._kept,
        )
        return p.as_result(b, product, rows + columns)

    def _outer(
        self, p: _Product, groups: _Groups, x: _Labelled, y: _Labelled, dtype: str
    ) -> Value | None:
        b, batch = self.b, [label for label in p.batch if label != groups.group]
        rows, left, right = batch + p.summed, p.free(p.left), p.free(p.right)
        if not {groups.row, *groups.ends.labels} <= {groups.group, *rows}:
            return None
        product = b.grouped_outer(
            self._rows(p, x, rows, left),
            self._rows(p, y, rows, right),
            self._experts(p, groups, batch, rows),
            experts=p.size(p.batch),
            dtype=dtype,
            **self._kept,
        )
        return p.as_result(b, product, [*batch, groups.group, *left, *right])

    def _experts(self, p: _Product, groups: _Groups, batch: list, rows: list) -> Value:
        """The expert of each row. Each position of the batch dims has experts of its own."""
        b, count = self.b, p.size([groups.group])
        ids = self._group_of_rows(p, groups)
        if not batch:
            return p.arranged(b, ids, rows)
        within = p.arranged(b, ids, batch, rows[len(batch) :])
        first = b.mul(b.positions(spec_of(within).shape, 0), count)
        numbered = b.select(b.compare(within, count, test="lt"), b.add(within, first), -1)
        return b.shaped(numbered, [p.size(rows)])

    def _group_of_rows(self, p: _Product, groups: _Groups) -> _Labelled:
        b, rows, ends = self.b, p.size([groups.row]), self._new(groups.ends)
        outer = [label for label in ends.labels if label != groups.group]
        if outer:
            ends_last = p.arranged(b, ends, outer, [], [groups.group])
            positions = b.positions((rows, 1), 0, spec_of(ends_last).dtype)
            passed = b.reduce_sum(
                b.to(b.compare(positions, ends_last, test="ge"), "i32"), axes=(2,)
            )
            labels = (*outer, groups.row)
            return _Labelled(b.shaped(passed, [p.size([label]) for label in labels]), labels)
        if (ends.value, rows) not in self._ids:
            line = p.arranged(b, ends, [groups.group])
            self._ids[ends.value, rows] = group_of_rows(b, line, rows)
        return _Labelled(self._ids[ends.value, rows], (groups.row,))


def group_of_rows(b: Builder, ends: Value, rows: int) -> Value:
    """The group of each of `rows` rows, of which group `g` has those up to `ends[g]`."""
    sums, count = ends.owner, spec_of(ends).size
    running = {"dim": 0, "reduce": "sum", "reverse": False}
    if isinstance(sums, CumulativeOp) and sums.signature.attrs == running:
        sizes = sums.inputs[0]
    else:
        starts = b.pad(b.slice(ends, start=(0,), stop=(count - 1,)), 0, low=(1,), high=(0,))
        sizes = b.sub(ends, starts)
    return b.group_ids(sizes if spec_of(sizes).dtype == "i64" else b.to(sizes, "i32"), rows=rows)
