"""Which values of a model may lie outside the range of f16, which ends at 65,504."""

from __future__ import annotations

import numpy as np

from parcomp.dialects.nn.binary import MaximumOp, MinimumOp, MulOp, PowOp
from parcomp.dialects.nn.elementwise import SelectOp
from parcomp.dialects.nn.reductions import ReduceMeanOp
from parcomp.dialects.nn.sources import ConstantOp
from parcomp.dialects.nn.unary import Expm1Op, ExpOp, StopGradientOp
from parcomp.ir.attributes import Value
from parcomp.ir.function import Function
from parcomp.ir.op import Op
from parcomp.sharding.spec import FLOATS, numpy_dtype

_F16 = np.finfo(np.float16)
_GROWING = (ExpOp, Expm1Op, PowOp)
_KEEPING_SIZE = (MulOp, SelectOp, MaximumOp, MinimumOp, ReduceMeanOp, StopGradientOp)
"""Like linear ops, these give a huge or tiny result from such an operand."""


def _fits(constant: ConstantOp) -> bool:
    signature = constant.signature
    flat = np.frombuffer(signature.attrs["value"], numpy_dtype(signature.spec.dtype))
    sizes = np.abs(flat.astype(np.float64))
    largest = sizes.max(initial=0, where=np.isfinite(sizes))
    return largest == 0 or float(_F16.smallest_normal) <= largest <= float(_F16.max)


def _leaves_range(op: Op) -> bool:
    if isinstance(op, ConstantOp):
        return not _fits(op)
    squares = isinstance(op, MulOp) and op.inputs[0] is op.inputs[1]
    return squares or isinstance(op, _GROWING)


def beyond_f16(function: Function) -> set[Value]:
    """Exponentials, powers, constants such as a mask's -1e9 or an epsilon, and their multiples."""
    values: set[Value] = set()
    for op in function.ops:
        if op.has_body or op.signature.spec.dtype not in FLOATS:
            continue
        keeps_size = op.signature.rule.linear or isinstance(op, _KEEPING_SIZE)
        if _leaves_range(op) or (keeps_size and not values.isdisjoint(op.inputs)):
            values.add(op.result)
    return values
