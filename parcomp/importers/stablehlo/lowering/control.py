"""Loops that cannot stay rolled are unrolled, and branches become selects."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce
from itertools import chain

from parcomp.importers.stablehlo.algebra import Algebra
from parcomp.importers.stablehlo.forms import Form
from parcomp.importers.stablehlo.graph import Node, ancestors, splat
from parcomp.importers.stablehlo.lowering.table import lowers
from parcomp.importers.stablehlo.trips import contracts
from parcomp.ir.op import require
from parcomp.sharding.spec import (
    BOOL,
)

MOST_TRIPS = 20_000
_MOST_UNCERTAIN_TRIPS = 256
_MOST_UNCERTAIN_NODES = 200_000
_MOST_LIGHT_NODES = 2_000


def unrolled(
    g: Algebra, op: Form, operands: Sequence[Node], only_light: bool
) -> Sequence[Node] | None:
    """The results of a `while`, or None if it has no known bound or is too long.

    A loop that may stop early, as in `i < 8 and error > 0.1`, runs to its bound. Its state advances
    regardless, so that counters stay constants, and selects keep the results. With `only_light`,
    such a loop must be small and have no contraction.
    """
    condition, body = op.regions
    state = results = list(operands)
    running, uncertain, first = g.scalar(True, BOOL), 0, g.count
    most_nodes = _MOST_LIGHT_NODES if only_light else _MOST_UNCERTAIN_NODES
    for _ in range(MOST_TRIPS + 1):
        running = g.bit_and(running, *condition(*state))
        if (known := splat(running)) is not None and not known:
            return results
        with g.only_if(lambda running=running: running):  # type: ignore[misc]
            state = body(*state)
        require([x.spec for x in state] == list(op.results), "its body must keep its types")
        if known:
            results, first = state, g.count
            continue
        uncertain += 1
        if uncertain > _MOST_UNCERTAIN_TRIPS or g.count - first > most_nodes:
            return None
        if only_light and uncertain == 1 and contracts(_made_since(first, state)):
            return None
        results = [g.select(running, new, old) for new, old in zip(state, results)]
    return None


def _made_since(first: int, outputs: Sequence[Node]) -> list[Node]:
    return [node for node in ancestors(outputs) if node.number > first]


def _chosen(g: Algebra, op: Form, conditions: Sequence[Node]) -> Sequence[Node]:
    """The results of the first branch whose condition holds, or else of the last."""
    known = list(map(splat, conditions))
    if None not in known:
        return op.regions[[*known, True].index(True)]()
    first = g.count
    branches = []
    for number, region in enumerate(op.regions):
        with g.only_if(partial(_is_taken, g, conditions, number)):
            branches.append(region())
    results = branches.pop()
    trip = g.trips.get(conditions[0].depth)
    if trip and trip.decides(conditions[0]):
        nodes = ancestors(chain(results, *branches), above_depth=trip.depth - 1)
        trip.picks_branch |= contracts(node for node in nodes if node.number > first)
    for holds, branch in zip(conditions, branches, strict=True):
        results = [g.select(holds, x, y) for x, y in zip(branch, results, strict=True)]
    return results


def _is_taken(g: Algebra, conditions: Sequence[Node], branch: int) -> Node:
    if branch < len(conditions):
        return conditions[branch]
    return g.bit_not(reduce(g.bit_or, conditions))


@lowers("if")
def _if(g: Algebra, op: Form, holds: Node) -> Sequence[Node]:
    return _chosen(g, op, [holds])


@lowers("case")
def _case(g: Algebra, op: Form, index: Node) -> Sequence[Node]:
    return _chosen(g, op, [g.compare(index, "eq", i) for i in range(len(op.regions) - 1)])
