"""Grouped products: one matrix product for each expert that has rows."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from parcomp.engines.torch.runtime.collectives import all_to_all
from parcomp.engines.torch.runtime.kernels import product_in_f32
from parcomp.engines.torch.runtime.mesh import Group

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


class Finished(NamedTuple):
    """The result of an op that has awaited its own collectives."""

    result: Tensor

    def wait(self) -> Tensor:
        return self.result


class Strays:
    """The rows of a rank whose experts are on other ranks of its group."""

    def __init__(self, group: Group, ids: Tensor, experts: int, capacity: int) -> None:
        self.group, self.capacity = group, capacity
        ids, ranks = ids.flatten().long(), len(group.ranks)
        own, owners = group.places[group.ranks.index(group.rank)], ids // experts
        self.own_ids, self.their_ids = ids - own * experts, (ids % experts).int()
        self.order, self.counts = sorted_by(torch.where(owners == own, -1, owners), ranks)

    def swapped(self, rows: Tensor) -> Tensor:
        return all_to_all(self.group, rows, gather=0, split=0).wait()

    def rounds(self) -> Iterator[tuple[Tensor, Tensor]]:
        """The positions of the rows to send, and the ids that arrive. Fillers have the id -1."""
        most = self.counts.max()
        dist.all_reduce(most, dist.ReduceOp.MAX, self.group.handle)
        starts = self.counts.cumsum(0) - self.counts
        for done in range(0, 1 if most.is_meta else int(most), self.capacity):
            turns = torch.arange(done, done + self.capacity, device=most.device)
            real = (turns < self.counts[:, None]).flatten()
            positions = self.order[(starts[:, None] + turns).flatten() * real]
            yield positions, self.swapped(torch.where(real, self.their_ids[positions], -1))


def parallel_grouped_matmul(
    group: Group, x: Tensor, w: Tensor, ids: Tensor, dtype: torch.dtype, capacity: int
) -> Finished:
    strays, rows = Strays(group, ids, len(w), capacity), x.reshape(-1, x.shape[-1])
    result = grouped_matmul(rows, w, strays.own_ids, dtype)
    for positions, arrived_ids in strays.rounds():
        answers = grouped_matmul(strays.swapped(rows[positions]), w, arrived_ids, dtype)
        # A stray's row is zero so far, and so is the answer to a row that only fills the round.
        result.index_add_(0, positions, strays.swapped(answers))
    return Finished(result.view(*ids.shape, -1))


def parallel_grouped_outer(
    group: Group, x: Tensor, y: Tensor, ids: Tensor, experts: int, dtype: torch.dtype, capacity: int
) -> Finished:
    strays, total = Strays(group, ids, experts, capacity), empty_total(x, y, experts, dtype)
    x, y = x.reshape(-1, x.shape[-1]), y.reshape(-1, y.shape[-1])
    add_outer_products(total, x, y, strays.own_ids)
    for positions, arrived_ids in strays.rounds():
        left, right = (strays.swapped(rows[positions]) for rows in (x, y))
        add_outer_products(total, left, right, arrived_ids)
    return Finished(total.to(dtype))
