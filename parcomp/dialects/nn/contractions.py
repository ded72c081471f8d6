"""Matrix products."""

from __future__ import annotations

import math
import re
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from parcomp.dialects.nn.base import Gradients, TensorOp, check_dims, common_dtype
from parcomp.dialects.nn.elementwise import broadcast_factors
from parcomp.ir.attributes import Value, spec_of
from parcomp.ir.builder import Builder, register
from parcomp.ir.op import require
from parcomp.sharding.rule import Factor, Rule, factors_of
from parcomp.sharding.spec import FLOATS, NUMBERS, DType, Pairs, Spec, numpy_dtype

Labels = Sequence[Hashable]

_LEVEL = "(default|high|highest)"
_PRECISION = re.compile(rf"|{_LEVEL}(,{_LEVEL})?|(\w+ ){{3}}(\d+ ){{3}}(true|false)")


def einsum(
    b: Builder,
    x: Value,
    xs: Labels,
    y: Value,
    ys: Labels,
    out: Labels,
    dtype: DType | None = None,
    precision: str = "",
) -> Value:
    """A product of labelled tensors. Dims labelled 1 have size 1 and take no part."""
    out = [label for label in out if label != 1]
    x, y = (
        b.shaped(value, [n for n, label in zip(spec_of(value).shape, labels) if label != 1])
        for value, labels in ((x, xs), (y, ys))
    )
    xs, ys = ([label for label in labels if label != 1] for labels in (xs, ys))
    shared = [label for label in xs if label in ys]
    batch = [label for label in out if label in shared]
    free = [label for label in xs + ys if label not in shared]
    if (
        free
        and free[-1] in ys
        and [*batch, *sorted(free, key=xs.__contains__)] == out != batch + free
    ):
        return einsum(b, y, ys, x, xs, out, dtype, precision)
    product = b.dot(
        x,
        y,
        batch=tuple((xs.index(label), ys.index(label)) for label in batch),
        contract=tuple((xs.index(label), ys.index(label)) for label in shared if label not in out),
        dtype=dtype or spec_of(x).dtype,
        precision=precision,
    )
    return b.permuted(product, [(batch + free).index(label) for label in out])


def _flops(factors: Sequence[Factor]) -> int:
    return 2 * math.prod(factor.size for factor in factors)


def check_precision(precision: str) -> None:
    known = _PRECISION.fullmatch(precision)
    require(known, f"precision cannot be {precision!r}; use default, high or highest")


def _gradients(
    b: Builder, g: Value, x: Value, y: Value, labels: Sequence[Labels], precision: str = ""
) -> Gradients:
    if "," in precision:
        precision = max(precision.split(","))  # The words rise in the alphabet too.
    xs, ys, out = labels
    g = b.to(g, spec_of(x).dtype)
    return (
        b.shaped(einsum(b, g, out, y, ys, xs, precision=precision), spec_of(x).shape),
        b.shaped(einsum(b, x, xs, g, out, ys, precision=precision), spec_of(y).shape),
    )


def _dot_factors(x: Spec, y: Spec, batch: Pairs, contract: Pairs) -> list[list[Factor]]:
    check_dims("the left side", [i for i, _ in batch + contract], x.ndim)
    check_dims("the right side", [j for _, j in batch + contract], y.ndim)
    xs, ys = factors_of(x), factors_of(y)
    for i, j in batch + contract:
        require(x.shape[i] == y.shape[j], f"dim {i} of {x} and dim {j} of {y} must be equal")
        ys[j] = xs[i]
    free = [f for f in xs + ys if not (f in xs and f in ys)]
    return [xs, ys, [xs[i] for i, _ in batch] + free]


