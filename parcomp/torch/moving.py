"""Takes a tensor from the ranks that hold it one way to the ranks that need it another way."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from parcomp.engines.torch.runtime.collectives import overlap, raw
from parcomp.engines.torch.runtime.mesh import Split, piece_shape, shard, unshard
from parcomp.sharding.layout import group
from parcomp.torch.pieces import layout_of


class Holders(NamedTuple):
    """All ranks, or those of a stage, and how they cut a tensor."""

    ranks: range
    split: Split


def everywhere(split: Split) -> Holders:
    return Holders(range(dist.get_world_size()), split)


@functools.cache
def _routes(source: Holders, target: Holders, rank: int) -> tuple[dict[int, Any], dict[int, Any]]:
    """By peer, the box that this rank sends it, and the box that it gets from it."""
    cutting, senders = layout_of(source.split).axes, source.ranks

    def suppliers(receiver: int) -> list[int]:
        """One holder of each piece."""
        return [senders.start + x for x in group(receiver % len(senders), cutting)]

    shape, old, new = source.split.shape, source.split.axes, target.split.axes
    served = (peer for peer in target.ranks if rank in suppliers(peer))
    sent = {peer: overlap(shape, old, rank, new, peer) for peer in served}
    serving = sorted(suppliers(rank)) if rank in target.ranks else []
    return sent, {peer: overlap(shape, new, rank, old, peer) for peer in serving}


def moved(piece: Any, source: Holders, target: Holders, device: torch.device) -> Any:
    """This rank's new piece, or None if it is no holder. All ranks must call it."""
    if source == target:
        return piece
    rank, world = dist.get_rank(), range(dist.get_world_size())
    if source.ranks == world and not any(source.split.axes):
        return shard(piece, target.split, rank) if rank in target.ranks else None
    if source.ranks == target.ranks == world and not any(target.split.axes):
        return unshard(piece, source.split)
    dtype, (sent, received) = target.split.dtype, _routes(source, target, rank)
    outgoing, incoming = (
        [math.prod(boxes[peer][1]) * dtype.itemsize if peer in boxes else 0 for peer in world]
        for boxes in (sent, received)
    )
    arrived = torch.empty(sum(incoming), dtype=torch.uint8, device=device)
    data = torch.cat([arrived[:0], *(raw(piece[there]) for there, _ in sent.values())])
    dist.all_to_all_single(arrived, data, incoming, outgoing)
    if rank not in target.ranks:
        return None
    result: Tensor = torch.zeros(piece_shape(target.split), dtype=dtype, device=device)
    parts = arrived.split(incoming)
    for peer, (here, shape) in received.items():
        if incoming[peer]:
            result[here] = parts[peer].view(dtype).view(shape)
    return result
