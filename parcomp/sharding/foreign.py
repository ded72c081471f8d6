"""The element types of StableHLO that parcomp has no arithmetic for, and how it holds them."""

from __future__ import annotations

import re
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from parcomp.sharding.spec import DTYPES, DType, Spec, numpy_dtype

TOKEN = "!stablehlo.token"

_SMALL_FLOAT = re.compile(r"f([468])(E\dM\d\w*)")
_SMALL_INTEGER = re.compile(r"(u?)i([24])")


class Foreign(NamedTuple):
    """A complex number is two floats, a small float its bits, and a small integer a wider one."""

    numpy: np.dtype[Any]
    parts: tuple[DType, ...]


@cache
def foreign(dtype: str) -> Foreign | None:
    """None for a type that parcomp has, and for one that it cannot hold."""
    import ml_dtypes

    if dtype in ("complex<f32>", "complex<f64>"):
        part = dtype[len("complex<") : -1]
        return Foreign(np.result_type(numpy_dtype(part), np.complex64), (part, part))
    if small := _SMALL_FLOAT.fullmatch(dtype):
        kind = getattr(ml_dtypes, f"float{small[1]}_{small[2].lower()}", None)
        return kind and Foreign(np.dtype(kind), ("ui8",))
    if small := _SMALL_INTEGER.fullmatch(dtype):
        return Foreign(np.dtype(getattr(ml_dtypes, f"{small[1]}int{small[2]}")), (f"{small[1]}i8",))
    return None


def parts_of(spec: Spec) -> tuple[Spec, ...] | None:
    """The tensors that hold a value of this type, if any can. A token needs none."""
    if spec.dtype in DTYPES:
        return (spec,)
    if spec.dtype == TOKEN:
        return ()
    held = foreign(spec.dtype)
    return held and tuple(Spec(spec.shape, part) for part in held.parts)
