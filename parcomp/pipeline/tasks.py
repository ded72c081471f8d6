"""Groups a step's ops into tasks, and finds what each task reads and writes.

A *task* is the work of one chunk in one phase of one section, such as the backward pass of some
layers for one micro-batch. It runs without waiting for any other stage.
"""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from parcomp.dialects.control import ScanOp
from parcomp.ir.attributes import Value
from parcomp.ir.function import Function
from parcomp.ir.op import Op
from parcomp.pipeline.chunks import Chunks
from parcomp.pipeline.record import SPLIT_BACKWARD, PipelineRecord
from parcomp.pipeline.sections import Section, is_source, position_of

FORWARD, BACKWARD = "forward", "backward"
WEIGHT_GRADIENTS = "weight_gradients"
"""The part of a backward task for which no other chunk waits."""
_BETWEEN_LOOPS = "once"
SHARED = "shared"
"""The part of the work before a loop for which other stages wait. It goes first, so that the
stages then gather their weights at the same time."""
BEFORE_FIRST_TRIP = -1
"""The trip of a carry's first value. A stack that has been joined goes by it too."""


class Instance(NamedTuple):
    """One of the values that an op makes over the trips of its loop.

    What a loop yields goes by the name of the loop's result.
    """

    value: Value
    trip: int | None = None
    """None for the task's own trip, less `lag`."""
    lag: int = 0


@dataclass(eq=False)
class Task:
    section: int
    chunk: int
    phase: str
    ops: list[Op] = field(default_factory=list)
    reads: dict[Instance, None] = field(default_factory=dict)
    writes: dict[Instance, Value] = field(default_factory=dict)
    """With the value of the program that each is."""
    name: str = ""
    stage: int = 0
    trips: int = 1
    in_loop: bool = False


class _Grouping:
    """Adds each op to the latest task of its chunk and phase, unless that would wait for itself."""

    def __init__(self, section: int) -> None:
        self.section = section
        self.task_of: dict[Any, Task] = {}
        self.ancestors: dict[Task, set[Task]] = {}
        self._latest: dict[tuple[int, str], Task] = {}

    def add(self, op: Op, chunk: int, phase: str) -> None:
        task = self._latest.get((chunk, phase))
        needed = {self.task_of[x.owner] for x in op.inputs if x.owner in self.task_of}
        if task is None or any(task in self.ancestors[other] for other in needed):
            task = self._latest[chunk, phase] = Task(self.section, chunk, phase)
            self.ancestors[task] = set()
        for other in needed - self.ancestors[task] - {task}:
            for later, ancestors in self.ancestors.items():
                if later is task or task in ancestors:
                    ancestors |= {other, *self.ancestors[other]}
        task.ops.append(op)
        self.task_of[op] = task


def _awaited_and_rest(task: Task, task_of: dict[Any, Task]) -> tuple[list[Op], list[Op]]:
    """The ops for which another task of the section waits, and the others."""
    awaited: set[object] = set()
    for op in reversed(task.ops):
        readers = (use.operation for result in op.results for use in result.uses)
        if any(x in awaited or task_of.get(x, task) is not task for x in readers):
            awaited.add(op)
    return [op for op in task.ops if op in awaited], [op for op in task.ops if op not in awaited]


