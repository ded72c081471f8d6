"""The list scheduler that gives both a pipeline's predicted time and the order that runs.

Whenever a stage is free, it starts the best task that is ready and that its memory admits. A named
schedule is only a limit on the micro-batches in flight. Each task takes its trips in order.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from parcomp.pipeline.record import (
    INTERLEAVED,
    SPLIT_BACKWARD,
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
    needs: frozenset[tuple[int, int | None]]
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


def in_flight_limit(
    schedule: str, stages: int, stage: int, deferred: int = 0, chunks: int | None = None
) -> int:
    """How many forward passes of a chunk a stage may hold the activations of.

    `chunks` counts those of one stage, if they are more than the schedule's fewest.
    """
    later_stages = stages - stage - 1
    if schedule == INTERLEAVED:
        return 2 * later_stages + ((chunks or chunks_a_stage(schedule)) - 1) * stages + 1
    return min(later_stages + 1 + deferred, max(stages, deferred + 1))


class _Scheduler:
    def __init__(self, work: Sequence[Work], limits: Sequence[int], rule: _Rule) -> None:
        self.work, self.limits, self.rule = work, limits, rule
        self.stages = stages = len(limits)
        self.ends: list[list[int]] = [[] for _ in work]
        self.free_at = [0] * stages
        self.groups = [self._groups_of(stage) for stage in range(stages)]
        self.affected = [{number} for number in range(len(work))]
        """For each task, the tasks that may become ready once it has run."""
        for number, task in enumerate(work):
            for needed, _ in task.needs:
                self.affected[needed].add(number)
        self.ready = list(map(self.ready_at, range(len(work))))
        self.priorities = list(map(self._priority, range(len(work))))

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
            jobs.append(self.start(number, start))
            groups = self.groups[task.stage]
            if not any(map(self._is_unfinished, groups[-1])):
                groups.pop()
            self.priorities[number] = self._priority(number)
            changed = {task.stage}
            for other in self.affected[number]:
                if (ready := self.ready_at(other)) != self.ready[other]:
                    self.ready[other] = ready
                    changed.add(self.work[other].stage)
            for stage in changed:
                choices[stage] = self._choice(stage)
        return None if any(self.groups) else jobs

    def start(self, number: int, now: int) -> Job:
        task = self.work[number]
        job = Job(number, len(self.ends[number]), now, now + task.duration.work)
        self.ends[number].append(job.end)
        self.free_at[task.stage] = job.end
        return job

    def _is_unfinished(self, number: int) -> bool:
        return len(self.ends[number]) < self.work[number].trips

    def _choice(self, stage: int) -> tuple[int, tuple[int, ...], int] | None:
        """The start, the priority and the number of the task that the stage would run next."""
        if not self.groups[stage]:
            return None
        group, free_at = self.groups[stage][-1], self.free_at[stage]
        choices = [
            (max(ready, free_at), self.priorities[number], number)
            for number in group
            if (ready := self.ready[number]) is not None
        ]
        for choice in sorted(choices):
            if self.work[choice[-1]].phase != FORWARD or self._may_start(choice[-1], group):
                return choice
        return None

    def _may_start(self, forward: int, group: Sequence[int]) -> bool:
        work, trip = self.work, len(self.ends[forward])
        if self.rule.in_rounds:
            rivals = [n for n in group if work[n].phase == FORWARD and self._is_unfinished(n)]
            if forward != min(rivals, key=self.priorities.__getitem__):
                return False
        if self.rule.alternates:
            lead = self.stages - work[forward].stage
            backward = (n for n in group if work[n].phase == BACKWARD and self._is_unfinished(n))
            if any(trip >= len(self.ends[number]) + lead for number in backward):
                return False
        return self._is_admitted(forward, group)

    def _is_admitted(self, forward: int, group: Sequence[int]) -> bool:
        """The oldest micro-batch always goes on, and others leave it room for all of the stage's
        chunks. A weaker rule can fill the memory with micro-batches that wait for it."""
        started: dict[int, int] = {}
        finished: dict[int, int] = {}
        for number in group:
            chunk, trips = self.work[number].chunk, len(self.ends[number])
            if trips >= started.get(chunk, 0):
                started[chunk] = trips
            if trips <= finished.get(chunk, trips):
                finished[chunk] = trips
        task, trip, oldest = self.work[forward], len(self.ends[forward]), min(finished.values())
        if trip == oldest or trip < started[task.chunk]:
            return True
        in_flight = sum(started.values()) - sum(finished.values())
        reserved = list(started.values()).count(oldest)
        return in_flight + reserved < self.limits[task.stage]

    def ready_at(self, number: int) -> int | None:
        """None if the task's next trip still waits for a job to be started, or if it has none."""
        task, trip, ready = self.work[number], len(self.ends[number]), 0
        if trip == task.trips:
            return None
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


def retimed(work: Sequence[Work], jobs: Sequence[Job]) -> list[Job]:
    """The jobs of the same tasks under other durations, if each stage keeps its order."""
    stages = 1 + max(task.stage for task in work)
    scheduler = _Scheduler(work, [0] * stages, _Rule(False, False, False))
    timed = []
    for job in jobs:
        ready = scheduler.ready_at(job.task)
        assert ready is not None
        timed.append(scheduler.start(job.task, max(ready, scheduler.free_at[work[job.task].stage])))
    return timed


def best_order(
    work: Sequence[Work], stages: int, schedule: str, deferred: int = 0, chunks: int | None = None
) -> list[Job]:
    """`work` must be in an order in which it can run. Without strict rounds no rule deadlocks."""
    limits = [in_flight_limit(schedule, stages, stage, deferred, chunks) for stage in range(stages)]
    return list(_best_order(tuple(work), schedule, tuple(limits)))


@lru_cache(maxsize=4)
def _best_order(work: tuple[Work, ...], schedule: str, limits: tuple[int, ...]) -> list[Job]:
    """Pricing, measuring and lowering a plan all ask for its order."""
    rules = [
        _Rule(
            forward_first,
            schedule == INTERLEAVED and variant,
            schedule in SPLIT_BACKWARD and variant,
        )
        for forward_first, variant in itertools.product((False, True), repeat=2)
    ]
    rules = list(dict.fromkeys(rules))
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
            frozenset((numbers[other], lag) for other, lag in tasks.needs(task)),
        )
        for task in tasks.tasks
    ]
    chunks = record.chunks_a_stage(tasks.stages)
    return best_order(work, tasks.stages, record.schedule, record.deferred, chunks)
