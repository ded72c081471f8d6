"""Ops that cut, join and shift dims.

A dim whose cuts all fall on multiples of some length is a row of equal shards. The shards can be
split alike, which is how a fused QKV weight splits by heads.
"""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np

from parcomp.dialects.nn.base import (
    Gradients,
    Site,
    TensorOp,
    check_dims,
    check_lengths,
    check_same_shape,
    common_dtype,
    replaced,
)
from parcomp.ir.attributes import Value, spec_of
from parcomp.ir.builder import Builder, register
from parcomp.ir.op import require
from parcomp.sharding.rule import Dim, Factor, Rule, factors_of
from parcomp.sharding.spec import BOOL, INTEGERS, Dims, Spec


def _in_shards(sizes: Dims, cuts: Dims = ()) -> list[Dim]:
    """Dims of these sizes as rows of one shared shard, which also divides all `cuts`."""
    shard = Factor(math.gcd(*sizes, *cuts), even=True)
    if shard.size < 2 or 0 in sizes:
        return list(sizes)
    return [(size // shard.size, shard) for size in sizes]


def _whole_but(x: Spec, dims: Dims) -> list[Dim]:
    check_dims("dims", dims, x.ndim)
    return [size if d in dims else Factor(size) for d, size in enumerate(x.shape)]


def _check_starts(dims: Dims, starts: tuple[Spec, ...]) -> None:
    scalars = all(start.shape == () and start.dtype in INTEGERS for start in starts)
    require(scalars and len(starts) == len(dims), "takes one integer scalar for each of dims")


def _box(whole: Dims, sizes: Dims, dims: Dims, starts: tuple[np.ndarray, ...]) -> tuple[Any, ...]:
    box = [slice(None)] * len(whole)
    for d, size, start in zip(dims, sizes, starts):
        first = min(max(int(start), 0), whole[d] - size)
        box[d] = slice(first, first + size)
    return (*box, ...)


@register
class SliceOp(TensorOp):
    """`x[start:stop:step]` in every dim; `step` is 1 if left out."""

    name = "nn.slice"

    @staticmethod
    def rule(x: Spec, *, start: Dims, stop: Dims, step: Dims = ()) -> Rule:
        check_lengths(x.ndim, start=start, stop=stop, step=(step := step or (1,) * x.ndim))
        pairs: list[Any] = []
        for size, first, end, by in zip(x.shape, start, stop, step):
            inside = 0 <= first <= end <= size and by > 0
            require(
                inside, f"{first}:{end}:{by} is not an increasing range within a dim of size {size}"
            )
            if by > 1:
                pairs.append((size, len(range(first, end, by))))
            elif end - first == size:
                pairs.append([Factor(size)] * 2)
            else:
                pairs.append(_in_shards((size, end - first), (first,)))
        operand, result = ([pair[side] for pair in pairs] for side in (0, 1))
        return Rule([operand], result, x.dtype, linear=x.dtype != BOOL)

    @staticmethod
    def evaluate(x: np.ndarray, *, start: Dims, stop: Dims, step: Dims) -> np.ndarray:
        return x[tuple(map(slice, start, stop, step or (1,) * x.ndim))]

    @staticmethod
    def vjp(b: Builder, g: Value, y: Value, x: Value, **attrs: Dims) -> Gradients:
        gaps = tuple(by - 1 for by in attrs["step"] or (1,) * spec_of(x).ndim)
        dims = zip(spec_of(x).shape, spec_of(g).shape, attrs["start"], gaps)
        high = tuple(size - first - n - max(n - 1, 0) * gap for size, n, first, gap in dims)
        return (b.pad(g, 0, low=attrs["start"], high=high, interior=gaps if any(gaps) else ()),)

    @classmethod
    def localize(cls, b: Builder, site: Site, *operands: Value, **attrs: Any) -> Value:
        start = tuple(first // site.count(0, d) for d, first in enumerate(attrs["start"]))
        stop = tuple(
            start[d] + site.shape[d] if site.axes(0, d) else end
            for d, end in enumerate(attrs["stop"])
        )
        return b.slice(*operands, start=start, stop=stop, step=attrs["step"])


def sliced(b: Builder, x: Value, dim: int, start: int, stop: int) -> Value:
    """`x[start:stop]` along one dim."""
    shape = spec_of(x).shape
    if (start, stop) == (0, shape[dim]):
        return x
    return b.slice(x, start=replaced([0] * len(shape), dim, start), stop=replaced(shape, dim, stop))


@register
class ConcatOp(TensorOp):
    """Joins the operands along `dim`."""

    name = "nn.concat"

    @staticmethod
    def rule(first: Spec, *others: Spec, dim: int) -> Rule:
        check_dims("dim", [dim], first.ndim)
        for other in others:
            check_lengths(first.ndim, **{"each operand's shape": other.shape})
            check_same_shape(
                "an operand", other.shape, replaced(first.shape, dim, other.shape[dim])
            )
        sizes = [x.shape[dim] for x in (first, *others)]
        factors = factors_of(first)
        *operands, result = (replaced(factors, dim, d) for d in _in_shards((*sizes, sum(sizes))))
        return Rule(operands, result, common_dtype(first, *others), linear=first.dtype != BOOL)

    @staticmethod
    def evaluate(*xs: np.ndarray, dim: int) -> np.ndarray:
        return np.concatenate(xs, dim)

    @staticmethod
    def vjp(b: Builder, g: Value, y: Value, *xs: Value, dim: int) -> Gradients:
        ends = itertools.accumulate((spec_of(x).shape[dim] for x in xs), initial=0)
        return [sliced(b, g, dim, *span) for span in itertools.pairwise(ends)]


@register
class PadOp(TensorOp):
    """Puts the scalar `fill` before (`low`), after (`high`) and between (`interior`) elements."""

    name = "nn.pad"

    @staticmethod
    def rule(x: Spec, fill: Spec, *, low: Dims, high: Dims, interior: Dims = ()) -> Rule:
        check_lengths(x.ndim, low=low, high=high, interior=(gaps := interior or (0,) * x.ndim))
        check_same_shape("fill", fill.shape, ())
        require(min((0, *low, *high, *gaps)) == 0, "padding cannot be negative; slice instead")
        pairs: list[Any] = []
        for size, before, after, gap in zip(x.shape, low, high, gaps):
            padded = before + size + max(size - 1, 0) * gap + after
            if padded == size:
                pairs.append([Factor(size)] * 2 if not gap else (size, size))
            else:
                pairs.append((size, padded) if gap else _in_shards((size, padded), (before,)))
        operand, result = ([pair[side] for pair in pairs] for side in (0, 1))
        return Rule([operand, []], result, common_dtype(x, fill))

    @staticmethod
    def _inside(shape: Dims, low: Dims, high: Dims, interior: Dims) -> dict[str, Dims]:
        step = tuple(gap + 1 for gap in interior or (0,) * len(shape))
        stop = tuple(first + max((n - 1) * by + 1, 0) for first, n, by in zip(low, shape, step))
        return {"start": low, "stop": stop, "step": step}

    @staticmethod
    def evaluate(x: np.ndarray, fill: np.ndarray, **attrs: Dims) -> np.ndarray:
        inside = PadOp._inside(x.shape, **attrs)
        padded = np.full([sum(ends) for ends in zip(inside["stop"], attrs["high"])], fill)
        padded[tuple(map(slice, *inside.values()))] = x
        return padded

    @staticmethod
    def vjp(b: Builder, g: Value, y: Value, x: Value, fill: Value, **attrs: Dims) -> Gradients:
        shape = spec_of(x).shape
        outside = b.pad(b.full(shape, False, BOOL), True, **attrs)
        filled = b.reduce_sum(b.select(outside, g, 0), axes=tuple(range(len(shape))))
        return b.slice(g, **PadOp._inside(shape, **attrs)), filled

    @classmethod
    def localize(cls, b: Builder, site: Site, *operands: Value, **attrs: Any) -> Value:
        for end in ("low", "high"):
            attrs[end] = tuple(n // site.count(0, d) for d, n in enumerate(attrs[end]))
        return b.pad(*operands, **attrs)


@register
class ReverseOp(TensorOp):
    """Reverses the order along each of `dims`."""

    name = "nn.reverse"

    @staticmethod
    def rule(x: Spec, *, dims: Dims) -> Rule:
        kept = _whole_but(x, dims)
        return Rule([kept], kept, x.dtype, linear=x.dtype != BOOL)

    @staticmethod
    def evaluate(x: np.ndarray, *, dims: Dims) -> np.ndarray:
        return np.flip(x, dims)

    @staticmethod
    def vjp(b: Builder, g: Value, y: Value, x: Value, *, dims: Dims) -> Gradients:
        return (b.reverse(g, dims=dims),)


@register
class DynamicSliceOp(TensorOp):
    """`sizes` elements from the scalar `starts` along `dims`, moved inside where they overhang."""

    name = "nn.dynamic_slice"

    @staticmethod
    def rule(x: Spec, *starts: Spec, dims: Dims, sizes: Dims) -> Rule:
        operand = _whole_but(x, dims)
        _check_starts(dims, starts)
        check_lengths(len(dims), sizes=sizes)
        require(all(0 <= n <= x.shape[d] for d, n in zip(dims, sizes)), f"sizes must fit in {x}")
        result = [dict(zip(dims, sizes)).get(d, dim) for d, dim in enumerate(operand)]
        return Rule([operand, *[[]] * len(starts)], result, x.dtype)

    @staticmethod
    def evaluate(x: np.ndarray, *starts: np.ndarray, dims: Dims, sizes: Dims) -> np.ndarray:
        return x[_box(x.shape, sizes, dims, starts)]

    @staticmethod
    def vjp(b: Builder, g: Value, y: Value, x: Value, *starts: Value, **attrs: Dims) -> Gradients:
        spread = b.dynamic_update(b.zeros_like(x), g, *starts, dims=attrs["dims"])
        return spread, *[None] * len(starts)


@register
class DynamicUpdateOp(TensorOp):
    """`x` with `update` written where `dynamic_slice` would read. Other dims match in size."""

    name = "nn.dynamic_update"

    @staticmethod
    def rule(x: Spec, update: Spec, *starts: Spec, dims: Dims) -> Rule:
        operand = _whole_but(x, dims)
        _check_starts(dims, starts)
        check_lengths(x.ndim, **{"the update's shape": update.shape})
        most = tuple(
            min(n, x.shape[d]) if d in dims else x.shape[d] for d, n in enumerate(update.shape)
        )
        check_same_shape("the update", update.shape, most)
        written = [update.shape[d] if d in dims else dim for d, dim in enumerate(operand)]
        return Rule([operand, written, *[[]] * len(starts)], operand, common_dtype(x, update))

    @staticmethod
    def evaluate(x: np.ndarray, update: np.ndarray, *starts: np.ndarray, dims: Dims) -> np.ndarray:
        result = x.copy()
        result[_box(x.shape, tuple(update.shape[d] for d in dims), dims, starts)] = update
        return result

    @staticmethod
    def vjp(
        b: Builder, g: Value, y: Value, x: Value, update: Value, *starts: Value, dims: Dims
    ) -> Gradients:
        sizes = tuple(spec_of(update).shape[d] for d in dims)
        return (
            b.dynamic_update(g, b.zeros_like(update), *starts, dims=dims),
            b.dynamic_slice(g, *starts, dims=dims, sizes=sizes),
            *[None] * len(starts),
        )
