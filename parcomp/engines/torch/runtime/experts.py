"""Grouped products: one matrix product for each expert that has rows."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from parcomp.engines.torch.runtime.kernels import product_in_f32

MOST_EVEN_LOADS = 2
"""An expert with more than this many times the average is run in blocks, to bound the memory."""


def sorted_by(keys: Tensor, kinds: int) -> tuple[Tensor, Tensor]:
    """The order that sorts `keys` and puts those out of range last, and how many each kind has."""
    keys, order = torch.where(keys < 0, kinds, keys).sort(stable=True)
    borders = torch.arange(kinds + 1, dtype=keys.dtype, device=keys.device)
    return order, torch.searchsorted(keys, borders).diff()


def expert_blocks(ids: Tensor, experts: int) -> Iterator[tuple[int, Tensor]]:
    """Each expert with the positions of its rows. The host waits here for their counts."""
    order, counts = sorted_by(ids.flatten(), experts)
    most = -(-MOST_EVEN_LOADS * len(order) // experts)
    # A dry run on meta tensors has no ids to count, and takes the load to be even.
    loads = [len(order) // experts] * experts if ids.is_meta else counts.tolist()
    start = 0
    for expert, count in enumerate(loads):
        if count:
            for positions in order[start : start + count].split(most):
                yield expert, positions
        start += count


def product_in(dtype: torch.dtype, x: Tensor, y: Tensor) -> Tensor:
    if x.itemsize == 2 and dtype == torch.float32:
        return product_in_f32(x, y)
    wide = torch.promote_types(x.dtype, dtype)
    return (x.to(wide) @ y.to(wide)).to(dtype)


def grouped_matmul(x: Tensor, w: Tensor, ids: Tensor, dtype: torch.dtype) -> Tensor:
    rows = x.reshape(-1, x.shape[-1])
    result = x.new_zeros(len(rows), w.shape[2], dtype=dtype)
    for expert, positions in expert_blocks(ids, len(w)):
        block = product_in(dtype, rows.index_select(0, positions), w[expert])
        result.index_copy_(0, positions, block)
    return result.view(*ids.shape, -1)


def add_outer_products(total: Tensor, x: Tensor, y: Tensor, ids: Tensor) -> None:
    x, y = x.reshape(-1, x.shape[-1]), y.reshape(-1, y.shape[-1])
    for expert, positions in expert_blocks(ids, len(total)):
        left, right = x.index_select(0, positions), y.index_select(0, positions)
        total[expert] += product_in(total.dtype, left.T, right)


def empty_total(x: Tensor, y: Tensor, experts: int, dtype: torch.dtype) -> Tensor:
    """Blocks are added up in at least 32 bits."""
    wide = torch.promote_types(dtype, torch.float32)
    return x.new_zeros(experts, x.shape[-1], y.shape[-1], dtype=wide)


def grouped_outer(x: Tensor, y: Tensor, ids: Tensor, experts: int, dtype: torch.dtype) -> Tensor:
    total = empty_total(x, y, experts, dtype)
    add_outer_products(total, x, y, ids)
    return total.to(dtype)
