"""Which factors of different ops move together, and where reshapes and slices cut them.

An op that reads a dim ties one of its factors to the factor that wrote the dim. The factors tied
so across the program are a *factor group*. Where one op sees a group as several parts, as a
reshape sees `[heads * width]`, the group is cut there in all ops, into *sub-factors*.

The sub-factors that count the same thing, such as the heads of `[heads * width]` and of
`[heads, width]`, share an *index*. Splitting one index in all ops needs no communication but for
the reductions over it.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from typing import NamedTuple

from parcomp._native.ties import WINDOW, Ties, UnionFind
from parcomp.analysis.graph import Graph
from parcomp.sharding.rule import Rule

Group = int
"""The number of a factor group."""
Index = int
"""The number of an index."""


class Span(NamedTuple):
    """A sub-factor of a group: its digits between two products of its leading digits.

    A group of 12 heads of width 64 has the spans 1 to 12 and 12 to 768.
    """

    start: int
    end: int
    index_id: Index


class _Nesting(NamedTuple):
    """`inner` is a part of `outer`, below leading digits whose product is `start`."""

    outer: int
    start: int
    inner: int


def _outline(rule: Rule) -> tuple:
    return tuple(factor.size for factor in rule.factors), rule.slots


def _cuts(nestings: list[_Nesting], sizes: list[int]) -> dict[Group, set[int]]:
    """For each group, the products of leading digits at which it is cut.

    A cut passes between a group and its parts until nothing changes. One that does not nest with
    the earlier cuts of its group, as 3 does not with 2, is dropped.
    """
    cuts: dict[Group, set[int]] = defaultdict(set)

    def add(group: Group, cut: int) -> bool:
        if cut in cuts[group] or not 1 < cut < sizes[group]:
            return False
        if any(max(cut, other) % min(cut, other) for other in (*cuts[group], sizes[group])):
            return False
        cuts[group].add(cut)
        return True

    changed = True
    while changed:
        changed = False
        for outer, start, inner in nestings:
            if start == WINDOW:
                continue
            for cut in (1, sizes[inner], *sorted(cuts[inner])):
                changed |= add(outer, start * cut)
            for cut in sorted(cuts[outer]):
                if cut % start == 0:
                    changed |= add(inner, cut // start)
    return cuts


class FactorGroups:
    """`of_node[node]` holds the group of each factor. An argument has one factor for each dim."""

    def __init__(self, graph: Graph) -> None:
        rules, is_source = graph.of_rules(_outline, object).tolist(), graph.source_mask.tolist()
        ties = Ties(rules, graph.operands, graph.leaders, graph.slots, is_source)
        self.of_node: list[tuple[Group, ...]] = ties.groups()
        nestings = list(map(_Nesting._make, sorted(ties.nestings())))
        self._sizes = ties.sizes
        self._cuts = _cuts(nestings, ties.sizes)
        self._spans: dict[Group, tuple[Span, ...]] = {}
        self._indices = UnionFind()
        self._index_items: dict[tuple[Group, int], int] = defaultdict(self._indices.add)
        for nesting in nestings:
            self._share_indices(nesting)

    def _share_indices(self, nesting: _Nesting) -> None:
        outer, offset, inner = nesting
        items = self._index_items
        if offset == WINDOW:
            # The two sides of a window differ in size, and still count the same thing.
            self._indices.join(items[inner, 1], items[outer, 1])
            return
        for start, _ in self._bounds(inner):
            self._indices.join(items[inner, start], items[outer, offset * start])

    def _bounds(self, group: Group) -> list[tuple[int, int]]:
        size = self._sizes[group]
        if size <= 1:
            return []
        return list(itertools.pairwise((1, *sorted(self._cuts.get(group, ())), size)))

    def spans(self, group: Group) -> tuple[Span, ...]:
        """The sub-factors of a group, major first. A group of size 1 has none."""
        if group not in self._spans:
            self._spans[group] = tuple(
                Span(start, end, self._indices.root(self._index_items[group, start]))
                for start, end in self._bounds(group)
            )
        return self._spans[group]

    def indices(self, groups: tuple[Group, ...]) -> set[Index]:
        """All indices that run through these groups."""
        return {span.index_id for group in groups for span in self.spans(group)}


_latest: dict[tuple, FactorGroups] = {}


def factor_groups(graph: Graph) -> FactorGroups:
    """Remembers the last answer, since several passes in a row ask about the same ops."""
    key = tuple(graph.signatures), tuple(graph.operands), tuple(graph.leaders)
    groups = _latest.get(key)
    if groups is None:
        groups = FactorGroups(graph)
        _latest.clear()
        _latest[key] = groups
    return groups
