"""Products in which each row meets the matrix of its own expert. docs/experts.md explains them.

`ids` gives the expert of each row. A row whose id names no expert gives zeros and adds nothing.

The rules let the experts be split only together with one dim of the rows, their `home`. Position
`p` of that dim is meant for the `p`-th block of experts. Rows may stand anywhere, but where the
dim is split, a *stray* that stands at another home has to be sent to its expert inside the op.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from parcomp.dialects.nn.base import Gradients, TensorOp, check_same_shape, common_dtype
from parcomp.ir.attributes import Value, spec_of
from parcomp.ir.builder import Builder, register
from parcomp.ir.op import require
from parcomp.sharding.rule import Dim, Factor, Rule, factors_of
from parcomp.sharding.spec import FLOATS, DType, Spec, numpy_dtype

NO_HOME = -1


def _row_factors(ids: Spec, experts: int, home: int, imbalance: float) -> tuple[list[Factor], Dim]:
    """The factors of the rows, and the dim that counts the experts."""
    common_dtype(ids, among=("i32", "i64"))
    require(experts >= 0, f"experts must be 0 or more, not {experts}")
    require(1 <= imbalance < math.inf, f"imbalance must be 1 or more, not {imbalance}")
    rows = factors_of(ids)
    if home == NO_HOME:
        return rows, experts
    require(0 <= home < ids.ndim, f"home names dim {home}, but the ids have {ids.ndim}")
    homes = ids.shape[home]
    require(homes and experts % homes == 0, f"{homes} homes cannot share {experts} experts evenly")
    rows[home] = Factor(homes, even=True)
    return rows, (rows[home], experts // homes)


def _features(what: str, x: Spec, ids: Spec) -> Factor:
    require(x.ndim, f"{what} must have a last dim of features; reshape it")
    check_same_shape("ids", ids.shape, x.shape[:-1])
    return Factor(x.shape[-1])


def _check_floats(x: Spec, y: Spec, dtype: DType) -> None:
    common_dtype(x, y, among=FLOATS)
    require(dtype in FLOATS, f"cannot give {dtype} from {x.dtype}; cast instead")


def _rows_by_expert(ids: np.ndarray, experts: int) -> Iterator[tuple[int, np.ndarray]]:
    for expert in np.unique(ids[(ids >= 0) & (ids < experts)]):
        yield expert, ids == expert


def _in_dtype(x: np.ndarray, dtype: DType) -> np.ndarray:
    return x.astype(np.promote_types(x.dtype, numpy_dtype("f64" if dtype == "f64" else "f32")))


class Grouped(TensorOp):
    """A product over routed rows. Its operands are two tensors of floats and then the ids.

    `imbalance` does not change the result. It is what plans assume where the experts are split:
    the rows of the busiest device, as a multiple of the average.
    """


@register
class GroupedMatmulOp(Grouped):
    """Multiplies each row of `x` by `w[id]`, or by its transpose.

    `x` is `[..., in]`, `w` is `[experts, in, out]`, and `ids` is `[...]`. It gives `[..., out]`.
    """

    name = "nn.grouped_matmul"

    @staticmethod
    def rule(
        x: Spec,
        w: Spec,
        ids: Spec,
        *,
        transpose: bool = False,
        home: int = NO_HOME,
        imbalance: float = 1.0,
        dtype: DType,
    ) -> Rule:
        _check_floats(x, w, dtype)
        require(w.ndim == 3, f"takes one matrix for each expert, not {w}; reshape it")
        inner, outer = _features("x", x, ids), Factor(w.shape[1 if transpose else 2])
        matrix = [outer, inner] if transpose else [inner, outer]
        check_same_shape("w", w.shape, (w.shape[0], *(factor.size for factor in matrix)))
        rows, experts = _row_factors(ids, w.shape[0], home, imbalance)
        operands: list[list[Any]] = [[*rows, inner], [experts, *matrix], rows]
        return Rule(operands, [*rows, outer], dtype, flops=2 * x.size * outer.size)

    @staticmethod
    def evaluate(
        x: np.ndarray, w: np.ndarray, ids: np.ndarray, *, transpose: bool, dtype: DType, **_: Any
    ) -> np.ndarray:
        x, w = _in_dtype(x, dtype), w.mT if transpose else w
        result = np.zeros((*ids.shape, w.shape[2]), x.dtype)
        for expert, rows in _rows_by_expert(ids, len(w)):
            result[rows] = x[rows] @ w[expert]
        return result

    @staticmethod
    def vjp(
        b: Builder,
        g: Value,
        _: Value,
        x: Value,
        w: Value,
        ids: Value,
        *,
        transpose: bool,
        **attrs: Any,
    ) -> Gradients:
        attrs["dtype"] = spec_of(x).dtype
        g = b.to(g, attrs["dtype"])
        sides = (g, x) if transpose else (x, g)
        return (
            b.grouped_matmul(g, w, ids, transpose=not transpose, **attrs),
            b.grouped_outer(*sides, ids, experts=spec_of(w).shape[0], **attrs),
            None,
        )


@register
class GroupedOuterOp(Grouped):
    """For each expert, sums the outer products of its rows of `x` and `y`.

    This is the gradient of `grouped_matmul` for its matrices. The result is `[experts, in, out]`.
    """

    name = "nn.grouped_outer"

    @staticmethod
    def rule(
        x: Spec,
        y: Spec,
        ids: Spec,
        *,
        experts: int,
        home: int = NO_HOME,
        imbalance: float = 1.0,
        dtype: DType,
    ) -> Rule:
        _check_floats(x, y, dtype)
        left, right = _features("x", x, ids), _features("y", y, ids)
        rows, stacked = _row_factors(ids, experts, home, imbalance)
        operands = [[*rows, left], [*rows, right], rows]
        return Rule(operands, [stacked, left, right], dtype, flops=2 * x.size * right.size)

    @staticmethod
    def evaluate(
        x: np.ndarray, y: np.ndarray, ids: np.ndarray, *, experts: int, dtype: DType, **_: Any
    ) -> np.ndarray:
        x = _in_dtype(x, dtype)
        result = np.zeros((experts, x.shape[-1], y.shape[-1]), x.dtype)
        for expert, rows in _rows_by_expert(ids, experts):
            result[expert] = x[rows].T @ y[rows]
        return result

    @staticmethod
    def vjp(
        b: Builder,
        g: Value,
        _: Value,
        x: Value,
        y: Value,
        ids: Value,
        *,
        experts: int,
        **attrs: Any,
    ) -> Gradients:
        attrs["dtype"] = spec_of(x).dtype
        g = b.to(g, attrs["dtype"])
        return (
            b.grouped_matmul(y, g, ids, transpose=True, **attrs),
            b.grouped_matmul(x, g, ids, **attrs),
            None,
        )


@register
class GroupIdsOp(TensorOp):
    """The i32 expert of each of `rows` sorted rows, of which expert `e` has the next `sizes[e]`.

    Rows beyond the sum of the sizes get the id of no expert.
    """

    name = "nn.group_ids"

    @staticmethod
    def rule(sizes: Spec, *, rows: int) -> Rule:
        common_dtype(sizes, among=("i32", "i64"))
        require(sizes.ndim == 1, f"takes one size for each expert, not {sizes}; reshape it")
        require(rows >= 0, f"rows must be 0 or more, not {rows}")
        return Rule([[sizes.size]], [rows], "i32")

    @staticmethod
    def evaluate(sizes: np.ndarray, *, rows: int) -> np.ndarray:
        return np.searchsorted(np.cumsum(np.maximum(sizes, 0)), np.arange(rows), side="right")

    @staticmethod
    def decompose(b: Builder, sizes: Value, *, rows: int) -> Value:
        ends = b.cumulative(b.maximum(sizes, 0), dim=0)
        ones = b.full(spec_of(sizes).shape, 1, "i32")
        return b.cumulative(b.scatter(ones, ends, dims=(0,), shape=(rows,)), dim=0)


def grouped_matmul(b: Builder, x: Value, w: Value, ids: Value, transpose: bool = False) -> Value:
    """`nn.grouped_matmul` in the dtype of its operands."""
    return b.grouped_matmul(x, w, ids, transpose=transpose, dtype=spec_of(x).dtype)


def routed_experts(
    b: Builder,
    x: Value,
    ids: Value,
    gates: Value,
    expert: Callable[[Value, Callable[..., Value]], Value],
) -> Value:
    """For each token, the sum of its chosen experts' outputs, weighted by `gates`.

    `x` is `[..., hidden]`, and `ids` and `gates` are `[..., k]`. `expert(rows, linear)` builds the
    experts on rows of the shape `[..., k, hidden]`, from any ops that treat each row by itself and
    from `linear(rows, w, bias=None, transpose=False)`, whose `w` and `bias` stack all experts.
    """
    tokens = spec_of(ids).ndim - 1

    def linear(rows: Value, w: Value, bias: Value | None = None, transpose: bool = False) -> Value:
        product = grouped_matmul(b, rows, w, ids, transpose)
        return product if bias is None else b.add(product, b.gather(bias, ids, dims=(0,)))

    shape = (*spec_of(ids).shape, spec_of(x).shape[-1])
    outputs = expert(b.broadcast(x, dims=(*range(tokens), tokens + 1), shape=shape), linear)
    weights = b.shaped(gates, (*spec_of(gates).shape, 1))
    weighted = b.mul(b.to(outputs, spec_of(gates).dtype), weights)
    return b.to(b.reduce_sum(weighted, axes=(tokens,)), spec_of(outputs).dtype)
