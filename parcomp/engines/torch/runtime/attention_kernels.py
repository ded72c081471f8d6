"""Calls of torch's fused attention kernels, on tensors of `[batch, heads, rows, width]`."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def kernel_operands(*tensors: Tensor) -> list[Tensor]:
    """The kernels want dense rows of one width, on a GPU a multiple of 8. Zeros change nothing."""
    width = max(x.shape[-1] for x in tensors)
    if tensors[0].device.type != "cpu":
        width += -width % 8
    operands = []
    for x in tensors:
        if x.shape[-1] < width:
            x = F.pad(x, (0, width - x.shape[-1]))
        # `contiguous` would leave any stride on a dim of size 1.
        dense = x if x.stride(-1) == 1 else x.clone(memory_format=torch.contiguous_format)
        operands.append(dense)
    return operands


def kernel_bias(bias: Tensor | None, q: Tensor, k: Tensor) -> Tensor | None:
    """The GPU's kernel reads dense rows that start at multiples of 16 elements."""
    if bias is None:
        return None
    keys, alignment = k.shape[-2], 1 if q.device.type == "cpu" else 16
    bias = bias.expand(*bias.shape[:-1], keys)
    starts = (bias.storage_offset(), *bias.stride()[:-1])
    if bias.stride(-1) != 1 or any(start % alignment for start in starts):
        padded = bias.new_zeros(*bias.shape[:-1], keys + -keys % alignment)
        bias = padded[..., :keys].copy_(bias)
    return bias.expand(*q.shape[:-1], keys)


def attention_kernel(q: Tensor, k: Tensor, v: Tensor, masked: bool) -> str:
    """Which of torch's kernels takes such operands: `cpu`, `flash`, `efficient` or `none`."""
    if q.device.type == "cpu":
        return "cpu"
    if q.is_cuda:
        # Two rows of one head stand for all, as every call gets the strides that it needs.
        q, k, v = kernel_operands(*(x.new_empty(1, 1, 2, x.shape[-1]) for x in (q, k, v)))
        bias = kernel_bias(q.new_empty(1, 1, 2, 2), q, k) if masked else None
        parameters = torch.backends.cuda.SDPAParams(q, k, v, bias, 0.0, False, False)
        # Some GPUs have the forward kernel for wider heads, and not the backward one.
        if q.shape[-1] <= 192 and torch.backends.cuda.can_use_flash_attention(parameters):
            return "flash"
        if torch.backends.cuda.can_use_efficient_attention(parameters):
            return "efficient"
    return "none"


def calls_for_groups(kernel: str, q: Tensor, k: Tensor) -> list[slice]:
    """The query heads of each call. The efficient kernel takes one head of each group."""
    group = q.shape[1] // k.shape[1] if kernel == "efficient" else 1
    return [slice(head, None, group) for head in range(group)]


def interleaved(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.stack(parts, 2).flatten(1, 2)


def blind_queries(bias: Tensor, queries: int, causal: bool) -> Tensor:
    """Which queries see no key."""
    sees, first = (bias != -math.inf).max(-1)
    return ~sees | (first > torch.arange(queries, device=bias.device)) if causal else ~sees


def fused_forward(
    kernel: str, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    """The result and the log-sum-exp. A `causal` call has as many keys as queries."""
    aten, (query, *kv) = torch.ops.aten, kernel_operands(q, k, v)
    options: dict[str, Any] = {"is_causal": causal, "scale": scale}
    whole_mask, ys, log_sums = kernel_bias(bias, q, k), [], []
    for heads in calls_for_groups(kernel, q, k):
        qkv, mask = (query[:, heads], *kv), None if whole_mask is None else whole_mask[:, heads]
        if kernel == "cpu":
            made = aten._scaled_dot_product_flash_attention_for_cpu(*qkv, attn_mask=mask, **options)
        elif kernel == "flash":
            made = aten._scaled_dot_product_flash_attention(*qkv, **options)
        else:
            made = aten._scaled_dot_product_efficient_attention(*qkv, mask, True, **options)
        ys.append(made[0][..., : v.shape[-1]])
        log_sums.append(made[1][..., : q.shape[-2]])
    y, log_sum = interleaved(ys), interleaved(log_sums)
    if bias is not None:
        # The kernels give 0 there.
        log_sum = log_sum.masked_fill(blind_queries(bias, q.shape[-2], causal), -math.inf)
    return y, log_sum


def fused_backward(
    kernel: str,
    saved: tuple[Tensor, Tensor, Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    causal: bool,
    scale: float,
) -> list[Tensor]:
    """The gradients of `q`, `k` and `v`. `saved` has `g`, `y` and the log-sum-exp."""
    aten, (g, y, query, *kv) = torch.ops.aten, kernel_operands(*saved[:2], q, k, v)
    whole_mask, d_queries = kernel_bias(bias, q, k), []
    d_kv: list[Tensor] = []
    for heads in calls_for_groups(kernel, q, k):
        operands, result, rows = (
            (g[:, heads], query[:, heads], *kv),
            y[:, heads],
            saved[2][:, heads],
        )
        mask = None if whole_mask is None else whole_mask[:, heads]
        if kernel == "cpu":
            grads = aten._scaled_dot_product_flash_attention_for_cpu_backward(
                *operands, result, rows, 0.0, causal, attn_mask=mask, scale=scale
            )
        elif kernel == "flash":
            # Without dropout, the kernels do not read their random state.
            state = q.new_empty(2, dtype=torch.uint64), q.new_empty((), dtype=torch.uint64)
            lengths = None, None, q.shape[-2], k.shape[-2]
            grads = aten._scaled_dot_product_flash_attention_backward(
                *operands, result, rows.contiguous(), *lengths, 0.0, causal, *state, scale=scale
            )
        else:
            unused, wanted = torch.empty((), dtype=torch.int64), (True, True, True, False)
            # Whole blocks of queries.
            rows = F.pad(rows, (0, -rows.shape[-1] % 32), value=math.inf).contiguous()
            # It reads the result in the order in which its forward kernel writes.
            result = result.transpose(1, 2).contiguous().transpose(1, 2)
            grads = aten._scaled_dot_product_efficient_attention_backward(
                *operands, mask, result, rows, unused, unused, 0.0, wanted, causal, scale=scale
            )
        d_queries.append(grads[0])
        d_kv = [a.float().add_(b) for a, b in zip(d_kv, grads[1:])] if d_kv else list(grads[1:3])
    return [grad[..., : x.shape[-1]] for grad, x in zip([interleaved(d_queries), *d_kv], (q, k, v))]
