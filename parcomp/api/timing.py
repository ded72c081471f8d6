"""A finished plan's step time: that of the very schedule which the engines follow."""

from __future__ import annotations

from typing import NamedTuple

from parcomp.analysis.graph import Graph
from parcomp.cost.prices import Prices
from parcomp.cost.simulation import Simulation, seconds_by_name, stage_timelines
from parcomp.cost.timeline import COMPUTE, EXPOSED, Timeline
from parcomp.dialects.dist import ReshardOp
from parcomp.ir.function import Function
from parcomp.ir.rewriting import cloned
from parcomp.passes.base import run_passes
from parcomp.passes.lowering.fuse_collectives import FuseCollectivesPass
from parcomp.passes.lowering.insert_collectives import InsertCollectivesPass
from parcomp.passes.lowering.pipeline import Pipeline
from parcomp.passes.lowering.schedule import SchedulePass, with_schedule
from parcomp.passes.planning.cost_models import lowered_copy
from parcomp.search.outcome import Baseline


class Timing(NamedTuple):
    stages: list[Timeline]
    """What a device of each stage does. All are as long as the step."""

    @property
    def seconds(self) -> float:
        return self.stages[0].seconds

    @property
    def exposed(self) -> float:
        """The share of the step for which the mean device waits for collectives."""
        return self._share([stage.totals.get((COMPUTE, EXPOSED), 0) for stage in self.stages])

    @property
    def bubble(self) -> float:
        """The share of the step for which the mean stage waits for other stages."""
        return self._share([max(self.seconds - stage.busy(COMPUTE), 0) for stage in self.stages])

    def _share(self, seconds: list[float]) -> float:
        return sum(seconds) / len(seconds) / self.seconds if self.seconds else 0.0


def with_collectives(graph: Graph, final: Function) -> Function:
    """What the passes left, or a copy of it on which those that they stopped short of have run."""
    if not final.is_local:
        module = lowered_copy(graph).module
    elif any(isinstance(op, ReshardOp) for op in final.walk()):
        module = cloned(final.module)
        run_passes([InsertCollectivesPass()], module)
    else:
        return final
    run_passes([FuseCollectivesPass(), SchedulePass()], module)
    return Function(module)


def timing_of(
    graph: Graph, work: list[float], prices: Prices, program: Function | Pipeline
) -> Timing:
    """`work` has the seconds of local work of each node of the graph that was lowered."""
    if isinstance(program, Function):
        function = with_schedule(program.module)
        simulation = Simulation(prices, seconds_by_name(graph, work, function.walk()))
        return Timing([simulation.timeline(function)])
    simulation = Simulation(prices, seconds_by_name(graph, work, program.function.walk()))
    of_tasks = [simulation.timeline(with_schedule(module)) for module in program.modules]
    return Timing(stage_timelines(program.tasks, program.jobs, of_tasks))


def beside_plan(baseline: Baseline, estimated: float, simulated: float) -> Baseline:
    """A baseline is only estimated, so it gets the benefit of any error in the plan's estimate.

    If the simulation found the plan faster, the baseline gains as much. If it found it slower, the
    baseline loses only what it takes not to pass a plan that the estimate put ahead of it.
    """
    if not estimated:
        return baseline
    seconds = min(estimated, simulated) * (baseline.step_seconds / estimated)
    if baseline.step_seconds >= estimated:
        seconds = max(seconds, simulated)
    return baseline._replace(step_seconds=seconds)
