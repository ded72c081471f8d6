from parcomp.sharding.rule import Part

WINDOW: int
"""The start of a nesting whose two groups are the two sides of a sliding window."""

class UnionFind:
    """Disjoint sets of consecutive integers."""
    def add(self, count: int = 1) -> int:
        """Adds `count` items, each in a set of its own, and returns the first."""
    def root(self, item: int) -> int:
        """The item that stands for the set of `item`."""
    def join(self, item: int, other: int) -> None:
        """Merges two sets. The root of `other` stands for both."""

class Ties:
    sizes: list[int]
    """By the number of a group."""
    def __init__(
        self,
        rules: list[tuple[tuple[int, ...], tuple[tuple[tuple[Part, ...], ...], ...]]],
        operands: list[tuple[int, ...]],
        leaders: list[int],
        slots: list[int],
        is_source: list[bool],
    ) -> None:
        """The lists are those of a `Graph`. A rule is the sizes of its factors, and its slots."""
    def groups(self) -> list[tuple[int, ...]]:
        """For each node, the group of each factor."""
    def nestings(self) -> set[tuple[int, int, int]]:
        """Each group that is a part of another: the outer, the start, and the inner."""
