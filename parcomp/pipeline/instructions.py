"""What each stage of a pipeline does, in order: run tasks, send, receive and wait.

Tensors move in *bundles*, which are lists that the same tasks write and read. This file needs only
the standard library, as emitted programs contain it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

Key = tuple[int, int]
"""A bundle, and the trip that it belongs to. Arguments belong to trip 0."""


class Access(NamedTuple):
    bundle: int
    trip: int | None = None
    """None for the task's own trip, less `lag`."""
    lag: int = 0

    def key(self, own_trip: int) -> Key:
        return self.bundle, own_trip - self.lag if self.trip is None else self.trip


class TaskFlow(NamedTuple):
    """A task takes the tensors of the bundles that it reads, and gives those that it writes."""

    stage: int
    reads: Sequence[Access]
    writes: Sequence[Access]


class Dataflow(NamedTuple):
    stages: int
    tasks: Sequence[TaskFlow]
    arguments: Sequence[tuple[int, int, Sequence[int]]]
    """For each bundle of arguments: its stage, its number, and the arguments' positions."""
    results: Sequence[tuple[int, Key, int]]
    """For each result: its stage, its bundle, and its position in that."""
    order: Sequence[tuple[int, int]]
    """The task and the trip of every job of every stage, by the time at which it should start."""


class Run(NamedTuple):
    task: int
    trip: int
    reads: list[Key]
    writes: list[Key]
    spent: list[Key]
    """The bundles among `reads` that the stage does not need again."""


class Send(NamedTuple):
    """Starts sending. Each device sends its shards to its counterpart in the stage `peer`."""

    key: Key
    peer: int


class Receive(NamedTuple):
    """Starts receiving. Two stages list the messages between them in the same order."""

    key: Key
    peer: int


class AwaitSend(NamedTuple):
    key: Key
    peer: int


class AwaitReceive(NamedTuple):
    key: Key
    peer: int


class Drop(NamedTuple):
    """The stage does not need the bundle, though a send may still hold it."""

    key: Key


Instruction = Run | Send | Receive | AwaitSend | AwaitReceive | Drop


def stage_instructions(flow: Dataflow) -> list[list[Instruction]]:
    """Each stage's list follows the one order of all jobs. So a stage only ever waits for what
    others do earlier in that order, and no cycle of waits can form."""
    first_read: dict[Key, dict[int, int]] = defaultdict(dict)
    last_read: dict[tuple[Key, int], int] = {}
    for now, (number, trip) in enumerate(flow.order):
        task = flow.tasks[number]
        for access in task.reads:
            first_read[access.key(trip)].setdefault(task.stage, now)
            last_read[access.key(trip), task.stage] = now
    end = len(flow.order)
    for stage, key, _ in flow.results:
        first_read[key].setdefault(stage, end)
        last_read[key, stage] = end

    lists: list[list[Instruction]] = [[] for _ in range(flow.stages)]
    arrivals: dict[int, list[tuple[Key, int, int]]] = defaultdict(list)

    def publish(key: Key, stage: int) -> None:
        for peer, needed_at in first_read[key].items():
            if peer != stage:
                lists[stage].append(Send(key, peer))
                lists[peer].append(Receive(key, stage))
                arrivals[needed_at].append((key, stage, peer))
        if stage not in first_read[key]:
            lists[stage].append(Drop(key))

    def await_arrivals(now: int) -> None:
        for key, sender, receiver in arrivals.pop(now, ()):
            lists[sender].append(AwaitSend(key, receiver))
            lists[receiver].append(AwaitReceive(key, sender))

    for stage, bundle, _ in flow.arguments:
        publish((bundle, 0), stage)
    for now, (number, trip) in enumerate(flow.order):
        await_arrivals(now)
        task = flow.tasks[number]
        reads = [access.key(trip) for access in task.reads]
        writes = [access.key(trip) for access in task.writes]
        spent = [key for key in reads if last_read[key, task.stage] == now]
        lists[task.stage].append(Run(number, trip, reads, writes, spent))
        for key in writes:
            publish(key, task.stage)
    await_arrivals(end)
    return lists
