"""Carrying a plan over to a related program, such as the same model on a longer sequence.

Ops are matched by name. Every legal placement computes the same results, so a poor match can only
cost time.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from parcomp.analysis.factor_groups import factor_groups
from parcomp.analysis.graph import Graph
from parcomp.analysis.propagation import edges_of, propagate
from parcomp.api.options import AUTO
from parcomp.errors import ParcompError
from parcomp.ir.function import Function
from parcomp.ir.memory_record import FIXED_REPLAYS, RECOMPUTE, Rewrites
from parcomp.ir.op import Signature
from parcomp.passes.memory.rewrites import replay, split_in_time
from parcomp.passes.memory.split_batch import micro_batch_counts
from parcomp.passes.planning.strategies import StrategyPass
from parcomp.pipeline.record import PipelineRecord
from parcomp.sharding.layout import Layout
from parcomp.sharding.rule import RESULT, Placement

_LEAST_MATCHED = 0.5
"""With a smaller share of its products matched, a program is split by batch instead."""


class Decided(NamedTuple):
    signature: Signature
    placement: Placement

    @property
    def layouts(self) -> tuple[Layout, ...]:
        return self.signature.rule.layouts(self.placement)


class Decisions(NamedTuple):
    """All that a search has decided."""

    placed: Mapping[str, Decided]
    """By the name of an argument or an op."""
    rewrites: Rewrites
    stages: int
    pipeline: PipelineRecord

    @staticmethod
    def of(graph: Graph) -> Decisions:
        placed = {}
        for node in (*range(graph.first_op), *graph.computed):
            signature = graph.signatures[node]
            placement = graph.placements[node] or signature.rule.replicated
            placed[graph.name(node)] = Decided(signature, placement)
        function = graph.function
        return Decisions(
            placed, Rewrites.of(function), function.stages, PipelineRecord.of(function)
        )

    def layout(self, name: str) -> Layout:
        return self.placed[name].layouts[RESULT]

    def in_one_pass(self) -> Decisions:
        """For a program without a backward pass. A stage's placements are of no use to it."""
        placed = self.placed if self.stages == 1 else {}
        return Decisions(placed, Rewrites(1, 1, "none", ()), 1, PipelineRecord())


def _adapted(decided: Decided, signature: Signature, devices: int) -> Placement | None:
    """The old placement, or as much of its layouts as the op takes with its new shapes."""
    old, rule = decided.signature, signature.rule
    if [x.ndim for x in old.operands] != [x.ndim for x in signature.operands]:
        return None
    if old.spec.ndim != signature.spec.ndim:
        return None
    layouts = decided.layouts
    if rule.allows(decided.placement, devices) and rule.layouts(decided.placement) == layouts:
        return decided.placement
    placement = rule.replicated
    for slot in (*range(len(signature.operands)), RESULT):
        placement = rule.adopt(placement, slot, layouts[slot], devices)
    return placement


@dataclass(frozen=True)
class ReusePlanPass(StrategyPass):
    """Places each op as its namesake was. Any other op follows its neighbours."""

    name = "reuse-plan"

    decisions: Decisions = field(kw_only=True)

    def rewritten(self, function: Function) -> Function:
        decisions, rewrites = self.decisions, self.decisions.rewrites
        names = {op.label for op in function.walk()}
        cuts = decisions.pipeline.cuts
        function = self.with_stages(function, cuts if names.issuperset(cuts) else ())
        count = rewrites.micro_batches
        if count > 1:
            graph = Graph(function)
            count = min(count, micro_batch_counts(graph, factor_groups(graph))[-1])
        # A short sequence may have fewer tokens than the loss had parts, and needs none.
        with contextlib.suppress(ParcompError):
            function = split_in_time(function, 1, rewrites.loss_parts)
        function = split_in_time(function, count, 1)
        names = {op.label for op in function.walk()}
        recomputed = [name for name in rewrites.recomputed if name in names]
        setting = rewrites.recompute if rewrites.recompute in FIXED_REPLAYS else AUTO
        function = replay(function, recomputed, setting)
        function.set(RECOMPUTE, rewrites.recompute)
        return function

    def place(self, graph: Graph) -> None:
        placed, placements = self.decisions.placed, list(graph.placements)
        for node in (*range(graph.first_op), *graph.computed):
            name = graph.name(node)
            decided = placed.get(name) or placed.get(name.removesuffix("$replay"))
            if decided and placements[node] is None:
                placements[node] = _adapted(decided, graph.signatures[node], graph.devices)
        products = [node for node in graph.computed if graph.signatures[node].rule.flops]
        if sum(placements[node] is not None for node in products) < _LEAST_MATCHED * len(products):
            return
        spread = propagate(graph.signatures, edges_of(graph), placements, (), graph.devices)
        for node in (*range(graph.first_op), *graph.computed):
            graph.placements[node] = spread[node]
