"""A plan's ops and reshards, each with its price. The step's time and memory follow from them."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from functools import cache
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np

from parcomp.analysis.edges import numbered
from parcomp.cost.node_info import NodeInfo, Role
from parcomp.cost.prices import Price, Prices
from parcomp.cost.value_groups import GroupLayouts, ValueGroup
from parcomp.sharding.layout import Layout, held_spec
from parcomp.sharding.routes import Route, route
from parcomp.sharding.rule import Placement


class Resharding(NamedTuple):
    """How a value group reaches the layouts that its uses need."""

    values: ValueGroup
    producer: NodeInfo
    """That of the node group which makes the values."""
    source: Layout
    """The layout in which the values are made."""
    route: Route
    hop_prices: list[Price]
    """The price of each hop of the route, for one value."""

    @property
    def course(self) -> Hashable:
        """Equal for those whose copies are made and read at the same times, in any layouts."""
        parents = tuple([parent for parent, _ in self.route.hops])
        return id(self.values), bool(self.source.partial), parents, self.route.served


class OpCosts(NamedTuple):
    """For each node group, the fields of the `Price` of one run, and the size of its shard."""

    compute: np.ndarray
    communication: np.ndarray
    bytes_sent: np.ndarray
    scratch_bytes: np.ndarray
    shard_bytes: np.ndarray


class PricedPlan(NamedTuple):
    layouts: GroupLayouts
    ops: OpCosts
    reshardings: list[Resharding]


class _Placed(NamedTuple):
    layouts: tuple[Layout, ...]
    layout_numbers: list[int]
    costs: tuple[float, ...]


class PlanPricer:
    """Takes the routes that the lowering takes, so these are the very reshards that will run."""

    def __init__(
        self, infos: Sequence[NodeInfo], value_groups: Sequence[ValueGroup], prices: Prices
    ) -> None:
        self._infos, self._prices = infos, prices
        self._distinct_infos = list(dict.fromkeys(infos))
        self._info_numbers = numbered(infos).tolist()
        self._placed = cache(self._place)
        self._layout_numbers: dict[Layout, int] = {}
        self._value_groups = [x for x in value_groups if infos[x.producer].role is not Role.SOURCE]
        starts = list(accumulate((len(info.signature.rule.slots) for info in infos), initial=0))

        def position(group: int, slot: int) -> int:
            return starts[group + (slot < 0)] + slot

        uses = [
            (k, position(values.producer, infos[values.producer].value_slot), use)
            for k, values in enumerate(self._value_groups)
            for use in values.uses
        ]
        self._used = np.array([k for k, _, _ in uses], int)
        """For each use, its value group. The next two are its ends among all groups' slots."""
        self._made_at = np.array([made_at for _, made_at, _ in uses], int)
        self._needed_at = np.array([position(use.user, use.slot) for _, _, use in uses], int)
        self._is_result = np.array([use.is_result for _, _, use in uses], bool)
        self._is_pinned = np.array([use.pin is not None for _, _, use in uses], bool)

    def _place(self, info_number: int, placement: Placement) -> _Placed:
        info, known = self._distinct_infos[info_number], self._layout_numbers
        layouts = info.layouts(placement)
        *costs, _ = self._prices.op(info.signature, placement, info.materialized)
        size = self._prices.shard_bytes(info.spec, layouts[info.value_slot])
        numbers = [known.setdefault(layout, len(known)) for layout in layouts]
        return _Placed(layouts, numbers, (*costs, size))

    def price(self, placements: Iterable[Placement]) -> PricedPlan:
        """`placements` has one entry for each node group."""
        placed = list(map(self._placed, self._info_numbers, placements))
        layouts = [each.layouts for each in placed]
        costs = np.fromiter(chain.from_iterable([each.costs for each in placed]), float)
        numbers = np.fromiter(chain.from_iterable([each.layout_numbers for each in placed]), int)
        is_partial = np.array([bool(layout.partial) for layout in self._layout_numbers], bool)
        made, needed = numbers[self._made_at], numbers[self._needed_at]
        may_move = (made != needed) | self._is_pinned | (self._is_result & is_partial[made])
        moving = (self._value_groups[k] for k in dict.fromkeys(self._used[may_move].tolist()))
        reshardings = filter(None, [self._resharding(values, layouts) for values in moving])
        ops = OpCosts(*costs.reshape(-1, len(OpCosts._fields)).T)
        return PricedPlan(layouts, ops, list(reshardings))

    def _resharding(self, values: ValueGroup, layouts: GroupLayouts) -> Resharding | None:
        producer = self._infos[values.producer]
        source = layouts[values.producer][producer.value_slot]
        wants = tuple([(use.needs(layouts), use.phase) for use in values.uses])
        if all([layout == source for layout, _ in wants]):
            return None
        spec = held_spec(producer.spec, source)  # A partial sum of f16 is held in f32.
        taken = route(spec.shape, source, wants)
        hop_prices = [
            self._prices.reshard(spec, before, after, producer.bucketed)
            for before, after in taken.moves(source)
        ]
        return Resharding(values, producer, source, taken, hop_prices)
