"""The family of ops that work on each element alone, with NumPy broadcasting."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np

from parcomp.dialects.nn.base import Gradients, TensorOp, check_same_shape, common_dtype, summed_to
from parcomp.ir.attributes import Value, spec_of
from parcomp.ir.builder import Builder, register
from parcomp.ir.op import require
from parcomp.sharding.rule import Dim, Factor, Rule, factors_of
from parcomp.sharding.spec import BOOL, FLOATS, INTEGERS, ITEMSIZE, Dims, DType, Spec, numpy_dtype


def broadcast_factors(shapes: Sequence[Dims]) -> tuple[list[list[Dim]], list[Factor]]:
    """The dims of each shape in terms of the factors of their common shape, and those factors."""
    ndim = max(map(len, shapes))
    columns = zip(*((1,) * (ndim - len(shape)) + shape for shape in shapes))
    sizes = [set(column) - {1} or {1} for column in columns]
    listed = " and ".join(str(list(shape)) for shape in shapes)
    require(
        all(len(size) == 1 for size in sizes),
        f"the shapes {listed} do not broadcast; from the right, sizes must be equal or 1",
    )
    factors = [Factor(size.pop()) for size in sizes]
    dims = [
        [f if f.size == size else 1 for size, f in zip(shape, factors[ndim - len(shape) :])]
        for shape in shapes
    ]
    return dims, factors  # type: ignore[return-value]


def pointwise(operands: Sequence[Spec], dtype: DType, linear: bool = False) -> Rule:
    dims, factors = broadcast_factors([operand.shape for operand in operands])
    return Rule(dims, factors, dtype, order=factors, linear=linear)


def same_shape_rule(operands: Sequence[Spec], inner: Sequence[int] = ()) -> Rule:
    """For floats of one shape, which is the result's too. The op reduces the `inner` dims."""
    for operand in operands[1:]:
        check_same_shape("the first operand", operands[0].shape, operand.shape)
    factors, dtype = factors_of(operands[0]), common_dtype(*operands, among=FLOATS)
    return Rule([factors] * len(operands), factors, dtype, inner=[factors[d] for d in inner])


class Elementwise(TensorOp):
    """A subclass gives `derivative`: its gradients in the shape of the result."""

    dtypes: ClassVar[tuple[str, ...]] = FLOATS
    linear: ClassVar[bool] = False
    derivative: ClassVar[Callable[..., Any] | None] = None

    @classmethod
    def vjp(cls, b: Builder, g: Value, y: Value, *xs: Value, **attrs: Any) -> Gradients:
        grads = cls.derivative(b, g, y, *xs, **attrs) if cls.derivative else [None] * len(xs)
        grads = [grads] if isinstance(grads, Value) else grads
        return [grad and summed_to(b, grad, x) for grad, x in zip(grads, xs)]


class Unary(Elementwise):
    @classmethod
    def rule(cls, x: Spec) -> Rule:
        return pointwise([x], common_dtype(x, among=cls.dtypes), cls.linear)


class Binary(Elementwise):
    @classmethod
    def rule(cls, x: Spec, y: Spec) -> Rule:
        return pointwise([x, y], common_dtype(x, y, among=cls.dtypes), cls.linear)


_COMPARISONS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}


@register
class CompareOp(Elementwise):
    """Whether `x` is `eq`, `ne`, `lt`, `le`, `gt` or `ge` to `y`. Only `ne` holds for a NaN."""

    name = "nn.compare"

    @staticmethod
    def rule(x: Spec, y: Spec, *, test: str) -> Rule:
        require(test in _COMPARISONS, f"test must be one of {', '.join(_COMPARISONS)}")
        common_dtype(x, y)
        return pointwise([x, y], BOOL)

    @staticmethod
    def evaluate(x: np.ndarray, y: np.ndarray, *, test: str) -> np.ndarray:
        return _COMPARISONS[test](x, y)


@register
class SelectOp(Elementwise):
    """`x` where `condition` holds, and `y` elsewhere."""

    name = "nn.select"
    evaluate = staticmethod(np.where)

    @staticmethod
    def rule(condition: Spec, x: Spec, y: Spec) -> Rule:
        require(condition.dtype == BOOL, f"the condition is {condition.dtype}; it must be i1")
        return pointwise([condition, x, y], common_dtype(x, y))

    @staticmethod
    def derivative(b: Builder, g: Value, _: Value, condition: Value, *xs: Value) -> Gradients:
        return None, b.select(condition, g, 0), b.select(condition, 0, g)


@register
class CastOp(Elementwise):
    """Converts to the result's dtype.

    Floats become integers by truncation and saturation, with 0 for NaN; integers wrap; a boolean
    says whether the operand is not zero.
    """

    name = "nn.cast"

    @staticmethod
    def rule(x: Spec, *, dtype: DType) -> Rule:
        return pointwise([x], dtype, linear=x.dtype in FLOATS and dtype in FLOATS)

    @staticmethod
    def evaluate(x: np.ndarray, *, dtype: DType) -> np.ndarray:
        if x.dtype.kind != "f" or dtype not in INTEGERS:
            return x
        target = numpy_dtype(dtype)
        low, high = (np.array(end, target) for end in (np.iinfo(target).min, np.iinfo(target).max))
        wide = np.nan_to_num(x.astype(np.float64))
        return np.where(wide >= high, high, np.where(wide <= low, low, wide.astype(target)))

    @staticmethod
    def derivative(b: Builder, g: Value, y: Value, x: Value, *, dtype: DType) -> Value:
        return b.to(g, spec_of(x).dtype)


@register
class BitcastOp(Elementwise):
    """Reads the same bits as another dtype of the same width."""

    name = "nn.bitcast"
    reads_bits = True

    @staticmethod
    def rule(x: Spec, *, dtype: DType) -> Rule:
        same = ITEMSIZE[x.dtype] == ITEMSIZE[dtype] and BOOL not in (x.dtype, dtype)
        require(same, f"{x.dtype} and {dtype} differ in width; use cast")
        return pointwise([x], dtype)

    @staticmethod
    def evaluate(x: np.ndarray, *, dtype: DType) -> np.ndarray:
        return x.view(numpy_dtype(dtype))