@register
class DotOp(TensorOp):
    """A general contraction over the dim pairs `contract`, separately for the pairs `batch`.

    The result has the batch dims, then the other dims of `x`, then those of `y`. Its dtype may
    be wider than the operands'. `precision` is XLA's: `default`, `high` or `highest`, one of those
    for each side, or the seven fields of a dot algorithm, as in `bf16 bf16 f32 1 1 3 false`.
    """

    name = "nn.dot"

    @staticmethod
    def rule(
        x: Spec,
        y: Spec,
        *,
        batch: Pairs = (),
        contract: Pairs = (),
        dtype: DType,
        precision: str = "",
    ) -> Rule:
        check_precision(precision)
        alike = (common_dtype(x, y, among=NUMBERS) in FLOATS) == (dtype in FLOATS)
        require(alike and dtype in NUMBERS, f"cannot give {dtype} from {x.dtype}; cast instead")
        xs, ys, out = _dot_factors(x, y, batch, contract)
        order = [f for f in out if f in xs] + [xs[i] for i, _ in contract] + ys
        return Rule([xs, ys], out, dtype, order=order, flops=_flops(list(set(order))))

    @staticmethod
    def evaluate(
        x: np.ndarray, y: np.ndarray, *, batch: Pairs, contract: Pairs, dtype: DType, **_: Any
    ) -> np.ndarray:
        xs, ys, out = _dot_factors(Spec(x.shape, dtype), Spec(y.shape, dtype), batch, contract)
        lead, inner = out[: len(batch)], [xs[i] for i, _ in contract]

        def stacked(array: np.ndarray, dims: list[Factor], *groups: list[Factor]) -> np.ndarray:
            if dtype not in ("f16", "bf16"):
                array = array.astype(numpy_dtype(dtype), copy=False)
            array = array.transpose([dims.index(f) for group in groups for f in group])
            return array.reshape([math.prod(f.size for f in group) for group in groups])

        left = stacked(x, xs, lead, [f for f in xs if f not in ys], inner)
        right = stacked(y, ys, lead, inner, [f for f in ys if f not in xs])
        return (left @ right).reshape([f.size for f in out])

    @staticmethod
    def vjp(
        b: Builder,
        g: Value,
        _: Value,
        x: Value,
        y: Value,
        *,
        batch: Pairs,
        contract: Pairs,
        dtype: DType,
        precision: str,
    ) -> Gradients:
        labels = _dot_factors(spec_of(x), spec_of(y), batch, contract)
        return _gradients(b, g, x, y, labels, precision)


def _matmul_factors(x: Spec, y: Spec, transpose_a: bool, transpose_b: bool) -> list[list]:
    require(x.ndim and y.ndim, "takes vectors, matrices or stacks of them, not scalars; use mul")
    flips = (-1 if transpose_a else 1), (-1 if transpose_b else 1)
    *rows, inner = factors_of(x)[-2:][:: flips[0]]
    other, *columns = factors_of(y)[-2:][:: flips[1]]
    require(
        inner.size == other.size,
        f"cannot multiply {x} by {y}: the inner sizes {inner.size} and {other.size} must be equal",
    )
    (left, right), batch = broadcast_factors([x.shape[:-2], y.shape[:-2]])
    xs, ys = [*left, *[*rows, inner][:: flips[0]]], [*right, *[inner, *columns][:: flips[1]]]
    return [xs, ys, [*batch, *rows, *columns], [*batch, *rows, inner, *columns]]


@register
class MatmulOp(TensorOp):
    """NumPy's matrix product, after swapping the last two dims of each flagged operand."""

    name = "nn.matmul"

    @staticmethod
    def rule(x: Spec, y: Spec, *, transpose_a: bool = False, transpose_b: bool = False) -> Rule:
        xs, ys, out, order = _matmul_factors(x, y, transpose_a, transpose_b)
        dtype = common_dtype(x, y, among=NUMBERS)
        return Rule([xs, ys], out, dtype, order=order, flops=_flops(order))

    @staticmethod
    def evaluate(
        x: np.ndarray, y: np.ndarray, *, transpose_a: bool, transpose_b: bool
    ) -> np.ndarray:
        return (x.mT if transpose_a and x.ndim > 1 else x) @ (
            y.mT if transpose_b and y.ndim > 1 else y
        )

    @staticmethod
    def vjp(b: Builder, g: Value, _: Value, x: Value, y: Value, **attrs: bool) -> Gradients:
        return _gradients(b, g, x, y, _matmul_factors(spec_of(x), spec_of(y), **attrs)[:3])

    @staticmethod
    def decompose(b: Builder, x: Value, y: Value, **attrs: bool) -> Value:
        return matmul_in(b, spec_of(x).dtype, x, y, **attrs)


def matmul_in(b: Builder, dtype: DType, x: Value, y: Value, **attrs: bool) -> Value:
    """`matmul` as a `dot` that gives `dtype`."""
    xs, ys, out, _ = _matmul_factors(spec_of(x), spec_of(y), **attrs)
    return einsum(b, x, xs, y, ys, out, dtype)
