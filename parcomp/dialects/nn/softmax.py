"""Softmax and its logarithm, with their gradients."""

from __future__ import annotations

import numpy as np

from parcomp.dialects.nn.base import Fused, Gradients, check_dims, widened
from parcomp.dialects.nn.elementwise import same_shape_rule
from parcomp.dialects.nn.reductions import reduced
from parcomp.ir.attributes import Value, spec_of
from parcomp.ir.builder import Builder, register
from parcomp.sharding.rule import Rule
from parcomp.sharding.spec import Spec


def log_softmax(x: np.ndarray, dim: int) -> np.ndarray:
    shifted = x - reduced(x, "max", (dim,), True)
    return shifted - np.log(reduced(np.exp(shifted), "sum", (dim,), True))


def _total(b: Builder, x: Value, dim: int) -> Value:
    return b.reduce_sum(x, axes=(dim,), keep_dims=True)


def _shifted(b: Builder, x: Value, dim: int) -> Value:
    x = widened(b, x)
    return b.sub(x, b.stop_gradient(b.reduce_max(x, axes=(dim,), keep_dims=True)))


def wide_log_softmax(b: Builder, x: Value, dim: int) -> Value:
    """From primitives, and in at least 32 bits."""
    shifted = _shifted(b, x, dim)
    return b.sub(shifted, b.log(_total(b, b.exp(shifted), dim)))


class AlongDim(Fused):
    @staticmethod
    def rule(x: Spec, *, dim: int) -> Rule:
        check_dims("dim", [dim], x.ndim)
        return same_shape_rule([x], inner=[dim])


class AlongDimGradient(Fused):
    @staticmethod
    def rule(g: Spec, y: Spec, *, dim: int) -> Rule:
        check_dims("dim", [dim], y.ndim)
        return same_shape_rule([g, y], inner=[dim])


@register
class SoftmaxOp(AlongDim):
    """`exp(x)`, scaled to sum to 1 along `dim`."""

    name = "nn.softmax"

    @staticmethod
    def evaluate(x: np.ndarray, *, dim: int) -> np.ndarray:
        return np.exp(log_softmax(x, dim))

    @staticmethod
    def vjp(b: Builder, g: Value, y: Value, x: Value, *, dim: int) -> Gradients:
        return (b.softmax_gradient(g, y, dim=dim),)

    @staticmethod
    def decompose(b: Builder, x: Value, *, dim: int) -> Value:
        weights = b.exp(_shifted(b, x, dim))
        return b.to(b.div(weights, _total(b, weights, dim)), spec_of(x).dtype)


@register
class SoftmaxGradientOp(AlongDimGradient):
    """The gradient of the operand of a `softmax` whose result is `y` and has the gradient `g`."""

    name = "nn.softmax_gradient"

    @staticmethod
    def evaluate(g: np.ndarray, y: np.ndarray, *, dim: int) -> np.ndarray:
        return y * (g - reduced(g * y, "sum", (dim,), True))

    @staticmethod
    def decompose(b: Builder, g: Value, y: Value, *, dim: int) -> Value:
        dtype, g, y = spec_of(y).dtype, widened(b, g), widened(b, y)
        return b.to(b.mul(y, b.sub(g, _total(b, b.mul(g, y), dim))), dtype)


@register
class LogSoftmaxOp(AlongDim):
    """The logarithm of `softmax`."""

    name = "nn.log_softmax"
    evaluate = staticmethod(log_softmax)

    @staticmethod
    def vjp(b: Builder, g: Value, y: Value, x: Value, *, dim: int) -> Gradients:
        return (b.log_softmax_gradient(g, y, dim=dim),)

    @staticmethod
    def decompose(b: Builder, x: Value, *, dim: int) -> Value:
        return b.to(wide_log_softmax(b, x, dim), spec_of(x).dtype)


@register
class LogSoftmaxGradientOp(AlongDimGradient):
    """Like `softmax_gradient`, for a `log_softmax`."""

    name = "nn.log_softmax_gradient"

    @staticmethod
    def evaluate(g: np.ndarray, y: np.ndarray, *, dim: int) -> np.ndarray:
        return g - np.exp(y) * reduced(g, "sum", (dim,), True)

    @staticmethod
    def decompose(b: Builder, g: Value, y: Value, *, dim: int) -> Value:
        dtype, g = spec_of(y).dtype, widened(b, g)
        total = _total(b, g, dim)
        return b.to(b.sub(g, b.mul(b.exp(widened(b, y)), total)), dtype)
