"""Safetensors checkpoints, read and written piece by piece under any layout.

A saved folder holds `checkpoint.json` and `save-N/rank-R.safetensors`. Each save writes a new
`save-N` and only then replaces `checkpoint.json`, so a save that is killed changes nothing.
"""

from __future__ import annotations

import itertools
import json
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from parcomp.errors import ParcompError, suggest
from parcomp.sharding.layout import Axes, Axis, Layout, count, fits, held, with_coordinate
from parcomp.sharding.shards import trimmed
from parcomp.sharding.spec import DTYPES, FLOATS, Spec, numpy_dtype
from parcomp.support.extras import require
from parcomp.support.files import StrPath, atomic_writer, read_text, write_text

FORMAT_VERSION = 1
MANIFEST = "checkpoint.json"

_SAVE_FOLDER = re.compile(r"save-\d+")
_STORED_DTYPES = {dtype.upper().replace("UI", "U"): dtype for dtype in DTYPES} | {"BOOL": "i1"}


class Sharded(NamedTuple):
    """A tensor as one process sees it: the pieces of its own ranks, padded or not."""

    spec: Spec
    layout: Layout
    pieces: Mapping[int, Any]


def _safetensors() -> Any:
    numpy_dtype("bf16")  # Teaches NumPy the name by which safetensors asks for it.
    require("safetensors.numpy", "jax")
    return require("safetensors", "jax")


def _rank_file(folder: Path, number: int, rank: int) -> Path:
    return folder / f"save-{number}" / f"rank-{rank}.safetensors"


def _write_tensors(path: StrPath, arrays: Mapping[str, np.ndarray]) -> None:
    data = _safetensors().numpy.save({k: np.asarray(v, order="C") for k, v in arrays.items()})
    with atomic_writer(path) as file:
        file.write(data)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    fix = "restore it from a copy"
    try:
        yield
    except OSError as error:
        cause = "no such file" if isinstance(error, FileNotFoundError) else error
        raise ParcompError(f"cannot read it: {cause}; check the path", str(path)) from None
    except _safetensors().SafetensorError as error:
        raise ParcompError(
            f"this is no whole safetensors file ({error}); {fix}", str(path)
        ) from None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ParcompError(f"this is no checkpoint index ({error!r}); {fix}", str(path)) from None


def _manifest(path: Path) -> dict[str, Any]:
    with _reading(path):
        manifest = json.loads(read_text(path))
        if (version := manifest["version"]) != FORMAT_VERSION:
            message = f"this checkpoint has version {version}, not {FORMAT_VERSION}"
            raise ParcompError(f"{message}; upgrade parcomp", str(path))
        return manifest | {"save": int(manifest["save"])}


def save(
    folder: StrPath,
    tensors: Mapping[str, Sharded],
    metadata: Mapping[str, Any] | None = None,
    barrier: Callable[[], object] = lambda: None,
) -> None:
    """Replaces the checkpoint in `folder`. Of equal pieces, only the lowest rank writes its own.

    With several processes, all call this with the same shared folder, and with a `barrier` that
    returns once all have called it. `metadata` is anything that JSON can hold.
    """
    folder = Path(folder)
    if not tensors:
        raise ParcompError("there are no tensors to save; give at least one", str(folder))
    number = _manifest(folder / MANIFEST)["save"] + 1 if (folder / MANIFEST).is_file() else 1
    listing = {
        name: {"shape": spec.shape, "dtype": spec.dtype, "layout": layout.dims}
        for name, (spec, layout, _) in tensors.items()
    }
    head = {"version": FORMAT_VERSION, "save": number, "metadata": dict(metadata or {})}
    try:
        manifest = json.dumps(head | {"tensors": listing}) + "\n"
        _rank_file(folder, number, 0).parent.mkdir(parents=True, exist_ok=True)
    except (TypeError, ValueError) as error:
        raise ParcompError(f"metadata must be plain JSON values: {error}", str(folder)) from None
    except OSError as error:
        raise ParcompError(
            f"cannot write it: {error.strerror}; choose another folder", str(folder)
        ) from None
    ranks = sorted({rank for tensor in tensors.values() for rank in tensor.pieces})
    for rank in ranks:
        if owned := dict(_owned_pieces(tensors, rank)):
            _write_tensors(_rank_file(folder, number, rank), owned)
    barrier()
    if 0 in ranks:
        write_text(folder / MANIFEST, manifest)
        for old in folder.iterdir():
            if _SAVE_FOLDER.fullmatch(old.name) and old.name != f"save-{number}":
                shutil.rmtree(old, ignore_errors=True)
    barrier()


