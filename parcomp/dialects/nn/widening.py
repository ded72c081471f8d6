"""Building ops on 16-bit floats so that they give f32, for sums that must not be rounded yet."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from parcomp.dialects.nn.base import widened
from parcomp.dialects.nn.contractions import DotOp, MatmulOp, matmul_in
from parcomp.dialects.nn.experts import GroupedMatmulOp, GroupedOuterOp
from parcomp.ir.attributes import Value
from parcomp.ir.builder import Builder
from parcomp.ir.op import Op

MATRIX_PRODUCTS = (DotOp, MatmulOp, GroupedMatmulOp, GroupedOuterOp)


def in_f32(b: Builder, kind: type[Op], operands: Sequence[Value], attrs: dict[str, Any]) -> Value:
    """The op with an f32 result. A matrix product still multiplies its 16-bit operands."""
    if kind is MatmulOp:
        return matmul_in(b, "f32", *operands, **attrs)
    if kind not in MATRIX_PRODUCTS:
        operands = [widened(b, operand) for operand in operands]
    return b.op(kind, *operands, **(attrs | {"dtype": "f32"} if "dtype" in attrs else attrs))
