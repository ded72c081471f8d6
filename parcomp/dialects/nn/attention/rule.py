"""The rule that all attention ops share: their factors, their checks and their arithmetic."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from parcomp.dialects.nn.attention.form import ROLES, UNBOUNDED, Band, Form, busiest_shard
from parcomp.dialects.nn.base import check_same_shape, common_dtype
from parcomp.errors import suggest
from parcomp.ir.op import require
from parcomp.sharding.layout import Axes, block, count
from parcomp.sharding.rule import Dim, Factor, Placement, Rule
from parcomp.sharding.spec import BOOL, FLOATS, DType, Spec

_LEAST_ZIGZAG_GAIN = 1.1
"""Queries are exchanged only if that cuts the work of the busiest device by this factor."""

_IDS = ("i32", "i64")
_DTYPES_OF_ROLE = {"bias": FLOATS, "mask": (BOOL,), "seeds": ("ui32",), "shard": ("i32",)}


def log_sum_dtype(query: Spec) -> DType:
    return "f64" if query.dtype == "f64" else "f32"


def _check_form(form: Form, extras: Sequence[Spec]) -> None:
    names = form.role_names(len(extras))
    for name in names:
        require(name in ROLES, f"there is no role {name!r}; {suggest(name, ROLES)}")
    cause = f"roles names {len(names)} operands, and {len(extras)} follow the value"
    require(len(names) == len(extras), f"{cause}; name each one")
    for kind in ("segment", "position"):
        paired = names.count(f"query_{kind}") == names.count(f"key_{kind}")
        require(paired, f"each query_{kind} needs a key_{kind}; give them in pairs")
    has_window = len(form.window) == 2 and min(form.window) >= -1
    require(
        has_window or not form.window,
        f"window is {list(form.window)}; give the keys before and after a query, or -1 for all",
    )
    require(abs(form.offset) < UNBOUNDED, f"offset must be below {UNBOUNDED}")
    require(0 <= form.soft_cap < math.inf, "soft_cap must be positive and finite, or 0 for none")
    require(0 <= form.dropout < 1, f"dropout must be at least 0 and below 1, not {form.dropout}")
    require(
        names.count("seeds") == (form.dropout > 0),
        "give one seeds operand if dropout is above 0, and none otherwise",
    )
    require(form.shards > 0, "shards must be at least 1")
    require(
        names.count("shard") == (form.shards > 1),
        "give one shard operand if shards is above 1, and none otherwise",
    )
    require(form.shards > 1 or not form.zigzag, "zigzag needs several shards")


class Scores:
    """The dims of the scores in terms of factors, and from them those of each tensor."""

    def __init__(self, q: Spec, k: Spec, v: Spec, extras: Sequence[Spec], form: Form) -> None:
        require(
            q.ndim == k.ndim == v.ndim > 1, "query, key and value need equally many dims, 2 or more"
        )
        common_dtype(q, k, v, among=FLOATS)
        _check_form(form, extras)
        *batch, queries, width = q.shape
        *shared, keys, _ = k.shape
        depth = v.shape[-1]
        divides = all(n == m or (0 < m < n and n % m == 0) for n, m in zip(batch, shared))
        require(divides, f"the key's leading dims {shared} must divide the query's {batch}")
        check_same_shape("key", k.shape, (*shared, keys, width))
        check_same_shape("value", v.shape, (*shared, keys, depth))
        require(queries > 1 or not form.zigzag, "zigzag needs at least 2 queries")

        self.form, self.shape = form, (*batch, queries, keys)
        of_keys = [Factor(size) for size in shared]
        lead: list[Dim] = [
            factor if factor.size == size else (factor, Factor(size // factor.size))
            for factor, size in zip(of_keys, batch)
        ]
        # Queries that are a shard already have positions that a further split would lose.
        self.rows: Dim = (
            queries if form.shards > 1 else Factor(queries, contiguous=form.band != Band())
        )
        self._dims = [*lead, self.rows, keys]
        self.result: list[Dim] = [*lead, self.rows, depth]
        self.operands: list[list[Dim]] = [
            [*lead, self.rows, width],
            [*of_keys, keys, width],
            [*of_keys, keys, depth],
            *map(self._extra, form.role_names(len(extras)), extras),
        ]
        twice_area = busiest_shard(form.band, queries, keys, form.shards, form.zigzag)
        # Even an op whose band misses all keys counts as a product.
        self.flops = math.prod(batch) * max(twice_area, min(queries, keys, 1)) * (width + depth)

    def _extra(self, role: str, x: Spec) -> list[Dim]:
        dtypes = _DTYPES_OF_ROLE.get(role, _IDS)
        require(x.dtype in dtypes, f"the {role} is {x.dtype}; cast it to {' or '.join(dtypes)}")
        if role == "shard":
            check_same_shape("shard", x.shape, ())
            return []
        *batch, queries, keys = self.shape
        has_keys, has_queries = not role.startswith(("query", "seeds")), not role.startswith("key")
        full = [*batch, queries if has_queries else 1, keys if has_keys else 1]
        stretches = x.ndim == len(full) and all(n in (1, m) for n, m in zip(x.shape, full))
        require(stretches, f"the {role} {x} must have the shape {full}, or 1 in a dim")
        return [dim if n == m else 1 for dim, n, m in zip(self._dims, x.shape, self.shape)]

    def saved(self, g: Spec, y: Spec, log_sum: Spec, query: Spec, value: Spec) -> list[list[Dim]]:
        """The dims of what a gradient op reads before the forward op's own operands."""
        for what, spec in (("g", g), ("y", y)):
            check_same_shape(what, spec.shape, (*query.shape[:-1], value.shape[-1]))
        check_same_shape("log_sum", log_sum.shape, query.shape[:-1])
        common_dtype(log_sum, among=(log_sum_dtype(query),))
        common_dtype(g, y, query)
        return [self.result, self.result, self.result[:-1]]


