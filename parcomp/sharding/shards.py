"""Cutting arrays into the shards that devices hold, and moving shards between layouts."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from parcomp.sharding.layout import Axes, Layout, count, held, with_coordinate
from parcomp.sharding.spec import Dims


def _window(indices: Sequence[np.ndarray]) -> tuple[slice, ...]:
    return tuple(slice(len(index)) for index in indices)


def cut(array: np.ndarray, layout: Layout, rank: int) -> np.ndarray:
    """A fresh copy of device `rank`'s shard, padded with zeros where the split is uneven."""
    indices = layout.indices(array.shape, rank)
    shard = np.zeros(layout.local_shape(array.shape), array.dtype)
    shard[_window(indices)] = array[np.ix_(*indices)]
    return shard


def trimmed(shard: np.ndarray, layout: Layout, shape: Dims, rank: int) -> np.ndarray:
    """A shard without its padding."""
    return np.asarray(shard[_window(layout.indices(shape, rank))])


def assemble(shards: Sequence[np.ndarray], layout: Layout, shape: Dims) -> np.ndarray:
    """The whole array from every device's shard. Of equal copies, the lowest rank's is taken."""
    array = np.empty(shape, shards[0].dtype)
    for rank in reversed(range(len(shards))):
        array[np.ix_(*layout.indices(shape, rank))] = trimmed(shards[rank], layout, shape, rank)
    return array


class Transfer(NamedTuple):
    """A box of elements: for each dim, its indices in the sender's and the receiver's shard."""

    sender: int
    receiver: int
    take: tuple[np.ndarray, ...]
    put: tuple[np.ndarray, ...]


def transfers(
    shape: Dims, source: Sequence[Axes], target: Sequence[Axes], devices: int
) -> list[Transfer]:
    """What a `dist.exchange` moves: each device gets each element of its new shard just once.

    A device that has a box already is its own sender.
    """
    holdings = [
        [held(size, axes, with_coordinate(0, axes, shard)) for shard in range(count(axes))]
        for size, axes in zip(shape, source)
    ]
    moves = []
    for receiver in range(devices):
        overlaps = []
        for size, axes, shards in zip(shape, target, holdings):
            wanted = held(size, axes, receiver)
            shared = (np.intersect1d(have, wanted, True, True) for have in shards)
            overlaps.append([(i, take, put) for i, (_, take, put) in enumerate(shared) if len(put)])
        for box in itertools.product(*overlaps):
            sender = receiver
            for axes, (shard, _, _) in zip(source, box):
                sender = with_coordinate(sender, axes, shard)
            takes, puts = tuple(side[1] for side in box), tuple(side[2] for side in box)
            moves.append(Transfer(sender, receiver, takes, puts))
    return moves
