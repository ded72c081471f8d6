"""Plans a folded step, and places the whole step as such a plan says."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from parcomp.analysis.activations import is_sent
from parcomp.analysis.equal_layers import look_of
from parcomp.analysis.graph import Graph
from parcomp.api.options import AUTO, Options
from parcomp.cost.folded_pipeline import Deal, FoldedPipeline
from parcomp.cost.prices import Prices
from parcomp.cost.step import StepCostModel
from parcomp.ir.function import Function
from parcomp.ir.memory_record import Rewrites
from parcomp.ir.rewriting import cloned
from parcomp.passes.folding.blocks import Blocks
from parcomp.passes.folding.fold import Fold
from parcomp.passes.memory.recompute import mark
from parcomp.passes.memory.rewrites import replay, split_in_time
from parcomp.passes.planning.pricing import lowered_peak
from parcomp.passes.planning.stages import cut_into_stages
from parcomp.pipeline.record import PipelineRecord
from parcomp.search.outcome import Outcome
from parcomp.search.timed.descent import CandidatePlan
from parcomp.search.timed.search import Planner

_MARGIN, _MARGIN_WITH_STAGES = 0.002, 0.01
"""The share of the limit that is left free, as a plan that measures too large is lowered again."""


class FoldedStep(NamedTuple):
    """A fold, and with stages the way in which its blocks are dealt to them."""

    fold: Fold
    stages: tuple[Blocks, Deal] | None = None

    def graph(self, function: Function) -> Graph:
        """That of the fold's function, after any rewrites."""
        graph = Graph(function)
        trace = self.fold.trace(graph)
        graph.folding = self.fold.folding(graph, trace)
        if self.stages:
            blocks, deal = self.stages
            block_of = blocks.of_nodes(trace)
            for stage, shares in blocks.shares(deal).items():
                graph.folding.stages[stage] = shares[block_of]
        return graph


class FoldedPlanner(Planner):
    """Its search sees only the folded step. To place a plan, it rewrites and measures the whole."""

    def __init__(self, step: FoldedStep, graph: Graph, options: Options, prices: Prices) -> None:
        super().__init__(graph, options, lambda: lowered_peak(self.whole), prices)
        margin = _MARGIN_WITH_STAGES if step.stages else _MARGIN
        self.descent.memory_limit = int(self.memory_limit * (1 - margin))
        self.fold, self._stages, self._trace = step.fold, step.stages, step.fold.trace(graph)
        self._placed: tuple[Planner, CandidatePlan] | None = None
        self.placed_seconds = math.nan
        """What this planner had estimated for the plan that it has placed."""

    def _pipeline_of(self, model: StepCostModel) -> FoldedPipeline | None:  # type: ignore[override]
        if self._stages is None:
            return None
        blocks, deal = self._stages
        return FoldedPipeline(model, blocks.of_nodes(self._trace), deal)

    @cached_property
    def whole(self) -> Graph:
        """The whole step, with the stages, the loops and the replays of the folded one."""
        folded, function = self.graph.function, Function(cloned(self.fold.whole.function.module))
        rewrites, record = Rewrites.of(folded), PipelineRecord.of(folded)
        if folded.stages > 1:
            schedule, names = record.schedule, record.cuts
            function = cut_into_stages(function, folded.stages, schedule, self.prices, names)
        function = split_in_time(function, rewrites.micro_batches, rewrites.loss_parts)
        if rewrites.recomputed and self.options.recompute == AUTO:
            self._mark_replays(Graph(function), set(rewrites.recomputed))
        return Graph(replay(function, setting=self.options.recompute))

    @property
    def placed_graph(self) -> Graph:
        return self.whole

    def _mark_replays(self, whole: Graph, names: set[str]) -> None:
        stand_in, own, trace = self.fold.stand_in, self._trace, self.fold.trace(whole)
        replayed = {
            (stand_in(own.origins[node]), own.parts[node])
            for node in self.graph.computed
            if self.graph.name(node) in names
        }
        ops = (
            whole.op(node)
            for node in whole.computed
            if (stand_in(trace.origins[node]), trace.parts[node]) in replayed
        )
        mark(op for op in ops if not is_sent(op))

    def _planner_of_whole(self) -> Planner:
        return Planner(self.whole, self.options, self.measure, self.prices)

    @cached_property
    def _groups_of_whole(self) -> dict[int, int]:
        """For each node of the whole step that is to be placed, the group that it follows. One
        without a counterpart, such as a mask that only its layer needs, follows a look-alike."""
        graph, whole, groups = self.graph, self.whole, self.model.group_of.tolist()
        nodes = [node for node, leader in enumerate(graph.leaders) if leader == node]
        by_part = {self._trace.parts[node]: groups[node] for node in nodes}
        by_look = {look_of(graph.signatures[node]): groups[node] for node in nodes}
        parts, found = self.fold.trace(whole).parts, {}
        for node in (*range(whole.first_op), *whole.computed):
            group = by_part.get(parts[node], by_look.get(look_of(whole.signatures[node])))
            if whole.placements[node] is None:
                found[node] = -1 if group is None else group
        return found

    def _place(self, plan: CandidatePlan, always_measure: bool = False) -> int:
        whole = self.whole
        for node, group in self._groups_of_whole.items():
            replicated = whole.signatures[node].rule.replicated
            whole.placements[node] = plan.placements[group] if group >= 0 else replicated
        planner = self._planner_of_whole()
        placements = [x.fixed or x.signature.rule.replicated for x in planner.model.infos]
        unfolded = plan._replace(placements=placements, estimate=planner.model.estimate(placements))
        self._placed, self.placed_seconds = (planner, unfolded), self.step_seconds(plan)
        return planner._place(unfolded, always_measure)

    def place_leanest(self) -> CandidatePlan:
        """A refusal speaks of the whole step's tensors, so the last resort searches that."""
        for node in self._groups_of_whole:
            self.whole.placements[node] = None
        planner = self._planner_of_whole()
        self._placed = planner, planner.place_leanest()
        self.placed_seconds = planner.step_seconds(self._placed[1])
        return self._placed[1]

    def outcome(self, plan: CandidatePlan) -> Outcome:
        assert self._placed is not None
        planner, unfolded = self._placed
        outcome = planner.outcome(unfolded)
        if plan is unfolded:
            return outcome
        return replace(
            outcome,
            problem=lambda: self.innermost_problem(plan),
            baselines=self.baselines,
            faster_on_fewer=lambda: self.faster_on_fewer(plan),
        )
