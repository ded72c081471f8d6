"""The time of a step with stages: each task is priced, and the scheduler runs them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from parcomp.cost.priced_plan import PricedPlan
from parcomp.cost.step import StepCostModel
from parcomp.pipeline.record import NANOSECONDS, Duration, PipelineRecord
from parcomp.pipeline.scheduler import makespan, order_of
from parcomp.pipeline.tasks import SHARED, Task, Tasks
from parcomp.sharding.rule import Placement


class PipelineTime(NamedTuple):
    seconds: float
    record: PipelineRecord
    """From which the scheduler gives that time."""


class PipelineCostModel:
    """Prices the plans of a `StepCostModel` whose graph has stages."""

    def __init__(self, model: StepCostModel) -> None:
        self.model, self.graph = model, model.graph
        self.tasks = Tasks(self.graph.function)
        self._timer = model.timer_of_parts(np.array(self._tasks_of_nodes()))

    def _tasks_of_nodes(self) -> list[int]:
        """An argument, or a port of a pipelined loop, counts with the nearest task of its stage."""
        graph, tasks = self.graph, self.tasks
        numbers = {task: number for number, task in enumerate(tasks.tasks)}
        of_op = {op: numbers[task] for op, task in tasks.task_of.items()}
        for op, number in list(of_op.items()):
            of_op.update(dict.fromkeys(op.body.walk() if op.has_body else (), number))
        first_tasks: dict[tuple[int, int], int] = {}
        for task, number in numbers.items():
            if task.phase != SHARED:
                first_tasks.setdefault((task.stage, task.section), number)

        def nearest(chunk: int, section: int) -> int:
            sections = sorted(range(len(tasks.sections)), key=lambda other: abs(other - section))
            keys = ((chunk % tasks.stages, other) for other in sections)
            return next((first_tasks[key] for key in keys if key in first_tasks), 0)

        found = [nearest(chunk, 0) for chunk in tasks.chunks.of_argument]
        found += [of_op.get(graph.op(node), 0) for node in range(graph.first_op, len(graph))]
        for section, (_, scan) in enumerate(tasks.sections):
            if scan is not None:
                loop = graph.loop_of(scan)
                for node in loop.inputs:
                    found[node] = nearest(
                        tasks.chunks.first_reader(graph.values[node]), section - 1
                    )
                for node in loop.results:
                    maker = tasks.tasks[found[graph.operands[node][0]]]
                    found[node] = nearest(maker.chunk, section + 1)
        return found

    def time(self, placements: Sequence[Placement]) -> PipelineTime:
        plan = self.model.priced(placements)
        seconds = self._task_seconds(plan)
        sends = self._send_seconds(plan)
        durations = {
            task.name: Duration(
                round(total / task.trips * NANOSECONDS), round(sends.get(task, 0) * NANOSECONDS)
            )
            for task, total in zip(self.tasks.tasks, seconds.tolist())
        }
        old = PipelineRecord.of(self.graph.function)
        record = PipelineRecord(old.schedule, old.cuts, old.deferred, durations)
        return PipelineTime(makespan(order_of(self.tasks, record)) / NANOSECONDS, record)

    def _task_seconds(self, plan: PricedPlan) -> np.ndarray:
        """Over all trips. A task's collectives hide only behind its own work."""
        timer = self._timer
        seconds = timer.stretch_seconds(timer.load(plan))
        return np.bincount(timer.stretches.parts, seconds, len(self.tasks.tasks))

    def bytes_between_stages(self, placements: Sequence[Placement]) -> int:
        """What one device of each stage sends to other stages in a step, summed over the stages."""
        messages = self._messages(self.model.priced(placements)).items()
        return sum(writer.trips * sum(sizes.values()) for (writer, _), sizes in messages)

    def _messages(self, plan: PricedPlan) -> dict[tuple[Task, int], dict[int, int]]:
        """For each task and each stage that it sends to, the bytes of each value."""
        model, graph = self.model, self.graph
        sent: dict[tuple[Task, int], dict[int, int]] = {}
        for reader in self.tasks.tasks:
            for read in reader.reads:
                for writer in self.tasks.writers.get(read.value, ()):
                    if writer.stage != reader.stage:
                        node = graph.node_of(read.value)
                        layout = plan.layouts[model.group_of[node]][graph.slots[node]]
                        size = model.prices.shard_bytes(graph.spec(node), layout)
                        sent.setdefault((writer, reader.stage), {})[node] = size
        return sent

    def _send_seconds(self, plan: PricedPlan) -> dict[Task, float]:
        """For each task, the time of its slowest message to another stage."""
        model, graph = self.model, self.graph
        seconds: dict[Task, float] = {}
        for (writer, stage), sizes in self._messages(plan).items():
            ranks = writer.stage * graph.devices, stage * graph.devices
            message = model.prices.send(*ranks, sum(sizes.values()))
            seconds[writer] = max(seconds.get(writer, 0), message)
        return seconds
