"""Cutting arrays into the pieces that devices hold, and moving pieces between layouts."""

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
    """A fresh copy of device `rank`'s piece, padded with zeros where the split is uneven."""
    indices = layout.indices(array.shape, rank)
    piece = np.zeros(layout.local_shape(array.shape), array.dtype)
    piece[_window(indices)] = array[np.ix_(*indices)]
    return piece


def trimmed(piece: np.ndarray, layout: Layout, shape: Dims, rank: int) -> np.ndarray:
    """A piece without its padding."""
    return np.asarray(piece[_window(layout.indices(shape, rank))])


def assemble(pieces: Sequence[np.ndarray], layout: Layout, shape: Dims) -> np.ndarray:
    """The whole array from every device's piece. Of equal copies, the lowest rank's is taken."""
    array = np.empty(shape, pieces[0].dtype)
    for rank in reversed(range(len(pieces))):
        array[np.ix_(*layout.indices(shape, rank))] = trimmed(pieces[rank], layout, shape, rank)
    return array


class Transfer(NamedTuple):
    """A box of elements: for each dim, its indices in the sender's and the receiver's piece."""

    sender: int
    receiver: int
    take: tuple[np.ndarray, ...]
    put: tuple[np.ndarray, ...]


def transfers(
    shape: Dims, source: Sequence[Axes], target: Sequence[Axes], devices: int
) -> list[Transfer]:
    """What a `dist.exchange` moves: each device gets each element of its new piece just once.

    A device that has a box already is its own sender.
    """
    holdings = [
        [held(size, axes, with_coordinate(0, axes, piece)) for piece in range(count(axes))]
        for size, axes in zip(shape, source)
    ]
    moves = []
    for receiver in range(devices):
        overlaps = []
        for size, axes, pieces in zip(shape, target, holdings):
            wanted = held(size, axes, receiver)
            shared = (np.intersect1d(have, wanted, True, True) for have in pieces)
            overlaps.append([(i, take, put) for i, (_, take, put) in enumerate(shared) if len(put)])
        for box in itertools.product(*overlaps):
            sender = receiver
            for axes, (piece, _, _) in zip(source, box):
                sender = with_coordinate(sender, axes, piece)
            takes, puts = tuple(side[1] for side in box), tuple(side[2] for side in box)
            moves.append(Transfer(sender, receiver, takes, puts))
    return moves
