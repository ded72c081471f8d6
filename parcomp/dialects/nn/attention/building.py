"""Builds attention from its parts, so that no importer has to spell out `roles`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from parcomp.dialects.nn.attention.form import Form
from parcomp.dialects.nn.attention.steps import for_each_head
from parcomp.dialects.nn.base import widened
from parcomp.ir.attributes import Value, spec_of
from parcomp.ir.builder import Builder
from parcomp.sharding.spec import FLOATS, Dims


class Dropout(NamedTuple):
    """What `nn.dropout` would take if it stood on the weights. The mask is the same."""

    key: Value
    rate: float
    salt: int = 0


def _as_ids(b: Builder, x: Value) -> Value:
    """In a dtype that the op takes. Floats stay as they are, so that it refuses them."""
    dtype = spec_of(x).dtype
    if dtype in FLOATS:
        return x
    return b.to(x, "i64" if dtype in ("i64", "ui32", "ui64") else "i32")


def attend(
    b: Builder,
    query: Value,
    key: Value,
    value: Value,
    *,
    scale: float,
    causal: bool = False,
    window: Dims = (),
    offset: int = 0,
    soft_cap: float = 0.0,
    biases: Sequence[Value] = (),
    masks: Sequence[Value] = (),
    segments: Sequence[tuple[Value, Value]] = (),
    positions: Sequence[tuple[Value, Value]] = (),
    dropout: Dropout | None = None,
    blind: Literal["zero", "mean", "nan"] = "zero",
    **attributes: Any,
) -> Value:
    """`nn.attention`. `attributes`, such as `name`, go on that op.

    Biases, masks and both sides of each pair broadcast to the scores as in NumPy. A pair has the
    integers of the queries, `[..., queries, 1]`, and those of the keys, `[..., 1, keys]`. A query
    sees the keys of its own segment, and those whose position is at most its own.

    `blind` says what a query gives that sees no key: zeros as in PyTorch, the mean of all values
    as when hidden scores are a huge negative number, or NaN as when they are minus infinity.
    """
    *lead, queries, _ = spec_of(query).shape
    named = [*(("bias", x) for x in biases), *(("mask", x) for x in masks)]
    for kind, pairs in (("segment", segments), ("position", positions)):
        for pair in pairs:
            for side, x in zip(("query", "key"), pair):
                named.append((f"{side}_{kind}", _as_ids(b, x)))
    may_be_blind = bool(named)
    if dropout and dropout.rate:
        seeds = b.dropout_seeds(dropout.key, shape=(*lead, queries, 1), salt=dropout.salt)
        named.append(("seeds", seeds))
    extras = []
    for _, x in named:
        shape = spec_of(x).shape
        extras.append(b.shaped(x, (1,) * (len(lead) + 2 - len(shape)) + shape))
    keys = spec_of(key).shape[-2]
    if len(window) == 2:
        # A side that hides nothing would only rule out the fastest kernels.
        reaches = queries - 1 + offset, 0 if causal else keys - 1 - offset
        window = tuple(-1 if size >= reach else size for size, reach in zip(window, reaches))
        window = () if window == (-1, -1) else window
    roles = "" if len(named) == len(biases) else " ".join(role for role, _ in named)
    form = Form(scale, causal, window, offset, soft_cap, dropout.rate if dropout else 0.0, roles)
    attrs = form._asdict() | attributes

    if blind == "zero" or (not may_be_blind and form.band.shows_each_query_a_key(queries, keys)):
        return b.attention(query, key, value, *extras, **attrs)
    y, log_sum = b.attention_forward(query, key, value, *extras, **attrs)
    is_blind = b.reshape(b.compare(log_sum, -math.inf, test="eq"), shape=(*lead, queries, 1))
    if blind == "nan":
        return b.select(is_blind, math.nan, y)
    total = b.reduce_sum(widened(b, value), axes=(len(lead),), keep_dims=True)
    mean = b.to(b.div(total, keys), spec_of(y).dtype)
    return b.select(is_blind, for_each_head(b, mean, query), y)
