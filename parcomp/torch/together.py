"""Work that may fail on one rank, done so that none is left waiting for it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from parcomp.errors import ParcompError

T = TypeVar("T")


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
