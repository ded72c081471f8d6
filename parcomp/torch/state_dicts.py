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
from parcomp.torch.dtensors import is_ours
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
        if isinstance(held, DTensor) and prefix + name in state:
            state[prefix + name] = _cut_like(held, state[prefix + name], prefix + name)


def loading_own_pieces(load: Callable[..., Any], optimizer: Any, state_dict: Any) -> Any:
    """The same for an optimizer's `load_state_dict`."""
    saved, own = (
        [x for group in groups for x in group["params"]]
        for groups in (state_dict["param_groups"], optimizer.param_groups)
    )
    states = dict(state_dict["state"])
    for key, held in zip(saved, own):
        if is_ours(held) and held.ndim and key in states:
            states[key] = {
                name: _cut_like(held, x, f"the optimizer's {name}")
                for name, x in states[key].items()
            }
    return load(optimizer, {**state_dict, "state": states})


def _cut_like(held: DTensor, given: Any, name: str) -> Any:
    if isinstance(given, DTensor):
        _require_own_piece(name, given)
    if getattr(given, "shape", None) != held.shape:
        return given
    if isinstance(given, DTensor):
        if (given.device_mesh, given.placements) == (held.device_mesh, held.placements):
            return given
        given = whole_of(given)
    piece = shard(given.detach(), split_of(held), dist.get_rank())
    return stored_like(held, piece.to(held.device, held.dtype), split_of(held))


def _require_own_piece(name: str, x: DTensor) -> None:
    mesh = x.device_mesh
    owner = int(mesh.mesh[tuple(mesh.get_coordinate() or ())])
    if any(split_of(x).axes) and (owner, mesh.size()) != (dist.get_rank(), dist.get_world_size()):
        raise ParcompError(
            f"the state dict holds only rank {owner}'s piece of {name}, as torch.save() leaves it; "
            "save with parcomp.torch.save() or torch.distributed.checkpoint"
        )
