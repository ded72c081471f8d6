"""`dist.exchange` as rounds of permutes. Tables with a row for each rank say what goes where.

Shards are cut into the largest equal cells that move whole, which keeps the tables small.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from jax import Array, lax

from parcomp.dialects.nn.base import inverse
from parcomp.ir.attributes import DimAxes
from parcomp.sharding.layout import Layout
from parcomp.sharding.shards import Transfer, transfers
from parcomp.sharding.spec import Dims


class Schedule(NamedTuple):
    cell: Dims
    rounds: list[tuple[list[tuple[int, int]], np.ndarray]]
    """Who sends to whom, and the cells that each rank sends."""
    picks: np.ndarray
    """Each rank's new cells, counted through its old ones, all that arrived, and one of zeros."""


def _rounds(moves: Sequence[Transfer]) -> list[list[Transfer]]:
    """Batches in which a device sends and receives at most once."""
    rounds: list[tuple[dict[int, Transfer], set[int]]] = []
    for move in sorted(moves, key=lambda move: move.sender ^ move.receiver):
        free = (r for r in rounds if move.sender not in r[0] and move.receiver not in r[1])
        if (found := next(free, None)) is None:
            rounds.append(found := ({}, set()))
        found[0][move.sender] = move
        found[1].add(move.receiver)
    return [list(sent.values()) for sent, _ in rounds]


def _cell_length(dim: int, moves: Sequence[Transfer], *sizes: int) -> int:
    edges = set(sizes)
    for move in moves:
        take, put = move.take[dim], move.put[dim]
        starts = [0, *np.flatnonzero((np.diff(take) != 1) | (np.diff(put) != 1)) + 1]
        edges.update(starts, take[starts], put[starts], [len(take)])
    return math.gcd(*edges)


def _grid(shape: Dims, cell: Dims) -> Dims:
    return tuple(size // length for size, length in zip(shape, cell))


@lru_cache(maxsize=256)
def _schedule(whole: Dims, source: DimAxes, target: DimAxes, devices: int) -> Schedule:
    moves = transfers(whole, source, target, devices)
    old, new = (Layout(dims).local_shape(whole) for dims in (source, target))
    cell = tuple(_cell_length(d, moves, old[d], new[d]) for d in range(len(whole)))

    def cells(box: Sequence[np.ndarray], shape: Dims) -> np.ndarray:
        corners = np.ix_(*(index[::length] // length for index, length in zip(box, cell)))
        return np.ravel_multi_index(corners, _grid(shape, cell)).ravel()

    picks = np.full((devices, math.prod(_grid(new, cell))), -1, np.int32)
    for sender, receiver, take, put in moves:
        if sender == receiver:
            picks[receiver, cells(put, new)] = cells(take, old)
    rounds, held = [], math.prod(_grid(old, cell))
    for batch in _rounds([move for move in moves if move.sender != move.receiver]):
        taken = [cells(move.take, old) for move in batch]
        sends = np.zeros((devices, max(map(len, taken))), np.int32)
        for move, numbers in zip(batch, taken):
            sends[move.sender, : len(numbers)] = numbers
            picks[move.receiver, cells(move.put, new)] = held + np.arange(len(numbers))
        rounds.append(([move[:2] for move in batch], sends))
        held += sends.shape[1]
    return Schedule(cell, rounds, np.where(picks < 0, held, picks))


def _chosen(cells: Array, table: np.ndarray, rank: Array) -> Array:
    row = lax.dynamic_index_in_dim(table[..., None], rank, keepdims=False)
    numbers = lax.GatherDimensionNumbers(tuple(range(1, cells.ndim)), (0,), (0,))
    return lax.gather(cells, row, numbers, (1, *cells.shape[1:]), mode="promise_in_bounds")


def exchange(
    x: Array, names: tuple[str, ...], rank: Array, whole: Dims, source: DimAxes, target: DimAxes
) -> Array:
    """This rank's shard under `target`, from its shard `x` under `source`."""
    if not whole:
        return x
    cell, rounds, picks = _schedule(whole, source, target, lax.axis_size(names))
    grid_first = (*range(0, 2 * x.ndim, 2), *range(1, 2 * x.ndim, 2))
    parted = lax.reshape(x, [n for pair in zip(_grid(x.shape, cell), cell) for n in pair])
    cells = lax.reshape(parted, (x.size // math.prod(cell), *cell), grid_first)
    arrived = [lax.ppermute(_chosen(cells, sends, rank), names, pairs) for pairs, sends in rounds]
    pool = lax.concatenate([cells, *arrived, lax.full((1, *cell), 0, x.dtype)], 0)
    shape = Layout(target).local_shape(whole)
    picked = lax.reshape(_chosen(pool, picks, rank), (*_grid(shape, cell), *cell))
    return lax.reshape(picked, shape, inverse(grid_first))
