"""The outermost search: the number of stages, the schedule, and the micro-batches that fill it.

Each *shape* of a pipeline gets a joint search of its own. Those take seconds, so a shape is tried
only if its work and its bubble alone leave room for a gain.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from functools import cached_property

from parcomp.analysis.factor_groups import factor_groups
from parcomp.analysis.graph import Graph
from parcomp.analysis.strategies import divisors
from parcomp.api.options import AUTO
from parcomp.cost.prices import Prices
from parcomp.errors import ParcompError
from parcomp.ir.function import Function
from parcomp.ir.memory_record import MICRO_BATCHES, is_rewritten
from parcomp.ir.rewriting import cloned
from parcomp.passes.folding.fold import Fold
from parcomp.passes.memory.split_batch import batch_size, micro_batch_counts, suits_micro_batches
from parcomp.passes.planning.cost_models import TimeModel
from parcomp.passes.planning.joint_search import JointSearch
from parcomp.passes.planning.pricing import Pricing
from parcomp.passes.planning.shapes import WEIGHT_AND_GRADIENT, Shape
from parcomp.passes.planning.stages import cut_into_stages
from parcomp.pipeline import cuts
from parcomp.pipeline.chunks import marked_chunks
from parcomp.pipeline.record import INTERLEAVED, ONE_F_ONE_B, ZERO_BUBBLE, chunks_a_stage
from parcomp.search import deadline
from parcomp.search.outcome import OutOfMemory
from parcomp.support import progress

_BY_BUBBLE = (ZERO_BUBBLE, INTERLEAVED, ONE_F_ONE_B)
NOTABLE_GAIN = 0.1
"""Stages that were not asked for are searched only if the bound leaves this share to gain."""
FURTHER_GAIN = 0.02
"""The same for one more shape, and what stages must gain to be chosen."""
_SMALL_BUBBLE = 0.03
_MOST_SHAPES, _MOST_SHAPES_IF_SMALL, _SMALL_STEP_OPS = 3, 6, 1000
_HELD_FOR_A_STEP = 0.5
"""A stage's weights and gradients, split over one host, should take at most this share of the
memory. Then they cross between hosts once a step, which is what stages are for."""


Rival = Callable[[float], Pricing | None]
"""Gives a plan from elsewhere that takes less than so many seconds, if it has one."""


def _shape(stages: int, schedule: str, micro_batches: int) -> Shape:
    return Shape(stages, schedule, micro_batches, chunks_a_stage(schedule))


def _bytes_of(function: Function, *roles: str) -> int:
    pairs = zip(function.arguments, function.input_specs)
    return sum(spec.nbytes for argument, spec in pairs if argument.role in roles)


def has_pins(function: Function) -> bool:
    pinned = function.having("placement", "strategy")
    return (
        any(argument.pin for argument in function.arguments)
        or any(result.pin for result in function.results)
        or any(op.placement or op.attribute("strategy") for op in pinned)
    )


class StageSearch:
    fold: Fold | None = None
    """That on which it searches."""

    def __init__(self, function: Function, model: TimeModel) -> None:
        self.function, self.model, self.options = function, model, model.options
        self.limit = self.options.memory_limit or model.cluster.capacity
        self.plans: list[Pricing] = []
        self.refusals: list[OutOfMemory] = []
        self.least_seconds = 0.0
        """The step's work, split evenly over all devices."""
        self._prices = Prices(model.cluster, self.options.fusion_bytes)
        self._tried: dict[Shape, Pricing | None] = {}

    def run(self, rival: Rival = lambda _: None) -> Pricing:
        pricing = self._run()
        # A search without rewrites has started from the recipes, so none of them is faster.
        return (is_rewritten(pricing.graph.function) and rival(pricing.outcome.cost)) or pricing

    def _run(self) -> Pricing:
        asked = self.options.stages
        if asked == 1 or (asked == AUTO and not self._may_choose_stages()):
            return self._joint_search(self.function, self.model).finish()
        if isinstance(asked, int):
            self._explore(asked)
        else:
            self._search(Function(cloned(self.function.module)), self.model)
            self._choose_stages()
        return self._best_or_refusal()

    def _may_choose_stages(self) -> bool:
        """A pin counts all devices, so it would not fit a stage."""
        function = self.function
        return function.ranks > 1 and not has_pins(function) and self.options.rank is None

    def _joint_search(self, function: Function, model: TimeModel) -> JointSearch:
        search = JointSearch(function, model, self._prices)
        search.explore()
        return search

    def _search(self, function: Function, model: TimeModel) -> Pricing | None:
        search = self._joint_search(function, model)
        try:
            self.plans.append(search.finish())
        except OutOfMemory as refusal:
            self.refusals.append(refusal)
            return None
        finally:
            if search.least_seconds < math.inf:
                self.least_seconds = search.least_seconds / function.stages
        return self.plans[-1]

    @staticmethod
    def _seconds(plan: Pricing) -> float:
        return plan.outcome.cost * (1 + FURTHER_GAIN * (plan.graph.function.stages > 1))

    @property
    def _best(self) -> Pricing | None:
        return min(self.plans, key=self._seconds, default=None)

    def _best_or_refusal(self) -> Pricing:
        if best := self._best:
            return best
        nearest = min(self.refusals, key=lambda refusal: refusal.needed)
        nearest.advise_for(self.options)
        raise nearest

    def _could_gain(self, bubble: float, gain: float) -> bool:
        best = self._best
        return best is None or self.least_seconds * (1 + bubble) < best.outcome.cost * (1 - gain)

    @cached_property
    def _rows(self) -> int:
        """Those that micro-batches may share out."""
        graph = Graph(self.function)
        rows = batch_size(graph, factor_groups(graph))
        return rows if rows > 1 and suits_micro_batches(self.function) else 1

    def _state_fits(self, function: Function) -> bool:
        return _bytes_of(function, "parameter", "state") / function.ranks <= self.limit

    def _choose_stages(self) -> None:
        """Starts where an expert would, and doubles the stages while that helps."""
        function, host = self.function, self.model.cluster.links[0].size
        if not self._state_fits(function) or not self._could_gain(0, NOTABLE_GAIN):
            return
        layers = len(cuts.candidate_starts(cuts.markable_ops(function, 2), 2)) + 1
        counts = [
            count
            for count in divisors(function.ranks)[1:]
            if count <= layers and function.ranks // count % host == 0
        ]
        held = WEIGHT_AND_GRADIENT * _bytes_of(function, "parameter") / host
        roomy = [count for count in counts if held / count <= _HELD_FOR_A_STEP * self.limit]
        for count in roomy or counts[-1:]:
            best = self._best
            with contextlib.suppress(ParcompError):  # Such as too few ops for its chunks.
                self._explore(count)
            if best is not None and self._best is best:
                return

    def _counts(self, stages: int, sharing: int = 1) -> list[int]:
        """The numbers of micro-batches that leave an example to every `sharing` hosts, rising."""
        if isinstance(self.options.micro_batches, int):
            return [self.options.micro_batches]
        if done := self.function.setting(MICRO_BATCHES):
            return [done]
        hosts = self.function.ranks // stages // self.model.cluster.links[0].size // sharing
        return [count for count in self._even_counts if self._rows // count >= hosts] or [1]

    @cached_property
    def _even_counts(self) -> list[int]:
        graph = Graph(self.function)
        return micro_batch_counts(graph, factor_groups(graph)) if self._rows > 1 else [1]

    def _schedules(self, stages: int) -> list[str]:
        """From the least bubble. Without a backward pass, they differ only in their cuts."""
        if self.options.schedule != AUTO:
            return [self.options.schedule]
        if not any(op.phase == "backward" for op in self.function.walk()):
            return [ONE_F_ONE_B]
        chunks = stages * chunks_a_stage(INTERLEAVED)
        available = marked_chunks(self.function) or cuts.markable_ops(self.function, chunks)
        can_interleave = len(available) >= chunks
        return [name for name in _BY_BUBBLE if can_interleave or name != INTERLEAVED]

    def _shapes(self, stages: int) -> Iterator[Shape]:
        """First the fewest micro-batches that leave a small bubble, under two schedules. Then
        fewer of them for as long as that helps, or the leanest shape if nothing has fitted."""
        schedules, counts = self._schedules(stages), self._counts(stages)
        shapes = (_shape(stages, schedules[0], count) for count in counts)
        count = next((x.micro_batches for x in shapes if x.bubble <= _SMALL_BUBBLE), counts[-1])
        for schedule in schedules[:2]:
            yield _shape(stages, schedule, count)
        if not any(plan for shape, plan in self._tried.items() if shape.stages == stages):
            yield _shape(stages, schedules[-1], counts[-1])
            return
        while (best := self._best_shape) and (best.stages, best.micro_batches) == (stages, count):
            if not (count := max((n for n in counts if 2 * n <= count), default=0)):
                return
            yield best._replace(micro_batches=count)

    @property
    def _best_shape(self) -> Shape | None:
        best = self._best
        return next((shape for shape, plan in self._tried.items() if plan and plan is best), None)

    def _explore(self, stages: int) -> None:
        most = _MOST_SHAPES_IF_SMALL if len(self.function.ops) < _SMALL_STEP_OPS else _MOST_SHAPES
        for shape in self._shapes(stages):
            is_spent = len(self._tried) >= most
            if is_spent and (self.plans or self.options.stages == AUTO):
                return
            if self.plans and deadline.has_passed():
                return
            if shape not in self._tried and self._could_gain(shape.bubble, FURTHER_GAIN):
                self._tried[shape] = self._try(shape)

    def _model_for(self, shape: Shape) -> TimeModel:
        return TimeModel(self.options.replace(micro_batches=shape.micro_batches))

    def _try(self, shape: Shape) -> Pricing | None:
        progress.doing(f"{shape.stages} stages, {shape.schedule}")
        function = Function(cloned(self.function.module))
        function = cut_into_stages(function, shape.stages, shape.schedule, self._prices)
        return self._search(function, self._model_for(shape))
