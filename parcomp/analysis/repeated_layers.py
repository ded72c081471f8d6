"""Finding the nodes that play one part in repeated layers."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import numpy as np

_RADIUS = 6
_ODD = np.uint64(0x9E3779B97F4A7C15)


def numbered(keys: Sequence[Hashable]) -> np.ndarray:
    """Equal numbers for equal keys, rising by first appearance."""
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.int64)


def _mixed(values: np.ndarray) -> np.ndarray:
    for shift in (31, 29):
        values = (values ^ (values >> np.uint64(shift))) * _ODD
    return values ^ (values >> np.uint64(32))


def repeats(kinds: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Equal numbers for nodes of one kind whose surroundings look alike.

    `edges` has rows of producer, user and slot. A wrong tie can cost speed, never correctness.
    """
    colours = _mixed(kinds.astype(np.uint64) + np.uint64(1))
    producers, users, slots = edges.T
    salts = _mixed(slots.astype(np.uint64) + np.uint64(3))
    for _ in range(_RADIUS):
        seen = colours * _ODD
        np.add.at(seen, users, _mixed(colours[producers] + salts))
        np.add.at(seen, producers, _mixed(colours[users] - salts))
        colours = _mixed(seen)
    return numbered(list(zip(kinds.tolist(), colours.tolist())))
