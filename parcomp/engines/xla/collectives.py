"""The `dist` ops inside `shard_map`, with their groups spelled out as lists of ranks."""

from __future__ import annotations

from functools import cached_property, partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from parcomp.dialects.dist import PermuteOp
from parcomp.engines.xla.exchange import exchange
from parcomp.engines.xla.experts import Strays
from parcomp.engines.xla.ops import cast, is_float, keeping_nan, reduced
from parcomp.sharding.layout import Axes, count, groups
from parcomp.sharding.spec import DType


def _unfused(x: Array) -> Array:
    """If XLA fuses a reordering into the rounds of a hash, such as that of `jax.random`, its time
    to compile doubles with each round."""
    return lax.optimization_barrier(x) if jnp.issubdtype(x.dtype, jnp.unsignedinteger) else x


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
        """The parts travel flat. XLA's CPU backend lays out each part by itself, and then refuses
        parts whose dims it has put in different orders."""
        devices, before, after = count(over), x.shape[:split], x.shape[split + 1 :]
        length = x.shape[split] // devices
        parts = jnp.moveaxis(x.reshape(*before, devices, length, *after), split, 0)
        flat = lax.all_to_all(
            parts.ravel(), split_axis=0, concat_axis=0, tiled=True, **self._among(over)
        )
        shape = [*before, length, *after]
        shape[gather] *= devices
        return _unfused(jnp.moveaxis(flat.reshape(parts.shape), 0, gather).reshape(shape))

    def permute(self, x: Array, **attrs: Any) -> Array:
        senders = PermuteOp.senders(self.devices, **attrs)
        return lax.ppermute(x, self.names, list(zip(senders, range(self.devices))))

    def slice(self, x: Array, *, over: Axes, dim: int) -> Array:
        size = x.shape[dim] // count(over)
        return lax.dynamic_slice_in_dim(x, self._coordinate(over) * size, size, dim)

    def offset(self, *, over: Axes, step: int, dtype: DType) -> Array:
        return cast(self._coordinate(over), dtype) * step

    def exchange(self, x: Array, **attrs: Any) -> Array:
        return _unfused(exchange(x, self.names, self.rank, **attrs))

    def _strays(self, ids: Array, experts: int, over: Axes, capacity: int) -> Strays:
        swap = partial(lax.all_to_all, split_axis=0, concat_axis=0, tiled=True, **self._among(over))
        # All devices take as many rounds, as XLA's loops with collectives run in lockstep.
        most = partial(lax.pmax, axis_name=self.names)
        return Strays(ids, experts, self._coordinate(over), count(over), capacity, swap, most)

    def grouped_matmul(
        self, x: Array, w: Array, ids: Array, *, over: Axes, capacity: int, **attrs: Any
    ) -> Array:
        strays = self._strays(ids, len(w), over, capacity)
        return strays.grouped_matmul(x, w, attrs["transpose"], attrs["dtype"])

    def grouped_outer(
        self, x: Array, y: Array, ids: Array, *, over: Axes, capacity: int, **attrs: Any
    ) -> Array:
        strays = self._strays(ids, attrs["experts"], over, capacity)
        return strays.grouped_outer(x, y, attrs["dtype"])
