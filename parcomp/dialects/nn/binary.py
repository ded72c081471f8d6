"""Elementwise ops of two operands. Each is defined for all values, as padding may hold any."""

from __future__ import annotations

import numpy as np

from parcomp.dialects.nn.base import Gradients
from parcomp.dialects.nn.elementwise import Binary
from parcomp.ir.attributes import Value
from parcomp.ir.builder import Builder, register
from parcomp.sharding.spec import BOOL, DTYPES, INTEGERS, NUMBERS

_BITS = (*INTEGERS, BOOL)


def _divide(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    if x.dtype.kind == "f":
        return x / y
    return np.where(y == 0, ~np.zeros((), x.dtype), (x - np.fmod(x, y)) // y)


def _power(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    if x.dtype.kind != "i":
        return np.power(x, y)
    unit = np.abs(x) == 1
    return np.where((y < 0) & ~unit, 0, np.power(x, np.where(y < 0, y & 1, y)))


def _viewed(x: np.ndarray, kind: str) -> np.ndarray:
    return x.view(f"{kind}{x.itemsize}")


def _power_gradients(b: Builder, g: Value, out: Value, x: Value, y: Value) -> Gradients:
    # Both selects keep 0 * inf out of a gradient that is truly 0.
    lowered = b.select(b.compare(y, 0, test="eq"), 1, b.sub(y, 1))
    base = b.select(b.compare(x, 0, test="eq"), 1, x)
    return b.mul(g, b.mul(y, b.pow(x, lowered))), b.mul(g, b.mul(out, b.log(base)))


def _share(b: Builder, g: Value, winner: Value, loser: Value) -> Value:
    tied = b.select(b.compare(winner, loser, test="eq"), b.mul(g, 0.5), 0)
    return b.select(b.compare(winner, loser, test="gt"), g, tied)


def _angle_gradients(b: Builder, g: Value, x: Value, y: Value) -> Gradients:
    scaled = b.div(g, b.add(b.mul(x, x), b.mul(y, y)))
    return b.mul(scaled, y), b.neg(b.mul(scaled, x))


@register
class AddOp(Binary):
    """`x + y`."""

    name = "nn.add"
    dtypes = NUMBERS
    linear = True
    evaluate = staticmethod(np.add)

    @staticmethod
    def derivative(b: Builder, g: Value, out: Value, x: Value, y: Value) -> Gradients:
        return g, g


@register
class SubOp(Binary):
    """`x - y`."""

    name = "nn.sub"
    dtypes = NUMBERS
    linear = True
    evaluate = staticmethod(np.subtract)

    @staticmethod
    def derivative(b: Builder, g: Value, out: Value, x: Value, y: Value) -> Gradients:
        return g, b.neg(g)


@register
class MulOp(Binary):
    """`x * y`."""

    name = "nn.mul"
    dtypes = NUMBERS
    evaluate = staticmethod(np.multiply)

    @staticmethod
    def derivative(b: Builder, g: Value, out: Value, x: Value, y: Value) -> Gradients:
        return b.mul(g, y), b.mul(g, x)


@register
class DivOp(Binary):
    """`x / y`. Integers round towards zero, and dividing one by zero sets all its bits."""

    name = "nn.div"
    dtypes = NUMBERS

    @staticmethod
    def evaluate(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return _divide(x, y)

    @staticmethod
    def derivative(b: Builder, g: Value, out: Value, x: Value, y: Value) -> Gradients:
        return b.div(g, y), b.neg(b.div(b.mul(g, out), y))


@register
class FloorDivOp(Binary):
    """`floor(x / y)`, with a gradient of zero. An integer divided by zero gives 0."""

    name = "nn.floor_div"
    dtypes = NUMBERS

    @staticmethod
    def evaluate(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return np.floor(x / y) if x.dtype.kind == "f" else np.floor_divide(x, y)


@register
class RemOp(Binary):
    """The remainder, with the sign of `x`. That of an integer by zero is `x`."""

    name = "nn.rem"
    dtypes = NUMBERS

    @staticmethod
    def evaluate(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return np.fmod(x, y) if x.dtype.kind == "f" else np.where(y == 0, x, np.fmod(x, y))

    @staticmethod
    def derivative(b: Builder, g: Value, out: Value, x: Value, y: Value) -> Gradients:
        return g, b.mul(g, b.round(b.div(b.sub(out, x), y)))


@register
class PowOp(Binary):
    """`x ** y`. A negative power of an integer rounds towards zero."""

    name = "nn.pow"
    dtypes = NUMBERS

    @staticmethod
    def evaluate(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return _power(x, y)

    @staticmethod
    def derivative(b: Builder, g: Value, out: Value, x: Value, y: Value) -> Gradients:
        return _power_gradients(b, g, out, x, y)


@register
class MaximumOp(Binary):
    """The greater, or NaN if either is. A tie shares the gradient."""

    name = "nn.maximum"
    dtypes = DTYPES
    evaluate = staticmethod(np.maximum)

    @staticmethod
    def derivative(b: Builder, g: Value, out: Value, x: Value, y: Value) -> Gradients:
        return _share(b, g, x, y), _share(b, g, y, x)


@register
class MinimumOp(Binary):
    """The lesser, or NaN if either is. A tie shares the gradient."""

    name = "nn.minimum"
    dtypes = DTYPES
    evaluate = staticmethod(np.minimum)

    @staticmethod
    def derivative(b: Builder, g: Value, out: Value, x: Value, y: Value) -> Gradients:
        return _share(b, g, y, x), _share(b, g, x, y)


@register
class Atan2Op(Binary):
    """The arctangent of `x / y` in the right quadrant, as `numpy.arctan2(x, y)`."""

    name = "nn.atan2"
    evaluate = staticmethod(np.arctan2)

    @staticmethod
    def derivative(b: Builder, g: Value, out: Value, x: Value, y: Value) -> Gradients:
        return _angle_gradients(b, g, x, y)


@register
class BitAndOp(Binary):
    """Bitwise or boolean and."""

    name = "nn.bit_and"
    dtypes = _BITS
    evaluate = staticmethod(np.bitwise_and)


@register
class BitOrOp(Binary):
    """Bitwise or boolean or."""

    name = "nn.bit_or"
    dtypes = _BITS
    evaluate = staticmethod(np.bitwise_or)


@register
class BitXorOp(Binary):
    """Bitwise or boolean exclusive or."""

    name = "nn.bit_xor"
    dtypes = _BITS
    evaluate = staticmethod(np.bitwise_xor)


@register
class ShiftLeftOp(Binary):
    """`x << y`. A count that is negative or too large shifts everything out."""

    name = "nn.shift_left"
    dtypes = INTEGERS

    @staticmethod
    def evaluate(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return _viewed(x, "u") << _viewed(y, "u")


@register
class ShiftRightOp(Binary):
    """`x >> y`, filling with zeros. Counts as in `shift_left`."""

    name = "nn.shift_right"
    dtypes = INTEGERS

    @staticmethod
    def evaluate(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return _viewed(x, "u") >> _viewed(y, "u")


@register
class ShiftRightSignedOp(Binary):
    """`x >> y`, filling with the top bit. Counts as in `shift_left`."""

    name = "nn.shift_right_signed"
    dtypes = INTEGERS

    @staticmethod
    def evaluate(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return _viewed(x, "i") >> _viewed(y, "i")
