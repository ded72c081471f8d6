"""The gradients of norms over the last `dims` dims. They compute the statistics of `x` again."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from parcomp.engines.torch.runtime.kernels import widened


def layer_norm_gradient(g: Tensor, x: Tensor, dims: int, epsilon: float) -> Tensor:
    dtype, shape = x.dtype, x.shape[-dims:]
    if x.device.type == "cpu":
        # For 16-bit floats, the CPU's kernel would round the statistics to 16 bits.
        g, x = widened(g), widened(x)
    mean, scale = torch.native_layer_norm(x, shape, None, None, epsilon)[1:]
    return torch.ops.aten.native_layer_norm_backward(
        g, x, shape, mean, scale, None, None, (True, False, False)
    )[0].to(dtype)


def rms_norm_gradient(g: Tensor, x: Tensor, dims: int, epsilon: float) -> Tensor:
    dtype, g, x = x.dtype, widened(g), widened(x)
    last, count = tuple(range(-dims, 0)), math.prod(x.shape[-dims:])
    length = torch.linalg.vector_norm(x, dim=last, keepdim=True)
    squared = length.square_().div_(count).add_(epsilon)
    buffer = g * x
    along_x = buffer.sum(last, keepdim=True).div_(squared)
    torch.addcmul(g, x, along_x, value=-1 / count, out=buffer)
    return buffer.mul_(squared.rsqrt_()).to(dtype)
