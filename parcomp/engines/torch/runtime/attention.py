"""Attention on torch's fused kernels, which never store the scores.

Where no kernel serves, as for f64 on a GPU, the scores are computed whole.
"""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from parcomp.engines.torch.runtime.kernels import widened


def two_batch_dims(x: Tensor, lead: tuple[int, ...]) -> Tensor:
    """The fused kernels take exactly two."""
    if x.ndim == 4:
        return x
    return x.expand(*lead, -1, -1).reshape(1, math.prod(lead), *x.shape[-2:])


def is_tame(q: Tensor, k: Tensor, bias: Tensor | None) -> bool:
    """The kernels drop some NaNs and let in hidden ones. On the CPU, looking first costs no wait.

    It may also say no if a sum overflows.
    """
    if q.device.type != "cpu":
        return True
    tensors = [q, k] if bias is None else [q, k, bias.amax().relu()]
    return math.isfinite(sum(float(widened(x).sum()) for x in tensors))


def hidden_keys(q: Tensor, k: Tensor) -> Tensor:
    return q.new_ones(q.shape[-2], k.shape[-2], dtype=torch.bool).triu(1)


def kernel_mask(
    q: Tensor, k: Tensor, bias: Tensor | None, scale: float, causal: bool
) -> tuple[Tensor | None, bool]:
    """The bias and the causal flag for a kernel, which takes only one of the two."""
    if causal and (bias is not None or scale <= 0):
        bias = torch.where(hidden_keys(q, k), -math.inf, q.new_zeros(()) if bias is None else bias)
    if bias is None:
        return None, causal
    return two_batch_dims(bias.expand(*q.shape[:-1], k.shape[-2]), q.shape[:-2]), False


def kernel_operands(q: Tensor, v: Tensor, *tensors: Tensor) -> list[Tensor]:
    """The kernels want dense rows of one width, on a GPU a multiple of 8. Zeros change nothing."""
    width = max(q.shape[-1], v.shape[-1])
    if q.device.type != "cpu":
        width += -width % 8
    operands = []
    for x in tensors:
        if x.shape[-1] < width:
            x = F.pad(x, (0, width - x.shape[-1]))
        operands.append(two_batch_dims(x if x.stride(-1) == 1 else x.contiguous(), q.shape[:-2]))
    return operands


def aligned_bias(bias: Tensor | None) -> Tensor | None:
    """The GPU's kernel reads rows that start at multiples of 16 elements."""
    if bias is None:
        return None
    stored = bias[tuple(slice(None) if stride else slice(1) for stride in bias.stride()[:-1])]
    keys = bias.shape[-1]
    return F.pad(stored, (0, -keys % 16)).contiguous()[..., :keys].expand(bias.shape)


def attention_kernel(qkv: list[Tensor], bias: Tensor | None, causal: bool) -> str:
    """Which of torch's kernels takes these operands: `cpu`, `flash`, `efficient` or `none`."""
    q, k, v = qkv
    if q.device.type == "cpu":
        return "cpu"
    if q.is_cuda:
        parameters = torch.backends.cuda.SDPAParams(q, k, v, aligned_bias(bias), 0.0, causal, False)
        # Some GPUs have the forward kernel for wider heads, and not the backward one.
        if q.shape[-1] <= 192 and torch.backends.cuda.can_use_flash_attention(parameters):
            return "flash"
        if torch.backends.cuda.can_use_efficient_attention(parameters):
            return "efficient"
    return "none"


def whole_scores(q: Tensor, k: Tensor, bias: Tensor | None, scale: float, causal: bool) -> Tensor:
    scores = widened(q) @ widened(k).mT * scale
    if bias is not None:
        scores = scores + bias
    return scores.masked_fill(hidden_keys(q, k), -math.inf) if causal else scores


def plain_attention(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float, causal: bool
) -> tuple[Tensor, Tensor]:
    scores = whole_scores(q, k, bias, scale, causal)
    top = scores.amax(-1, keepdim=True)
    blind = top == -math.inf
    weights = (scores - top.masked_fill(blind, 0)).exp_()
    total = weights.sum(-1, keepdim=True).masked_fill(blind, 1)
    return (weights.div_(total) @ widened(v)).to(q.dtype), (top + total.log())[..., 0]


