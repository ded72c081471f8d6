"""The time model of a whole step. docs/time-search.md introduces its terms."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from parcomp.analysis.edges import numbered
from parcomp.analysis.graph import Graph
from parcomp.analysis.repeated_layers import group_repeated_nodes
from parcomp.cost.node_info import NodeInfo, node_infos
from parcomp.cost.priced_plan import PlanPricer, PricedPlan
from parcomp.cost.prices import Prices
from parcomp.cost.step_memory import Peak, StepMemory
from parcomp.cost.step_time import StepTime, StepTimer
from parcomp.cost.value_groups import Uses, all_uses, group_values
from parcomp.sharding.rule import RESULT, Placement

_GROUP_ABOVE_NODES = 2500
"""Smaller graphs are planned node by node, which is as quick and never worse."""


class Estimate(NamedTuple):
    time: StepTime
    peak: Peak


class StepCostModel:
    """Estimates the time and the memory of a step under any plan.

    The nodes that play one part in repeated layers are a *node group*. A plan has one placement
    for each node group, so the work does not grow with the number of layers.
    """

    def __init__(
        self,
        graph: Graph,
        prices: Prices,
        fixed: Sequence[Placement | None],
        alone: int | None = None,
    ) -> None:
        """`fixed` holds the placements that are decided. Node `alone` gets a group of its own."""
        self.graph, self.prices = graph, prices
        needed = graph.ancestors(graph.outputs)
        infos = node_infos(graph, fixed, needed)
        uses = all_uses(graph, needed)
        self.group_of = _group_nodes(graph, infos, uses, alone)
        """For each node, its node group."""
        if graph.followers:
            self.group_of = _with_followers_apart(graph, self.group_of.tolist(), infos)
        weights = graph.weights
        # The ends of a folded stack differ a little from the layer that stands for the most.
        by_group = np.lexsort((-weights, self.group_of))
        first_nodes = by_group[np.diff(self.group_of[by_group], prepend=-1) > 0].tolist()
        sizes = np.bincount(self.group_of, weights)
        self.infos = [infos[node] for node in first_nodes]
        """For each node group, what its nodes share."""
        self.leader_of = [int(self.group_of[graph.leaders[node]]) for node in first_nodes]
        """For each node group, the group whose placement it takes; most often itself."""
        # A leader pays for the work of its followers.
        runs_per_node = [
            info.runs if self.leader_of[group] == group else 0
            for group, info in enumerate(self.infos)
        ]
        self.runs = sizes * np.array(runs_per_node, float)
        """For each node group, how many times a step runs one of its nodes."""
        traffic = graph.folding.traffic_weights if graph.folding else weights
        self.value_groups = group_values(uses, self.group_of, self.infos, traffic)
        self.memory = StepMemory(graph, uses, self.group_of, self.infos, self.value_groups, prices)

    def priced(self, placements: Sequence[Placement]) -> PricedPlan:
        """`placements` has one entry for each node group. Those of followers are ignored."""
        return self._pricer.price(map(placements.__getitem__, self.leader_of))

    @cached_property
    def _pricer(self) -> PlanPricer:
        return PlanPricer(self.infos, self.value_groups, self.prices)

    def estimate(self, placements: Sequence[Placement]) -> Estimate:
        """With stages, the time is the sum of theirs; `PipelineCostModel` schedules them."""
        plan = self.priced(placements)
        return Estimate(self.timer.time(plan), self.memory.peak(plan))

    @cached_property
    def timer(self) -> StepTimer:
        return self.timer_of_parts(None)

    def timer_of_parts(self, parts: np.ndarray | None) -> StepTimer:
        """`parts` gives each node the number of its task in a pipeline."""
        cluster = self.prices.cluster
        launches = cluster.host_launch * self.kernels
        return StepTimer(self.graph, self.group_of, self.runs, launches, cluster.overlap, parts)

    @cached_property
    def kernels(self) -> np.ndarray:
        """For each node group, whether a kernel ends with it, rather than fusing it into a user."""
        return np.array([any(info.materialized[RESULT:]) for info in self.infos])

    def repriced(self, prices: Prices) -> StepCostModel:
        """The same step on other hardware of the same shape."""
        model = copy.copy(self)
        model.prices = prices
        for priced in ("timer", "_pricer"):
            model.__dict__.pop(priced, None)
        return model

    def op_seconds(self, node: int, placement: Placement) -> float:
        """The local work of one node in a step, over all the trips of the loops around it."""
        info = self.infos[self.group_of[node]]
        return info.runs * self.prices.op(info.signature, placement, info.materialized).compute

    def least_seconds(self) -> float:
        """A bound on the time of any plan: all work split evenly, with no communication."""
        seconds = 0.0
        for info, runs in zip(self.infos, self.runs.tolist()):
            if runs:
                replicated = info.signature.rule.replicated
                unsplit = self.prices.op(info.signature, replicated, info.materialized)
                seconds += runs * unsplit.compute / self.graph.devices
        return seconds


def _group_nodes(
    graph: Graph, infos: Sequence[NodeInfo], uses: Uses, alone: int | None
) -> np.ndarray:
    """For each node, the number of its node group."""
    if graph.folding:
        parts = graph.folding.parts
        return numbered(
            [(part, x.role, x.phase, x.trips, x.fixed) for part, x in zip(parts, infos)]
        )
    if len(infos) <= _GROUP_ABOVE_NODES:
        return np.arange(len(infos))
    # A scalar such as the learning rate feeds every layer, and says nothing about any.
    edges = uses.edges.where(graph.of_specs(lambda spec: spec.ndim > 0)[uses.edges.values])
    labels = list(map(id, infos))  # Equal infos are one object.
    if alone is not None:
        labels[alone] = 0
    return group_repeated_nodes(labels, edges)


def _with_followers_apart(
    graph: Graph, group_of: Sequence[int], infos: Sequence[NodeInfo]
) -> np.ndarray:
    """Regroups the followers by their leaders' groups, so that each group has one leader."""
    likes = graph.folding.parts if graph.folding else infos
    keys = [
        group_of[node] if leader == node else (group_of[leader], likes[node])
        for node, leader in enumerate(graph.leaders)
    ]
    return numbered(keys)
