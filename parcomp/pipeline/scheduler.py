"""The list scheduler that gives both a pipeline's predicted time and the order that runs.

Whenever a stage is free, it starts the best task that is ready and that its memory admits. A named
schedule is only a limit on the micro-batches in flight. Each task takes its trips in order.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from parcomp.pipeline.record import (
    INTERLEAVED,
    ZERO_BUBBLE,
    Duration,
    PipelineRecord,
    chunks_a_stage,
)
from parcomp.pipeline.tasks import BACKWARD, FORWARD, WEIGHT_GRADIENTS, Tasks


class Work(NamedTuple):
    """A task, as far as the scheduler needs to know it."""

    stage: int
    chunk: int
    phase: str
    trips: int
    loop: int | None
    """The number of its section, if that is a loop."""
    duration: Duration
    needs: Sequence[tuple[int, int | None]]
    """Each task that it waits for, and how many trips back. None means for that task's last."""


class Job(NamedTuple):
    """One run of a task. Times are in the unit of the durations."""

    task: int
    trip: int
    start: int
    end: int


class _Rule(NamedTuple):
    forward_first: bool
    in_rounds: bool
    """Whether a stage's chunks take strict turns with as many micro-batches as there are stages."""
    alternates: bool
    """Whether forward and backward passes alternate as in 1F1B, though the memory admits more."""


def in_flight_limit(schedule: str, stages: int, stage: int, deferred: int = 0) -> int:
    """How many forward passes of a chunk a stage may hold the activations of."""
    later_stages = stages - stage - 1
    if schedule == INTERLEAVED:
        return 2 * later_stages + (chunks_a_stage(schedule) - 1) * stages + 1
    return min(later_stages + 1 + deferred, stages)


