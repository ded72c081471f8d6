"""Explaining a plan: what the step would take if one op alone were placed differently."""

from __future__ import annotations

import itertools

from parcomp.analysis.graph import Graph
from parcomp.analysis.strategies import divisors, strategy_of
from parcomp.cost.node_info import NodeInfo
from parcomp.cost.pipeline_time import PipelineCostModel
from parcomp.cost.prices import Prices
from parcomp.cost.step import StepCostModel
from parcomp.search.outcome import Alternative
from parcomp.search.timed.choices import (
    REPLICATE,
    leaves_devices_empty,
    placement_of,
    splitting_choices,
)
from parcomp.search.timed.mesh import Mesh, borders_of, mesh_of, subdivided
from parcomp.sharding.rule import Placement

_MAX_AXES = 3
"""The number of alternatives is exponential in the number of axes."""
_MAX_COMBINATIONS = 250
"""Each alternative takes an estimate of the whole step."""


def alternatives(graph: Graph, prices: Prices, node: int, plan_mesh: Mesh) -> list[Alternative]:
    """For a node of a placed graph: its own placement, and then the others from the fastest."""
    model = StepCostModel(graph, prices, graph.placements, alone=node)
    placements = [info.fixed or info.signature.rule.replicated for info in model.infos]
    group = int(model.group_of[node])
    pipeline = PipelineCostModel(model) if graph.function.stages > 1 else None
    info, chosen = model.infos[group], placements[group]

    def priced(placement: Placement) -> Alternative:
        placements[group] = placement
        layouts = info.layouts(placement)
        seconds = (
            pipeline.time(placements) if pipeline else model.estimate(placements).time
        ).seconds
        strategy = strategy_of(info.signature, layouts)
        return Alternative(strategy, layouts, seconds, chosen=placement == chosen)

    mesh = _mesh_to_explore(graph.devices, chosen, plan_mesh)
    others = [priced(other) for other in _placements_on(mesh, info) if other != chosen]
    return [priced(chosen), *sorted(others, key=lambda alternative: alternative.cost)]


def _mesh_to_explore(devices: int, chosen: Placement, plan_mesh: Mesh) -> Mesh:
    """The borders of the op and of the plan. One axis is cut in two, to show mixed splits too."""
    mesh = subdivided(mesh_of(devices), borders_of((*chosen.axes, *plan_mesh)), _MAX_AXES)
    if len(mesh) > 1:
        return mesh
    return subdivided(mesh, divisors(devices), max_axes=2)


def _placements_on(mesh: Mesh, info: NodeInfo) -> list[Placement]:
    rule = info.signature.rule
    per_axis = (*splitting_choices(info.sub_factors), REPLICATE)
    combinations = itertools.product(per_axis, repeat=len(mesh))
    placements = dict.fromkeys(
        placement_of(rule, mesh, choices)
        for choices in itertools.islice(combinations, _MAX_COMBINATIONS)
    )
    return [p for p in placements if p and not leaves_devices_empty(rule, p)]
