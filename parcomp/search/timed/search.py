"""The search under the time model: start from the expert recipes, and improve on the best.

docs/time-search.md walks through it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cached_property

from parcomp.analysis.graph import Graph
from parcomp.analysis.phases import infer_phases
from parcomp.api.options import Options
from parcomp.cost.pipeline_time import PipelineCostModel
from parcomp.cost.prices import Prices
from parcomp.cost.step import StepCostModel
from parcomp.pipeline.record import PipelineRecord, most_deferred
from parcomp.search.outcome import Outcome, OutOfMemory, RecipeCost, out_of_memory
from parcomp.search.timed import recipes
from parcomp.search.timed.alternatives import alternatives
from parcomp.search.timed.baselines import ExpertPlan, best_of_each_recipe, expert_plans
from parcomp.search.timed.cost_graph import CostGraph
from parcomp.search.timed.descent import CandidatePlan, CoordinateDescent
from parcomp.search.timed.fewer_devices import best_on_fewer_devices, best_recipe_on_fewer_devices
from parcomp.search.timed.improve import adjust, improve, pinned_borders
from parcomp.search.timed.mesh import Mesh, mesh_of, mesh_with_borders
from parcomp.sharding.layout import Layout, count, is_plain
from parcomp.sharding.rule import Placement
from parcomp.solver import Problem
from parcomp.support.units import show_bytes

_NEAR_CLUSTER_MEMORY = 0.85
"""Estimates of memory miss a little, and lowering takes time. So a plan is lowered and measured
only if its estimate is within this ratio of the cluster's memory."""
_NEAR_GIVEN_LIMIT = 0.5
"""The same for a limit that the user gave. That can be so small that the buffers of collectives,
which estimates miss, are a large part of it."""
_FIT_ATTEMPTS = 4
"""How often a plan that measures too large is searched again under a tighter limit."""
_MARGIN_DIVISOR = 200
"""Each tighter limit takes off a further 0.5%, so that the next plan does not miss by a hair."""
_MOSTLY_WAITING, _NOTABLY_FASTER = 4, 0.95
"""Fewer devices are suggested only for a plan that takes this many times its work, and only if
they need less than this share of its time."""
_FEWER_DEFERRED = 3
"""Each number of weight gradients that may wait takes a lowering to measure, so few are tried."""
_NOTABLE_LOSS = 0.03
"""An estimate that is off by less than this share is not worth another lowering."""
_ROOM_ATTEMPTS, _LEANER = 4, 0.96
"""How many plans are tried to make room for buffers. The first may have this share of the peak,
and each further step is longer."""
_ROUNDING = 1e-12
"""The relative error of a sum of seconds."""

MeasurePeak = Callable[[], int]
"""Lowers the graph as it is placed now, and returns the peak memory of that program."""
Simulate = Callable[[Sequence[float]], float]
"""The same for its step time, given the seconds of each node's local work."""


def search(graph: Graph, options: Options, searched: bool, measure: MeasurePeak) -> Outcome:
    """Places all undecided nodes: by a search if `searched`, and otherwise by batch."""
    # This changes nothing if autodiff or an earlier pass has written the phases.
    infer_phases(graph)
    if not searched and all(graph.placements[node] for node in graph.computed):
        _place_arguments_as_used(graph, options.plain_boundaries)
    planner = Planner(graph, options, measure)
    if searched:
        plan = planner.place_within_limit(planner.fastest_plan()) or planner.place_leanest()
        return planner.outcome(plan)
    plan = planner.default_plan()
    planner.place_and_check(plan)
    return planner.outcome(plan)


def _place_arguments_as_used(graph: Graph, plain_boundaries: bool) -> None:
    """Each undecided argument arrives as its first use needs it, if a caller can pass it so."""
    undecided = [node for node in range(graph.first_op) if not graph.placements[node]]
    graph.arrive_as_first_used()
    for node in undecided:
        shape, layout = graph.spec(node).shape, graph.layout(node)
        if plain_boundaries and not is_plain(shape, layout):
            layout = Layout.whole(len(shape))
        graph.placements[node] = Placement(layout.dims)


def _without_pins(graph: Graph) -> list[Placement | None]:
    """The placements that even a baseline keeps: those of arguments with the role `batch`."""
    placements: list[Placement | None] = [None] * len(graph)
    for node, argument in enumerate(graph.arguments):
        if argument.role == "batch":
            placements[node] = graph.placements[node]
    return placements


