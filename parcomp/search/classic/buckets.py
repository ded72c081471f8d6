"""Which gradients are reduced together in one bucket. Bucket 1 holds those that are ready last.

A parameter's *position* is how much backward work is done before its gradient is ready.
docs/training.md states the three ways to turn positions into buckets.
"""

from __future__ import annotations

import math
from collections import defaultdict

from parcomp.analysis.graph import Graph
from parcomp.api.options import Options
from parcomp.errors import ParcompError
from parcomp.search.classic.costs import op_work
from parcomp.sharding.layout import count, shard_bytes

_BY_SHARE, _BY_TIMING = 1, 2
"""The values of the option `fusion_algorithm`."""
_RESULTS = -1
"""Stands for a node that reads all results, where the backward pass starts."""

Positions = dict[int, int]
Buckets = dict[int, int]
"""Both are by the node of a parameter."""


def assign_buckets(graph: Graph, options: Options) -> Buckets:
    """The bucket of each trainable parameter that has replicas, for a placed forward graph."""
    if options.fusion_algorithm == _BY_SHARE:
        _check_share_options(options)
    elif options.fusion_algorithm == _BY_TIMING:
        _check_timing_options(options)
    elif not options.fusion_bytes:
        return {}
    positions = _positions(graph, options.fusion_distance)
    replicated = [node for node in positions if count(graph.layout(node).axes) < graph.devices]
    if not replicated:
        return {}
    if options.fusion_algorithm == _BY_SHARE:
        buckets = _by_share(positions, options)
    elif options.fusion_algorithm == _BY_TIMING:
        buckets = _by_timing(graph, positions, options)
    else:
        assert options.fusion_bytes
        of_replicated = {node: positions[node] for node in replicated}
        buckets = _by_size(graph, of_replicated, options.fusion_bytes)
    return {node: buckets[node] for node in replicated if node in buckets}


def _positions(graph: Graph, distance: str) -> Positions:
    """The backward work of an op is taken to equal its forward work."""
    needed = graph.ancestors(graph.outputs)
    work = {}
    for node in graph.computed:
        if needed[node]:
            work[node] = op_work(graph.signatures[node], graph.layouts(node))
    users = {
        node: [user for user, _ in graph.uses[node] if needed[user]]
        for node, argument in enumerate(graph.arguments)
        if argument.role == "parameter"
    }
    if distance == "wave_sum":
        work_done = _wave_sums(graph, work, anchors=set().union(*users.values()))
    else:
        work_done = _longest_paths(graph, work)
    return {node: max(work_done[user] for user in own) for node, own in users.items() if own}


def _longest_paths(graph: Graph, work: dict[int, int]) -> dict[int, int]:
    """For each op, the work on the longest path from it to a result, its own included."""
    lengths: dict[int, int] = defaultdict(int)
    for node in reversed(work):
        lengths[node] += work[node]
        for operand in graph.operands[node]:
            producer = graph.leaders[operand]
            lengths[producer] = max(lengths[producer], lengths[node])
    return lengths


def _next_anchors(
    graph: Graph, work: dict[int, int], anchors: set[int]
) -> dict[int, dict[int, int]]:
    """For each op, the anchors that the backward pass reaches next, and the work on the way."""
    next_anchors: dict[int, dict[int, int]] = {}
    for node in (*work, _RESULTS):
        next_anchors[node] = {}
        for operand in graph.outputs if node == _RESULTS else graph.operands[node]:
            producer = graph.leaders[operand]
            beyond = {producer: 0} if producer in anchors else next_anchors.get(producer, {})
            for anchor, distance in beyond.items():
                next_anchors[node].setdefault(anchor, distance + work[producer])
    return next_anchors


def _wave_sums(graph: Graph, work: dict[int, int], anchors: set[int]) -> dict[int, int]:
    """Adds up the branches into each anchor rather than taking the longest.

    An *anchor* is an op that reads a parameter. Anchors are visited breadth first, and each hands
    on only what it got in the first wave that reached it. An early MindSpore did so, and the
    reference cases expect it.
    """
    next_anchors = _next_anchors(graph, work, anchors)
    sums: dict[int, int] = defaultdict(int)
    wave, reached = {_RESULTS: 0}, {_RESULTS}
    while wave:
        next_wave: dict[int, int] = defaultdict(int)
        for node, work_done in wave.items():
            for anchor, distance in next_anchors[node].items():
                sums[anchor] += work_done + distance
                if anchor not in reached:
                    next_wave[anchor] += work_done + distance
        reached.update(next_wave)
        wave = next_wave
    return sums


def _last_ready_first(positions: Positions) -> list[int]:
    return sorted(positions, key=lambda node: -positions[node])


def _check_share_options(options: Options) -> None:
    if not 0 <= options.fusion_tail_percent <= 1:
        raise ParcompError(
            f"fusion_tail_percent is {options.fusion_tail_percent:g}; use a share from 0 to 1"
        )


def _by_share(positions: Positions, options: Options) -> Buckets:
    """Bucket 1 takes the tail of the backward pass, and the others equal parts of its head."""
    head = (1 - options.fusion_tail_percent) * max(positions.values())
    head_parts = options.fusion_times - 1
    if head_parts < 1 or not head:
        return {}
    buckets = {}
    for node, position in positions.items():
        if position > head:
            buckets[node] = 1
        else:
            part = max(math.ceil(position * head_parts / head), 1)
            buckets[node] = options.fusion_times + 1 - part
    return buckets


def _check_timing_options(options: Options) -> None:
    for key in ("tail_time", "inherent_time", "bandwidth", "computation_time"):
        if getattr(options, f"fusion_{key}") <= 0:
            raise ParcompError(f"fusion algorithm 2 needs fusion_{key} above 0; raise it")
    if options.fusion_tail_time <= options.fusion_inherent_time:
        raise ParcompError(
            "fusion algorithm 2 needs fusion_tail_time above fusion_inherent_time; raise it"
        )


def _by_timing(graph: Graph, positions: Positions, options: Options) -> Buckets:
    """Each bucket holds what can be sent while the gradients of the later one are computed."""

    def elements_within(time: float) -> float:
        return (time - options.fusion_inherent_time) / options.fusion_bandwidth

    buckets, bucket, elements = {}, 1, 0
    bucket_top = previous = max(positions.values())
    capacity = elements_within(options.fusion_tail_time)
    for node in _last_ready_first(positions):
        # Gradients that are ready together stay together.
        if positions[node] != previous and 0 < capacity <= elements:
            capacity = elements_within((bucket_top - previous) * options.fusion_computation_time)
            bucket, elements, bucket_top = bucket + 1, 0, previous
        buckets[node], previous = bucket, positions[node]
        elements += math.prod(graph.layout(node).local_shape(graph.spec(node).shape))
    return buckets


def _by_size(graph: Graph, positions: Positions, capacity: int) -> Buckets:
    """Each bucket holds up to `capacity` bytes, or a single gradient that is larger."""
    buckets, bucket, filled = {}, 1, 0
    for node in _last_ready_first(positions):
        size = shard_bytes(graph.spec(node), graph.layout(node))
        if filled and filled + size > capacity:
            bucket, filled = bucket + 1, 0
        buckets[node] = bucket
        filled += size
    return buckets
