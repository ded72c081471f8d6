"""Sliding windows, and the ops that reduce over them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from parcomp.dialects.nn.base import (
    Composite,
    Gradients,
    Site,
    TensorOp,
    check_lengths,
    check_same_shape,
    common_dtype,
)
from parcomp.dialects.nn.reductions import COMBINE, reduced_dtype
from parcomp.ir.attributes import Reduction, Value, spec_of
from parcomp.ir.builder import Builder, register
from parcomp.ir.op import require
from parcomp.sharding.rule import Dim, Factor, Halo, Rule
from parcomp.sharding.spec import FLOATS, Dims, Pairs, Spec, dtype_of, identity


class Window(NamedTuple):
    """How a window of `taps` elements slides along one dim of `size` elements."""

    size: int
    taps: int
    stride: int
    low: int
    high: int
    dilation: int
    """The distance between taps."""
    spread: int
    """The distance between the operand's elements."""

    @property
    def span(self) -> int:
        return max((self.taps - 1) * self.dilation + 1, 0)

    @property
    def spread_size(self) -> int:
        return max((self.size - 1) * self.spread + 1, 0)

    @property
    def steps(self) -> int:
        room = self.low + self.spread_size + self.high
        return max((room - self.span) // self.stride + 1, 0) if room > 0 else 0

    @property
    def slack(self) -> int:
        """How much of the padded dim lies after the last window."""
        return self.low + self.spread_size + self.high - (self.steps - 1) * self.stride - self.span

    def transposed(self) -> Window:
        """The window that carries a gradient back, if its taps are reversed."""
        low = self.span - 1 - self.low
        high = self.span - 1 - self.high + self.slack
        return Window(self.steps, self.taps, self.spread, low, high, self.dilation, self.stride)

    def by_step(self) -> tuple[Dim, Dim]:
        """The operand's dim and the result's, when each device takes some of the steps."""
        if self.steps < 2 or self.size < 2:
            return self.size, self.steps
        if (self.taps, self.stride, self.low, self.high, self.spread) == (1, 1, 0, 0, 1):
            return (factor := Factor(self.size)), factor
        factor = Factor(self.steps, contiguous=True)
        return Halo(factor, self.size, -self.low, self.stride, self.span, self.spread), factor


def windows(
    sizes: Dims, taps: Dims, strides: Dims, padding: Pairs, dilation: Dims, spread: Dims = ()
) -> list[Window]:
    """Lists that are left out mean no stride, padding or dilation."""
    ones = (1,) * len(sizes)
    strides, dilation, spread = strides or ones, dilation or ones, spread or ones
    padding = padding or ((0, 0),) * len(sizes)
    check_lengths(
        len(sizes), window=taps, strides=strides, padding=padding, dilation=dilation, spread=spread
    )
    least = min((1, *taps, *strides, *dilation, *spread))
    require(least == 1, "windows, strides and dilations must be at least 1")
    columns = zip(sizes, taps, strides, padding, dilation, spread)
    return [Window(n, k, s, low, high, d, e) for n, k, s, (low, high), d, e in columns]


def attrs_of(slides: Sequence[Window]) -> dict[str, Any]:
    """The attributes that `windows` reads, with the idle ones left out."""

    def listed(values: list[Any], idle: Any) -> tuple[Any, ...]:
        return tuple(values) if any(value != idle for value in values) else ()

    return {
        "strides": listed([w.stride for w in slides], 1),
        "padding": listed([(w.low, w.high) for w in slides], (0, 0)),
        "dilation": listed([w.dilation for w in slides], 1),
        "spread": listed([w.spread for w in slides], 1),
    }


def local_attrs(site: Site, slides: Sequence[Window], first: int) -> dict[str, Any]:
    """A split dim arrives with its halo, already spread out and padded."""
    split = (site.axes(0, first + d) for d in range(len(slides)))
    return attrs_of(
        [w._replace(low=0, high=0, spread=1) if s else w for w, s in zip(slides, split)]
    )


def for_each_dim(what: str, values: Dims, ndim: int) -> Dims:
    """One value stands for all spatial dims."""
    require(len(values) in (1, ndim), f"{what} needs 1 or {ndim} entries, not {len(values)}")
    return values * (ndim // len(values))


def named_padding(kind: str, sizes: Dims, taps: Dims, strides: Dims) -> Pairs:
    require(kind in ("same", "valid"), f"padding must be same or valid, not {kind}")
    require(min(strides) > 0, "stride must be at least 1")
    needed = (max((-(-n // s) - 1) * s + k - n, 0) for n, k, s in zip(sizes, taps, strides))
    return tuple((total // 2, total - total // 2) for total in needed) if kind == "same" else ()


def patches(x: np.ndarray, slides: Sequence[Window], fill: Any) -> np.ndarray:
    """What windows over the last dims meet, as a view: leading dims, then taps, then steps."""
    lead = x.shape[: x.ndim - len(slides)]
    room = [max(w.low, 0) + w.spread_size + max(w.high, 0) for w in slides]
    padded = np.full((*lead, *room), fill, x.dtype)
    whole = (slice(None),) * len(lead)
    inside = (slice(max(w.low, 0), max(w.low, 0) + w.spread_size, w.spread) for w in slides)
    padded[(*whole, *inside)] = x
    cropped = np.asarray(padded[(*whole, *(slice(max(-w.low, 0), None) for w in slides))])
    outer, inner = padded.strides[: len(lead)], padded.strides[len(lead) :]
    # Along a dim of one tap or one step nothing moves, and its stride may be out of all range.
    by_tap = [n * w.dilation * (w.taps > 1 and w.steps > 0) for n, w in zip(inner, slides)]
    by_step = [n * w.stride * (w.steps > 1) for n, w in zip(inner, slides)]
    shape = (*lead, *(w.taps for w in slides), *(w.steps for w in slides))
    return as_strided(cropped, shape, (*outer, *by_tap, *by_step), writeable=False)


def _by_tap(x: np.ndarray, slides: Sequence[Window], fill: Any) -> Iterator[np.ndarray]:
    met = patches(x, slides, fill)
    return (met[tap] for tap in np.ndindex(met.shape[: x.ndim]))


@register
class ReduceWindowOp(TensorOp):
    """Reduces each position of a `window` that slides over all dims.

    `dilation` spaces the window's taps and `spread` the operand's elements. Padding, which may be
    negative, and the gaps of `spread` hold the reduction's identity.
    """

    name = "nn.reduce_window"

    @staticmethod
    def rule(
        x: Spec,
        *,
        reduce: Reduction,
        window: Dims,
        strides: Dims = (),
        padding: Pairs = (),
        dilation: Dims = (),
        spread: Dims = (),
    ) -> Rule:
        pairs = [w.by_step() for w in windows(x.shape, window, strides, padding, dilation, spread)]
        operand, result = ([pair[side] for pair in pairs] for side in (0, 1))
        return Rule([operand], result, reduced_dtype(x, reduce), reduce=reduce)

    @staticmethod
    def evaluate(x: np.ndarray, *, reduce: Reduction, window: Dims, **attrs: Any) -> np.ndarray:
        slides, fill = windows(x.shape, window, **attrs), identity(reduce, dtype_of(x))
        result = np.full([w.steps for w in slides], fill, x.dtype)
        for met in _by_tap(x, slides, fill):
            COMBINE[reduce](result, met, out=result)
        return result

    @staticmethod
    def vjp(
        b: Builder, g: Value, y: Value, x: Value, *, reduce: Reduction, window: Dims, **attrs: Any
    ) -> Gradients:
        if not spec_of(g).size:
            return (None,)
        slides = windows(spec_of(x).shape, window, **attrs)
        if reduce == "sum":
            back = attrs_of([w.transposed() for w in slides])
            return (b.reduce_window(g, reduce="sum", window=window, **back),)
        require(reduce != "prod", "a windowed product has no gradient; sum logarithms instead")
        return (b.window_gradient(x, g, reduce=reduce, window=window, **attrs),)

    @classmethod
    def localize(cls, b: Builder, site: Site, *operands: Value, **attrs: Any) -> Value:
        reduce, window = attrs.pop("reduce"), attrs.pop("window")
        local = local_attrs(site, windows(site.signature.operands[0].shape, window, **attrs), 0)
        return b.reduce_window(*operands, reduce=reduce, window=window, **local)


@register
class WindowGradientOp(TensorOp):
    """Adds each element of `g` where its window of `x` has its first maximum or minimum.

    Padding is never chosen, and a NaN is chosen before any number.
    """

    name = "nn.window_gradient"

    @staticmethod
    def rule(
        x: Spec,
        g: Spec,
        *,
        reduce: Reduction,
        window: Dims,
        strides: Dims = (),
        padding: Pairs = (),
        dilation: Dims = (),
        spread: Dims = (),
    ) -> Rule:
        require(reduce in ("max", "min"), f"reduce must be max or min, not {reduce}")
        slides = windows(x.shape, window, strides, padding, dilation, spread)
        check_same_shape("g", g.shape, tuple(w.steps for w in slides))
        # Only windows that tile a dim keep their gradient on one device.
        tiled = [w[3:5] == (0, 0) and w.spread == 1 and w.span <= w.stride for w in slides]
        steps = [
            Factor(w.steps) if tile and w.steps * w.stride == w.size else w.steps
            for w, tile in zip(slides, tiled)
        ]
        dims: list[Dim] = [
            (f, w.stride) if isinstance(f, Factor) else w.size for w, f in zip(slides, steps)
        ]
        return Rule([dims, steps], dims, common_dtype(x, g))

    @staticmethod
    def evaluate(
        x: np.ndarray, g: np.ndarray, *, reduce: Reduction, window: Dims, **attrs: Any
    ) -> np.ndarray:
        slides = windows(x.shape, window, **attrs)
        best, chosen = np.zeros_like(g), np.full(g.shape, -1)
        positions = _by_tap(np.arange(x.size).reshape(x.shape), slides, -1)
        for met, position in zip(_by_tap(x, slides, 0), positions):
            kept = (best >= met if reduce == "max" else best <= met) | (best != best)
            takes = (position >= 0) & ((chosen < 0) | ~kept)
            best, chosen = np.where(takes, met, best), np.where(takes, position, chosen)
        result = np.zeros(x.size, x.dtype)
        np.add.at(result, chosen[chosen >= 0], g[chosen >= 0])
        return result.reshape(x.shape)


class Spatial(Composite):
    """An op whose `window` or `stride` is one number, or a list with one for each spatial dim."""

    @classmethod
    def read(cls, attrs: dict[str, Any]) -> dict[str, Any]:
        single = (key for key in ("window", "stride") if isinstance(attrs.get(key), Integral))
        return attrs | {key: (attrs[key],) for key in single}

    @classmethod
    def shown(cls, attrs: dict[str, Any]) -> dict[str, Any]:
        single = (key for key in ("window", "stride") if len(attrs.get(key, ())) == 1)
        return attrs | {key: attrs[key][0] for key in single}


def _pooling(x: Spec, window: Dims, stride: Dims, padding: str) -> dict[str, Any]:
    require(x.ndim > 2, f"takes batch, channel and spatial dims, not {x}")
    taps = for_each_dim("window", window, x.ndim - 2)
    strides = for_each_dim("stride", stride, x.ndim - 2)
    pads = named_padding(padding, x.shape[2:], taps, strides)
    lead = ((0, 0), (0, 0))
    return {"window": (1, 1, *taps), "strides": (1, 1, *strides), "padding": pads and lead + pads}


class Pool(Spatial):
    @staticmethod
    def rule(x: Spec, *, window: Dims, stride: Dims, padding: str = "valid") -> Rule:
        return ReduceWindowOp.rule(x, reduce="max", **_pooling(x, window, stride, padding))

    @staticmethod
    def reduced(x: np.ndarray, reduce: Reduction, attrs: dict[str, Any]) -> np.ndarray:
        pooling = _pooling(Spec(x.shape, "f32"), **attrs)
        return ReduceWindowOp.evaluate(x, reduce=reduce, dilation=(), **pooling)


@register
class MaxPoolOp(Pool):
    """The maximum of each window over the dims after batch and channel; padding never wins."""

    name = "nn.max_pool"

    @staticmethod
    def evaluate(x: np.ndarray, **attrs: Any) -> np.ndarray:
        return Pool.reduced(x, "max", attrs)

    @staticmethod
    def decompose(b: Builder, x: Value, **attrs: Any) -> Value:
        return b.reduce_window(x, reduce="max", **_pooling(spec_of(x), **attrs))


@register
class AvgPoolOp(Pool):
    """The mean of each window over the dims after batch and channel; padding counts as zeros."""

    name = "nn.avg_pool"

    @staticmethod
    def rule(x: Spec, *, window: Dims, stride: Dims, padding: str = "valid") -> Rule:
        common_dtype(x, among=FLOATS)
        return Pool.rule(x, window=window, stride=stride, padding=padding)

    @staticmethod
    def evaluate(x: np.ndarray, **attrs: Any) -> np.ndarray:
        taps = for_each_dim("window", attrs["window"], x.ndim - 2)
        return Pool.reduced(x, "sum", attrs) / math.prod(taps)

    @staticmethod
    def decompose(b: Builder, x: Value, **attrs: Any) -> Value:
        pooling = _pooling(spec_of(x), **attrs)
        return b.div(b.reduce_window(x, reduce="sum", **pooling), math.prod(pooling["window"]))
