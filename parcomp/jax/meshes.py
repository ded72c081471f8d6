"""Between layouts and JAX's meshes. A mesh axis is a digit of the rank, and the last is lowest."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from typing import Any

from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

from parcomp.sharding.layout import (
    Axes,
    Axis,
    Layout,
    canonical,
    count,
    is_even,
    is_strided,
    merged,
)
from parcomp.sharding.spec import Dims


def common_mesh(layouts: Iterable[Layout], devices: int) -> AbstractMesh:
    """The coarsest mesh that has the layouts' axes. Of those that do not nest, earlier ones win."""
    cuts = {1, devices}
    for size, stride in (axis for layout in layouts for axis in layout.axes):
        more = cuts | {stride, stride * size}
        if all(high % low == 0 for low, high in itertools.pairwise(sorted(more))):
            cuts = more
    falling = sorted(cuts, reverse=True)
    sizes = tuple(high // low for high, low in itertools.pairwise(falling)) or (1,)
    names = tuple(f"d{i}" for i in range(len(sizes)))
    return AbstractMesh(sizes, names, (AxisType.Auto,) * len(sizes))


def _digits(mesh: Any) -> dict[str, Axis]:
    sizes = mesh.axis_sizes
    return {
        name: Axis(sizes[i], math.prod(sizes[i + 1 :])) for i, name in enumerate(mesh.axis_names)
    }


def _names(size: int, axes: Axes, mesh: Any) -> tuple[str, ...] | str | None:
    if is_strided(axes) or not is_even(size, axes):
        return None
    digits, cutting = _digits(mesh), merged(axis for axis in axes if axis.stride)
    names = tuple(
        name
        for axis in cutting
        for name, digit in digits.items()
        if axis.stride <= digit.stride < axis.stride * axis.size
    )
    if not names or merged(digits[name] for name in names) != cutting:
        return None
    return names if len(names) > 1 else names[0]


def partition_spec(layout: Layout, shape: Dims, mesh: Any) -> PartitionSpec:
    """A dim stays whole where JAX has no words for its split: uneven, strided, or off the mesh."""
    return PartitionSpec(*(_names(size, axes, mesh) for size, axes in zip(shape, layout.dims)))


def on_mesh(layout: Layout, shape: Dims, mesh: Any) -> Layout:
    """The nearest layout that a mesh can name. A dim takes the whole of each axis that it used."""
    free, dims = [digit for digit in _digits(mesh).values() if digit.size > 1], []
    for size, axes in zip(shape, layout.dims):
        taken: list[Axis] = []
        for axis, digit in itertools.product(axes, list(free)):
            overlap = (
                digit.stride < axis.stride * axis.size and axis.stride < digit.stride * digit.size
            )
            if overlap and digit in free and size % count((*taken, digit)) == 0:
                taken.append(digit)
                free.remove(digit)
        dims.append(canonical(size, tuple(taken)))
    return Layout(tuple(dims))


def layout_of(sharding: NamedSharding, ndim: int) -> Layout:
    """With ranks in the order of the mesh's devices."""
    digits = _digits(sharding.mesh)
    entries = [*sharding.spec, *[None] * (ndim - len(sharding.spec))]
    names = ([entry] if isinstance(entry, str) else entry or () for entry in entries)
    return Layout(tuple(merged(digits[name] for name in dim) for dim in names))
