"""Ops that combine the elements along some dims."""

from __future__ import annotations

import math
from typing import Any, ClassVar

import numpy as np

from parcomp.dialects.nn.base import (
    Composite,
    Gradients,
    TensorOp,
    check_dims,
    common_dtype,
    replaced,
    widened,
)
from parcomp.ir.attributes import Reduction, Value, spec_of
from parcomp.ir.builder import Builder, register
from parcomp.ir.op import require
from parcomp.sharding.rule import Rule, factors_of
from parcomp.sharding.spec import DTYPES, FLOATS, NUMBERS, Dims, DType, Spec, dtype_of, identity

COMBINE: dict[str, np.ufunc] = {
    "sum": np.add,
    "prod": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}


def reduced(x: np.ndarray, reduce: str, axes: Dims, keep_dims: bool = False) -> np.ndarray:
    # Floats add up in f64, or NumPy's own rounding along a strided dim would hide a plan's.
    inner = np.float64 if dtype_of(x) in FLOATS else x.dtype
    initial = identity(reduce, dtype_of(x))
    total = COMBINE[reduce].reduce(x, axes, inner, keepdims=keep_dims, initial=initial)
    return np.asarray(total).astype(x.dtype)


def reduced_dtype(x: Spec, reduce: str) -> DType:
    return common_dtype(x, among=DTYPES if reduce in ("max", "min") else NUMBERS)


def reduction_rule(x: Spec, axes: Dims, keep_dims: bool, dtype: DType, **kwargs: Any) -> Rule:
    check_dims("axes", axes, x.ndim)
    factors = factors_of(x)
    result = [1 if d in axes else f for d, f in enumerate(factors) if keep_dims or d not in axes]
    return Rule([factors], result, dtype, **kwargs)


def restored(b: Builder, y: Value, x: Value, axes: Dims) -> Value:
    """A reduction of `x` with its reduced dims back, at size 1."""
    return b.shaped(y, [1 if d in axes else size for d, size in enumerate(spec_of(x).shape)])


class Reduce(TensorOp):
    reduce: ClassVar[str]

    @classmethod
    def rule(cls, x: Spec, *, axes: Dims, keep_dims: bool = False) -> Rule:
        dtype, linear = reduced_dtype(x, cls.reduce), cls.reduce == "sum"
        return reduction_rule(x, axes, keep_dims, dtype, reduce=cls.reduce, linear=linear)

    @classmethod
    def evaluate(cls, x: np.ndarray, *, axes: Dims, keep_dims: bool) -> np.ndarray:
        return reduced(x, cls.reduce, axes, keep_dims)


class Extreme(Reduce):
    @staticmethod
    def vjp(b: Builder, g: Value, y: Value, x: Value, *, axes: Dims, keep_dims: bool) -> Gradients:
        wins = b.compare(x, restored(b, y, x, axes), test="eq")
        ties = b.reduce_sum(b.to(wins, "i32"), axes=axes, keep_dims=True)
        return (b.select(wins, b.div(restored(b, g, x, axes), b.to(ties, spec_of(g).dtype)), 0),)


@register
class ReduceSumOp(Reduce):
    """The sum over `axes`, which stay at size 1 if `keep_dims`."""

    name = "nn.reduce_sum"
    reduce = "sum"

    @staticmethod
    def vjp(b: Builder, g: Value, y: Value, x: Value, *, axes: Dims, keep_dims: bool) -> Gradients:
        shape = spec_of(x).shape
        dims = tuple(d for d in range(len(shape)) if keep_dims or d not in axes)
        return (b.broadcast(g, dims=dims, shape=shape),)


@register
class ReduceMaxOp(Extreme):
    """The maximum over `axes`: NaN if any is, and "any" on booleans. Ties share the gradient."""

    name = "nn.reduce_max"
    reduce = "max"


@register
class ReduceMinOp(Extreme):
    """The minimum over `axes`: NaN if any is, and "all" on booleans. Ties share the gradient."""

    name = "nn.reduce_min"
    reduce = "min"


@register
class ReduceProdOp(Reduce):
    """The product over `axes`."""

    name = "nn.reduce_prod"
    reduce = "prod"

    @staticmethod
    def vjp(b: Builder, g: Value, y: Value, x: Value, *, axes: Dims, keep_dims: bool) -> Gradients:
        is_zero = b.compare(x, 0, test="eq")
        safe, zero = b.select(is_zero, 1, x), b.to(is_zero, "i32")
        alone = b.compare(b.reduce_sum(zero, axes=axes, keep_dims=True), zero, test="eq")
        others = b.div(b.reduce_prod(safe, axes=axes, keep_dims=True), safe)
        return (b.select(alone, b.mul(restored(b, g, x, axes), others), 0),)


