"""Whole state dicts, to and from a model that `auto_shard` has sharded."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from parcomp.engines.torch.runtime.mesh import shard
from parcomp.errors import ParcompError
from parcomp.torch.pieces import split_of, stored_like, whole_of
from parcomp.torch.together import on_first, vote


def whole_state(state: Mapping[str, Any]) -> dict[str, Any]:
    """On the CPU of rank 0, with tied tensors as one. It is empty on the other ranks."""
    vote("the gathering of a state dict")
    wholes: dict[int, Any] = {}
    for x in state.values():
        if id(x) not in wholes and isinstance(x, Tensor):
            whole = whole_of(x)
            wholes[id(x)] = whole.to("cpu", copy=True) if dist.get_rank() == 0 else None
    return {} if dist.get_rank() else {name: wholes.get(id(x), x) for name, x in state.items()}


def saving_whole(save: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(save)
    def save_pretrained(
        self: nn.Module, /, *args: Any, state_dict: Any = None, **kwargs: Any
    ) -> Any:
        if state_dict is not None and not any(isinstance(x, DTensor) for x in state_dict.values()):
            return save(self, *args, state_dict=state_dict, **kwargs)
        state = whole_state(self.state_dict(keep_vars=True) if state_dict is None else state_dict)
        return on_first(lambda: save(self, *args, state_dict=state, **kwargs))

    return save_pretrained


def cut_wholes(part: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Lets `load_state_dict` take tensors that are whole or cut otherwise, as by another plan."""
    for name, held in part._parameters.items():
        given: Any = state.get(prefix + name)
        if not isinstance(held, DTensor) or getattr(given, "shape", None) != held.shape:
            continue
        if isinstance(given, DTensor):
            _require_own_piece(prefix + name, given)
            if (given.device_mesh, given.placements) == (held.device_mesh, held.placements):
                continue
            given = whole_of(given)
        piece = shard(given.detach(), split_of(held), dist.get_rank())
        state[prefix + name] = stored_like(held, piece.to(held.device, held.dtype), split_of(held))


def _require_own_piece(name: str, x: DTensor) -> None:
    mesh = x.device_mesh
    owner = int(mesh.mesh[tuple(mesh.get_coordinate() or ())])
    if any(split_of(x).axes) and (owner, mesh.size()) != (dist.get_rank(), dist.get_world_size()):
        raise ParcompError(
            f"the state dict holds only rank {owner}'s piece of {name}, as torch.save() leaves it; "
            "save with torch.distributed.checkpoint or save_pretrained()"
        )
