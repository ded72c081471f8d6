"""Saving and restoring pytrees of sharded arrays. A leaf's name is its path, joined by dots."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from parcomp import checkpoint
from parcomp.checkpoint.saving import PendingSave
from parcomp.errors import ParcompError
from parcomp.jax.leaves import as_raw, like_typed, spec_of_leaf
from parcomp.jax.meshes import layout_of
from parcomp.jax.processes import on_all
from parcomp.sharding.layout import Layout, coordinate
from parcomp.support.files import StrPath


def _named(tree: Any) -> dict[str, Any]:
    leaves = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        if name in leaves:
            raise ParcompError(f"two leaves would both be named {name!r}; rename a key")
        leaves[name] = leaf
    return leaves


def _ranks(leaf: Any) -> list[Any] | None:
    """The devices of an array that is split over a mesh, by rank."""
    sharding = getattr(leaf, "sharding", None)
    if isinstance(sharding, NamedSharding) and not sharding.is_fully_replicated:
        return list(sharding.mesh.devices.flat)  # type: ignore[union-attr]
    return None


def _sharded(name: str, leaf: Any, devices: list[Any]) -> checkpoint.Sharded:
    spec = spec_of_leaf(leaf, name)
    if _ranks(leaf) == devices:
        pieces = {devices.index(shard.device): shard.data for shard in leaf.addressable_shards}
        return checkpoint.Sharded(spec, layout_of(leaf.sharding, spec.ndim), pieces)
    if not getattr(leaf, "is_fully_addressable", True) and not leaf.is_fully_replicated:
        raise ParcompError(f"{name} lies on another mesh than the rest; save it separately")
    first = devices[0].process_index == jax.process_index()
    return checkpoint.Sharded(spec, Layout.whole(spec.ndim), {0: leaf} if first else {})


def _tensors(tree: Any) -> dict[str, checkpoint.Sharded]:
    leaves = {
        name: as_raw(leaf if hasattr(leaf, "dtype") else jax.numpy.asarray(leaf))
        for name, leaf in _named(tree).items()
    }
    devices = next(filter(None, map(_ranks, leaves.values())), jax.devices())
    return {name: _sharded(name, leaf, devices) for name, leaf in leaves.items()}


def save(folder: StrPath, tree: Any, metadata: Mapping[str, Any] | None = None) -> None:
    """Replaces the checkpoint in `folder`. Every process calls this and writes its own shards.

    If it fails in any process, all raise, and the last checkpoint stays whole.
    """
    place = str(folder)
    # This also waits until an earlier save is discarded, so that all see the same folder.
    tensors = on_all(lambda: _tensors(tree), place)
    pending = on_all(lambda: PendingSave(folder), place)
    try:
        on_all(lambda: pending.write(tensors, metadata), place)
        on_all(pending.publish, place)
    except Exception:
        pending.discard()
        raise


def _restored(source: checkpoint.Checkpoint, name: str, like: Any, sharding: Any) -> jax.Array:
    spec = spec_of_leaf(like, name, canonical=True)
    if not isinstance(sharding, NamedSharding):
        return like_typed(jax.device_put(source.read(name, spec=spec), sharding), like)
    layout = layout_of(sharding, spec.ndim)
    if any(size % ways for size, ways in zip(spec.shape, layout.counts)):
        raise ParcompError(f"{name} is {spec}, which {sharding.spec} does not split evenly")
    pieces: dict[tuple[int, ...], np.ndarray] = {}
    parts = []
    for rank, device in enumerate(sharding.mesh.devices.flat):  # type: ignore[union-attr]
        if device.process_index == jax.process_index():
            which = tuple(coordinate(rank, axes) for axes in layout.dims)
            if which not in pieces:
                pieces[which] = source.read(name, layout, rank, spec)
            parts.append(jax.device_put(pieces[which], device))
    return like_typed(jax.make_array_from_single_device_arrays(spec.shape, sharding, parts), like)


def _spans_all_processes(sharding: Any) -> bool:
    if not isinstance(sharding, NamedSharding):
        return False
    devices: set[Any] = sharding.device_set
    return len({device.process_index for device in devices}) == jax.process_count()


def restore(path: StrPath, like: Any, shardings: Any = None) -> Any:
    """A tree with the structure, shapes and dtypes of `like`, which may be abstract.

    `path` is what `save` wrote, on any devices, or an ordinary safetensors checkpoint. Leaves get
    `shardings`, or else those of `like`. A process reads only its own devices' slices. If the
    shardings span all processes, all call this, and all raise if it fails in any.
    """
    leaves = _named(like)
    if shardings is None:
        wanted = [getattr(leaf, "sharding", None) for leaf in leaves.values()]
    else:
        wanted = jax.tree.leaves(jax.tree.broadcast(shardings, like))

    def read() -> Any:
        source = checkpoint.Checkpoint(path)
        for name, leaf in leaves.items():
            source.check(name, spec_of_leaf(leaf, name, canonical=True))
        arrays = [
            _restored(source, *named, sharding) for named, sharding in zip(leaves.items(), wanted)
        ]
        return jax.tree.unflatten(jax.tree.structure(like), arrays)

    # A process may restore on its own, and must then not wait for the others.
    if any(map(_spans_all_processes, set(wanted))):
        return on_all(read, str(path))
    return read()
