"""Finding where one layer of a forward pass ends and the next begins, without names.

A layer ends at a *narrow point*, where few bytes of activations are live: in a residual network,
just the stream itself.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Mapping, Sequence

_WINDOW = 3
"""A point is compared with the gaps between this many products on either side."""
_WIDEST_NARROW = 2
"""It may be this much wider than the narrowest of those, as a stage of a convnet is."""
_MOST_BLOCKS = 4
"""A layer may be this many different blocks, such as attention and an MLP."""


def narrowest_points(live_bytes: Sequence[float], products: Sequence[int]) -> list[int]:
    """Between each two products. Of equals the last is best, as a gradient needs that value."""
    gaps = (range(product, previous, -1) for previous, product in itertools.pairwise(products))
    return [min(gap, key=live_bytes.__getitem__) for gap in gaps]


def layer_starts(live_bytes: Sequence[float], products: Mapping[int, Hashable]) -> list[int]:
    """The positions of the ops at which a layer other than the first begins.

    `live_bytes[i]` is what is live just before op `i`. `products` has the position of each op that
    does arithmetic, in order, and a key that is equal for equal ones.
    """
    return _join_blocks(block_starts(live_bytes, list(products)), products)


def block_starts(live_bytes: Sequence[float], products: Sequence[int]) -> list[int]:
    """The narrow points, which also lie between the blocks of a layer."""
    # No block starts at the first product, but the next point is compared with it.
    points = [*products[:1], *narrowest_points(live_bytes, products)]
    widths = [live_bytes[point] for point in points]
    if widths and not widths[0]:
        widths[0] = math.inf  # The first product reads arguments, whose bytes are not counted.
    starts = []
    for i, point in enumerate(points[1:], 1):
        neighbours = widths[i - 1 : i + 2]
        nearby = widths[max(i - _WINDOW, 0) : i + _WINDOW + 1]
        if widths[i] <= min(neighbours) and widths[i] <= _WIDEST_NARROW * min(nearby):
            starts.append(point)
    return starts


def _join_blocks(starts: list[int], products: Mapping[int, Hashable]) -> list[int]:
    """Where a sequence of different blocks repeats, drops the starts inside the sequence."""
    blocks: list[list[Hashable]] = [[]]
    upcoming = list(reversed(starts))
    for position, key in products.items():
        if upcoming and upcoming[-1] <= position:
            upcoming.pop()
            blocks.append([])
        blocks[-1].append(key)
    kept, block = [], 0
    while block < len(blocks):
        length, repeats = _repetition_at(blocks, block)
        for _ in range(repeats):
            kept.append(block)
            block += length
    return [starts[block - 1] for block in kept if block]


def _repetition_at(blocks: Sequence[list[Hashable]], first: int) -> tuple[int, int]:
    """The length of the shortest sequence of blocks that repeats from `first`, and how often."""
    for length in range(1, _MOST_BLOCKS + 1):
        pattern, repeats = blocks[first : first + length], 1
        while blocks[first + repeats * length : first + (repeats + 1) * length] == pattern:
            repeats += 1
        if repeats > 1:
            return length, repeats
    return 1, 1
