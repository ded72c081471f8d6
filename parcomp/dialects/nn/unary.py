"""Elementwise ops of one operand."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from parcomp.dialects.nn.elementwise import Unary
from parcomp.ir.attributes import Value
from parcomp.ir.builder import Builder, register
from parcomp.sharding.spec import BOOL, DTYPES, INTEGERS, NUMBERS


def scipy_special() -> Any:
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
class ErfOp(Unary):
    """The error function."""

    name = "nn.erf"

    @staticmethod
    def evaluate(x: np.ndarray) -> np.ndarray:
        return scipy_special().erf(x)

    @staticmethod
    def derivative(b: Builder, g: Value, y: Value, x: Value) -> Value:
        return b.mul(g, _erf_slope(b, x))


@register
class ErfcOp(Unary):
    """`1 - erf(x)`, accurate for large `x`."""

    name = "nn.erfc"

    @staticmethod
    def evaluate(x: np.ndarray) -> np.ndarray:
        return scipy_special().erfc(x)

    @staticmethod
    def derivative(b: Builder, g: Value, y: Value, x: Value) -> Value:
        return b.neg(b.mul(g, _erf_slope(b, x)))


@register
class ErfInvOp(Unary):
    """The inverse of `erf`."""

    name = "nn.erf_inv"

    @staticmethod
    def evaluate(x: np.ndarray) -> np.ndarray:
        return scipy_special().erfinv(x)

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
