"""Gathers whole weights and reduces their gradients, many in one collective."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from parcomp.cost.prices import DEFAULT_BUCKET_BYTES
from parcomp.engines.torch.runtime.collectives import (
    Pending,
    all_gather,
    all_reduce,
    reduce_scatter,
)
from parcomp.engines.torch.runtime.mesh import (
    Group,
    Mesh,
    Split,
    cutting_axes,
    digits,
    piece_boxes,
    piece_shape,
    shard,
)

_FEWEST_BUCKETS = 4
"""Even a small model is cut into some, so that they can travel while it computes."""
_LEAST_BUCKET_BYTES = 1 << 20


def _other_axes(over: str, world: int) -> str:
    """Those on which ranks hold copies."""
    others, end = [], world
    for size, stride in (*digits(over), (1, 1)):
        if end > size * stride:
            others.append(f"{end // (size * stride)}:{size * stride}")
        end = stride
    return " ".join(others)


class Bucket:
    """Tensors of one dtype that the same ranks share out. They are known by their numbers."""

    def __init__(self, splits: Mapping[int, Split], trained: bool, device: torch.device) -> None:
        self.splits, self.trained, self._device = splits, trained, device
        first, world = next(iter(splits.values())), dist.get_world_size()
        self._dtype, self._over = first.dtype, cutting_axes(first)
        copies = _other_axes(self._over, world)
        groups = Mesh(world, [axes for axes in (self._over, copies) if axes], device).groups
        self._sharers: Group | None = groups.get(self._over)
        self._copies: Group | None = groups.get(copies)
        self._sizes = [math.prod(piece_shape(split)) for split in splits.values()]

    @property
    def is_split(self) -> bool:
        return self._sharers is not None

    def _blocks(self, whole: Tensor, split: Split) -> Tensor | None:
        """A view with each rank's piece, if the tensor is cut evenly along one dim."""
        assert self._sharers is not None
        count = len(self._sharers.ranks)
        if self._over not in split.axes:
            return None
        dim = split.axes.index(self._over)
        if split.shape[dim] % count:
            return None
        return whole.unflatten(dim, (count, split.shape[dim] // count)).movedim(dim, 0)

    def start_gather(self, pieces: Sequence[Tensor]) -> Callable[[], dict[int, Tensor]]:
        """It gives what waits for the whole tensors."""
        if (sharers := self._sharers) is None:
            return lambda: dict(zip(self.splits, pieces))
        flat = [piece.reshape(1, -1) for piece in pieces]
        pending = all_gather(sharers, torch.cat(flat, 1) if len(flat) > 1 else flat[0], 0)

        def finish() -> dict[int, Tensor]:
            wholes, parts = {}, pending.wait().split(self._sizes, 1)
            for (number, split), rows in zip(self.splits.items(), parts):
                rows = rows.view(len(rows), *piece_shape(split))
                wholes[number] = whole = rows.new_empty(split.shape)
                if (blocks := self._blocks(whole, split)) is not None:
                    blocks.copy_(rows)
                    continue
                for rank, row in zip(sharers.ranks, rows):
                    there, here = piece_boxes(split, rank)
                    whole[there] = row[here]
            return wholes

        return finish

    def start_reduce(self, gradients: Mapping[int, Tensor]) -> Callable[[], dict[int, Tensor]]:
        """It gives what waits for this rank's pieces of the ranks' mean.

        A gradient that no rank has is left out, so each travels with a flag.
        """
        sharers, world = self._sharers, dist.get_world_size()
        sizes, present = [*self._sizes, len(self._sizes)], [n in gradients for n in self.splits]
        count = len(sharers.ranks) if sharers else 1
        sent = torch.empty(count, sum(sizes), dtype=self._dtype, device=self._device)
        *parts, flags = sent.split(sizes, 1)
        flags.fill_(1)
        for position, ((number, split), rows) in enumerate(zip(self.splits.items(), parts)):
            rows = rows.view(count, *piece_shape(split))
            if (whole := gradients.get(number)) is None:
                rows.zero_()
                flags[:, position] = 0
            elif sharers is None:
                torch.div(whole, world, out=rows[0])
            elif (blocks := self._blocks(whole, split)) is not None:
                torch.div(blocks, world, out=rows)
            else:
                for rank, row in zip(sharers.ranks, rows):
                    torch.div(shard(whole, split, rank), world, out=row)
        pending: Pending | None
        if sharers:
            pending = reduce_scatter(sharers, sent, 0)
        else:
            pending = all_reduce(self._copies, sent, overwrite=True) if self._copies else None
        alone = None if pending else sent

        def finish() -> dict[int, Tensor]:
            total = pending.wait() if pending else alone
            assert total is not None
            if sharers and self._copies:
                total = all_reduce(self._copies, total, overwrite=True).wait()
            *pieces, counts = total[0].split(sizes)
            anywhere = present if all(present) else counts.ne(0).tolist()
            return {
                number: piece.view(piece_shape(split))
                for (number, split), piece, exists in zip(self.splits.items(), pieces, anywhere)
                if exists
            }

        return finish


def whole_bytes(split: Split) -> int:
    return math.prod(split.shape) * split.dtype.itemsize


def in_buckets(tensors: Sequence[tuple[Split, bool]], device: torch.device) -> list[Bucket]:
    """For each tensor its split, and whether it is trained. All ranks must call it."""
    total = sum(whole_bytes(split) for split, _ in tensors)
    most = min(max(total // _FEWEST_BUCKETS, _LEAST_BUCKET_BYTES), DEFAULT_BUCKET_BYTES)
    groups: list[tuple[dict[int, Split], bool]] = []
    filling: dict[object, tuple[dict[int, Split], int]] = {}
    for number, (split, trained) in enumerate(tensors):
        kind = split.dtype, cutting_axes(split), trained
        members, size = filling.get(kind, ({}, 0))
        if not members or size + whole_bytes(split) > most:
            members, size = {}, 0
            groups.append((members, trained))
        members[number] = split
        filling[kind] = members, size + whole_bytes(split)
    return [Bucket(members, trained, device) for members, trained in groups]
