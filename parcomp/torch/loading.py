"""Reads a model's weights into this rank's pieces. Each rank does so on its own."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from parcomp.checkpoint import Checkpoint
from parcomp.engines.torch.arrays import to_tensor
from parcomp.errors import ParcompError, suggest
from parcomp.importers.torch.tensors import dtype_from_torch
from parcomp.sharding.spec import Spec
from parcomp.support.files import StrPath, local_path
from parcomp.torch.pieces import layout_of, local_of, split_of, store_piece, store_whole
from parcomp.torch.storage import INDEX, Piece, Reader


def load_weights(path: StrPath, tensors: Mapping[str, Tensor], model: nn.Module) -> None:
    """From safetensors or from a torch.distributed.checkpoint. `tensors` is the state dict."""
    source = local_path(path)
    if (source / INDEX).is_file():
        reader = Reader(source)
        reader.read(folder_targets(reader, tensors))
    else:
        load_safetensors(source, tensors, model)


def _aliases(tensors: Mapping[str, Tensor]) -> Iterator[tuple[list[str], Tensor]]:
    names: dict[int, list[str]] = {}
    for name, tensor in tensors.items():
        names.setdefault(id(tensor), []).append(name)
    return ((each, tensors[each[0]]) for each in names.values())


def _missing(name: str, stored: Collection[str], place: Path) -> ParcompError:
    return ParcompError(f"there is no tensor {name!r}; {suggest(name, stored)}", str(place))


def as_piece(x: Any, like: Tensor) -> Any:
    """`x` as a part of a whole, if it is cut like the tensor `like` of the model."""
    split = split_of(like)
    if isinstance(x, Tensor) and x.shape == like.shape:
        return Piece(local_of(x), split.shape, layout_of(split)) if any(split.axes) else local_of(x)
    return x


def folder_targets(reader: Reader, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """Where the entries of a torch.distributed.checkpoint go. A tied tensor takes any one's."""
    prefix = (
        "model."
        if any(where[0] == "model" and where[1:] for where in reader.paths.values())
        else ""
    )
    stored = {key.removeprefix(prefix): entry for key, entry in reader.entries.items()}
    by_stored_name, targets = {}, {}
    for names, tensor in _aliases(tensors):
        if (name := next((name for name in names if name in stored), None)) is None:
            raise _missing(names[0], stored, reader.folder)
        by_stored_name[name] = tensor
    for name, tensor in by_stored_name.items():
        shape, found = split_of(tensor).shape, getattr(stored[name], "size", ())
        if found != shape:
            message = f"{name} has the shape {list(found)}, but the model needs {list(shape)}"
            raise ParcompError(f"{message}; use the model's checkpoint", str(reader.folder))
        targets[prefix + name] = as_piece(tensor, tensor)
    return targets


def load_safetensors(path: Path, tensors: Mapping[str, Tensor], model: nn.Module) -> None:
    """All is checked before anything is read."""
    checkpoint, located, reads = Checkpoint(path), [], []
    for names, tensor in _aliases(tensors):
        sources = (_sources(model, name, tensor, checkpoint.specs) for name in names)
        if (parts := next(filter(None, sources), None)) is None:
            raise _missing(names[0], checkpoint.specs, path)
        located.append((tensor, parts))
    for tensor, parts in located:
        dtype = dtype_from_torch(tensor.dtype)
        specs = {
            key: checkpoint.check(key, Spec(tuple(x.shape), dtype)) for key, x in parts.items()
        }
        reads.append(functools.partial(_read, checkpoint, tensor, parts, specs))
    for read in reads:
        read()


def _read(
    checkpoint: Checkpoint, tensor: Tensor, parts: Mapping[str, Tensor], specs: Mapping[str, Spec]
) -> None:
    split, (key, first), *_ = split_of(tensor), *parts.items()
    if first.shape == split.shape and first.is_contiguous():
        piece = checkpoint.read(key, layout_of(split), dist.get_rank(), specs[key])
        store_piece(tensor, to_tensor(piece), split)
        return
    whole = torch.empty(split.shape, dtype=split.dtype, device="cpu")
    for key, view in parts.items():
        place = whole.as_strided(view.shape, view.stride(), view.storage_offset())
        place.copy_(to_tensor(checkpoint.read(key, spec=specs[key])))
    store_whole(tensor, whole)


def _sources(
    model: nn.Module, name: str, tensor: Tensor, stored: Collection[str]
) -> dict[str, Tensor] | None:
    """The stored tensors that make up one of the model, each as a view of a meta tensor like it."""
    whole = torch.empty(split_of(tensor).shape, dtype=tensor.dtype, device="meta")
    if name in stored:
        return {name: whole}
    prefix = getattr(model, "base_model_prefix", None)
    if prefix is None:
        return None
    # A checkpoint may be that of the model with a head, or of its base alone.
    for parts in ({name: whole}, _as_transformers_saves(model, name, whole)):
        bare = {key.removeprefix(f"{prefix}."): view for key, view in parts.items()}
        for renamed in (parts, bare, {f"{prefix}.{key}": view for key, view in parts.items()}):
            if renamed and all(key in stored for key in renamed):
                return renamed
    return None


class _WithoutCopies(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.aten.clone.default:
            return torch.ops.aten.alias.default(args[0])
        return op(*args, **(kwargs or {}))


def _as_transformers_saves(model: Any, name: str, whole: Tensor) -> dict[str, Tensor]:
    """`save_pretrained` renames some tensors, and cuts others, such as experts, into several."""
    from transformers.core_model_loading import revert_weight_conversion

    try:
        with _WithoutCopies():
            parts = revert_weight_conversion(model, {name: whole})
    except Exception:  # The tensor is saved as a part of a larger one.
        return {}
    storage = whole.untyped_storage()._cdata
    are_views = all(x.untyped_storage()._cdata == storage for x in parts.values())
    return parts if are_views and sum(x.numel() for x in parts.values()) == whole.numel() else {}
