"""The outermost search for a step whose equal layers are folded.

All shapes of a pipeline are ranked by a forecast, and the best few get a joint search on the folded
step. Only the winner is rewritten, placed and measured in full.
"""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

from parcomp.analysis.factor_groups import factor_groups
from parcomp.analysis.graph import Graph
from parcomp.analysis.liveness import memory_profile
from parcomp.analysis.strategies import divisors
from parcomp.api.options import AUTO, Options
from parcomp.ir.function import Function
from parcomp.ir.rewriting import cloned
from parcomp.passes.folding.blocks import Blocks
from parcomp.passes.folding.fold import KEPT, Fold
from parcomp.passes.folding.forecast import Forecast
from parcomp.passes.folding.planner import FoldedPlanner, FoldedStep
from parcomp.passes.memory.split_batch import batch_size, batch_split, suits_micro_batches
from parcomp.passes.planning.cost_models import TimeModel
from parcomp.passes.planning.joint_search import JointSearch
from parcomp.passes.planning.pricing import Pricing
from parcomp.passes.planning.shapes import Shape
from parcomp.passes.planning.stage_search import FURTHER_GAIN, NOTABLE_GAIN, StageSearch
from parcomp.pipeline.record import INTERLEAVED, PipelineRecord, most_deferred
from parcomp.search.outcome import Baseline, OutOfMemory, best_baselines
from parcomp.search.timed.baselines import expert_plans
from parcomp.support import progress

_FEWEST_OPS = 2500
_AMPLE_MEMORY = 0.5
"""A step that takes under this share of the limit, if split evenly, is seldom rewritten."""
_CHUNKS_A_STAGE = (2, 3, 4, 5, 6, 8)
"""Each further chunk shrinks the bubble less, and adds tasks and messages."""
_MOST_SHARING_HOSTS = 2
"""More micro-batches than hosts have examples shrink the bubble, but split ops across hosts."""
_MOST_SHAPES, _MOST_SHAPES_UNTIL_ONE_FITS = 3, 6
_FORECAST_ERROR = 0.03
"""How far the forecasts of two shapes may be from the ratio of their times."""
_HOPELESS = 1.4
"""A search seldom gains this ratio on the fastest of the recipes from which it starts."""
_MOST_UNEVEN = 1.15
"""Cuts are worked out only for shapes that would be within this ratio of the best if even."""


def search_for(function: Function, model: TimeModel) -> StageSearch:
    """The folded search where it can be had and saves time, and otherwise that of the whole."""
    fold = Fold.of(function) if _needs_many_trials(function, model) else None
    if fold is None or _hides_loops(fold, model.options):
        return StageSearch(function, model)
    return FoldedStageSearch(function, model, fold)


def _hides_loops(fold: Fold, options: Options) -> bool:
    """If each layer needs the whole batch, as with a batch norm, micro-batches take loops for each.
    Three layers then tell little of the cost, unless they already rule micro-batches out."""
    graph = Graph(Function(cloned(fold.function.module)))
    if options.micro_batches == 1 or batch_size(graph, factor_groups(graph)) < 2:
        return False
    if batch_split(graph.function, 2).loop_count <= len(KEPT):
        return False
    return options.micro_batches != AUTO or suits_micro_batches(fold.function)


def _needs_many_trials(function: Function, model: TimeModel) -> bool:
    """One trial is as quick on the whole step, where each layer may also differ."""
    if len(function.ops) < _FEWEST_OPS:
        return False
    limit = model.options.memory_limit or model.cluster.memory
    is_ample = memory_profile(function).max() / function.ranks < _AMPLE_MEMORY * limit
    return model.options.stages != 1 or not is_ample


