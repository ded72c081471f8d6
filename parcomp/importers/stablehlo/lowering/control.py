"""Loops that cannot stay rolled are unrolled, and branches become selects."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain

from parcomp.importers.stablehlo.algebra import Algebra
from parcomp.importers.stablehlo.forms import Form
from parcomp.importers.stablehlo.graph import Node, ancestors, splat
from parcomp.importers.stablehlo.lowering.table import Refusal, lowers
from parcomp.importers.stablehlo.trips import contracts
from parcomp.ir.op import require
from parcomp.sharding.spec import (
    BOOL,
)

MOST_TRIPS = 20_000
_MOST_UNCERTAIN_TRIPS = 256
_MOST_UNCERTAIN_NODES = 200_000


@lowers("while")
def _while(g: Algebra, op: Form, *operands: Node) -> Sequence[Node]:
    with g.new_scope():
        return _unrolled(g, op, operands)


def _unrolled(g: Algebra, op: Form, operands: Sequence[Node]) -> Sequence[Node]:
    """A loop that may stop early, as in `i < 8 and error > 0.1`, runs to its known bound.

    Its state advances regardless, so that counters stay constants, and selects keep the results.
    """
    condition, body = op.regions
    state = results = list(operands)
    running, uncertain, first = g.scalar(True, BOOL), 0, g.count
    for _ in range(MOST_TRIPS + 1):
        running = g.bit_and(running, *condition(*state))
        if (known := splat(running)) is not None and not known:
            return results
        state = body(*state)
        require([x.spec for x in state] == list(op.results), "its body must keep its types")
        if known:
            results, first = state, g.count
            continue
        uncertain += 1
        if (
            op.foreign
            or uncertain > _MOST_UNCERTAIN_TRIPS
            or g.count - first > _MOST_UNCERTAIN_NODES
        ):
            raise Refusal("with a trip count that depends on the data")
        results = [g.select(running, new, old) for new, old in zip(state, results)]
    raise Refusal(f"of over {MOST_TRIPS:,} trips")


def _chosen(g: Algebra, op: Form, conditions: Sequence[Node]) -> Sequence[Node]:
    """The results of the first branch whose condition holds, or else of the last."""
    if op.foreign:
        raise Refusal(f"on {op.foreign}")
    known = list(map(splat, conditions))
    if None not in known:
        return op.regions[[*known, True].index(True)]()
    first = g.count
    *branches, results = [region() for region in op.regions]
    trip = g.trips.get(conditions[0].depth)
    if trip and trip.decides(conditions[0]):
        nodes = ancestors(chain(results, *branches), above_depth=trip.depth - 1)
        trip.picks_branch |= contracts(node for node in nodes if node.number > first)
    for holds, branch in zip(conditions, branches, strict=True):
        results = [g.select(holds, x, y) for x, y in zip(branch, results, strict=True)]
    return results


@lowers("if")
def _if(g: Algebra, op: Form, holds: Node) -> Sequence[Node]:
    return _chosen(g, op, [holds])


@lowers("case")
def _case(g: Algebra, op: Form, index: Node) -> Sequence[Node]:
    return _chosen(g, op, [g.compare(index, "eq", i) for i in range(len(op.regions) - 1)])
