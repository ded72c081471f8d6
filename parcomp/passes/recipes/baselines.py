"""The baselines of a plan: the best recipe of each family, and the best of all."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

from xdsl.dialects.builtin import ModuleOp

from parcomp.api.options import Options
from parcomp.ir.function import Function
from parcomp.ir.memory_record import is_rewritten
from parcomp.passes.folding.fold import KEPT, Fold
from parcomp.passes.folding.stage_search import hides_loops
from parcomp.passes.planning.cost_models import TimeModel
from parcomp.passes.planning.pricing import Pricing
from parcomp.passes.recipes.best import RecipeSearch
from parcomp.passes.recipes.pricer import PricedRecipe, RecipePricer
from parcomp.search import deadline
from parcomp.search.outcome import BEST_RECIPE, RecipeCost
from parcomp.search.timed.baselines import FAMILIES, cost_of
from parcomp.search.timed.improve import adjust

_NOTABLE_GAIN = 0.005
"""A recipe replaces a searched plan only if it promises this much, as lowering it takes time."""


def fold_for_recipes(function: Function, options: Options) -> Fold | None:
    """Even few layers are folded, as that is how a recipe's cuts fall between them."""
    fold = Fold.of(function, fewest_layers=len(KEPT))
    return None if fold is None or hides_loops(fold, options) else fold


def _unplace(function: Function) -> Function:
    """Takes out a plan and the pins."""
    for op in function.walk():
        for key in ("placement", "strategy", "layouts"):
            op.set_attribute(key, None)
    arguments = [replace(x, pin=None, layout=None) for x in function.arguments]
    function.annotate(arguments, function.results)
    return Function(function.module)


class Baselines:
    """Nothing is computed until someone asks."""

    def __init__(self, step: Function, model: TimeModel, fold: Fold | None = None) -> None:
        """`step` has no rewrites yet, and later passes may take its body but must not change it."""
        self._func, self._attributes = step.func, dict(step.module.attributes)
        self._model, self._fold = model, fold

    @cached_property
    def _search(self) -> RecipeSearch:
        if self._fold:
            return RecipeSearch(RecipePricer(self._fold.function, self._model, self._fold))
        func = self._func.clone() if self._func.parent else self._func
        step = _unplace(Function(ModuleOp([func], self._attributes)))
        fold = fold_for_recipes(step, self._model.options)
        return RecipeSearch(RecipePricer(step, self._model, fold))

    def faster_than(self, seconds: float) -> Pricing | None:
        """The best recipe as a plan, with what a short search gains on it, if it beats this."""
        best = None if deadline.has_passed() else self._search.best(to_beat=seconds)
        if best is None or not best.fits or best.seconds > seconds * (1 - _NOTABLE_GAIN):
            return None
        planner = best.planner
        improved = adjust(planner.descent, [best.plan], planner.recipe)
        placed = planner.place_within_limit(min(best.plan, improved, key=planner.step_seconds))
        pricing = placed and self._search.pricer.finished(planner, placed)
        self._search.revise(best, pricing.outcome.cost if pricing else None)
        return pricing if pricing and pricing.outcome.cost < seconds else None

    def _cost(self, priced: PricedRecipe) -> RecipeCost:
        pipeline = priced.planner.pipeline
        sent = pipeline.bytes_between_stages(priced.plan.placements) if pipeline else 0
        cost = cost_of(priced.recipe, priced.plan, priced.seconds, priced.fits, sent)
        return cost._replace(layers_by_chunk=self._search.pricer.layers_by_chunk(priced.recipe))

    def table(
        self, on_planned_step: Callable[[], dict[str, RecipeCost]], searches_forms: bool
    ) -> dict[str, RecipeCost]:
        """A plan without rewrites has priced each family on its own step already. Beside any other,
        each family gets its own best micro-batches, recomputation and stages."""
        table = {} if searches_forms else on_planned_step()
        fitting = (x.baseline.step_seconds for x in table.values() if x.baseline.fits)
        best = self._search.best(to_beat=min(fitting, default=math.inf))
        for name, family in FAMILIES.items() if searches_forms else ():
            if priced := self._search.best(family.has):
                table[name] = self._cost(priced)
        if len(table) < len(FAMILIES):  # Such as data parallelism with more devices than rows.
            table = on_planned_step() | table
        rivals = [*table.values(), *([self._cost(best)] if best else [])]
        winner = min(rivals, key=lambda cost: cost.sort_key)
        is_refused = bool(self._search.pricer.refusal(winner.recipe))
        return table | {BEST_RECIPE: winner._replace(leaves_devices_idle=is_refused)}

    def beside(self, pricing: Pricing) -> Pricing:
        outcome, searches_forms = pricing.outcome, is_rewritten(pricing.graph.function)
        if outcome.cut_short:
            return pricing  # The best recipe takes a search too, and half of one would flatter us.
        own = outcome.baselines
        outcome = replace(outcome, baselines=lambda: self.table(own, searches_forms))
        return pricing._replace(outcome=outcome)
