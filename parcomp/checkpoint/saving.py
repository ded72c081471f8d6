"""Replacing a checkpoint, from one process or several, only by a complete one."""

from __future__ import annotations

import itertools
import json
import os
import re
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from parcomp.checkpoint.format import (
    FORMAT_VERSION,
    MANIFEST,
    Header,
    StoredTensor,
    description,
    rank_file,
    read_manifest,
    reading,
    safetensors,
    save_folder,
    write_tensors,
)
from parcomp.errors import ParcompError
from parcomp.sharding.layout import Layout, as_set, group, nests
from parcomp.sharding.shards import trimmed
from parcomp.sharding.spec import Dims, Spec, numpy_dtype
from parcomp.support import save_folders
from parcomp.support.files import StrPath, local_path, write_text

_SAVE_FOLDER = re.compile(r"save-(\d+)")
_OUR_FILES = re.compile(r"rank-\d+\.safetensors|refusal-[0-9a-f]{32}")
_UNCHANGED = "the last checkpoint is unchanged"
_GIVE_ALL_RANKS = "give the shards of all ranks, and save to a folder that all hosts share"


class Sharded(NamedTuple):
    """A tensor as one process sees it: the shards of its own ranks, padded or not.

    In a pipeline only one stage holds it, whose ranks begin at `first_rank`. The processes of
    other stages describe it alike, with no pieces.
    """

    spec: Spec
    layout: Layout
    pieces: Mapping[int, Any]
    first_rank: int = 0


def _check_storable(name: str, tensor: Sharded) -> None:
    """Refuses what `Checkpoint` could not read back, before it replaces something readable."""
    spec, layout, pieces, first_rank = tensor
    if not isinstance(name, str) or name == "__metadata__":
        raise ParcompError(f"safetensors cannot name a tensor {name!r}; use another string")
    try:
        msgspec.convert(_manifest_entry(tensor), StoredTensor)
    except msgspec.ValidationError as error:
        raise ParcompError(f"{name}: {error}; fix its spec or its layout") from None
    if (lowest := min(pieces, default=first_rank)) < first_rank:
        cause = f"{name} has a piece of rank {lowest}, but its stage begins at rank {first_rank}"
        raise ParcompError(f"{cause}; number its pieces by the ranks of the whole job")
    if layout.partial:
        raise ParcompError(f"{name} is {layout}; reduce its partial shards before saving")
    axes = as_set(layout.axes)
    if axes and not nests(axes, axes[0].size * axes[0].stride):
        raise ParcompError(f"{name}: the axes of {layout} overlap, so parts of {spec} are missing")


def _manifest_entry(tensor: Sharded) -> dict[str, Any]:
    spec, layout, _, first_rank = tensor
    entry = {"shape": spec.shape, "dtype": spec.dtype, "layout": layout.dims}
    return entry | {"first_rank": first_rank} if first_rank else entry


def _stored_shapes(shape: Dims, layout: Layout) -> dict[int, Dims]:
    """By rank. Of equal shards only the lowest rank's is stored, and no empty one is."""
    shapes = {rank: tuple(map(len, layout.indices(shape, rank))) for rank in group(0, layout.axes)}
    return {rank: local for rank, local in shapes.items() if all(local)}


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        message = f"cannot write it: {error.strerror}; choose another folder"
        raise ParcompError(message, str(folder)) from None


