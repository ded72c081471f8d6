"""Ops that make a tensor from numbers."""

from __future__ import annotations

from functools import partial
from typing import Any

from parcomp.importers.torch.ops.table import AtenBuilder, Operand, aten
from parcomp.ir.attributes import Value
from parcomp.sharding.spec import FLOATS


def _filled(value: Operand, b: AtenBuilder, *_: Any) -> Value:
    if isinstance(value, Value):
        return b.cast_like(value, b.out)
    return b.filled(b.out, b.stored(value, b.out.dtype))


aten("ones ones_like new_ones")(partial(_filled, 1))
aten("zeros zeros_like new_zeros zero")(partial(_filled, 0))
aten("empty empty_like new_empty empty_strided new_empty_strided empty_permuted")(
    partial(_filled, 0)
)


@aten("full full_like new_full fill scalar_tensor")
def full(b: AtenBuilder, *arguments: Any) -> Value:
    return _filled(arguments[-1], b)


@aten("arange")
def arange(b: AtenBuilder, *bounds: float) -> Value:
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    whole = b.out.dtype not in FLOATS or (start == int(start) and step == int(step))
    dtype = "i64" if whole else "f64"
    if (start, step) == (0, 1):
        return b.iota(dim=0, shape=b.out.shape, dtype=b.out.dtype)
    steps = b.iota(dim=0, shape=b.out.shape, dtype=dtype)
    return b.add(steps if step == 1 else b.mul(steps, b.typed(step, dtype)), b.typed(start, dtype))


@aten("prims.iota")
def iota(b: AtenBuilder, length: int, start: int, step: int, requires_grad: bool) -> Value:
    return arange(b, start, start + length * step, step)
