"""The work and the traffic that no placement avoids, put together."""

from __future__ import annotations

import itertools
import math
from functools import cache
from typing import NamedTuple

from parcomp.analysis.strategies import divisors
from parcomp.cost.bound.products import ProductSplits, is_product
from parcomp.cost.bound.tolls import TollNetwork
from parcomp.cost.bound.work import LeastWork
from parcomp.cost.cluster import Cluster
from parcomp.sharding.rule import Rule

_WORK_WEIGHTS = (0.5, 0.15, 0.03)
"""A step takes at least its work plus its exposed traffic, and at least all its traffic. These are
the weights of the first in the means of the two that are tried if there is much traffic."""


_NOTABLE_LAUNCH = 0.001
"""The start of one collective counts only if it takes this share of the bound."""


class _Level(NamedTuple):
    """The devices as so many equal sets, and the fastest link between two sets."""

    sets: int
    bandwidth: float


def _levels(cluster: Cluster, devices: int, fewest: int) -> list[_Level]:
    """Single devices, and the sets that the outermost link joins if every axis respects those."""
    span, crossed = 1, []
    for link in cluster.links:
        if link.size > 1 and span < devices:
            crossed.append((span, link.bandwidth))
        span *= link.size
    levels = [_Level(fewest, max(bandwidth for _, bandwidth in crossed))]
    span, bandwidth = crossed[-1]
    if 1 < span < fewest and all(span % n == 0 or n % span == 0 for n in divisors(devices)):
        levels.append(_Level(fewest // span, bandwidth))
    return levels


def _most_shards(rule: Rule) -> float:
    """Beyond that many devices, an op has only padding to give them."""
    if rule.halos or rule.flops:
        return math.inf
    return math.prod(max(factor.size, 1) for factor in rule.factors)


class _Relaxation:
    """Each product picks its split alone, and pays the tolls. Seconds are summed over devices."""

    def __init__(self, work: LeastWork, devices: int) -> None:
        graph = self._graph = work.graph
        self._cluster = work.prices.cluster
        products = set(itertools.compress(work.ops, graph.of_signatures(is_product)[work.ops]))
        self._others = work.total - sum(work.own[node] for node in products)
        repeatable = list(work.own)
        shards = graph.of_rules(_most_shards, float)
        for node in (shards < devices).nonzero()[0].tolist():
            self._others += work.own[node] * (devices / shards.item(node) - 1)
            repeatable[node] = 0
        self._network = TollNetwork(graph, work.needed, repeatable, products)
        self._splits = cache(lambda signature, sets: ProductSplits(signature, sets, self._cluster))

    def least(self, level: _Level, exposed: float) -> float:
        """The work, plus the traffic between the level's sets times `exposed`."""
        graph, tolls = self._graph, self._network.tolls(exposed / level.bandwidth)
        seconds = self._others
        for node, operands in tolls.operands.items():
            signature = graph.signatures[node]
            pending = [tolls.pending.get(node + k, 0) for k in range(len(signature.specs))]
            prices = *operands, *pending, -tolls.repeats[node]
            seconds += self._splits(signature, level.sets).least(graph.trips[node], prices)
        return seconds


def _without_collectives(work: LeastWork, devices: int) -> float:
    """The time if no device ever sends: each computes all that a whole result needs."""
    graph = work.graph
    next_values: dict[int, list[int]] = {}
    whole = []
    for node, result in zip(graph.outputs, graph.results):
        if not graph.spec(node).shape:
            whole.append(node)
        elif result.partner is not None and not (result.pin or result.layout):
            next_values.setdefault(result.partner, []).append(node)
    while True:
        repeated = graph.ancestors(whole)
        arguments = [argument for argument in next_values if repeated[argument]]
        if not arguments:
            break
        whole += [node for argument in arguments for node in next_values.pop(argument)]
    unsplit = sum(seconds for seconds, is_repeated in zip(work.own, repeated) if is_repeated)
    return unsplit + (work.total - unsplit) / devices


def least_step_seconds(work: LeastWork, least_stages: int, most_stages: int) -> float:
    """A bound for all placements, in any number of stages that divides `most_stages`."""
    cluster, ranks = work.prices.cluster, work.graph.function.ranks
    fewest, overlap = ranks // most_stages, cluster.overlap
    seconds = work.total
    if fewest > 1:
        relaxation = _Relaxation(work, fewest)
        for level in _levels(cluster, ranks // least_stages, fewest):
            found = relaxation.least(level, 1 - overlap)
            if 2 * overlap * (found - work.total) >= (1 - overlap) * work.total:
                for weight in _WORK_WEIGHTS:
                    mean = weight * relaxation.least(level, 1 / weight - overlap)
                    if mean <= found:
                        break
                    found = mean
            seconds = max(seconds, found)
    seconds /= ranks
    if fewest == ranks > 1 and cluster.launch > _NOTABLE_LAUNCH * seconds:
        with_one = max(seconds + (1 - overlap) * cluster.launch, cluster.launch)
        seconds = max(seconds, min(with_one, _without_collectives(work, ranks)))
    return max(seconds, work.kernels * cluster.host_launch / most_stages)
