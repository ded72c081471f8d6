"""Ops that work on the bits of numbers."""

from __future__ import annotations

from parcomp.dialects.xla import AnnotationOp
from parcomp.importers.stablehlo.algebra import Algebra
from parcomp.importers.stablehlo.forms import Form
from parcomp.importers.stablehlo.graph import Node
from parcomp.importers.stablehlo.lowering.table import lowers
from parcomp.ir.op import require
from parcomp.sharding.spec import (
    ITEMSIZE,
    DType,
)

_MANTISSA_BITS = {"f16": 10, "bf16": 7, "f32": 23, "f64": 52}
_TO_BF16 = """func.func @main(%a0: {type}) -> ({type}) {{
%v1 = stablehlo.reduce_precision %a0, format = e8m7 : {type}
return %v1 : {type}
}}"""


def _width(dtype: DType) -> int:
    return 8 * ITEMSIZE[dtype]


def _unsigned(g: Algebra, x: Node) -> Node:
    return g.bitcast(x, f"ui{_width(x.dtype)}")


def ordered_bits(g: Algebra, x: Node) -> Node:
    """Integers that rise as floats do in their total order, from -NaN through -0 to NaN."""
    width = _width(x.dtype)
    bits = g.bitcast(x, f"i{width}")
    return g.bit_xor(bits, g.shift_right(g.shift_right_signed(bits, width - 1), 1))


@lowers("bitcast_convert", elementwise=True)
def _bitcast(g: Algebra, op: Form, x: Node) -> Node:
    """A wide element is a last dim of narrow ones, with the low bits first."""
    shape, dtype = op.spec
    old, new = _width(x.dtype), _width(dtype)
    if old == new:
        return g.bitcast(x, dtype)
    wide, parts = f"ui{max(old, new)}", max(old, new) // min(old, new)
    shifts = g.mul(g.iota((parts,), 0, wide), min(old, new))
    if old > new:
        bits = g.shift_right(g.reshape(_unsigned(g, x), (*x.shape, 1)), shifts)
        return g.bitcast(g.cast(bits, f"ui{new}"), dtype)
    bits = g.shift_left(g.cast(_unsigned(g, x), wide), shifts)
    return g.bitcast(g.reduce(bits, "sum", (len(shape),)), dtype)


def _ones(g: Algebra, bits: Node) -> Node:
    """Counts set bits in fields of 1, 2, 4... bits."""
    width = _width(bits.dtype)
    for level in range(width.bit_length() - 1):
        field = 1 << level
        mask = ((1 << width) - 1) // ((1 << field) + 1)
        bits = g.add(g.bit_and(bits, mask), g.bit_and(g.shift_right(bits, field), mask))
    return bits


@lowers("popcnt", elementwise=True)
def _popcnt(g: Algebra, op: Form, x: Node) -> Node:
    return g.bitcast(_ones(g, _unsigned(g, x)), x.dtype)


@lowers("count_leading_zeros", elementwise=True)
def _leading_zeros(g: Algebra, op: Form, x: Node) -> Node:
    bits = _unsigned(g, x)
    for level in range(_width(x.dtype).bit_length() - 1):
        bits = g.bit_or(bits, g.shift_right(bits, 1 << level))
    return g.bitcast(_ones(g, g.bit_not(bits)), x.dtype)


@lowers("chlo.next_after", elementwise=True)
def _next_after(g: Algebra, op: Form, x: Node, goal: Node) -> Node:
    bits, sign = _unsigned(g, x), 1 << _width(x.dtype) - 1
    outwards = g.compare(g.compare(x, "lt", goal), "eq", g.compare(x, "gt", 0))
    moved = g.select(outwards, g.add(bits, 1), g.sub(bits, 1))
    least = g.bit_or(g.bit_and(_unsigned(g, goal), sign), 1)
    y = g.bitcast(g.select(g.compare(x, "eq", 0), least, moved), x.dtype)
    differ = g.bit_or(g.compare(x, "lt", goal), g.compare(x, "gt", goal))
    return g.select(differ, y, g.select(g.compare(x, "eq", x), goal, x))


@lowers("reduce_precision", elementwise=True)
def _reduce_precision(g: Algebra, op: Form, x: Node) -> Node:
    """Rounds to the nearest even; what the exponent cannot hold becomes zero or infinity."""
    exponent, mantissa = op.attrs["exponent_bits"], op.attrs["mantissa_bits"]
    width, own_mantissa = _width(x.dtype), _MANTISSA_BITS[x.dtype]
    own_exponent, dropped = width - 1 - own_mantissa, own_mantissa - mantissa
    require(exponent > 0 and mantissa >= 0, "the format needs an exponent bit; fix it")
    if dropped <= 0 and exponent >= own_exponent:
        return x
    if (x.dtype, exponent, mantissa) == ("f32", 8, 7):
        rounded = g.cast(g.cast(x, "bf16"), "f32")
        if rounded.static:
            return rounded
        # XLA may drop a pair of casts to keep more bits, which is what this op is there to stop.
        code = _TO_BF16.format(type=rounded.spec)
        return g.external(AnnotationOp, [rounded], what="reduce_precision", code=code)[0]
    bits = _unsigned(g, x)
    if dropped > 0:
        bias = g.add(g.bit_and(g.shift_right(bits, dropped), 1), (1 << dropped - 1) - 1)
        bits = g.bit_and(g.add(bits, bias), (1 << width) - (1 << dropped))
    if exponent < own_exponent:
        infinity = (1 << own_exponent) - 1 << own_mantissa
        middle, reach = (1 << own_exponent - 1) - 1, (1 << exponent - 1) - 1
        power, zero = g.bit_and(bits, infinity), g.bit_and(bits, 1 << width - 1)
        too_large = g.compare(power, "gt", middle + reach << own_mantissa)
        too_small = g.compare(power, "le", middle - reach << own_mantissa)
        bits = g.select(too_large, g.bit_or(zero, infinity), g.select(too_small, zero, bits))
    return g.select(g.compare(x, "ne", x), x, g.bitcast(bits, x.dtype))
