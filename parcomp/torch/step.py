"""Runs a planned program as one node of autograd's graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from parcomp.engines.torch.runtime.mesh import (
    Mesh,
    Split,
    piece_boxes,
    piece_shape,
    shard,
    unshard,
)
from parcomp.engines.torch.writer import loaded
from parcomp.torch.planning import PlannedModule


class RankProgram:
    """One plan on this rank. The first `inputs` arguments are the caller's; the rest are held."""

    def __init__(
        self, planned: PlannedModule, inputs: int, local_batch: bool, device: torch.device
    ) -> None:
        self.planned, self.inputs, self.local_batch = planned, inputs, local_batch
        self.code = loaded(planned.source)
        self.mesh = Mesh(self.code.DEVICES, self.code.GROUPS, device)
        self.splits: list[Split] = list(self.code.ARGUMENTS.values())

    def __call__(self, arguments: Sequence[Tensor]) -> Sequence[Tensor]:
        if torch.is_grad_enabled() and self.planned.gradients:
            return _Node.apply(self, *arguments)
        with torch.no_grad():
            return self.forward(arguments, self.code.infer)[0]

    def _arriving(self, tensor: Tensor, split: Split) -> Tensor:
        return tensor if self.local_batch else shard(tensor, split, self.mesh.rank)

    def _leaving(self, piece: Tensor, split: Split) -> Tensor:
        return piece if self.local_batch else unshard(piece, split)

    def forward(self, arguments: Sequence[Tensor], function: Any) -> tuple[list[Tensor], list[Any]]:
        """The outputs, and what the backward pass needs."""
        planned, pieces = self.planned, list(arguments)
        for i in range(self.inputs):
            pieces[i] = self._arriving(pieces[i], self.splits[i]).to(self.mesh.device)
        for i in planned.updates:
            pieces[i] = pieces[i].clone()  # The backward pass may need the old value.
        with torch.autocast(self.mesh.device.type, enabled=False):
            answer = function(self.mesh, *pieces)
        results, saved = (answer, []) if function is self.code.infer else answer
        for i, new in zip(planned.updates, results[planned.outputs :]):
            arguments[i].copy_(self._leaving(new, self.splits[i]) if i < self.inputs else new)
        outputs = list(map(self._leaving, results[: planned.outputs], self.code.RESULTS))
        return _apart(outputs, pieces), saved

    def backward(self, saved: list[Any], cotangents: Sequence[Tensor]) -> dict[int, Tensor]:
        """The gradient of each argument that has one."""
        seeds, devices = [], self.code.DEVICES
        for i, name in self.planned.cotangents.items():
            split, seed = self.code.ARGUMENTS[name], cotangents[i]
            if self.local_batch and seed.ndim:
                # As under DDP, the loss is the mean of the ranks' own losses.
                seed, rows = seed / devices, self.code.RESULTS[i]
                if split != rows:
                    seed = shard(unshard(seed, rows), split, self.mesh.rank)
                seeds.append(seed)
            else:
                seeds.append(shard(seed, split, self.mesh.rank))
        with torch.autocast(self.mesh.device.type, enabled=False):
            pieces = self.code.backward(self.mesh, saved, *seeds)
        gradients = []
        for i, piece in zip(self.planned.gradients, pieces):
            if i >= self.inputs:
                gradients.append(_without_padding(piece, self.splits[i], self.mesh.rank))
            elif self.local_batch and piece.ndim:
                gradients.append(piece * devices)
            else:
                gradients.append(self._leaving(piece, self.splits[i]))
        return dict(zip(self.planned.gradients, _apart(gradients, cotangents)))


def _without_padding(piece: Tensor, split: Split, rank: int) -> Tensor:
    """Padding may hold anything, and an optimizer must see zeros there."""
    if not any(split.axes):
        return piece
    _, here = piece_boxes(split, rank)
    if tuple(span.stop for span in here) == piece_shape(split):
        return piece
    clean = piece.new_zeros(piece.shape)
    clean[here] = piece[here]
    return clean


def _apart(tensors: Sequence[Tensor], others: Sequence[Tensor]) -> list[Tensor]:
    """Dense tensors that share no element with each other or with `others`, as users expect."""
    foreign = {x.untyped_storage().data_ptr() for x in others}
    results, end = [x.contiguous() for x in tensors], 0
    for i, x in sorted(enumerate(results), key=lambda pair: pair[1].data_ptr()):
        if x.data_ptr() < end or x.untyped_storage().data_ptr() in foreign:
            results[i] = x.clone()
        else:
            # Autograd refuses in-place changes to an output that it knows to be a view.
            results[i], end = x.detach(), x.data_ptr() + x.nbytes
    return results


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, step: RankProgram, *arguments: Tensor) -> tuple[Tensor, ...]:
        outputs, saved = step.forward(arguments, step.code.forward)
        ctx.step, ctx.devices = step, [x.device for x in arguments]
        ctx.save_for_backward(*saved)
        constant = (x for i, x in enumerate(outputs) if i not in step.planned.cotangents)
        ctx.mark_non_differentiable(*constant)
        return tuple(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        saved = list(ctx.saved_tensors)
        # Unless the graph is retained, `saved` is then the only holder, and frees as it goes.
        ctx.maybe_clear_saved_tensors()
        gradients = ctx.step.backward(saved, cotangents)
        return None, *(
            gradients[i].to(at) if i in gradients else None for i, at in enumerate(ctx.devices)
        )
