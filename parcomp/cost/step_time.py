"""A quick estimate of the time that the scheduled program of a plan will take.

The search asks for hundreds, so nothing is lowered. Instead each collective gets the span of work
that it could hide behind, and the estimate counts what the best schedule leaves exposed.
`simulation.py` times the real schedule of the plan that wins.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from parcomp.analysis.graph import Graph
from parcomp.cost.priced_plan import PricedPlan, Resharding
from parcomp.cost.prices import Part
from parcomp.cost.stretches import Stretches
from parcomp.cost.value_groups import Use, ValueGroup

_AT_ONCE, _EARLY, _LATE = range(3)
"""When a collective can run: between the op that makes its operand and the one that reads it, as
early as wanted like a weight's gather, or as late as wanted like a gradient's reduction."""
_IDLE_AT_SWITCH = 0.5
"""A collective ends, on average, halfway through an op."""
_IDLE_AT_WINDOW = 0.25
"""The scheduler leaves a gap of up to half a collective empty."""
_MOST_IDLE = 0.3
"""It sends several of one group in a row and fills gaps with small ones, so the link idles beside
no more than this share of the work."""


class StepTime(NamedTuple):
    seconds: float
    compute: float
    """The seconds of local work."""
    overlappable: float
    """The seconds of the collectives of weights and gradients that run beside products."""
    bytes_sent: int


class Load(NamedTuple):
    """What a plan asks of a device in a step, over all trips of its loops."""

    work: np.ndarray
    """For each node, the seconds of its op and of the local part of the reshards beside it."""
    weighted_work: np.ndarray
    """The same for all the nodes that each one stands for."""
    collectives: _Collectives
    bytes_sent: float


class _Collectives(NamedTuple):
    """An entry for each. `start` and `due` are points of `Stretches`."""

    when: np.ndarray
    stretch: np.ndarray
    start: np.ndarray
    due: np.ndarray
    seconds: np.ndarray
    weight: np.ndarray
    """For how many it stands, in a folded step."""
    group: np.ndarray


class StepTimer:
    def __init__(
        self,
        graph: Graph,
        group_of: np.ndarray,
        runs: np.ndarray,
        launches: np.ndarray,
        overlap: float,
        parts: np.ndarray | None = None,
    ) -> None:
        """`runs` says how often each node group runs, and `launches` how many seconds one run
        takes the host. `parts` is that of `Stretches`.

        The parts of a folded step are timed as they stand, and its whole as what it stands for.
        """
        self.stretches = Stretches(graph, parts)
        self._group_of, self._overlap = group_of, overlap
        self._node_runs = (runs / np.bincount(group_of, graph.weights))[group_of]
        self._launches = launches[group_of] * self._node_runs
        self._weights = self._traffic_weights = np.ones(len(graph))
        if graph.folding and parts is None:
            self._weights, self._traffic_weights = graph.weights, graph.folding.traffic_weights
        self._spans: dict[Hashable, list[np.ndarray]] = {}

    def can_hide(self, values: ValueGroup, use: Use | None) -> bool:
        """Whether products run beside the reshard for a use, or for None beside the reduction.

        None do for the weight of a stretch's first product, nor for the gradient of its last.
        """
        stretches = self.stretches
        if use is None or use.is_result:
            return bool(stretches.products_after[stretches.made_at[values.nodes[0]]])
        reader = stretches.read_at[values.use_times[values.uses.index(use)][-1]]
        stretch = stretches.of_node[reader]
        if stretches.is_cold[stretch]:
            return bool(stretches.products_before[reader])
        return bool(stretches.has_products[stretch])

    def time(self, plan: PricedPlan) -> StepTime:
        load = self.load(plan)
        when, stretch, _, _, seconds, weight, _ = load.collectives
        can_hide = (when != _AT_ONCE) & self.stretches.has_products[stretch]
        overlappable = (seconds * weight)[can_hide].sum()
        total, compute = self.stretch_seconds(load).sum(), load.weighted_work.sum()
        return StepTime(float(total), float(compute), float(overlappable), round(load.bytes_sent))

    def load(self, plan: PricedPlan) -> Load:
        stretches, nodes = self.stretches, len(self._group_of)
        per_op = plan.ops.compute, plan.ops.communication, plan.ops.bytes_sent
        work, inside, sent = (costs[self._group_of] * self._node_runs for costs in per_op)

        spans, prices = [np.zeros((5, 0), int)], [(0, *Part())]
        for resharding in plan.reshardings:
            for span, hop in zip(self._spans_of(resharding), resharding.hop_prices):
                for part in hop.parts:
                    spans.append(span)
                    prices.append((resharding.producer.trips, *part))
        when, node, start, due, value = np.concatenate(spans, axis=1)
        each = np.repeat(np.array(prices), [span.shape[1] for span in spans], axis=0)
        runs, compute, communication, bytes_sent, group, latency, share, *bulk = each.T
        weights, weight = self._weights, self._traffic_weights[value]
        weighted_work = work * weights + np.bincount(node, runs * compute * weights[value], nodes)
        work = work + np.bincount(node, runs * compute, nodes)
        if self._launches.any():
            waits = self._waits_for_host(weighted_work)
            work, weighted_work = work + waits, weighted_work + waits * weights
        seconds = runs * communication
        hops = _Collectives(when, stretches.of_node[node], start, due, seconds, weight, group)
        hops = _in_buckets(hops, stretches.bodies[hops.stretch], runs, latency, share, bulk)
        # Where no products run, what follows a reduction is the update that waits for it.
        is_awaited = (latency > 0) & ~stretches.has_products[hops.stretch]
        hops.when[is_awaited], hops.due[is_awaited] = _AT_ONCE, start[is_awaited]

        # An op waits for the collectives inside it, such as those for its halos.
        ops = np.flatnonzero(inside)
        points = stretches.before_reading[ops]
        within = np.full(len(ops), _AT_ONCE), stretches.of_node[ops], points, points, inside[ops]
        joined = [np.concatenate(pair) for pair in zip(hops, (*within, weights[ops], 0 * ops))]
        collectives = _Collectives(*joined)
        collectives = _chosen(collectives, collectives.seconds > 0)
        # Not with `@`, which wakes the threads of BLAS, and they then spin beside the search.
        all_sent = (sent * weights).sum() + (runs * weights[value] * bytes_sent).sum()
        return Load(work, weighted_work, collectives, all_sent)

    def _waits_for_host(self, weighted_work: np.ndarray) -> np.ndarray:
        """The host runs ahead, so only the sums of a stretch count. Its time and the device's add
        as squares: the longer one decides, but the host does not stay ahead throughout. Each of
        the stretch's kernels gets an equal part of the wait."""
        stretch = self.stretches.of_node
        host = np.bincount(stretch, self._launches * self._weights)
        device = np.bincount(stretch, weighted_work)
        lacking = np.hypot(host, device) - device
        return self._launches * (lacking / np.where(host > 0, host, 1))[stretch]

    def _spans_of(self, resharding: Resharding) -> list[np.ndarray]:
        """For each hop a column for each value: when it can run, beside which node, from which
        point, up to which, and the value's node. Many plans share it, as no layout matters."""
        if (course := resharding.course) not in self._spans:
            self._spans[course] = self._find_spans(resharding)
        return self._spans[course]

    def _find_spans(self, resharding: Resharding) -> list[np.ndarray]:
        parents = [parent for parent, _ in resharding.route.hops]
        stretches, values = self.stretches, resharding.values
        never = len(self._group_of)
        readers = np.full((len(parents) + 1, len(values.nodes)), never)
        for use, copy, times in zip(values.uses, resharding.route.served, values.use_times):
            if not use.is_result:
                readers[copy] = np.minimum(readers[copy], times)
        for copy in range(len(parents), 0, -1):
            readers[parents[copy - 1]] = np.minimum(readers[parents[copy - 1]], readers[copy])

        maker, made = stretches.made_at[values.nodes], stretches.after_making[values.nodes]
        is_background, spans = resharding.producer.overlappable, []
        for copy, first in enumerate(readers[1:], 1):
            is_read, first = first < never, np.minimum(first, never - 1)
            due = np.where(is_read, stretches.before_reading[first], never)
            if (copy == 1 and resharding.source.partial) or not is_read.all():
                when = np.full(len(first), _LATE if is_background else _AT_ONCE)
                spans.append(np.array([when, maker, made, due, values.nodes]))
                continue
            reader = stretches.read_at[first]
            stretch = stretches.of_node[reader]
            # The ops before a stretch's first product count with the stretch before it.
            between = stretches.products_after[maker] + stretches.products_before[reader]
            later = abs(stretch - stretches.of_node[maker])
            is_ready = is_background | (later > 1) | ((later == 1) & (between > 0))
            when = np.where(is_ready & stretches.has_products[stretch], _EARLY, _AT_ONCE)
            spans.append(np.array([when, reader, due, due, values.nodes]))
        return spans

    def stretch_seconds(self, load: Load) -> np.ndarray:
        """Hiding a collective for a second takes `overlap` seconds of work; the rest is lost."""
        stretches, count = self.stretches, len(self.stretches)
        work = load.work[stretches.order]
        everything = load.collectives
        traffic = np.bincount(everything.stretch, everything.seconds * everything.weight, count)
        free_work = np.bincount(stretches.of_node, load.weighted_work, count)
        seconds = free_work + traffic
        if not len(everything.seconds) or not self._overlap:
            return seconds
        done = np.append(0, work.cumsum())
        urgent = _sorted(_chosen(everything, everything.when == _AT_ONCE))
        # An urgent one hides behind the ops up to its reader, or up to the next that is urgent.
        until = np.minimum(urgent.due, stretches.ends[urgent.stretch])
        until[:-1] = np.minimum(until[:-1], urgent.start[1:])
        slack = np.maximum(done[until] - done[urgent.start], 0)
        hidden = np.minimum(self._overlap * urgent.seconds, slack)
        taken = np.bincount(urgent.stretch, hidden * urgent.weight, count)
        seconds, free_work = seconds - taken, free_work - taken

        others = _sorted(_chosen(everything, everything.when != _AT_ONCE))
        if not len(others.seconds):
            return seconds
        free = done - np.append(0, np.bincount(urgent.start, hidden, len(done)).cumsum()[:-1])
        weights = self._weights[stretches.order]
        windows = _usual_windows(stretches, np.maximum.accumulate(free), urgent.start, weights)
        needs = np.minimum(self._overlap * others.seconds, windows[others.stretch])
        idle = self._idle_at_switches(load, others) + _idle_at_windows(urgent, others, needs, count)
        free_work -= np.minimum(idle, _MOST_IDLE * free_work)
        return seconds - np.minimum(_hidden_work(stretches, free, others, needs), free_work.clip(0))

    def _idle_at_switches(self, load: Load, others: _Collectives) -> np.ndarray:
        """For each stretch, the work beside which the link idles. Another group's collective can
        start only between two ops, once the last group's have been awaited."""
        stretch, count = others.stretch, len(self.stretches)
        is_switch = (others.group[1:] != others.group[:-1]) & (stretch[1:] == stretch[:-1])
        if not is_switch.any():
            return np.zeros(count)
        least = np.minimum(others.weight[1:], others.weight[:-1])
        switches = np.bincount(stretch[1:], is_switch * least, count)
        work = np.bincount(self.stretches.of_node, load.weighted_work, count)
        squares = np.bincount(self.stretches.of_node, load.weighted_work * load.work, count)
        usual_op = squares / np.where(work > 0, work, 1)
        return _IDLE_AT_SWITCH * switches * usual_op


