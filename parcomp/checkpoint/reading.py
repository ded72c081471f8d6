"""Reading the shards of any layout from a checkpoint that was saved under any other."""

from __future__ import annotations

import itertools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from parcomp.checkpoint.format import (
    MANIFEST,
    Manifest,
    description,
    rank_file,
    read_manifest,
    reading,
    safetensors,
    write_tensors,
)
from parcomp.errors import ParcompError, suggest
from parcomp.sharding.layout import Axes, Layout, count, held, with_coordinate
from parcomp.sharding.spec import DTYPES, FLOATS, Spec, numpy_dtype
from parcomp.support.files import StrPath, local_path, read_text

_STORED_DTYPES = {dtype.upper().replace("UI", "U"): dtype for dtype in DTYPES} | {"BOOL": "i1"}


class _FileIndex(msgspec.Struct):
    """A `.safetensors.index.json`, which gives the file of each tensor."""

    weight_map: dict[str, str]


def _runs(size: int, stored: Axes, wanted: np.ndarray) -> Iterator[tuple[int, slice, slice]]:
    """Each unbroken run of `wanted` indices: its stored shard, and its place on both sides."""
    for shard in range(count(stored)):
        have = held(size, stored, with_coordinate(0, stored, shard))
        _, take, put = np.intersect1d(have, wanted, assume_unique=True, return_indices=True)
        breaks = np.flatnonzero((np.diff(take) != 1) | (np.diff(put) != 1)) + 1
        for first, end in itertools.pairwise([0, *breaks, len(take)] if len(take) else []):
            source, target = (slice(int(i[first]), int(i[end - 1]) + 1) for i in (take, put))
            yield shard, source, target