class AttentionRule(Rule):
    """Splitting the queries is context parallelism: each device then needs all keys.

    Late queries see more keys than early ones. So if it `balances`, a device may exchange half of
    its queries with the device at the other end of the sequence, which makes a *zigzag*.
    """

    def __init__(
        self,
        scores: Scores,
        operands: Sequence[Sequence[Dim]],
        result: Sequence[Dim],
        dtype: DType,
        *,
        passes: float = 1,
        balances: bool = True,
        **options: Any,
    ) -> None:
        """`passes` is the op's arithmetic over that of the forward op."""
        super().__init__(operands, result, dtype, flops=math.ceil(scores.flops * passes), **options)
        self._band, self._balances = scores.form.band, balances
        *_, self._queries, self._keys = scores.shape
        self._rows = self.factors.index(scores.rows) if isinstance(scores.rows, Factor) else None
        self.query_dims = {
            slot: d
            for slot in range(-len(self.specs), len(operands))
            for d, parts in enumerate(self.slots[slot])
            if parts[0][1] == self._rows
        }
        """For each slot that has the queries, their dim."""

    def completed(self, placement: Placement) -> Placement:
        """In release 1, the queries of causal attention were no factor."""
        if len(placement.factors) == self._rows and self._band != Band():
            return Placement((*placement.factors, ()), placement.partial)
        return placement

    def query_axes(self, placement: Placement) -> Axes:
        return () if self._rows is None else placement.factors[self._rows]

    def _busiest(self, axes: Axes, zigzag: bool) -> int:
        queries = block(self._queries, axes)
        return busiest_shard(self._band, queries, self._keys, count(axes), zigzag)

    def zigzags(self, axes: Axes) -> bool:
        """Whether queries that are split on these axes are exchanged."""
        if not self._balances or not axes or block(self._queries, axes) < 2:
            return False
        return self._busiest(axes, False) > _LEAST_ZIGZAG_GAIN * self._busiest(axes, True)

    def share(self, placement: Placement) -> float:
        """That of the busiest device, for which all others wait."""
        even, axes = super().share(placement), self.query_axes(placement)
        if not axes or not (whole := self._busiest((), False)):
            return even
        rows = block(self._queries, axes) / self._queries
        return even * max(self._busiest(axes, self.zigzags(axes)) / whole / rows, 1)