def attention(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None, *, scale: float, causal: bool
) -> Tensor:
    if not is_tame(q, k, bias):
        return plain_attention(q, k, v, bias, scale, causal)[0]
    mask, causal = kernel_mask(q, k, bias, scale, causal)
    if q.device.type != "cpu":
        mask = aligned_bias(mask)
    query, key, value = (two_batch_dims(x, q.shape[:-2]) for x in (q, k, v))
    y = F.scaled_dot_product_attention(query, key, value, mask, is_causal=causal, scale=scale)
    return y.reshape(*q.shape[:-1], v.shape[-1])


def attention_forward(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None, *, scale: float, causal: bool
) -> tuple[Tensor, Tensor]:
    """The result, and the log-sum-exp of each query's scores."""
    aten, qkv = torch.ops.aten, kernel_operands(q, v, q, k, v)
    mask, is_causal = kernel_mask(q, k, bias, scale, causal)
    kernel = attention_kernel(qkv, mask, is_causal) if is_tame(q, k, bias) else "none"
    options: dict[str, Any] = {"is_causal": is_causal, "scale": scale}
    if kernel == "cpu":
        made = aten._scaled_dot_product_flash_attention_for_cpu(*qkv, attn_mask=mask, **options)
    elif kernel == "flash":
        made = aten._scaled_dot_product_flash_attention(*qkv, **options)
    elif kernel == "efficient":
        made = aten._scaled_dot_product_efficient_attention(
            *qkv, aligned_bias(mask), True, **options
        )
    else:
        return plain_attention(q, k, v, bias, scale, causal)
    y, log_sum = made[0][..., : v.shape[-1]], made[1][..., : q.shape[-2]]
    if mask is not None:
        # The kernels give 0 for a query that sees no key.
        log_sum = log_sum.masked_fill(mask.amax(-1) == -math.inf, -math.inf)
    return y.reshape(*q.shape[:-1], v.shape[-1]), log_sum.reshape(q.shape[:-1])


def attention_backward(
    g: Tensor,
    y: Tensor,
    log_sum: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None = None,
    *,
    scale: float,
    causal: bool,
) -> tuple[Tensor, ...]:
    """The gradients of `q`, `k` and `v`."""
    aten, (seed, *qkv, result) = torch.ops.aten, kernel_operands(q, v, g, q, k, v, y)
    mask, is_causal = kernel_mask(q, k, bias, scale, causal)
    kernel = attention_kernel(qkv, mask, is_causal) if is_tame(q, k, bias) else "none"
    log_sum = log_sum.nan_to_num(math.nan, math.inf, 0)  # For a query that sees no key.
    rows = log_sum.reshape(seed.shape[:-1])
    if kernel == "cpu":
        grads = aten._scaled_dot_product_flash_attention_for_cpu_backward(
            seed, *qkv, result, rows, 0.0, is_causal, attn_mask=mask, scale=scale
        )
    elif kernel == "flash":
        # Without dropout, the kernels do not read their random state.
        state = q.new_empty(2, dtype=torch.uint64), q.new_empty((), dtype=torch.uint64)
        lengths = None, None, q.shape[-2], k.shape[-2]
        grads = aten._scaled_dot_product_flash_attention_backward(
            seed, *qkv, result, rows.contiguous(), *lengths, 0.0, is_causal, *state, scale=scale
        )
    elif kernel == "efficient":
        unused, wanted = torch.empty((), dtype=torch.int64), (True, True, True, False)
        # Whole blocks of queries.
        rows = F.pad(rows, (0, -rows.shape[-1] % 32), value=math.inf).contiguous()
        # It reads the result in the order in which its forward kernel writes.
        result = result.transpose(1, 2).contiguous().transpose(1, 2)
        operands = seed, *qkv, aligned_bias(mask), result, rows, unused, unused
        grads = aten._scaled_dot_product_efficient_attention_backward(
            *operands, 0.0, wanted, is_causal, scale=scale
        )
    else:
        weights = (whole_scores(q, k, bias, scale, causal) - log_sum[..., None]).exp_()
        wide = widened(g)
        level = (wide * y).sum(-1, keepdim=True)
        d_products = weights * (wide @ widened(v).mT - level) * scale
        grads = d_products @ widened(k), d_products.mT @ widened(q), weights.mT @ wide
    return tuple(
        grad[..., : x.shape[-1]].reshape(x.shape).to(x.dtype) for grad, x in zip(grads, (q, k, v))
    )


def attention_gradient(g: Tensor, *operands: Tensor, of: str, **options: Any) -> Tensor:
    y, log_sum = attention_forward(*operands, **options)
    grads = attention_backward(g, y, log_sum, *operands, **options)
    return grads[("query", "key", "value").index(of)]
