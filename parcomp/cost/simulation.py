"""The time of a step, from following its scheduled per-device program op by op."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cache

from parcomp.analysis.graph import Graph
from parcomp.cost.prices import Prices
from parcomp.cost.streams import Streams
from parcomp.cost.timeline import COMPUTE, EXPOSED, LINK, SEND, Repeat, Span, Timeline
from parcomp.dialects.dist import WaitOp, is_async, is_collective, traffic_of
from parcomp.dialects.expert_parallel import ExpertParallelOp
from parcomp.ir.op import Body, Op
from parcomp.pipeline.record import NANOSECONDS, Duration
from parcomp.pipeline.scheduler import Job
from parcomp.pipeline.tasks import Tasks


def seconds_by_name(graph: Graph, work: Sequence[float], lowered: Iterable[Op]) -> dict[str, float]:
    """The seconds of one run of each named op of the lowered program.

    `work` has those of each node in a whole step. A node that left no op of its name, such as a
    loop's port, counts with a neighbour that did, or else with the last such node before it.
    """
    names = {op.label for op in lowered if not op.has_body}
    named = [node for node in graph.computed if graph.name(node) in names]
    if not named:
        return {}
    totals, latest = dict.fromkeys(named, 0.0), named[0]
    for node, seconds in enumerate(work):
        if node in totals:
            totals[latest := node] += seconds
        elif seconds:
            neighbours = (*graph.operands[node], *(user for user, _ in graph.uses[node]))
            totals[next((each for each in neighbours if each in totals), latest)] += seconds
    return {graph.name(node): seconds / graph.trips[node] for node, seconds in totals.items()}


class Simulation:
    """An op takes the time that `op_seconds` has for its name. That of a node covers the ops
    without a name that lowering put around it."""

    def __init__(self, prices: Prices, op_seconds: Mapping[str, float]) -> None:
        self._prices, self._op_seconds = prices, op_seconds
        self._collective_seconds = cache(lambda moved: prices.collective(*moved).seconds)
        self._trip = cache(lambda loop: self.timeline(loop.body))

    def timeline(self, body: Body) -> Timeline:
        streams, timeline = Streams(self._prices.cluster.overlap), Timeline(0, [], [])
        self._follow(body, streams, timeline)
        timeline.seconds = streams.now
        return timeline

    def _follow(self, body: Body, streams: Streams, timeline: Timeline) -> None:
        in_flight: dict[object, Span] = {}

        def wait(transfer: Span) -> None:
            if transfer.end > streams.now:
                name = f"wait for {transfer.name}"
                timeline.spans.append(Span(COMPUTE, EXPOSED, name, streams.now, transfer.end))
                streams.wait(transfer.end)

        def send(op: Op, kind: str, seconds: float, reason: str | None) -> None:
            start = max(streams.now, streams.link_free)
            name = f"{kind}: {reason}" if reason else kind
            timeline.spans.append(Span(LINK, kind, name, start, streams.start(seconds)))
            if is_async(op):
                in_flight[op] = timeline.spans[-1]
            else:
                wait(timeline.spans[-1])

        for op in body.ops:
            if isinstance(op, ExpertParallelOp):
                strays = self._prices.strays(op.signature).communication
                send(op, "all_to_all", strays, f"stray rows of {op.label}")
            if op.has_body:
                self._follow_loop(op, streams, timeline)
            elif isinstance(op, WaitOp):
                wait(in_flight.pop(op.inputs[0].owner))
            elif is_collective(op):
                seconds = self._collective_seconds(traffic_of(op))
                send(op, op.name.removeprefix("dist."), seconds, op.attribute("reason"))
            elif seconds := self._op_seconds.get(op.label, 0.0):
                start = streams.now
                streams.compute(seconds)
                timeline.spans.append(Span(COMPUTE, op.phase, op.label, start, streams.now))

    def _follow_loop(self, loop: Op, streams: Streams, timeline: Timeline) -> None:
        """A trip awaits all its collectives, so only the first can queue behind earlier ones."""
        trip, trips = self._trip(loop), loop.signature.attrs["trips"]
        if streams.link_free > streams.now and trip.busy(LINK):
            self._follow(loop.body, streams, timeline)
            trips -= 1
        if trips and trip.seconds:
            start = streams.now
            streams.compute(trips * trip.seconds)
            timeline.repeats.append(Repeat(loop.label, start, streams.now, trips, trip))


def stage_timelines(
    tasks: Tasks, jobs: Sequence[Job], of_tasks: Sequence[Timeline]
) -> list[Timeline]:
    """Each stage runs its jobs in their order, each as soon as what it needs has arrived."""
    numbers = {task: number for number, task in enumerate(tasks.tasks)}
    needs = [[(numbers[other], lag) for other, lag in tasks.needs(task)] for task in tasks.tasks]
    durations = [tasks.record.durations.get(task.name, Duration()) for task in tasks.tasks]
    sends = [duration.send / NANOSECONDS for duration in durations]
    ends: list[list[float]] = [[] for _ in tasks.tasks]
    stages = [Timeline(0, [], []) for _ in range(tasks.stages)]
    for number, trip, _, _ in jobs:
        task, inner = tasks.tasks[number], of_tasks[number]
        stage = stages[task.stage]
        start = stage.seconds
        for needed, lag in needs[number]:
            if lag is None or trip >= lag:
                travel = sends[needed] if tasks.tasks[needed].stage != task.stage else 0
                start = max(start, ends[needed][-1 if lag is None else trip - lag] + travel)
        stage.seconds = end = start + inner.seconds
        ends[number].append(end)
        name = f"chunk {task.chunk} {task.phase}, micro-batch {trip}" if task.in_loop else task.name
        if inner.seconds:
            stage.repeats.append(Repeat(name, start, end, 1, inner))
        if sends[number]:
            stage.spans.append(Span(SEND, "send", f"send: {name}", end, end + sends[number]))
    seconds = max(stage.seconds for stage in stages)
    for stage in stages:
        stage.seconds = seconds
    return stages
