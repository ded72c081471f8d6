"""The norms and the losses. Statistics are always those of the whole tensor."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from parcomp.dialects.nn.base import (
    Composite,
    Fused,
    Gradients,
    check_dims,
    check_same_shape,
    common_dtype,
    widened,
)
from parcomp.dialects.nn.elementwise import same_shape_rule
from parcomp.dialects.nn.reductions import ReduceMeanOp, mean, reduced, reduction_rule
from parcomp.dialects.nn.softmax import log_softmax, wide_log_softmax
from parcomp.ir.attributes import Value, spec_of
from parcomp.ir.builder import Builder, register
from parcomp.ir.op import require
from parcomp.sharding.rule import Rule, factors_of
from parcomp.sharding.spec import FLOATS, Dims, Spec


def _mean(x: np.ndarray, axes: Dims) -> np.ndarray:
    return ReduceMeanOp.evaluate(x, axes=axes, keep_dims=True)


@register
class SoftmaxCrossEntropyOp(Composite):
    """Minus the sum of `labels` times `log_softmax(logits)`, over the last dim."""

    name = "nn.softmax_cross_entropy"

    @staticmethod
    def rule(logits: Spec, labels: Spec) -> Rule:
        require(logits.ndim > 0, "takes logits with a last dim of classes, not a scalar")
        check_same_shape("labels", labels.shape, logits.shape)
        factors = factors_of(logits)
        return Rule([factors, factors], factors[:-1], common_dtype(logits, labels, among=FLOATS))

    @staticmethod
    def evaluate(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
        last = logits.ndim - 1
        return -reduced(labels * log_softmax(logits, last), "sum", (last,))

    @staticmethod
    def decompose(b: Builder, logits: Value, labels: Value) -> Value:
        last = spec_of(logits).ndim - 1
        terms = b.mul(widened(b, labels), wide_log_softmax(b, logits, last))
        return b.to(b.neg(b.reduce_sum(terms, axes=(last,))), spec_of(logits).dtype)


@register
class L2LossOp(Composite):
    """The scalar `sum(x * x) / 2`."""

    name = "nn.l2_loss"

    @staticmethod
    def rule(x: Spec) -> Rule:
        return reduction_rule(x, tuple(range(x.ndim)), False, common_dtype(x, among=FLOATS))

    @staticmethod
    def evaluate(x: np.ndarray) -> np.ndarray:
        return reduced(x * x, "sum", tuple(range(x.ndim))) / 2

    @staticmethod
    def decompose(b: Builder, x: Value) -> Value:
        wide = widened(b, x)
        total = b.reduce_sum(b.mul(wide, wide), axes=tuple(range(spec_of(x).ndim)))
        return b.to(b.mul(total, 0.5), spec_of(x).dtype)


class Norm(Fused):
    """Normalises over `axes`. A scale and a bias are separate `mul` and `add` ops."""

    @staticmethod
    def rule(x: Spec, *, axes: Dims, epsilon: float = 1e-5) -> Rule:
        check_dims("axes", axes, x.ndim)
        return same_shape_rule([x], inner=axes)


class NormGradient(Fused):
    """It computes the statistics again, so a step keeps only `x` for it, in the dtype of `x`."""

    @staticmethod
    def rule(g: Spec, x: Spec, *, axes: Dims, epsilon: float = 1e-5) -> Rule:
        check_dims("axes", axes, x.ndim)
        return same_shape_rule([g, x], inner=axes)


def _centred(b: Builder, x: Value, axes: Dims) -> Value:
    return b.sub(x, mean(b, x, axes))


def _inverse_rms(b: Builder, x: Value, axes: Dims, epsilon: float) -> Value:
    return b.rsqrt(b.add(mean(b, b.mul(x, x), axes), epsilon))


def _unit_scaled(b: Builder, x: Value, axes: Dims, epsilon: float) -> Value:
    return b.mul(x, _inverse_rms(b, x, axes, epsilon))


def _unit_scaled_gradient(b: Builder, g: Value, x: Value, axes: Dims, epsilon: float) -> Value:
    scale = _inverse_rms(b, x, axes, epsilon)
    along_x = b.mul(b.mul(mean(b, b.mul(g, x), axes), scale), scale)
    return b.mul(b.sub(g, b.mul(x, along_x)), scale)


@register
class RmsNormOp(Norm):
    """`x / sqrt(mean(x * x) + epsilon)`, with the mean over `axes`."""

    name = "nn.rms_norm"

    @staticmethod
    def evaluate(x: np.ndarray, *, axes: Dims, epsilon: float) -> np.ndarray:
        return x / np.sqrt(_mean(x * x, axes) + epsilon)

    @staticmethod
    def vjp(b: Builder, g: Value, y: Value, x: Value, **attrs: Any) -> Gradients:
        return (b.rms_norm_gradient(g, x, **attrs),)

    @staticmethod
    def decompose(b: Builder, x: Value, *, axes: Dims, epsilon: float) -> Value:
        return b.to(_unit_scaled(b, widened(b, x), axes, epsilon), spec_of(x).dtype)


@register
class RmsNormGradientOp(NormGradient):
    """The gradient of the operand `x` of an `rms_norm` whose result has the gradient `g`."""

    name = "nn.rms_norm_gradient"

    @staticmethod
    def evaluate(g: np.ndarray, x: np.ndarray, *, axes: Dims, epsilon: float) -> np.ndarray:
        rms = np.sqrt(_mean(x * x, axes) + epsilon)
        unit = x / rms
        return (g - unit * _mean(g * unit, axes)) / rms

    @staticmethod
    def decompose(b: Builder, g: Value, x: Value, *, axes: Dims, epsilon: float) -> Value:
        wide = _unit_scaled_gradient(b, widened(b, g), widened(b, x), axes, epsilon)
        return b.to(wide, spec_of(x).dtype)


@register
class LayerNormOp(Norm):
    """`rms_norm` of `x` less its mean over `axes`."""

    name = "nn.layer_norm"

    @staticmethod
    def evaluate(x: np.ndarray, *, axes: Dims, epsilon: float) -> np.ndarray:
        return RmsNormOp.evaluate(x - _mean(x, axes), axes=axes, epsilon=epsilon)

    @staticmethod
    def vjp(b: Builder, g: Value, y: Value, x: Value, **attrs: Any) -> Gradients:
        return (b.layer_norm_gradient(g, x, **attrs),)

    @staticmethod
    def decompose(b: Builder, x: Value, *, axes: Dims, epsilon: float) -> Value:
        centred = _centred(b, widened(b, x), axes)
        return b.to(_unit_scaled(b, centred, axes, epsilon), spec_of(x).dtype)


@register
class LayerNormGradientOp(NormGradient):
    """Like `rms_norm_gradient`, for a `layer_norm`."""

    name = "nn.layer_norm_gradient"

    @staticmethod
    def evaluate(g: np.ndarray, x: np.ndarray, *, axes: Dims, epsilon: float) -> np.ndarray:
        pulled = RmsNormGradientOp.evaluate(g, x - _mean(x, axes), axes=axes, epsilon=epsilon)
        return pulled - _mean(pulled, axes)

    @staticmethod
    def decompose(b: Builder, g: Value, x: Value, *, axes: Dims, epsilon: float) -> Value:
        centred = _centred(b, widened(b, x), axes)
        pulled = _unit_scaled_gradient(b, widened(b, g), centred, axes, epsilon)
        return b.to(_centred(b, pulled, axes), spec_of(x).dtype)


def _but_channel(ndim: int) -> Dims:
    return (0, *range(2, ndim))


def _by_channel(b: Builder, vector: Value, like: Value) -> Value:
    """One number a channel, ready to broadcast against `like`."""
    shape, dtype = spec_of(like)
    return b.shaped(b.to(vector, dtype), spec_of(vector).shape + (1,) * (len(shape) - 2))


def _statistics(b: Builder, x: Value) -> tuple[Value, Value]:
    axes = _but_channel(spec_of(x).ndim)
    centre = mean(b, x, axes, keep_dims=False)
    centred = b.sub(x, _by_channel(b, centre, x))
    return centre, mean(b, b.mul(centred, centred), axes, keep_dims=False)


@register
class BatchNormOp(Composite):
    """`gamma * (x - m) / sqrt(v + epsilon) + beta` for each channel, which is dim 1.

    If `training`, `m` and `v` are the mean and the biased variance of the whole batch, and a
    training step moves the last two operands by `momentum` towards the mean and the unbiased
    variance. Otherwise they are those two operands.
    """

    name = "nn.batch_norm"

    @staticmethod
    def rule(
        x: Spec,
        gamma: Spec,
        beta: Spec,
        mean: Spec,
        variance: Spec,
        *,
        training: bool = False,
        epsilon: float = 1e-5,
        momentum: float = 0.1,
    ) -> Rule:
        require(x.ndim > 1, f"takes batch and channel dims, not {x}")
        common_dtype(gamma, beta, mean, variance, among=FLOATS)
        for vector in (gamma, beta, mean, variance):
            check_same_shape("an operand for each channel", vector.shape, x.shape[1:2])
        factors = factors_of(x)
        return Rule([factors, *[factors[1:2]] * 4], factors, common_dtype(x, among=FLOATS))

    @staticmethod
    def evaluate(x: np.ndarray, *vectors: np.ndarray, training: bool, **attrs: float) -> np.ndarray:
        axes = _but_channel(x.ndim)
        gamma, beta, centre, variance = (np.expand_dims(vector, axes) for vector in vectors)
        if training:
            centre = _mean(x, axes)
            variance = _mean((x - centre) ** 2, axes)
        return gamma * (x - centre) / np.sqrt(variance + attrs["epsilon"]) + beta

    @staticmethod
    def decompose(b: Builder, x: Value, *vectors: Value, training: bool, **attrs: float) -> Value:
        wide = widened(b, x)
        gamma, beta, centre, variance = (b.to(vector, spec_of(wide).dtype) for vector in vectors)
        if training:
            centre, variance = _statistics(b, wide)
        scale = b.rsqrt(b.add(variance, attrs["epsilon"]))
        unit = b.mul(b.sub(wide, _by_channel(b, centre, wide)), _by_channel(b, scale, wide))
        scaled = b.add(b.mul(unit, _by_channel(b, gamma, wide)), _by_channel(b, beta, wide))
        return b.to(scaled, spec_of(x).dtype)

    @staticmethod
    def updates(
        b: Builder, x: Value, *vectors: Value, training: bool, **attrs: Any
    ) -> dict[int, Value]:
        if not training:
            return {}
        centre, variance = _statistics(b, widened(b, x))
        samples = math.prod(spec_of(x).shape[d] for d in _but_channel(spec_of(x).ndim))
        unbiased = b.mul(variance, samples / max(samples - 1, 1))
        return {
            slot: b.add(old, b.mul(b.sub(b.to(new, spec_of(old).dtype), old), attrs["momentum"]))
            for slot, old, new in ((3, vectors[2], centre), (4, vectors[3], unbiased))
        }


@register
class PReluOp(Composite):
    """`x` where it is positive, and otherwise `x` times its channel's slope, or the only slope."""

    name = "nn.prelu"

    @staticmethod
    def rule(x: Spec, slope: Spec) -> Rule:
        factors = factors_of(x)
        if slope.shape != (1,) or not x.ndim:
            check_same_shape("slope", slope.shape, x.shape[1:2] or (1,)[: x.ndim])
        channel = [1] if slope.shape == (1,) else factors[1:2]
        return Rule([factors, channel], factors, common_dtype(x, slope, among=FLOATS))

    @staticmethod
    def evaluate(x: np.ndarray, slope: np.ndarray) -> np.ndarray:
        return np.where(x > 0, x, x * slope.reshape(slope.shape + (1,) * (x.ndim - 2)))

    @staticmethod
    def decompose(b: Builder, x: Value, slope: Value) -> Value:
        return b.select(b.compare(x, 0, test="gt"), x, b.mul(x, _by_channel(b, slope, x)))
