"""A call that falls back: its inputs, its buffers, and how its weights are gathered."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from parcomp.engines.torch.runtime.mesh import Split, piece_shape, unshard
from parcomp.torch.buckets import Bucket, in_buckets, whole_bytes
from parcomp.torch.buffers import SharedBuffers, saved_buffers
from parcomp.torch.calls import Arguments
from parcomp.torch.fallback import EagerRun, map_tensors, needs_gathering, tensors_in
from parcomp.torch.gathering import Gathering, OnDemand, Resident
from parcomp.torch.pieces import held_by, split_of
from parcomp.torch.planning import Batches, Planner, memory_limit_of

_RESIDENT_SHARE = 0.5
"""The whole model stays gathered if that leaves this much of the memory to activations."""
_AUTOCAST = {"bf16-mixed": torch.bfloat16, "f16-mixed": torch.float16}


class EagerCalls:
    def __init__(self, planner: Planner, device: torch.device) -> None:
        self._options, self._batches, self._device = planner.options, planner.batches, device
        self._running: list[EagerRun] = []
        self._buckets: dict[Hashable, list[Bucket]] = {}
        self.buffers = SharedBuffers()

    @property
    def is_running(self) -> bool:
        if self._running and self._running[0].is_in_forward:
            return True  # Each submodule asks.
        for run in [run for run in self._running if not run.is_active]:
            run.stop()
        return bool(self._running)

    def of_model(
        self, module: nn.Module, function: Callable[..., Any], arguments: Arguments
    ) -> Any:
        """What `function` gives while the weights of `module` are whole. All ranks must call it."""
        tensors = list({id(x): x for x in held_by(module).values() if needs_gathering(x)}.values())
        args, kwargs = _arrived(arguments, self._device)
        if self._batches is Batches.JOINED:
            args, kwargs = map_tensors(lambda x: _Joined.apply(x) if x.ndim else x, (args, kwargs))
        run = EagerRun(module, tensors, self._gathering(tensors), self._running)
        with self._precision():
            output = run(lambda: function(*args, **kwargs))
        buffers = saved_buffers(module) if module.training else []
        if buffers and torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
            # The backward pass may need this rank's own values.
            self.buffers.forget(buffers)
            run.after_backward = lambda: self.buffers.share(saved_buffers(module))
        else:
            self.buffers.share(buffers)
        return map_tensors(_own_rows, output) if self._batches is Batches.JOINED else output

    def _precision(self) -> Any:
        dtype = _AUTOCAST.get(self._options.precision or "")
        return torch.autocast(self._device.type, dtype) if dtype else contextlib.nullcontext()

    def _gathering(self, tensors: Sequence[Tensor]) -> Gathering:
        kinds = tuple((split_of(x), x.requires_grad) for x in tensors)
        if kinds not in self._buckets:
            self._buckets[kinds] = in_buckets(kinds, self._device)
        return (Resident if self._fits(kinds) else OnDemand)(tensors, self._buckets[kinds])

    def _fits(self, kinds: Sequence[tuple[Split, bool]]) -> bool:
        """Whole weights and gradients, beside the stored ones and the optimizer's state."""
        limit, optimizer = memory_limit_of(self._options), self._options.optimizer
        copies = 2 + (len(optimizer.slots) if optimizer else 0)
        needed = 0
        for split, trained in kinds:
            needed += whole_bytes(split) * (any(split.axes) + trained)
            needed += (
                math.prod(piece_shape(split)) * split.dtype.itemsize * (copies if trained else 1)
            )
        return limit is None or needed <= _RESIDENT_SHARE * limit


def _arrived(arguments: Arguments, device: torch.device) -> Arguments:
    """Containers are rebuilt only if a tensor must move, since the model may change them."""
    if all(x.device == device for x in tensors_in(arguments)):
        return arguments
    return map_tensors(lambda x: x.to(device), arguments)


def _own_rows(x: Tensor) -> Tensor:
    return x.chunk(dist.get_world_size())[dist.get_rank()] if x.ndim else x


class _Joined(torch.autograd.Function):
    """The ranks' rows as one batch."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor) -> Tensor:
        world = dist.get_world_size()
        axes = (f"{world}:1", *[""] * (rows.ndim - 1))
        return unshard(rows, Split((world * len(rows), *rows.shape[1:]), rows.dtype, axes))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        dist.all_reduce(total := gradient.clone(memory_format=torch.contiguous_format))
        return _own_rows(total)