def _idle_at_windows(
    urgent: _Collectives, others: _Collectives, needs: np.ndarray, count: int
) -> np.ndarray:
    """The same for the end of each window, which whole collectives seldom fill exactly."""
    total = np.bincount(others.stretch, needs * others.weight, count)
    squares = np.bincount(others.stretch, needs**2 * others.weight, count)
    ends_window = np.diff(urgent.start, prepend=-1) > 0
    windows = np.bincount(urgent.stretch, urgent.weight * ends_window, count)
    return _IDLE_AT_WINDOW * windows * squares / np.where(total > 0, total, 1)


def _chosen(collectives: _Collectives, index: np.ndarray) -> _Collectives:
    return _Collectives(*[column[index] for column in collectives])


def _sorted(collectives: _Collectives) -> _Collectives:
    return _chosen(collectives, np.lexsort((collectives.start, collectives.stretch)))


def _in_buckets(
    hops: _Collectives,
    body: np.ndarray,
    runs: np.ndarray,
    latency: np.ndarray,
    share: np.ndarray,
    bulk: list[np.ndarray],
) -> _Collectives:
    """Merges the reductions of gradients. A bucket pays one latency, and starts with its last.

    Those that share a bucket have one group and one kind. The latency tells the kind. `bulk` has
    the last two fields of each `Part`.
    """
    is_member = (hops.when == _LATE) & (latency > 0)
    members = np.flatnonzero(is_member)
    if len(members) < 2:
        return hops
    keys = np.array([latency, hops.group, body])
    members = members[np.lexsort((hops.start[members], *keys[:, members]))]
    kinds = keys[:, members].T.tolist()
    firsts, filled = [], 0.0
    for position, part in enumerate(share[members].tolist()):
        if not position or kinds[position] != kinds[position - 1] or filled + part > 1:
            firsts.append(position)
            filled = 0.0
        filled += part
    lasts = members[np.append(firsts[1:], len(members)).astype(int) - 1]
    paid = runs * latency
    transfers = np.add.reduceat(((hops.seconds - paid) * hops.weight)[members], firsts)
    # In a folded step, a bucket stands for as many as its members would fill.
    buckets = np.add.reduceat((share.clip(max=1) * hops.weight)[members], firsts).clip(1)
    bulk_transfer, waits = bulk
    in_bulk = np.add.reduceat((runs * bulk_transfer * hops.weight)[members], firsts)
    transfers = np.minimum(transfers, in_bulk + buckets * (runs * waits)[lasts])
    seconds, weight = np.where(is_member, 0, hops.seconds), hops.weight.astype(float)
    seconds[lasts], weight[lasts] = transfers / buckets + paid[lasts], buckets
    return hops._replace(seconds=seconds, weight=weight)


