"""Checkpoints of a parallel module and its optimizer, which any plan and rank count can read.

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
from torch import Tensor
from torch.optim import Optimizer

from parcomp.checkpoint import Checkpoint
from parcomp.engines.torch.arrays import to_tensor
from parcomp.engines.torch.runtime.mesh import piece_shape
from parcomp.errors import ParcompError, suggest
from parcomp.importers.torch.tensors import dtype_from_torch
from parcomp.sharding.spec import Spec
from parcomp.support.files import StrPath, local_path
from parcomp.torch.module import ParallelModule
from parcomp.torch.together import on_all

FORMAT_VERSION = 1
_OWN = "parcomp"


def save(
    folder: StrPath,
    model: ParallelModule,
    optimizer: Optimizer | None = None,
    metadata: Mapping[str, Any] | None = None,
) -> None:
    """Replaces the checkpoint in `folder`, which all ranks share. A failure keeps the old one.

    `metadata` is what `load` gives back: numbers, strings and tensors, such as the step and a
    scheduler's state dict. Rank 0's is kept.
    """
    from parcomp.torch import storage

    def gathered() -> dict[str, Any]:
        tensors = model.state_dict().items()
        state: dict[str, Any] = {"model": {name: _piece(model, name, x) for name, x in tensors}}
        if optimizer:
            state["optimizer"] = _optimizer_state(model, optimizer)
        if dist.get_rank() == 0:
            own = {
                "version": FORMAT_VERSION,
                "counters": model._counters,
                "metadata": metadata or {},
            }
            torch.save(own, buffer := io.BytesIO())
            state[_OWN] = buffer.getvalue()
            _own_entry(state[_OWN], folder)
        return state

    storage.write(*on_all(lambda: (local_path(folder), gathered())))


def load(
    path: StrPath, model: ParallelModule, optimizer: Optimizer | None = None
) -> dict[str, Any]:
    """Reads this rank's shards, and gives the `metadata` that was saved.

    `path` is a torch.distributed.checkpoint folder, or safetensors of the original model: a file,
    an index, or their folder.
    """
    from parcomp.torch.storage import INDEX

    def read() -> dict[str, Any]:
        source = local_path(path)
        if (source / INDEX).is_file():
            return _load_folder(source, model, optimizer)
        return _load_safetensors(source, model, optimizer)

    with torch.no_grad():
        return on_all(read)


def _piece(model: ParallelModule, name: str, x: Any) -> Any:
    """`x` as a part of a whole, if it is cut like the tensor `name`."""
    from parcomp.torch.storage import Piece

    split = model._splits.get(name)
    if split and any(split.axes) and isinstance(x, Tensor) and x.shape == piece_shape(split):
        return Piece(x, split.shape, model._layouts[name])
    return x


def _group_names(model: ParallelModule, optimizer: Optimizer) -> list[list[str]]:
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    groups = [[names.get(id(p), "") for p in group["params"]] for group in optimizer.param_groups]
    if not all(map(all, groups)):
        raise ParcompError(
            "the optimizer has parameters that are not the parallel module's; make it from "
            "model.parameters() after parallelize()"
        )
    return groups


def _optimizer_state(model: ParallelModule, optimizer: Optimizer) -> dict[str, Any]:
    groups, saved = _group_names(model, optimizer), optimizer.state_dict()
    names = [name for group in groups for name in group]
    return {
        "state": {
            names[i]: {key: _piece(model, names[i], x) for key, x in entries.items()}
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


def _stored_names(
    model: ParallelModule, stored: Mapping[str, Any], place: Path
) -> dict[str, Tensor]:
    """Each tensor of the model under a name that the checkpoint has: any, for a tied one."""
    tensors = model.state_dict(keep_vars=True)
    aliases: dict[int, list[str]] = {}
    for name, tensor in tensors.items():
        if name in model._splits:
            aliases.setdefault(id(tensor), []).append(name)
    by_stored_name = {}
    for names in aliases.values():
        if (name := next((name for name in names if name in stored), "")) not in stored:
            message = f"there is no tensor {names[0]!r}; {suggest(names[0], stored)}"
            raise ParcompError(message, str(place))
        by_stored_name[name] = tensors[name]
    return by_stored_name


def _load_safetensors(path: Path, model: ParallelModule, optimizer: Optimizer | None) -> Any:
    checkpoint = Checkpoint(path)
    if optimizer:
        raise ParcompError("safetensors hold no optimizer state; leave it out", str(path))
    tensors = _stored_names(model, checkpoint.specs, path)
    splits = {name: model._splits[name] for name in tensors}
    specs = {
        name: checkpoint.check(name, Spec(split.shape, dtype_from_torch(split.dtype)))
        for name, split in splits.items()
    }
    for name, tensor in tensors.items():
        piece = checkpoint.read(name, model._layouts[name], dist.get_rank(), specs[name])
        tensor.copy_(to_tensor(piece))
    return {}


def _load_folder(path: Path, model: ParallelModule, optimizer: Optimizer | None) -> Any:
    from parcomp.torch.storage import Reader

    reader = Reader(path)
    own = _own_entry(reader.read({_OWN: None})[_OWN], path) if _OWN in reader.entries else {}
    prefix = "model." if any(where[0] == "model" for where in reader.paths.values()) else ""
    stored = {key.removeprefix(prefix): entry for key, entry in reader.entries.items()}
    targets = {}
    for name, tensor in _stored_names(model, stored, path).items():
        shape, stored_shape = model._splits[name].shape, getattr(stored[name], "size", ())
        if stored_shape != shape:
            message = (
                f"{name} has the shape {list(stored_shape)}, but the model needs {list(shape)}"
            )
            raise ParcompError(f"{message}; use the model's checkpoint", str(path))
        targets[prefix + name] = _piece(model, name, tensor.detach())
    restored = _read_optimizer(reader, model, optimizer) if optimizer else {}
    reader.read(targets)
    if optimizer:
        optimizer.load_state_dict(restored)
    model._counters.update({k: x.to(model._device) for k, x in own.get("counters", {}).items()})
    return own.get("metadata", {})


def _read_optimizer(reader: Any, model: ParallelModule, optimizer: Optimizer) -> Any:
    """A state dict for `optimizer`, which need not have taken a step."""
    groups, targets, values = _group_names(model, optimizer), {}, {}
    paths = {key: where[1:] for key, where in reader.paths.items() if where[0] == "optimizer"}
    for key, (part, name, *_) in paths.items():
        if hasattr(entry := reader.entries[key], "size"):
            split = model._splits.get(name) if part == "state" else None
            cut = split is not None and entry.size == split.shape
            shape = piece_shape(split) if split and cut else entry.size
            values[key] = torch.zeros(shape, dtype=entry.properties.dtype)
            targets[key] = _piece(model, name, values[key]) if cut else values[key]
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