class PendingSave:
    """One process's part in a save.

    All processes must finish each stage before any starts the next: creating this, `write`,
    `publish`, and after a failure `discard`. The process that has rank 0 leads, or, if a pipeline's
    first stage holds no tensor, the one that has the lowest `first_rank`.
    """

    def __init__(self, folder: StrPath) -> None:
        self.folder = local_path(folder)
        with _writing(self.folder):
            self._replaced = self._published_number()
            self._number = self._unused_number()
        self._subfolder = save_folder(self.folder, self._number)
        self._leads = False
        self._manifest = ""
        self._contents: dict[int, dict[str, str]] = {}
        """For each rank that has a file, the type and the layout of each tensor in it."""

    def _published_number(self) -> int | None:
        if not (self.folder / MANIFEST).is_file():
            return None
        return read_manifest(self.folder, Header).save

    def _unused_number(self) -> int:
        """Nothing is written during this stage, so all processes on one disk choose alike.

        The number is above those of aborted saves, whose processes may still be writing.
        """
        used = [self._replaced or 0]
        for subfolder in self.folder.glob("save-*"):
            match = _SAVE_FOLDER.fullmatch(subfolder.name)
            if match and save_folders.is_marked(subfolder):
                used.append(int(match[1]))
        numbers = itertools.count(max(used) + 1)
        return next(n for n in numbers if not os.path.lexists(save_folder(self.folder, n)))

    def _replaced_subfolders(self) -> list[Path]:
        return [] if self._replaced is None else [save_folder(self.folder, self._replaced)]

    def write(self, tensors: Mapping[str, Sharded], metadata: Mapping[str, Any] | None) -> None:
        """Writes this process's shards into the new subfolder."""
        ranks = {rank for tensor in tensors.values() for rank in tensor.pieces}
        self._leads = min((tensor.first_rank for tensor in tensors.values()), default=0) in ranks
        with _writing(self.folder):
            save_folders.create(self._subfolder)
            if self._leads:
                # Aborted saves go first, so that the disk needs room for only two checkpoints.
                kept = [self._subfolder, *self._replaced_subfolders()]
                save_folders.remove_others(self.folder, kept, _OUR_FILES)
        self._manifest = self._manifest_text(tensors, metadata)
        stored_shapes = cache(_stored_shapes)
        for name, (spec, layout, _, first) in tensors.items():
            text = description(spec, layout, first)
            for rank in stored_shapes(spec.shape, layout):
                self._contents.setdefault(first + rank, {})[name] = text
        for rank in sorted(ranks & self._contents.keys()):
            held = {
                n: text for n, text in self._contents[rank].items() if rank in tensors[n].pieces
            }
            shards = {name: _unpadded_shard(name, tensors[name], rank) for name in held}
            if shards:
                write_tensors(rank_file(self.folder, self._number, rank), shards, header=held)

    def _manifest_text(
        self, tensors: Mapping[str, Sharded], metadata: Mapping[str, Any] | None
    ) -> str:
        place = str(self.folder)
        if not tensors:
            raise ParcompError("there are no tensors to save; give at least one", place)
        for name, tensor in tensors.items():
            _check_storable(name, tensor)
        entries = {name: _manifest_entry(tensor) for name, tensor in tensors.items()}
        head = {"version": FORMAT_VERSION, "save": self._number}
        try:
            return json.dumps(head | {"metadata": dict(metadata or {}), "tensors": entries}) + "\n"
        except (TypeError, ValueError) as error:
            raise ParcompError(f"metadata must be plain JSON values: {error}", place) from None

    def publish(self) -> None:
        """The leader makes this save the checkpoint, if it sees every shard."""
        if not self._leads:
            return
        expected = {rank_file(self.folder, self._number, rank): rank for rank in self._contents}
        for path in sorted(expected.keys() | set(self._subfolder.glob("rank-*.safetensors"))):
            self._check_file(path, expected.get(path))
        manifest, old = self._manifest.encode(), self._replaced_subfolders()
        save_folders.publish(self.folder / MANIFEST, manifest, self._subfolder, old, _OUR_FILES)

    def _check_file(self, path: Path, rank: int | None) -> None:
        wanted = {} if rank is None else self._contents[rank]
        written: dict[str, str] = {}
        if path.is_file():
            with reading(path), safetensors().safe_open(path, framework="numpy") as file:
                written = file.metadata() or {}
        for name, text in written.items():
            if wanted.get(name) != text:
                cause = f"{path.name} has {name}, {text}, which rank 0 does not expect there"
                fix = "give all processes the same names, specs and layouts"
                raise ParcompError(f"{cause}, so {_UNCHANGED}; {fix}", str(self.folder))
        for name in wanted:
            if name not in written:
                cause = f"rank {rank}'s shard of {name} is missing, so {_UNCHANGED}"
                raise ParcompError(f"{cause}; {_GIVE_ALL_RANKS}", str(self.folder))

    def discard(self) -> None:
        """Only the leader knows for sure that the save was not published."""
        with suppress(ParcompError, OSError):
            if self._leads and self._published_number() != self._number:
                save_folders.remove(self._subfolder, _OUR_FILES)

    # A barrier carries no message, so processes that have nothing better talk through the folder.

    def post_refusal(self, error: Exception) -> None:
        message = error.message if isinstance(error, ParcompError) else repr(error)
        with suppress(ParcompError, OSError, UnicodeError):
            if save_folders.is_marked(self._subfolder) and not self._refusals():
                write_text(self._subfolder / f"refusal-{uuid.uuid4().hex}", message)

    def _refusals(self) -> list[Path]:
        return sorted(self._subfolder.glob("refusal-*"))

    def check_no_refusal(self) -> None:
        for note in self._refusals():
            raise ParcompError(f"{note.read_text('utf-8')} (in another process)", str(self.folder))

    def check_published(self) -> None:
        self.check_no_refusal()
        if self._published_number() != self._number:
            cause = "rank 0 has not completed this save in the folder that this process sees"
            raise ParcompError(f"{cause}; {_GIVE_ALL_RANKS}", str(self.folder))


def _unpadded_shard(name: str, tensor: Sharded, rank: int) -> np.ndarray:
    spec, layout, pieces, first_rank = tensor
    shard = np.asarray(pieces[rank])
    if shard.ndim == spec.ndim:
        shard = trimmed(shard, layout, spec.shape, rank - first_rank)
    shape = tuple(map(len, layout.indices(spec.shape, rank - first_rank)))
    if (shard.shape, shard.dtype) != (shape, numpy_dtype(spec.dtype)):
        given = f"{list(shard.shape)} of {shard.dtype}"
        raise ParcompError(f"{name}: {given} is not rank {rank}'s shard of {spec} as {layout}")
    return shard


def save(
    folder: StrPath,
    tensors: Mapping[str, Sharded],
    metadata: Mapping[str, Any] | None = None,
    barrier: Callable[[], object] = lambda: None,
) -> None:
    """Replaces the checkpoint in `folder`, or raises and leaves it whole if any shard is missing.

    With several processes, all call this with the same shared folder, and with a `barrier` that
    returns once all have called it. `metadata` is anything that JSON can hold; rank 0's is kept.
    """
    pending: PendingSave | None = None
    failure: Exception | None = None
    try:
        pending = PendingSave(folder)
    except Exception as error:
        failure = error
    barrier()

    def write(pending: PendingSave) -> None:
        pending.write(tensors, metadata)

    def publish(pending: PendingSave) -> None:
        pending.check_no_refusal()
        pending.publish()

    # A process that has failed still joins every barrier, or the others would wait for ever.
    for stage in (write, publish, PendingSave.check_published):
        if pending and not failure:
            try:
                stage(pending)
            except Exception as error:
                failure = error
                pending.post_refusal(error)
        barrier()
    if pending and failure:
        pending.discard()
    barrier()
    if failure:
        raise failure
