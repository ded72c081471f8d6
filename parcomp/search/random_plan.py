"""A random legal placement for every undecided node, to test with."""

from __future__ import annotations

import random

from parcomp.analysis.graph import Graph
from parcomp.analysis.strategies import divisors
from parcomp.sharding.layout import Axis, as_set, canonical, count, is_even, is_plain
from parcomp.sharding.rule import RESULT, Placement, Rule

_FRESH_OPS = 100


def _digits(devices: int, rng: random.Random) -> list[Axis]:
    """The rank cut into prime digits in a random order, which are then shuffled."""
    axes, stride = [], 1
    while stride < devices:
        size = rng.choice([d for d in divisors(devices // stride) if len(divisors(d)) == 2])
        axes.append(Axis(size, stride))
        stride *= size
    rng.shuffle(axes)
    return axes


def random_placement(rule: Rule, devices: int, rng: random.Random) -> Placement:
    """Mostly even contiguous splits, and sometimes copies, uneven, strided or pending ones."""
    placement = rule.replicated
    for axis in _digits(devices, rng):
        if rule.linear and rng.random() < 0.05:
            trial = placement._replace(partial=as_set((*placement.partial, axis)))
            placement = trial if rule.allows(trial, devices) else placement
        elif rng.random() < 0.9:
            placement = _with_axis(rule, placement, axis, devices, rng)
    return placement


def _with_axis(
    rule: Rule, old: Placement, axis: Axis, devices: int, rng: random.Random
) -> Placement:
    uneven, strided = rng.random() < 0.25, rng.random() < 0.1
    trials = []
    for f, (factor, axes) in enumerate(zip(rule.factors, old.factors)):
        kept = [Axis(2, 0)] if strided and factor.size % (2 * axis.size * count(axes)) == 0 else []
        grown = canonical(factor.size, (*axes, *kept, axis))
        trial = old._replace(factors=(*old.factors[:f], grown, *old.factors[f + 1 :]))
        if count(grown) <= factor.size and rule.allows(trial, devices):
            trials.append((uneven or is_even(factor.size, grown), trial))
    preferred = [trial for fitting, trial in trials if fitting]
    return rng.choice(preferred or [trial for _, trial in trials] or [old])


def place_randomly(graph: Graph, seed: int, plain_boundaries: bool) -> None:
    """In a large graph, many cheap ops just take on their operands' random layouts.

    Otherwise every edge would reshard, and a real engine would take minutes to compile the plan.
    """
    rng = random.Random(seed)
    fresh = _FRESH_OPS / max(len(graph.computed), 1)
    for node in (*range(graph.first_op), *graph.computed):
        if graph.placements[node] is None:
            rule = graph.signatures[node].rule
            if fresh < 1 and graph.operands[node] and not rule.flops and rng.random() > fresh:
                placement = rule.replicated
                for slot, x in enumerate(graph.operands[node]):
                    placement = rule.adopt(placement, slot, graph.layouts(x)[RESULT], graph.devices)
            else:
                placement = random_placement(rule, graph.devices, rng)
            must_be_plain = plain_boundaries and node < graph.first_op
            if must_be_plain and not is_plain(rule.spec.shape, rule.layouts(placement)[RESULT]):
                placement = rule.replicated
            graph.placements[node] = placement
