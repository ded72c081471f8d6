"""Ops that rearrange, cut, join and pad. Most read their sizes off the traced result."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from parcomp.dialects.nn.base import replaced
from parcomp.dialects.nn.slicing import sliced
from parcomp.importers.torch.ops.table import AtenBuilder, aten, axis
from parcomp.ir.attributes import Value, spec_of
from parcomp.ir.op import require
from parcomp.sharding.spec import BOOL, Dims


@aten("view view_copy _unsafe_view reshape reshape_as view_as _reshape_alias flatten unflatten")
@aten("squeeze squeeze_copy unsqueeze unsqueeze_copy ravel")
def reshape(b: AtenBuilder, x: Value, *_: Any) -> Value:
    return b.shaped(x, b.out.shape)


@aten("view.dtype view_copy.dtype")
def bitcast(b: AtenBuilder, x: Value, _: Any) -> Value:
    return x if spec_of(x).dtype == b.out.dtype else b.bitcast(x, dtype=b.out.dtype)


@aten("permute permute_copy")
def permute(b: AtenBuilder, x: Value, dims: Dims) -> Value:
    return b.permuted(x, [axis(x, d) for d in dims])


@aten("transpose transpose_copy swapaxes swapdims t t_copy")
def transpose(b: AtenBuilder, x: Value, first: int = 0, second: int = -1) -> Value:
    swap = {axis(x, first): axis(x, second), axis(x, second): axis(x, first)}
    return b.permuted(x, [swap.get(d, d) for d in range(spec_of(x).ndim)])


@aten("expand expand_copy expand_as broadcast_to")
def expand(b: AtenBuilder, x: Value, _: Any) -> Value:
    return b.expanded(x, b.out.shape)


@aten("prims.broadcast_in_dim")
def broadcast_in_dim(b: AtenBuilder, x: Value, shape: Dims, dims: Dims) -> Value:
    return b.broadcast(x, dims=tuple(dims), shape=b.out.shape)


@aten("copy")
def copy(b: AtenBuilder, x: Value, source: Value, *_: Any) -> Value:
    return b.cast_like(source, b.out)


def repeated(b: AtenBuilder, x: Value, counts: Sequence[int], each: bool) -> Value:
    """Repeats `each` element in place, or else each dim as a whole."""
    wide: list[int] = []
    dims = []
    for size, count in zip(spec_of(x).shape, counts):
        dims.append(len(wide) + (count != 1 and not each))
        wide += [size] if count == 1 else [size, count] if each else [count, size]
    if len(wide) == len(dims):
        return x
    shape = [size * count for size, count in zip(spec_of(x).shape, counts)]
    return b.shaped(b.broadcast(x, dims=tuple(dims), shape=tuple(wide)), shape)


@aten("repeat")
def repeat(b: AtenBuilder, x: Value, counts: Dims) -> Value:
    shape = spec_of(x).shape
    return repeated(b, b.shaped(x, (1,) * (len(counts) - len(shape)) + shape), counts, each=False)


@aten("repeat_interleave.self_int")
def repeat_interleave(b: AtenBuilder, x: Value, count: int, dim: int | None, **_: Any) -> Value:
    if dim is None:
        x, dim = b.shaped(x, (spec_of(x).size,)), 0
    return repeated(b, x, replaced([1] * spec_of(x).ndim, axis(x, dim), count), each=True)


def _span(x: Value, dim: int, start: int | None, stop: int | None, step: int) -> range:
    return range(spec_of(x).shape[dim])[start:stop:step]


@aten("slice slice_copy")
def slice_(
    b: AtenBuilder, x: Value, dim: int, start: int | None, stop: int | None, step: int
) -> Value:
    dim, shape = axis(x, dim), spec_of(x).shape
    span = _span(x, dim, start, stop, step)
    if step == 1 or len(span) < 2:
        return sliced(b, x, dim, span.start, span.start + len(span))
    return b.slice(
        x,
        start=replaced([0] * len(shape), dim, span.start),
        stop=replaced(shape, dim, span.stop),
        step=replaced([1] * len(shape), dim, step),
    )


@aten("select select_copy narrow.default narrow_copy")
def narrow(b: AtenBuilder, x: Value, dim: int, start: int, length: int = 1) -> Value:
    start += spec_of(x).shape[dim] if start < 0 else 0
    return sliced(b, x, axis(x, dim), start, start + length)


@aten("split split_copy split_with_sizes split_with_sizes_copy chunk")
@aten("unsafe_split unsafe_split_with_sizes unsafe_chunk")
def split(b: AtenBuilder, x: Value, _: Any, dim: int) -> list[Value]:
    ends = itertools.accumulate((part.shape[dim] for part in b.outs), initial=0)
    return [sliced(b, x, axis(x, dim), *span) for span in itertools.pairwise(ends)]


@aten("unbind unbind_copy")
def unbind(b: AtenBuilder, x: Value, dim: int) -> list[Value]:
    return [narrow(b, x, dim, i) for i in range(spec_of(x).shape[dim])]


def joined(b: AtenBuilder, parts: Sequence[Value], dim: int) -> Value:
    parts = [part for part in parts if spec_of(part).shape[dim]] or parts[:1]
    return parts[0] if len(parts) == 1 else b.concat(*parts, dim=dim)


@aten("cat concat concatenate")
def cat(b: AtenBuilder, parts: Sequence[Value], dim: int) -> Value:
    # An empty vector may stand among tensors of any shape.
    return joined(b, [b.typed(part) for part in parts if spec_of(part).size], dim % b.out.ndim)


@aten("stack")
def stack(b: AtenBuilder, parts: Sequence[Value], dim: int) -> Value:
    thin = replaced(b.out.shape, dim % b.out.ndim, 1)
    return cat(b, [b.shaped(part, thin) for part in parts], dim)


@aten("slice_scatter")
def slice_scatter(
    b: AtenBuilder, x: Value, part: Value, dim: int, start: int | None, stop: int | None, step: int
) -> Value:
    dim, (shape, dtype) = axis(x, dim), spec_of(x)
    span = _span(x, dim, start, stop, step)
    if not span:
        return x
    part = b.shaped(b.to(part, dtype), replaced(shape, dim, len(span)))
    if step == 1:
        before, after = sliced(b, x, dim, 0, span[0]), sliced(b, x, dim, span[-1] + 1, shape[dim])
        return joined(b, [before, part, after], dim)
    gaps = {"low": span[0], "high": shape[dim] - 1 - span[-1], "interior": step - 1}
    pads = {key: replaced([0] * len(shape), dim, n) for key, n in gaps.items()}
    written = b.pad(b.full(replaced([1] * len(shape), dim, len(span)), True, BOOL), False, **pads)
    return b.select(written, b.pad(part, 0, **pads), x)


@aten("select_scatter")
def select_scatter(b: AtenBuilder, x: Value, part: Value, dim: int, index: int) -> Value:
    index %= spec_of(x).shape[dim]
    return slice_scatter(b, x, part, dim, index, index + 1, 1)


@aten("flip")
def flip(b: AtenBuilder, x: Value, dims: Dims) -> Value:
    return b.reverse(x, dims=tuple(sorted(axis(x, d) for d in dims))) if spec_of(x).ndim else x


@aten("roll")
def roll(b: AtenBuilder, x: Value, shifts: Dims, dims: Dims) -> Value:
    if not dims:
        x, dims = b.shaped(x, (spec_of(x).size,)), (0,)
    for shift, dim in zip(shifts, dims):
        dim, size = axis(x, dim), spec_of(x).shape[dim]
        cut = -shift % max(size, 1)
        x = joined(b, [sliced(b, x, dim, cut, size), sliced(b, x, dim, 0, cut)], dim)
    return b.shaped(x, b.out.shape)


@aten("diff")
def diff(b: AtenBuilder, x: Value, order: int, dim: int, before: Any, after: Any) -> Value:
    if order:
        x = joined(b, [b.typed(part) for part in (before, x, after) if part], axis(x, dim))
    for _ in range(order):
        later, earlier = slice_(b, x, dim, 1, None, 1), slice_(b, x, dim, None, -1, 1)
        x = (b.bit_xor if b.out.dtype == BOOL else b.sub)(later, earlier)
    return x


def _margins(b: AtenBuilder, x: Value, dim: int, low: int, high: int, mode: str) -> list[Value]:
    """What comes before and after `x` along `dim`."""
    shape = spec_of(x).shape
    size = shape[dim]
    if mode == "circular":
        return [sliced(b, x, dim, size - low, size), sliced(b, x, dim, 0, high)]
    if mode == "reflect":
        spans = (1, low + 1), (size - 1 - high, size - 1)
        return [b.reverse(sliced(b, x, dim, *span), dims=(dim,)) for span in spans]
    edges = (0, low), (size - 1, high)
    return [b.expanded(sliced(b, x, dim, i, i + 1), replaced(shape, dim, n)) for i, n in edges]


@aten("pad")
def pad(b: AtenBuilder, x: Value, widths: Dims, mode: str, value: float | None) -> Value:
    ndim = spec_of(x).ndim
    lows, highs = ([0] * (ndim - len(widths) // 2) + [*widths[end::2]][::-1] for end in (0, 1))
    low, high = (tuple(max(n, 0) for n in ends) for ends in (lows, highs))
    if mode == "constant" and any(low + high):
        x = b.pad(x, b.typed(value or 0), low=low, high=high)
    for d in range(ndim):
        if mode != "constant" and (low[d] or high[d]):
            require(mode != "circular" or min(lows[d], highs[d]) >= 0, "it wraps round and crops")
            before, after = _margins(b, x, d, low[d], high[d], mode)
            x = joined(b, [before, x, after], d)
        x = sliced(b, x, d, low[d] - lows[d], spec_of(x).shape[d] - high[d] + highs[d])
    return x


@aten("constant_pad_nd")
def constant_pad(b: AtenBuilder, x: Value, widths: Dims, value: float) -> Value:
    return pad(b, x, widths, "constant", value)


@aten("reflection_pad1d reflection_pad2d reflection_pad3d")
def reflection_pad(b: AtenBuilder, x: Value, widths: Dims) -> Value:
    return pad(b, x, widths, "reflect", None)


@aten("replication_pad1d replication_pad2d replication_pad3d")
def replication_pad(b: AtenBuilder, x: Value, widths: Dims) -> Value:
    return pad(b, x, widths, "replicate", None)


def _triangle(b: AtenBuilder, x: Value, diagonal: int, test: str) -> Value:
    plane = spec_of(x).shape[-2:]
    kept = b.compare(b.positions(plane, 1), b.add(b.positions(plane, 0), diagonal), test=test)
    return b.select(kept, x, 0)


@aten("tril")
def tril(b: AtenBuilder, x: Value, diagonal: int) -> Value:
    return _triangle(b, x, diagonal, "le")


@aten("triu")
def triu(b: AtenBuilder, x: Value, diagonal: int) -> Value:
    return _triangle(b, x, diagonal, "ge")


@aten("diagonal diagonal_copy")
def diagonal(b: AtenBuilder, x: Value, offset: int, first: int, second: int) -> Value:
    steps = b.positions(b.out.shape[-1:], 0)
    indices = b.add(steps, max(-offset, 0)), b.add(steps, max(offset, 0))
    gathered = b.gather(x, *indices, dims=(axis(x, first), axis(x, second)))
    return b.moved(gathered, 0, b.out.ndim - 1)


@aten("unfold unfold_copy")
def unfold(b: AtenBuilder, x: Value, dim: int, size: int, step: int) -> Value:
    if not spec_of(x).ndim:
        return x
    dim = axis(x, dim)
    grid = b.out.shape[dim], size
    index = b.add(b.mul(b.positions(grid, 0), step), b.positions(grid, 1))
    return b.moved(b.moved(b.gather(x, index, dims=(dim,)), 1, b.out.ndim - 1), 0, dim)