class Checkpoint:
    """Reads shards from what `save` wrote, or from ordinary safetensors.

    `path` is a saved folder, a `.safetensors` file, a `.safetensors.index.json` that lists
    several, or a folder that holds those.
    """

    def __init__(self, path: StrPath) -> None:
        self.path = local_path(path)
        self.specs: dict[str, Spec] = {}
        self.metadata: dict[str, Any] = {}
        self._layouts: dict[str, tuple[Axes, ...]] = {}
        self._first_ranks: dict[str, int] = {}
        self._homes: dict[str, Path] = {}
        self._files: dict[Path, Any] = {}
        self._descriptions: dict[Path, dict[str, str]] = {}
        self._number = 0
        if (self.path / MANIFEST).is_file():
            self._list_saved()
        else:
            for file in self._ordinary_files():
                self._list_ordinary(file)

    def _list_saved(self) -> None:
        manifest = read_manifest(self.path, Manifest)
        self._number, self.metadata = manifest.save, manifest.metadata
        for name, tensor in manifest.tensors.items():
            self.specs[name], self._layouts[name] = tensor.spec, tensor.layout.dims
            self._first_ranks[name] = tensor.first_rank

    def _ordinary_files(self) -> list[Path]:
        paths = [self.path]
        if self.path.is_dir():
            paths = sorted(self.path.glob("*.safetensors.index.json"))
            paths = paths or sorted(self.path.glob("*.safetensors"))
            if not paths:
                message = f"there is no {MANIFEST} and no safetensors file here; check the path"
                raise ParcompError(message, str(self.path))
        if paths[0].suffix != ".json":
            return paths
        with reading(paths[0]):
            names = msgspec.convert(json.loads(read_text(paths[0])), _FileIndex).weight_map.values()
            return sorted({paths[0].parent / Path(name).name for name in names})

    def _list_ordinary(self, path: Path) -> None:
        with reading(path):
            file = self._open(path)
            self.metadata |= file.metadata() or {}
            for name in file.offset_keys():
                if name in self.specs:
                    message = f"{name} is also in {self._homes[name].name}; name one of the files"
                    raise ParcompError(message, str(path))
                stored = file.get_slice(name)
                dtype = _STORED_DTYPES.get(stored.get_dtype(), stored.get_dtype())
                self.specs[name] = Spec(tuple(stored.get_shape()), dtype)
                self._layouts[name], self._homes[name] = ((),) * self.specs[name].ndim, path

    def _open(self, path: Path) -> Any:
        if path not in self._files:
            self._files[path] = safetensors().safe_open(path, framework="numpy")
        return self._files[path]

    def _file_of(self, name: str, owner: int) -> Path:
        if name in self._homes:
            return self._homes[name]
        return rank_file(self.path, self._number, self._first_ranks[name] + owner)

    def _described_in(self, path: Path) -> dict[str, str]:
        """Empty for the files of early saves."""
        if path not in self._descriptions:
            with reading(path):
                self._descriptions[path] = self._open(path).metadata() or {}
        return self._descriptions[path]

    def _file_that_describes(self, name: str) -> Path:
        """Any will do, as a host may have only the files of its own ranks."""
        first = self._file_of(name, 0)
        if os.path.isfile(first) or not os.path.isdir(first.parent):
            return first
        for path in first.parent.glob("rank-*.safetensors"):
            if name in (written := self._described_in(path)) or not written:
                return path
        return first

    def _check_manifest(self, name: str) -> None:
        """A damaged entry would put shards in wrong places, so a file must say the same."""
        listed = description(self.specs[name], Layout(self._layouts[name]), self._first_ranks[name])
        written = self._described_in(path := self._file_that_describes(name))
        if written and written.get(name) != listed:
            cause = f"{name} does not match {MANIFEST}, which lists {listed}"
            raise ParcompError(f"{cause}; restore both", str(path))

    def check(self, name: str, spec: Spec | None = None) -> Spec:
        """Refuses a tensor that is missing or cannot become `spec`. Floats may change width."""
        place = str(self.path)
        if name not in self.specs:
            raise ParcompError(f"there is no tensor {name!r}; {suggest(name, self.specs)}", place)
        stored = self.specs[name]
        if stored.dtype not in DTYPES:
            raise ParcompError(f"{name} is {stored.dtype}; convert it to bf16 or f32", place)
        spec = spec or stored
        alike = stored.dtype == spec.dtype or {stored.dtype, spec.dtype} <= set(FLOATS)
        if stored.shape != spec.shape or not alike:
            message = f"{name} is {stored}, but the model needs {spec}; use the model's checkpoint"
            raise ParcompError(message, place)
        return spec

    def read(
        self, name: str, layout: Layout | None = None, rank: int = 0, spec: Spec | None = None
    ) -> np.ndarray:
        """Device `rank`'s shard, padded with zeros, or the whole tensor. Nothing else is read."""
        shape, dtype = self.check(name, spec)
        layout = layout or Layout.whole(len(shape))
        stored = self._layouts[name]
        if name not in self._homes and all(shape):
            self._check_manifest(name)
        shard = np.zeros(layout.local_shape(shape), numpy_dtype(dtype))
        if not shard.size:
            return shard
        for box in itertools.product(*map(_runs, shape, stored, layout.indices(shape, rank))):
            owner = sum(with_coordinate(0, axes, run[0]) for axes, run in zip(stored, box))
            path = self._file_of(name, owner)
            take, put = tuple(run[1] for run in box), tuple(run[2] for run in box)
            with reading(path):
                file = self._open(path)
                on_disk = file.get_slice(name)
                if on_disk.get_shape() != list(map(len, Layout(stored).indices(shape, owner))):
                    raise ParcompError(f"{name} does not match {MANIFEST}; restore both", str(path))
                shard[put] = on_disk[take] if take else file.get_tensor(name)
        return shard

    def export(self, path: StrPath) -> None:
        """Writes one ordinary safetensors file of the whole tensors, for other tools."""
        write_tensors(local_path(path), {name: self.read(name) for name in self.specs})
