"""Finding the nodes that play one part in repeated layers.

This is colour refinement, as in the Weisfeiler-Lehman test: each node starts with a hash of its
label, and each round mixes in the hashes of its neighbours.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable

import numpy as np

from parcomp.analysis.edges import Edges, numbered

_RADIUS = 6
"""How many edges away two nodes must look alike. Further tells more ops of one layer apart, but
also sets more layers at each end of a stack apart from the rest."""

_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
"""2**64 over the golden ratio. It is odd, so multiplying by it loses no bits."""

_LABEL_SALT, _SLOT_SALT = np.uint64(1), np.uint64(3)
"""Zero hashes to zero, so label 0 and the slots -1 and 0 are moved away from it."""


def _hashed(values: np.ndarray) -> np.ndarray:
    for shift in (31, 29):
        values = (values ^ (values >> np.uint64(shift))) * _MULTIPLIER
    return values ^ (values >> np.uint64(32))


def group_repeated_nodes(labels: Iterable[Hashable], edges: Edges) -> np.ndarray:
    """A group number for each node, rising by first appearance.

    The nodes of a group have equal labels, and surroundings that look alike. So a hash collision
    can make a plan slower, but never illegal.
    """
    label_numbers = numbered(labels)
    producers, users, slots = edges
    slot_hashes = _hashed(slots.astype(np.uint64) + _SLOT_SALT)
    colours = _hashed(label_numbers.astype(np.uint64) + _LABEL_SALT)
    for _ in range(_RADIUS):
        mixed = colours * _MULTIPLIER
        np.add.at(mixed, users, _hashed(colours[producers] + slot_hashes))
        np.add.at(mixed, producers, _hashed(colours[users] - slot_hashes))
        colours = _hashed(mixed)
    return numbered(zip(label_numbers.tolist(), colours.tolist()))
