"""The attributes that all attention ops share, and which keys they let each query see."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

from parcomp.sharding.spec import Dims

T = TypeVar("T")

UNBOUNDED = 1 << 30
"""Further than any key is from a query, and small enough to add to a position in 32 bits."""

COARSE_LOG_SUM = 1024.0
"""Where a bias such as -1e9 covers a whole row, rounding loses the logarithm in its log-sum-exp.
So the weights of a row whose log-sum-exp is larger than this are normalised again."""

TILES_IN_QUERY = 4
"""The query has this many times the elements of a tile of scores. An engine holds about as many
tiles at once."""

ROLES = (
    "bias",
    "mask",
    "query_segment",
    "key_segment",
    "query_position",
    "key_position",
    "seeds",
    "shard",
)
"""What an operand after the value may be."""


class Band(NamedTuple):
    """Query `i` sees at most the keys from `i + first` to `i + last`."""

    first: int = -UNBOUNDED
    last: int = UNBOUNDED

    def keys_of(self, start: int, stop: int, keys: int) -> slice:
        """The keys that any query from `start` up to `stop` sees."""
        low = min(max(start + self.first, 0), keys)
        return slice(low, min(max(stop + self.last, low), keys))

    def shows_each_query_a_key(self, queries: int, keys: int) -> bool:
        seen = (self.keys_of(row, row + 1, keys) for row in (0, queries - 1))
        return all(part.start < part.stop for part in seen)

    def twice_area(self, start: int, stop: int, keys: int) -> int:
        """Twice the scores of these queries. A causal square counts as half, as is usual."""

        def under_edge(end: int) -> int:
            inside = min(max(end, 0), keys)
            return inside * inside + 2 * keys * max(end - keys, 0)

        edges = self.last, self.first - 1
        upper, lower = (under_edge(stop + edge) - under_edge(start + edge) for edge in edges)
        return upper - lower


class QueryRun(NamedTuple):
    """Rows of a device's queries that are neighbours in the whole sequence too."""

    start: int
    stop: int
    base: int
    step: int

    def position(self, shard: Any) -> Any:
        """That of its first query in the whole sequence, on the device that has this shard."""
        return self.base + self.step * shard


class Form(NamedTuple):
    """The attributes of an attention op."""

    scale: float
    causal: bool = False
    window: Dims = ()
    offset: int = 0
    soft_cap: float = 0.0
    dropout: float = 0.0
    roles: str = ""
    shards: int = 1
    zigzag: bool = False

    @staticmethod
    def of(attrs: Mapping[str, Any]) -> Form:
        return Form(**{key: attrs[key] for key in Form._fields if key in attrs})

    @property
    def band(self) -> Band:
        before, after = self.window or (-1, -1)
        after = 0 if self.causal else after
        return Band(
            -UNBOUNDED if before < 0 else max(self.offset - before, -UNBOUNDED),
            UNBOUNDED if after < 0 else min(self.offset + after, UNBOUNDED),
        )

    def role_names(self, extras: int) -> list[str]:
        """Without `roles`, every operand after the value is a bias."""
        return self.roles.split() or ["bias"] * extras

    def by_role(self, extras: Sequence[T]) -> dict[str, list[T]]:
        named = list(zip(self.role_names(len(extras)), extras))
        return {role: [x for name, x in named if name == role] for role in ROLES}

    def runs(self, queries: int) -> tuple[QueryRun, ...]:
        return runs_of(queries, self.shards, self.zigzag)


def kept_rows(queries: int) -> int:
    """In a zigzag, a device keeps this many of its queries, and exchanges the others."""
    return -(-queries // 2)


def runs_of(queries: int, shards: int, zigzag: bool) -> tuple[QueryRun, ...]:
    """A zigzag has the first half of a shard, and the second half of the opposite one."""
    if not zigzag:
        return (QueryRun(0, queries, 0, queries),)
    kept = kept_rows(queries)
    return QueryRun(0, kept, 0, queries), QueryRun(
        kept, queries, (shards - 1) * queries + kept, -queries
    )


@lru_cache(maxsize=1 << 12)
def busiest_shard(band: Band, queries: int, keys: int, shards: int, zigzag: bool) -> int:
    """The largest `twice_area` of any device, if each has this many queries."""

    def work(run: QueryRun, shard: int) -> int:
        start = run.position(shard)
        return band.twice_area(start, start + run.stop - run.start, keys)

    runs = runs_of(queries, shards, zigzag)
    return max(sum(work(run, shard) for run in runs) for shard in range(shards))


def grouped_shape(shape: Dims, query: Dims, key: Dims) -> Dims:
    """An operand's shape, with each dim of grouped heads as two: key heads, and heads in a group.

    The operands then broadcast against each other.
    """
    sizes: list[int] = []
    for size, heads, shared in zip(shape[:-2], query, key):
        if shared in (1, heads):
            sizes.append(size)
        else:
            sizes += (shared, heads // shared) if size == heads else (size, 1)
    return (*sizes, *shape[-2:])


def kernel_batch_dims(query: Dims, key: Dims) -> int | None:
    """Fused kernels take `[batch, heads, ...]`. This many leading dims make the batch.

    None if no reshape puts the heads of each group side by side.
    """
    pairs = list(zip(query[:-2], key))
    grouped = [d for d, (heads, shared) in enumerate(pairs) if heads != shared]
    if grouped and any(shared > 1 for _, shared in pairs[grouped[0] + 1 :]):
        return None
    return int(len(pairs) > 1 and 0 not in grouped)


def kernel_shape(shape: Dims, batch_dims: int) -> Dims:
    return math.prod(shape[:batch_dims]), math.prod(shape[batch_dims:-2]), *shape[-2:]
