"""Products, windows and other ops that combine elements."""

from __future__ import annotations

import math
import string
from collections.abc import Callable
from typing import Any

from parcomp.dialects.nn.windows import Window, windows
from parcomp.engines.torch.spelling import (
    call,
    python,
)
from parcomp.engines.torch.table.base import (
    Code,
    converted,
    entry,
    kind_of,
    ordered,
)
from parcomp.ir.op import Signature
from parcomp.sharding.spec import FLOATS, INTEGERS, Dims, Pairs, Spec


def _product(op: Signature, x: str, y: str, spell: Callable[[str, str], str]) -> str:
    source, dtype = op.operands[0].dtype, op.spec.dtype
    if dtype in INTEGERS:
        # GPUs have no integer products in torch.
        x, y = (f"{converted(side, source, dtype)}.cpu()" for side in (x, y))
        return f"({spell(x, y)}).to(mesh.device)"
    inner = dtype if dtype in (source, "f32", "f64") else "f64" if source == "f64" else "f32"
    text = spell(converted(x, source, inner), converted(y, source, inner))
    return text if inner == dtype else converted(f"({text})", inner, dtype)


@entry("matmul")
def _matmul(op: Signature, x: str, y: str, *, transpose_a: bool, transpose_b: bool) -> str:
    left, right = (
        ".mT" * (flip and spec.ndim > 1)
        for flip, spec in zip((transpose_a, transpose_b), op.operands)
    )
    return _product(op, x, y, lambda x, y: f"{x}{left} @ {y}{right}")


def _matrix(x: str, spec: Spec, rows: list[int], columns: list[int]) -> str:
    """`x` with some dims joined as rows and the others as columns."""
    dims = list(range(spec.ndim))
    if rows + columns != dims and columns + rows == dims:
        return f"{_matrix(x, spec, columns, rows)}.mT"
    if rows + columns != dims:
        x = f"{x}.permute({python(rows + columns)})"
    sizes = (math.prod(spec.shape[d] for d in side) for side in (rows, columns))
    return x if len(rows) == len(columns) == 1 else call(f"{x}.reshape", *map(str, sizes))


def as_matrices(op: Signature, x: str, y: str, contract: Pairs) -> tuple[str, str]:
    """The operands of a contraction without batch dims, as those of one matrix product."""
    left, right = op.operands
    inner_x, inner_y = [i for i, _ in contract], [j for _, j in contract]
    rows = [d for d in range(left.ndim) if d not in inner_x]
    columns = [d for d in range(right.ndim) if d not in inner_y]
    return _matrix(x, left, rows, inner_x), _matrix(y, right, inner_y, columns)


def _plain_dot(op: Signature, x: str, y: str, contract: Pairs) -> str:
    x, y = as_matrices(op, x, y, contract)
    if op.operands[0].dtype in ("f16", "bf16") and op.spec.dtype == "f32":
        text = call("product_in_f32", x, y)
    else:
        text = _product(op, x, y, lambda x, y: f"{x} @ {y}")
    is_matrix = all(spec.ndim == len(contract) + 1 for spec in op.operands)
    return text if is_matrix else f"({text}).view({python(op.spec.shape)})"


@entry("dot")
def _dot(op: Signature, x: str, y: str, *, batch: Pairs, contract: Pairs, **_: Any) -> str:
    if not batch:
        return _plain_dot(op, x, y, contract)
    left, right = (spec.ndim for spec in op.operands)
    xs, ys = list(string.ascii_letters[:left]), list(string.ascii_letters[left : left + right])
    for i, j in batch + contract:
        ys[j] = xs[i]
    out = [xs[i] for i, _ in batch] + [c for c in xs + ys if (c in xs) != (c in ys)]
    formula = "{},{}->{}".format(*map("".join, (xs, ys, out)))
    return _product(op, x, y, lambda x, y: f'torch.einsum("{formula}", {x}, {y}).to({x}.dtype)')


def _slide(slides: list[Window]) -> str:
    columns = zip(*((w.stride, (w.low, w.high), w.dilation, w.spread) for w in slides))
    lists = dict(zip(("strides", "padding", "dilation", "spread"), columns)) if slides else {}
    return call("Slide", **lists) if lists else "Slide((), (), (), ())"


@entry("conv")
def _conv(op: Signature, x: str, w: str, *, groups: int, precision: str, **attrs: Any) -> str:
    image, kernel = op.operands
    slides = windows(image.shape[2:], kernel.shape[2:], **attrs)
    name, options = "conv", dict[str, Any](groups=groups if groups > 1 else None)
    if image.dtype not in FLOATS or not 1 <= len(slides) <= 3:
        name = "conv_by_windows"
    elif math.prod(kernel.shape[2:]) > 4 * math.prod(op.spec.shape[2:]):
        name, options["steps"] = "conv_weight_gradient", op.spec.shape[2:]
    elif any(slide.spread > 1 for slide in slides):
        name = "conv_transposed"
    return call(name, x, w, _slide(slides), **options)


def _pools(op: Signature, reduce: str, slides: list[Window]) -> bool:
    """Whether torch's pooling kernel can serve."""
    still = all(w[1:] == (1, 1, 0, 0, 1, 1) for w in slides[:-2])
    plain = all(w.spread == 1 for w in slides)
    return reduce == "max" and op.spec.dtype in FLOATS and len(slides) in (3, 4) and still and plain


@entry("reduce_window", "window_gradient")
def _window(op: Signature, x: str, *g: str, reduce: str, window: Dims, **attrs: Any) -> str:
    slides = windows(op.operands[0].shape, window, **attrs)
    if _pools(op, reduce, slides):
        name = "max_pool_gradient" if g else "max_pool"
        return call(name, x, *g, python(window[-2:]), _slide(slides[-2:]))
    operands = ordered(op, x, reduce), *g, python(reduce), python(window), _slide(slides)
    return call(kind_of(op), *operands) if g else ordered(op, call(kind_of(op), *operands), reduce)


@entry("reduce_sum", "reduce_prod", "reduce_max", "reduce_min")
def _reduce(op: Signature, x: str, *, axes: Dims, keep_dims: bool) -> Code | str:
    reduce = kind_of(op).removeprefix("reduce_")
    if not axes:
        return Code(x, view=True)
    if reduce == "prod" or (reduce == "sum" and op.spec.dtype not in FLOATS):
        text = call("reduced", x, python(reduce), python(axes))
        return f"{text}.reshape({op.spec.shape})" if keep_dims else text
    method = f"{ordered(op, x, reduce)}.{'sum' if reduce == 'sum' else 'a' + reduce}"
    dims = python(axes if len(axes) > 1 else axes[0])
    return ordered(op, call(method, dims, keepdim=keep_dims or None), reduce)


@entry("cumulative")
def _cumulative(op: Signature, x: str, **attrs: Any) -> str:
    reduce = attrs["reduce"]
    return ordered(op, call("cumulative", ordered(op, x, reduce), **attrs), reduce)


@entry("argsort")
def _argsort(op: Signature, x: str, **attrs: Any) -> str:
    return call(f"{ordered(op, x)}.argsort", stable=True, **attrs) + ".int()"
