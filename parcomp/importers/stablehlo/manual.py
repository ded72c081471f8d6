"""What the specs of a `shard_map` ask for, as plain StableHLO around its body.

The plan holds an unreduced value as its sum, and knows nothing of a `shard_map` inside another.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from parcomp.dialects.nn.base import replaced
from parcomp.dialects.xla import Pattern
from parcomp.sharding.spec import Dims, Spec

Value = tuple[str, Spec]
"""A name in the text, and its type."""


class Side(NamedTuple):
    """An operand or a result. Axes are positions in the mesh."""

    spec: Spec
    """As the body has it."""
    cuts: Pattern
    unreduced: Dims


def groups_of(mesh: Dims, axes: Sequence[int]) -> np.ndarray:
    """A row for each set of ranks that differ only in `axes`, of which the first is major."""
    ranks = np.arange(math.prod(mesh)).reshape(mesh)
    grouped = np.moveaxis(ranks, axes, range(-len(axes), 0))
    return grouped.reshape(-1, math.prod(mesh[axis] for axis in axes))


def dense(array: np.ndarray) -> str:
    return f"dense<{array.tolist()}> : {Spec(array.shape, 'i64')}"


class Border:
    """Collects the lines on one side of a body. Their values' names start with `stem`."""

    def __init__(self, mesh: Dims, stem: str) -> None:
        self._mesh, self._stem = mesh, stem
        self.lines: list[str] = []

    def _op(self, name: str, result: Spec, *operands: Value, rest: str = "") -> Value:
        names, types = (", ".join(str(pair[side]) for pair in operands) for side in (0, 1))
        made = f"{self._stem}_{len(self.lines)}"
        self.lines.append(f'{made} = "stablehlo.{name}"({names}) {rest} : ({types}) -> {result}')
        return made, result

    def _constant(self, array: np.ndarray) -> Value:
        return self._op("constant", Spec(array.shape, "i64"), rest=f"{{value = {dense(array)}}}")

    def _box(self, x: Value, starts: Sequence[Value], shape: Dims) -> Value:
        sizes = f"{{slice_sizes = array<i64: {', '.join(map(str, shape))}>}}"
        return self._op("dynamic_slice", Spec(shape, x[1].dtype), x, *starts, rest=sizes)

    def _position(self, axes: Dims, scale: int = 1) -> Value:
        """This device's along `axes`, times `scale`."""
        groups, table = groups_of(self._mesh, axes), np.zeros(math.prod(self._mesh), int)
        table[groups] = np.arange(groups.shape[1]) * scale
        rank = self._op("partition_id", Spec((), "ui32"))
        return self._op("reshape", Spec((), "i64"), self._box(self._constant(table), [rank], (1,)))

    def _among(self, axes: Dims) -> str:
        channel = "channel_handle = #stablehlo.channel_handle<handle = 1, type = 1>"
        groups = dense(groups_of(self._mesh, axes))
        return f"{channel}, replica_groups = {groups}, use_global_device_ids"

    def enter(self, x: Value, side: Side, name: str) -> None:
        """Defines `name` as this device's part of `x`. The first device has all of a sum."""
        spec = side.spec
        if any(side.cuts):
            x = self._box(x, list(map(self._position, side.cuts, spec.shape)), spec.shape)
        if side.unreduced:
            is_later = self._op("convert", Spec((), "i1"), self._position(side.unreduced))
            zero = self._op("convert", Spec((), spec.dtype), self._constant(np.array(0)))
            dims = "{broadcast_dimensions = array<i64>}"
            zeros = self._op("broadcast_in_dim", spec, zero, rest=dims)
            x = self._op("select", spec, is_later, zeros, x)
        self.lines.append(f"{name} = stablehlo.reshape {x[0]} : ({spec}) -> {spec}")

    def leave(self, name: str, side: Side) -> Value:
        """The whole of which `name` is this device's part."""
        x, (shape, dtype) = (name, side.spec), side.spec
        if side.unreduced:
            scalar = Spec((), dtype)
            a, b, total = (f"{self._stem}_{len(self.lines)}{end}" for end in "abc")
            adding = (
                f"^bb0({a}: {scalar}, {b}: {scalar}): {total} = stablehlo.add {a}, {b} : {scalar} "
                f"stablehlo.return {total} : {scalar}"
            )
            rest = f"({{ {adding} }}) {{{self._among(side.unreduced)}}}"
            x = self._op("all_reduce", side.spec, x, rest=rest)
        for dim, axes in enumerate(side.cuts):
            if axes:
                shape = replaced(shape, dim, shape[dim] * math.prod(self._mesh[n] for n in axes))
                rest = f"{{all_gather_dim = {dim} : i64, {self._among(axes)}}}"
                x = self._op("all_gather", Spec(shape, dtype), x, rest=rest)
        return x