def _owned_pieces(tensors: Mapping[str, Sharded], rank: int) -> Iterator[tuple[str, np.ndarray]]:
    for name, (spec, layout, pieces) in tensors.items():
        lowest = sum(rank // stride % size * stride for size, stride in layout.axes)
        if rank not in pieces or rank != lowest:
            continue
        piece = trimmed(np.asarray(pieces[rank]), layout, spec.shape, rank)
        wanted = tuple(map(len, layout.indices(spec.shape, rank)))
        if (piece.shape, piece.dtype) != (wanted, numpy_dtype(spec.dtype)):
            found = f"{list(piece.shape)} of {piece.dtype}"
            raise ParcompError(f"{name}: {found} is not rank {rank}'s piece of {spec} as {layout}")
        if piece.size:
            yield name, piece


def _runs(size: int, stored: Axes, wanted: np.ndarray) -> Iterator[tuple[int, slice, slice]]:
    """Each unbroken run of `wanted` indices: its stored piece, and its place on both sides."""
    for piece in range(count(stored)):
        have = held(size, stored, with_coordinate(0, stored, piece))
        _, take, put = np.intersect1d(have, wanted, assume_unique=True, return_indices=True)
        breaks = np.flatnonzero((np.diff(take) != 1) | (np.diff(put) != 1)) + 1
        for first, end in itertools.pairwise([0, *breaks, len(take)] if len(take) else []):
            source, target = (slice(int(i[first]), int(i[end - 1]) + 1) for i in (take, put))
            yield piece, source, target


class Checkpoint:
    """Reads pieces from what `save` wrote, or from ordinary safetensors.

    `path` is a saved folder, a `.safetensors` file, a `.safetensors.index.json` that lists
    several, or a folder that holds those.
    """

    def __init__(self, path: StrPath) -> None:
        self.path = Path(path)
        self.specs: dict[str, Spec] = {}
        self.metadata: dict[str, Any] = {}
        self._layouts: dict[str, tuple[Axes, ...]] = {}
        self._homes: dict[str, Path] = {}
        self._files: dict[Path, Any] = {}
        self._number = 0
        if (self.path / MANIFEST).is_file():
            self._list_saved(self.path / MANIFEST)
        else:
            for file in self._ordinary_files():
                self._list_ordinary(file)

    def _list_saved(self, path: Path) -> None:
        manifest = _manifest(path)
        with _reading(path):
            self._number, self.metadata = manifest["save"], dict(manifest["metadata"])
            for name, entry in manifest["tensors"].items():
                spec = Spec(tuple(map(int, entry["shape"])), entry["dtype"])
                dims = tuple(tuple(Axis(*map(int, a)) for a in axes) for axes in entry["layout"])
                sound = all(a.size > 0 <= a.stride for axes in dims for a in axes)
                sound &= (
                    spec.dtype in DTYPES and len(dims) == spec.ndim and min((0, *spec.shape)) == 0
                )
                if not (sound and all(map(fits, spec.shape, dims))):
                    raise ValueError(f"the entry of {name}")
                self.specs[name], self._layouts[name] = spec, dims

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
        with _reading(paths[0]):
            names = json.loads(read_text(paths[0]))["weight_map"].values()
            return sorted({paths[0].parent / Path(name).name for name in names})

    def _list_ordinary(self, path: Path) -> None:
        with _reading(path):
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
            self._files[path] = _safetensors().safe_open(path, framework="numpy")
        return self._files[path]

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
        """Device `rank`'s piece, padded with zeros, or the whole tensor. Nothing else is read."""
        shape, dtype = self.check(name, spec)
        layout = layout or Layout.whole(len(shape))
        stored = self._layouts[name]
        piece = np.zeros(layout.local_shape(shape), numpy_dtype(dtype))
        for box in itertools.product(*map(_runs, shape, stored, layout.indices(shape, rank))):
            owner = sum(with_coordinate(0, axes, run[0]) for axes, run in zip(stored, box))
            path = self._homes.get(name) or _rank_file(self.path, self._number, owner)
            take, put = tuple(run[1] for run in box), tuple(run[2] for run in box)
            with _reading(path):
                file = self._open(path)
                found = file.get_slice(name)
                if found.get_shape() != list(map(len, Layout(stored).indices(shape, owner))):
                    raise ParcompError(f"{name} does not match {MANIFEST}; restore both", str(path))
                piece[put] = found[take] if take else file.get_tensor(name)
        return piece

    def export(self, path: StrPath) -> None:
        """Writes one ordinary safetensors file of the whole tensors, for other tools."""
        _write_tensors(path, {name: self.read(name) for name in self.specs})
