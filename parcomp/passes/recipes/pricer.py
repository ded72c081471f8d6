"""Prices recipes with the search's own cost model, and makes a real plan of one."""

from __future__ import annotations

from functools import cache, cached_property
from typing import NamedTuple

from parcomp.analysis.factor_groups import factor_groups
from parcomp.analysis.graph import Graph
from parcomp.analysis.phases import infer_phases
from parcomp.api.recipe import Recipe
from parcomp.cost.prices import Prices
from parcomp.cost.step import StepCostModel
from parcomp.errors import ParcompError
from parcomp.ir.function import Function
from parcomp.ir.memory_record import MICRO_BATCHES
from parcomp.ir.rewriting import cloned
from parcomp.passes.folding.blocks import Blocks
from parcomp.passes.folding.fold import Fold
from parcomp.passes.folding.planner import FoldedPlanner, FoldedStep
from parcomp.passes.memory.rewrites import replay, split_in_time
from parcomp.passes.memory.split_batch import batch_size
from parcomp.passes.planning.cost_models import TimeModel
from parcomp.passes.planning.pricing import Pricing, lowered_peak
from parcomp.passes.planning.stages import cut_into_stages
from parcomp.pipeline.record import ONE_F_ONE_B, PipelineRecord, most_deferred
from parcomp.search.timed.descent import CandidatePlan
from parcomp.search.timed.knobs import Indices, follow
from parcomp.search.timed.search import Planner


class PricedRecipe(NamedTuple):
    """Its figures are estimates, as nothing has been lowered."""

    recipe: Recipe
    planner: Planner
    plan: CandidatePlan
    seconds: float
    fits: bool


class _Form(NamedTuple):
    """The knobs that change the ops of the step."""

    micro_batches: int
    recompute: str
    stages: int = 1
    schedule: str = ONE_F_ONE_B
    chunks: int = 1
    balance: bool = False


