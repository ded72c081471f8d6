"""How far each collective of a body may move, and how much work lies along its way."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Sequence
from enum import Enum
from functools import cache
from typing import NamedTuple

from parcomp._native.ops import maker_positions, map_alike
from parcomp.analysis.liveness import is_view
from parcomp.cost.prices import Prices, product_rate
from parcomp.dialects.dist import DistOp, ExchangeOp, is_collective, traffic_of
from parcomp.ir.attributes import Value, spec_of
from parcomp.ir.op import Body, Op
from parcomp.sharding.layout import Axes, Layout, as_set

_PREPARING = {"nn.cast", "nn.pad", "nn.slice", "dist.slice"}
"""With views and constants, these get a shard ready for its collective, and so move up with it."""
_UNPACKING = {
    f"nn.{name}" for name in ("slice", "concat", "pad", "cast", "add", "mul", "div", "select")
} | {"dist.slice"}
"""With views, these cut a bucket up, scale its gradients and add them to a loop's sums. That is
no reason to wait for it."""
_PRODUCTS_AFTER_URGENT = 2
"""A collective that must end within this many products, and cannot start sooner, is urgent."""
_PRODUCTS_AHEAD = 4
"""A collective may move up past this many products. Starting it sooner would only hold memory."""
_LONGEST_AHEAD = 3
"""It may also pass work of this many times the longest collective of the body."""
_LEAST_OVERLAP = 0.5
"""Overlapping does no harm, so it is tried also on a cluster that claims to gain nothing by it."""


class Kind(Enum):
    COLLECTIVE = "collective"
    PRODUCT = "product"
    LOOP = "loop"
    KERNEL = "kernel"
    FREE = "free"
    """A view, a constant or a slice, which no collective can hide behind."""


class OpTraits(NamedTuple):
    kind: Kind
    seconds: float
    """Only roughly, as fusion is ignored. For a collective, those of the work that hides it."""
    prepares: bool
    unpacks: bool


class Traits:
    """What the scheduler knows of each op. Equal ops are looked at once."""

    def __init__(self, prices: Prices) -> None:
        self._prices = prices
        self._of_loop = cache(self._price_loop)

    def of_all(self, ops: Sequence[Op]) -> list[OpTraits]:
        # Loops with one signature may differ in their bodies.
        plain = iter(map_alike(self._of_op, [op for op in ops if not op.has_body]))
        return [self._of_loop(op) if op.has_body else next(plain) for op in ops]

    def _price_loop(self, loop: Op) -> OpTraits:
        trip = sum([each.seconds for each in self.of_all(loop.body.ops)])
        return OpTraits(Kind.LOOP, loop.signature.attrs["trips"] * trip, False, False)

    def _of_op(self, op: Op) -> OpTraits:
        signature, cluster = op.signature, self._prices.cluster
        if is_collective(op):
            seconds = self._prices.collective(*traffic_of(op)).seconds
            seconds *= max(cluster.overlap, _LEAST_OVERLAP)
            return OpTraits(Kind.COLLECTIVE, seconds, True, True)
        prepares, unpacks = op.name in _PREPARING, op.name in _UNPACKING
        if not op.inputs or is_view(op):
            return OpTraits(Kind.FREE, 0, True, True)
        if isinstance(op, DistOp) and op.declared_by != "rule":
            return OpTraits(Kind.FREE, 0, prepares, unpacks)
        seconds = max(spec.nbytes for spec in signature.tensors) / cluster.memory_bandwidth
        if op.declared_by == "rule" and (flops := signature.rule.flops):
            rate = product_rate(cluster, signature, signature.operands[0].dtype)
            seconds = max(seconds, flops / rate)
            return OpTraits(Kind.PRODUCT, seconds, False, False)
        return OpTraits(Kind.KERNEL, seconds, prepares, unpacks)


def group_of(collective: Op) -> Axes:
    """The axes of the process group that it uses."""
    attrs = collective.signature.attrs
    if isinstance(collective, ExchangeOp):
        return as_set(Layout(attrs["source"]).axes)
    return attrs["over"]


class Slack:
    """Ops are known by their positions in the body. Its end has the position after the last.

    An *urgent* collective has next to no choice of when to run. The work between two of those is a
    *window*: any other collective that outlasts its window holds the urgent one up.
    """

    def __init__(self, body: Body, traits: Traits) -> None:
        self.ops = ops = body.ops
        self.traits = traits.of_all(ops)
        self.kinds = [each.kind for each in self.traits]
        self.makers = maker_positions(ops)
        self.collectives = [i for i, kind in enumerate(self.kinds) if kind is Kind.COLLECTIVE]
        self.deferrable = self._find_deferrable()
        """Whether the op is a collective, or only unpacks what collectives give."""
        self.due = self._find_deadlines()
        """The first op that really needs what the op gives."""
        self.work = [
            0 if deferrable else each.seconds
            for each, deferrable in zip(self.traits, self.deferrable)
        ]
        self.clock = list(itertools.accumulate(self.work, initial=0.0))
        """The seconds of work before each position."""
        heavy = (Kind.PRODUCT, Kind.LOOP)
        self.products = [i for i, kind in enumerate(self.kinds) if kind in heavy]
        self.urgent: set[int] = set()
        self.release: dict[int, int] = {}
        """For each other collective, the first position at which it may start."""
        self.horizon = 0.0
        self._find_releases()
        talking = [i for i in self.products if ops[i].has_body and groups_in(ops[i])]
        # One that no product waits for may as well queue behind others.
        awaited = [i for i in self.urgent if self.products_between(self.due[i], len(ops))]
        self._window_ends = sorted([*awaited, *talking, len(ops)])

    def _find_deferrable(self) -> list[bool]:
        deferrable = [kind is Kind.COLLECTIVE for kind in self.kinds]

        def is_at_hand(value: Value, maker: int) -> bool:
            return deferrable[maker] or not self.ops[maker].inputs or not spec_of(value).shape

        for i, (traits, makers) in enumerate(zip(self.traits, self.makers)):
            if traits.unpacks and not deferrable[i] and any(map(deferrable.__getitem__, makers)):
                made = [x for x in self.ops[i].inputs if isinstance(x.owner, Op)]
                deferrable[i] = all(map(is_at_hand, made, makers))
        return deferrable

    def _find_deadlines(self) -> list[int]:
        due = [len(self.ops)] * len(self.ops)
        for i in reversed(range(len(self.ops))):
            needed_at = due[i] if self.deferrable[i] else i
            for maker in self.makers[i]:
                if needed_at < due[maker]:
                    due[maker] = needed_at
        return due

    def _find_releases(self) -> None:
        ready: list[int] = []  # For each op, the first position at which its result can be had.
        for i, (traits, makers) in enumerate(zip(self.traits, self.makers)):
            ready.append(max([0, *map(ready.__getitem__, makers)]) if traits.prepares else i + 1)
        for i in self.collectives:
            can_move_up = self.products_between(ready[i], i) > 0
            if not can_move_up and self.products_between(i, self.due[i]) <= _PRODUCTS_AFTER_URGENT:
                self.urgent.add(i)
        others = [i for i in self.collectives if i not in self.urgent]
        self.horizon = _LONGEST_AHEAD * max([self.traits[i].seconds for i in others], default=0)
        for i in others:
            by_time = bisect.bisect_right(self.clock, self.clock[i] - self.horizon) - 1
            earlier = bisect.bisect_left(self.products, i) - _PRODUCTS_AHEAD
            by_count = self.products[earlier] if earlier >= 0 else 0
            self.release[i] = max(ready[i], min(by_time, by_count))

    def products_between(self, start: int, stop: int) -> int:
        return bisect.bisect_left(self.products, stop) - bisect.bisect_left(self.products, start)

    def work_ahead(self, position: int, products: int) -> float:
        """The work from `position` until that many products have run and the next one starts."""
        following = bisect.bisect_left(self.products, position) + products
        end = self.products[following] if following < len(self.products) else len(self.ops)
        return self.clock[end] - self.clock[position]

    def window_has_product(self, position: int) -> bool:
        """Whether one is left in the window of `position`."""
        end = self._window_ends[bisect.bisect_left(self._window_ends, position)]
        return self.products_between(position, end) > 0

    def windows_from(self, position: int, count: int) -> list[float]:
        """The work that is left in the window of `position`, and in the next ones."""
        first = bisect.bisect_left(self._window_ends, position)
        borders = [position, *self._window_ends[first : first + count]]
        return [self.clock[end] - self.clock[start] for start, end in itertools.pairwise(borders)]


def groups_in(loop: Op) -> set[Axes]:
    return {group_of(op) for op in loop.body.walk() if is_collective(op)}