def _usual_windows(
    stretches: Stretches, free: np.ndarray, cuts: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """An urgent collective queues behind any other, so none hides for longer than the *window*
    between two. For each stretch, this is the work in the window of its mean moment."""
    borders = np.bincount(np.append(stretches.starts, cuts[cuts < stretches.ends[-1]])).nonzero()[0]
    sizes = np.diff(free[np.append(borders, stretches.ends[-1])])
    stretch = np.searchsorted(stretches.starts, borders, side="right") - 1
    moments = np.add.reduceat(np.diff(free) * weights, borders)
    total = np.bincount(stretch, moments, len(stretches))
    return np.bincount(stretch, moments * sizes, len(stretches)) / np.where(total > 0, total, 1)


def _hidden_work(
    stretches: Stretches, free: np.ndarray, collectives: _Collectives, needs: np.ndarray
) -> np.ndarray:
    """For each stretch, the work that runs beside these collectives, of which each `needs` some.

    That is all they need, less what the first gathers find no work before them for, and what the
    last reductions find none after them for.
    """
    stretch, count = collectives.stretch, len(stretches)
    first, last = free[stretches.starts], free[stretches.ends]
    is_late, now = collectives.when == _LATE, free[collectives.start]
    shortfalls = np.zeros((2, count))
    for shortfall, own in zip(shortfalls, (~is_late & stretches.is_cold[stretch], is_late)):
        each, where = needs[own], stretch[own]
        totals = np.bincount(where, each, count)
        after = totals.cumsum()[where] - each.cumsum()
        if own is is_late:
            lacking = each + after - (last[where] - now[own])
        else:
            lacking = totals[where] - after - (now[own] - first[where])
        np.maximum.at(shortfall, where, lacking)
    return (np.bincount(stretch, needs * collectives.weight, count) - shortfalls.sum(0)).clip(0)


def exposed_fraction(time: StepTime, overlap: float) -> float:
    """What one more second of overlappable communication would add to the step."""
    if overlap * time.overlappable <= time.compute:
        return 1 - overlap
    return 1.0
