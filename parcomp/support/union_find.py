"""Disjoint sets of consecutive integers."""

from __future__ import annotations


class UnionFind:
    def __init__(self) -> None:
        self._parents: list[int] = []

    def __len__(self) -> int:
        return len(self._parents)

    def add(self, count: int = 1) -> int:
        """Adds `count` items, each in a set of its own, and returns the first."""
        first = len(self._parents)
        self._parents += range(first, first + count)
        return first

    def root(self, item: int) -> int:
        """The item that stands for the set of `item`."""
        parents = self._parents
        while parents[item] != item:
            parents[item] = parents[parents[item]]
            item = parents[item]
        return item

    def join(self, item: int, other: int) -> None:
        """Merges two sets. The root of `other` stands for both."""
        self._parents[self.root(item)] = self.root(other)
