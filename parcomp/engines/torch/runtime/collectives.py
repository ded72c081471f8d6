"""The `dist` ops. Each starts at once, and gives a `Pending` to wait on at the first use."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from parcomp.engines.torch.runtime.kernels import reduced
from parcomp.engines.torch.runtime.mesh import Group, box, coordinate, held, piece_length

DIRECT_BYTES = 1 << 16


class Pending(NamedTuple):
    """A collective under way."""

    work: Any
    finish: Callable[[], Tensor]

    def wait(self) -> Tensor:
        self.work.wait()
        return self.finish()

    def then(self, change: Callable[[Tensor], Tensor]) -> Pending:
        return Pending(self.work, lambda: change(self.finish()))


def raw(x: Tensor) -> Tensor:
    """The bytes of `x` in row-major order, which every backend can move."""
    return x.contiguous().as_strided([x.numel()], [1]).view(torch.uint8)


def reducible(x: Tensor, reduce: str) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """`x` in a form that every backend reduces rightly, and the way back."""
    dtype = x.dtype
    if dtype.is_floating_point and reduce in ("max", "min"):
        # Backends drop NaNs here, so send integers that are ordered alike, with NaN winning.
        wide, keys = (dtype, torch.int64) if dtype.itemsize == 8 else (torch.float32, torch.int32)
        top = torch.iinfo(keys).max

        def turned(bits: Tensor) -> Tensor:
            return torch.where(bits < 0, bits ^ top, bits)

        sent = turned(x.to(wide).view(keys)).masked_fill(x != x, top if reduce == "max" else ~top)
        return sent, lambda y: turned(y).view(wide).to(dtype)
    carrier = {torch.bool: torch.uint8, torch.int16: torch.int32}.get(dtype, dtype)
    return x.to(carrier), lambda y: y.to(dtype)


def reduce_op(reduce: str) -> Any:
    return getattr(dist.ReduceOp, "PRODUCT" if reduce == "prod" else reduce.upper())


def goes_directly(group: Group, x: Tensor) -> bool:
    """Gloo's rings take a round for each rank. Sending a small tensor to every rank takes one."""
    return x.device.type == "cpu" and x.nbytes * len(group.ranks) <= DIRECT_BYTES


def for_each_rank(group: Group, x: Tensor) -> Tensor:
    return x.expand(len(group.ranks), *x.shape).contiguous()


def all_reduce(group: Group, x: Tensor, reduce: str = "sum", overwrite: bool = False) -> Pending:
    if goes_directly(group, x):
        return swapped(group, for_each_rank(group, x), lambda parts: reduced(parts, reduce, (0,)))
    buffer, restore = reducible(x, reduce)
    if not buffer.is_contiguous() or (buffer is x and not overwrite):
        buffer = buffer.clone(memory_format=torch.contiguous_format)
    work = dist.all_reduce(buffer, reduce_op(reduce), group.handle, async_op=True)
    return Pending(work, lambda: restore(buffer))


def dealt(group: Group, x: Tensor, dim: int) -> Tensor:
    """The part of `dim` for each rank of the group, stacked."""
    parts = x.unflatten(dim, (len(group.ranks), x.shape[dim] // len(group.ranks))).movedim(dim, 0)
    return (parts if group.places == sorted(group.places) else parts[group.places]).contiguous()


def joined(group: Group, parts: Tensor, dim: int) -> Tensor:
    """The inverse of `dealt`."""
    if group.places != sorted(group.places):
        parts = parts[[group.places.index(place) for place in sorted(group.places)]]
    return parts.movedim(0, dim).flatten(dim, dim + 1)


def all_gather(group: Group, x: Tensor, dim: int) -> Pending:
    if goes_directly(group, x):
        return swapped(group, for_each_rank(group, x), lambda parts: joined(group, parts, dim))
    parts = x.new_empty(len(group.ranks), *x.shape)
    work = dist.all_gather_single(raw(parts), raw(x), group.handle, async_op=True)
    return Pending(work, lambda: joined(group, parts, dim))


def swapped(group: Group, sent: Tensor, finish: Callable[[Tensor], Tensor]) -> Pending:
    """Sends each rank its row, and gives `finish` the rows that arrive."""
    parts = torch.empty_like(sent)
    work = dist.all_to_all_single(raw(parts), raw(sent), group=group.handle, async_op=True)
    return Pending(work, lambda: finish(parts))


def all_to_all(group: Group, x: Tensor, gather: int, split: int) -> Pending:
    return swapped(group, dealt(group, x, split), lambda parts: joined(group, parts, gather))


def reduce_scatter(group: Group, x: Tensor, dim: int, reduce: str = "sum") -> Pending:
    if x.device.type == "cpu":
        # Gloo's own is an all-reduce, which moves twice the bytes.
        return swapped(group, dealt(group, x, dim), lambda parts: reduced(parts, reduce, (0,)))
    sent, restore = reducible(dealt(group, x, dim), reduce)
    mine = sent.new_empty(sent.shape[1:])
    work = dist.reduce_scatter_single(
        mine.view(-1), sent.view(-1), reduce_op(reduce), group.handle, async_op=True
    )
    return Pending(work, lambda: restore(mine))


def permute(group: Group, x: Tensor, to: str, shift: int = 0, mirror: bool = False) -> Pending:
    """The rank at place `c` of the group sends to the one at `c + shift` on the axes `to`.

    With `mirror`, `c` counts from the last rank.
    """
    sources = [(coordinate(rank, to) - shift) % len(group.ranks) for rank in group.ranks]
    if mirror:
        sources = [len(sources) - 1 - source for source in sources]
    me, result = group.ranks.index(group.rank), x.new_empty(x.shape)
    incoming = [result.nbytes * (place == sources[me]) for place in group.places]
    outgoing = [result.nbytes * (source == group.places[me]) for source in sources]
    work = dist.all_to_all_single(
        raw(result), raw(x), incoming, outgoing, group.handle, async_op=True
    )
    return Pending(work, lambda: result)


@functools.cache
def overlap(
    whole: tuple[int, ...], mine: tuple[str, ...], rank: int, theirs: tuple[str, ...], peer: int
) -> tuple[tuple[Any, ...], list[int]]:
    """Where the piece of `rank` has the elements that the piece of `peer` has too; their shape."""
    shared = [
        torch.isin(held(size, own, rank), held(size, other, peer)).nonzero().flatten()
        for size, own, other in zip(whole, mine, theirs)
    ]
    return box(shared), [len(indices) for indices in shared]


def exchange(
    group: Group,
    x: Tensor,
    whole: tuple[int, ...],
    source: tuple[str, ...],
    target: tuple[str, ...],
) -> Pending:
    """Takes a tensor between any two layouts. `group` holds each piece of the source once."""
    takes = [overlap(whole, source, group.rank, target, peer) for peer in group.ranks]
    puts = [overlap(whole, target, group.rank, source, peer) for peer in group.ranks]
    outgoing, incoming = ([math.prod(n) * x.itemsize for _, n in side] for side in (takes, puts))
    sent = torch.cat([raw(x[there]) for there, _ in takes])
    arrived, dtype = sent.new_empty(sum(incoming)), x.dtype

    def finish() -> Tensor:
        result = arrived.new_zeros(list(map(piece_length, whole, target)), dtype=dtype)
        for (here, shape), part in zip(puts, arrived.split(incoming)):
            result[here] = part.view(dtype).view(shape)
        return result

    work = dist.all_to_all_single(arrived, sent, incoming, outgoing, group.handle, async_op=True)
    return Pending(work, finish)
