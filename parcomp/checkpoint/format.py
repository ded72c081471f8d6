"""The files of a saved folder: the manifest, and the safetensors files that it points to."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
import numpy as np

from parcomp.errors import ParcompError
from parcomp.ir.attributes import MAX_ELEMENTS, MAX_NDIM
from parcomp.sharding.layout import Axis, Layout, fits
from parcomp.sharding.spec import DTYPES, Spec, numpy_dtype
from parcomp.support.extras import require
from parcomp.support.files import StrPath, atomic_writer, read_text

FORMAT_VERSION = 1
MANIFEST = "checkpoint.json"

_FromZero = Annotated[int, msgspec.Meta(ge=0)]
_FromOne = Annotated[int, msgspec.Meta(ge=1)]


class StoredTensor(msgspec.Struct):
    shape: tuple[_FromZero, ...]
    dtype: str
    dims: tuple[tuple[tuple[_FromOne, _FromZero], ...], ...] = msgspec.field(name="layout")
    """For each dim, the size and the stride of each of its axes."""
    first_rank: _FromZero = 0
    """Where the ranks of the stage that held it begin. The layout counts from there."""

    def __post_init__(self) -> None:
        if self.dtype not in DTYPES:
            raise ValueError(f"the dtype {self.dtype!r} is unknown")
        if len(self.shape) > MAX_NDIM or math.prod(filter(None, self.shape)) > MAX_ELEMENTS:
            raise ValueError(f"a tensor may have {MAX_NDIM} dims and 2^56 elements")
        if len(self.dims) != len(self.shape) or not all(map(fits, self.shape, self.layout.dims)):
            raise ValueError(f"the layout {self.layout} cannot split {self.spec}")

    @property
    def spec(self) -> Spec:
        return Spec(self.shape, self.dtype)

    @property
    def layout(self) -> Layout:
        return Layout(tuple(tuple(Axis(*axis) for axis in axes) for axes in self.dims))


class Header(msgspec.Struct):
    """All that a save needs to know of the checkpoint that it replaces."""

    version: int
    save: _FromZero


class Manifest(Header):
    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]


_Record = TypeVar("_Record", bound=Header)


def description(spec: Spec, layout: Layout, first_rank: int) -> str:
    """What a rank's file says of each tensor of which it has a shard."""
    return f"{spec} as {layout}" + (f" from rank {first_rank}" if first_rank else "")


def safetensors() -> Any:
    numpy_dtype("bf16")  # Teaches NumPy the name by which safetensors asks for it.
    require("safetensors.numpy", "jax")
    return require("safetensors", "jax")


def save_folder(folder: Path, number: int) -> Path:
    return folder / f"save-{number}"


def rank_file(folder: Path, number: int, rank: int) -> Path:
    return save_folder(folder, number) / f"rank-{rank}.safetensors"


def write_tensors(
    path: StrPath, arrays: Mapping[str, np.ndarray], header: dict[str, str] | None = None
) -> None:
    contiguous = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    data = safetensors().numpy.save(contiguous, header)
    with atomic_writer(path) as file:
        file.write(data)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Reports what goes wrong in reading an index or a safetensors file."""
    fix = "restore it from a copy"
    try:
        yield
    except OSError as error:
        cause = "no such file" if isinstance(error, FileNotFoundError) else error
        raise ParcompError(f"cannot read it: {cause}; check the path", str(path)) from None
    except safetensors().SafetensorError as error:
        message = f"this is not a complete safetensors file ({error}); {fix}"
        raise ParcompError(message, str(path)) from None
    except (ValueError, TypeError, RecursionError, msgspec.ValidationError) as error:
        raise ParcompError(f"this is not a checkpoint index ({error}); {fix}", str(path)) from None


def read_manifest(folder: Path, record: type[_Record]) -> _Record:
    path = folder / MANIFEST
    with reading(path):
        # Unlike msgspec's parser, this one reads the NaN that a loss in the metadata may be.
        document = json.loads(read_text(path))
        version = document.get("version") if isinstance(document, dict) else None
        if version not in (None, FORMAT_VERSION):
            message = f"this checkpoint has version {version}, not {FORMAT_VERSION}"
            raise ParcompError(f"{message}; upgrade parcomp", str(path))
        return msgspec.convert(document, record, strict=False)
