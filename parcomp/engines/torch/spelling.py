"""How dtypes, numbers, axes and names are written in an emitted module."""

from __future__ import annotations

import builtins
import keyword
import math
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from parcomp.ir.op import Signature
from parcomp.sharding.layout import Axes
from parcomp.sharding.spec import FLOATS, ITEMSIZE, NUMPY_NAMES, DType, numpy_dtype

WIDE_UNSIGNED = ("ui16", "ui32", "ui64")
"""Torch has few kernels for these, so a program holds them as signed integers."""
_WIDTH = 100


def carrier(dtype: DType) -> DType:
    return dtype[1:] if dtype in WIDE_UNSIGNED else dtype


def torch_dtype(dtype: DType) -> str:
    return f"torch.{NUMPY_NAMES[dtype]}"


def axes_text(axes: Axes) -> str:
    return " ".join(map(str, axes))


def offset_text(over: Axes, step: int) -> str:
    return f"coordinate(mesh.rank, {python(axes_text(over))}) * {step}"


def python(value: Any) -> str:
    """A plain value as source code."""
    if isinstance(value, float) and not math.isfinite(value):
        return "math.nan" if math.isnan(value) else "math.inf" if value > 0 else "-math.inf"
    if isinstance(value, tuple | list):
        items = ", ".join(map(python, value))
        return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
    text = ascii(value)
    return f'"{text[1:-1]}"' if isinstance(value, str) and '"' not in value else text


def elements(constant: Signature) -> list[Any]:
    """A constant's stored elements, each with no more digits than its dtype needs."""
    dtype = carrier(constant.spec.dtype)
    array = np.frombuffer(constant.attrs["value"], numpy_dtype(dtype))
    if dtype == "f32":
        # Torch refuses a number above the greatest f32, even if it would round to that.
        return [float(str(x)) if abs(x) < 1e38 else float(x) for x in array]
    return (array.astype(np.float64) if dtype in FLOATS else array).tolist()


def splat(op: Signature) -> Any:
    """The number that all elements of a constant are; None for any other op."""
    single = op.kind.name == "nn.constant" and len(op.attrs["value"]) == ITEMSIZE[op.spec.dtype]
    return elements(op)[0] if single else None


def call(function: str, *operands: str, **options: Any) -> str:
    """A call that leaves out the options that are None."""
    named = (f"{key}={python(value)}" for key, value in options.items() if value is not None)
    return f"{function}({', '.join([*operands, *named])})"


def listed(
    opening: str, items: Iterable[str], closing: str, each_a_line: bool = False, depth: int = 1
) -> str:
    """Lines that still fit once they are indented `depth` times."""
    items, width = list(items), _WIDTH - 4 * depth
    if len(line := opening + ", ".join(items) + closing) <= width:
        return line
    rows = [""]
    for item in items:
        if rows[-1] and (each_a_line or len(rows[-1] + item) > width - 6):
            rows.append("")
        rows[-1] += f" {item},"
    return "\n".join([opening, *(f"   {row}" for row in rows), closing])


class Names:
    """Hands out identifiers that resemble the user's names and differ from each other."""

    def __init__(self, reserved: Iterable[str]) -> None:
        self._uses = dict.fromkeys((*reserved, *keyword.kwlist, *dir(builtins)), 0)

    def fresh(self, hint: str) -> str:
        stem = re.sub(r"[^a-z0-9]+", "_", hint.lower())[-48:].strip("_")
        name = stem = stem if stem[:1].isalpha() else f"v{stem}"
        while name in self._uses:
            self._uses[stem] += 1
            name = f"{stem}_{self._uses[stem]}"
        self._uses[name] = 0
        return name
