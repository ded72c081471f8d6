"""Scaled dot-product attention, which stays one op unless it has dropout."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from parcomp.dialects.nn.base import TensorOp, replaced
from parcomp.dialects.nn.views import BroadcastOp
from parcomp.importers.torch.ops.noise import dropped
from parcomp.importers.torch.ops.shapes import repeated
from parcomp.importers.torch.ops.table import AtenBuilder, aten
from parcomp.ir.attributes import Value, spec_of
from parcomp.sharding.spec import BOOL, numpy_dtype

_LARGEST_FOLDED = 1 << 28
"""In elements. A larger mask is not computed just to see whether it is causal."""


@aten("scaled_dot_product_attention")
def attention(
    b: AtenBuilder,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None,
    rate: float,
    causal: bool,
    scale: float | None,
    enable_gqa: bool = True,
) -> Value:
    batch = b.out.shape[:-2]
    q, k, v = (_for_each_head(b, b.typed(x), batch) for x in (query, key, value))
    scale = 1 / math.sqrt(spec_of(q).shape[-1]) if scale is None else scale
    plane = spec_of(q).shape[-2], spec_of(k).shape[-2]
    bias = []
    if mask:
        if (shared := (mask, plane, b.out.ndim, b.out.dtype)) not in b.memo:
            b.memo[shared] = [] if _is_causal(mask, plane) else [_bias(b, mask)]
        bias = b.memo[shared]
        causal = causal or not bias
    if not rate:
        return b.attention(q, k, v, *bias, scale=scale, causal=causal)
    scores = b.mul(b.wide(b.matmul(q, k, transpose_b=True)), scale)
    if bias:
        scores = b.add(scores, b.wide(bias[0]))
    if causal:
        visible = b.compare(b.positions(plane, 1), b.positions(plane, 0), test="le")
        scores = b.select(visible, scores, -math.inf)
    weights = safe_softmax(b, scores, -1) if bias else b.softmax(scores, dim=len(batch) + 1)
    return b.matmul(dropped(b, b.typed(weights), rate), v)


@aten("_scaled_dot_product_flash_attention_for_cpu")
def cpu_attention(
    b: AtenBuilder, q: Value, k: Value, v: Value, rate: float, causal: bool, **options: Any
) -> list[Value | None]:
    return [attention(b, q, k, v, options["attn_mask"], rate, causal, options["scale"]), None]


@aten("_safe_softmax")
def safe_softmax(b: AtenBuilder, x: Value, dim: int, dtype: Any = None) -> Value:
    """Gives zeros where all scores are minus infinity."""
    x, dim = b.wide(x), dim % spec_of(x).ndim
    blind = b.compare(b.reduce_max(x, axes=(dim,), keep_dims=True), -math.inf, test="eq")
    return b.select(blind, 0, b.softmax(b.select(blind, 0, x), dim=dim))


def _for_each_head(b: AtenBuilder, x: Value, batch: tuple[int, ...]) -> Value:
    """In grouped-query attention, a run of query heads shares one head of keys and values."""
    shape = spec_of(x).shape
    if len(shape) > 2 and shape[-3] > 1:
        counts = replaced([1] * len(shape), len(shape) - 3, batch[-1] // shape[-3])
        x = repeated(b, x, counts, each=True)
    return b.expanded(x, batch + shape[-2:])


def _unexpanded(mask: Value) -> Value:
    """Attention broadcasts its bias, so copies of a mask would only take memory."""
    while isinstance(op := mask.owner, BroadcastOp):
        if spec_of(op.inputs[0]).ndim != spec_of(mask).ndim:
            break
        mask = op.inputs[0]
    return mask


def _bias(b: AtenBuilder, mask: Value) -> Value:
    mask = _unexpanded(mask)
    shape, dtype = spec_of(mask)
    bias = b.select(mask, b.typed(0), -math.inf) if dtype == BOOL else b.typed(mask)
    return b.shaped(bias, (1,) * (b.out.ndim - len(shape)) + shape)


def _is_causal(mask: Value, plane: tuple[int, int]) -> bool:
    """Whether the mask is a lower triangle whatever the inputs. Models that see they are being
    traced often spell one out, and it would cost half the arithmetic and the fast kernels."""
    mask = _unexpanded(mask)
    array = _constant_value(mask) if spec_of(mask).shape[-2:] == plane else None
    if array is None:
        return False
    triangle = np.tri(*plane, dtype=bool)
    if array.dtype == bool:
        return bool((array == triangle).all())
    return bool(((array == 0) == triangle).all() and ((array == -np.inf) != triangle).all())


def _constant_value(value: Value) -> np.ndarray | None:
    """None if it depends on an argument."""
    arrays: dict[Value, np.ndarray] = {}
    pending = [value]
    while pending:
        op: Any = pending[-1].owner
        if not isinstance(op, TensorOp) or op.signature.spec.size > _LARGEST_FOLDED:
            return None
        if missing := [operand for operand in op.inputs if operand not in arrays]:
            pending.append(missing[0])
            continue
        with np.errstate(all="ignore"):
            evaluated = type(op).evaluate(*map(arrays.get, op.inputs), **op.signature.attrs)
            arrays[pending.pop()] = np.asarray(evaluated, numpy_dtype(op.signature.spec.dtype))
    return arrays[value]
