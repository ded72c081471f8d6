"""Convolutions. One general op also expresses both of its gradients."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from parcomp.dialects.nn.base import Gradients, Site, TensorOp, common_dtype
from parcomp.dialects.nn.contractions import check_precision
from parcomp.dialects.nn.windows import (
    Spatial,
    Window,
    attrs_of,
    for_each_dim,
    local_attrs,
    named_padding,
    patches,
    windows,
)
from parcomp.ir.attributes import Value, spec_of
from parcomp.ir.builder import Builder, register
from parcomp.ir.op import require
from parcomp.sharding.rule import Dim, Factor, Halo, Rule
from parcomp.sharding.spec import NUMBERS, Dims, Pairs, Spec


def _spatial(w: Window) -> tuple[Dim, Dim, Dim]:
    """One spatial dim of the image, the kernel and the result."""
    if w.taps <= w.steps or w.size < 2 or not w.steps:
        image, result = w.by_step()
        return image, w.taps, result
    # In a weight gradient the kernel is the long side, so devices share out its taps.
    taps = Factor(w.taps, contiguous=True, even=True)
    reach = (w.steps - 1) * w.stride + 1
    return Halo(taps, w.size, -w.low, w.dilation, reach, w.spread), taps, w.steps


def _swap_leading(b: Builder, x: Value, groups: int, grouped: int) -> Value:
    """Swaps dims 0 and 1 within each group. The groups lie in dim `grouped`, and stay there."""
    first, second, *space = spec_of(x).shape
    if groups == 1:
        return b.transpose(x, perm=(1, 0, *range(2, 2 + len(space))))
    rest = range(3, 3 + len(space))
    if grouped == 0:
        split = b.reshape(x, shape=(groups, first // groups, second, *space))
        return b.shaped(
            b.permuted(split, (0, 2, 1, *rest)), (groups * second, first // groups, *space)
        )
    split = b.reshape(x, shape=(first, groups, second // groups, *space))
    return b.shaped(b.permuted(split, (2, 1, 0, *rest)), (second // groups, groups * first, *space))


@register
class ConvOp(TensorOp):
    """Cross-correlates `x` (batch, channel, space...) with `w` (out, in / groups, space...).

    `dilation` spaces the kernel's taps and `spread` the image's elements. Padding may be negative.
    `precision` is that of `dot`.
    """

    name = "nn.conv"

    @staticmethod
    def rule(
        x: Spec,
        w: Spec,
        *,
        strides: Dims = (),
        padding: Pairs = (),
        dilation: Dims = (),
        spread: Dims = (),
        groups: int = 1,
        precision: str = "",
    ) -> Rule:
        check_precision(precision)
        require(
            x.ndim == w.ndim >= 2, f"{x} and {w} must have the same number of dims, and at least 2"
        )
        require(groups > 0 and w.shape[0] % groups == 0, f"groups must divide {w.shape[0]} outputs")
        wanted = w.shape[1] * groups
        require(x.shape[1] == wanted, f"the kernel {w} takes {wanted} channels, not {x.shape[1]}")
        slides = windows(x.shape[2:], w.shape[2:], strides, padding, dilation, spread)
        spatial = list(map(_spatial, slides))
        image, kernel, result = ([dims[side] for dims in spatial] for side in range(3))
        n, g = Factor(x.shape[0]), Factor(groups)
        c, o = Factor(w.shape[1]), Factor(w.shape[0] // groups)
        # The gaps of a spread image cost an engine nothing.
        steps = math.prod(s.steps / s.spread for s in slides)
        return Rule(
            [[n, (g, c), *image], [(g, o), c, *kernel]],
            [n, (g, o), *result],
            common_dtype(x, w, among=NUMBERS),
            order=(n, g, c, o),
            flops=int(2 * n.size * w.size * steps),
        )

    @staticmethod
    def evaluate(
        x: np.ndarray, w: np.ndarray, *, groups: int, precision: str = "", **attrs: Any
    ) -> np.ndarray:
        slides = windows(x.shape[2:], w.shape[2:], **attrs)
        steps = [s.steps for s in slides]
        batch, outputs, points = x.shape[0], w.shape[0] // groups, math.prod(steps)
        depth = math.prod(w.shape[1:])
        columns = patches(x, slides, 0).reshape(batch, groups, depth, points)
        product = w.reshape(groups, outputs, depth) @ np.ascontiguousarray(columns)
        return product.reshape(batch, w.shape[0], *steps)

    @staticmethod
    def vjp(
        b: Builder, g: Value, y: Value, x: Value, w: Value, *, groups: int, **attrs: Any
    ) -> Gradients:
        if not spec_of(g).size:
            return None, None
        conv = partial(b.conv, groups=groups, precision=max(attrs.pop("precision").split(",")))
        slides = windows(spec_of(x).shape[2:], spec_of(w).shape[2:], **attrs)
        flipped = b.reverse(_swap_leading(b, w, groups, 0), dims=tuple(range(2, 2 + len(slides))))
        dx = conv(g, flipped, **attrs_of([s.transposed() for s in slides]))
        # The gradient slides over the image as a kernel, with the batch as their channels.
        by_tap = [
            s._replace(stride=s.dilation, dilation=s.stride, high=s.high - s.slack) for s in slides
        ]
        images, kernels = _swap_leading(b, x, groups, 1), _swap_leading(b, g, 1, 0)
        return dx, _swap_leading(b, conv(images, kernels, **attrs_of(by_tap)), 1, 0)

    @classmethod
    def localize(cls, b: Builder, site: Site, *operands: Value, **attrs: Any) -> Value:
        groups, precision = attrs.pop("groups"), attrs.pop("precision")
        if channels := spec_of(operands[1]).shape[1]:
            groups = spec_of(operands[0]).shape[1] // channels
        elif groups > 1:
            return b.full(site.shape, 0, site.signature.spec.dtype)
        image, kernel = (spec.shape[2:] for spec in site.signature.operands)
        local = local_attrs(site, windows(image, kernel, **attrs), 2)
        return b.conv(*operands, groups=groups, precision=precision, **local)


def _general(x: Dims, w: Dims, stride: Dims, padding: str) -> dict[str, Any]:
    require(len(x) == len(w) == 4, "takes operands of 4 dims; use nn.conv for others")
    strides = for_each_dim("stride", stride, 2)
    return {"strides": strides, "padding": named_padding(padding, x[2:], w[2:], strides)}


@register
class Conv2dOp(Spatial):
    """`conv` on images, with one `stride` or two, and with `padding` `valid` or `same`."""

    name = "nn.conv2d"

    @staticmethod
    def rule(x: Spec, w: Spec, *, stride: Dims = (1,), padding: str = "valid") -> Rule:
        return ConvOp.rule(x, w, **_general(x.shape, w.shape, stride, padding))

    @staticmethod
    def evaluate(x: np.ndarray, w: np.ndarray, **attrs: Any) -> np.ndarray:
        return ConvOp.evaluate(x, w, groups=1, dilation=(), **_general(x.shape, w.shape, **attrs))

    @staticmethod
    def decompose(b: Builder, x: Value, w: Value, **attrs: Any) -> Value:
        return b.conv(x, w, **_general(spec_of(x).shape, spec_of(w).shape, **attrs))
