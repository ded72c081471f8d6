"""The ranks of a job, and the pieces of tensors that they hold."""

from __future__ import annotations

import functools
import math
import os
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor


@functools.cache
def digits(axes: str) -> list[tuple[int, ...]]:
    """Reads `size:stride` pairs, major first. On one, a rank is at `rank // stride % size`.

    Stride 0 marks a digit of which every rank holds all values.
    """
    return [tuple(map(int, axis.split(":"))) for axis in axes.split()]


def piece_count(axes: str) -> int:
    return math.prod(size for size, stride in digits(axes) if stride)


def coordinate(rank: int, axes: str) -> int:
    """Which of the pieces `rank` holds."""
    place = 0
    for size, stride in digits(axes):
        place = place * size + rank // stride % size if stride else place
    return place


class Group(NamedTuple):
    """The ranks that differ from this one only on some axes."""

    ranks: list[int]
    """Rising, which is the order of torch's buffers."""
    places: list[int]
    """The coordinate of each of them."""
    rank: int
    reference: weakref.ref[Any]

    @property
    def handle(self) -> Any:
        if (handle := self.reference()) is None:
            raise RuntimeError("the program's process group was destroyed; make the mesh again")
        return handle


class Mesh:
    """This rank's device and groups. Every rank must make it at the same point."""

    def __init__(self, devices: int, axes: Sequence[str], device: torch.device) -> None:
        if (world := dist.get_world_size()) != devices:
            raise ValueError(f"the program is for {devices} ranks, not {world}; start {devices}")
        self.rank, self.device = dist.get_rank(), device
        self.groups = {}
        for over in axes:
            teams: dict[int, list[int]] = {}
            for rank in range(devices):
                first = rank - sum(rank // stride % size * stride for size, stride in digits(over))
                teams.setdefault(first, []).append(rank)
            ranks = next(team for team in teams.values() if self.rank in team)
            handle = process_group(tuple(map(tuple, teams.values())))
            places = [coordinate(rank, over) for rank in ranks]
            self.groups[over] = Group(ranks, places, self.rank, weakref.ref(handle))

    def __getitem__(self, over: str) -> Group:
        return self.groups[over]


@functools.cache
def groups_by_job() -> weakref.WeakKeyDictionary[Any, weakref.WeakValueDictionary[Any, Any]]:
    """Only torch may own process groups, so that `destroy_process_group` ends their threads.

    A gloo thread that frees a tensor while Python shuts down aborts the process.
    """
    return weakref.WeakKeyDictionary()


def process_group(teams: tuple[tuple[int, ...], ...], purpose: str = "") -> Any:
    """This rank's one of `teams`. Programs share them, as each costs connections."""
    if len(teams) == 1 and not purpose:
        return dist.group.WORLD
    groups = groups_by_job().setdefault(dist.group.WORLD, weakref.WeakValueDictionary())
    if (teams, purpose) not in groups:
        groups[teams, purpose] = dist.new_subgroups_by_enumeration(list(map(list, teams)))[0]
    return groups[teams, purpose]


def has_chosen_gpu() -> bool:
    """Whether the program has set one. GPU 0 is also what it has without, so a job must tell."""
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return torch.cuda.current_device() != 0
    if bound := getattr(dist.group.WORLD, "bound_device_id", None):
        torch.cuda.set_device(bound)
        return True
    current = torch.tensor([torch.cuda.current_device()], device="cpu")
    backend = None if "gloo" in dist.get_backend_config() else "gloo"
    hosts = dist.new_group(backend=backend)
    dist.all_reduce(current, dist.ReduceOp.MAX, hosts)
    dist.destroy_process_group(hosts)
    return bool(current)


def join_job() -> torch.device:
    """Joins the job that torchrun started, unless that is done, and gives this rank's device."""
    # After `init_process_group()` without a backend, `get_backend` says "undefined".
    gpu = not dist.is_initialized() or "nccl" in dist.get_backend_config()
    if (gpu := gpu and torch.cuda.is_available()) and not has_chosen_gpu():
        # A launcher may show each rank only its own GPU.
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    if not dist.is_initialized():
        alone: Any = {"store": dist.HashStore(), "rank": 0, "world_size": 1}
        dist.init_process_group("nccl" if gpu else "gloo", **{} if "RANK" in os.environ else alone)
    return torch.device("cuda", torch.cuda.current_device()) if gpu else torch.device("cpu")


def piece_length(size: int, axes: str) -> int:
    """With the padding that ends the last pieces where `size` does not divide."""
    granule = digits(axes)[-1][0] if axes.endswith(":0") else 1
    return granule * math.ceil(size / (granule * piece_count(axes)))


def held(size: int, axes: str, rank: int) -> Tensor:
    """The rising indices of a dim that `rank` holds."""
    line = torch.arange(size, device="cpu")
    if all(stride for _, stride in digits(axes)[:-1]):
        length = piece_length(size, axes)
        return line[coordinate(rank, axes) * length :][:length]
    grid = line.view(*(radix for radix, _ in digits(axes)), -1)
    mine = (rank // stride % radix if stride else slice(None) for radix, stride in digits(axes))
    return grid[tuple(mine)].flatten()


def box(indices: Sequence[Tensor]) -> tuple[Any, ...]:
    """A subscript for all combinations of rising indices: slices, where those can say it."""
    ends = [(int(i[0]), int(i[-1]) + 1) if len(i) else (0, 0) for i in indices]
    gapped = [d for d, (start, stop) in enumerate(ends) if stop - start != len(indices[d])]
    if len(gapped) > 1:
        return tuple(i.view(-1, *[1] * (len(indices) - 1 - d)) for d, i in enumerate(indices))
    return tuple(indices[d] if d in gapped else slice(*end) for d, end in enumerate(ends))


class Split(NamedTuple):
    """A whole tensor's shape and dtype, and the axes that cut each of its dims."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    axes: tuple[str, ...]


@functools.cache
def piece_shape(split: Split) -> tuple[int, ...]:
    return tuple(map(piece_length, split.shape, split.axes))


@functools.cache
def piece_boxes(split: Split, rank: int) -> tuple[tuple[Any, ...], tuple[slice, ...]]:
    """Where the piece of `rank` lies in the whole, and the part of it that is not padding."""
    indices = [held(size, axes, rank) for size, axes in zip(split.shape, split.axes)]
    return box(indices), tuple(slice(len(index)) for index in indices)


def signed(x: Tensor) -> Tensor:
    """The same bits in a dtype that torch can compute with; it has few unsigned kernels."""
    twins = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}
    return x.view(twins[x.dtype]) if x.dtype in twins else x


def shard(whole: Tensor, split: Split, rank: int) -> Tensor:
    """The piece of `rank`, padded with zeros. It may be a view."""
    if not any(split.axes):
        return whole
    there, here = piece_boxes(split, rank)
    piece = part = signed(whole)[there]
    if part.shape != piece_shape(split):
        piece = part.new_zeros(piece_shape(split))
        piece[here] = part
    return piece.view(whole.dtype)


def cutting_axes(split: Split) -> str:
    """Those on which ranks hold different pieces, major first."""
    cutting = (digit for axes in split.axes for digit in digits(axes) if digit[1])
    return " ".join(f"{size}:{stride}" for size, stride in sorted(cutting, key=lambda x: -x[1]))


def unshard(piece: Tensor, split: Split) -> Tensor:
    """The whole tensor, on every rank. All ranks must call it."""
    if not any(split.axes):
        return piece
    whole = signed(piece).new_empty(split.shape)
    data = signed(piece).reshape(-1).contiguous().view(torch.uint8)
    # Only the ranks that hold different pieces meet, or every copy would arrive too.
    over = cutting_axes(split)
    group = Mesh(dist.get_world_size(), [over], piece.device)[over]
    parts = data.new_empty(len(group.ranks), len(data))
    dist.all_gather_single(parts.view(-1), data, group.handle)
    for rank, part in zip(group.ranks, parts):
        there, here = piece_boxes(split, rank)
        whole[there] = part.view(whole.dtype).view(piece.shape)[here]
    return whole.view(piece.dtype)


def check_pieces(splits: dict[str, Split], *pieces: Tensor) -> None:
    """Refuses wrong arguments before a collective can hang on them."""
    for (name, split), piece in zip(splits.items(), pieces):
        if (piece.shape, piece.dtype) != (piece_shape(split), split.dtype):
            raise ValueError(
                f"{name} is {piece.dtype} {list(piece.shape)}, but this rank's piece must be "
                f"{split.dtype} {list(piece_shape(split))}; cut it with shard()"
            )