class Planner:
    """Plans one graph, and afterwards answers questions about the plan."""

    def __init__(
        self,
        graph: Graph,
        options: Options,
        measure: MeasurePeak,
        prices: Prices | None = None,
        simulate: Simulate | None = None,
    ) -> None:
        """Several planners for one cluster may share their `prices`."""
        assert options.cluster is not None
        self.graph, self.options, self.measure = graph, options, measure
        self.simulate = simulate
        self.memory_limit = options.memory_limit or options.cluster.capacity
        self.prices = prices or Prices(options.cluster, options.fusion_bytes)
        self.descent = self._new_descent(graph.placements)
        self.model = self.descent.model
        self.recipe = recipes.split_contractions if options.fully_use_devices else recipes.anything
        """What any axis may do once the search leaves the expert recipes."""
        self.unpinned = _without_pins(graph)
        self.has_pins = self.unpinned != graph.placements
        self.starts: list[CandidatePlan] = []
        """The plans from which the search started, whether or not they fit."""
        self.baseline_plans: list[ExpertPlan] = []
        """The starts of the search, if they can serve as baselines: all of them, without pins."""

    @cached_property
    def pipeline(self) -> PipelineCostModel | None:
        return self._pipeline_of(self.model)

    def _pipeline_of(self, model: StepCostModel) -> PipelineCostModel | None:
        return PipelineCostModel(model) if self.graph.function.stages > 1 else None

    @property
    def placed_graph(self) -> Graph:
        """The graph into which a plan is written."""
        return self.graph

    def _new_descent(self, fixed: Sequence[Placement | None]) -> CoordinateDescent:
        model = StepCostModel(self.graph, self.prices, fixed)
        cost_graph = CostGraph(model, self.options.plain_boundaries)
        return CoordinateDescent(cost_graph, self.memory_limit)

    def _mesh_of_pins(self) -> Mesh:
        return mesh_with_borders(self.graph.devices, pinned_borders(self.model))

    def _starting_plans(self) -> list[CandidatePlan]:
        """The expert plans that there is time for, and those up to the first that fits."""
        experts = []
        for expert in expert_plans(self.descent):
            experts.append(expert)
            if self.descent.out_of_time:
                break
        else:
            self.baseline_plans = [] if self.has_pins else experts
        return [expert.plan for expert in experts]

    def fastest_plan(self) -> CandidatePlan:
        """The fastest plan found whose estimate fits, or else the one nearest to fitting."""
        descent, starts = self.descent, self._starting_plans()
        self.starts = list(starts)
        best = min(starts, key=descent.sort_key)
        within_gap = best.seconds * (1 - self.options.gap) <= self.model.least_seconds()
        if descent.fits(best) and within_gap and not self.pipeline:
            return best
        best = improve(descent, self._with_pins_start(starts), self.recipe)
        if self.pipeline:
            # The descent sees the sum of the stages' times, so a start may yet schedule better.
            return min([best, *filter(descent.fits, starts)], key=self.step_seconds)
        if self.options.fully_use_devices or not self._may_spare_devices:
            return best
        return best_on_fewer_devices(descent, best, self.recipe)

    @property
    def _may_spare_devices(self) -> bool:
        """A pin, or an argument that arrives split by its batch, names all devices."""
        return not pinned_borders(self.model) and not self.pipeline

    def faster_on_fewer(self, plan: CandidatePlan) -> tuple[int, float] | None:
        """A number of devices on which a mere recipe is notably faster, and its seconds."""
        if (
            plan.seconds < _MOSTLY_WAITING * self.model.least_seconds()
            or not self._may_spare_devices
        ):
            return None
        descent = CoordinateDescent(self.descent.cost_graph, self.memory_limit)
        found = best_recipe_on_fewer_devices(descent, plan)
        is_faster = found.seconds < _NOTABLY_FASTER * plan.seconds
        return (count(found.mesh), found.seconds) if is_faster else None

    def step_seconds(self, plan: CandidatePlan) -> float:
        return self.pipeline.time(plan.placements).seconds if self.pipeline else plan.seconds

    def seconds_under(self, prices: Prices, plan: CandidatePlan) -> float:
        """`step_seconds` on other hardware of the same shape."""
        model = self.model.repriced(prices)
        if pipeline := self._pipeline_of(model):
            return pipeline.time(plan.placements).seconds
        return model.timer.time(model.priced(plan.placements)).seconds

    def _with_pins_start(self, starts: list[CandidatePlan]) -> list[CandidatePlan]:
        mesh = self._mesh_of_pins()
        if len(mesh) < 2:
            return starts
        return [*starts, self.descent.follow_recipes(mesh, [self.recipe] * len(mesh))]

    def default_plan(self) -> CandidatePlan:
        """The plan of the modes that do not search: what no pin decides is split by batch."""
        plan = self.descent.follow_recipes(mesh_of(self.graph.devices), [recipes.data_parallel])
        if not self.has_pins or self.options.mode == "data-parallel":
            return plan
        return self.descent.descend(plan.on_mesh(self._mesh_of_pins()), recipes.batch_split)

    def _place(self, plan: CandidatePlan, always_measure: bool = False) -> int:
        """Writes the plan into the graph, and returns its peak memory: measured, near the limit."""
        for node, group in enumerate(self.model.group_of.tolist()):
            if self.graph.leaders[node] == node and not self.graph.is_source(node):
                self.graph.placements[node] = plan.placements[group]
        if self.pipeline:
            return self._schedule(self.pipeline.time(plan.placements).record)
        near = _NEAR_GIVEN_LIMIT if self.options.memory_limit else _NEAR_CLUSTER_MEMORY
        if always_measure or near * self.memory_limit < plan.peak_bytes < self.memory_limit / near:
            return self.measure()
        return plan.peak_bytes

    def _schedule(self, record: PipelineRecord) -> int:
        """Stores the tasks' times, which decide their order, and measures the peak of that.

        Weight gradients that wait hold memory, so as many are put off as fit.
        """
        function = self.graph.function
        deferred = most_deferred(record.schedule, function.stages)
        while True:
            PipelineRecord(record.schedule, record.cuts, deferred, record.durations).store(function)
            peak = self.measure()
            if peak <= self.memory_limit or not deferred:
                return peak
            deferred //= _FEWER_DEFERRED

    def place_and_check(self, plan: CandidatePlan) -> None:
        """Without a search, a plan may outgrow the cluster, but not a limit that the user gave."""
        peak, limit = self._place(plan), self.memory_limit
        if peak <= limit:
            return
        cause = (
            f"this plan needs {show_bytes(peak)} a device, over the limit of {show_bytes(limit)}"
        )
        if self.options.memory_limit:
            fix = "raise the memory limit, or let the mode auto search for a plan"
            refusal = OutOfMemory(f"{cause}; {fix}", self.graph.function.place)
            refusal.limit, refusal.needed, refusal.fix = limit, peak, fix
            refusal.leanest = self.placed_graph, self.outcome(plan)
            raise refusal
        self.placed_graph.warn(cause)

    def place_within_limit(self, plan: CandidatePlan) -> CandidatePlan | None:
        """Places `plan`, or a leaner one if it measures too large. None if none is found."""
        descent, limit = self.descent, self.memory_limit
        for attempts_left in reversed(range(_FIT_ATTEMPTS + 1)):
            peak = self._place(plan)
            if peak <= limit:
                return self._with_room_for_buffers(*self._faster_if_overestimated(plan, peak))
            if not attempts_left or not descent.fits(plan):
                break
            # The estimate was too low, so the search aims lower by as much, however long it takes.
            descent.memory_limit = plan.peak_bytes - (peak - limit) - limit // _MARGIN_DIVISOR
            leaner = min(descent.front, key=descent.sort_key)
            plan = adjust(descent, [plan, leaner], self.recipe)
        return None

    def _faster_if_overestimated(self, plan: CandidatePlan, peak: int) -> tuple[CandidatePlan, int]:
        """If `plan` measures less than its estimate, a faster one that seemed too large may fit.

        Returns the plan that is placed, and its peak.
        """
        if not self.simulate or self.pipeline or peak >= plan.peak_bytes * (1 - _NOTABLE_LOSS):
            return plan, peak
        highest = self.memory_limit * plan.peak_bytes / peak
        faster = [
            other
            for other in self.descent.front
            if other.peak_bytes <= highest and other.seconds < plan.seconds * (1 - _NOTABLE_LOSS)
        ]
        for other in sorted(faster, key=lambda each: each.seconds)[:_FIT_ATTEMPTS]:
            if (measured := self._place(other, always_measure=True)) <= self.memory_limit:
                return other, measured
        return plan, self._place(plan) if faster else peak

    def _with_room_for_buffers(self, plan: CandidatePlan, peak: int) -> CandidatePlan:
        """Places a leaner plan instead of `plan`, if that is faster once both are scheduled.

        Estimates assume full buckets and room to prefetch, but lowering keeps to the limit.
        """
        if not self.simulate or self.pipeline or not self._may_lack_buffers(plan, peak):
            return plan
        descent, best, least = self.descent, plan, math.inf
        for attempt in range(1, 2 + _ROOM_ATTEMPTS):
            if (seconds := self.simulate(self._work(plan))) < least:
                best, least = plan, seconds
            if seconds < plan.seconds * (1 + _NOTABLE_LOSS) or descent.out_of_time:
                break
            with descent.limited_to(int(_LEANER**attempt * plan.peak_bytes)):
                plan = adjust(descent, [plan, *descent.front], self.recipe)
                is_promising = descent.fits(plan) and plan.seconds < least
            if not is_promising or self._place(plan) > self.memory_limit:
                break
        if plan is not best:
            self._place(best)
        return best

    def _may_lack_buffers(self, plan: CandidatePlan, peak: int) -> bool:
        """Whether buckets or overlap matter to the plan, and its peak leaves little room."""
        room = self.memory_limit - peak
        if room > min(peak, 2 * self.prices.bucket_bytes):
            return False
        saved = sum(
            resharding.values.runs * (sum(x.communication for x in hop.parts) - hop.communication)
            for resharding in self.model.priced(plan.placements).reshardings
            for hop in resharding.hop_prices
        )
        return saved + plan.estimate.time.overlappable > _NOTABLE_LOSS * plan.seconds

    def place_leanest(self) -> CandidatePlan:
        """The last resort, which raises if even the plan that holds the least is too large.

        That plan does not depend on the limit, so the size that a refusal names is accepted.
        """
        descent, limit = self.descent, self.memory_limit
        frugal = CoordinateDescent(descent.cost_graph, memory_limit=0)
        experts = self.baseline_plans or list(expert_plans(frugal))
        self.baseline_plans = [] if self.has_pins else experts
        leanest = improve(frugal, self._with_pins_start([x.plan for x in experts]), self.recipe)
        peak = self._place(leanest, always_measure=True)
        if peak > limit:
            least, held = self.model.memory.least_peak(self.graph.function.ranks)
            tensors = [(node, math.ceil(size)) for node, size in held.items()]
            refusal = out_of_memory(self.graph, limit, least, tensors, peak, self.options)
            refusal.leanest = self.graph, self.outcome(leanest)
            raise refusal
        descent.memory_limit = leanest.peak_bytes + limit - peak
        faster = improve(descent, [leanest], self.recipe)
        if self._place(faster, always_measure=True) <= limit:
            return faster
        self._place(leanest)
        return leanest

    def outcome(self, plan: CandidatePlan) -> Outcome:
        """What there is to say of a plan that has been placed."""
        seconds = self.step_seconds(plan)
        bound = self.model.least_seconds() / self.graph.function.stages
        optimal = seconds <= bound * (1 + _ROUNDING)
        return Outcome(
            cost=seconds,
            lower_bound=seconds if optimal else bound,
            optimal=optimal,
            space="all placements of this program",
            problem=lambda: self.innermost_problem(plan),
            peak_memory=plan.peak_bytes,
            op_cost=self.op_seconds,
            alternatives=lambda node: alternatives(self.graph, self.prices, node, plan.mesh),
            work=lambda: self._work(plan),
            baselines=self.baselines,
            faster_on_fewer=lambda: self.faster_on_fewer(plan),
        )

    def _work(self, plan: CandidatePlan) -> list[float]:
        """The seconds of each node's local work in a step."""
        return self.model.timer.load(self.model.priced(plan.placements)).work.tolist()

    def baselines(self) -> dict[str, RecipeCost]:
        """The expert recipes on the step as it is, which ignore pins."""
        descent = self._new_descent(self.unpinned) if self.has_pins else self.descent
        descent.memory_limit = self.memory_limit
        experts = self.baseline_plans or list(expert_plans(descent))
        return best_of_each_recipe(descent, experts)

    def innermost_problem(self, plan: CandidatePlan) -> Problem:
        """The solver's problem for the innermost mesh axis, with the others held as in `plan`."""
        innermost = [len(plan.mesh) - 1] if plan.mesh else []
        candidates = self.descent.candidates_around(plan, innermost, recipes.anything)
        problem, _ = self.descent.problem_around(plan, candidates)
        return problem

    def op_seconds(self, node: int) -> float:
        placement = self.graph.placements[node]
        return self.model.op_seconds(node, placement) if placement else 0.0
