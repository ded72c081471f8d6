"""The forward collectives that the classic model has priced in a plan."""

from __future__ import annotations

from typing import NamedTuple

from parcomp.analysis.graph import Graph
from parcomp.search.classic.costs import extra_axes
from parcomp.sharding.layout import Axes, Layout, as_set, group
from parcomp.sharding.spec import Dims


class Priced(NamedTuple):
    """A forward collective as the classic model prices it. The lowering may do better.

    An `all_reduce` follows `op`. An `all_gather` or `all_to_all` comes before its `operand`.
    """

    kind: str
    op: str
    operand: int | None
    reduce: str | None
    axes: Axes

    def group(self, rank: int) -> Dims:
        return group(rank, self.axes)


def priced_collectives(graph: Graph) -> list[Priced]:
    collectives = []
    for node in graph.computed:
        name, layouts = graph.name(node), graph.layouts(node)
        for slot, operand in enumerate(graph.operands[node]):
            source = graph.layout(operand)
            change = _layout_change(graph.spec(operand).shape, source, layouts[slot])
            if change:
                kind, axes = change
                collectives.append(Priced(kind, name, slot, None, axes))
        _, results = graph.boundary(node)
        for result in results:
            if result.partial:
                collectives.append(Priced("all_reduce", name, None, result.reduce, result.partial))
    return collectives


def _layout_change(shape: Dims, source: Layout, target: Layout) -> tuple[str, Axes] | None:
    """The kind and the axes of the collective, or None if a local slice will do."""
    sliced = list(map(extra_axes, shape, target.dims, source.dims))
    if None not in sliced:
        return None
    gathered = list(map(extra_axes, shape, source.dims, target.dims))
    if None in gathered:
        return "all_to_all", as_set(source.axes)
    return "all_gather", as_set(axis for axes in gathered if axes for axis in axes)
