"""Meshes, and the placements that one choice for each mesh axis makes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from parcomp.analysis.factor_groups import FactorAtoms
from parcomp.sharding.layout import Axes, Axis, as_set, canonical, count
from parcomp.sharding.rule import Placement, Rule

Mesh = Axes
"""The digits of the rank, outermost first."""


class Choice(NamedTuple):
    """What one mesh axis does in one op: split an atom of a factor, or all of the factor."""

    factor: int
    start: int = 0
    end: int = 0
    kind: str = ""


COPY, PEND = Choice(-1), Choice(-2)
Choices = tuple[Choice, ...]


def mesh_of(*sizes: int) -> Mesh:
    return cut_at(math.prod(sizes), itertools.accumulate(reversed(sizes), int.__mul__))


def cut_at(devices: int, strides: Iterable[int]) -> Mesh:
    """A mesh with a border at each stride that nests with those before it."""
    bounds = {1, devices}
    for stride in strides:
        if stride < devices and all(max(stride, b) % min(stride, b) == 0 for b in bounds):
            bounds.add(stride)
    return tuple(Axis(high // low, low) for low, high in itertools.pairwise(sorted(bounds)))[::-1]


def borders(axes: Iterable[Axis]) -> list[int]:
    return [end for size, stride in axes if stride for end in (stride, size * stride)]


def refined(choices: Choices, mesh: Mesh, finer: Mesh) -> Choices:
    """The same placement on a mesh with more borders."""
    return tuple(
        next(c for c, old in zip(choices, mesh) if old.stride <= new.stride) for new in finer
    )


@lru_cache(maxsize=1 << 12)
def options(atoms: FactorAtoms) -> Choices:
    found = []
    for factor, own in enumerate(atoms):
        found += [Choice(factor, atom.start, atom.end, atom.kind) for atom in own]
        if len(own) > 1:
            found.append(Choice(factor, 1, own[-1].end, own[0].kind))
    return tuple(found)


def _factor_axes(size: int, taken: list[tuple[Choice, Axis]]) -> Axes | None:
    digits: list[Axis] = []
    taken = sorted(taken, key=lambda pair: pair[0].start)
    for start, pairs in itertools.groupby(taken, key=lambda pair: pair[0].start):
        choices, axes = zip(*pairs)
        above, end = math.prod(digit.size for digit in digits), max(c.end for c in choices)
        if start % above:
            return None
        digits += (Axis(start // above, 0), *axes)
        if end // start % count(axes):
            # Only a leading atom that is split alone can be padded. Only a batch may leave
            # devices empty, as a recipe asks.
            fitting = count(axes) <= end or all(c.kind == "batch" for c in choices)
            alone = start == 1 and len(axes) == len(taken)
            return canonical(size, (*digits, Axis(size // end, 0))) if alone and fitting else None
    return canonical(size, digits)


@lru_cache(maxsize=1 << 18)
def placement_of(rule: Rule, mesh: Mesh, choices: Choices) -> Placement | None:
    """None if the op cannot be placed so."""
    factors = []
    for f, factor in enumerate(rule.factors):
        taken = [(choice, axis) for choice, axis in zip(choices, mesh) if choice.factor == f]
        factors.append(_factor_axes(factor.size, taken) if taken else ())
    if None in factors:
        return None
    pending = as_set(axis for choice, axis in zip(choices, mesh) if choice == PEND)
    placement = Placement(tuple(factors), pending)  # type: ignore[arg-type]
    return placement if rule.allows(placement, count(mesh)) else None


def leaves_devices_empty(rule: Rule, placement: Placement) -> bool:
    def shards(size: int, axes: Axes) -> int:
        return size // axes[-1].size if axes and not axes[-1].stride else size

    return any(count(a) > shards(f.size, a) for f, a in zip(rule.factors, placement.factors) if a)
