"""Which gradients travel together. Group 1 holds those that are ready last."""

from __future__ import annotations

import math
from collections import defaultdict

from parcomp.analysis.graph import Graph
from parcomp.api.options import Options
from parcomp.errors import ParcompError
from parcomp.search.classic.costs import work
from parcomp.sharding.layout import count, shard_bytes
from parcomp.sharding.rule import RESULT

_ROOT = -1


def assign_buckets(graph: Graph, options: Options) -> dict[int, int]:
    """The group of each trainable parameter that has copies, for a placed forward graph."""
    if options.fusion_algorithm == 1:
        _check_shares(options)
    elif options.fusion_algorithm == 2:
        _check_timing(options)
    elif not options.fusion_bytes:
        return {}
    positions = _positions(graph, options.fusion_distance)
    copied = [p for p in positions if count(graph.layouts(p)[RESULT].axes) < graph.devices]
    if not copied:
        return {}
    if options.fusion_algorithm == 1:
        groups = _by_share(positions, options)
    elif options.fusion_algorithm == 2:
        groups = _by_timing(graph, positions, options)
    else:
        groups = _by_size(graph, {p: positions[p] for p in copied}, options.fusion_bytes or 0)
    return {parameter: groups[parameter] for parameter in sorted(copied) if groups}


def _positions(graph: Graph, distance: str) -> dict[int, int]:
    """For each parameter, how much backward work is done before its gradient is ready."""
    needed = graph.ancestors(graph.outputs)
    nodes = [node for node in graph.computed if needed[node]]
    durations = {node: work(graph.signatures[node], graph.layouts(node))[0] for node in nodes}
    parameters = [n for n, argument in enumerate(graph.arguments) if argument.role == "parameter"]
    anchors = {p: [user for user, _ in graph.uses[p] if needed[user]] for p in parameters}
    if distance == "wave_sum":
        reached = _wave_sums(graph, durations, {a for users in anchors.values() for a in users})
    else:
        reached = {}
        for node in reversed(nodes):
            later = (reached.get(user, 0) for user, _ in graph.uses[node])
            reached[node] = durations[node] + max(later, default=0)
    return {p: max(reached[a] for a in users) for p, users in anchors.items() if users}


def _wave_sums(graph: Graph, durations: dict[int, int], anchors: set[int]) -> dict[int, int]:
    """Adds up branches rather than taking the longest, as an early MindSpore did."""
    links: dict[int, dict[int, int]] = {}
    for node in (*durations, _ROOT):
        links[node] = {}
        for operand in graph.outputs if node == _ROOT else graph.operands[node]:
            onward = {operand: 0} if operand in anchors else links.get(operand, {})
            for anchor, length in onward.items():
                links[node].setdefault(anchor, length + durations[operand])
    early, wave = {_ROOT: 0}, [_ROOT]
    sums: dict[int, int] = defaultdict(int)
    while wave:
        fresh: dict[int, int] = defaultdict(int)
        for node in wave:
            for anchor, length in links[node].items():
                sums[anchor] += early[node] + length
                if anchor not in early:
                    fresh[anchor] += early[node] + length
        early.update(fresh)
        wave = list(fresh)
    return sums


def _check_shares(options: Options) -> None:
    if not 0 <= options.fusion_tail_percent <= 1:
        raise ParcompError(
            f"fusion_tail_percent is {options.fusion_tail_percent:g}; use a share from 0 to 1"
        )


def _by_share(positions: dict[int, int], options: Options) -> dict[int, int]:
    times, head = options.fusion_times, (1 - options.fusion_tail_percent) * max(positions.values())
    if times < 2 or not head:
        return {}
    return {
        parameter: 1 if x > head else times + 1 - max(math.ceil(x * (times - 1) / head), 1)
        for parameter, x in positions.items()
    }


def _check_timing(options: Options) -> None:
    for key in ("tail_time", "inherent_time", "bandwidth", "computation_time"):
        if getattr(options, f"fusion_{key}") <= 0:
            raise ParcompError(f"fusion algorithm 2 needs fusion_{key} above 0; raise it")
    if options.fusion_tail_time <= options.fusion_inherent_time:
        raise ParcompError(
            "fusion algorithm 2 needs fusion_tail_time above fusion_inherent_time; raise it"
        )


def _by_timing(graph: Graph, positions: dict[int, int], options: Options) -> dict[int, int]:
    def elements_within(time: float) -> float:
        return (time - options.fusion_inherent_time) / options.fusion_bandwidth

    groups, group, size = {}, 1, 0
    top = last = max(positions.values())
    budget = elements_within(options.fusion_tail_time)
    for parameter in sorted(positions, key=lambda p: -positions[p]):
        if positions[parameter] != last and 0 < budget <= size:
            budget = elements_within((top - last) * options.fusion_computation_time)
            group, size, top = group + 1, 0, last
        groups[parameter], last = group, positions[parameter]
        size += math.prod(graph.layouts(parameter)[RESULT].local_shape(graph.spec(parameter).shape))
    return groups


def _by_size(graph: Graph, positions: dict[int, int], limit: int) -> dict[int, int]:
    groups, group, size = {}, 1, 0
    for parameter in sorted(positions, key=lambda p: -positions[p]):
        shard = shard_bytes(graph.spec(parameter), graph.layouts(parameter)[RESULT])
        if size and size + shard > limit:
            group, size = group + 1, 0
        groups[parameter], size = group, size + shard
    return groups
