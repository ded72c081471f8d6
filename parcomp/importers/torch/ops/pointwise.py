"""Elementwise ops. Operands take the dtype of the traced result, which is PyTorch's promotion."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from parcomp.dialects.nn.sources import ConstantOp
from parcomp.importers.torch.ops.table import AtenBuilder, Operand, aten, is_float
from parcomp.ir.attributes import Value, spec_of
from parcomp.sharding.spec import BOOL, FLOATS, SIGNED


def _unary(kind: str, b: AtenBuilder, x: Value) -> Value:
    return getattr(b, kind)(b.typed(x))


def _binary(kind: str, b: AtenBuilder, x: Operand, y: Operand) -> Value:
    return getattr(b, kind)(b.typed(x), b.typed(y))


def _rounding(kind: str, b: AtenBuilder, x: Value) -> Value:
    return getattr(b, kind)(x) if is_float(x) else x


def _formula(formula: Callable[..., Value], b: AtenBuilder, x: Value) -> Value:
    return formula(b, b.wide(x))


def _compare(test: str, b: AtenBuilder, x: Operand, y: Operand) -> Value:
    dtype = b.promoted_dtype()
    return b.compare(b.typed(x, dtype), b.typed(y, dtype), test=test)


def _cosine_of_arcsine(b: AtenBuilder, x: Value) -> Value:
    return b.sqrt(b.mul(b.sub(1, x), b.add(1, x)))


def _asinh(b: AtenBuilder, x: Value) -> Value:
    # Unlike abs, this has a slope at 0.
    sign = b.select(b.compare(x, 0, test="lt"), b.scalar(-1, spec_of(x).dtype), 1)
    size, square = b.mul(x, sign), b.mul(x, x)
    return b.mul(sign, b.log1p(b.add(size, b.div(square, b.add(1, b.sqrt(b.add(1, square)))))))


_FORMULAS: dict[str, Callable[..., Value]] = {
    "reciprocal": lambda b, x: b.div(1, x),
    "log2": lambda b, x: b.div(b.log(x), math.log(2)),
    "log10": lambda b, x: b.div(b.log(x), math.log(10)),
    "exp2": lambda b, x: b.pow(2, x),
    "tan": lambda b, x: b.div(b.sin(x), b.cos(x)),
    "sinh": lambda b, x: b.mul(b.sub(b.expm1(x), b.expm1(b.neg(x))), 0.5),
    "cosh": lambda b, x: b.mul(b.add(b.exp(x), b.exp(b.neg(x))), 0.5),
    "asin": lambda b, x: b.atan2(x, _cosine_of_arcsine(b, x)),
    "acos": lambda b, x: b.atan2(_cosine_of_arcsine(b, x), x),
    "atan": lambda b, x: b.atan2(x, 1),
    "asinh": _asinh,
    "acosh": lambda b, x: b.log(b.add(x, b.mul(b.sqrt(b.sub(x, 1)), b.sqrt(b.add(x, 1))))),
    "atanh": lambda b, x: b.mul(b.sub(b.log1p(x), b.log1p(b.neg(x))), 0.5),
}
_UNARY = {
    "erfinv": "erf_inv",
    "sgn": "sign",
    "prims.round": "round",
    "bitwise_not logical_not": "bit_not",
    **{name: name for name in ("neg", "abs", "sign", "relu", "sqrt", "rsqrt", "sin", "cos")},
    **{name: name for name in ("exp", "expm1", "log", "log1p", "tanh", "sigmoid", "erf", "erfc")},
}
_BINARY = {
    "maximum max.other": "maximum",
    "minimum min.other": "minimum",
    "atan2": "atan2",
    "fmod": "rem",
    "prims.mul": "mul",
    "prims.div": "div",
    "bitwise_and logical_and __and__": "bit_and",
    "bitwise_or logical_or __or__": "bit_or",
    "bitwise_xor logical_xor __xor__": "bit_xor",
    "bitwise_left_shift __lshift__": "shift_left",
}

for _names, _kind in _UNARY.items():
    aten(_names)(partial(_unary, _kind))
for _names, _kind in _BINARY.items():
    aten(_names)(partial(_binary, _kind))
for _names, _function in _FORMULAS.items():
    aten(_names)(partial(_formula, _function))
for _kind in ("floor", "ceil", "round"):
    aten(_kind)(partial(_rounding, _kind))
for _kind in ("eq", "ne", "lt", "le", "gt", "ge"):
    aten(_kind)(partial(_compare, _kind))


def _promoted(b: AtenBuilder, *operands: Operand) -> list[Value]:
    """PyTorch does not round a Python number to 16 bits before it uses it."""
    dtype = b.out.dtype
    exact = all(isinstance(x, Value) or float(b.stored(x, dtype)) == x for x in operands)
    return [b.typed(x) if exact else b.wide(x) for x in operands]


def _scaled(b: AtenBuilder, x: Operand, y: Operand, alpha: float) -> list[Value]:
    x, y, factor = _promoted(b, x, y, alpha)
    return [x, y if alpha == 1 else b.mul(y, factor)]


@aten("add")
def add(b: AtenBuilder, x: Operand, y: Operand, alpha: float = 1) -> Value:
    if b.out.dtype == BOOL:
        return b.bit_or(b.typed(x), b.typed(y if alpha else False))
    return b.add(*_scaled(b, x, y, alpha))


@aten("sub")
def sub(b: AtenBuilder, x: Operand, y: Operand, alpha: float = 1) -> Value:
    return b.sub(*_scaled(b, x, y, alpha))


@aten("rsub")
def rsub(b: AtenBuilder, x: Operand, y: Operand, alpha: float = 1) -> Value:
    return sub(b, y, x, alpha)


@aten("mul")
def mul(b: AtenBuilder, x: Operand, y: Operand) -> Value:
    return (b.bit_and if b.out.dtype == BOOL else b.mul)(*_promoted(b, x, y))


@aten("div true_divide")
def div(b: AtenBuilder, x: Operand, y: Operand, rounding_mode: str | None = None) -> Value:
    if rounding_mode == "floor":
        return floor_divide(b, x, y)
    quotient = b.div(*_promoted(b, x, y))
    return trunc(b, quotient) if rounding_mode else quotient


@aten("floor_divide")
def floor_divide(b: AtenBuilder, x: Operand, y: Operand) -> Value:
    if b.out.dtype not in FLOATS:
        return b.floor_div(b.typed(x), b.typed(y))
    # As in Python, 1 // 0.1 is 9, although 1 / 0.1 rounds to 10.
    x, y = b.wide(x), b.wide(y)
    quotient = b.round(b.div(b.sub(x, _remainder(b, x, y)), y))
    return b.select(b.compare(y, 0, test="eq"), b.floor_div(x, y), quotient)


def _remainder(b: AtenBuilder, x: Value, y: Value) -> Value:
    rest = b.rem(x, y)
    opposed = b.bit_xor(b.compare(rest, 0, test="lt"), b.compare(y, 0, test="lt"))
    return b.select(b.bit_and(opposed, b.compare(rest, 0, test="ne")), b.add(rest, y), rest)


@aten("remainder")
def remainder(b: AtenBuilder, x: Operand, y: Operand) -> Value:
    return _remainder(b, *_promoted(b, x, y))


@aten("trunc")
def trunc(b: AtenBuilder, x: Value) -> Value:
    return b.select(b.compare(x, 0, test="lt"), b.ceil(x), b.floor(x)) if is_float(x) else x


@aten("pow")
def power(b: AtenBuilder, x: Operand, y: Operand) -> Value:
    base, exponent = _promoted(b, x, y)
    if isinstance(y, Value) or y not in (0.5, -0.5, 1, 2, 3):
        return b.pow(base, exponent)
    if abs(y) == 0.5:
        return b.sqrt(base) if y > 0 else b.rsqrt(base)
    product = base
    for _ in range(int(y) - 1):
        product = b.mul(product, base)
    return product


@aten("square")
def square(b: AtenBuilder, x: Value) -> Value:
    return power(b, x, 2)


@aten("bitwise_right_shift __rshift__")
def shift_right(b: AtenBuilder, x: Operand, y: Operand) -> Value:
    return _binary("shift_right_signed" if b.out.dtype in SIGNED else "shift_right", b, x, y)


@aten("isnan")
def isnan(b: AtenBuilder, x: Value) -> Value:
    return b.compare(x, x, test="ne")


@aten("isinf")
def isinf(b: AtenBuilder, x: Value) -> Value:
    return b.compare(b.abs(x), math.inf, test="eq") if is_float(x) else b.filled(b.out, False)


@aten("signbit prims.signbit")
def signbit(b: AtenBuilder, x: Value) -> Value:
    bits = b.bitcast(x, dtype="i" + spec_of(x).dtype[-2:]) if is_float(x) else x
    return b.compare(bits, 0, test="lt")


def _ignoring_nan(test: str, b: AtenBuilder, x: Value, y: Value) -> Value:
    x, y = b.typed(x), b.typed(y)
    return b.select(b.bit_or(b.compare(x, y, test=test), isnan(b, y)), x, y)


aten("fmax")(partial(_ignoring_nan, "ge"))
aten("fmin")(partial(_ignoring_nan, "le"))


@aten("where")
def where(b: AtenBuilder, condition: Value, x: Operand, y: Operand) -> Value:
    return b.select(b.to(condition, BOOL), b.typed(x), b.typed(y))


@aten("masked_fill")
def masked_fill(b: AtenBuilder, x: Value, mask: Value, value: Operand) -> Value:
    return where(b, mask, value, x)


def _bounded(b: AtenBuilder, x: Value, bound: Operand | None, test: str) -> Value:
    """`bound` where `x` is beyond it. `test` says which of them gets the gradient of a tie."""
    if bound is None:
        return x
    limit = b.typed(bound)
    beyond = b.compare(x, limit, test=test)
    if isinstance(bound, Value) and is_float(limit):
        beyond = b.bit_or(beyond, isnan(b, limit))
    return b.select(beyond, limit, x)


@aten("clamp clamp_min clip")
def clamp(b: AtenBuilder, x: Value, low: Operand | None, high: Operand | None = None) -> Value:
    return _bounded(b, _bounded(b, b.typed(x), low, "lt"), high, "gt")


@aten("clamp_max")
def clamp_max(b: AtenBuilder, x: Value, high: Operand) -> Value:
    return clamp(b, x, None, high)


@aten("hardtanh relu6")
def hardtanh(b: AtenBuilder, x: Value, low: float = 0, high: float = 6) -> Value:
    return _bounded(b, _bounded(b, x, low, "le"), high, "ge")


@aten("hardsigmoid")
def hardsigmoid(b: AtenBuilder, x: Value) -> Value:
    return b.div(hardtanh(b, b.add(x, 3)), 6)


@aten("hardswish")
def hardswish(b: AtenBuilder, x: Value) -> Value:
    return b.mul(x, hardsigmoid(b, x))


@aten("gelu")
def gelu(b: AtenBuilder, x: Value, approximate: str) -> Value:
    return b.gelu(x, approximate=approximate == "tanh")


@aten("silu")
def silu(b: AtenBuilder, x: Value) -> Value:
    return b.mul(x, b.sigmoid(x))


@aten("leaky_relu")
def leaky_relu(b: AtenBuilder, x: Value, slope: float) -> Value:
    return b.select(b.compare(x, 0, test="gt"), x, b.typed(mul(b, x, slope)))


# PyTorch's decompositions of the next two overflow in the branch that is not taken, and the
# gradient of that is NaN.


@aten("elu")
def elu(b: AtenBuilder, x: Value, alpha: float, scale: float, input_scale: float) -> Value:
    x = b.wide(x)
    positive = b.compare(x, 0, test="gt")
    curve = b.mul(b.expm1(b.mul(b.select(positive, 0, x), input_scale)), alpha)
    return b.mul(b.select(positive, x, curve), scale)


@aten("softplus")
def softplus(b: AtenBuilder, x: Value, beta: float, threshold: float) -> Value:
    x = b.wide(x)
    scaled = b.mul(x, beta)
    straight = b.compare(scaled, threshold, test="gt")
    return b.select(straight, x, b.div(b.log1p(b.exp(b.select(straight, 0, scaled))), beta))


@aten("celu")
def celu(b: AtenBuilder, x: Value, alpha: float) -> Value:
    return elu(b, x, alpha, 1, 1 / alpha)


@aten("detach detach_copy")
def detach(b: AtenBuilder, x: Value) -> Value:
    constant = isinstance(x.owner, ConstantOp)
    return b.stop_gradient(x) if is_float(x) and not constant else x


@aten("to _to_copy type_as clone contiguous alias alias_copy lift_fresh lift_fresh_copy")
@aten("positive resolve_conj resolve_neg prims.convert_element_type")
def converted(b: AtenBuilder, x: Value, *_: Any, **__: Any) -> Value:
    # Through i64, as a float that a narrow integer cannot hold wraps and does not saturate.
    narrow = is_float(x) and b.out.dtype in ("i8", "ui8", "i16")
    return b.to(x, "i64") if narrow else x
