"""The `dist` ops inside `shard_map`, with their groups spelled out as lists of ranks."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from parcomp.dialects.dist import PermuteOp
from parcomp.engines.xla.ops import cast, is_float, keeping_nan, reduced, zeros
from parcomp.sharding.layout import Axes, Layout, count, groups
from parcomp.sharding.pieces import Transfer, transfers
from parcomp.sharding.spec import DTYPE_NAMED, Dims, DType, Spec


def _rounds(moves: Sequence[Transfer]) -> list[list[Transfer]]:
    """Batches in which a device sends and receives at most once. The first stays at home."""
    rounds: list[tuple[dict[int, Transfer], set[int]]] = []
    for move in (move for move in moves if move.sender != move.receiver):
        free = (r for r in rounds if move.sender not in r[0] and move.receiver not in r[1])
        if (found := next(free, None)) is None:
            rounds.append(found := ({}, set()))
        found[0][move.sender] = move
        found[1].add(move.receiver)
    home = [move for move in moves if move.sender == move.receiver]
    return [batch for batch in (home, *(list(sent.values()) for sent, _ in rounds)) if batch]


class Collectives:
    """One method for each `dist` op. A rank counts along the mesh axes `names`, major first."""

    def __init__(self, names: tuple[str, ...], devices: int) -> None:
        self.names, self.devices = names, devices

    @cached_property
    def rank(self) -> Any:
        return cast(lax.axis_index(self.names), "ui32")

    def _coordinate(self, over: Axes) -> Array:
        value: Any = np.uint32(0)
        for size, stride in np.array(over, np.uint32):
            value = lax.add(lax.mul(value, size), lax.rem(lax.div(self.rank, stride), size))
        return value

    def _among(self, over: Axes) -> dict[str, Any]:
        return {"axis_name": self.names, "axis_index_groups": groups(over, self.devices)}

    def all_reduce(self, x: Array, *, over: Axes, reduce: str) -> Array:
        if reduce == "prod":
            return reduced(lax.all_gather(x, **self._among(over)), reduce, (0,))
        primitive: Any = {"sum": lax.psum, "max": lax.pmax, "min": lax.pmin}[reduce]
        collective = partial(primitive, **self._among(over))
        if x.dtype == bool:
            return collective(cast(x, "ui8")) != 0
        return (
            keeping_nan(collective, x, reduce) if reduce != "sum" and is_float(x) else collective(x)
        )

    def all_gather(self, x: Array, *, over: Axes, dim: int) -> Array:
        return lax.all_gather(x, axis=dim, tiled=True, **self._among(over))

    def reduce_scatter(self, x: Array, *, over: Axes, dim: int, reduce: str) -> Array:
        if reduce == "sum" and x.dtype != bool:
            return lax.psum_scatter(x, scatter_dimension=dim, tiled=True, **self._among(over))
        return reduced(self.all_to_all(x[None], over=over, gather=0, split=dim + 1), reduce, (0,))

    def all_to_all(self, x: Array, *, over: Axes, gather: int, split: int) -> Array:
        among = self._among(over)
        return lax.all_to_all(x, split_axis=split, concat_axis=gather, tiled=True, **among)

    def permute(self, x: Array, **attrs: Any) -> Array:
        senders = PermuteOp.senders(self.devices, **attrs)
        return lax.ppermute(x, self.names, list(zip(senders, range(self.devices))))

    def slice(self, x: Array, *, over: Axes, dim: int) -> Array:
        size = x.shape[dim] // count(over)
        return lax.dynamic_slice_in_dim(x, self._coordinate(over) * size, size, dim)

    def offset(self, *, over: Axes, step: int, dtype: DType) -> Array:
        return cast(self._coordinate(over), dtype) * step

    def exchange(
        self, x: Array, *, whole: Dims, source: tuple[Axes, ...], target: tuple[Axes, ...]
    ) -> Array:
        result = zeros(Spec(Layout(target).local_shape(whole), DTYPE_NAMED[x.dtype.name]))
        for batch in _rounds(transfers(whole, source, target, self.devices)):
            result = self._deliver(x, batch, result)
        return result

    def _deliver(self, x: Array, batch: Sequence[Transfer], result: Array) -> Array:
        """One round of `exchange`. Tables with a row for each rank say what it takes and puts."""
        places = {}
        for dim, size in enumerate(result.shape):
            takes = np.zeros((self.devices, max(len(move.take[dim]) for move in batch)), np.int32)
            places[dim] = np.full((self.devices, size), -1, np.int32)
            for sender, receiver, take, put in batch:
                takes[sender, : len(take[dim])] = take[dim]
                places[dim][receiver, put[dim]] = np.arange(len(put[dim]))
            x = self._looked_up(x, dim, takes, [move.sender for move in batch])
        if batch[0].sender != batch[0].receiver:
            x = lax.ppermute(x, self.names, [move[:2] for move in batch])
        arrives = jnp.ones(result.shape, bool)
        for dim, table in places.items():
            x = self._looked_up(x, dim, table, [move.receiver for move in batch])
            arrives &= lax.broadcast_in_dim(jnp.asarray(table)[self.rank] >= 0, result.shape, [dim])
        return lax.select(arrives, x, result)

    def _looked_up(self, x: Array, dim: int, table: np.ndarray, ranks: list[int]) -> Array:
        if table.shape[1] == x.shape[dim] and (table[ranks] == np.arange(x.shape[dim])).all():
            return x
        return jnp.take(x, jnp.asarray(table)[self.rank], dim, mode="clip")
