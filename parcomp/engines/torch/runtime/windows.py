"""Convolutions and other sliding windows.

Every list has an entry for each sliding dim, and the result is not empty.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from parcomp.engines.torch.runtime.kernels import neutral, pad, reduced, widened


class Slide(NamedTuple):
    """`dilation` spaces a window's taps and `spread` the elements. Padding may be negative."""

    strides: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    dilation: tuple[int, ...]
    spread: tuple[int, ...]


def framed(x: Tensor, fill: Any, padding: Any, spread: tuple[int, ...] = ()) -> Tensor:
    """`x` spread out, and padded or cropped, along its last dims."""
    lead = [0] * (x.ndim - len(padding))
    low, high = (lead + [max(ends[side], 0) for ends in padding] for side in (0, 1))
    gaps = lead + [step - 1 for step in spread or [1] * len(padding)]
    if any(low + high + gaps):
        x = pad(x, fill, low, high, gaps)
    return x[(..., *(slice(max(-a, 0), b if b < 0 else None) for a, b in padding))]


def unfolded(x: Tensor, fill: Any, window: tuple[int, ...], slide: Slide) -> Tensor:
    """Each window of the last dims, with its taps in as many new dims."""
    x, first = framed(x, fill, slide.padding, slide.spread), x.ndim - len(window)
    for d, (taps, stride, gap) in enumerate(zip(window, slide.strides, slide.dilation)):
        x = x.unfold(first + d, (taps - 1) * gap + 1, stride)[..., ::gap]
    return x


def conv(x: Tensor, w: Tensor, slide: Slide, groups: int = 1) -> Tensor:
    """Torch's convolution of a padded image."""
    if all(low == high >= 0 for low, high in slide.padding):
        padding = [low for low, _ in slide.padding]
    else:
        x, padding = framed(x, 0, slide.padding), [0] * len(slide.padding)
    none = [0] * len(padding)
    return torch.convolution(
        x, w, None, slide.strides, padding, slide.dilation, False, none, groups
    )


def conv_transposed(x: Tensor, w: Tensor, slide: Slide, groups: int = 1) -> Tensor:
    """The convolution of a spread image, such as the gradient of a strided one's image."""
    none = [0] * (w.ndim - 2)
    w = w.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1).flip(list(range(2, w.ndim)))
    full = torch.convolution(x, w, None, slide.spread, none, slide.dilation, True, none, groups)
    reach = [(taps - 1) * gap for taps, gap in zip(w.shape[2:], slide.dilation)]
    full = framed(full, 0, [(low - n, high - n) for (low, high), n in zip(slide.padding, reach)])
    return full[tuple(slice(None, None, stride) for stride in (1, 1, *slide.strides))]


def conv_weight_gradient(
    x: Tensor, w: Tensor, slide: Slide, steps: tuple[int, ...], groups: int = 1
) -> Tensor:
    """A convolution with more taps than `steps`, by the kernel that torch has for this case."""
    images = x.unflatten(1, (groups, -1)).transpose(0, 2).flatten(1, 2)
    images = framed(images, 0, slide.padding, slide.spread)
    ends = zip(steps, slide.strides, w.shape[2:], slide.dilation)
    for dim, (count, stride, taps, gap) in enumerate(ends, 2):
        images = images.narrow(dim, 0, (count - 1) * stride + (taps - 1) * gap + 1)
    like, none = w.new_empty(len(w), len(x), *steps), [0] * len(steps)
    geometry = slide.dilation, none, slide.strides, False, none, groups
    gradients = torch.ops.aten.convolution_backward(
        w.transpose(0, 1), images, like, None, *geometry, (False, True, False)
    )
    return gradients[1].transpose(0, 1)


def conv_by_windows(x: Tensor, w: Tensor, slide: Slide, groups: int = 1) -> Tensor:
    """For integers, and for more space dims than torch's kernels take."""
    windows = unfolded(x, 0, tuple(w.shape[2:]), slide)
    steps = windows.shape[2 : x.ndim]
    windows = windows.reshape(len(x), groups, w.shape[1], math.prod(steps), -1)
    kernels = w.reshape(groups, len(w) // groups, w.shape[1], -1)
    product = torch.einsum("ngcpk,gock->ngop", windows.cpu(), kernels.cpu())
    return product.reshape(len(x), len(w), *steps).to(x.device)


def reduce_window(x: Tensor, reduce: str, window: tuple[int, ...], slide: Slide) -> Tensor:
    windows = unfolded(x, neutral(reduce, x.dtype), window, slide)
    return reduced(windows, reduce, tuple(range(x.ndim, windows.ndim)))


def max_pool(x: Tensor, window: tuple[int, ...], slide: Slide) -> Tensor:
    """Over the last two dims."""
    x = framed(x, -math.inf, slide.padding, slide.spread)
    return F.max_pool2d(x, window, slide.strides, 0, slide.dilation)


def max_pool_gradient(x: Tensor, g: Tensor, window: tuple[int, ...], slide: Slide) -> Tensor:
    # The kernel takes the first maximum but the last NaN, and padding must lose to everything.
    keys = framed(x.nan_to_num(math.inf), -math.inf, slide.padding)
    _, chosen = F.max_pool2d_with_indices(keys, window, slide.strides, (0, 0), slide.dilation)
    sums = torch.zeros_like(widened(keys).flatten(-2))
    sums.scatter_add_(-1, chosen.flatten(-2), widened(g).flatten(-2))
    return framed(sums.view(keys.shape), 0, [(-a, -b) for a, b in slide.padding]).to(g.dtype)


def window_gradient(
    x: Tensor, g: Tensor, reduce: str, window: tuple[int, ...], slide: Slide
) -> Tensor:
    """Adds each element of `g` where its window has its first extreme or NaN."""
    size = x.numel()
    values = unfolded(x, neutral(reduce, x.dtype), window, slide).reshape(g.numel(), -1)
    numbered = torch.arange(size, device=x.device).view(x.shape)
    places = unfolded(numbered, size, window, slide).reshape(values.shape)
    wins = (values == reduced(values, reduce, (1,))[:, None]) | (values != values)
    chosen = places.masked_fill(~wins, size).amin(1)
    sums = widened(g).new_zeros(size + 1).index_add_(0, chosen, widened(g).flatten())
    return sums[:-1].view(x.shape).to(g.dtype)
