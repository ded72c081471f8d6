"""Makes what a training loop does with a parameter mean what it means under DDP.

DTensor takes a plain number for the same on all ranks, reads one rank's part of a pending sum as
if it were the whole, and ignores an assignment to `data`. None of this raises an error. PyTorch has
no hooks here, so some methods are wrapped. They act as before unless a tensor is on our mesh.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate

from parcomp.engines.torch.runtime.mesh import shard
from parcomp.errors import ParcompError
from parcomp.torch.pieces import plain, split_of, stored_like
from parcomp.torch.placements import is_own_mesh
from parcomp.torch.together import vote

aten = torch.ops.aten
_REDUCTIONS = (
    aten.sum.default,
    aten.sum.dim_IntList,
    aten.mean.default,
    aten.mean.dim,
    aten.linalg_vector_norm.default,
    aten.max.default,
    aten.min.default,
    aten.amax.default,
    aten.amin.default,
    aten.prod.default,
    aten.dot.default,
)
_OPERATORS = ("add", "sub", "mul", "truediv", "pow", "matmul")
_DATA: Any = vars(torch._C.TensorBase)["data"]


def install() -> None:
    handlers: dict[Any, Any] = DTensor._op_dispatcher._custom_op_handlers
    for op in _REDUCTIONS:
        handlers.setdefault(op, _reducing_at_once)
    members: dict[str, Any] = {"data": property(_DATA.__get__, _set_data)}
    for name in ("item", "tolist", "__float__", "__int__", "__bool__", "__format__"):
        members[name] = _reading_whole(getattr(DTensor, name))
    for name in (f"__{side}{name}__" for name in _OPERATORS for side in ("", "r")):
        members[name] = _meeting_own_tensors(getattr(DTensor, name))
    for name, member in members.items():
        setattr(DTensor, name, member)
    for name in ("__iadd__", "__isub__", "__imul__"):
        setattr(Tensor, name, _taking_parameters(getattr(Tensor, name)))


def is_ours(x: Any) -> bool:
    """Not while a compiler traces it, with a fake tensor inside."""
    return isinstance(x, DTensor) and type(x._local_tensor) is Tensor and is_own_mesh(x.device_mesh)


def _replicated(x: DTensor) -> DTensor:
    if all(placement.is_replicate() for placement in x.placements):
        return x
    vote("a computation on all pieces of a parameter or of its gradient")
    return x.redistribute(placements=[Replicate()] * x.device_mesh.ndim)


def _reducing_at_once(op: Any, args: Any, kwargs: Any) -> Any:
    """Then one rank alone may read the number, as when it logs a loss with a penalty in it."""
    handlers: dict[Any, Any] = DTensor._op_dispatcher._custom_op_handlers
    handlers.pop(op, None)
    try:
        result = op(*args, **kwargs)
    finally:
        handlers[op] = _reducing_at_once
    return _replicated(result) if is_ours(result) and result.numel() == 1 else result


def _reading_whole(read: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: DTensor, *args: Any) -> Any:
        if not is_ours(self) or (self.ndim and read is Tensor.__format__):
            return read(self, *args)
        return read(_replicated(self.detach()).full_tensor(), *args)  # type: ignore[arg-type]

    return method


def _meeting_own_tensors(operator: Callable[..., Any]) -> Callable[..., Any]:
    """As in `loss * model.scale`, where each rank has another gradient for the parameter."""

    def method(self: DTensor, other: Any) -> Any:
        is_own = type(other) in (Tensor, nn.Parameter) and is_ours(self)
        # A number that scales a whole parameter, as in an optimizer, leaves it sharded.
        if is_own and (other.numel() > 1 or (self.numel() == 1 and _is_differentiated(self))):
            return operator(_Whole.apply(_replicated(self)), other)
        return operator(self, other)

    return method


def _taking_parameters(operator: Callable[..., Any]) -> Callable[..., Any]:
    """As in `loss += penalty`, where Python asks only the plain tensor."""

    @functools.wraps(operator)
    def method(self: Tensor, other: Any) -> Any:
        if type(other) is DTensor and type(self) is Tensor and is_ours(other):
            other = _Whole.apply(_replicated(other))
        return operator(self, other)

    return method


def _is_differentiated(x: Tensor) -> bool:
    return x.requires_grad and torch.is_grad_enabled()


class _Whole(torch.autograd.Function):
    """A replicated DTensor as a plain tensor. Its gradient is the ranks' mean."""

    @staticmethod
    def forward(ctx: Any, x: DTensor) -> Tensor:
        ctx.where = x.device_mesh, x.placements
        return x.full_tensor().clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        vote("the gradient of a parameter that is used outside the model")
        dist.all_reduce(mean := (plain(gradient) / dist.get_world_size()).contiguous())
        return DTensor.from_local(mean, *ctx.where)


def _set_data(self: DTensor, new: Any) -> None:
    """It takes a whole tensor too."""
    if is_ours(self) and isinstance(new, Tensor):
        if new.shape != self.shape:
            raise ParcompError(
                f"a sharded tensor of shape {list(self.shape)} cannot become {list(new.shape)}; "
                "change it before auto_shard()"
            )
        new = new.detach()
        if not isinstance(new, DTensor):
            piece = shard(new, split := split_of(self), dist.get_rank())
            new = stored_like(self, piece.to(self.device, copy=True), split)
        elif new.placements != self.placements:
            new = new.redistribute(placements=self.placements)
        _DATA.__set__(self, new)
        self._local_tensor, self._spec = new._local_tensor, new._spec
    else:
        _DATA.__set__(self, new)
