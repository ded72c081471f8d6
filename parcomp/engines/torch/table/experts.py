"""Grouped products."""

from __future__ import annotations

from typing import Any

from parcomp.engines.torch.spelling import axes_text, call, python
from parcomp.engines.torch.table.base import Code, entry, held_dtype
from parcomp.ir.op import Signature
from parcomp.sharding.layout import Axes
from parcomp.sharding.spec import DType


@entry("grouped_matmul")
def _grouped_matmul(
    op: Signature, x: str, w: str, ids: str, *, transpose: bool, dtype: DType, **_: Any
) -> str:
    return call("grouped_matmul", x, f"{w}.mT" if transpose else w, ids, held_dtype(dtype))


@entry("grouped_outer")
def _grouped_outer(
    op: Signature, x: str, y: str, ids: str, *, experts: int, dtype: DType, **_: Any
) -> str:
    return call("grouped_outer", x, y, ids, python(experts), held_dtype(dtype))


def _parallel(name: str, over: Axes, *arguments: str, capacity: int) -> Code:
    group = axes_text(over)
    return Code(call(name, f"mesh[{python(group)}]", *arguments, capacity=capacity), over=group)


@entry("dist.grouped_matmul")
def _parallel_matmul(
    op: Signature, x: str, w: str, ids: str, *, over: Axes, capacity: int, **attrs: Any
) -> Code:
    arguments = x, f"{w}.mT" if attrs["transpose"] else w, ids, held_dtype(attrs["dtype"])
    return _parallel("parallel_grouped_matmul", over, *arguments, capacity=capacity)


@entry("dist.grouped_outer")
def _parallel_outer(
    op: Signature, x: str, y: str, ids: str, *, over: Axes, capacity: int, **attrs: Any
) -> Code:
    arguments = x, y, ids, python(attrs["experts"]), held_dtype(attrs["dtype"])
    return _parallel("parallel_grouped_outer", over, *arguments, capacity=capacity)
