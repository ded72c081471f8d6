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

from parcomp.dialects.nn.base import Gradients, Site, TensorOp, check_same_shape, common_dtype
from parcomp.dialects.nn.indexing import take_along
from parcomp.ir.attributes import Value, spec_of
from parcomp.ir.builder import KINDS, Builder, register
from parcomp.ir.op import Signature, require
from parcomp.sharding.layout import count
from parcomp.sharding.rule import Dim, Factor, Rule, factors_of
from parcomp.sharding.spec import FLOATS, DType, Spec, numpy_dtype

NO_HOME = -1
IDS = 2
"""The slot of the ids."""

_CHANCE_SURPLUS = 0.4
"""If an expert's count of rows is random with the mean `n`, it exceeds `n` by about this many times
the root of `n`, on average."""
_LEAST_ROUND, _LARGEST_ROUND = 1 / 16, 1 / 2
"""The share of a device's rows that one round of strays has room for."""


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
    rows[home] = Factor(homes, contiguous=True, even=True)
    return rows, (rows[home], experts // homes)


def _home(rows: list[Factor], home: int) -> Factor | None:
    return None if home == NO_HOME else rows[home]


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


def experts_of(product: Signature) -> int:
    return product.attrs.get("experts", product.operands[1].shape[0])


class Grouped(TensorOp):
    """A product over routed rows. Its operands are two tensors of floats and then the ids.

    `imbalance` does not change the result. It is what plans assume where the experts are split:
    the rows of the busiest device, as a multiple of the average.
    """

    @classmethod
    def localize(cls, b: Builder, site: Site, *operands: Value, **attrs: Any) -> Value:
        home = attrs["home"]
        if home == NO_HOME or not (over := site.axes(IDS, home)):
            return b.op(cls, *operands, **attrs)
        devices, rows = count(over), spec_of(operands[IDS]).size
        rows_at_home = math.prod(site.signature.operands[IDS].shape[home + 1 :])
        # Those that an overloaded device has no room for, and those of a group's chance surplus.
        strays = (
            min(attrs["imbalance"], devices) - 1 + _CHANCE_SURPLUS / max(rows_at_home, 1) ** 0.5
        )
        rounds = math.ceil(strays / _LARGEST_ROUND)
        capacity = max(math.ceil(max(strays / rounds, _LEAST_ROUND) * rows / devices), 1)
        del attrs["home"], attrs["imbalance"]
        if "experts" in attrs:
            attrs["experts"] //= devices
        kind = KINDS[cls.name.replace("nn.", "dist.")]
        return b.op(kind, *operands, over=over, capacity=capacity, rounds=rounds, **attrs)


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
        flops = 2 * x.size * outer.size
        return Rule(operands, [*rows, outer], dtype, flops=flops, home=_home(rows, home))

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
        flops = 2 * x.size * right.size
        return Rule(operands, [stacked, left, right], dtype, flops=flops, home=_home(rows, home))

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


@register
class DispatchOrderOp(TensorOp):
    """Divides each group of rows into `homes` equal parts, one for each block of the `experts`.

    `ids` is `[groups, rows]`, and the i32 result `[groups, homes, rows / homes]` lists every row of
    a group once. A home gets the first of its own rows that it has room for. The remaining rows,
    ordered by home, fill the remaining places.
    """

    name = "nn.dispatch_order"

    @staticmethod
    def rule(ids: Spec, *, experts: int, homes: int) -> Rule:
        common_dtype(ids, among=("i32", "i64"))
        require(ids.ndim == 2, f"takes groups of rows, not {ids}; reshape it")
        groups, rows = Factor(ids.shape[0]), ids.shape[1]
        divides = min(homes, experts, rows) > 0 and experts % homes == rows % homes == 0
        require(divides, f"{homes} homes cannot share {experts} experts and {rows} rows evenly")
        return Rule([[groups, rows]], [groups, homes, rows // homes], "i32")

    @staticmethod
    def evaluate(ids: np.ndarray, *, experts: int, homes: int) -> np.ndarray:
        room = ids.shape[1] // homes
        order = np.full((len(ids), homes, room), -1)
        for places, own in zip(order, ids):
            home_of = np.where((own >= 0) & (own < experts), own // (experts // homes), homes)
            queues = [np.flatnonzero(home_of == home) for home in range(homes + 1)]
            for place, queue in zip(places, queues):
                place[: len(queue)] = queue[:room]
            places[places < 0] = np.concatenate([*(q[room:] for q in queues[:-1]), queues[-1]])
        return order

    @staticmethod
    def decompose(b: Builder, ids: Value, *, experts: int, homes: int) -> Value:
        groups, rows = spec_of(ids).shape
        room = rows // homes
        known = b.bit_and(b.compare(ids, 0, test="ge"), b.compare(ids, experts, test="lt"))
        home_of = b.to(b.select(known, b.floor_div(ids, experts // homes), homes), "i32")
        queue = b.argsort(home_of, dim=1)
        ones = b.full((groups, rows), 1, "i32")
        counts = b.scatter(ones, home_of, dims=(1,), batch=((0, 0),), shape=(groups, homes))
        starts = b.sub(b.cumulative(counts, dim=1), counts)

        queued_for = take_along(b, home_of, queue, 1)
        turn = b.sub(b.positions((groups, rows), 1), take_along(b, starts, queued_for, 1))
        stays = b.bit_and(b.compare(turn, room, test="lt"), b.compare(queued_for, homes, test="lt"))
        strays_first = b.argsort(b.to(stays, "i32"), dim=1)

        place = b.positions((groups, homes, room), 2)
        counts, starts = (b.shaped(x, (groups, homes, 1)) for x in (counts, starts))
        vacant = b.shaped(b.compare(place, counts, test="ge"), (groups, rows))
        vacancy = b.sub(b.cumulative(b.to(vacant, "i32"), dim=1), 1)
        own = b.shaped(b.add(starts, place), (groups, rows))
        chosen = b.select(vacant, take_along(b, strays_first, vacancy, 1), own)
        return b.shaped(take_along(b, queue, chosen, 1), (groups, homes, room))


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
