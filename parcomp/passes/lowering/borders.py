"""One op on a device's shards. At their borders it masks padding, or fetches a halo."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from parcomp.dialects.nn.base import Site, replaced
from parcomp.dialects.nn.slicing import sliced
from parcomp.ir.attributes import Value, spec_of
from parcomp.ir.builder import Builder
from parcomp.ir.op import Signature
from parcomp.sharding.halo import reach
from parcomp.sharding.layout import Axes, Layout, count, is_even
from parcomp.sharding.rule import Halo
from parcomp.sharding.spec import identity


def local_op(
    b: Builder, signature: Signature, layouts: tuple[Layout, ...], operands: Sequence[Value]
) -> Any:
    """The shard of the op's result, or a tuple of them, from the shards of its operands."""
    kind: Any = signature.kind
    shards = with_borders(b, signature, layouts, operands)
    return kind.localize(b, Site(signature, layouts), *shards, **signature.attrs)


def with_borders(
    b: Builder, signature: Signature, layouts: tuple[Layout, ...], operands: Sequence[Value]
) -> list[Value]:
    rule, shards = signature.rule, list(operands)
    for slot, (spec, layout) in enumerate(zip(signature.operands, layouts)):
        for d, axes in enumerate(layout.dims):
            if axes and (slot, d) in rule.halos:
                shards[slot] = with_halo(b, shards[slot], d, rule.halos[slot, d], axes, rule.reduce)
            elif not is_even(spec.shape[d], axes) and any(
                factor in rule.reduced for _, factor in rule.slots[slot][d]
            ):
                shards[slot] = masked(b, shards[slot], d, spec.shape[d], axes, rule.reduce)
    return shards


def _offset(b: Builder, axes: Axes, step: int) -> Value:
    return b.dist_offset(over=tuple(axis for axis in axes if axis.stride), step=step, dtype="i64")


def _global_indices(b: Builder, x: Value, dim: int, axes: Axes, step: int) -> Value:
    return b.add(b.positions(spec_of(x).shape, dim, "i64"), _offset(b, axes, step))


def masked(b: Builder, x: Value, dim: int, size: int, axes: Axes, reduce: str) -> Value:
    """`x` with the identity of `reduce` in its padding, which may hold anything."""
    shape, dtype = spec_of(x)
    real = b.compare(_global_indices(b, x, dim, axes, shape[dim]), size, test="lt")
    return b.select(real, x, b.scalar(identity(reduce, dtype), dtype))


def with_halo(b: Builder, x: Value, dim: int, halo: Halo, axes: Axes, reduce: str) -> Value:
    """All that this device's windows read along `dim`, spread out and padded."""
    held, step, length, before, after = reach(halo, axes)
    shape, dtype = spec_of(x)
    fill = b.scalar(identity(reduce, dtype), dtype)
    if halo.dilation > 1:
        gaps = replaced([0] * len(shape), dim, halo.dilation - 1)
        x = b.pad(x, fill, low=(0,) * len(shape), high=gaps, interior=gaps)

    def fetched(distance: int, start: int, stop: int) -> Value:
        part = sliced(b, x, dim, start, stop)
        if abs(distance) >= count(axes):
            return part  # There is no such device, and the mask below covers it.
        return b.dist_permute(part, over=axes, to=axes, shift=distance, reason="a window's halo")

    parts = [fetched(i, held - n, held) for i, n in enumerate(before, 1)][::-1]
    parts += [x, *(fetched(-i, 0, n) for i, n in enumerate(after, 1))]
    joined, first = b.concat(*parts, dim=dim) if len(parts) > 1 else x, sum(before) + halo.start
    if step == held:
        window = sliced(b, joined, dim, first, first + length)
    else:
        start = b.add(_offset(b, axes, step - held), first)
        window = b.dynamic_slice(joined, start, dims=(dim,), sizes=(length,))
    indices = _global_indices(b, window, dim, axes, step)
    end = (halo.extent - 1) * halo.dilation + 1 - halo.start
    real = b.bit_and(b.compare(indices, -halo.start, test="ge"), b.compare(indices, end, test="lt"))
    return b.select(real, window, fill)
