"""Grouped products."""

from __future__ import annotations

from typing import Any

from parcomp.engines.torch.spelling import call, python
from parcomp.engines.torch.table.base import entry, held_dtype
from parcomp.ir.op import Signature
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
