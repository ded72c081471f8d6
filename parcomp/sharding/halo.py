"""Which neighbours' elements a device needs for its windows."""

from __future__ import annotations

from typing import NamedTuple

from parcomp.sharding.layout import Axes, block, count
from parcomp.sharding.rule import Halo
from parcomp.sharding.spec import Dims


class Reach(NamedTuple):
    """In the spread-out dim, device `i` holds from `i * held` and reads from `start + i * step`."""

    held: int
    step: int
    length: int
    before: Dims
    """The elements wanted from each earlier device, nearest first."""
    after: Dims


def reach(halo: Halo, axes: Axes) -> Reach:
    held = block(halo.extent, axes) * halo.dilation
    indices = block(halo.factor.size, axes)
    step, length = indices * halo.stride, (indices - 1) * halo.stride + halo.span
    starts = halo.start, halo.start + (count(axes) - 1) * (step - held)
    before, after = -min(starts), max(starts) + length - held

    def shares(total: int) -> Dims:
        return tuple(min(rest, held) for rest in range(total, 0, -held))

    return Reach(held, step, length, shares(before), shares(after))
