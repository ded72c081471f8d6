"""Layouts as DTensor placements."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch.distributed as dist

from parcomp.errors import ParcompError
from parcomp.sharding.layout import Axes, Axis, Layout, block, canonical, count, is_even
from parcomp.sharding.spec import Dims

if TYPE_CHECKING:
    from torch.distributed.tensor import DeviceMesh, Placement


class Placed(NamedTuple):
    """The arguments of `distribute_tensor` after the tensor."""

    mesh: DeviceMesh
    placements: tuple[Placement, ...]


def _mesh_axes(layouts: Iterable[Layout], devices: int) -> Axes | None:
    """The fewest digits of the rank, major first, of which all these layouts' axes are made."""
    ends = {end for x in layouts for size, stride in x.axes for end in (stride, size * stride)}
    steps = list(itertools.pairwise(sorted({1, devices, *ends}, reverse=True)))
    if any(high % low for high, low in steps):
        return None
    return tuple(Axis(high // low, low) for high, low in steps) or (Axis(1, 1),)


def _on_mesh(layout: Layout, shape: Dims, mesh: Axes) -> tuple[Any, ...] | None:
    """DTensor cuts along one mesh dim after the other, each time in pieces of rounded-up size."""
    from torch.distributed.tensor import Replicate, Shard
    from torch.distributed.tensor.placement_types import _StridedShard

    by_axis: dict[Axis, Any] = {}
    for dim, (size, axes) in enumerate(zip(shape, layout.dims)):
        digits = [
            digit
            for axis in axes
            for digit in (mesh if axis.stride else [axis])
            if not axis.stride or axis.stride <= digit.stride < axis.size * axis.stride
        ]
        cutting = [(i, digit) for i, digit in enumerate(digits) if digit.stride]
        plain = len(cutting) == 1 and block(size, axes) == -(-size // count(axes))
        if not (is_even(size, axes) or plain):
            return None
        for i, digit in cutting:
            uncut = math.prod(above.size for above in digits[:i] if above.stride < digit.stride)
            by_axis[digit] = _StridedShard(dim, split_factor=uncut) if uncut > 1 else Shard(dim)
    return tuple(by_axis.get(digit, Replicate()) for digit in mesh)


@functools.cache
def _device_mesh(world: Any, device_type: str, axes: Axes) -> DeviceMesh:
    from torch.distributed.device_mesh import init_device_mesh

    names = tuple(map(_dim_name, range(len(axes))))
    return init_device_mesh(device_type, tuple(axis.size for axis in axes), mesh_dim_names=names)


def _dim_name(dim: int) -> str:
    return f"parcomp{dim}"


def is_own_mesh(mesh: DeviceMesh) -> bool:
    return mesh.mesh_dim_names is not None and mesh.mesh_dim_names[0] == _dim_name(0)


def placements_of(
    layouts: Mapping[str, Layout], shapes: Mapping[str, Dims], device_type: str
) -> dict[str, Placed]:
    """All share one mesh where that can be. Making a mesh takes all ranks."""
    devices, placed = dist.get_world_size(), {}
    common = _mesh_axes(layouts.values(), devices)
    for name, layout in layouts.items():
        for axes in filter(None, (common, _mesh_axes([layout], devices))):
            if placements := _on_mesh(layout, shapes[name], axes):
                placed[name] = Placed(_device_mesh(dist.group.WORLD, device_type, axes), placements)
                break
        else:
            raise ParcompError(
                f"DTensor cannot cut {name} of shape {list(shapes[name])} as {layout}; "
                "pass plain_boundaries=True to parallelize()"
            )
    return placed


def storable(
    layouts: Mapping[str, Layout], shapes: Mapping[str, Dims], devices: int, also: Axis
) -> dict[str, Layout]:
    """The nearest layouts that `Shard` and `Replicate` can say on one mesh, also cut along `also`.

    Optimizers want one mesh, and checkpoints refuse strided shards.
    """
    accepted = [Layout(((also,),))]
    for name in sorted(layouts, key=lambda name: -math.prod(shapes[name])):
        if layouts[name] not in accepted and _mesh_axes([*accepted, layouts[name]], devices):
            accepted.append(layouts[name])
    mesh = _mesh_axes(accepted, devices)
    assert mesh is not None

    def covers(axis: Axis, digit: Axis) -> bool:
        return 0 < axis.stride <= digit.stride < axis.size * axis.stride

    def nearest(layout: Layout, shape: Dims) -> Layout:
        dims: list[Axes] = [()] * len(shape)
        for digit in mesh:
            wanted = [
                d for d, axes in enumerate(layout.dims) if any(covers(x, digit) for x in axes)
            ]
            if wanted or covers(also, digit):
                # Of a dim with fewer rows than ranks, some ranks would hold nothing.
                others = sorted(range(len(shape)), key=lambda d: shape[d] < digit.size)
                for d in (*wanted, *others):
                    if shape[d] > 1 and (not dims[d] or is_even(shape[d], (*dims[d], digit))):
                        dims[d] += (digit,)
                        break
        return Layout(tuple(map(canonical, shape, dims)))

    return {name: nearest(layout, shapes[name]) for name, layout in layouts.items()}
