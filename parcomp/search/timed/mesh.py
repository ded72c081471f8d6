"""Meshes: ways to cut the device rank into digits, which are the mesh axes.

A *border* is the stride at which one axis ends and the next begins. The 2x4 mesh of 8 devices has
the borders 1, 4 and 8.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from parcomp.analysis.strategies import divisors
from parcomp.sharding.layout import Axes, Axis

Mesh = Axes
"""The digits of the rank, outermost first. One device has no axes."""


def mesh_of(*sizes: int) -> Mesh:
    """The mesh with axes of these sizes, outermost first. Axes of size 1 are left out."""
    return mesh_with_borders(math.prod(sizes), itertools.accumulate(reversed(sizes), operator.mul))


def mesh_with_borders(devices: int, borders: Iterable[int]) -> Mesh:
    """A border that does not nest with those before it, as 3 does not with 2, is dropped."""
    kept = {1, devices}
    for border in borders:
        if border < devices and all(max(border, b) % min(border, b) == 0 for b in kept):
            kept.add(border)
    axes = [Axis(high // low, low) for low, high in itertools.pairwise(sorted(kept))]
    return tuple(reversed(axes))


def borders_of(axes: Iterable[Axis]) -> list[int]:
    return [border for size, stride in axes if stride for border in (stride, size * stride)]


def subdivided(mesh: Mesh, borders: Iterable[int], max_axes: int) -> Mesh:
    """`mesh` with each of these borders in turn, unless it would get more than `max_axes`."""
    devices = math.prod(axis.size for axis in mesh)
    for border in borders:
        finer = mesh_with_borders(devices, [*borders_of(mesh), border])
        if len(finer) <= max_axes:
            mesh = finer
    return mesh


class Rearrangement(NamedTuple):
    mesh: Mesh
    sources: tuple[int, ...]
    """For each of its axes, the axis of the old mesh whose role it takes."""
    distance: float
    """From 1 up. It counts the doublings of a role's size, and an exchange of places as one."""


def rearrangements(mesh: Mesh) -> Iterator[Rearrangement]:
    """The meshes in which two axes share out their devices anew, or change places, or both."""
    for i, j in itertools.combinations(range(len(mesh)), 2):
        both = mesh[i].size * mesh[j].size
        for size, exchanged in itertools.product(divisors(both)[1:-1], (False, True)):
            sizes, sources = [axis.size for axis in mesh], list(range(len(mesh)))
            sizes[i], sizes[j] = size, both // size
            if exchanged:
                sources[i], sources[j] = j, i
            if distance := abs(math.log2(size / mesh[sources[i]].size)) + exchanged:
                yield Rearrangement(mesh_of(*sizes), tuple(sources), max(distance, 1))