class _Scheduler:
    def __init__(self, work: Sequence[Work], limits: Sequence[int], rule: _Rule) -> None:
        self.work, self.limits, self.rule = work, limits, rule
        self.stages = stages = len(limits)
        self.ends: list[list[int]] = [[] for _ in work]
        self.free_at = [0] * stages
        self.groups = [self._groups_of(stage) for stage in range(stages)]
        self.affected = [{task.stage} for task in work]
        """For each task, the stages whose choice may change once it has run."""
        for task in work:
            for needed, _ in task.needs:
                self.affected[needed].add(task.stage)

    def _groups_of(self, stage: int) -> list[list[int]]:
        """A stage works through these from the last. Only in a loop has it tasks to choose from."""
        own = [number for number, task in enumerate(self.work) if task.stage == stage]
        groups: list[list[int]] = []
        for number in own:
            loop = self.work[number].loop
            if loop is None or not groups or self.work[groups[-1][0]].loop != loop:
                groups.append([])
            groups[-1].append(number)
        return groups[::-1]

    def run(self) -> list[Job] | None:
        """The jobs by their start, or None if the rule leads to a deadlock."""
        jobs, choices = [], [self._choice(stage) for stage in range(self.stages)]
        while choice := min(filter(None, choices), default=None):
            start, _, number = choice
            task = self.work[number]
            jobs.append(Job(number, len(self.ends[number]), start, start + task.duration.work))
            self.ends[number].append(jobs[-1].end)
            self.free_at[task.stage] = jobs[-1].end
            groups = self.groups[task.stage]
            if not any(map(self._is_unfinished, groups[-1])):
                groups.pop()
            for stage in self.affected[number]:
                choices[stage] = self._choice(stage)
        return None if any(self.groups) else jobs

    def _is_unfinished(self, number: int) -> bool:
        return len(self.ends[number]) < self.work[number].trips

    def _choice(self, stage: int) -> tuple[int, tuple[int, ...], int] | None:
        """The start, the priority and the number of the task that the stage would run next."""
        if not self.groups[stage]:
            return None
        group = self.groups[stage][-1]
        unfinished = list(filter(self._is_unfinished, group))
        forward = [number for number in unfinished if self.work[number].phase == FORWARD]
        others = [number for number in unfinished if number not in forward]
        if self.rule.in_rounds:
            forward = sorted(forward, key=self._priority)[:1]
        if self.rule.alternates:
            forward = [number for number in forward if self._is_due(number, others)]
        choices = []
        for number in (*self._admitted(stage, group, forward), *others):
            if (ready := self._ready_at(number)) is not None:
                choices.append((max(ready, self.free_at[stage]), self._priority(number), number))
        return min(choices, default=None)

    def _is_due(self, forward: int, others: Sequence[int]) -> bool:
        trip, lead = len(self.ends[forward]), self.stages - self.work[forward].stage
        backward = (number for number in others if self.work[number].phase == BACKWARD)
        return all(trip < len(self.ends[number]) + lead for number in backward)

    def _admitted(self, stage: int, group: Sequence[int], forward: Sequence[int]) -> list[int]:
        """The oldest micro-batch always goes on, and others leave it room for all of the stage's
        chunks. A weaker rule can fill the memory with micro-batches that wait for it."""
        started: dict[int, int] = {}
        finished: dict[int, int] = {}
        for number in group:
            chunk, trips = self.work[number].chunk, len(self.ends[number])
            started[chunk] = max(started.get(chunk, 0), trips)
            finished[chunk] = min(finished.get(chunk, trips), trips)
        oldest = min(finished.values())
        in_flight = sum(started.values()) - sum(finished.values())
        reserved = sum(trips == oldest for trips in started.values())
        has_room = in_flight + reserved < self.limits[stage]
        admitted = []
        for number in forward:
            trip = len(self.ends[number])
            if has_room or trip == oldest or trip < started[self.work[number].chunk]:
                admitted.append(number)
        return admitted

    def _ready_at(self, number: int) -> int | None:
        task, trip, ready = self.work[number], len(self.ends[number]), 0
        for needed, lag in task.needs:
            other, ends = self.work[needed], self.ends[needed]
            wanted = other.trips - 1 if lag is None else trip - lag
            if wanted >= len(ends):
                return None
            if wanted >= 0:
                travel = other.duration.send if other.stage != task.stage else 0
                ready = max(ready, ends[wanted] + travel)
        return ready

    def _priority(self, number: int) -> tuple[int, ...]:
        """Lower goes first. Weight gradients fill the gaps."""
        task, trip = self.work[number], len(self.ends[number])
        if task.phase == WEIGHT_GRADIENTS:
            return 2, trip
        is_forward = task.phase == FORWARD
        chunk = task.chunk if is_forward else -task.chunk
        return int(is_forward != self.rule.forward_first), trip // self.stages, chunk, trip


def makespan(jobs: Sequence[Job]) -> int:
    return max((job.end for job in jobs), default=0)


def best_order(work: Sequence[Work], stages: int, schedule: str, deferred: int = 0) -> list[Job]:
    """`work` must be in an order in which it can run. Without strict rounds no rule deadlocks."""
    rules = [
        _Rule(
            forward_first, schedule == INTERLEAVED and variant, schedule == ZERO_BUBBLE and variant
        )
        for forward_first, variant in itertools.product((False, True), repeat=2)
    ]
    rules = list(dict.fromkeys(rules))
    limits = [in_flight_limit(schedule, stages, stage, deferred) for stage in range(stages)]
    orders = (_Scheduler(work, limits, rule).run() for rule in rules)
    return min((jobs for jobs in orders if jobs is not None), key=makespan)


def order_of(tasks: Tasks, record: PipelineRecord) -> list[Job]:
    numbers = {task: number for number, task in enumerate(tasks.tasks)}
    work = [
        Work(
            task.stage,
            task.chunk,
            task.phase,
            task.trips,
            task.section if task.in_loop else None,
            record.durations.get(task.name, Duration()),
            [(numbers[other], lag) for other, lag in tasks.needs(task)],
        )
        for task in tasks.tasks
    ]
    return best_order(work, tasks.stages, record.schedule, record.deferred)
