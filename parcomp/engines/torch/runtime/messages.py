"""Lists of tensors on their way between two stages of a pipeline."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from parcomp.engines.torch.runtime.collectives import raw
from parcomp.engines.torch.runtime.mesh import process_group


def link_groups(stages: int) -> tuple[Any, Any]:
    """This rank and its counterparts in the other stages, twice: for each direction a group.

    NCCL runs a group's transfers in turn, so one receive would hold up the sends behind it.
    """
    ranks = dist.get_world_size()
    teams = tuple(tuple(range(first, ranks, ranks // stages)) for first in range(ranks // stages))
    return process_group(teams, "up"), process_group(teams, "down")


def by_size(tensors: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """Those that travel alone, and those so small that they share a message. Empty ones stay."""
    limit = 1 << 14
    small = [x for x in tensors if 0 < x.nbytes < limit]
    if len(small) < 2:
        return [x for x in tensors if x.nbytes], []
    return [x for x in tensors if x.nbytes >= limit], small


class Transfer:
    """Sends or receives that are under way. Messages match by their order: NCCL has no tags."""

    def __init__(self, start: Any, buffers: list[Tensor], peer: int, group: Any) -> None:
        self.buffers, self.peer = buffers, peer
        with self.blaming_peer():
            self.works = [start(buffer, peer, group) for buffer in buffers]

    def wait(self) -> None:
        with self.blaming_peer():
            for work in self.works:
                work.wait()

    @contextlib.contextmanager
    def blaming_peer(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise RuntimeError(
                f"rank {dist.get_rank()} lost rank {self.peer} of another stage, which has died or "
                "hangs; see that rank's own error, and start the job again"
            ) from error


class Outgoing(Transfer):
    def __init__(self, tensors: Sequence[Tensor], peer: int, group: Any) -> None:
        alone, small = by_size(tensors)
        packed = [torch.cat([raw(x) for x in small])] if small else []
        super().__init__(dist.isend, [*map(raw, alone), *packed], peer, group)


class Incoming(Transfer):
    """Fills `tensors`, which must be contiguous."""

    def __init__(self, tensors: list[Tensor], peer: int, group: Any) -> None:
        self.tensors, (alone, self.small) = tensors, by_size(tensors)
        self.sizes = [x.nbytes for x in self.small]
        packed = [raw(x).new_empty(sum(self.sizes)) for x in self.small[:1]]
        super().__init__(dist.irecv, [*map(raw, alone), *packed], peer, group)

    def arrived(self) -> list[Tensor]:
        self.wait()
        if self.small:
            # Views of the message would not be aligned as kernels want.
            for x, part in zip(self.small, self.buffers[-1].split(self.sizes)):
                raw(x).copy_(part)
        return self.tensors
