"""The outermost search for a step whose equal layers are folded.

All shapes of a pipeline are ranked by a forecast, and the best few get a joint search on the folded
step. Only the winner is rewritten, placed and measured in full.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

from parcomp.analysis.factor_groups import factor_groups
from parcomp.analysis.graph import Graph
from parcomp.analysis.liveness import memory_profile
from parcomp.analysis.strategies import divisors
from parcomp.api.options import AUTO, Options
from parcomp.errors import ParcompError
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
from parcomp.passes.planning.stage_search import FURTHER_GAIN, NOTABLE_GAIN, Rival, StageSearch
from parcomp.pipeline.record import INTERLEAVED, PipelineRecord, most_deferred
from parcomp.search import deadline
from parcomp.search.outcome import OutOfMemory
from parcomp.search.timed.baselines import expert_plans
from parcomp.support import progress

_FEWEST_OPS = 2500
_AMPLE_MEMORY = 0.5
"""A step that takes under this share of the limit, if split evenly, is seldom rewritten."""
_CHUNKS_A_STAGE = (2, 3, 4, 5, 6, 8)
"""Each further chunk shrinks the bubble less, and adds tasks and messages."""
_MOST_SHARING_HOSTS = 2
"""More micro-batches than hosts have examples shrink the bubble, but split ops across hosts."""
_MOST_SHAPES, _MOST_SHAPES_IF_MISLED = 3, 6
"""The forecast has misled if nothing fits, or if the best shape is notably slower than it said."""
_SHAPES_TO_GIVE_UP = 2
"""Once so many lose to the plan without stages, other forecasts are taken to err as theirs did."""
_FORECAST_ERROR = 0.03
"""How far the forecasts of two shapes may be from the ratio of their times."""
_NOTABLY_SLOWER = 1.05
_MISPRICED = 1.25
"""Folded, only what passes between neighbours is sent. A pipeline that takes this many times its
folded price sends much more, such as weights that its layers share."""
_HOPELESS = 1.4
"""A search seldom gains this ratio on the fastest of the recipes from which it starts."""
_MOST_UNEVEN = 1.15
"""Cuts are worked out only for shapes that would be within this ratio of the best if even."""


def search_for(function: Function, model: TimeModel) -> StageSearch:
    """The folded search where it can be had and saves time, and otherwise that of the whole."""
    fold = Fold.of(function) if _needs_many_trials(function, model) else None
    if fold is None or hides_loops(fold, model.options):
        return StageSearch(function, model)
    return FoldedStageSearch(function, model, fold)


def hides_loops(fold: Fold, options: Options) -> bool:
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
    limit = model.options.memory_limit or model.cluster.capacity
    is_ample = memory_profile(function).max() / function.ranks < _AMPLE_MEMORY * limit
    return model.options.stages != 1 or not is_ample


class FoldedStageSearch(StageSearch):
    fold: Fold

    def __init__(self, function: Function, model: TimeModel, fold: Fold) -> None:
        """The inherited methods see the folded step."""
        super().__init__(fold.function, model)
        self._whole, self.fold = function, fold
        self._searches: dict[Shape | None, JointSearch] = {}
        """That without stages has no shape."""
        self._finished: dict[JointSearch, Pricing | OutOfMemory] = {}

    def run(self, rival: Rival = lambda _: None) -> Pricing:
        asked = self.options.stages
        if isinstance(asked, int) and asked > 1:
            # A pin counts the devices of a stage, and a forecast knows nothing of it.
            if not self._may_choose_stages() or not self._shapes_to_rank:
                return self._search_whole()
            self._explore_shapes()
        elif asked == 1 or not self._may_choose_stages():
            self._explore_without_stages()
        else:
            self._choose_stages()
        # Unfolding takes long, so the rival is asked first.
        promises = (search.promise for search in self._searches.values())
        promised = min((seconds for excess, seconds in promises if not excess), default=math.inf)
        if promised < math.inf and (faster := rival(promised)):
            return faster
        self._finish_promising()
        if not self.plans:
            self._finish_last_resorts()
        best = self._best_or_refusal()
        winner = next(search for search, plan in self._finished.items() if plan is best)
        plans = [best._replace(outcome=replace(best.outcome, promised=winner.finished_seconds))]
        is_mispriced = best.outcome.cost > _MISPRICED * winner.finished_seconds
        if is_mispriced and winner.function.stages > 1 and not deadline.has_passed():
            with contextlib.suppress(OutOfMemory):
                plans.append(self._search_whole())
        return min(plans, key=self._seconds)

    def _search_whole(self) -> Pricing:
        return StageSearch(self._whole, self.model).run()

    @staticmethod
    def _promise(search: JointSearch) -> tuple[float, float]:
        excess, seconds = search.promise
        return excess, seconds * (1 + FURTHER_GAIN * (search.function.stages > 1))

    @property
    def _best_seconds(self) -> float:
        promises = map(self._promise, self._searches.values())
        return min((seconds for excess, seconds in promises if not excess), default=math.inf)

    @property
    def _is_out_of_time(self) -> bool:
        return self._best_seconds < math.inf and deadline.has_passed()

    def _explore_without_stages(self) -> JointSearch:
        function = Function(cloned(self.function.module))
        search = JointSearch(function, self.model, self._prices, FoldedStep(self.fold))
        search.explore()
        self._searches[None] = search
        return search

    def _choose_stages(self) -> None:
        """Plans without stages first, unless even the recipes that ignore memory are far behind."""
        recipe = self._fastest_recipe() if self._ranked_shapes else 0
        if recipe and recipe > _HOPELESS * self._ranked_shapes[0][0]:
            self._explore_shapes()
            if recipe <= _HOPELESS * self._best_seconds and not self._is_out_of_time:
                self._explore_without_stages()
            return
        search = self._explore_without_stages()
        if search.least_seconds < self._best_seconds * (1 - NOTABLE_GAIN):
            self._explore_shapes()

    def _fastest_recipe(self) -> float:
        step = FoldedStep(self.fold)
        planner = FoldedPlanner(step, step.graph(self.function), self.options, self._prices)
        return min(expert.plan.seconds for expert in expert_plans(planner.descent))

    @cached_property
    def _blocks(self) -> Blocks:
        return Blocks(self.fold, self._prices)

    @cached_property
    def _forecast(self) -> Forecast:
        return Forecast(self.fold, self._blocks, self._rows, self.options, self._prices)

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
    def _shapes_to_rank(self) -> list[Shape]:
        """With `auto`, none if the weights and their state alone are too large."""
        is_ruled_out = self.options.stages == AUTO and not self._state_fits(self._whole)
        return [] if is_ruled_out else list(self._all_shapes())

    @cached_property
    def _ranked_shapes(self) -> list[tuple[float, Shape]]:
        """With their forecasts. Of shapes that differ only in their chunks, the best is there."""
        guesses = {shape: self._forecast.of(shape) for shape in self._shapes_to_rank}
        if_even = {shape: x.seconds for shape, x in guesses.items() if not x.is_too_large}
        for schedule in {x.schedule for x in guesses} - {x.schedule for x in if_even}:
            # The search may yet fit one, by gathering weights in every trip.
            leanest = min((x for x in guesses if x.schedule == schedule), key=self._leanness)
            if_even[leanest] = guesses[leanest].seconds
        best: dict[Shape, tuple[float, Shape]] = {}
        least = math.inf
        for seconds, shape in sorted((seconds, shape) for shape, seconds in if_even.items()):
            if seconds > _MOST_UNEVEN * least and len(best) >= _MOST_SHAPES_IF_MISLED:
                break
            key = shape._replace(chunks=1)
            if key not in best or seconds < best[key][0]:
                guess = self._forecast.of(shape, self._unevenness(shape)).seconds, shape
                best[key], least = min(best.get(key, guess), guess), min(least, guess[0])
        return sorted(best.values())

    def _borders(self, shape: Shape) -> list[int]:
        return self._blocks.even_borders(shape.stages * shape.chunks)

    def _unevenness(self, shape: Shape) -> float:
        has_spare = shape.micro_batches > shape.stages
        return self._blocks.unevenness(shape.stages, self._borders(shape), has_spare)

    @staticmethod
    def _leanness(shape: Shape) -> tuple[int, int, float]:
        return -shape.micro_batches, shape.chunks, -shape.bubble

    def _explore_shapes(self) -> None:
        """Goes down the ranking while a forecast may win. A shape that is slower than its forecast
        says nothing of the others, and each schedule that may win is tried."""
        least_ratio, is_misled = 1.0, True
        schedules: list[str] = []
        ratios: list[float] = []
        for forecast, shape in self._ranked_shapes:
            best = self._best_seconds
            if forecast * least_ratio * (1 + FURTHER_GAIN) * (1 - _FORECAST_ERROR) > best:
                return
            is_behind = len(ratios) >= _SHAPES_TO_GIVE_UP and self._is_best_without_stages()
            if is_behind and forecast * min(ratios) > best:
                return
            most = _MOST_SHAPES_IF_MISLED if is_misled else _MOST_SHAPES
            if len(schedules) >= most and shape.schedule in schedules:
                continue
            if self._is_out_of_time:
                return
            schedules.append(shape.schedule)
            with self._skipping_unusable():
                excess, seconds = self._explore_shape(shape).promise
                if not excess:
                    ratios.append(seconds / forecast)
                    least_ratio = min(1.0, *ratios)
                if self._best_seconds < best:
                    is_misled = seconds > _NOTABLY_SLOWER * forecast

    def _is_best_without_stages(self) -> bool:
        return min(self._searches.values(), key=self._promise) is self._searches.get(None)

    def _skipping_unusable(self) -> contextlib.AbstractContextManager[None]:
        """Stages that nobody asked for are passed over if the step cannot take them."""
        is_chosen = self.options.stages == AUTO
        return contextlib.suppress(ParcompError) if is_chosen else contextlib.nullcontext()

    def _explore_shape(self, shape: Shape) -> JointSearch:
        progress.doing(f"{shape.stages} stages, {shape.schedule}")
        deal, names = self._blocks.deal(shape.stages, self._borders(shape))
        function = Function(cloned(self.function.module))
        function.set("dist.stages", shape.stages)
        deferred = most_deferred(shape.schedule, shape.stages)
        PipelineRecord(shape.schedule, names, deferred).store(function)
        step = FoldedStep(self.fold, (self._blocks, deal))
        search = JointSearch(function, self._model_for(shape), self._prices, step)
        search.explore(reserved=self._forecast.of(shape).reserved)
        self._searches[shape] = search
        return search

    def _unfold(self, search: JointSearch) -> None:
        has_stages = search.function.stages > 1
        with self._skipping_unusable() if has_stages else contextlib.nullcontext():
            try:
                self.plans.append(plan := search.finish())
                self._finished[search] = plan
            except OutOfMemory as refusal:
                self._finished[search] = refusal

    def _finish_promising(self) -> None:
        """Unfolds the most promising search, and the next ones only if that disappoints."""
        for search in sorted(self._searches.values(), key=self._promise):
            excess, seconds = self._promise(search)
            placed = (x for x, plan in self._finished.items() if isinstance(plan, Pricing))
            fastest = min((each.finished_seconds for each in placed), default=math.inf)
            if (excess and self._finished) or seconds > (1 - _FORECAST_ERROR) * fastest:
                return
            self._unfold(search)

    def _finish_last_resorts(self) -> None:
        """The step without stages and the leanest shape, as far as the options allow them. Only
        these may refuse: they are tried under any limit, so the size that they name is accepted."""
        asked = self.options.stages
        resorts: list[Shape | None] = [None] if asked in (1, AUTO) else []
        if asked != 1 and self._may_choose_stages() and self._shapes_to_rank:
            leanest = min(self._shapes_to_rank, key=self._leanness)
            resorts.append(leanest)
            if leanest not in self._searches:
                with self._skipping_unusable():
                    self._explore_shape(leanest)
        if None in resorts and None not in self._searches:
            self._explore_without_stages()
        for search in filter(None, map(self._searches.get, resorts)):
            if search not in self._finished:
                self._unfold(search)
            if isinstance(refusal := self._finished.get(search), OutOfMemory):
                self.refusals.append(refusal)
