"""Gives all ranks the buffers of rank 0, as DDP does before each call."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import torch.distributed as dist
from torch import Tensor, nn

from parcomp.torch.pieces import split_of
from parcomp.torch.together import from_all

_BROADCAST_BYTES = 1 << 28


def _version_of(x: Tensor) -> int:
    return 0 if x.is_inference() else x._version


def _buffers_among(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [x for x in tensors if type(x) is Tensor and not any(split_of(x).axes)]


def saved_buffers(module: nn.Module) -> list[Tensor]:
    """One outside the state dict may be a cache, with another shape on each rank."""
    return _buffers_among(
        x
        for part in module.modules()
        for name, x in part._buffers.items()
        if x is not None and name not in part._non_persistent_buffers_set
    )


class SharedBuffers:
    """Knows which buffers are equal on all ranks, so that most calls need to send none."""

    def __init__(self) -> None:
        self._equal: dict[int, tuple[Tensor, int]] = {}

    def may_differ(self, held: Mapping[str, Tensor]) -> bool:
        buffers = (x for x in held.values() if type(x) is Tensor)
        return any(self._equal.get(id(x), (x, None))[1] != _version_of(x) for x in buffers)

    def forget(self, buffers: Iterable[Tensor]) -> None:
        """For writes that leave a version as it was, as those of a batch norm do."""
        for x in buffers:
            self._equal.pop(id(x), None)

    def share(self, buffers: list[Tensor]) -> None:
        if buffers and dist.get_world_size() > 1:
            data = [x.data for x in buffers]
            dist._broadcast_coalesced(dist.group.WORLD, data, _BROADCAST_BYTES, 0)  # type: ignore[arg-type]
        self._equal.update({id(x): (x, _version_of(x)) for x in buffers})

    def share_all(self, held: Mapping[str, Tensor]) -> None:
        """But for those that another rank lacks, or has in another shape."""
        buffers = {name: x for name, x in held.items() if type(x) is Tensor}
        kinds = {(name, x.shape, x.dtype) for name, x in buffers.items()}
        common = sorted(name for name, *_ in set.intersection(*from_all(kinds)))
        self.share([buffers[name] for name in common])
        self._equal = {id(x): (x, _version_of(x)) for x in buffers.values()}