@register
class ReduceMeanOp(Composite):
    """The mean over `axes`: a sum divided by the global count."""

    name = "nn.reduce_mean"

    @staticmethod
    def rule(x: Spec, *, axes: Dims, keep_dims: bool = False) -> Rule:
        return reduction_rule(x, axes, keep_dims, common_dtype(x, among=FLOATS))

    @staticmethod
    def evaluate(x: np.ndarray, *, axes: Dims, keep_dims: bool) -> np.ndarray:
        return reduced(x, "sum", axes, keep_dims) / math.prod(x.shape[d] for d in axes)

    @staticmethod
    def decompose(b: Builder, x: Value, *, axes: Dims, keep_dims: bool) -> Value:
        return b.to(mean(b, widened(b, x), axes, keep_dims), spec_of(x).dtype)


def mean(b: Builder, x: Value, axes: Dims, keep_dims: bool = True) -> Value:
    total = b.reduce_sum(x, axes=axes, keep_dims=keep_dims)
    return b.div(total, math.prod(spec_of(x).shape[d] for d in axes))


@register
class ArgmaxOp(Composite):
    """The index of the first maximum along `dim`, or of the first NaN."""

    name = "nn.argmax"

    @staticmethod
    def rule(x: Spec, *, dim: int, dtype: DType = "i32") -> Rule:
        rule = reduction_rule(x, (dim,), False, dtype, reduce="min")
        require(dtype in ("i32", "i64"), f"gives i32 or i64, not {dtype}")
        require(x.shape[dim] > 0, f"dim {dim} is empty, so it has no maximum")
        require(dtype == "i64" or x.shape[dim] < 1 << 31, f"dim {dim} overflows i32; give i64")
        return rule

    @staticmethod
    def evaluate(x: np.ndarray, *, dim: int, dtype: DType) -> np.ndarray:
        return np.argmax(x, dim)

    @staticmethod
    def decompose(b: Builder, x: Value, *, dim: int, dtype: DType) -> Value:
        shape = spec_of(x).shape
        wins = b.compare(x, b.reduce_max(x, axes=(dim,), keep_dims=True), test="eq")
        if spec_of(x).dtype in FLOATS:
            wins = b.bit_or(wins, b.compare(x, x, test="ne"))
        return b.reduce_min(b.select(wins, b.positions(shape, dim, dtype), shape[dim]), axes=(dim,))


def along(x: Spec, dim: int, size: int | None = None, dtype: DType | None = None) -> Rule:
    """The rule of an op that needs all of `dim`, and turns it into `size` elements."""
    check_dims("dim", [dim], x.ndim)
    require(x.shape[dim] < 1 << 31, f"dim {dim} is too long for i32 indices; reshape it first")
    operand = replaced(factors_of(x), dim, x.shape[dim])
    return Rule(
        [operand], operand if size is None else replaced(operand, dim, size), dtype or x.dtype
    )


@register
class CumulativeOp(TensorOp):
    """The running sum, product, maximum or minimum along `dim`, from the end if `reverse`."""

    name = "nn.cumulative"

    @staticmethod
    def rule(x: Spec, *, dim: int, reduce: Reduction = "sum", reverse: bool = False) -> Rule:
        return along(x, dim, dtype=reduced_dtype(x, reduce))

    @staticmethod
    def evaluate(x: np.ndarray, *, dim: int, reduce: Reduction, reverse: bool) -> np.ndarray:
        flipped = (dim,) if reverse else ()
        return np.flip(COMBINE[reduce].accumulate(np.flip(x, flipped), dim, x.dtype), flipped)

    @staticmethod
    def vjp(
        b: Builder, g: Value, y: Value, x: Value, *, dim: int, reduce: Reduction, reverse: bool
    ) -> Gradients:
        def onward(value: Value, how: str) -> Value:
            return b.cumulative(value, dim=dim, reduce=how, reverse=reverse)

        def back(value: Value) -> Value:
            return b.cumulative(value, dim=dim, reverse=not reverse)

        shape = spec_of(x).shape
        if reduce == "sum":
            return (back(g),)
        if reduce == "prod":
            # Only the first zero has a gradient, and it is that of the product without it.
            is_zero = b.compare(x, 0, test="eq")
            zero = b.to(is_zero, "i32")
            alive = b.compare(onward(zero, "sum"), zero, test="eq")
            skipped = onward(b.select(b.bit_and(alive, is_zero), 1, x), "prod")
            slope = b.select(is_zero, back(b.mul(g, skipped)), b.div(back(b.mul(g, y)), x))
            return (b.select(alive, slope, 0),)
        never = shape[dim] if reverse else -1
        records = b.select(b.compare(x, y, test="eq"), b.positions(shape, dim), never)
        holder = onward(records, "min" if reverse else "max")
        batch = tuple((d, d) for d in range(len(shape)) if d != dim)
        return (b.scatter(g, holder, dims=(dim,), batch=batch, shape=shape),)
