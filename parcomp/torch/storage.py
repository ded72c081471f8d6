"""Writes and reads pieces of any layout through torch.distributed.checkpoint.

A save puts its data in a new subfolder, and only then replaces the folder's index by one that
points there. The folder is always an ordinary checkpoint.
"""

from __future__ import annotations

import itertools
import pickle
import re
import uuid
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

from parcomp.errors import ParcompError
from parcomp.sharding.layout import Layout
from parcomp.sharding.spec import Dims
from parcomp.support import save_folders
from parcomp.torch.together import on_all, on_first

INDEX = ".metadata"
_DATA_PATH = re.compile(rb"(shards-[0-9a-f]{12})/__\d+_\d+\.distcp")
_OUR_FILES = re.compile(r"__\d+_\d+\.distcp|\.metadata(\.tmp)?")


def _runs(indices: np.ndarray) -> list[tuple[int, slice]]:
    """Each unbroken run of indices: its first index, and its place among them."""
    ends = [0, *(np.flatnonzero(np.diff(indices) != 1) + 1).tolist(), len(indices)]
    return [(int(indices[a]), slice(a, b)) for a, b in itertools.pairwise(ends) if a < b]


class Piece:
    """This rank's boxes of a whole tensor, with the methods that checkpoint planners look for."""

    def __init__(self, tensor: Tensor, whole: Dims, layout: Layout) -> None:
        self._whole = torch.Size(whole)
        boxes = itertools.product(*map(_runs, layout.indices(whole, dist.get_rank())))
        self.boxes = {
            torch.Size(first for first, _ in box): tensor[tuple(span for _, span in box)]
            for box in boxes
        }

    def size(self) -> torch.Size:
        return self._whole

    def __create_chunk_list__(self) -> list[dcp.ChunkStorageMetadata]:
        return [dcp.ChunkStorageMetadata(start, box.shape) for start, box in self.boxes.items()]

    def __create_write_items__(self, name: str, _: Any) -> list[WriteItem]:
        return [
            WriteItem(
                MetadataIndex(name, chunk.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, TensorProperties(box.dtype), self._whole),
            )
            for chunk, box in zip(self.__create_chunk_list__(), self.boxes.values())
        ]


class _SavePlanner(dcp.DefaultSavePlanner):
    def lookup_object(self, index: MetadataIndex) -> Any:
        if isinstance(piece := self.state_dict[index.fqn], Piece):
            return piece.boxes[index.offset]  # type: ignore[index]
        return super().lookup_object(index)


class _LoadPlanner(dcp.DefaultLoadPlanner):
    def set_up_planner(
        self, state_dict: Any, metadata: Any = None, is_coordinator: bool = False
    ) -> None:
        # The default one blanks all that is no tensor.
        self.state_dict, self.metadata, self.is_coordinator = state_dict, metadata, is_coordinator

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        if isinstance(piece := self.state_dict[index.fqn], Piece):
            return piece.boxes[index.offset]  # type: ignore[index]
        return super().lookup_tensor(index)


@contextmanager
def _reported(verb: str, fix: str, folder: Path) -> Iterator[None]:
    try:
        yield
    except ParcompError:
        raise
    except (Exception, dcp.CheckpointException) as error:
        failures = getattr(error, "failures", None)
        cause = next(iter(failures.values()))[0] if failures else error
        detail = f"{type(cause).__name__}: {str(cause).partition(chr(10))[0]}"
        raise ParcompError(f"cannot {verb} the checkpoint ({detail}); {fix}", str(folder)) from None


def write(folder: Path, state: dict[str, Any]) -> None:
    reported = _reported("write", "choose a folder that all ranks can write to", folder)
    subfolder = folder / on_first(reported(lambda: _new_subfolder(folder)))
    try:
        # A rank that has a disk of its own leaves a subfolder there, for a later save to remove.
        on_all(reported(lambda: save_folders.create(subfolder)))
        reported(dcp.save)(state, checkpoint_id=subfolder, planner=_SavePlanner())
        on_first(reported(lambda: _publish(subfolder)))
    except ParcompError:
        if dist.get_rank() == 0:
            _discard(subfolder)
        raise


def _published_subfolders(folder: Path) -> set[Path]:
    """The index is searched, not unpickled, so that saving never runs code from the disk."""
    if not (folder / INDEX).is_file():
        return set()
    return {folder / name.decode() for name in _DATA_PATH.findall((folder / INDEX).read_bytes())}


def _new_subfolder(folder: Path) -> str:
    subfolder = folder / f"shards-{uuid.uuid4().hex[:12]}"
    save_folders.create(subfolder)
    # Aborted saves go first, so that the disk needs room for only two checkpoints.
    save_folders.remove_others(folder, {subfolder, *_published_subfolders(folder)}, _OUR_FILES)
    return subfolder.name


def _publish(subfolder: Path) -> None:
    folder = subfolder.parent
    index = dcp.FileSystemReader(subfolder).read_metadata()
    index.storage_meta = None
    index.storage_data = {
        key: replace(place, relative_path=f"{subfolder.name}/{place.relative_path}")
        for key, place in index.storage_data.items()
    }
    ends: dict[str, int] = {}
    for place in index.storage_data.values():
        ends[place.relative_path] = max(
            ends.get(place.relative_path, 0), place.offset + place.length
        )
    for path, end in ends.items():
        if not (folder / path).is_file() or (folder / path).stat().st_size < end:
            message = f"rank 0 cannot see all of {path}; save to a folder that all hosts share"
            raise ParcompError(message, str(folder))
    (subfolder / INDEX).unlink()
    old = _published_subfolders(folder)
    save_folders.publish(folder / INDEX, pickle.dumps(index), subfolder, old, _OUR_FILES)


def _discard(subfolder: Path) -> None:
    with suppress(OSError):
        if subfolder not in _published_subfolders(subfolder.parent):
            save_folders.remove(subfolder, _OUR_FILES)


class Reader:
    """Each rank reads on its own, without collectives."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        with _reported("read", "restore it from a copy", folder):
            index = dcp.FileSystemReader(folder).read_metadata()
            self.entries: dict[str, Any] = index.state_dict_metadata
            self.paths: dict[str, tuple[Any, ...]] = index.planner_data or {}
            """Where each entry stood in the nested state dict."""

    def read(self, targets: dict[str, Any]) -> dict[str, Any]:
        """Fills the tensors and pieces among `targets`, and replaces the rest."""
        planner = _LoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        with (
            _reported("read", "restore it from a copy", self.folder),
            warnings.catch_warnings(action="ignore"),
        ):
            dcp.load(targets, checkpoint_id=self.folder, planner=planner, no_dist=True)
        return targets
