"""The passes that give every op a placement. Each keeps the pins, and prices its plan."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

from parcomp.analysis.graph import Graph
from parcomp.analysis.propagation import edges_of, propagate
from parcomp.api import plan_file, plan_format
from parcomp.api.options import AUTO, FIELDS, Options, asks_for_rewrites, given
from parcomp.cost.prices import Prices
from parcomp.dialects.nn.elementwise import Elementwise
from parcomp.errors import ParcompError
from parcomp.ir.function import Function
from parcomp.ir.memory_record import RECOMPUTE, Rewrites
from parcomp.ir.rewriting import cloned
from parcomp.passes.base import Pass
from parcomp.passes.folding.stage_search import search_for
from parcomp.passes.memory.recompute import has_marks
from parcomp.passes.memory.rewrites import replay, split_in_time
from parcomp.passes.planning.bound import with_bound
from parcomp.passes.planning.cost_models import CostModel, TimeModel, cost_model_of
from parcomp.passes.planning.pricing import Pricing, complete, record
from parcomp.passes.planning.stage_search import has_pins
from parcomp.passes.planning.stages import cut_into_stages
from parcomp.passes.recipes.baselines import Baselines, fold_for_recipes
from parcomp.passes.recipes.pricer import RecipePricer
from parcomp.passes.settings import module_options
from parcomp.pipeline.record import ONE_F_ONE_B
from parcomp.search.deadline import searching
from parcomp.search.random_plan import place_randomly
from parcomp.sharding.rule import RESULT
from parcomp.support.units import show_bytes

_NOTABLE_BYTES, _NOTABLE_SHARE = 1 << 10, 0.01
"""An op that cannot be split is not worth a warning below these, the share being of an argument."""


def _warn_of_unsplittable(graph: Graph) -> None:
    largest_argument = max((graph.spec(node).nbytes for node in range(graph.first_op)), default=0)
    notable = max(_NOTABLE_BYTES, _NOTABLE_SHARE * largest_argument)

    def is_stuck(signature: Any) -> bool:
        largest = max(spec.nbytes for spec in (*signature.operands, signature.spec))
        return largest >= notable and math.prod(f.size for f in signature.rule.factors) < 2

    verdicts = {
        signature: is_stuck(signature)
        for signature in {graph.signatures[n] for n in graph.computed}
    }
    if graph.devices > 1 and (
        stuck := [n for n in graph.computed if verdicts[graph.signatures[n]]]
    ):
        names = ", ".join(f"{graph.name(n)} ({graph.op(n).name})" for n in stuck[:3])
        held = sum(spec.nbytes for n in stuck for spec in graph.signatures[n].operands)
        graph.warn(
            f"no split fits {names}{', ...' * (len(stuck) > 3)}, so each of the {graph.devices} "
            f"devices repeats that work, replicated, "
            f"and must get all {show_bytes(held)} of operands",
        )


def _warn_of_classic_options(graph: Graph, options: Options) -> None:
    """A module may carry such options for when it is planned by the classic model."""
    own = module_options(graph.function)
    for name, value in given(options).items():
        if FIELDS[name].metadata["group"] == "classic cost model" and own.get(name) != value:
            fix = "give memory_limit" if name == "device_memory_capacity" else "leave it out"
            graph.warn(f"the time cost model ignores {name}; {fix}, or use the cost model classic")


@dataclass(frozen=True)
class StrategyPass(Pass):
    """Plans the function. A subclass may plan several rewritten clones, and `keep` the best."""

    options: Options
    """Resolved for the module. They choose the cost model and tune its search."""

    searches: ClassVar[bool] = False

    @cached_property
    def model(self) -> CostModel:
        return cost_model_of(self.options)

    def prerequisites(self) -> Sequence[Pass]:
        return self.model.prerequisites()

    def place(self, graph: Graph) -> None:
        """Decides what this pass decides before the cost model has its say."""

    def plan(self, function: Function) -> Pricing:
        """Places every op of the function, which may be a clone, and prices that."""
        self.model.lowering().store(function)
        graph = Graph(function)
        self.place(graph)
        return complete(graph, self.model, self.searches)

    def keep(self, function: Function, pricing: Pricing) -> None:
        """Makes a plan the module's. The plan of a clone brings the clone's body along."""
        planned = pricing.graph.function
        _warn_of_unsplittable(pricing.graph)
        if pricing.outcome.cut_short:
            pricing.graph.warn(pricing.outcome.cut_short)
        if planned.stages == 1 and any("chunk" in op.attributes for op in planned.ops):
            pricing.graph.warn(
                "its ops have chunks, but the plan has no stages; set the option stages"
            )
        if planned.stages == 1 and self.options.schedule != AUTO:
            pricing.graph.warn(
                f"the plan has no stages, so it ignores the schedule {self.options.schedule}; "
                "give a number of stages to insist on a pipeline"
            )
        if self.options.recipe and not pricing.outcome.recipe:
            pricing.graph.warn(f"{self.name} ignores the recipe's layout; use follow-recipe")
        if isinstance(self.model, TimeModel):
            _warn_of_classic_options(pricing.graph, self.options)
            pricing = with_bound(pricing, function if self.searches else None)
        if planned.module is not function.module:
            function.take_body(planned)
            function.module.attributes.update(planned.module.attributes)
            planned.module = function.module
        record(function, pricing)

    def with_stages(self, function: Function, cuts: Sequence[str] = ()) -> Function:
        stages, schedule, cluster = self.options.stages, self.options.schedule, self.model.cluster
        if not isinstance(stages, int) or stages == 1 or cluster is None:
            return function
        schedule = ONE_F_ONE_B if schedule == AUTO else schedule
        return cut_into_stages(function, stages, schedule, Prices(cluster), cuts)

    def rewritten(self, function: Function) -> Function:
        """The function with the stages, micro-batches and recomputation that were asked for."""
        if not self.model.plans_whole_step:
            return function
        function, count = self.with_stages(function), self.options.micro_batches
        function = split_in_time(function, count if isinstance(count, int) else 1, loss_parts=1)
        return replay(function, setting=self.options.recompute)

    def transform(self, function: Function) -> None:
        if not isinstance(self.model, TimeModel):
            self.keep(function, self.plan(self.rewritten(function)))
            return
        may_change = asks_for_rewrites(self.options) or has_marks(function)
        step = Function(cloned(function.module)) if may_change else function
        baselines, function = Baselines(step, self.model), self.rewritten(function)
        self.keep(function, baselines.beside(self.plan(function)))


@dataclass(frozen=True)
class SearchStrategiesPass(StrategyPass):
    """Finds the cheapest plan that keeps the pins and fits in memory (mode `auto`).

    Under the time model it also chooses `stages`, `schedule`, `micro_batches` and `recompute`
    where those are `auto`.
    """

    name = "search-strategies"
    searches = True

    def transform(self, function: Function) -> None:
        if not isinstance(self.model, TimeModel):
            super().transform(function)
            return
        self.model.lowering().store(function)
        is_free = not has_pins(function)
        with searching(self.options.time_limit) as deadline:
            search = search_for(function, self.model)
            baselines = Baselines(function, self.model, search.fold if is_free else None)
            pricing = search.run(baselines.faster_than) if is_free else search.run()
        outcome = replace(pricing.outcome, cut_short=deadline.cut_short)
        self.keep(function, baselines.beside(pricing._replace(outcome=outcome)))


@dataclass(frozen=True)
class FollowRecipePass(StrategyPass):
    """Plans the layout `recipe`, as Megatron-LM or torchtitan would run it."""

    name = "follow-recipe"

    def transform(self, function: Function) -> None:
        recipe, model = self.options.recipe, self.model
        if recipe is None or not isinstance(model, TimeModel):
            raise ParcompError(
                "follow-recipe needs a recipe; give it as follow-recipe{recipe=dp=8}"
            )
        if has_pins(function):
            message = "a recipe decides every placement, and this model has pins"
            raise ParcompError(f"{message}; leave out the pins or the recipe", function.place)
        model.lowering().store(function)
        pricer = RecipePricer(function, model, fold_for_recipes(function, self.options))
        if refusal := pricer.refusal(recipe):
            raise ParcompError(f"{refusal}; lower it", function.place)
        _, planner, plan, *_ = pricer.price(recipe)
        planner.place_and_check(plan)
        pricing = pricer.finished(planner, plan)
        if recipe.sp and recipe.tp > 1 and not pricer.indices.sequence:
            pricing.graph.warn("the data have no sequence, so the recipe's sp does nothing")
        pricing = pricing._replace(outcome=replace(pricing.outcome, recipe=recipe))
        self.keep(function, Baselines(function, model, pricer.fold).beside(pricing))


@dataclass(frozen=True)
class DefaultStrategiesPass(StrategyPass):
    """Splits each op that has no pin by batch (modes `semi-auto` and `data-parallel`)."""

    name = "default-strategies"

    def place(self, graph: Graph) -> None:
        batches = {
            argument.name: graph.spec(node).shape[0]
            for node, argument in enumerate(graph.arguments)
            if argument.role == "batch" and graph.spec(node).shape
        }
        for name, rows in batches.items():
            if self.options.mode == "data-parallel" and rows == 1 < graph.devices:
                raise ParcompError(
                    f"the batch {name!r} has one row, which {graph.devices} devices cannot share; "
                    "use a larger batch, or the mode auto",
                    graph.function.place,
                )
        self.model.split_by_batch(graph, batches.values())


@dataclass(frozen=True)
class PropagateStrategiesPass(StrategyPass):
    """Spreads the pins' splits along shared factors, nearest pin first (mode `propagate`).

    The split of the batch spreads afterwards. An op that no split reaches is replicated.
    """

    name = "propagate-strategies"

    def place(self, graph: Graph) -> None:
        pins = list(graph.placements)
        wanted = [
            (graph.leaders[n], graph.slots[n], result.pin)
            for n, result in zip(graph.outputs, graph.results)
            if result.pin
        ]
        for node, argument in enumerate(graph.arguments):
            if pins[node] and not argument.pin:
                pins[node] = None
                wanted.append((node, RESULT, graph.layout(node)))
        spread = propagate(graph.signatures, edges_of(graph), pins, wanted, graph.devices)
        for node in graph.computed:
            graph.placements[node] = spread[node]


@dataclass(frozen=True)
class RandomStrategiesPass(StrategyPass):
    """Gives each op and argument that has no pin a random legal placement, from `random_plan`."""

    name = "random-strategies"

    def place(self, graph: Graph) -> None:
        place_randomly(graph, self.options.random_plan or 0, self.options.plain_boundaries)


@dataclass(frozen=True)
class LoadPlanPass(StrategyPass):
    """Takes the placements from the plan file `plan`."""

    name = "load-plan"

    def rewritten(self, function: Function) -> Function:
        if not self.options.plan or not self.model.plans_whole_step:
            return function
        stored = plan_format.read(self.options.plan)
        if stored.version == 1:
            # Its ops are placed first. The model's own marks are replayed before `shard`.
            function.set(RECOMPUTE, "none")
            return function
        if Rewrites.of(function).recomputed:
            return function
        try:
            function = self.with_stages(function, stored.cuts)
            function = split_in_time(function, stored.micro_batches, stored.loss_parts)
            function = replay(function, stored.recomputed)
        except ParcompError as error:
            message = f"this plan is for another model ({error.message})"
            raise ParcompError(message, self.options.plan) from None
        if stored.recompute != AUTO:
            function.set(RECOMPUTE, stored.recompute)
        return function

    def place(self, graph: Graph) -> None:
        plan_file.place(graph, self.options)


@dataclass(frozen=True)
class ElementwiseFollowPass(Pass):
    """Marks each elementwise op of one operand `follows`.

    The classic search then splits it just as its uses need it, so a weight's cast is split as
    its matmul reads it.
    """

    name = "elementwise-follow"

    def transform(self, function: Function) -> None:
        for op in function.walk():
            if isinstance(op, Elementwise) and len(op.inputs) == 1:
                op.set_attribute("follows", True)