class RecipePricer:
    """For one step, which it leaves as it is. With a `fold`, only that is rewritten and placed."""

    def __init__(self, function: Function, model: TimeModel, fold: Fold | None) -> None:
        self.function, self.model, self.fold = fold.function if fold else function, model, fold
        self.prices = Prices(model.cluster, model.options.fusion_bytes)
        self._planner = cache(self._make_planner)
        self._rewritten = cache(self._rewrite)
        self.unsplit = cache(self._unsplit)

    def _clone(self, function: Function, stages: int) -> Function:
        clone = Function(cloned(function.module))
        if stages != clone.stages:
            clone.set("dist.stages", stages)
        return clone

    def has_backward_pass(self) -> bool:
        if any(op.phase == "backward" for op in self.function.walk()):
            return True
        graph = Graph(Function(cloned(self.function.module)))
        infer_phases(graph, assume_step=True)
        return "backward" in graph.phases

    def _unsplit(self, recompute: str) -> StepCostModel:
        """The step in one piece, with only its replays."""
        function = self._rewritten(self.function.setting(MICRO_BATCHES, 1), recompute, False)
        graph = FoldedStep(self.fold).graph(function) if self.fold else Graph(function)
        infer_phases(graph)
        return StepCostModel(graph, self.prices, [None] * len(graph))

    @cached_property
    def rows(self) -> int:
        graph = Graph(self.function)
        return batch_size(graph, factor_groups(graph)) * self.function.setting(MICRO_BATCHES, 1)

    @cached_property
    def indices(self) -> Indices:
        return Indices(self.unsplit("none"))

    @cached_property
    def blocks(self) -> Blocks:
        assert self.fold is not None
        return Blocks(self.fold, self.prices)

    def micro_batches(self, recipe: Recipe) -> int:
        """Without `micro_batch`, a pipeline takes one example at a time, and any other step all."""
        asked = self.model.options.micro_batches
        if recipe.micro_batch is None:
            usual = max(self.rows // recipe.replicas, 1) if recipe.stages > 1 else 1
            return asked if isinstance(asked, int) else self.function.setting(MICRO_BATCHES, usual)
        count, rest = divmod(self.rows, recipe.replicas * recipe.micro_batch)
        if rest:
            raise ParcompError(
                f"the recipe's dp x micro_batch is {recipe.replicas} x {recipe.micro_batch}, which "
                f"does not divide the batch of {self.rows}; change one of the three",
                self.function.place,
            )
        if isinstance(asked, int) and asked != count:
            message = f"the recipe's micro_batch makes {count} micro-batches, not {asked}"
            raise ParcompError(f"{message}; leave out one of the two")
        return count

    def refusal(self, recipe: Recipe) -> str | None:
        """Names a knob that this step has nothing to apply to."""
        causes = {
            "dp": recipe.replicas > self.rows and f"the batch has {self.rows} rows",
            "cp": recipe.cp > 1
            and recipe.cp > self.indices.sequence_length
            and "the data have no sequence of that length",
            "ep": recipe.ep > 1
            and recipe.ep > self.indices.expert_count
            and "the model has no layer with that many routed experts",
            "tp": recipe.tp > 1
            and not self.indices.inner
            and "the weights have no dim that tensor parallelism can split",
        }
        for knob, cause in causes.items():
            if cause:
                return f"cannot follow the recipe's {knob}={getattr(recipe, knob)}, as {cause}"
        return None

    def _rewrite(self, micro_batches: int, recompute: str, has_stages: bool) -> Function:
        """Folded steps of any number of stages share this, as only their blocks are dealt out."""
        stages = self.function.ranks if has_stages else 1
        function = split_in_time(self._clone(self.function, stages), micro_batches, 1)
        return replay(function, setting=recompute)

    def _make_planner(self, form: _Form) -> Planner:
        options = self.model.options.replace(recompute=form.recompute)
        if self.fold is None:
            graph = Graph(self._whole_step(form))
            infer_phases(graph)
            return Planner(graph, options, lambda: lowered_peak(graph), self.prices)
        step, stages = FoldedStep(self.fold), form.stages
        function = self._rewritten(form.micro_batches, form.recompute, stages > 1)
        function = self._clone(function, stages)
        if stages > 1:
            borders = self.blocks.between_layers(stages * form.chunks, form.balance)
            deal, names = self.blocks.deal(stages, borders)
            deferred = most_deferred(form.schedule, stages)
            PipelineRecord(form.schedule, names, deferred).store(function)
            step = FoldedStep(self.fold, (self.blocks, deal))
        graph = step.graph(function)
        infer_phases(graph)
        return FoldedPlanner(step, graph, options, self.prices)

    def _whole_step(self, form: _Form) -> Function:
        function = self._clone(self.function, form.stages)
        if form.stages > 1:
            shape = form.stages, form.schedule, self.prices
            function = cut_into_stages(function, *shape, chunks_a_stage=form.chunks)
        return replay(split_in_time(function, form.micro_batches, 1), setting=form.recompute)

    def price(self, recipe: Recipe) -> PricedRecipe:
        """`recipe` has been settled for the devices."""
        form = _Form(self.micro_batches(recipe), recipe.recompute or "none")
        if recipe.schedule:
            form = _Form(*form[:2], recipe.stages, recipe.schedule, recipe.chunks, recipe.balance)
        planner = self._planner(form)
        plan = follow(planner.descent, recipe)
        fits = plan.peak_bytes <= planner.memory_limit
        return PricedRecipe(recipe, planner, plan, planner.step_seconds(plan), fits)

    def layers_by_chunk(self, recipe: Recipe) -> list[int]:
        """Empty without a pipeline, or if the cuts fall inside layers."""
        if self.fold is None or recipe.stages == 1:
            return []
        borders = self.blocks.between_layers(recipe.stages * recipe.chunks, recipe.balance)
        return self.blocks.layers_by_chunk(borders)

    def finished(self, planner: Planner, plan: CandidatePlan) -> Pricing:
        """For a plan that the planner has placed."""
        planner.placed_graph.store()
        return Pricing(planner.placed_graph, planner.outcome(plan), self.model)
