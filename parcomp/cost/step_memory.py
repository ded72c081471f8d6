"""The memory of a step on one device. A time is the number of the node that runs then."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from parcomp.analysis.graph import Graph
from parcomp.analysis.liveness import profile
from parcomp.cost.node_info import NodeInfo, Role
from parcomp.cost.priced_plan import PricedPlan, Resharding
from parcomp.cost.prices import Prices
from parcomp.cost.stage_shares import stage_shares
from parcomp.cost.value_groups import Uses, ValueGroup
from parcomp.sharding.layout import held_spec


class Peak(NamedTuple):
    bytes: int
    time: int


class Lifetimes(NamedTuple):
    """For each of several values, the first and the last time at which it is held."""

    first: np.ndarray
    last: np.ndarray

    def live_at(self, time: int) -> np.ndarray:
        return (self.first <= time) & (time <= self.last)


class _Buffers(NamedTuple):
    """Several buffers of one size."""

    first: np.ndarray
    last: np.ndarray
    size: float
    copied: np.ndarray | None = None
    """The nodes whose values they are copies of. None for scratch, which is there once."""


def _joined(buffers: Sequence[_Buffers]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    firsts, lasts, sizes, _ = zip(*buffers)
    each_size = np.repeat(np.array(sizes, float), list(map(len, firsts)))
    return np.concatenate(firsts), np.concatenate(lasts), each_size


class StepMemory:
    """Finds the peak of any plan of one graph.

    `lifetimes` are those of the nodes' values in a plan that reshards nothing. A plan adds its
    copies to them, and may free a value earlier.
    """

    def __init__(
        self,
        graph: Graph,
        uses: Uses,
        group_of: np.ndarray,
        infos: Sequence[NodeInfo],
        value_groups: Sequence[ValueGroup],
        prices: Prices,
    ) -> None:
        self._group_of, self._infos, self._prices = group_of, infos, prices
        self._sources = [v for v in value_groups if infos[v.producer].role is Role.SOURCE]
        self._times, self._end = np.arange(len(graph)), len(graph) - 1
        # The caller keeps each argument, unless it donates it to the result that updates it.
        self._kept_by_caller = self._times < graph.first_op
        self._kept_by_caller[[r.updates for r in graph.results if r.updates is not None]] = False
        # All results of an op appear when its leader runs, and the arguments are there at once.
        first = np.array(graph.leaders, np.int64)
        first[: graph.first_op] = 0
        self._read_until = self._times.copy()
        """For each node, the last time at which it needs its operands."""
        self._is_buffer = np.ones(len(graph))
        """Zero for a loop's invariant, which is its operand under another name."""
        self._rows = np.ones(len(graph))
        """For a loop's slice, how many rows like its value the operand has. Otherwise one."""
        for loop in graph.loops:
            _, sliced, invariant = map(list, loop.op.roles(loop.inputs))
            self._read_until[sliced + invariant] = loop.results.start
            self._is_buffer[invariant] = 0
            self._rows[sliced] = loop.op.trips
            # A carry's last value appears after the loop, while a stack is filled throughout.
            first[loop.results] = loop.results
            first[loop.stacks] = loop.inputs.start
        last, until = self._times.copy(), self._read_until[uses.edges.users]
        np.maximum.at(last, uses.edges.values, np.where(uses.is_result, self._end, until))
        self._last_counted = np.maximum(last, self._read_until)
        """As `last`, but a port stays for as long as its operand. It is for `live_counts`."""
        last[self._kept_by_caller] = self._last_counted[self._kept_by_caller] = self._end
        self.lifetimes = Lifetimes(first, last)
        self._stages = stage_shares(graph, last)
        self.shares = np.max([stage.values for stage in self._stages], axis=0)
        """For each node, how much of its value counts. Without stages, all of it does."""
        self._folding = graph.folding
        self._is_held = np.array([info.role is not Role.SOURCE for info in infos], bool)
        self._copies: dict[Hashable, list[Lifetimes]] = {}

    def live_counts(self, time: int) -> np.ndarray:
        """For each node group, how many of its values are held at `time`.

        This is what the solver sees of memory. A port's placement decides the copy of its operand
        that the loop reads, so the port is charged for that copy: a slice for all its rows.
        """
        lifetimes, nodes, counts = self._unfolded(
            self.lifetimes.first, self._last_counted, self._times
        )
        live = lifetimes.live_at(time)
        counts = counts * (self._rows * self.shares)[nodes]
        return np.bincount(self._group_of[nodes[live]], counts[live], len(self._infos))

    def _unfolded(
        self, first: np.ndarray, last: np.ndarray, nodes: np.ndarray
    ) -> tuple[Lifetimes, np.ndarray, np.ndarray]:
        """The lifetimes of the nodes' buffers and of those that folding left out, with the position
        in `nodes` and the number of each.

        The layers that are left out run in no time, right after each visit of the weighted layer.
        So their buffers come and go then, and one that does not outlast a visit is never seen.
        """
        positions = np.arange(len(nodes))
        if self._folding is None:
            return Lifetimes(first, last), positions, np.ones(len(nodes))
        weights, ends = self._folding.weights[nodes], self._folding.visit_ends
        made = np.where(first == 0, 0, ends[first] + 1)
        freed = np.where(last == self._end, last, ends[last])
        more = (weights > 1) & (made <= freed)
        return (
            Lifetimes(np.append(first, made[more]), np.append(last, freed[more])),
            np.append(positions, positions[more]),
            np.append(np.ones(len(nodes)), weights[more] - 1),
        )

    def peak(self, plan: PricedPlan) -> Peak:
        """Counts the values, their resharded copies, and the scratch of ops and reshards."""
        last = self.lifetimes.last.copy()
        buffers = list(self._source_buffers(plan))
        for resharding in plan.reshardings:
            if (course := resharding.course) not in self._copies:
                self._copies[course] = self._copy_lifetimes(resharding)
            original, *copies = self._copies[course]
            buffers += self._copy_buffers(resharding, copies)
            # A value is freed as soon as its copies can serve the uses that remain.
            last[resharding.values.nodes] = original.last
        last[self._kept_by_caller] = self._end
        value_bytes = (plan.ops.shard_bytes * self._is_held)[self._group_of]
        scratch_bytes = (plan.ops.scratch_bytes * self._is_held)[self._group_of]
        scratch = self._profile(self._times, self._times, scratch_bytes)
        if brief := [each for each in buffers if each.copied is None]:
            scratch += self._profile(*_joined(brief))
        held = self._by_stage(last, value_bytes * self._is_buffer) + scratch
        if copied := [each for each in buffers if each.copied is not None]:
            firsts, lasts, sizes = _joined(copied)
            nodes = np.concatenate([each.copied for each in copied if each.copied is not None])
            held += [
                self._held(firsts, lasts, sizes * x.copies[nodes], nodes) for x in self._stages
            ]
        fullest = held.max(axis=0)
        return Peak(int(fullest.max()), int(fullest.argmax()))

    def _held(
        self, first: np.ndarray, last: np.ndarray, sizes: np.ndarray, nodes: np.ndarray
    ) -> np.ndarray:
        if self._folding is None:
            return self._profile(first, last, sizes)
        lifetimes, buffers, counts = self._unfolded(first, last, nodes)
        return self._profile(*lifetimes, sizes[buffers] * counts)

    def _by_stage(self, last: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """What the nodes' values take at each time, in a row for each stage that is watched."""
        first, nodes = self.lifetimes.first, self._times
        return np.array([self._held(first, last, sizes * x.values, nodes) for x in self._stages])

    def _least_sizes(self, devices: int) -> np.ndarray:
        by_group = [0 if i.role is Role.SOURCE else i.spec.nbytes / devices for i in self._infos]
        return np.array(by_group, float)[self._group_of] * self._is_buffer

    def least_profile(self, devices: int) -> np.ndarray:
        """The bytes held at each time, if every value is split evenly over all devices."""
        return self._by_stage(self.lifetimes.last, self._least_sizes(devices)).max(axis=0)

    def unsplit_profile(self, counts: np.ndarray) -> np.ndarray:
        """The bytes held at each time by the whole values of the node groups that count."""
        sizes = self._least_sizes(1) * counts[self._group_of]
        return self._held(*self.lifetimes, sizes, self._times)

    def least_peak(self, devices: int) -> tuple[int, dict[int, float]]:
        """A bound on the peak of any plan, and the bytes of each node that is held then.

        It splits every value evenly over all devices.
        """
        sizes = self._least_sizes(devices)
        held = self._profile(*self.lifetimes, sizes)
        live = self.lifetimes.live_at(int(held.argmax())).nonzero()[0].tolist()
        return int(held.max()), {node: sizes[node] for node in live}

    def _profile(self, first: np.ndarray, last: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        return profile(first, last, sizes, len(self._group_of) + 1)

    def _source_buffers(self, plan: PricedPlan) -> Iterator[_Buffers]:
        """Each use of a source holds its own shard while it runs."""
        for values in self._sources:
            spec = self._infos[values.producer].spec
            for use, times in zip(values.uses, values.use_times):
                size = self._prices.shard_bytes(spec, use.needs(plan.layouts))
                yield _Buffers(times, self._read_until[times], size)

    def _copy_lifetimes(self, resharding: Resharding) -> list[Lifetimes]:
        """For each copy of the route, when it is first and last read. Copy 0 is the value itself.

        A copy is made just before it is first read, except that a partial value is reduced at once.
        """
        values, route = resharding.values, resharding.route
        end = np.full(len(values.nodes), self._end)
        # Each starts out empty, and every read widens it.
        copies = [Lifetimes(first=end, last=values.nodes)] * (len(route.hops) + 1)

        def read(copy: int, first: np.ndarray, last: np.ndarray) -> None:
            old = copies[copy]
            copies[copy] = Lifetimes(np.minimum(old.first, first), np.maximum(old.last, last))

        for use, copy, times in zip(values.uses, route.served, values.use_times):
            read(copy, times, end if use.is_result else self._read_until[times])
        # A hop reads its parent when it makes its copy. The first hop is the one that reduces.
        for copy in range(len(route.hops), 0, -1):
            if copy == 1 and resharding.source.partial:
                copies[copy] = Lifetimes(values.nodes, copies[copy].last)
            parent, _ = route.hops[copy - 1]
            read(parent, copies[copy].first, copies[copy].first)
        return copies

    def _copy_buffers(self, resharding: Resharding, copies: list[Lifetimes]) -> Iterator[_Buffers]:
        spec, hops = held_spec(resharding.producer.spec, resharding.source), resharding.route.hops
        for (first, last), (_, layout), price in zip(copies, hops, resharding.hop_prices):
            yield _Buffers(
                first, last, self._prices.shard_bytes(spec, layout), resharding.values.nodes
            )
            if price.scratch_bytes:
                yield _Buffers(first, first, price.scratch_bytes)
