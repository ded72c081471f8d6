"""Finding the layers in a list of ops, by repetition rather than by name."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

_LONGEST_LAYER = 96


class Run(NamedTuple):
    """`times` copies of the `length` items from `start`."""

    start: int
    length: int
    times: int


def runs(keys: Sequence[Hashable]) -> list[Run]:
    """Covers the keys from left to right, taking the repetition that spares the most rows."""
    found: list[Run] = []
    start = 0
    while start < len(keys):
        best = Run(start, 1, 1)
        for length in range(1, min(_LONGEST_LAYER, (len(keys) - start) // 2) + 1):
            end = start + length
            while end < len(keys) and keys[end] == keys[end - length]:
                end += 1
            times = (end - start) // length
            if length * (times - 1) > max(best.length * (best.times - 1), 2):
                best = Run(start, length, times)
        if best.times == 1 and found and found[-1].times == 1:
            found[-1] = found[-1]._replace(length=found[-1].length + 1)
        else:
            found.append(best)
        start += best.length * best.times
    return found
