"""A `while` whose trips depend on the data, as a loop that carries its condition."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from parcomp.dialects.control import MAX_TRIPS
from parcomp.importers.stablehlo.algebra import Algebra
from parcomp.importers.stablehlo.counters import bounded_carry, carried_counter, trip_count
from parcomp.importers.stablehlo.forms import Form
from parcomp.importers.stablehlo.graph import Node, splat
from parcomp.importers.stablehlo.loops import operands_for
from parcomp.importers.stablehlo.rolling import Closer
from parcomp.importers.stablehlo.trips import Trip
from parcomp.ir.op import require
from parcomp.sharding.spec import BOOL, Spec

_ASSUMED_TRIPS = 32
"""What a loop without a constant bound is priced at."""
_MOST_UNROLLED_TRIPS = 256
"""A longer loop is not unrolled just to give another loop a constant count."""


def open_loop(g: Algebra, op: Form, initial: Sequence[Node]) -> list[Node]:
    condition, body = op.regions
    (holds,) = condition(*initial)
    require(holds.spec == Spec((), BOOL), "its condition must give one boolean")
    # In a branch that is not taken, it might never end.
    holds = g.bit_and(holds, g.condition())
    # What does not depend on the trip moves in front of the loop, which may have none.
    with g.loop_body(), g.only_if(lambda: holds):
        trip = Trip(g, _ASSUMED_TRIPS)
        state = [
            x if k in op.unchanged else g.variable("carry", x.spec) for k, x in enumerate(initial)
        ]
        following = body(*state)
        require([x.spec for x in following] == list(op.results), "its body must keep its types")
        carries = {len(state): (holds, g.variable("carry", holds.spec), *condition(*following))}
        (test,) = condition(*state)
        bounds = list(_bounds(test, initial, state, following))
    trip.trips = min(max(min(bounds, default=_ASSUMED_TRIPS), 2), MAX_TRIPS)
    for k, carry in enumerate(zip(initial, state, following)):
        if k not in op.unchanged:
            carries[k] = carry
    results = Closer(g, trip, carries, conditional=True).results()
    return [results.get(k, x) for k, x in enumerate(initial)]


def _bounds(
    holds: Node, initial: Sequence[Node], state: Sequence[Node], following: Sequence[Node]
) -> Iterator[int]:
    """The most trips that each test of a counter allows, as in `i < 64 and not done`."""
    if holds.attrs.get("test") == "ne" and splat(holds.operands[1]) is np.False_:
        # That is how JAX converts a weakly typed boolean.
        yield from _bounds(holds.operands[0], initial, state, following)
    elif holds.kind == "bit_and":
        for part in holds.operands:
            yield from _bounds(part, initial, state, following)
    elif (bounded := bounded_carry(holds)) and bounded[0] in state:
        tested, test, bound = bounded
        k = state.index(tested)
        if counter := carried_counter(initial[k], tested, following[k]):
            yield trip_count(counter, test, bound) or _ASSUMED_TRIPS
        elif test in ("lt", "le"):
            yield bound


def is_fixed_by_loops(g: Algebra, x: Node) -> bool:
    """Whether `x` is no constant, but would be one if some short loops were unrolled."""
    pending, seen = [x], {x}
    while pending:
        node = pending.pop()
        trip = g.trips.get(node.depth)
        sources: Sequence[Node] = node.operands
        if node.static:
            continue
        if trip and (node is trip.number or node in trip.rows):
            if trip.trips > _MOST_UNROLLED_TRIPS:
                return False
            sources = trip.rows.get(node, ())[:1]  # type: ignore[assignment]
        elif node.kind == "result" and node.operands[0].kind == "scan":
            if node.operands[0].attrs["loop"].trips > _MOST_UNROLLED_TRIPS:
                return False
            sources = operands_for(node)
        elif not sources or node.kind.startswith("xla."):
            return False
        pending += [source for source in sources if source not in seen]
        seen.update(sources)
    return not x.static
