"""Serving all the uses of one value with as little traffic as possible."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from parcomp.sharding.layout import Axes, Layout, as_set, count
from parcomp.sharding.reshard import plan_reshard
from parcomp.sharding.spec import Dims

Want = tuple[Layout, str | None]
"""The layout that a use needs, and its scope: the uses with which it may share a gathered copy."""

_LOCAL = ("slice", "reshape", "resize", "keep_first")


class Traffic(NamedTuple):
    """One collective. `elements` is the larger of its operand and its result on one device."""

    kind: str
    axes: Axes
    elements: int
    group_size: int

    @property
    def sent(self) -> float:
        """The elements that one device sends, by ring algorithms."""
        if self.kind in ("permute", "exchange"):
            return self.elements
        laps = 2 if self.kind == "all_reduce" else 1
        return laps * self.elements * (self.group_size - 1) / self.group_size


def traffic(kind: str, attrs: dict[str, Any], before: Dims, after: Dims) -> Traffic:
    if kind != "exchange":
        axes = as_set(attrs["over"])
        return Traffic(kind, axes, max(math.prod(before), math.prod(after)), count(axes))
    # A device asks only those that differ from it on the digits by which the source is cut.
    moved = zip(attrs["source"], attrs["target"])
    axes = as_set(axis for old, new in moved if old != new for axis in old)
    return Traffic(kind, axes, math.prod(after), count(axes))


@lru_cache(maxsize=1 << 17)
def reshard_traffic(shape: Dims, source: Layout, target: Layout) -> tuple[Traffic, ...]:
    transfers, before = [], source.local_shape(shape)
    for kind, attrs, after in plan_reshard(shape, source, target):
        if kind not in _LOCAL:
            transfers.append(traffic(kind, attrs, before, after))
        before = after
    return tuple(transfers)


class Route(NamedTuple):
    """Copies of a value. Copy 0 is the value itself, and copy `i + 1` is made by hop `i`."""

    hops: tuple[tuple[int, Layout], ...]
    """The copy to start from, and the layout to make."""
    served: Dims
    """The copy for each use."""

    def moves(self, source: Layout) -> Iterator[tuple[Layout, Layout]]:
        layouts = [source, *(layout for _, layout in self.hops)]
        return ((layouts[start], layout) for start, layout in self.hops)


def _price(shape: Dims, source: Layout, target: Layout) -> tuple[float, int]:
    sent = sum(step.sent for step in reshard_traffic(shape, source, target))
    return sent, len(plan_reshard(shape, source, target))


@lru_cache(maxsize=1 << 16)
def route(shape: Dims, source: Layout, wants: tuple[Want, ...]) -> Route:
    """Each use takes the cheapest copy so far, and a pending reduction is done once.

    A copy that is gathered for a use with a scope serves only that scope, and is freed after it.
    """
    settled = [layout for layout, _ in wants if not layout.partial]
    if not source.partial or not settled:
        return _greedy(shape, source, None, wants)
    hubs = dict.fromkeys([*settled, source.without_partial])
    routes = [_greedy(shape, source, hub, wants) for hub in hubs]
    return min(routes, key=lambda r: _total([_price(shape, *move) for move in r.moves(source)]))


def _total(prices: Sequence[tuple[float, int]]) -> tuple[float, int]:
    return sum(sent for sent, _ in prices), sum(steps for _, steps in prices)


def _greedy(shape: Dims, source: Layout, hub: Layout | None, wants: tuple[Want, ...]) -> Route:
    copies: list[tuple[Layout, str | None]] = [(source, None)]
    hops = []
    if hub is not None:
        copies.append((hub, None))
        hops.append((0, hub))
    shards = count(copies[-1][0].axes)
    served = []
    for layout, scope in wants:
        usable = [
            i
            for i, (have, only) in enumerate(copies)
            if only in (None, scope) and (layout.partial or not have.partial)
        ]
        start = min(usable, key=lambda i: _price(shape, copies[i][0], layout))
        if copies[start][0] != layout:
            hops.append((start, layout))
            copies.append((layout, scope if count(layout.axes) < shards else None))
            start = len(hops)
        served.append(start)
    return Route(tuple(hops), tuple(served))
