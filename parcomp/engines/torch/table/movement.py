"""Ops that move elements within a device."""

from __future__ import annotations

from typing import Any

from parcomp.engines.torch.spelling import (
    WIDE_UNSIGNED,
    call,
)
from parcomp.engines.torch.table.base import (
    Code,
    converted,
    entry,
    kind_of,
    ordered,
)
from parcomp.ir.op import Signature
from parcomp.sharding.spec import Dims


@entry("opaque", "opaque_gradient")
def _opaque(op: Signature, *operands: str, code: str, results: Any, **attrs: Any) -> str:
    text = call(kind_of(op), code, f"[{', '.join(operands)}]", **attrs)
    return text if len(results) > 1 else f"{text}[0]"


@entry("reshape", "flatten", "squeeze")
def _reshape(op: Signature, x: str, **attrs: Any) -> Code:
    return Code(f"{x}.reshape({', '.join(map(str, op.spec.shape)) or ()})", view=True)


@entry("transpose")
def _transpose(op: Signature, x: str, *, perm: Dims) -> Code:
    return Code(f"{x}.permute({', '.join(map(str, perm)) or ()})", view=True)


@entry("broadcast")
def _broadcast(op: Signature, x: str, *, dims: Dims, shape: Dims) -> Code:
    subscript = [":" if d in dims else "None" for d in range(min(dims, default=0), len(shape))]
    thin = f"{x}[{', '.join(subscript)}]" if dims and "None" in subscript else x
    return Code(f"{thin}.expand({shape})", view=True, shared=True)


@entry("slice")
def _slice(op: Signature, x: str, *, start: Dims, stop: Dims, step: Dims) -> Code:
    spans = [
        f"{first or ''}:{'' if end == size else end}{f':{by}' if by > 1 else ''}"
        for size, first, end, by in zip(op.operands[0].shape, start, stop, step or [1] * len(stop))
    ]
    return Code(f"{x}[{', '.join(spans) or '...'}]", view=True)


@entry("concat")
def _concat(op: Signature, *operands: str, dim: int) -> str:
    return f"torch.cat([{', '.join(operands)}], {dim})"


@entry("pad")
def _pad(op: Signature, x: str, fill: str, **attrs: Dims) -> str:
    return call("pad", x, fill, **attrs | {"interior": attrs["interior"] or None})


@entry("reverse")
def _reverse(op: Signature, x: str, *, dims: Dims) -> str:
    return f"{x}.flip({dims})"


def _starts(op: Signature, starts: tuple[str, ...]) -> str:
    """An unsigned start goes through f64, where a huge one stays huge."""
    specs = op.operands[len(op.operands) - len(starts) :]
    texts = (
        f"saturated({converted(x, dtype, 'f64')}, torch.int64)" if dtype in WIDE_UNSIGNED else x
        for x, (_, dtype) in zip(starts, specs)
    )
    return f"[{', '.join(texts)}]"


@entry("dynamic_slice")
def _dynamic_slice(op: Signature, x: str, *starts: str, dims: Dims, sizes: Dims) -> Code:
    text = call("dynamic_slice", x, _starts(op, starts), sizes=dict(zip(dims, sizes)))
    return Code(text, view=not dims)


@entry("dynamic_update")
def _dynamic_update(op: Signature, x: str, update: str, *starts: str, dims: Dims) -> str:
    if not dims:
        return f"{update}.clone()"
    return call("dynamic_update", x, update, _starts(op, starts), dims=dims)


@entry("gather", "scatter")
def _indexed(op: Signature, x: str, *indices: str, **attrs: Any) -> str:
    reduce = attrs.get("reduce", "sum")
    attrs |= {"batch": attrs["batch"] or None, "reduce": None if reduce == "sum" else reduce}
    text = call(kind_of(op), ordered(op, x, reduce), f"[{', '.join(indices)}]", **attrs)
    return ordered(op, text, reduce)
