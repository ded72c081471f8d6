"""Shardy's and GSPMD's sharding annotations as layouts."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from parcomp.errors import suggest
from parcomp.importers.stablehlo.manual import Side
from parcomp.importers.stablehlo.scanner import STRING
from parcomp.ir.op import require
from parcomp.sharding.layout import Axes, Axis, Layout, canonical, divided, merged, nests
from parcomp.sharding.spec import Dims, Spec

_MESH_AXIS = re.compile(rf"({STRING})\s*=\s*(\d+)")
_DIM = rf"\{{(?:{STRING}|[^{{}}\"])*\}}"
_SHARDING = re.compile(rf"(?:@([\w.$]+)|mesh<(.*?)>),\s*\[((?:{_DIM}(?:p\d+)?,?\s*)*)\]")
_MANUAL_SHARDING = re.compile(
    rf"{_SHARDING.pattern}(?:,\s*replicated={_DIM})?(?:,\s*unreduced=\w*({_DIM}))?"
)
_AXIS = re.compile(rf"({STRING})(?::\((\d+)\)(\d+))?")
_TILED = re.compile(r"\{devices=\[([\d,]+)\](?:<=\[([\d,]+)\](?:T\(([\d,]+)\))?|([\d,]+))(.*)\}")


def _numbers(text: str) -> Dims:
    return tuple(map(int, text.split(",")))


def _digits(sizes: Dims) -> list[Axis]:
    return [Axis(size, math.prod(sizes[i + 1 :])) for i, size in enumerate(sizes)]


class Shardings:
    """Reads annotations, and learns the number of devices from them."""

    def __init__(self, meshes: Mapping[str, str], partitioned: bool) -> None:
        self._meshes, self._partitioned = meshes, partitioned
        self.devices: int | None = None

    def of_port(self, attrs: Mapping[str, Any], spec: Spec) -> Layout | None:
        """The layout that the attributes of an argument, a result or an op ask for."""
        if "sdy.sharding" in attrs:
            return self.shardy(attrs["sdy.sharding"], [spec])[0]
        return self._gspmd(attrs["mhlo.sharding"], spec) if "mhlo.sharding" in attrs else None

    def shardy(self, text: str, specs: list[Spec]) -> list[Layout | None]:
        """One sharding for each spec. None leaves a tensor to the planner."""
        shardings = _SHARDING.findall(text)
        require(len(shardings) == len(specs), f"cannot read the sharding <{text[:80]}>; fix it")
        return [self._shardy(spec, *groups) for spec, groups in zip(specs, shardings)]

    def manual(self, attrs: Mapping[str, Any], specs: Sequence[Spec]) -> tuple[Dims, list[Side]]:
        """The sizes of a `shard_map`'s mesh, and its manual axes in each operand and result."""
        shardings = _MANUAL_SHARDING.findall(attrs["in_shardings"] + attrs["out_shardings"])
        require(shardings and len(shardings) == len(specs), "cannot read its shardings; fix them")
        sizes = self._sizes(*shardings[0][:2])
        self._use(math.prod(sizes.values()))
        manual = re.findall(STRING, str(attrs["manual_axes"]))
        numbers = {axis: n for n, axis in enumerate(sizes) if axis in manual and sizes[axis] > 1}

        def axes_of(dim: str) -> Dims:
            return tuple(numbers[axis] for axis, _, _ in _AXIS.findall(dim) if axis in numbers)

        mesh, sides = tuple(sizes.values()), []
        for spec, (_, _, dims, unreduced) in zip(specs, shardings):
            cuts = list(map(axes_of, re.findall(_DIM, dims)))
            ways = (math.prod(mesh[axis] for axis in axes) for axes in cuts)
            piece = Spec(tuple(size // n for size, n in zip(spec.shape, ways)), spec.dtype)
            sides.append(Side(piece, cuts, axes_of(unreduced)))
        return mesh, sides

    def _sizes(self, name: str, mesh: str) -> dict[str, int]:
        """Of the axes of a mesh that is named, or else written out."""
        if name:
            known = self._meshes
            require(name in known, f"there is no mesh @{name}; {suggest(name, known)}")
            mesh = known[name]
        return {axis: int(size) for axis, size in _MESH_AXIS.findall(mesh)}

    def _shardy(self, spec: Spec, name: str, mesh: str, text: str) -> Layout | None:
        sizes = self._sizes(name, mesh)
        axes = dict(zip(sizes, _digits(tuple(sizes.values()))))
        dims = re.findall(_DIM, text)
        if math.prod(sizes.values()) == 1:
            return None
        self._use(math.prod(sizes.values()))
        if dims and all(dim.strip("{ }") == "?" for dim in dims):
            return None

        def digit(axis: str, before: str, part: str) -> Axis:
            require(axis in axes, f"the mesh has no axis {axis}; {suggest(axis, axes)}")
            size, stride = axes[axis]
            return (
                Axis(int(part), stride * size // (int(before) * int(part))) if part else axes[axis]
            )

        return self._layout([tuple(digit(*a) for a in _AXIS.findall(dim)) for dim in dims], spec)

    def _gspmd(self, text: str, spec: Spec) -> Layout | None:
        if text == "{replicated}":
            # Older versions of JAX write this on every argument of a program for one device.
            return Layout.whole(spec.ndim) if self._partitioned else None
        match = _TILED.fullmatch(text)
        require(match, f"cannot pin the sharding {text[:80]}; lower with Shardy, or remove it")
        tiles, grid, perm, listed, _ = match.groups()  # type: ignore[union-attr]
        self._use(devices := math.prod(_numbers(tiles)))
        digits = _digits(_numbers(grid) if grid else (devices,))
        digits = [digits[i] for i in _numbers(perm)] if perm else digits
        in_order = not listed or _numbers(listed) == tuple(range(devices))
        dims = divided(_numbers(tiles), merged(digits)) if in_order else None
        require(dims, f"{text[:80]} is no grid of devices; lower with Shardy, or remove it")
        return self._layout((dims or [])[: spec.ndim], spec)

    def _use(self, devices: int) -> None:
        same = self.devices in (None, devices)
        require(same, f"meshes of {self.devices} and of {devices} devices meet; use one size")
        self.devices = devices

    def _layout(self, dims: list[Axes], spec: Spec) -> Layout:
        require(len(dims) == spec.ndim, f"the sharding has {len(dims)} dims, unlike {spec}")
        digits = [axis for axes in dims for axis in axes if axis.size > 1]
        require(nests(digits, self.devices or 1), "the sharding uses a mesh axis twice; fix it")
        return Layout(
            tuple(canonical(n, axes) if n > 1 else () for n, axes in zip(spec.shape, dims))
        )
