"""Which devices a function runs on, in which order, and the platform that it is traced for."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax._src.mesh import get_concrete_mesh, thread_resources
from jax.experimental import mesh_utils
from jax.sharding import AbstractMesh, Mesh

from parcomp.cost.cluster import PRESETS, Cluster
from parcomp.importers.jax_lowering import equations
from parcomp.jax.meshes import common_mesh
from parcomp.sharding.layout import Axes, Axis, Layout

_PLATFORMS = {"cpu": "cpu", "tpu": "tpu", "mi": "rocm", "ascend": None}
"""By the start of a preset's name. The other presets are NVIDIA's."""


def platform_of_device(device: Any) -> str:
    if device.platform != "gpu":
        return device.platform
    return "rocm" if "rocm" in device.client.platform_version.lower() else "cuda"


def platform_of_cluster(cluster: Cluster | None) -> str | None:
    """None unless it is a preset of a kind that JAX runs on."""
    preset = cluster.name.partition(":")[0] if cluster else ""
    if preset not in PRESETS:
        return None
    return next((own for start, own in _PLATFORMS.items() if preset.startswith(start)), "cuda")


def listed(devices: Any) -> list[Any] | None:
    """By rank, if `devices` is a mesh or a list of them."""
    flat = np.ravel(devices.devices if isinstance(devices, Mesh) else devices).tolist()
    return flat if all(isinstance(device, jax.Device) for device in flat) else None


def _meshes_of(things: Iterable[Any]) -> Iterable[Any]:
    for thing in things:
        sharding = getattr(thing, "sharding", thing)
        if isinstance(mesh := getattr(sharding, "mesh", thing), Mesh | AbstractMesh):
            yield mesh


def users_mesh(
    devices: Any, jit_options: dict[str, Any], leaves: Sequence[Any], traced: Any
) -> Any:
    """The mesh whose axes the user's code speaks of, if it has the devices that were asked for.

    That is the first of those given as `devices`, in a sharding, by `jax.set_mesh`, in an
    argument's type, and inside the function.
    """
    typed = (x for x in leaves if not isinstance(x, jax.core.Tracer))
    params = (value for eqn in equations(traced.jaxpr.jaxpr) for value in eqn.params.values())
    candidates = itertools.chain(
        _meshes_of([devices, *jax.tree.leaves(jit_options)]),
        (get_concrete_mesh(), thread_resources.env.physical_mesh),
        (mesh for mesh in _meshes_of(typed) if mesh.explicit_axes),
        _meshes_of(params),
    )
    wanted = listed(devices)
    for mesh in candidates:
        if mesh.empty or (isinstance(devices, int) and mesh.size != devices):
            continue
        if (
            wanted is None
            or wanted == listed(mesh)
            or (not listed(mesh) and mesh.size == len(wanted))
        ):
            return mesh
    return None


def in_torus_order(devices: Sequence[Any], used: Iterable[Axes]) -> list[Any]:
    """TPUs by rank, so that each of the `used` axes runs along the links of its slice."""
    if devices[0].platform != "tpu":
        return list(devices)
    slices: dict[int, list[Any]] = {}
    for device in devices:
        slices.setdefault(getattr(device, "slice_index", 0), []).append(device)
    if len({len(members) for members in slices.values()}) > 1:
        return list(devices)
    size = len(devices) // len(slices)
    layouts = [Layout((axes,)) for axes in ((Axis(size, 1),), *used)]
    sizes = list(common_mesh(layouts, len(devices)).axis_sizes)
    while math.prod(sizes) > size:
        del sizes[0]
    try:
        meshes = [
            mesh_utils.create_device_mesh(sizes, members, allow_split_physical_axes=True)
            for _, members in sorted(slices.items())
        ]
    except (AssertionError, NotImplementedError, ValueError):
        return list(devices)  # They are no box of the torus.
    return [device for mesh in meshes for device in mesh.flat]
