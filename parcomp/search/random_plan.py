"""A random legal placement for every undecided node, to test with."""

from __future__ import annotations

import random

from parcomp.analysis.graph import Graph
from parcomp.analysis.strategies import divisors
from parcomp.sharding.layout import Axis, as_set, canonical, count, is_even, is_plain
from parcomp.sharding.rule import RESULT, Placement, Rule

_INDEPENDENT_OPS = 100
"""About this many cheap ops draw a placement of their own, and the others follow their operands.
Otherwise every edge of a large graph would reshard, and an engine would compile for minutes."""

# The chances for each axis. The rare cases come up in any graph of a few dozen ops, while most
# splits stay the even and contiguous ones that real plans have.
_PARTIAL_CHANCE = 0.05
_SPLIT_CHANCE = 0.9
_UNEVEN_CHANCE = 0.25
_STRIDED_CHANCE = 0.1

_TWO_RUNS = Axis(2, 0)
"""The kept digit of a strided split: each shard is two runs of the dim."""


def place_randomly(graph: Graph, seed: int, plain_boundaries: bool) -> None:
    """With `plain_boundaries`, arguments take only layouts that a JAX sharding can say."""
    rng = random.Random(seed)
    independent_share = _INDEPENDENT_OPS / max(len(graph.computed), 1)
    for node in range(graph.first_op):
        if graph.placements[node] is None:
            rule = graph.signatures[node].rule
            placement = random_placement(rule, graph.devices, rng)
            if plain_boundaries and not is_plain(rule.spec.shape, rule.layouts(placement)[RESULT]):
                placement = rule.replicated
            graph.placements[node] = placement
    for node in graph.computed:
        if graph.placements[node] is None:
            rule = graph.signatures[node].rule
            may_follow = independent_share < 1 and not rule.flops
            if may_follow and rng.random() > independent_share:
                graph.placements[node] = _following_operands(graph, node)
            else:
                graph.placements[node] = random_placement(rule, graph.devices, rng)


def random_placement(rule: Rule, devices: int, rng: random.Random) -> Placement:
    """Mostly even contiguous splits, and sometimes replicated, uneven, strided or partial ones."""
    placement = rule.replicated
    for axis in _prime_axes(devices, rng):
        if rule.linear and rng.random() < _PARTIAL_CHANCE:
            partial = placement._replace(partial=as_set((*placement.partial, axis)))
            if rule.allows(partial, devices):
                placement = partial
        elif rng.random() < _SPLIT_CHANCE:
            placement = _split_further(rule, placement, axis, devices, rng)
    return placement


def _following_operands(graph: Graph, node: int) -> Placement:
    rule = graph.signatures[node].rule
    placement = rule.replicated
    for slot, operand in enumerate(graph.operands[node]):
        placement = rule.adopt(placement, slot, graph.layout(operand), graph.devices)
    return placement


def _prime_axes(devices: int, rng: random.Random) -> list[Axis]:
    """The rank cut into prime digits in a random order, which are then shuffled."""
    axes, stride = [], 1
    while stride < devices:
        primes = [size for size in divisors(devices // stride) if len(divisors(size)) == 2]
        axes.append(Axis(rng.choice(primes), stride))
        stride *= axes[-1].size
    rng.shuffle(axes)
    return axes


def _split_further(
    rule: Rule, placement: Placement, axis: Axis, devices: int, rng: random.Random
) -> Placement:
    """`placement` with `axis` on a random factor that can take it, or unchanged if none can."""
    may_be_uneven = rng.random() < _UNEVEN_CHANCE
    strided = rng.random() < _STRIDED_CHANCE
    legal, preferred = [], []
    for number, (factor, axes) in enumerate(zip(rule.factors, placement.factors)):
        if strided and factor.size % (_TWO_RUNS.size * axis.size * count(axes)) == 0:
            axes = (*axes, _TWO_RUNS)
        factors = list(placement.factors)
        factors[number] = split = canonical(factor.size, (*axes, axis))
        trial = placement._replace(factors=tuple(factors))
        if count(split) <= factor.size and rule.allows(trial, devices):
            legal.append(trial)
            if may_be_uneven or is_even(factor.size, split):
                preferred.append(trial)
    return rng.choice(preferred or legal or [placement])
