"""What one mesh axis can do in one op, and the placement that a choice for each axis makes."""

from __future__ import annotations

import itertools
import math
from functools import lru_cache
from typing import NamedTuple

from parcomp.analysis.sub_factors import IndexKind, SubFactors
from parcomp.search.timed.mesh import Mesh
from parcomp.sharding.layout import Axes, Axis, as_set, canonical, count
from parcomp.sharding.rule import Placement, Rule


class Choice(NamedTuple):
    """An axis splits the sub-factor of `factor` from `start` to `end`, or from 1 to its size.

    `factor` is a position in the op's rule. It is negative in `REPLICATE` and `PARTIAL`, the two
    choices that split nothing.
    """

    factor: int
    start: int = 0
    end: int = 0
    kind: IndexKind | None = None

    @property
    def splits(self) -> bool:
        return self.factor >= 0


REPLICATE = Choice(factor=-1)
"""The devices along the axis do the same work."""
PARTIAL = Choice(factor=-2)
"""A linear op runs on each device's addend, so that the sum over the axis can be taken later."""

AxisChoices = tuple[Choice, ...]
"""One choice for each axis of a mesh."""


def all_replicated(mesh: Mesh) -> AxisChoices:
    return (REPLICATE,) * len(mesh)


@lru_cache(maxsize=1 << 12)
def splitting_choices(sub_factors: SubFactors) -> tuple[Choice, ...]:
    """A choice for each sub-factor, and one for the whole of each factor that has several."""
    choices = []
    for factor, parts in enumerate(sub_factors):
        choices += [Choice(factor, part.start, part.end, part.kind) for part in parts]
        if len(parts) > 1:
            choices.append(Choice(factor, 1, parts[-1].end, parts[0].kind))
    return tuple(choices)


def on_finer_mesh(choices: AxisChoices, mesh: Mesh, finer: Mesh) -> AxisChoices:
    """The same placement: each axis of `finer` does what the axis that contains it did."""
    return tuple(
        next(choice for choice, axis in zip(choices, mesh) if axis.stride <= part.stride)
        for part in finer
    )


@lru_cache(maxsize=1 << 18)
def placement_of(rule: Rule, mesh: Mesh, choices: AxisChoices) -> Placement | None:
    """None if the op cannot be placed so."""
    splits: dict[int, tuple[tuple[Choice, Axis], ...]] = {}
    for choice, axis in zip(choices, mesh):
        splits[choice.factor] = (*splits.get(choice.factor, ()), (choice, axis))
    factor_axes: list[Axes] = [()] * len(rule.factors)
    for factor in splits.keys() - {REPLICATE.factor, PARTIAL.factor}:
        if (axes := _factor_axes(rule.factors[factor].size, splits[factor])) is None:
            return None
        factor_axes[factor] = axes
    partial = as_set([axis for _, axis in splits[PARTIAL.factor]]) if PARTIAL in choices else ()
    placement = Placement(tuple(factor_axes), partial)
    return placement if rule.allows(placement, count(mesh)) else None


@lru_cache(maxsize=1 << 14)
def _factor_axes(size: int, splits: tuple[tuple[Choice, Axis], ...]) -> Axes | None:
    """The axes of a factor that these mesh axes split, or None if no layout says that.

    What lies before a split sub-factor stays whole on each device, which an axis of stride 0 says.
    So if 8:1 splits the heads of a factor made of [3, heads, width], its axes are [3:0, 8:1].
    """

    def start_of(split: tuple[Choice, Axis]) -> int:
        choice, _ = split
        return choice.start

    digits: list[Axis] = []
    for start, together in itertools.groupby(sorted(splits, key=start_of), key=start_of):
        choices, axes = zip(*together)
        covered = math.prod(digit.size for digit in digits)
        if start % covered:
            # The earlier splits reach into this sub-factor.
            return None
        digits += (Axis(start // covered, 0), *axes)
        end = max(choice.end for choice in choices)
        if (end // start) % count(axes):
            # The split needs padding, which only a leading sub-factor that is split alone can have.
            if start > 1 or len(axes) < len(splits):
                return None
            # Only a batch may leave devices empty, as a recipe can insist on splitting it.
            if count(axes) > end and any(choice.kind != IndexKind.BATCH for choice in choices):
                return None
            return canonical(size, (*digits, Axis(size // end, 0)))
    return canonical(size, digits)


def leaves_devices_empty(rule: Rule, placement: Placement) -> bool:
    """Whether some factor is split into more shards than it can fill."""
    for factor, axes in zip(rule.factors, placement.factors):
        if axes:
            # A last axis of stride 0 keeps that many neighbouring elements on one device.
            kept_together = 1 if axes[-1].stride else axes[-1].size
            if count(axes) > factor.size // kept_together:
                return True
    return False
