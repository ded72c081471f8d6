"""A lowered program with stages, as the functions and the instructions that engines follow."""

from __future__ import annotations

from functools import cached_property

from xdsl.dialects.builtin import ModuleOp

from parcomp.analysis.liveness import memory_profile
from parcomp.errors import ParcompError
from parcomp.ir.attributes import Value, spec_of
from parcomp.ir.flattening import without_calls
from parcomp.ir.function import Function
from parcomp.passes.lowering.fuse_collectives import FuseCollectivesPass
from parcomp.passes.lowering.schedule import SchedulePass
from parcomp.passes.settings import Lowering
from parcomp.pipeline.bundles import Bundles
from parcomp.pipeline.instructions import Key, stage_instructions
from parcomp.pipeline.memory import StageMemory, stage_memory
from parcomp.pipeline.outlining import outlined
from parcomp.pipeline.scheduler import order_of
from parcomp.pipeline.tasks import Tasks
from parcomp.sharding.spec import Spec


class Pipeline:
    """Stage `s` has the ranks from `s * devices` on, and follows `instructions[s]`.

    `modules[task]` is a per-device program for the `devices` of one stage. It takes the trip as an
    i32 and then the tensors of the bundles that the task reads, and gives those that it writes.
    `bundles.specs` has their types. Unless `finished`, its collectives are not fused or scheduled.
    """

    def __init__(self, lowered: ModuleOp, finished: bool = True) -> None:
        self.function = function = without_calls(lowered)
        if not function.is_local:
            raise ParcompError("the module is not lowered; parallelize it first", function.place)
        self.stages, self.devices = function.stages, function.devices
        self.tasks = Tasks(function)
        self.jobs = order_of(self.tasks, self.tasks.record)
        self.bundles = Bundles(self.tasks)
        self.flow = self.bundles.dataflow(self.jobs)
        self.instructions = stage_instructions(self.flow)
        self.modules = outlined(self.bundles)
        if finished:
            self._finish_tasks()

    def _finish_tasks(self) -> None:
        """A task's buckets may take the memory that its stage has left."""
        limit, peaks = Lowering.of(self.function).memory_limit, self._memory()
        for task, module in zip(self.tasks.tasks, self.modules):
            own = int(memory_profile(Function(module)).max())
            room = own + max(limit - peaks[task.stage].peak, 0) if limit else None
            FuseCollectivesPass(memory_limit=room).transform(Function(module))
            SchedulePass(memory_limit=room).transform(Function(module))

    def _held_on_entry(self, stage: int) -> list[Key]:
        donated = {result.updates for result in self.function.results}
        keys = []
        for own_stage, bundle, positions in self.flow.arguments:
            if own_stage == stage:
                keys += [(bundle, 0)] * (1 if positions[0] in donated else 2)
        return keys

    def _memory(self) -> list[StageMemory]:
        bundle_bytes = [sum(spec.nbytes for spec in specs) for specs in self.bundles.specs]
        task_bytes = []
        for function in map(Function, self.modules):
            given = sum(spec_of(value).nbytes for value in function.inputs)
            task_bytes.append(int(memory_profile(function).max()) - given)
        return [
            stage_memory(instructions, self._held_on_entry(stage), bundle_bytes, task_bytes)
            for stage, instructions in enumerate(self.instructions)
        ]

    @cached_property
    def fullest(self) -> StageMemory:
        """The memory of the stage that holds the most."""
        return max(self._memory(), key=lambda memory: memory.peak)

    def values_at_peak(self) -> list[tuple[Value, Spec]]:
        """What that stage holds then: bundles, and what the running task makes for others."""
        bundles, running = self.bundles, self.fullest.running
        held = [
            x for n, _ in self.fullest.at_peak for x in zip(bundles.values[n], bundles.specs[n])
        ]
        if running is None:
            return held
        made = [x for n, _ in running.writes for x in zip(bundles.values[n], bundles.specs[n])]
        results = Function(self.modules[running.task]).results
        new = [each for each, result in zip(made, results) if result.updates is None]
        fits = sum(spec.nbytes for _, spec in (*held, *new)) <= self.fullest.peak
        return held + new if fits else held
