"""The `dist` ops."""

from __future__ import annotations

from typing import Any

from parcomp.engines.torch.spelling import (
    axes_text,
    call,
    offset_text,
    python,
)
from parcomp.engines.torch.table.base import (
    Code,
    entry,
    held_dtype,
    kind_of,
    ordered,
)
from parcomp.ir.op import Signature
from parcomp.sharding.layout import Axes, Layout, as_set, count
from parcomp.sharding.spec import Dims, DType


def _collective(op: Signature, x: str, over: Axes, **options: Any) -> Code:
    group = axes_text(over)
    return Code(call(kind_of(op), f"mesh[{python(group)}]", x, **options), over=group)


@entry("dist.all_gather", "dist.all_to_all")
def _moving(op: Signature, x: str, **attrs: Any) -> Code:
    return _collective(op, x, **attrs)


@entry("dist.all_reduce", "dist.reduce_scatter")
def _reducing(op: Signature, x: str, *, reduce: str, **attrs: Any) -> Code:
    options: dict[str, Any] = attrs | {"reduce": None if reduce == "sum" else reduce}
    if (sent := ordered(op, x, reduce)) != x:
        code = _collective(op, sent, **options)
        return code._replace(text=f"{code.text}.then(flip_top)")
    code = _collective(op, x, **options)
    if "dim" in attrs:
        return code
    return code._replace(in_place={x: _collective(op, x, **options, overwrite=True).text})


@entry("dist.permute")
def _permute(op: Signature, x: str, *, over: Axes, to: Axes, shift: int, mirror: bool) -> Code:
    return _collective(op, x, over, to=axes_text(to), shift=shift or None, mirror=mirror or None)


@entry("dist.exchange")
def _exchange(op: Signature, x: str, *, whole: Dims, **layouts: tuple[Axes, ...]) -> Code:
    texts = {side: tuple(map(axes_text, dims)) for side, dims in layouts.items()}
    if over := as_set(Layout(layouts["source"]).axes):
        return _collective(op, x, over, whole=whole, **texts)
    split = f"Split({whole}, {x}.dtype, {python(texts['target'])})"
    return Code(f"shard({x}, {split}, mesh.rank).clone()")


@entry("dist.slice")
def _own_part(op: Signature, x: str, *, over: Axes, dim: int) -> Code:
    place = f"coordinate(mesh.rank, {python(axes_text(over))})"
    return Code(f"{x}.chunk({count(over)}, {dim})[{place}]", view=True)


@entry("dist.offset")
def _offset(op: Signature, *, over: Axes, step: int, dtype: DType) -> str:
    offset = offset_text(over, step)
    return f"torch.full((), {offset}, dtype={held_dtype(dtype)}, device=mesh.device)"
