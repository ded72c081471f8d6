"""Grouped products under static shapes: a loop over blocks of rows, each with a single expert.

XLA expands its own ragged product into a dense one on CPUs and GPUs, so that is not used.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from parcomp.sharding.spec import DType, Spec, numpy_dtype

_BLOCKS_AN_EXPERT = 4
"""At an even load. An expert's last block is partly empty, which wastes half a block on average."""


def as_rows(x: Array) -> Array:
    return x.reshape(-1, x.shape[-1])


def sorted_by(keys: Array, kinds: int) -> tuple[Array, Array]:
    """The order that sorts `keys` and puts those out of range last, and how many each kind has."""
    keys = jnp.where((keys >= 0) & (keys < kinds), keys, kinds).astype(np.int32)
    _, order = lax.sort_key_val(keys, lax.iota(np.int32, keys.size))
    return order, jnp.zeros(kinds, np.int32).at[keys].add(1, mode="drop")


def rows_at(x: Array, positions: Array, fill: int = 0) -> Array:
    return x.at[positions].get(mode="fill", fill_value=fill)


def _for_each_block(
    ids: Array, experts: int, update: Callable[[Array, Array, Array], Array], state: Array
) -> Array:
    """Folds `update(state, expert, positions)`. A short block ends in positions out of range."""
    order, counts = sorted_by(ids, experts)
    size = -(-ids.size // (experts * _BLOCKS_AN_EXPERT))
    blocks = (counts + size - 1) // size
    block_ends, row_ends = (jnp.cumsum(n, dtype=np.int32) for n in (blocks, counts))

    def one_block(block: Array, state: Array) -> Array:
        expert = jnp.sum(block_ends <= block, dtype=np.int32)
        done = (block - block_ends[expert] + blocks[expert]) * size
        ranks = row_ends[expert] - counts[expert] + done + lax.iota(np.int32, size)
        positions = jnp.where(ranks < row_ends[expert], rows_at(order, ranks), ids.size)
        return update(state, expert, positions)

    return lax.fori_loop(np.int32(0), block_ends[-1], one_block, state)


def _product(x: Array, y: Array, contract: tuple[int, int], dtype: Any) -> Array:
    """Summed in at least 32 bits."""
    if dtype == np.float64:
        x, y = x.astype(dtype), y.astype(dtype)
    total = jnp.promote_types(x.dtype, np.float32)
    dims = ((contract[:1], contract[1:]), ((), ()))
    return lax.dot_general(x, y, dims, preferred_element_type=total).astype(dtype)


def multiplied(x: Array, w: Array, ids: Array, transpose: bool, dtype: Any) -> Array:
    """`grouped_matmul` of a matrix of rows."""

    def update(result: Array, expert: Array, positions: Array) -> Array:
        block = _product(rows_at(x, positions), w[expert], (1, int(transpose)), dtype)
        return result.at[positions].set(block, mode="drop")

    result = jnp.zeros((len(x), w.shape[1 if transpose else 2]), dtype)
    return _for_each_block(ids, len(w), update, result)


def with_outer_products(total: Array, x: Array, y: Array, ids: Array) -> Array:
    """`total` plus `grouped_outer` of two matrices of rows."""

    def update(total: Array, expert: Array, positions: Array) -> Array:
        block = _product(rows_at(x, positions), rows_at(y, positions), (0, 0), total.dtype)
        return lax.dynamic_update_index_in_dim(total, total[expert] + block, expert, 0)

    return _for_each_block(ids, len(total), update, total)


def empty_total(out: Spec) -> Array:
    return jnp.zeros(out.shape, np.float64 if out.dtype == "f64" else np.float32)


def grouped_matmul(
    out: Spec, x: Array, w: Array, ids: Array, *, transpose: bool, dtype: DType, **_: Any
) -> Array:
    if not x.size or not w.size:
        return jnp.zeros(out.shape, numpy_dtype(dtype))
    return multiplied(as_rows(x), w, ids.ravel(), transpose, numpy_dtype(dtype)).reshape(out.shape)


def grouped_outer(out: Spec, x: Array, y: Array, ids: Array, **_: Any) -> Array:
    if not ids.size:
        return empty_total(out)
    return with_outer_products(empty_total(out), as_rows(x), as_rows(y), ids.ravel())


class Strays:
    """The products of a device that has a block of the experts, and the rounds for other rows."""

    def __init__(
        self,
        ids: Array,
        experts: int,
        coordinate: Array,
        devices: int,
        capacity: int,
        swap: Callable[[Array], Array],
        most: Callable[[Array], Array],
    ) -> None:
        """`swap` is an all-to-all along the first dim, and `most` a maximum over the devices."""
        ids = jnp.clip(ids.ravel(), -1, experts * devices).astype(np.int32)
        own = coordinate.astype(np.int32)
        owners = ids // experts
        self.experts, self.capacity, self.swap = experts, capacity, swap
        self.own_ids, self.their_ids = ids - own * experts, ids % experts
        self.order, self.counts = sorted_by(jnp.where(owners == own, -1, owners), devices)
        self.rounds = (most(self.counts.max()) + capacity - 1) // capacity

    def _for_each_round(
        self, update: Callable[[Array, Array, Array], Array], state: Array
    ) -> Array:
        """Folds `update(state, positions to send, ids that arrive)`."""
        starts = jnp.cumsum(self.counts, dtype=np.int32) - self.counts

        def one_round(number: Array, state: Array) -> Array:
            turns = number * self.capacity + lax.iota(np.int32, self.capacity)
            sent = rows_at(self.order, starts[:, None] + turns)
            positions = jnp.where(turns < self.counts[:, None], sent, self.order.size).ravel()
            return update(state, positions, self.swap(rows_at(self.their_ids, positions, -1)))

        return lax.fori_loop(np.int32(0), self.rounds, one_round, state)

    def grouped_matmul(self, x: Array, w: Array, transpose: bool, dtype: DType) -> Array:
        shape = (*x.shape[:-1], w.shape[1 if transpose else 2])
        if not x.size or not w.size:
            return jnp.zeros(shape, numpy_dtype(dtype))
        rows = as_rows(x)

        def update(result: Array, positions: Array, ids: Array) -> Array:
            arrived = self.swap(rows_at(rows, positions))
            answers = self.swap(multiplied(arrived, w, ids, transpose, result.dtype))
            return result.at[positions].set(answers, mode="drop")

        result = multiplied(rows, w, self.own_ids, transpose, numpy_dtype(dtype))
        return self._for_each_round(update, result).reshape(shape)

    def grouped_outer(self, x: Array, y: Array, dtype: DType) -> Array:
        total = empty_total(Spec((self.experts, x.shape[-1], y.shape[-1]), dtype))
        if x.size:
            x, y = as_rows(x), as_rows(y)

            def update(total: Array, positions: Array, ids: Array) -> Array:
                left, right = (self.swap(rows_at(rows, positions)) for rows in (x, y))
                return with_outer_products(total, left, right, ids)

            total = self._for_each_round(update, with_outer_products(total, x, y, self.own_ids))
        return total.astype(numpy_dtype(dtype))
