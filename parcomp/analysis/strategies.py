"""Strategies, which are split counts as users write them, to and from placements."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from typing import Any

from parcomp.ir.op import Signature, require
from parcomp.sharding.layout import Layout, grid
from parcomp.sharding.rule import RESULT, Part, Placement
from parcomp.sharding.spec import Dims

Strategy = tuple[Dims, ...]


@cache
def divisors(number: int) -> Dims:
    return tuple(d for d in range(1, number + 1) if number % d == 0)


def splits(sizes: Sequence[int], devices: int) -> Iterator[Dims]:
    """In rising order, all counts that divide their sizes and whose product divides `devices`."""
    if not sizes:
        yield ()
        return
    for first in divisors(math.gcd(sizes[0], devices) if sizes[0] else 1):
        for rest in splits(sizes[1:], devices // first):
            yield (first, *rest)


def _slots(signature: Signature) -> Dims:
    kind: Any = signature.kind
    return kind.strategy_slots(len(signature.operands))


@lru_cache(maxsize=1 << 14)
def strategy_of(signature: Signature, layouts: tuple[Layout, ...]) -> Strategy:
    return tuple(layouts[slot].counts for slot in _slots(signature))


def check_counts(counts: Sequence[int], devices: int) -> None:
    require(min(counts, default=1) >= 1, "a split count must be at least 1")
    shards = math.prod(counts)
    require(
        devices % shards == 0,
        f"the pin makes {shards} pieces, and there are {devices} devices; "
        f"make its counts multiply to one of {', '.join(map(str, divisors(devices)))}",
    )


def _shared_out(dim: tuple[Part, ...], shards: int) -> dict[int, int] | None:
    """A dim's count on its factors, major first. What does not divide falls to the first."""
    counts = {}
    for size, factor in dim:
        if factor >= 0:
            counts[factor] = math.gcd(size, shards)
            shards //= counts[factor]
    if shards > 1:
        if not counts:
            return None
        total = shards * math.prod(counts.values())
        return dict.fromkeys(counts, 1) | {next(iter(counts)): total}
    return counts


def placement_of(signature: Signature, strategy: Strategy, devices: int) -> Placement:
    """The placement that reports `strategy`; an error says why there is none."""
    rule, slots = signature.rule, _slots(signature)
    example = [[1] * len(rule.slots[slot]) for slot in slots]
    shaped = [len(counts) for counts in strategy] == [len(counts) for counts in example]
    require(shaped, f"a strategy has a count for each dim of each operand; write it as {example}")
    counts: dict[int, tuple[int, str]] = {}
    for slot, shards in zip(slots, strategy):
        tensor = "the result" if slot == RESULT else f"operand {slot}"
        for d, (dim, size, n) in enumerate(zip(rule.slots[slot], rule.shape(slot), shards)):
            where = f"dim {d} of {tensor}"
            require(n >= 1, f"the count of {where} must be at least 1")
            shares = _shared_out(dim, n)
            require(shares is not None, f"cannot split {where} (size {size}) {n} ways; use 1")
            for factor, share in (shares or {}).items():
                first, there = counts.setdefault(factor, (share, where))
                require(
                    first == share,
                    f"{there} and {where} must be split alike; give them the same count",
                )
    by_factor = [counts.get(factor, (1,))[0] for factor in range(len(rule.factors))]
    check_counts(by_factor, devices)
    placement = Placement(grid(by_factor))
    require(
        rule.allows(placement, devices),
        "cannot be split unevenly in this way; use counts that divide the sizes",
    )
    return placement