class Tasks:
    """`tasks` is in an order in which they can run. Chunks are dealt to the stages in a cycle."""

    def __init__(self, function: Function) -> None:
        self.function, self.stages = function, function.stages
        self.record, self.chunks = PipelineRecord.of(function), Chunks(function)
        self.sections = self.chunks.sections
        self.argument_stages = [chunk % self.stages for chunk in self.chunks.of_argument]
        self._loops = {loop: n for n, (_, loop) in enumerate(self.sections) if loop}
        self.tasks = [t for n, each in enumerate(self.sections) for t in self._grouped(n, each)]
        self.task_of: dict[Any, Task] = {op: task for task in self.tasks for op in task.ops}
        for loop, section in self._loops.items():
            self._write_yields(loop, section)
        self.results = [self._result(k) for k in range(len(function.outputs))]
        """For each result, the stage that ends up with it, and where it comes from."""
        self.writers: dict[Value, list[Task]] = defaultdict(list)
        self._connect()
        self.tasks = list(self._in_order())
        self._describe()

    def _grouped(self, number: int, section: Section) -> list[Task]:
        grouping = _Grouping(number)
        for op in section.ops:
            grouping.add(op, *self._part(number, self.chunks.of_op[op], op.phase))
        tasks = list(grouping.ancestors)
        if section.loop and self.record.schedule in SPLIT_BACKWARD:
            for task in [task for task in tasks if task.phase == BACKWARD]:
                task.ops, rest = _awaited_and_rest(task, grouping.task_of)
                tasks.append(Task(number, task.chunk, WEIGHT_GRADIENTS, rest))
        elif not section.loop and number + 1 in self._loops.values():
            shared = []
            for task in tasks:
                awaited, task.ops = _awaited_and_rest(task, grouping.task_of)
                shared.append(Task(number, task.chunk, SHARED, awaited))
            tasks = shared + tasks
        return [task for task in tasks if task.ops]

    def _part(self, section: int, chunk: int, phase: str) -> tuple[int, str]:
        """Between loops, a stage has nothing to interleave, so it keeps its work together."""
        if self.sections[section].loop or not self._loops:
            return chunk, phase
        return chunk % self.stages, _BETWEEN_LOOPS

    def instances(self, value: Value, section: int) -> list[Instance]:
        """What a task of `section` must be given in order to have the value."""
        owner = value.owner
        if is_source(owner):
            return []
        if isinstance(owner, ScanOp) and owner in self._loops:
            is_carry = position_of(value) < owner.carries
            trips = range(owner.trips)
            return [Instance(value, trip) for trip in (trips[-1:] if is_carry else trips)]
        loop = self.sections[section].loop
        if loop and owner is loop.body.block:
            position = position_of(value)
            if position < loop.carries:
                return [Instance(loop.results[position], lag=1)]
            return self.instances(loop.inputs[position], section - 1)
        return [Instance(value, None if loop else 0)]

    def _writer_of(self, value: Value, section: int, chunk: int) -> Task:
        """The task of `section` that makes the value, or else any one of the chunk."""
        task = self.task_of.get(value.owner)
        if task and task.section == section:
            return task
        part = section, *self._part(section, chunk, FORWARD)
        for task in self.tasks:
            if (task.section, task.chunk, task.phase) == part:
                return task
        self.tasks.append(Task(*part))
        return self.tasks[-1]

    def _write_yields(self, loop: ScanOp, section: int) -> None:
        for k, (yielded, result) in enumerate(zip(loop.body.outputs, loop.results)):
            task = self._writer_of(yielded, section, 0)
            task.writes[Instance(result)] = yielded
            if k < loop.carries:
                start = self._writer_of(loop.inputs[k], section - 1, task.chunk)
                start.writes[Instance(result, BEFORE_FIRST_TRIP)] = loop.inputs[k]

    def _result(self, k: int) -> tuple[int, Instance]:
        """A result that updates an argument, or is its gradient, ends where that argument is."""
        value, partner = self.function.outputs[k], self.function.results[k].partner
        origin = self.chunks.origin(value)
        if partner is not None:
            chunk = self.chunks.of_argument[partner]
        elif origin.owner is self.function.block:
            chunk = self.chunks.of_argument[position_of(origin)]
        else:
            chunk = self.chunks.of_op.get(origin.owner, 0)
        last = len(self.sections) - 1
        instances = self.instances(value, last)
        is_stack = value.owner in self._loops and len(instances) > 1
        if instances and not is_stack:
            return chunk % self.stages, instances[0]
        # A constant has to be made, and a stack to be joined from its rows.
        made = Instance(value, BEFORE_FIRST_TRIP if is_stack else 0)
        writers = (task for task in self.tasks if made in task.writes)
        (next(writers, None) or self._writer_of(value, last, chunk)).writes[made] = value
        return chunk % self.stages, made

    def _connect(self) -> None:
        for task in self.tasks:
            operands = [x for op in task.ops for x in op.inputs]
            for value in dict.fromkeys((*operands, *task.writes.values())):
                if self.task_of.get(value.owner) is not task:
                    task.reads.update(dict.fromkeys(self.instances(value, task.section)))
        wanted = [read for task in self.tasks for read in task.reads]
        for value, trip, _ in (*wanted, *(instance for _, instance in self.results)):
            if maker := self.task_of.get(value.owner):
                maker.writes[Instance(value, trip)] = value
        for task in self.tasks:
            for value in dict.fromkeys(instance.value for instance in task.writes):
                self.writers[value].append(task)

    def needs(self, task: Task) -> dict[tuple[Task, int | None], None]:
        """Each task that this one waits for, and how many trips back. None means for its last."""
        needs: dict[tuple[Task, int | None], None] = {}
        for value, _, lag in task.reads:
            for writer in self.writers.get(value, ()):
                if writer.section < task.section:
                    needs[writer, None] = None
                elif writer.section == task.section and (lag or value.owner not in self._loops):
                    # After a loop, only the task that joins a stack writes one of its results.
                    needs[writer, lag] = None
        return needs

    def _in_order(self) -> Iterator[Task]:
        numbers = {task: number for number, task in enumerate(self.tasks)}
        waiting: Counter[Task] = Counter()
        followers: dict[Task, list[Task]] = defaultdict(list)
        for task in self.tasks:
            for other in {other for other, lag in self.needs(task) if not lag}:
                waiting[task] += 1
                followers[other].append(task)
        ready = sorted((t.section, numbers[t]) for t in self.tasks if not waiting[t])
        while ready:
            task = self.tasks[heapq.heappop(ready)[1]]
            yield task
            for follower in followers[task]:
                waiting[follower] -= 1
                if not waiting[follower]:
                    heapq.heappush(ready, (follower.section, numbers[follower]))

    def _describe(self) -> None:
        taken: Counter[str] = Counter()
        for task in self.tasks:
            section = self.sections[task.section]
            task.stage, task.trips = task.chunk % self.stages, section.trips
            task.in_loop = section.loop is not None
            name = f"section{task.section}_chunk{task.chunk}_{task.phase}"
            task.name = f"{name}{taken[name] or ''}"
            taken[name] += 1
