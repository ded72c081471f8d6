"""Normalisation layers. Each is one `nn` op, and then a scale and a bias."""

from __future__ import annotations

from typing import Any

import numpy as np

from parcomp.dialects.nn.normalization import BatchNormOp
from parcomp.importers.torch.ops.table import AtenBuilder, aten
from parcomp.ir.attributes import Value, spec_of
from parcomp.sharding.spec import Dims, Spec

Vector = Value | None


def _affine(b: AtenBuilder, x: Value, weight: Vector, bias: Vector) -> Value:
    x = b.mul(x, b.typed(weight)) if weight else x
    return b.add(x, b.typed(bias)) if bias else x


def _last(x: Value, count: int) -> Dims:
    return tuple(range(spec_of(x).ndim - count, spec_of(x).ndim))


@aten("layer_norm")
def layer_norm(
    b: AtenBuilder, x: Value, shape: Dims, weight: Vector, bias: Vector, epsilon: float, *_: Any
) -> Value:
    unit = b.layer_norm(b.typed(x), axes=_last(x, len(shape)), epsilon=epsilon)
    return _affine(b, unit, weight, bias)


@aten("native_layer_norm")
def native_layer_norm(b: AtenBuilder, *arguments: Any) -> list[Vector]:
    return [layer_norm(b, *arguments), None, None]


@aten("rms_norm")
def rms_norm(b: AtenBuilder, x: Value, shape: Dims, weight: Vector, epsilon: float | None) -> Value:
    if epsilon is None:
        epsilon = float(np.finfo(np.float64 if b.out.dtype == "f64" else np.float32).eps)
    unit = b.rms_norm(b.typed(x), axes=_last(x, len(shape)), epsilon=epsilon)
    return _affine(b, unit, weight, None)


@aten("group_norm")
def group_norm(
    b: AtenBuilder, x: Value, groups: int, weight: Vector, bias: Vector, epsilon: float, *_: Any
) -> Value:
    batch, channels, *space = shape = spec_of(x).shape
    grouped = b.shaped(b.typed(x), (batch, groups, channels // groups, *space))
    unit = b.layer_norm(grouped, axes=_last(grouped, len(shape) - 1), epsilon=epsilon)
    weight, bias = (vector and b.per_channel(vector, len(shape)) for vector in (weight, bias))
    return _affine(b, b.shaped(unit, shape), weight, bias)


@aten("native_group_norm")
def native_group_norm(
    b: AtenBuilder, x: Value, weight: Vector, bias: Vector, *sizes: Any
) -> list[Vector]:
    *_, groups, epsilon = sizes
    return [group_norm(b, x, groups, weight, bias, epsilon), None, None]


@aten("_native_batch_norm_legit_functional")
def batch_norm(
    b: AtenBuilder,
    x: Value,
    weight: Vector,
    bias: Vector,
    mean: Vector,
    variance: Vector,
    training: bool,
    momentum: float,
    epsilon: float,
) -> list[Vector]:
    """The last two results are the next running mean and variance."""
    given = [vector for vector in (weight, bias, mean, variance) if vector]
    spec = Spec(spec_of(x).shape[1:2], spec_of((given or [x])[0]).dtype)

    def vectors(*values: Vector) -> list[Value]:
        idle = zip(values, (1, 0, 0, 1))
        return [b.to(value, spec.dtype) if value else b.filled(spec, n) for value, n in idle]

    if not training:
        y = b.batch_norm(x, *vectors(weight, bias, mean, variance), epsilon=epsilon)
        return [y, None, None, mean, variance]
    # The updates are results of the module, so the op itself must not advance the buffers too.
    y = b.batch_norm(x, *vectors(weight, bias, None, None), training=True, epsilon=epsilon)
    operands = b.stop_gradient(x), *vectors(weight, bias, mean, variance)
    updates = BatchNormOp.updates(b, *operands, training=True, momentum=momentum)
    return [y, None, None, *updates.values()]


@aten("_native_batch_norm_legit_no_training")
def frozen_batch_norm(b: AtenBuilder, *arguments: Any) -> list[Vector]:
    x, weight, bias, mean, variance, momentum, epsilon = arguments
    return batch_norm(b, x, weight, bias, mean, variance, False, momentum, epsilon)


@aten("_native_batch_norm_legit.no_stats")
def untracked_batch_norm(
    b: AtenBuilder, x: Value, weight: Vector, bias: Vector, *settings: Any
) -> list[Vector]:
    return batch_norm(b, x, weight, bias, None, None, *settings)
