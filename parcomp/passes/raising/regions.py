"""The values that are computed from a product of queries and keys, and where they end."""

from __future__ import annotations

import heapq
from collections.abc import Iterator
from typing import Any, NamedTuple

from parcomp.dialects.control import ScanOp
from parcomp.dialects.nn.activations import TanhGradientOp
from parcomp.dialects.nn.contractions import DotOp, MatmulOp
from parcomp.dialects.nn.dropout import DropoutOp
from parcomp.dialects.nn.elementwise import Elementwise
from parcomp.dialects.nn.indexing import GatherOp
from parcomp.dialects.nn.reductions import ArgmaxOp, Reduce, ReduceSumOp
from parcomp.dialects.nn.slicing import ConcatOp, SliceOp
from parcomp.dialects.nn.softmax import AlongDim, AlongDimGradient, SoftmaxOp
from parcomp.dialects.nn.unary import ExpOp
from parcomp.dialects.nn.views import BroadcastOp, Reshaping, TransposeOp
from parcomp.ir.attributes import Value, spec_of
from parcomp.ir.builder import YieldOp
from parcomp.ir.function import Function
from parcomp.ir.op import Op
from parcomp.passes.raising.idioms import sink_ending_in, sink_starting_with
from parcomp.passes.raising.indices import (
    Index,
    Mismatch,
    View,
    by_dim,
    joined,
    overlap,
    product_indices,
    same_digits,
    transposed,
    whole,
)
from parcomp.passes.raising.values import Values, is_float_cast
from parcomp.sharding.spec import FLOATS

PRODUCTS = DotOp | MatmulOp
_KEEPS_ORDER = (
    Elementwise | Reshaping | BroadcastOp | AlongDim | AlongDimGradient | TanhGradientOp | DropoutOp
)
_REDUCES = Reduce | ArgmaxOp | GatherOp
"""PyTorch takes a maximum by finding its place, and then gathering it."""
_MOST_OPS = 300
"""A softmax and its gradient take a tenth of this. A longer chain is the rest of the model."""


def is_empty(op: Op) -> bool:
    return not all(spec.size for spec in op.signature.tensors)


def score_products(function: Function) -> Iterator[Op]:
    """The products from which only elementwise ops and views lead to an exponential."""
    seen: set[Op] = set()
    for end in function.find(ExpOp | SoftmaxOp | SliceOp):
        pending: list[Any] = [end] if isinstance(end, ExpOp | SoftmaxOp) else []
        if sink := sink_ending_in(end):
            pending.append(sink.join.inputs[0].owner)
        while pending:
            op = pending.pop()
            if not isinstance(op, Op) or op in seen or is_empty(op):
                continue
            if op.signature.spec.size != end.signature.spec.size:
                continue
            seen.add(op)
            if isinstance(op, PRODUCTS) and op.signature.spec.dtype in FLOATS:
                yield op
            elif isinstance(op, _KEEPS_ORDER | TransposeOp):
                pending += [operand.owner for operand in op.inputs]


class Exit(NamedTuple):
    """A product or a sum that reads a tensor as large as the scores."""

    op: Op
    weights: View
    other: View | None
    """The other operand of a product."""
    result: View


def _after(op: Op, index: Index) -> Index:
    """The index of the result, from that of an operand of the same size."""
    if isinstance(op, TransposeOp):
        return transposed(index, op.signature.operands[0].shape, op.signature.attrs["perm"])
    return index


def _kept_and_reduced(op: Op, index: Index) -> tuple[Index, Index]:
    attrs = op.signature.attrs
    axes = attrs["axes"] if isinstance(op, Reduce) else (attrs["dim"],)
    dims = by_dim(index, op.signature.operands[0].shape)
    kept = joined(dim for d, dim in enumerate(dims) if d not in axes)
    return kept, joined(dims[d] for d in sorted(axes))


