"""Elementwise ops of one operand."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from parcomp.dialects.nn.base import common_dtype, widened
from parcomp.dialects.nn.elementwise import Elementwise, Unary, pointwise
from parcomp.ir.attributes import Value, spec_of
from parcomp.ir.builder import Builder, register
from parcomp.sharding.rule import Rule
from parcomp.sharding.spec import BOOL, DTYPES, FLOATS, INTEGERS, NUMBERS, Spec


def _special() -> Any:
    import scipy.special  # Slow to load, and planning never needs it.

    return scipy.special


def _erf_slope(b: Builder, x: Value) -> Value:
    return b.mul(b.exp(b.neg(b.mul(x, x))), 2 / math.sqrt(math.pi))


@register
class NegOp(Unary):
    """`-x`."""

    name = "nn.neg"
    dtypes = NUMBERS
    linear = True
    evaluate = staticmethod(np.negative)

    @staticmethod
    def derivative(b: Builder, g: Value, y: Value, x: Value) -> Value:
        return b.neg(g)


@register
class AbsOp(Unary):
    """The magnitude. Its gradient at 0 is 0."""

    name = "nn.abs"
    dtypes = NUMBERS
    evaluate = staticmethod(np.abs)

    @staticmethod
    def derivative(b: Builder, g: Value, y: Value, x: Value) -> Value:
        return b.mul(g, b.sign(x))


@register
class SignOp(Unary):
    """-1, 0 or 1, and NaN for NaN."""

    name = "nn.sign"
    dtypes = NUMBERS
    evaluate = staticmethod(np.sign)


@register
class FloorOp(Unary):
    """Rounds down."""

    name = "nn.floor"
    evaluate = staticmethod(np.floor)


@register
class CeilOp(Unary):
    """Rounds up."""

    name = "nn.ceil"
    evaluate = staticmethod(np.ceil)


@register
class RoundOp(Unary):
    """Rounds to the nearest whole number, and halves to the even one."""

    name = "nn.round"
    evaluate = staticmethod(np.rint)


@register
class ExpOp(Unary):
    """`e ** x`."""

    name = "nn.exp"
    evaluate = staticmethod(np.exp)

    @staticmethod
    def derivative(b: Builder, g: Value, y: Value, x: Value) -> Value:
        return b.mul(g, y)


@register
class Expm1Op(Unary):
    """`e ** x - 1`, accurate near 0."""

    name = "nn.expm1"
    evaluate = staticmethod(np.expm1)

    @staticmethod
    def derivative(b: Builder, g: Value, y: Value, x: Value) -> Value:
        return b.mul(g, b.add(y, 1))


@register
class LogOp(Unary):
    """The natural logarithm."""

    name = "nn.log"
    evaluate = staticmethod(np.log)

    @staticmethod
    def derivative(b: Builder, g: Value, y: Value, x: Value) -> Value:
        return b.div(g, x)


@register
class Log1pOp(Unary):
    """`log(1 + x)`, accurate near 0."""

    name = "nn.log1p"
    evaluate = staticmethod(np.log1p)

    @staticmethod
    def derivative(b: Builder, g: Value, y: Value, x: Value) -> Value:
        return b.div(g, b.add(x, 1))


@register
class SqrtOp(Unary):
    """The square root."""

    name = "nn.sqrt"
    evaluate = staticmethod(np.sqrt)

    @staticmethod
    def derivative(b: Builder, g: Value, y: Value, x: Value) -> Value:
        return b.div(b.mul(g, 0.5), y)


@register
class RsqrtOp(Unary):
    """`1 / sqrt(x)`."""

    name = "nn.rsqrt"

    @staticmethod
    def evaluate(x: np.ndarray) -> np.ndarray:
        return 1 / np.sqrt(x)

    @staticmethod
    def derivative(b: Builder, g: Value, y: Value, x: Value) -> Value:
        return b.mul(g, b.mul(b.div(y, x), -0.5))


@register
class SinOp(Unary):
    """The sine."""

    name = "nn.sin"
    evaluate = staticmethod(np.sin)

    @staticmethod
    def derivative(b: Builder, g: Value, y: Value, x: Value) -> Value:
        return b.mul(g, b.cos(x))


@register
class CosOp(Unary):
    """The cosine."""

    name = "nn.cos"
    evaluate = staticmethod(np.cos)

    @staticmethod
    def derivative(b: Builder, g: Value, y: Value, x: Value) -> Value:
        return b.neg(b.mul(g, b.sin(x)))


@register
class TanhOp(Unary):
    """The hyperbolic tangent."""

    name = "nn.tanh"
    evaluate = staticmethod(np.tanh)

    @staticmethod
    def derivative(b: Builder, g: Value, y: Value, x: Value) -> Value:
        return b.mul(g, b.sub(1, b.mul(y, y)))


@register
class SigmoidOp(Unary):
    """`1 / (1 + e ** -x)`."""

    name = "nn.sigmoid"

    @staticmethod
    def evaluate(x: np.ndarray) -> np.ndarray:
        return 1 / (1 + np.exp(-x))

    @staticmethod
    def derivative(b: Builder, g: Value, y: Value, x: Value) -> Value:
        return b.mul(g, b.mul(y, b.sub(1, y)))


@register
class ErfOp(Unary):
    """The error function."""

    name = "nn.erf"

    @staticmethod
    def evaluate(x: np.ndarray) -> np.ndarray:
        return _special().erf(x)

    @staticmethod
    def derivative(b: Builder, g: Value, y: Value, x: Value) -> Value:
        return b.mul(g, _erf_slope(b, x))


@register
class ErfcOp(Unary):
    """`1 - erf(x)`, accurate for large `x`."""

    name = "nn.erfc"

    @staticmethod
    def evaluate(x: np.ndarray) -> np.ndarray:
        return _special().erfc(x)

    @staticmethod
    def derivative(b: Builder, g: Value, y: Value, x: Value) -> Value:
        return b.neg(b.mul(g, _erf_slope(b, x)))


@register
class ErfInvOp(Unary):
    """The inverse of `erf`."""

    name = "nn.erf_inv"

    @staticmethod
    def evaluate(x: np.ndarray) -> np.ndarray:
        return _special().erfinv(x)

    @staticmethod
    def derivative(b: Builder, g: Value, y: Value, x: Value) -> Value:
        return b.div(g, _erf_slope(b, y))


@register
class BitNotOp(Unary):
    """Flips every bit, or negates a boolean."""

    name = "nn.bit_not"
    dtypes = (*INTEGERS, BOOL)
    evaluate = staticmethod(np.invert)


@register
class StopGradientOp(Unary):
    """`x` itself, with a gradient of zero."""

    name = "nn.stop_gradient"
    dtypes = DTYPES
    evaluate = staticmethod(np.asarray)


@register
class ReluOp(Unary):
    """`max(x, 0)`. Its gradient at 0 is 0."""

    name = "nn.relu"
    dtypes = NUMBERS

    @staticmethod
    def evaluate(x: np.ndarray) -> np.ndarray:
        return np.maximum(x, 0)

    @staticmethod
    def derivative(b: Builder, g: Value, y: Value, x: Value) -> Value:
        return b.select(b.compare(y, 0, test="gt"), g, 0)

    @staticmethod
    def decompose(b: Builder, x: Value) -> Value:
        return b.maximum(x, 0)


_GELU_SCALE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


def _gelu_gate(b: Builder, x: Value, approximate: bool) -> Value:
    """Twice the normal distribution function, less one."""
    if not approximate:
        return b.erf(b.mul(x, math.sqrt(0.5)))
    return b.tanh(b.mul(x, b.add(b.mul(b.mul(x, x), _GELU_SCALE * _GELU_CUBIC), _GELU_SCALE)))


@register
class GeluOp(Elementwise):
    """`x` times the normal distribution function of `x`, or its `approximate` form with tanh."""

    name = "nn.gelu"

    @staticmethod
    def rule(x: Spec, *, approximate: bool = False) -> Rule:
        return pointwise([x], common_dtype(x, among=FLOATS))

    @staticmethod
    def evaluate(x: np.ndarray, *, approximate: bool) -> np.ndarray:
        if approximate:
            return x * (1 + np.tanh(_GELU_SCALE * (x + _GELU_CUBIC * x * x * x))) / 2
        return x * _special().ndtr(x)

    @staticmethod
    def derivative(b: Builder, g: Value, y: Value, x: Value, *, approximate: bool) -> Value:
        x = widened(b, x)
        gate = _gelu_gate(b, x, approximate)
        if approximate:
            inner = b.add(b.mul(b.mul(x, x), 3 * _GELU_SCALE * _GELU_CUBIC), _GELU_SCALE)
            slope = b.mul(b.sub(1, b.mul(gate, gate)), inner)
        else:
            slope = b.mul(b.exp(b.mul(b.mul(x, x), -0.5)), _GELU_SCALE)
        total = b.mul(b.add(b.add(gate, 1), b.mul(x, slope)), 0.5)
        return b.mul(g, b.to(total, spec_of(g).dtype))

    @staticmethod
    def decompose(b: Builder, x: Value, *, approximate: bool) -> Value:
        wide = widened(b, x)
        gated = b.mul(b.mul(wide, 0.5), b.add(_gelu_gate(b, wide, approximate), 1))
        return b.to(gated, spec_of(x).dtype)
