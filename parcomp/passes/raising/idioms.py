"""Two forms of softmax that are no polynomials in the scores, and so are known by their ops."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from parcomp.dialects.nn.base import replaced
from parcomp.dialects.nn.binary import SubOp
from parcomp.dialects.nn.elementwise import CompareOp, SelectOp
from parcomp.dialects.nn.reductions import ReduceMaxOp
from parcomp.dialects.nn.slicing import ConcatOp, SliceOp
from parcomp.dialects.nn.softmax import SoftmaxOp
from parcomp.dialects.nn.sources import constant_of, is_zero
from parcomp.dialects.nn.unary import BitNotOp
from parcomp.ir.attributes import Value, spec_of
from parcomp.ir.op import Op
from parcomp.passes.raising.values import is_float_cast

_MOST_OPS_OF_SINK = 16


def _operand(value: Value | None, kind: type[Op], **attrs: Any) -> Value | None:
    """The first operand of the op that gives `value`, if it is such an op."""
    op = value and value.owner
    return op.inputs[0] if isinstance(op, kind) and op.signature.attrs == attrs else None


def _tested_for_minus_infinity(value: Any) -> Value | None:
    x = _operand(value, CompareOp, test="eq")
    return x if x and np.all(constant_of(value.owner.inputs[1]) == -np.inf) else None


def safe_softmax_operand(op: Any) -> Value | None:
    """The `x` of `select(blind, 0, softmax(x))`, where `blind` says that all of a row is minus
    infinity. PyTorch's attention has this in two spellings."""
    if not isinstance(op, SelectOp) or not isinstance(softmax := op.inputs[2].owner, SoftmaxOp):
        return None
    (blind, zero, _), x = op.inputs, softmax.inputs[0]
    if _operand(x, SelectOp) is blind:
        x = x.owner.inputs[2]  # type: ignore[union-attr]
    along = {"axes": (softmax.signature.attrs["dim"],), "keep_dims": True}
    by_maximum = _operand(_tested_for_minus_infinity(blind), ReduceMaxOp, **along)
    sees = _operand(_operand(blind, BitNotOp), ReduceMaxOp, **along)
    by_element = _tested_for_minus_infinity(_operand(sees, BitNotOp))
    return x if is_zero(zero) and x in (by_maximum, by_element) else None


class Sink(NamedTuple):
    """A softmax over the scores and one more column, whose own weight is then cut off."""

    join: Op
    cut: Op
    dim: int


def _before_casts(value: Value) -> Any:
    op: Any = value.owner
    while is_float_cast(op):
        op = op.inputs[0].owner
    return op


def sink_ending_in(cut: Any) -> Sink | None:
    if not isinstance(cut, SliceOp):
        return None
    if not isinstance(softmax := _before_casts(cut.inputs[0]), SoftmaxOp):
        return None
    dim, join = softmax.signature.attrs["dim"], _before_casts(softmax.inputs[0])
    shape, attrs = softmax.signature.spec.shape, cut.signature.attrs
    column = replaced(shape, dim, 1)
    if isinstance(join, SubOp) and spec_of(join.inputs[1]).shape == column:
        join = _before_casts(join.inputs[0])
    if not isinstance(join, ConcatOp) or join.signature.attrs["dim"] != dim:
        return None
    is_whole = not any(attrs["start"]) and max(attrs["step"], default=1) == 1
    shapes = [spec.shape for spec in join.signature.operands]
    fits = shapes == [cut.signature.spec.shape, column] and join.signature.spec.shape == shape
    return Sink(join, cut, dim) if is_whole and fits else None


def sink_starting_with(join: Op) -> tuple[Sink, list[Op]] | None:
    """With all its ops, if nothing but the cut weights leaves them."""
    ops, cuts = [join], []
    for op in ops:
        for use in (use for result in op.results for use in result.uses):
            user: Any = use.operation
            if not isinstance(user, Op) or user.has_body or len(ops) > _MOST_OPS_OF_SINK:
                return None
            if (sink := sink_ending_in(user)) and sink.join is join:
                cuts.append(sink)
            elif user not in ops:
                ops.append(user)
    return (cuts[0], [*ops, cuts[0].cut]) if len(cuts) == 1 else None
