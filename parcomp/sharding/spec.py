"""The shape and element type of a tensor."""

from __future__ import annotations

import math
from functools import cache
from typing import Any, NamedTuple

import numpy as np

Dims = tuple[int, ...]
Pairs = tuple[tuple[int, int], ...]
DType = str
"""An element type as MLIR spells it: `f32`, `bf16`, `i32`, `ui8`, `i1`."""

FLOATS = ("f16", "bf16", "f32", "f64")
SIGNED = ("i8", "i16", "i32", "i64")
UNSIGNED = ("ui8", "ui16", "ui32", "ui64")
INTEGERS = SIGNED + UNSIGNED
NUMBERS = FLOATS + INTEGERS
BOOL = "i1"
DTYPES = (*NUMBERS, BOOL)
ITEMSIZE = {dtype: max(int(dtype.lstrip("bfiu")) // 8, 1) for dtype in DTYPES}

_NUMPY_PREFIX = {"f": "float", "bf": "bfloat", "i": "int", "ui": "uint"}
NUMPY_NAMES = {d: f"{_NUMPY_PREFIX[d.rstrip('0123456789')]}{ITEMSIZE[d] * 8}" for d in NUMBERS}
NUMPY_NAMES[BOOL] = "bool"
DTYPE_NAMED = {name: dtype for dtype, name in NUMPY_NAMES.items()}


class Spec(NamedTuple):
    shape: Dims
    dtype: DType

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEMSIZE[self.dtype]

    def __str__(self) -> str:
        return "tensor<" + "".join(f"{size}x" for size in self.shape) + f"{self.dtype}>"


@cache
def numpy_dtype(dtype: DType) -> np.dtype[Any]:
    if dtype == "bf16":
        import ml_dtypes

        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype(NUMPY_NAMES[dtype])


def dtype_of(array: np.ndarray) -> DType:
    return DTYPE_NAMED[array.dtype.name]


def identity(reduce: str, dtype: DType) -> float | int:
    """The element that a reduction (`sum`, `prod`, `max` or `min`) ignores."""
    if reduce in ("sum", "prod"):
        return int(reduce == "prod")
    if dtype in FLOATS:
        return -math.inf if reduce == "max" else math.inf
    if dtype == BOOL:
        return reduce == "min"
    limits = np.iinfo(numpy_dtype(dtype))
    return int(limits.min if reduce == "max" else limits.max)
