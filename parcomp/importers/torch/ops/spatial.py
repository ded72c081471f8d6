"""Convolutions, pooling and resampling, in any number of spatial dims."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from parcomp.dialects.nn.base import replaced
from parcomp.dialects.nn.windows import Window, attrs_of
from parcomp.importers.torch.ops.reductions import argmax, with_index
from parcomp.importers.torch.ops.shapes import repeated
from parcomp.importers.torch.ops.table import AtenBuilder, aten
from parcomp.ir.attributes import Value, spec_of
from parcomp.sharding.spec import Dims


def _each(values: int | Sequence[int], rank: int) -> list[int]:
    listed = [values] if isinstance(values, int) else list(values)
    return listed * rank if len(listed) == 1 else listed


@aten("convolution _convolution")
def convolution(
    b: AtenBuilder,
    x: Value,
    weight: Value,
    bias: Value | None,
    strides: Dims,
    padding: Dims | str,
    dilation: Dims,
    transposed: bool,
    extra: Dims,
    groups: int,
    *_: Any,
) -> Value:
    x, weight = b.typed(x), b.typed(weight)
    first, second, *taps = spec_of(weight).shape
    rank = len(taps)
    x = b.shaped(x, (1, *spec_of(x).shape)[-rank - 2 :])
    slides = []
    for d, (size, k) in enumerate(zip(spec_of(x).shape[2:], taps)):
        stride, gap = _each(strides, rank)[d], _each(dilation, rank)[d]
        reach = gap * (k - 1)
        if isinstance(padding, str):
            low, high = (reach // 2, reach - reach // 2) if padding == "same" else (0, 0)
        else:
            low = high = _each(padding, rank)[d]
        if transposed:
            high = reach - high + _each(extra, rank)[d]
            slides.append(Window(size, k, 1, reach - low, high, gap, stride))
        else:
            slides.append(Window(size, k, stride, low, high, gap, 1))
    if transposed:
        grouped = b.moved(b.shaped(weight, (groups, first // groups, second, *taps)), 2, 1)
        swapped = b.shaped(grouped, (groups * second, first // groups, *taps))
        weight = b.reverse(swapped, dims=tuple(range(2, rank + 2)))
    y = b.conv(x, weight, groups=groups, **attrs_of(slides))
    return b.add(y, b.per_channel(b.typed(bias), rank + 2)) if bias else y


@aten("conv1d conv2d conv3d")
def conv(b: AtenBuilder, *arguments: Any) -> Value:
    x, weight, bias, strides, padding, dilation, groups = arguments
    return convolution(b, x, weight, bias, strides, padding, dilation, False, (0,), groups)


@aten("conv_transpose1d conv_transpose2d conv_transpose3d")
def conv_transpose(b: AtenBuilder, *arguments: Any) -> Value:
    x, weight, bias, strides, padding, extra, groups, dilation = arguments
    return convolution(b, x, weight, bias, strides, padding, dilation, True, extra, groups)


def _pool_windows(
    b: AtenBuilder, x: Value, rank: int, taps: Dims, strides: Dims, padding: Dims, dilation: Dims
) -> list[Window]:
    """One for each dim. The end is padded until the traced number of steps fit: `ceil_mode`."""
    shape = spec_of(x).shape
    slides = [Window(size, 1, 1, 0, 0, 1, 1) for size in shape[:-rank]]
    settings = (_each(values, rank) for values in (taps, strides or taps, padding, dilation))
    for size, steps, k, stride, low, gap in zip(shape[-rank:], b.out.shape[-rank:], *settings):
        high = max((steps - 1) * stride + (k - 1) * gap + 1 - size - low, low)
        slides.append(Window(size, k, stride, low, high, gap, 1))
    return slides


def _pooled(b: AtenBuilder, x: Value, reduce: str, slides: Sequence[Window]) -> Value:
    window = tuple(w.taps for w in slides)
    return b.reduce_window(x, reduce=reduce, window=window, **attrs_of(slides))


def _max_pool(rank: int, b: AtenBuilder, x: Value, *settings: Any) -> Value:
    return _pooled(b, x, "max", _pool_windows(b, x, rank, *settings[:4]))


def _max_pool_with_indices(rank: int, b: AtenBuilder, x: Value, *settings: Any) -> list[Value]:
    slides = _pool_windows(b, x, rank, *settings[:4])[-rank:]
    taps = [np.arange(w.steps)[:, None] * w.stride + np.arange(w.taps) * w.dilation for w in slides]
    inside = []
    for w, rows in zip(slides, taps):
        # A tap in the padding repeats the nearest one that is not.
        rows = rows - w.low
        first = np.where(rows >= 0, rows, w.size).min(1, keepdims=True)
        inside.append(np.clip(rows, first, np.where(rows < w.size, rows, 0).max(1, keepdims=True)))
    return [_max_pool(rank, b, x, *settings), _greatest_of(b, x, inside)[1]]


def _greatest_of(b: AtenBuilder, x: Value, taps: Sequence[np.ndarray]) -> list[Value]:
    """The maximum of each window and its flat position. `taps` has a row a step, for each dim."""
    shape, rank = spec_of(x).shape, len(taps)
    lead, steps = shape[:-rank], tuple(len(rows) for rows in taps)
    place = b.scalar(0, "i64")
    for d, (rows, size) in enumerate(zip(taps, shape[-rank:])):
        thin = replaced(replaced([1] * 2 * rank, d, len(rows)), rank + d, rows.shape[1])
        place = b.add(b.mul(place, size), b.full(thin, rows, "i64"))
    place = b.shaped(place, (*steps, math.prod(rows.shape[1] for rows in taps)))
    met = b.gather(b.shaped(x, (*lead, math.prod(shape[-rank:]))), place, dims=(len(lead),))
    best, tap = with_index(argmax, b, b.moved(met, 0, len(lead), rank + 1), -1)
    batch = tuple((d, len(lead) + d) for d in range(rank))
    return [best, b.gather(place, tap, dims=(rank,), batch=batch)]


def _avg_pool(
    rank: int,
    b: AtenBuilder,
    x: Value,
    taps: Dims,
    strides: Dims,
    padding: Dims,
    ceil_mode: bool,
    count_padding: bool,
    divisor: int | None = None,
) -> Value:
    slides = _pool_windows(b, x, rank, taps, strides, padding, (1,))
    total = _pooled(b, b.wide(x), "sum", slides)
    counts = np.ones(())
    for w in slides[-rank:]:
        starts, margin = np.arange(w.steps) * w.stride - w.low, w.low * count_padding
        counted = np.minimum(starts + w.taps, w.size + margin) - np.maximum(starts, -margin)
        counts = np.multiply.outer(counts, counted[:1] if np.ptp(counted) == 0 else counted)
    return b.div(total, divisor or b.full(counts.shape, counts, spec_of(total).dtype))


def _adaptive_spans(size: int, steps: int) -> tuple[np.ndarray, np.ndarray]:
    """Where each window starts and stops, as columns."""
    step = np.arange(steps)[:, None]
    return step * size // steps, -(-(step + 1) * size // steps)


def _adaptive_avg_pool(rank: int, b: AtenBuilder, x: Value, _: Any) -> Value:
    shape, wanted = spec_of(x).shape, b.out.shape
    space = range(len(shape) - rank, len(shape))
    if axes := tuple(d for d in space if wanted[d] == 1 < shape[d]):
        x = b.reduce_mean(x, axes=axes, keep_dims=True)
    for d in space:
        size, now = spec_of(x).shape[d], spec_of(x).shape
        if size % wanted[d]:
            starts, stops = _adaptive_spans(size, wanted[d])
            inside = (starts <= np.arange(size)) & (np.arange(size) < stops)
            x = _resampled(b, x, d, inside / (stops - starts))
        elif size != wanted[d]:
            runs = b.shaped(x, (*now[:d], wanted[d], size // wanted[d], *now[d + 1 :]))
            x = b.reduce_mean(runs, axes=(d + 1,))
    return x


def _adaptive_max_pool(rank: int, b: AtenBuilder, x: Value, _: Any) -> list[Value]:
    spans = map(_adaptive_spans, spec_of(x).shape[-rank:], b.out.shape[-rank:])
    taps = [np.minimum(lo + np.arange((hi - lo).max()), hi - 1) for lo, hi in spans]
    return _greatest_of(b, x, taps)


for _rank in (1, 2, 3):
    aten(f"max_pool{_rank}d")(partial(_max_pool, _rank))
    aten(f"max_pool{_rank}d_with_indices")(partial(_max_pool_with_indices, _rank))
    aten(f"avg_pool{_rank}d")(partial(_avg_pool, _rank))
    aten(f"adaptive_avg_pool{_rank}d")(partial(_adaptive_avg_pool, _rank))
    aten(f"_adaptive_avg_pool{_rank}d")(partial(_adaptive_avg_pool, _rank))
    aten(f"adaptive_max_pool{_rank}d")(partial(_adaptive_max_pool, _rank))


def _resampled(b: AtenBuilder, x: Value, dim: int, matrix: np.ndarray) -> Value:
    """Multiplies `dim` by a sparse matrix, which has a row for each element of the result."""
    (steps, size), ndim = matrix.shape, spec_of(x).ndim
    count = steps // size
    if np.array_equal(matrix, np.eye(size).repeat(count, 0)):
        return repeated(b, x, replaced([1] * ndim, dim, count), each=True)
    taps = np.argsort(matrix == 0, axis=1, stable=True)[:, : (matrix != 0).sum(1).max()]
    weights = np.take_along_axis(matrix, taps, 1)
    taps = np.where(weights == 0, -1, taps)
    met = b.wide(b.gather(x, b.full(taps.shape, taps, "i32"), dims=(dim,)))
    factors = b.full(taps.shape + (1,) * (ndim - 1), weights, spec_of(met).dtype)
    return b.moved(b.reduce_sum(b.mul(met, factors), axes=(1,)), 0, dim)


@aten("upsample_nearest1d.vec upsample_nearest2d.vec upsample_nearest3d.vec")
@aten("_upsample_nearest_exact1d.vec _upsample_nearest_exact2d.vec _upsample_nearest_exact3d.vec")
@aten("upsample_linear1d.vec upsample_bilinear2d.vec upsample_trilinear3d.vec")
@aten("upsample_bicubic2d.vec _upsample_bilinear2d_aa.vec _upsample_bicubic2d_aa.vec")
def upsample(b: AtenBuilder, x: Value, sizes: Dims | None, *settings: Any) -> Value:
    """All modes are linear in each dim apart, so PyTorch's own op on unit vectors gives the
    weights, with every convention of rounding and of the corners."""
    *options, scales = settings
    op: Any = b.node.target
    space = spec_of(x).shape[2:]
    dtype = torch.float64 if b.out.dtype == "f64" else torch.float32
    # The other dims have size 2, as the antialiased kernels go wrong on a single column.
    ones, twos = [1] * len(space), [2] * len(space)
    for d, size in enumerate(space):
        units = torch.eye(size, dtype=dtype, device="cpu").view(1, size, *replaced(ones, d, size))
        units = units.expand(1, size, *replaced(twos, d, size))
        wanted = sizes and replaced(twos, d, b.out.shape[d + 2])
        probed = op(units, wanted, *options, scales and replaced(ones, d, scales[d]))[0]
        matrix = probed.movedim(d + 1, 0).reshape(b.out.shape[d + 2], size, -1)[..., 0]
        x = _resampled(b, x, d + 2, matrix.numpy())
    return x
