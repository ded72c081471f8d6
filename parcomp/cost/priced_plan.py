"""A plan's ops and reshards, each with its price. The step's time and memory follow from them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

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


class PricedPlan(NamedTuple):
    layouts: GroupLayouts
    op_prices: list[Price]
    """For each node group, the price of running one of its nodes once."""
    reshardings: list[Resharding]


def price_plan(
    infos: Sequence[NodeInfo],
    value_groups: Sequence[ValueGroup],
    placements: Sequence[Placement],
    prices: Prices,
) -> PricedPlan:
    """Takes the routes that the lowering takes, so these are the very reshards that will run."""
    layouts = list(map(NodeInfo.layouts, infos, placements))
    op_prices = [
        prices.op(info.signature, placement, info.materialized)
        for info, placement in zip(infos, placements)
    ]
    reshardings = []
    for values in value_groups:
        producer = infos[values.producer]
        if producer.role is Role.SOURCE:
            continue
        source = layouts[values.producer][producer.value_slot]
        wants = tuple([(use.needs(layouts), use.phase) for use in values.uses])
        if any([layout != source for layout, _ in wants]):
            spec = held_spec(producer.spec, source)  # A partial sum of f16 is held in f32.
            taken = route(spec.shape, source, wants)
            hop_prices = [
                prices.reshard(spec, before, after, producer.bucketed)
                for before, after in taken.moves(source)
            ]
            reshardings.append(Resharding(values, producer, source, taken, hop_prices))
    return PricedPlan(layouts, op_prices, reshardings)
