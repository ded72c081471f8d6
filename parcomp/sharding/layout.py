"""Where the elements of a tensor lie: an axis is one digit of the device rank."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from parcomp.sharding.spec import Dims, Spec

MAX_DEVICES = 1 << 16


class Axis(NamedTuple):
    """Gives device `rank` the coordinate `rank // stride % size`.

    Stride 0 makes a *kept* digit, of which every device holds all values. It lets a dim be cut
    below its top: `[3:0, 4:1]` splits each third of a fused QKV weight four ways. At the end of
    a dim it is a granule that an uneven split does not cut through.
    """

    size: int
    stride: int

    def __str__(self) -> str:
        return f"{self.size}:{self.stride}"


Axes = tuple[Axis, ...]
"""Digits of one number, major first."""


def merged(axes: Iterable[Axis]) -> Axes:
    """The shortest spelling of the same digits."""
    digits: list[Axis] = []
    for axis in axes:
        if axis.size == 1:
            continue
        if digits and digits[-1].stride == axis.size * axis.stride:
            axis = Axis(digits.pop().size * axis.size, axis.stride)
        digits.append(axis)
    return tuple(digits)


def as_set(axes: Iterable[Axis]) -> Axes:
    """One spelling for the device digits among `axes`, whatever their order."""
    return merged(sorted((axis for axis in axes if axis.stride), key=lambda axis: -axis.stride))


@lru_cache(maxsize=1 << 14)
def count(axes: Axes) -> int:
    """The number of different shards."""
    return math.prod(axis.size for axis in axes if axis.stride)


@lru_cache(maxsize=1 << 14)
def is_strided(axes: Axes) -> bool:
    """Whether a shard is several runs of the dim rather than one."""
    return any(not axis.stride for axis in axes[:-1])


@lru_cache(maxsize=1 << 16)
def block(size: int, axes: Axes) -> int:
    """The length of one shard. Where `size` does not divide, the last shards end in padding."""
    granule = axes[-1].size if axes and not axes[-1].stride else 1
    return -(-size // (count(axes) * granule)) * granule


@lru_cache(maxsize=1 << 16)
def is_even(size: int, axes: Axes) -> bool:
    return block(size, axes) * count(axes) == size


def canonical(size: int, axes: Iterable[Axis]) -> Axes:
    """The one spelling of a dim's axes, so that equal layouts are equal tuples."""
    digits = merged(axes)
    if digits and not digits[-1].stride and block(size, digits) == block(size, digits[:-1]):
        return digits[:-1]
    return digits if count(digits) > 1 else ()


def fits(size: int, axes: Axes) -> bool:
    """Whether `axes` can cut a dim: only contiguous shards may be uneven."""
    if is_strided(axes) and size > 0:
        return axes[-1].stride > 0 and size % math.prod(axis.size for axis in axes) == 0
    return not axes or size > 0


def nests(axes: Iterable[Axis], devices: int) -> bool:
    """Whether `axes` are separate digits of a rank below `devices`."""
    end = 1
    for stride, size in sorted([(axis.stride, axis.size) for axis in axes if axis.stride]):
        if stride % end:
            return False
        end = stride * size
    return devices % end == 0


def coordinate(rank: int, axes: Axes) -> int:
    """Which shard device `rank` holds."""
    value = 0
    for size, stride in axes:
        if stride:
            value = value * size + rank // stride % size
    return value