class FoldedStageSearch(StageSearch):
    def __init__(self, function: Function, model: TimeModel, fold: Fold) -> None:
        """The inherited methods see the folded step."""
        super().__init__(fold.function, model)
        self._whole, self._fold = function, fold
        self._searches: list[JointSearch] = []

    def run(self) -> Pricing:
        asked = self.options.stages
        if isinstance(asked, int) and asked > 1:
            # A pin counts the devices of a stage, and a forecast knows nothing of it.
            if not self._may_choose_stages() or not self._ranked_shapes:
                return StageSearch(self._whole, self.model).run()
            self._explore_shapes()
        elif asked == 1 or not self._may_choose_stages():
            self._explore_without_stages()
        else:
            self._choose_stages()
        return self._finish_best()

    @staticmethod
    def _promise(search: JointSearch) -> tuple[float, float]:
        excess, seconds = search.promise
        return excess, seconds * (1 + FURTHER_GAIN * (search.function.stages > 1))

    @property
    def _best_seconds(self) -> float:
        promises = map(self._promise, self._searches)
        return min((seconds for excess, seconds in promises if not excess), default=math.inf)

    def _explore_without_stages(self) -> JointSearch:
        function = Function(cloned(self.function.module))
        search = JointSearch(function, self.model, self._prices, FoldedStep(self._fold))
        search.explore()
        self._searches.append(search)
        return search

    def _choose_stages(self) -> None:
        """Plans without stages first, unless even the recipes that ignore memory are far behind."""
        recipe = self._fastest_recipe() if self._ranked_shapes else 0
        if recipe and recipe > _HOPELESS * self._ranked_shapes[0][0]:
            self._explore_shapes()
            if recipe <= _HOPELESS * self._best_seconds:
                self._explore_without_stages()
            return
        search = self._explore_without_stages()
        if search.least_seconds < self._best_seconds * (1 - NOTABLE_GAIN):
            self._explore_shapes()

    def _fastest_recipe(self) -> float:
        step = FoldedStep(self._fold)
        planner = FoldedPlanner(step, step.graph(self.function), self.options, self._prices)
        return min(expert.plan.seconds for expert in expert_plans(planner.descent))

    @cached_property
    def _blocks(self) -> Blocks:
        return Blocks(self._fold, self._prices)

    @cached_property
    def _forecast(self) -> Forecast:
        return Forecast(self._fold, self._blocks, self._rows, self.options, self._prices)

    def _all_shapes(self) -> Iterator[Shape]:
        ranks, host = self.function.ranks, self.model.cluster.links[0].size
        counts = [count for count in divisors(ranks)[1:] if ranks // count % host == 0]
        for stages in [self.options.stages] if isinstance(self.options.stages, int) else counts:
            for schedule in self._schedules(1):
                for chunks in _CHUNKS_A_STAGE if schedule == INTERLEAVED else (1,):
                    if stages * chunks <= len(self._blocks.sequence):
                        for count in self._counts(stages, _MOST_SHARING_HOSTS):
                            yield Shape(stages, schedule, count, chunks)

    @cached_property
    def _ranked_shapes(self) -> list[tuple[float, Shape]]:
        """With their forecasts. Each number of stages and of micro-batches is there once."""
        if not (shapes := list(self._all_shapes())):
            return []
        if_even = {shape: self._forecast.of(shape).seconds for shape in shapes}
        if (least := min(if_even.values())) == math.inf:
            # The search may yet fit one, by gathering weights in every trip.
            return [(least, min(shapes, key=self._leanness))] if self.options.stages != AUTO else []
        best: dict[tuple[int, int], tuple[float, Shape]] = {}
        for shape in sorted(shapes, key=if_even.__getitem__):
            if if_even[shape] > _MOST_UNEVEN * least and len(best) >= _MOST_SHAPES_UNTIL_ONE_FITS:
                break
            key = shape.stages, shape.micro_batches
            if key not in best or if_even[shape] < best[key][0]:
                guess = self._forecast.of(shape, self._blocks.unevenness(shape)).seconds, shape
                best[key] = min(best.get(key, guess), guess)
        return sorted(best.values())

    @staticmethod
    def _leanness(shape: Shape) -> tuple[int, int, float]:
        return -shape.micro_batches, shape.chunks, -shape.bubble

    def _explore_shapes(self) -> None:
        """Goes down the ranking while a forecast, corrected by the searches so far, may win."""
        corrections: list[float] = []
        for tried, (forecast, shape) in enumerate(self._ranked_shapes):
            best = self._best_seconds
            most = _MOST_SHAPES if best < math.inf else _MOST_SHAPES_UNTIL_ONE_FITS
            if tried >= most or (best < math.inf and time.monotonic() > self.deadline):
                return
            if forecast * min(corrections, default=1) * (1 - _FORECAST_ERROR) > best:
                return
            excess, seconds = self._promise(self._explore_shape(shape))
            if not excess:
                corrections.append(seconds / forecast)

    def _explore_shape(self, shape: Shape) -> JointSearch:
        progress.doing(f"{shape.stages} stages, {shape.schedule}")
        deal, names = self._blocks.deal(shape.stages, shape.chunks)
        function = Function(cloned(self.function.module))
        function.set("dist.stages", shape.stages)
        deferred = most_deferred(shape.schedule, shape.stages)
        PipelineRecord(shape.schedule, names, deferred).store(function)
        step = FoldedStep(self._fold, (self._blocks, deal))
        search = JointSearch(function, TimeModel(self._options_for(shape)), self._prices, step)
        search.explore(reserved=self._forecast.of(shape).reserved)
        self._searches.append(search)
        return search

    def _finish_best(self) -> Pricing:
        """Unfolds the most promising search, and the next ones only if that disappoints."""
        finished: dict[int, JointSearch] = {}  # The search behind each of `plans`.
        for search in sorted(self._searches, key=self._promise):
            excess, seconds = self._promise(search)
            fastest = min((each.finished_seconds for each in finished.values()), default=0)
            if finished and (excess or seconds > (1 - _FORECAST_ERROR) * fastest):
                break
            if self.refusals and excess:
                break
            try:
                self.plans.append(plan := search.finish())
            except OutOfMemory as refusal:
                self.refusals.append(refusal)
                continue
            finished[id(plan)] = search
        has_skipped = all(search.function.stages > 1 for search in self._searches)
        if not finished and has_skipped and self.options.stages == AUTO:
            self._searches.clear()
            self._explore_without_stages()
            return self._finish_best()
        best = self._best_or_refusal()
        winner = finished[id(best)]
        correction = best.outcome.cost / winner.finished_seconds

        def baselines() -> dict[str, Baseline]:
            """Their times are those of folded steps, and are corrected as the plan's was."""
            table = best_baselines([each.baselines() for each in self._searches if each.trials])
            return {
                name: each._replace(step_seconds=each.step_seconds * correction)
                for name, each in winner.fair_baselines(table).items()
            }

        outcome = best.outcome
        if any(search.trials for search in self._searches):
            outcome = replace(outcome, baselines=baselines)
        return Pricing(best.graph, outcome, self.model)
