"""The edges of a program's graph as arrays, for analyses that treat all nodes at once."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from parcomp._native.reach import spread

T = TypeVar("T")


class Edges(NamedTuple):
    """Node `users[i]` reads the value of node `values[i]` in the slot `slots[i]`."""

    values: np.ndarray
    users: np.ndarray
    slots: np.ndarray

    @staticmethod
    def of(operands: Sequence[Sequence[int]]) -> Edges:
        """From the operands of each node, and in that order."""
        counts = np.fromiter(map(len, operands), np.int64, len(operands))
        values = np.fromiter(itertools.chain.from_iterable(operands), np.int64)
        users = np.repeat(np.arange(len(operands)), counts)
        return Edges(values, users, np.arange(len(values)) - (counts.cumsum() - counts)[users])

    def where(self, kept: np.ndarray) -> Edges:
        return Edges(self.values[kept], self.users[kept], self.slots[kept])

    def descendants(self, roots: np.ndarray) -> np.ndarray:
        """A mask of the nodes in the mask `roots`, and of all that these edges lead to."""
        return _reached(roots, self.values, self.users)

    def ancestors(self, roots: np.ndarray) -> np.ndarray:
        """The same against the direction of the edges."""
        return _reached(roots, self.users, self.values)


def _reached(roots: np.ndarray, sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
    marked = roots.astype(np.uint8)
    spread(marked, sources, targets)
    return marked.view(bool)


def numbered(keys: Iterable[Hashable]) -> np.ndarray:
    """Equal numbers for equal keys, rising by first appearance."""
    numbers: dict[Hashable, int] = defaultdict(itertools.count().__next__)
    return np.fromiter(map(numbers.__getitem__, keys), np.int64)


def offsets(nodes: np.ndarray, count: int) -> np.ndarray:
    """Where each of `count` nodes begins in the sorted array `nodes`, and where the last ends."""
    return np.append(0, np.bincount(nodes, minlength=count).cumsum())


def by_node(items: Sequence[T], nodes: np.ndarray, count: int) -> list[tuple[T, ...]]:
    """The items of each of `count` nodes. The sorted array `nodes` says whose each item is."""
    starts = offsets(nodes, count).tolist()
    return list(map(tuple(items).__getitem__, map(slice, starts, starts[1:])))
