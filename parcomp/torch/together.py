"""How ranks agree, and how work that may fail on one is done so that none is left waiting."""

from __future__ import annotations

import hashlib
import math
import warnings
import weakref
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from parcomp.errors import ParcompError, ParcompWarning

T = TypeVar("T")

_PATIENCE = timedelta(minutes=2)
"""After this long, a rank that still waits for the others says where it is."""
_SAME_CALLS = "all ranks must make the same calls, also to evaluate, generate or save"
_VOTE_WIDTH = 6
"""All votes are this long, since gloo aborts the process if ranks send different sizes."""
_MOST_DIRECT_RANKS = 64
_SAMPLE = 4096
_CHECKSUM_TOLERANCE = 1e-4

_vote_groups: weakref.WeakKeyDictionary[Any, weakref.ref[Any]] = weakref.WeakKeyDictionary()


def from_all(value: Any) -> list[Any]:
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def on_all(work: Callable[[], T]) -> T:
    """Each rank's own result. If it fails on any rank, all raise the first one's error."""
    try:
        result = work()
    except ParcompError as error:
        from_all((error.message, error.place))
        raise
    except Exception as error:
        from_all((f"{type(error).__name__}: {error}", None))
        raise
    for rank, failure in enumerate(from_all(None)):
        if failure:
            raise ParcompError(f"{failure[0]} (on rank {rank})", failure[1])
    return result


def on_first(work: Callable[[], T]) -> T:
    """What `work` gives on rank 0, which alone runs it."""
    box: list[Any] = [on_all(work if dist.get_rank() == 0 else lambda: None)]
    dist.broadcast_object_list(box, 0)
    return box[0]


def require_same(value: Any, what: str) -> None:
    values = from_all(value)
    for rank, other in enumerate(values):
        if other != values[0]:
            raise ParcompError(f"ranks 0 and {rank} differ in {what}; give all ranks the same")


def number_for(*parts: Any) -> int:
    """A positive hash of printable things. It is the same on all ranks, and exact in a vote."""
    return 1 + int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=6).digest())


def vote_group() -> Any:
    """Votes travel between the hosts, so that they never wait for a GPU. The first call takes all
    ranks. They wait for as long as the job does, since its rank 0 may have long work of its own."""
    world: Any = dist.group.WORLD
    if world not in _vote_groups:
        backend = "gloo" if "nccl" in dist.get_backend_config() else None
        options = getattr(world._get_backend(world._device_types[0]), "options", None)
        timeout = getattr(options, "_timeout", None)
        _vote_groups[world] = weakref.ref(dist.new_group(timeout=timeout, backend=backend))
    return _vote_groups[world]()


class Span(NamedTuple):
    """The least and the greatest of what the ranks said."""

    least: float
    most: float

    @property
    def is_shared(self) -> bool:
        return self.least == self.most

    @property
    def is_near(self) -> bool:
        return self.most - self.least <= _CHECKSUM_TOLERANCE


def vote(occasion: str, numbers: Sequence[float] = ()) -> list[Span]:
    """A span for each number. `occasion` completes "this rank is at", and must be that of all."""
    own = [number_for(occasion), *numbers, *[0] * (_VOTE_WIDTH - 1 - len(numbers))]
    ends = torch.tensor([*own, *(-x for x in own)], dtype=torch.float64, device="cpu")
    try:
        ends = _greatest(ends, occasion)
    except RuntimeError as error:
        cause = f"this rank is at {occasion}, and another has died or did not join it in time"
        raise ParcompError(f"{cause}; {_SAME_CALLS}") from error
    listed = ends.tolist()
    where, *spans = (Span(-low, high) for high, low in zip(listed, listed[_VOTE_WIDTH:]))
    if not where.is_shared:
        raise ParcompError(f"this rank is at {occasion}, and another is elsewhere; {_SAME_CALLS}")
    return spans[: len(numbers)]


def _greatest(own: Tensor, occasion: str) -> Tensor:
    """Gloo's ring takes two rounds for each rank. Sending to every rank directly takes one."""
    ranks = dist.get_world_size()
    if ranks == 1:
        return own
    if ranks > _MOST_DIRECT_RANKS:
        _await(dist.all_reduce(own, dist.ReduceOp.MAX, vote_group(), async_op=True), occasion)
        return own
    sent = own.repeat(ranks, 1)
    arrived = torch.empty_like(sent)
    _await(dist.all_to_all_single(arrived, sent, group=vote_group(), async_op=True), occasion)
    return arrived.amax(0)


def _await(work: Any, occasion: str) -> None:
    try:
        work.wait(_PATIENCE)
    except RuntimeError:
        if not work.is_completed():
            message = f"this rank is still waiting for the others at {occasion}; {_SAME_CALLS}"
            warnings.warn(message, ParcompWarning, stacklevel=1)
        work.wait()


def checksums(tensors: Iterable[Tensor]) -> tuple[float, float]:
    """The direction and the size of a sample of the elements. Rounding hardly moves either."""
    direction = size = 0.0
    for position, tensor in enumerate(tensors, 1):
        # An odd step, so that the sample does not keep to one column.
        sample = tensor.detach().reshape(-1)[:: tensor.numel() // _SAMPLE | 1]
        sample = sample.to("cpu", torch.float64).nan_to_num(1, 2, -2)
        if norm := float(sample.norm()):
            weights = torch.arange(position, position + len(sample), device="cpu").double()
            direction += float(sample @ weights.square().sin()) / norm
            size += math.log(norm) * math.sqrt(position)
    return direction, size
