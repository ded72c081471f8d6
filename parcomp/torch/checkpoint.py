"""Checkpoints of a sharded model and its optimizer, which any plan and rank count can read.

The entries are named as `torch.distributed.checkpoint.state_dict.get_state_dict` names them,
under `model` and `optimizer`, and they describe whole tensors.
"""

from __future__ import annotations

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from parcomp.engines.torch.runtime.mesh import piece_shape
from parcomp.errors import ParcompError
from parcomp.support.files import StrPath, local_path
from parcomp.torch import storage
from parcomp.torch.loading import as_piece, folder_targets, load_safetensors
from parcomp.torch.pieces import held_by, split_of, stored_like
from parcomp.torch.runner import runner_of
from parcomp.torch.together import on_all

FORMAT_VERSION = 1
_OWN = "parcomp"


def save(
    folder: StrPath,
    model: nn.Module,
    optimizer: Optimizer | None = None,
    metadata: Mapping[str, Any] | None = None,
) -> None:
    """Replaces the checkpoint in `folder`, which all ranks share. A failure keeps the old one.

    `metadata` is what `load` gives back: numbers, strings and tensors, such as the step and a
    scheduler's state dict. Rank 0's is kept.
    """

    def gathered() -> dict[str, Any]:
        held, tensors = held_by(model), model.state_dict(keep_vars=True).items()
        pieces = {name: as_piece(x, x) if name in held else x for name, x in tensors}
        state: dict[str, Any] = {"model": pieces}
        if optimizer:
            state["optimizer"] = _optimizer_state(model, optimizer)
        if dist.get_rank() == 0:
            own = {
                "version": FORMAT_VERSION,
                "counters": runner_of(model).counters,
                "metadata": metadata or {},
            }
            torch.save(own, buffer := io.BytesIO())
            state[_OWN] = buffer.getvalue()
            _own_entry(state[_OWN], folder)
        return state

    storage.write(*on_all(lambda: (local_path(folder), gathered())))


def load(path: StrPath, model: nn.Module, optimizer: Optimizer | None = None) -> dict[str, Any]:
    """Reads this rank's shards, and gives the `metadata` that was saved.

    `path` is a torch.distributed.checkpoint folder, or safetensors of the original model: a file,
    an index, or their folder.
    """

    def read() -> dict[str, Any]:
        source = local_path(path)
        if (source / storage.INDEX).is_file():
            return _load_folder(source, model, optimizer)
        if optimizer:
            raise ParcompError("safetensors hold no optimizer state; leave it out", str(source))
        load_safetensors(source, _saved_tensors(model), runner_of(model).model)
        return {}

    with torch.no_grad():
        return on_all(read)


def save_optimizer(folder: StrPath, model: nn.Module, optimizer: Optimizer) -> None:
    """For a trainer that saves the weights itself."""
    storage.write(
        *on_all(lambda: (local_path(folder), {"optimizer": _optimizer_state(model, optimizer)}))
    )


def load_optimizer(folder: StrPath, model: nn.Module, optimizer: Optimizer) -> None:
    state = on_all(lambda: _read_optimizer(storage.Reader(local_path(folder)), model, optimizer))
    optimizer.load_state_dict(state)


def _saved_tensors(model: nn.Module) -> dict[str, Tensor]:
    held = held_by(model)
    return {name: held[name] for name in model.state_dict(keep_vars=True) if name in held}


def _group_names(model: nn.Module, optimizer: Optimizer) -> list[list[str]]:
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    groups = [[names.get(id(p), "") for p in group["params"]] for group in optimizer.param_groups]
    if not all(map(all, groups)):
        raise ParcompError(
            "the optimizer has parameters that are not the parallel module's; make it from "
            "model.parameters() after sharding the model"
        )
    return groups


def _optimizer_state(model: nn.Module, optimizer: Optimizer) -> dict[str, Any]:
    groups, saved = _group_names(model, optimizer), optimizer.state_dict()
    names, held = [name for group in groups for name in group], held_by(model)
    return {
        "state": {
            names[i]: {key: as_piece(x, held[names[i]]) for key, x in entries.items()}
            for i, entries in saved["state"].items()
        },
        "param_groups": [group | {"params": n} for group, n in zip(saved["param_groups"], groups)],
    }


def _own_entry(data: bytes, place: StrPath) -> dict[str, Any]:
    try:
        own = torch.load(io.BytesIO(data), "cpu", weights_only=True)
    except Exception:
        message = "metadata must hold only numbers, strings, tensors, lists and dicts; convert it"
        raise ParcompError(message, str(place)) from None
    if own["version"] != FORMAT_VERSION:
        message = f"this checkpoint has version {own['version']}, not {FORMAT_VERSION}"
        raise ParcompError(f"{message}; upgrade parcomp", str(place))
    return own


def _load_folder(path: Path, model: nn.Module, optimizer: Optimizer | None) -> Any:
    reader, runner = storage.Reader(path), runner_of(model)
    own = _own_entry(reader.read({_OWN: None})[_OWN], path) if _OWN in reader.entries else {}
    targets = folder_targets(reader, _saved_tensors(model))
    restored = _read_optimizer(reader, model, optimizer) if optimizer else {}
    reader.read(targets)
    if optimizer:
        optimizer.load_state_dict(restored)
    runner.counters.update({k: x.to(runner.device) for k, x in own.get("counters", {}).items()})
    return own.get("metadata", {})


def _read_optimizer(reader: Any, model: nn.Module, optimizer: Optimizer) -> Any:
    """A state dict for `optimizer`, which need not have taken a step."""
    groups, targets, values = _group_names(model, optimizer), {}, {}
    held = held_by(model)
    paths = {key: where[1:] for key, where in reader.paths.items() if where[0] == "optimizer"}
    for key, (part, name, *_) in paths.items():
        if hasattr(entry := reader.entries[key], "size"):
            like, dtype = held.get(name) if part == "state" else None, entry.properties.dtype
            if like is not None and entry.size == (split := split_of(like)).shape:
                piece = torch.zeros(piece_shape(split), dtype=dtype, device=like.device)
                values[key] = stored_like(like, piece, split)
                targets[key] = as_piece(values[key], like)
            else:
                targets[key] = values[key] = torch.zeros(entry.size, dtype=dtype)
        else:
            targets[key] = None
    values = reader.read(targets) | values
    saved: dict[str, Any] = {"state": {}, "param_groups": {}}
    for key, (part, name, field, *_) in paths.items():
        saved[part].setdefault(name, {})[field] = values[key]

    kept = [saved["param_groups"][i] for i in sorted(saved["param_groups"])]
    if [set(group["params"]) for group in kept] != list(map(set, groups)):
        cause = "has other parameter groups" if kept else "is not in this checkpoint"
        raise ParcompError(f"the optimizer {cause}; load without it", str(reader.folder))
    if lacking := sorted(optimizer.defaults.keys() - kept[0].keys()):
        cause = f"the saved optimizer has no {lacking[0]}, so it was no {type(optimizer).__name__}"
        raise ParcompError(f"{cause}; load without it", str(reader.folder))
    # load_state_dict takes any keys for parameters, and matches them by their order.
    ordered = [group | {"params": names} for group, names in zip(kept, groups)]
    return {"state": saved["state"], "param_groups": ordered}
