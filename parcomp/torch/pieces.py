"""The tensors that a model holds, and this rank's pieces of them.

`auto_shard` stores a DTensor, whose piece has no padding. `parallelize` stores the padded piece
itself, as a plain tensor that is marked with its `Split`. Any other tensor is whole.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from parcomp.engines.torch.runtime.mesh import (
    Split,
    digits,
    piece_boxes,
    piece_count,
    piece_shape,
    shard,
    unshard,
)
from parcomp.engines.torch.spelling import axes_text
from parcomp.errors import ParcompError
from parcomp.sharding.layout import Axis, Layout, canonical, grid

SPLIT_MARK = "parcomp_split"
_OWN_ATTRIBUTES = (SPLIT_MARK, "_is_param")


def held_by(module: nn.Module) -> dict[str, Tensor]:
    """Parameters and buffers, with tied ones under each of their names."""
    # Every step asks, so it walks the modules only once.
    parts = list(module.named_modules(remove_duplicate=False))
    return {
        f"{prefix}.{name}" if prefix else name: tensor
        for table in ("_parameters", "_buffers")
        for prefix, part in parts
        for name, tensor in getattr(part, table).items()
        if tensor is not None
    }


def replace_held(module: nn.Module, by_id: dict[int, Tensor]) -> None:
    """Puts new tensors in the places of the parameters and buffers with these ids."""
    for part in module.modules():
        for table in (part._parameters, part._buffers):
            for key, old in table.items():
                if id(old) in by_id:
                    table[key] = by_id[id(old)]  # type: ignore[assignment]


@contextlib.contextmanager
def keeping_tables(module: nn.Module) -> Iterator[None]:
    """Afterwards the module has the very parameters and buffers that it had before."""
    tables: list[Any] = [x for part in module.modules() for x in (part._parameters, part._buffers)]
    originals = list(map(dict, tables))
    try:
        yield
    finally:
        for table, original in zip(tables, originals):
            table.clear()
            table.update(original)


def marks_of(parameter: Tensor) -> dict[str, Any]:
    """The attributes that users and libraries have put on it."""
    return {key: x for key, x in vars(parameter).items() if key not in _OWN_ATTRIBUTES}


def split_for(layout: Layout, whole: Any) -> Split:
    return Split(tuple(whole.shape), whole.dtype, tuple(map(axes_text, layout.dims)))


def layout_of(split: Split) -> Layout:
    return Layout(tuple(tuple(Axis(*digit) for digit in digits(axes)) for axes in split.axes))


def is_stored(held: Tensor) -> bool:
    """Whether it is as sharding left it, and not a tensor that was added later."""
    return isinstance(held, DTensor) or SPLIT_MARK in vars(held)


def split_of(held: Tensor) -> Split:
    if isinstance(held, DTensor):
        return _on_mesh(held._spec, held.dtype)
    marked = held.__dict__.get(SPLIT_MARK)
    return marked or Split(tuple(held.shape), held.dtype, ("",) * held.ndim)


@functools.lru_cache(maxsize=1 << 12)
def _on_mesh(spec: Any, dtype: torch.dtype) -> Split:
    """A spec keeps its hash, so each step can ask for every parameter."""
    shape = spec.shape
    dims: list[list[Axis]] = [[] for _ in shape]
    for axes, placement in zip(grid(spec.mesh.shape), spec.placements):
        if placement.is_shard():
            dims[placement.dim] += axes
        elif not placement.is_replicate():
            raise ParcompError(f"a parameter is placed as {placement}; use Shard or Replicate")
    axes_of_dims = (axes_text(canonical(size, axes)) for size, axes in zip(shape, dims))
    return Split(tuple(shape), dtype, tuple(axes_of_dims))


def local_of(held: Tensor) -> Tensor:
    """The memory of this rank's piece, outside autograd."""
    return (held._local_tensor if isinstance(held, DTensor) else held).detach()


def _filled_part(split: Split) -> tuple[slice, ...]:
    return piece_boxes(split, dist.get_rank())[1]


def piece_of(held: Tensor, split: Split) -> Tensor:
    """As programs take it, with padding."""
    local = local_of(held)
    if local.shape == piece_shape(split):
        return local
    piece = local.new_zeros(piece_shape(split))
    piece[_filled_part(split)] = local
    return piece


def whole_of(held: Tensor) -> Tensor:
    """All ranks must call it."""
    split = split_of(held)
    return unshard(piece_of(held, split), split)


@functools.cache
def _is_padded(split: Split) -> bool:
    counts = map(piece_count, split.axes)
    return tuple(map(operator.mul, piece_shape(split), counts)) != split.shape


def trimmed(piece: Tensor, split: Split) -> Tensor:
    return piece[_filled_part(split)] if _is_padded(split) else piece


def store_piece(held: Tensor, piece: Tensor, split: Split) -> None:
    """Autograd is not told, just as it is not when a batch norm moves its statistics."""
    trimmed(local_of(held).data, split).copy_(trimmed(piece, split))


def store_whole(held: Tensor, whole: Tensor) -> None:
    split = split_of(held)
    store_piece(held, shard(whole.detach(), split, dist.get_rank()), split)


def stored_like(held: Tensor, piece: Tensor, split: Split) -> Tensor:
    """A gradient in the form of its parameter. A program's padding may hold anything."""
    filled = trimmed(piece, split)
    if isinstance(held, DTensor):
        local = filled.contiguous()
        if local.storage_offset():  # As in a bucket. Such a DTensor could not be deep-copied.
            local = torch.from_dlpack(local)
        if local.dtype == held.dtype:
            return DTensor(local, held._spec, requires_grad=False)  # Far quicker than `from_local`.
        where = held.device_mesh, held.placements
        return DTensor.from_local(local, *where, shape=held.shape, stride=held.stride())
    if filled.shape == piece.shape:
        return piece
    clean = piece.new_zeros(piece.shape)
    trimmed(clean, split).copy_(filled)
    return clean


def plain(x: Tensor) -> Tensor:
    """A loss with a penalty on the parameters is a DTensor, and so then is its gradient."""
    return x.full_tensor() if isinstance(x, DTensor) else x