def with_coordinate(rank: int, axes: Axes, value: int) -> int:
    """The device that differs from `rank` only on `axes`, where it has coordinate `value`."""
    for size, stride in reversed(axes):
        if stride:
            value, digit = divmod(value, size)
            rank += (digit - rank // stride % size) * stride
    return rank


def group(rank: int, axes: Axes) -> Dims:
    """The devices that differ from `rank` only on `axes`, in the order of their coordinates."""
    return tuple(with_coordinate(rank, axes, value) for value in range(count(axes)))


def groups(axes: Axes, devices: int) -> list[Dims]:
    return [group(rank, axes) for rank in range(devices) if coordinate(rank, axes) == 0]


def held(size: int, axes: Axes, rank: int) -> np.ndarray:
    """The rising global indices of a dim on device `rank`. Its padding follows them."""
    if not is_strided(axes):
        start = coordinate(rank, axes) * block(size, axes)
        return np.arange(min(start, size), min(start + block(size, axes), size))
    indices = np.zeros(1, np.int64)
    rest = Axis(size // math.prod(axis.size for axis in axes), 0)
    for radix, stride in (*axes, rest):
        digits = np.array([rank // stride % radix]) if stride else np.arange(radix)
        indices = (indices[:, None] * radix + digits).ravel()
    return indices


def joined(parts: Sequence[tuple[int, Axes]]) -> Axes | None:
    """The axes of a dim made of `(size, axes)` parts, or None if no layout says that."""
    if len(parts) == 1:
        return parts[0][1]
    size = math.prod(part for part, _ in parts)
    digits: list[Axis] = []
    for position, (part, axes) in enumerate(parts):
        if not is_even(part, axes):
            if position or any(later for _, later in parts[1:]):
                return None
            return canonical(size, (*axes, Axis(size // part, 0)))
        digits += (*axes, Axis(part // math.prod(axis.size for axis in axes), 0))
    return canonical(size, digits)


def divided(sizes: Dims, axes: Axes) -> list[Axes] | None:
    """The inverse of `joined`: each part's share of a dim's axes, or None if one straddles."""
    if len(sizes) == 1:
        return [axes]
    if not is_even(math.prod(sizes), axes):
        shares = [tuple(axis for axis in axes if axis.stride), *[()] * (len(sizes) - 1)]
        return shares if joined(list(zip(sizes, shares))) == axes else None
    shares, pending = [], list(reversed(axes))
    for size in sizes:
        share, room = [], size
        while pending and room > 1:
            axis = pending.pop()
            if room % axis.size and axis.size % room:
                return None
            if axis.size > room:
                pending.append(Axis(axis.size // room, axis.stride))
                axis = Axis(room, axis.stride * (axis.size // room))
            share.append(axis)
            room //= axis.size
        shares.append(canonical(size, share))
    return shares


def grid(counts: Sequence[int]) -> tuple[Axes, ...]:
    """Axes for split counts: the last is innermost, and spare devices hold copies outermost."""
    return tuple(merged([Axis(n, math.prod(counts[i + 1 :]))]) for i, n in enumerate(counts))


def show_axes(axes: Axes) -> str:
    return "[" + ", ".join(map(str, axes)) + "]"


class Layout(NamedTuple):
    """The axes of each dim. On the `partial` axes, a reduction of the shards is still pending."""

    dims: tuple[Axes, ...]
    partial: Axes = ()
    reduce: str = "sum"

    @staticmethod
    def whole(ndim: int) -> Layout:
        return Layout(((),) * ndim)

    @property
    def counts(self) -> Dims:
        return tuple(map(count, self.dims))

    @property
    def axes(self) -> Axes:
        """The device digits that cut dims."""
        return tuple([axis for axes in self.dims for axis in axes if axis.stride])

    @property
    def without_partial(self) -> Layout:
        return Layout(self.dims) if self.partial else self

    def local_shape(self, shape: Dims) -> Dims:
        return tuple(map(block, shape, self.dims))

    def indices(self, shape: Dims, rank: int) -> list[np.ndarray]:
        return [held(size, axes, rank) for size, axes in zip(shape, self.dims)]

    def __str__(self) -> str:
        text = "[" + ", ".join(map(show_axes, self.dims)) + "]"
        return f"{text} partial {self.reduce} {show_axes(self.partial)}" if self.partial else text


def is_plain(shape: Dims, layout: Layout) -> bool:
    """Whether all shards are equal runs, which is all that JAX's shardings can say."""
    return all(is_even(n, axes) and not is_strided(axes) for n, axes in zip(shape, layout.dims))


@lru_cache(maxsize=1 << 16)
def shard_bytes(spec: Spec, layout: Layout) -> int:
    return Spec(layout.local_shape(spec.shape), spec.dtype).nbytes


def held_spec(spec: Spec, layout: Layout) -> Spec:
    """The parts of an f16 sum or product are f32, as one may overflow where the whole fits."""
    if spec.dtype == "f16" and layout.partial and layout.reduce in ("sum", "prod"):
        return spec._replace(dtype="f32")
    return spec
