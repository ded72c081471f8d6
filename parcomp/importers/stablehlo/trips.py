"""One trip of a loop that is being rolled, as the ops of its body see it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from parcomp.importers.stablehlo.algebra import Algebra
from parcomp.importers.stablehlo.counters import Counter, counter_of
from parcomp.importers.stablehlo.graph import Node, ancestors
from parcomp.sharding.spec import INTEGERS, DType, Spec


class Rows(NamedTuple):
    """Neighbouring rows of a tensor, one for each trip."""

    start: int
    mirrored: bool
    """Whether the first trip has the last of them."""


def contracts(nodes: Iterable[Node]) -> bool:
    """Whether one of the nodes is a contraction or a rolled loop."""
    return any(x.kind == "scan" or (x.signature and x.signature.rule.flops) for x in nodes)


class Trip:
    def __init__(self, g: Algebra, trips: int) -> None:
        self.g, self.trips, self.depth = g, trips, g.depth
        self.number = g.variable("trip", Spec((), "i32"))
        """Counts the trips from 0."""
        self.rows: dict[Node, tuple[Node, bool]] = {}
        """For each row that the body reads: its stack, and whether that is read mirrored."""
        self.picks_branch = False
        """Whether the trip's number alone decides between branches that hold real work."""
        self._row_nodes: dict[tuple[Node, bool], Node] = {}

    @contextmanager
    def open(self) -> Iterator[None]:
        self.g.trips[self.depth] = self
        try:
            yield
        finally:
            del self.g.trips[self.depth]

    def counting(self, counter: Counter, dtype: DType) -> Node:
        g = self.g
        distance = g.mul(g.cast(self.number, dtype), abs(counter.step))
        return g.map("add" if counter.step > 0 else "sub", counter.first, distance)

    def rows_at(self, start: Node, x: Node) -> Rows | None:
        """The rows of `x` that `start` names, if it moves by one and stays inside."""
        counter = counter_of(start, self.number, self.trips)
        if counter is None or abs(counter.step) != 1:
            return None
        low = min(counter.first, counter.at(self.trips - 1))
        return Rows(low, counter.step < 0) if 0 <= low <= x.shape[0] - self.trips else None

    def read(self, x: Node, start: Node) -> Node | None:
        """`x[start : start + 1]`, if that makes `x` a stack that the loop slices."""
        rows = self.rows_at(start, x) if x.depth < self.depth else None
        if rows is None:
            return None
        stack = self.g.cut(x, 0, rows.start, rows.start + self.trips)
        return self.g.reshape(self._row(stack, rows.mirrored), (1, *x.shape[1:]))

    def _row(self, stack: Node, mirrored: bool) -> Node:
        """Views of the stack become views of its row, which the body's ops can absorb."""
        g, shape = self.g, stack.shape[1:]
        if stack.kind == "broadcast":
            (core,), dims = stack.operands, stack.attrs["dims"]
            if dims[:1] == (0,):
                is_stretched = core.shape[0] == 1
                core = (
                    g.reshape(core, core.shape[1:]) if is_stretched else self._row(core, mirrored)
                )
            return g.broadcast(core, [d - 1 for d in dims if d], shape)
        if stack.kind == "reshape" and stack.operands[0].shape[:1] == (self.trips,):
            return g.reshape(self._row(stack.operands[0], mirrored), shape)
        if stack.kind == "reverse" and stack.attrs["dims"] == (0,):
            return self._row(stack.operands[0], not mirrored)
        if stack.kind == "iota" and not shape and stack.dtype in INTEGERS:
            counter = Counter(self.trips - 1, -1) if mirrored else Counter(0, 1)
            if counter.fits(stack.dtype, self.trips - 1):
                return self.counting(counter, stack.dtype)
        if (stack, mirrored) not in self._row_nodes:
            row = self._row_nodes[stack, mirrored] = g.variable("row", Spec(shape, stack.dtype))
            row.depth = self.depth
            self.rows[row] = stack, mirrored
        return self._row_nodes[stack, mirrored]

    def decides(self, x: Node) -> bool:
        """Whether `x` would be a constant in each trip of the unrolled loop."""
        for node in ancestors([x], above_depth=self.depth - 1):
            if node in self.rows:
                sources: Iterable[Node] = self.rows[node][:1]
            elif node.operands or node is self.number:
                sources = (y for y in node.operands if y.depth < self.depth)
            else:
                return False
            if not all(source.static for source in sources):
                return False
        return True
