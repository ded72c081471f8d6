"""Arithmetic, comparisons and conversions."""

from __future__ import annotations

import math
from collections.abc import Callable

from parcomp.importers.stablehlo.algebra import Algebra
from parcomp.importers.stablehlo.forms import Form
from parcomp.importers.stablehlo.graph import Node
from parcomp.importers.stablehlo.lowering.bits import ordered_bits
from parcomp.importers.stablehlo.lowering.table import lowers
from parcomp.sharding.spec import (
    FLOATS,
)

_SAME = "abs add atan2 ceil floor log maximum minimum rsqrt sign sqrt tanh"
_DIRECT = {name: name for name in _SAME.split()} | {
    "and": "bit_and",
    "cosine": "cos",
    "divide": "div",
    "exponential": "exp",
    "exponential_minus_one": "expm1",
    "log_plus_one": "log1p",
    "logistic": "sigmoid",
    "multiply": "mul",
    "negate": "neg",
    "not": "bit_not",
    "or": "bit_or",
    "power": "pow",
    "remainder": "rem",
    "round_nearest_even": "round",
    "select": "select",
    "shift_left": "shift_left",
    "shift_right_arithmetic": "shift_right_signed",
    "shift_right_logical": "shift_right",
    "sine": "sin",
    "subtract": "sub",
    "xor": "bit_xor",
    "chlo.erf": "erf",
    "chlo.erf_inv": "erf_inv",
    "chlo.erfc": "erfc",
}


@lowers(*_DIRECT, elementwise=True)
def _direct(g: Algebra, op: Form, *operands: Node) -> Node:
    return g.map(_DIRECT[op.name.removeprefix("stablehlo.")], *operands)


@lowers("constant", "chlo.constant", "sdy.constant", "arith.constant", elementwise=True)
def _constant(g: Algebra, op: Form) -> Node:
    return g.expand(g.literal(op.attrs["value"]), op.spec.shape)


@lowers("convert", elementwise=True)
def _convert(g: Algebra, op: Form, x: Node) -> Node:
    return g.cast(x, op.spec.dtype)


@lowers("compare", elementwise=True)
def _compare(g: Algebra, op: Form, x: Node, y: Node) -> Node:
    if op.attrs.get("compare_type") == "TOTALORDER" and x.dtype in FLOATS:
        x, y = ordered_bits(g, x), ordered_bits(g, y)
    return g.compare(x, op.attrs["comparison_direction"].lower(), y)


@lowers("clamp", elementwise=True)
def _clamp(g: Algebra, op: Form, low: Node, x: Node, high: Node) -> Node:
    return g.clamp(x, low, high)


@lowers("fma", elementwise=True)
def _multiply_add(g: Algebra, op: Form, x: Node, y: Node, z: Node) -> Node:
    """A product of 16-bit floats is exact in f32. XLA fuses a wider one with its sum by itself."""
    wide = "f32" if x.dtype in ("f16", "bf16") else x.dtype
    x, y, z = (g.cast(operand, wide) for operand in (x, y, z))
    return g.cast(g.add(g.mul(x, y), z), op.spec.dtype)


@lowers("chlo.square", elementwise=True)
def _square(g: Algebra, op: Form, x: Node) -> Node:
    return g.mul(x, x)


def _with_sign(g: Algebra, magnitude: Callable[[Node], Node], x: Node) -> Node:
    """An odd function from its right half. Unlike `abs`, this keeps the slope at zero."""
    negative = g.compare(x, "lt", 0)
    y = magnitude(g.select(negative, g.neg(x), x))
    return g.select(negative, g.neg(y), y)


def _round_away(g: Algebra, x: Node) -> Node:
    nearest = g.round(x)
    tie = g.compare(g.abs(g.sub(x, nearest)), "eq", 0.5)
    return g.select(tie, g.add(x, g.mul(g.sign(x), 0.5)), nearest)


def _other_leg(g: Algebra, x: Node) -> Node:
    return g.sqrt(g.mul(g.sub(1, x), g.add(1, x)))


def _sinh(g: Algebra, x: Node) -> Node:
    # From the half angle, so that nothing overflows before the result does.
    half = g.mul(x, 0.5)
    return g.mul(g.sub(g.expm1(half), g.expm1(g.neg(half))), _cosh(g, half))


def _cosh(g: Algebra, x: Node) -> Node:
    root = g.exp(g.mul(x, 0.5))
    return g.add(g.mul(g.mul(root, 0.5), root), g.div(g.div(0.5, root), root))


def _far_out(g: Algebra, x: Node, near: Node) -> Node:
    """`asinh` and `acosh` are both `log(2x)` long before `x * x` overflows."""
    return g.select(g.compare(x, "gt", 1e9), g.add(g.log(g.maximum(x, 1)), math.log(2)), near)


def _asinh(g: Algebra, x: Node) -> Node:
    square = g.mul(x, x)
    return _far_out(g, x, g.log1p(g.add(x, g.div(square, g.add(1, g.sqrt(g.add(square, 1)))))))


def _acosh(g: Algebra, x: Node) -> Node:
    over = g.sub(x, 1)
    return _far_out(g, x, g.log1p(g.add(over, g.mul(g.sqrt(over), g.sqrt(g.add(x, 1))))))


_FORMULAS: dict[str, Callable[[Algebra, Node], Node]] = {
    "stablehlo.cbrt": lambda g, x: _with_sign(g, lambda a: g.pow(a, 1 / 3), x),
    "stablehlo.exp2": lambda g, x: g.pow(2, x),
    "stablehlo.log2": lambda g, x: g.div(g.log(x), math.log(2)),
    "stablehlo.is_finite": lambda g, x: g.compare(g.abs(x), "lt", math.inf),
    "stablehlo.round_nearest_afz": _round_away,
    "stablehlo.tan": lambda g, x: g.div(g.sin(x), g.cos(x)),
    "chlo.acos": lambda g, x: g.atan2(_other_leg(g, x), x),
    "chlo.acosh": _acosh,
    "chlo.asin": lambda g, x: g.atan2(x, _other_leg(g, x)),
    "chlo.asinh": lambda g, x: _with_sign(g, lambda a: _asinh(g, a), x),
    "chlo.atan": lambda g, x: g.atan2(x, 1),
    "chlo.atanh": lambda g, x: g.mul(g.sub(g.log1p(x), g.log1p(g.neg(x))), 0.5),
    "chlo.cosh": _cosh,
    "chlo.is_inf": lambda g, x: g.compare(g.abs(x), "eq", math.inf),
    "chlo.is_neg_inf": lambda g, x: g.compare(x, "eq", -math.inf),
    "chlo.is_pos_inf": lambda g, x: g.compare(x, "eq", math.inf),
    "chlo.sinh": _sinh,
    "chlo.tan": lambda g, x: g.div(g.sin(x), g.cos(x)),
}


@lowers(*_FORMULAS, elementwise=True)
def _formula(g: Algebra, op: Form, x: Node) -> Node:
    """16-bit floats are rounded once, at the end."""
    wide = g.cast(x, "f32") if x.dtype in ("f16", "bf16") else x
    return g.cast(_FORMULAS[op.name](g, wide), op.spec.dtype)