def summed_further(values: Values, view: View, kept: Index) -> View:
    """The sum that is all that becomes of `view`, if it spares the `kept` digits; else `view`."""
    current = view
    while current.value.has_one_use():
        op: Any = current.value.get_user_of_unique_use()
        if values.is_pinned(op):
            break
        if isinstance(op, ReduceSumOp):
            index, reduced = _kept_and_reduced(op, current.order)
            return view if overlap(reduced, kept) else View(op.result, index)
        if not (isinstance(op, Reshaping | TransposeOp) or is_float_cast(op)):
            break
        current = View(op.result, _after(op, current.order))
    return view


class Region:
    """All that is computed from the result of `product` before the next products.

    It raises `Mismatch` if any of that is needed elsewhere.
    """

    def __init__(self, product: Op, position: dict[Any, int]) -> None:
        self.product, self._position = product, position
        self.scores = View(product.result, whole(product.signature.spec.size))
        self.keys: Index = ()
        """The digits that the first reduction runs over."""
        self.ops = [product]
        self.exits: list[Exit] = []
        self.values: dict[Value, Index | None] = {}
        """Those as large as the scores have an index, where it is known."""
        self._pending: list[tuple[int, Op]] = []
        self._add(*self.scores)
        while self._pending:
            _, op = heapq.heappop(self._pending)
            self._visit(op)
        if not self.keys or not self.exits:
            raise Mismatch("it has no softmax followed by a product")

    def _add(self, value: Value, index: Index | None, stacked: int = 0) -> None:
        """`stacked` counts the leading dims that loops have added."""
        self.values[value] = index
        for use in value.uses:
            op: Any = use.operation
            loop = op.parent_op()
            if isinstance(op, YieldOp) and use.index >= loop.carries:
                self._add(loop.results[use.index], index, stacked + 1)
            elif isinstance(op, ScanOp) and use.index >= op.carries:
                is_sliced = use.index in op.roles(range(len(op.inputs))).sliced
                if is_sliced and not stacked:
                    raise Mismatch("a loop runs over its scores")
                self._add(op.body.inputs[use.index], index, stacked - is_sliced)
            elif stacked or not isinstance(op, Op) or op.has_body:
                raise Mismatch("its scores or probabilities are a result")
            elif op not in self.ops:
                self.ops.append(op)
                heapq.heappush(self._pending, (self._position[op], op))

    def _visit(self, op: Op) -> None:
        if is_empty(op):
            raise Mismatch("it has no elements")
        slots = [slot for slot, x in enumerate(op.inputs) if x in self.values]
        indices = [index for slot in slots if (index := self.values[op.inputs[slot]]) is not None]
        size, known = op.signature.spec.size, indices[0] if indices else None
        if isinstance(op, PRODUCTS) and len(slots) == 1 and known is not None:
            *operands, result = product_indices(op, slots[0], known)
            weights, other = (View(op.inputs[s], operands[s]) for s in (slots[0], 1 - slots[0]))
            self.exits.append(Exit(op, weights, other, View(op.result, result)))
            return
        if known is not None and isinstance(op, ConcatOp) and (found := sink_starting_with(op)):
            sink, ops = found
            self.ops += ops
            self.keys = self.keys or joined(
                [by_dim(known, sink.cut.signature.spec.shape)[sink.dim]]
            )
            self._add(sink.cut.result, known)
            return
        is_known_kind = isinstance(op, _KEEPS_ORDER | TransposeOp | _REDUCES)
        if not is_known_kind or size > spec_of(self.scores.value).size or len(self.ops) > _MOST_OPS:
            raise Mismatch(f"its scores or probabilities also go to {op.label or op.name}")
        if known is not None and isinstance(op, Reduce | AlongDim):
            kept, reduced = _kept_and_reduced(op, known)
            self.keys = self.keys or reduced
            if isinstance(op, ReduceSumOp) and reduced and not same_digits(reduced, self.keys):
                self.exits.append(Exit(op, View(op.inputs[0], known), None, View(op.result, kept)))
                return
        is_whole = known is not None and size == spec_of(self.scores.value).size
        self._add(op.result, _after(op, known) if is_whole and known is not None else None)
