"""Raises a counted `while` to a rolled loop.

The body runs twice on unknown values. The first run shows which carries count and which never
change. In the second, those are known, so a read at the counter becomes a row of a stack. What does
not depend on the trip is then left outside the loop, and the rest is copied into its body.
"""

from __future__ import annotations

from collections import Counter as Tally
from collections.abc import Sequence

from parcomp.importers.stablehlo.algebra import Algebra
from parcomp.importers.stablehlo.counters import Counter, bounded_carry, carried_counter, trip_count
from parcomp.importers.stablehlo.forms import Form
from parcomp.importers.stablehlo.graph import Node, ancestors
from parcomp.importers.stablehlo.loops import Loop
from parcomp.importers.stablehlo.trips import Rows, Trip, contracts
from parcomp.sharding.spec import BOOL, Spec

_MOST_LIGHT_OPS = 400
"""A loop without a contraction is unrolled up to this many ops, which engines then fuse."""
_MOST_FOLDED_OPS = 5_000
"""A loop on constants is run now up to this many ops."""
_MOST_BRANCHING_OPS = 100_000
"""Rolled, a loop whose counter picks a branch runs all branches, so it is unrolled up to this."""
_REMADE = ("constant", "iota", "broadcast")
"""These cost nothing inside the body, and would take memory as its operands."""


def rolled(g: Algebra, op: Form, initial: Sequence[Node]) -> list[Node] | None:
    """The results of a `while`, or None if it is not counted or is better unrolled."""
    survey = _survey(g, op, initial)
    if survey is None:
        return None
    trips, counters, unchanged = survey
    with g.loop_body():
        trip = Trip(g, trips)
        state = list(initial)
        for k, x in enumerate(initial):
            if k in counters:
                state[k] = trip.counting(counters[k], x.dtype)
            elif k not in unchanged:
                state[k] = g.variable("carry", x.spec)
        with trip.open():
            following = op.regions[1](*state)
    carried = [k for k in range(len(state)) if k not in counters and k not in unchanged]
    closer = Closer(g, trip, {k: (initial[k], state[k], following[k]) for k in carried})
    ops = trips * closer.size
    if trip.picks_branch and ops <= _MOST_BRANCHING_OPS:
        return None
    if ops <= _MOST_FOLDED_OPS and all(x.static for x in closer.operands):
        return None
    results = dict(enumerate(initial)) | closer.results()
    for k, counter in counters.items():
        results[k] = g.scalar(counter.at(trips), initial[k].dtype)
    return list(results.values())


def _survey(
    g: Algebra, op: Form, initial: Sequence[Node]
) -> tuple[int, dict[int, Counter], set[int]] | None:
    """The trip count, the carries that are counters, and those that never change."""
    condition, body = op.regions
    mark = g.mark()
    with g.loop_body():
        state = [
            x if k in op.unchanged else g.variable("carry", x.spec) for k, x in enumerate(initial)
        ]
        (holds,) = condition(*state)
        bounded = bounded_carry(holds)
        if holds.spec != Spec((), BOOL) or bounded is None or bounded[0] not in state:
            return None
        following = body(*state)
        nodes = ancestors(following, above_depth=g.depth - 1)
    g.forget_since(mark)
    if [x.spec for x in following] != [x.spec for x in initial]:
        return None
    steps = list(map(carried_counter, initial, state, following))
    tested, test, bound = bounded
    position = state.index(tested)
    trips = trip_count(counter, test, bound) if (counter := steps[position]) else None
    if trips is None or trips < 2:
        return None
    counters = {
        k: counter
        for k, counter in enumerate(steps)
        if counter
        and counter.fits(state[k].dtype, trips)
        and Counter(0, abs(counter.step)).fits(state[k].dtype, trips)
    }
    ops = trips * sum(1 for node in nodes if node.operands)
    if position not in counters or (ops <= _MOST_LIGHT_OPS and not contracts(nodes)):
        return None
    unchanged = {k for k, x in enumerate(following) if x is state[k] or x is initial[k]}
    return trips, counters, unchanged


