"""The time of a pipeline over a whole step, from the prices of its folded form.

Each block of the folded step is priced once. The chunks are sums of blocks, and the scheduler runs
them as it runs real tasks, with each chunk waiting only for its neighbours.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from parcomp.cost.pipeline_time import NANOSECONDS, PipelineTime
from parcomp.cost.priced_plan import PricedPlan
from parcomp.cost.step import StepCostModel
from parcomp.pipeline.record import SPLIT_BACKWARD, Duration, PipelineRecord
from parcomp.pipeline.scheduler import Job, Work, best_order, in_flight_limit, makespan, retimed
from parcomp.pipeline.tasks import BACKWARD, FORWARD, WEIGHT_GRADIENTS
from parcomp.sharding.rule import Placement

_PHASES = (FORWARD, BACKWARD, WEIGHT_GRADIENTS)
_MOST_JOBS = 2000
"""Only so many are scheduled, but at least one round of as many micro-batches as stages."""


class Deal(NamedTuple):
    """The blocks of each chunk. Chunks go to the stages in a cycle."""

    stages: int
    chunks: list[list[int]]
    orders: dict[Hashable, list[Job]]
    """The order that the scheduler found for the first plan. It is slow, so later plans keep it."""


class FoldedPipeline:
    """Prices the plans of a folded `StepCostModel` whose graph has stages."""

    def __init__(self, model: StepCostModel, block_of: np.ndarray, deal: Deal) -> None:
        self.model, self.graph, self._block_of, self._deal = model, model.graph, block_of, deal
        self._record = PipelineRecord.of(self.graph.function)
        self._loops = [loop for loop in self.graph.loops if loop.op.attribute("pipelined")]
        edges = [edge for loop in self._loops for edge in (loop.body.start, loop.body.stop)]
        self._section_of = np.searchsorted(edges, np.arange(len(self.graph)), side="right")
        """Odd inside a loop, and even between loops."""
        self._phase_of = np.array([phase != FORWARD for phase in self.graph.phases], int)
        if self._record.schedule in SPLIT_BACKWARD:
            self._split_off_weight_gradients()
        self._shape = len(edges) + 1, len(_PHASES), max(map(max, deal.chunks)) + 1
        parts = np.ravel_multi_index((self._section_of, self._phase_of, block_of), self._shape)
        self._timer = model.timer_of_parts(parts)
        self._sent = [
            node
            for loop in self._loops
            for node in loop.body
            if not self.graph.is_source(node) and self._passes_on(node)
        ]

    def _passes_on(self, node: int) -> bool:
        """Whether the next block in its direction reads the value."""
        following = self._block_of[node] + (1 if self.graph.phases[node] == FORWARD else -1)
        return any(self._block_of[user] == following for user, _ in self.graph.uses[node])

    def _split_off_weight_gradients(self) -> None:
        graph, block_of = self.graph, self._block_of
        awaited = [False] * len(graph)
        for node in (node for loop in self._loops for node in reversed(loop.body)):
            users = graph.dependents[node]
            awaited[node] = any(awaited[x] or block_of[x] != block_of[node] for x in users)
            if self._phase_of[node] and not awaited[node]:
                self._phase_of[node] = _PHASES.index(WEIGHT_GRADIENTS)

    def time(self, placements: Sequence[Placement]) -> PipelineTime:
        plan, record, stages = self.model.priced(placements), self._record, self._deal.stages
        seconds = self._block_seconds(plan)
        if not self._loops:  # The stages take turns.
            total = sum(seconds[..., blocks].sum() for blocks in self._deal.chunks)
            return PipelineTime(float(total), record)
        work, steady = self._shortened(self._work(seconds, self._sent_bytes(plan)))
        key = tuple((task.chunk, task.phase, task.trips) for task in work)
        if key not in self._deal.orders:
            chunks = record.chunks_a_stage(stages)
            jobs = best_order(work, stages, record.schedule, record.deferred, chunks)
            self._deal.orders[key] = jobs
        scheduled = makespan(retimed(work, self._deal.orders[key]))
        return PipelineTime(float(scheduled + steady) / NANOSECONDS, record)

    def bytes_between_stages(self, placements: Sequence[Placement]) -> int:
        """What one device of each stage sends to other stages in a step, summed over the stages."""
        sent, chunks = self._sent_bytes(self.model.priced(placements)), self._deal.chunks
        ends, starts = [own[-1] for own in chunks[:-1]], [own[0] for own in chunks[1:]]
        return sum(
            loop.op.trips * int(forward[ends].sum() + backward[starts].sum())
            for loop, (forward, backward, _) in zip(self._loops, sent[1::2])
        )

    def _shortened(self, work: list[Work]) -> tuple[list[Work], float]:
        """The tasks with fewer trips, if they have very many, and the time of those left out."""
        stages, trips = self._deal.stages, self._loops[0].op.trips
        rounds = max(_MOST_JOBS // (len(work) * stages), 1)
        left_out = max(trips // stages - rounds, 0) * stages
        if not left_out:
            return work, 0
        loops = itertools.groupby(work, key=lambda task: task.loop)
        pace = sum(self._pace(list(tasks)) for loop, tasks in loops if loop is not None)
        fewer = [x if x.loop is None else x._replace(trips=trips - left_out) for x in work]
        return fewer, left_out * pace

    def _pace(self, loop: Sequence[Work]) -> float:
        """Once a pipeline is full, a micro-batch takes as long as the busiest stage works on it,
        unless too few are in flight to cover the way of one through all stages and back."""
        record, stages = self._record, self._deal.stages
        busiest = np.bincount([x.stage for x in loop], [x.duration.work for x in loop]).max()
        awaited = [task for task in loop if task.phase != WEIGHT_GRADIENTS]
        if all(task.phase == FORWARD for task in awaited):
            return busiest
        chunks = record.chunks_a_stage(stages)
        in_flight = in_flight_limit(record.schedule, stages, 0, record.deferred, chunks) / chunks
        return max(busiest, sum(sum(task.duration) for task in awaited) / in_flight)

    def _block_seconds(self, plan: PricedPlan) -> np.ndarray:
        """By section, phase and block, over all trips. A block's collectives hide only behind its
        own work, which is too careful for a chunk of many."""
        timer, count = self._timer, int(np.prod(self._shape))
        seconds = timer.stretch_seconds(timer.load(plan))
        return np.bincount(timer.stretches.parts, seconds, count).reshape(self._shape)

    def _sent_bytes(self, plan: PricedPlan) -> np.ndarray:
        sent, graph = np.zeros(self._shape, int), self.graph
        for node in self._sent:
            layout = plan.layouts[self.model.group_of[node]][graph.slots[node]]
            where = self._section_of[node], self._phase_of[node], self._block_of[node]
            sent[where] += self.model.prices.shard_bytes(graph.spec(node), layout)
        return sent

    def _work(self, seconds: np.ndarray, sent: np.ndarray) -> list[Work]:
        """A stage's own order keeps its sections apart, so only tasks in loops have needs."""
        stages, chunks = self._deal.stages, self._deal.chunks
        by_chunk = np.stack([seconds[..., blocks].sum(axis=-1) for blocks in chunks], axis=-1)
        work: list[Work] = []
        for section, own in enumerate(by_chunk):
            if section % 2:
                self._add_loop(work, section, own, sent[section])
                continue
            for stage in range(stages):
                duration = Duration(round(own[:, stage::stages].sum() * NANOSECONDS))
                work.append(Work(stage, stage, FORWARD, 1, None, duration, frozenset()))
        return work

    def _add_loop(
        self, work: list[Work], section: int, seconds: np.ndarray, sent: np.ndarray
    ) -> None:
        stages, chunks, devices = self._deal.stages, self._deal.chunks, self.graph.devices
        trips = self._loops[section // 2].op.trips
        rising = range(len(chunks))
        latest: dict[int, int] = {}
        """The last task of each chunk so far."""
        passes = ((0, rising), (1, rising[::-1]), (2, rising))
        for phase, chunk in itertools.chain(*([(p, c) for c in order] for p, order in passes)):
            if not seconds[phase, chunk]:
                continue
            step = (1, -1, 0)[phase]
            needs = frozenset((latest[x], 0) for x in (chunk, chunk - step) if x in latest)
            size = sent[phase, chunks[chunk][0 if phase else -1]] if chunk + step in rising else 0
            ranks = chunk % stages * devices, (chunk + step) % stages * devices
            send = self.model.prices.send(*ranks, int(size)) if size and step else 0
            times = seconds[phase, chunk] / trips, send
            duration = Duration(*(round(each * NANOSECONDS) for each in times))
            latest[chunk] = len(work)
            work.append(
                Work(chunk % stages, chunk, _PHASES[phase], trips, section, duration, needs)
            )
