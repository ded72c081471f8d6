"""Activations, each with an op for its gradient that engines run as one kernel.

The decompositions of the gradient ops are the steps that plan files of version 1 name, so their
order is fixed.
"""

from __future__ import annotations

import math

import numpy as np

from parcomp.dialects.nn.base import Fused, common_dtype, widened
from parcomp.dialects.nn.elementwise import Elementwise, Unary, pointwise, same_shape_rule
from parcomp.dialects.nn.unary import scipy_special
from parcomp.ir.attributes import Value, spec_of
from parcomp.ir.builder import Builder, register
from parcomp.sharding.rule import Rule
from parcomp.sharding.spec import FLOATS, NUMBERS, Spec


class GradientFromResult(Fused):
    """It reads the activation's result `y`, which the next layer most often keeps anyway."""

    @staticmethod
    def rule(g: Spec, y: Spec) -> Rule:
        return same_shape_rule([g, y])


@register
class TanhOp(Unary):
    """The hyperbolic tangent."""

    name = "nn.tanh"
    evaluate = staticmethod(np.tanh)

    @staticmethod
    def derivative(b: Builder, g: Value, y: Value, x: Value) -> Value:
        return b.tanh_gradient(g, y)


@register
class TanhGradientOp(GradientFromResult):
    """The gradient of the operand of a `tanh` whose result is `y` and has the gradient `g`."""

    name = "nn.tanh_gradient"

    @staticmethod
    def evaluate(g: np.ndarray, y: np.ndarray) -> np.ndarray:
        return g * (1 - y * y)

    @staticmethod
    def decompose(b: Builder, g: Value, y: Value) -> Value:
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
        return b.sigmoid_gradient(g, y)


@register
class SigmoidGradientOp(GradientFromResult):
    """The gradient of the operand of a `sigmoid` whose result is `y` and has the gradient `g`."""

    name = "nn.sigmoid_gradient"

    @staticmethod
    def evaluate(g: np.ndarray, y: np.ndarray) -> np.ndarray:
        return g * y * (1 - y)

    @staticmethod
    def decompose(b: Builder, g: Value, y: Value) -> Value:
        return b.mul(g, b.mul(y, b.sub(1, y)))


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
        return b.relu_gradient(g, y)

    @staticmethod
    def decompose(b: Builder, x: Value) -> Value:
        return b.maximum(x, 0)


@register
class ReluGradientOp(GradientFromResult):
    """The gradient of the operand of a `relu` whose result is `y` and has the gradient `g`."""

    name = "nn.relu_gradient"

    @staticmethod
    def evaluate(g: np.ndarray, y: np.ndarray) -> np.ndarray:
        return np.where(y > 0, g, 0)

    @staticmethod
    def decompose(b: Builder, g: Value, y: Value) -> Value:
        return b.select(b.compare(y, 0, test="gt"), g, 0)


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
        return x * scipy_special().ndtr(x)

    @staticmethod
    def derivative(b: Builder, g: Value, y: Value, x: Value, *, approximate: bool) -> Value:
        return b.gelu_gradient(g, x, approximate=approximate)

    @staticmethod
    def decompose(b: Builder, x: Value, *, approximate: bool) -> Value:
        wide = widened(b, x)
        gated = b.mul(b.mul(wide, 0.5), b.add(_gelu_gate(b, wide, approximate), 1))
        return b.to(gated, spec_of(x).dtype)


@register
class GeluGradientOp(Fused):
    """The gradient of the operand `x` of a `gelu` whose result has the gradient `g`."""

    name = "nn.gelu_gradient"

    @staticmethod
    def rule(g: Spec, x: Spec, *, approximate: bool = False) -> Rule:
        return same_shape_rule([g, x])

    @staticmethod
    def evaluate(g: np.ndarray, x: np.ndarray, *, approximate: bool) -> np.ndarray:
        if not approximate:
            return g * (scipy_special().ndtr(x) + x * np.exp(x * x / -2) * _GELU_SCALE / 2)
        gate = np.tanh(_GELU_SCALE * (x + _GELU_CUBIC * x * x * x))
        slope = (1 - gate * gate) * _GELU_SCALE * (1 + 3 * _GELU_CUBIC * x * x)
        return g * (1 + gate + x * slope) / 2

    @staticmethod
    def decompose(b: Builder, g: Value, x: Value, *, approximate: bool) -> Value:
        x = widened(b, x)
        gate = _gelu_gate(b, x, approximate)
        if approximate:
            inner = b.add(b.mul(b.mul(x, x), 3 * _GELU_SCALE * _GELU_CUBIC), _GELU_SCALE)
            slope = b.mul(b.sub(1, b.mul(gate, gate)), inner)
        else:
            slope = b.mul(b.exp(b.mul(b.mul(x, x), -0.5)), _GELU_SCALE)
        total = b.mul(b.add(b.add(gate, 1), b.mul(x, slope)), 0.5)
        return b.mul(g, b.to(total, spec_of(g).dtype))