class Closer:
    """Makes a loop of one trip's nodes. `carries` holds initial, current and next values.

    The first carry of a `conditional` loop says whether it goes on.
    """

    def __init__(
        self,
        g: Algebra,
        trip: Trip,
        carries: dict[int, tuple[Node, Node, Node]],
        conditional: bool = False,
    ) -> None:
        self.g, self.trip, self.carries, self.conditional = g, trip, carries, conditional
        following = [x for _, _, x in carries.values()]
        self.nodes = ancestors(following, above_depth=trip.depth - 1)
        self.size = len(self.nodes)
        self.rows = {row: trip.rows[row] for row in self.nodes if row in trip.rows}
        read = (x for node in self.nodes for x in node.operands)
        self.operands = [
            *(x for x, _, _ in carries.values()),
            *(stack for stack, _ in self.rows.values()),
            *(x for x in (*read, *following) if x.depth < trip.depth),
        ]
        """All that the loop takes from outside."""
        self.filled = self._filled(following)
        mirrored = [rows.mirrored for rows in self.filled.values()]
        mirrored += [is_mirrored for _, is_mirrored in self.rows.values()]
        self.reverse = 2 * sum(mirrored) > len(mirrored)

    def _filled(self, following: list[Node]) -> dict[int, Rows]:
        """The carries that each trip writes one row of, and that nothing reads."""
        uses = Tally([x for node in self.nodes for x in node.operands] + following)
        filled = {}
        for k, (_, current, written) in self.carries.items():
            if written.kind != "dynamic_update" or written.attrs["dims"] != (0,):
                continue
            target, row, start = written.operands
            is_unread = target is current and uses[current] == uses[written] == 1
            if is_unread and row.shape[0] == 1 and (rows := self.trip.rows_at(start, target)):
                filled[k] = rows
        return filled

    def results(self) -> dict[int, Node]:
        """The last value of each carry."""
        g = self.g
        carried = {k: carry for k, carry in self.carries.items() if k not in self.filled}
        written = {k: self.carries[k][2].operands[1] for k in self.filled}
        cores = (_without_views(row) for row in written.values())
        stacked = dict.fromkeys(x for x in cores if self._needs_stack(x))
        # The keys of stacks are negative, to differ from those of carries.
        stack_keys = {x: -1 - i for i, x in enumerate(stacked)}
        outputs = {k: x for k, (_, _, x) in carried.items()}
        outputs |= {key: x for x, key in stack_keys.items()}
        loop = self._loop(carried, outputs)
        stacks = {
            x: g.result(loop, key, Spec((self.trip.trips, *x.shape), x.dtype))
            for x, key in stack_keys.items()
        }
        results = {k: g.result(loop, k, x.spec) for k, (x, _, _) in carried.items()}
        for k, rows in self.filled.items():
            initial = self.carries[k][0]
            stack = self._in_order(self._stack(written[k], stacks), rows.mirrored)
            stack = g.reshape(stack, (self.trip.trips, *initial.shape[1:]))
            results[k] = g.update(initial, stack, (rows.start, *[0] * (initial.ndim - 1)))
        return results

    def _needs_stack(self, x: Node) -> bool:
        return x.depth == self.trip.depth and x not in self.rows

    def _stack(self, x: Node, stacks: dict[Node, Node]) -> Node:
        """The values of `x` by the loop's index. Views come after the loop, to keep stacks few."""
        g, shape = self.g, (self.trip.trips, *x.shape)
        if x in stacks:
            return stacks[x]
        if x in self.rows:
            return self._in_order(*self.rows[x])
        if x.depth < self.trip.depth:
            return g.expand(x, shape)
        inner = self._stack(x.operands[0], stacks)
        if x.kind == "reshape":
            return g.reshape(inner, shape)
        return g.broadcast(inner, [0, *(d + 1 for d in x.attrs["dims"])], shape)

    def _in_order(self, stack: Node, mirrored: bool) -> Node:
        """Turns a stack that runs against the loop's index."""
        return stack if mirrored == self.reverse else self.g.op("reverse", stack, dims=(0,))

    def _loop(self, carried: dict[int, tuple[Node, Node, Node]], outputs: dict[int, Node]) -> Node:
        g, trip = self.g, self.trip
        copies: dict[Node, Node] = {}
        inputs: dict[Node, int | None] = {}
        operands: list[Node] = []

        def take(kind: str, x: Node, operand: Node, key: int | None = None) -> None:
            copies[x] = g.variable(kind, x.spec)
            inputs[copies[x]] = key
            operands.append(operand)

        def copy(x: Node) -> Node:
            """Nodes of the trip are copied in order, so only those from outside are missing."""
            if x not in copies:
                is_own_view = x.kind in ("reshape", "transpose") and x.number > trip.number.number
                if x.kind in _REMADE or is_own_view:
                    copies[x] = g.copy(x, tuple(map(copy, x.operands)))
                else:
                    take("invariant", x, x)
            return copies[x]

        for k, (initial, current, _) in carried.items():
            take("carry", current, initial, k)
        for node in ancestors(outputs.values(), above_depth=trip.depth - 1):
            if node in self.rows:
                take("row", node, self._in_order(*self.rows[node]))
            elif node is trip.number:
                copies[node] = g.variable("index", node.spec)
                if self.reverse:
                    last = copy(g.scalar(trip.trips - 1, node.dtype))
                    copies[node] = g.op("sub", last, copies[node])
            elif node not in copies:
                copies[node] = g.copy(node, tuple(map(copy, node.operands)))
        yielded = {key: copy(x) for key, x in outputs.items()}
        return g.loop(Loop(trip.trips, self.reverse, inputs, yielded, self.conditional), operands)


def _without_views(x: Node) -> Node:
    while x.kind in ("reshape", "broadcast"):
        x = x.operands[0]
    return x
