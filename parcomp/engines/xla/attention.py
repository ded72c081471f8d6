"""Attention that never stores its scores: a fused kernel where there is one, and loops elsewhere.

The outer loop runs over blocks of queries, and the inner one over those tiles of keys that the
block may see.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from parcomp.dialects.nn.attention import (
    AttentionBackwardOp,
    AttentionBiasGradientOp,
    AttentionGradientOp,
    AttentionOp,
    Form,
)
from parcomp.dialects.nn.attention.form import (
    COARSE_LOG_SUM,
    TILES_IN_QUERY,
    UNBOUNDED,
    grouped_shape,
)
from parcomp.dialects.nn.dropout import hashed_array
from parcomp.engines.xla.fused_attention import fused_attention
from parcomp.engines.xla.ops import reduced, widened
from parcomp.ir.op import Signature
from parcomp.sharding.spec import DTYPE_NAMED
from parcomp.support.hashing import keep_threshold

State = TypeVar("State")

_FEWEST_ROWS = 64
"""Products of fewer rows waste most of a matrix unit."""
_FEWEST_TILES = 4
"""With fewer, the whole scores are small enough, and loops would only take time to compile."""


class _Span(NamedTuple):
    """Rows or keys. The last span overlaps the one before it, so that all have one size."""

    start: Any
    size: int
    fresh: Any = None
    """The first index that no earlier span had, if there is an overlap."""

    @property
    def indices(self) -> Array:
        return self.start + jnp.arange(self.size, dtype=np.int32)


class _Block(NamedTuple):
    rows: _Span
    position: Any
    """That of its first query in the whole sequence."""


def _as_bits(x: Array) -> Array:
    """XLA's CPU backend would widen a whole 16-bit tensor in order to slice it."""
    return x.view(np.uint16) if x.dtype.itemsize == 2 else x


def _cut(x: Array, span: _Span, dim: int = -2) -> Array:
    if x.shape[dim] in (1, span.size):
        return x
    part = lax.dynamic_slice_in_dim(
        _as_bits(x), span.start, span.size, x.ndim + dim, allow_negative_indices=False
    )
    return part.view(x.dtype)


def _put(x: Array, part: Array, span: _Span, dim: int = -2) -> Array:
    if x.shape[dim] in (1, span.size):
        return part.astype(x.dtype)
    return lax.dynamic_update_slice_in_dim(
        _as_bits(x),
        _as_bits(part.astype(x.dtype)),
        span.start,
        x.ndim + dim,
        allow_negative_indices=False,
    ).view(x.dtype)


def _summed_like(term: Array, like: Array) -> Array:
    return term.sum([d for d, n in enumerate(like.shape) if n != term.shape[d]], keepdims=True)


def _added(total: Array, term: Array, span: _Span) -> Array:
    part = _cut(total, span)
    return _put(total, part + _summed_like(term, part), span)


class _Tiled:
    """The operands of one op, in which grouped heads are two dims."""

    def __init__(
        self, operands: Sequence[Array], form: Form, on_cpu: bool, precisions: Sequence[str | None]
    ) -> None:
        self.form, self.operands, self.on_cpu = form, operands, on_cpu
        self.with_keys, self.with_values = (partial(self.product, word) for word in precisions)
        self.q, self.k, self.v, *self.others = map(self.grouped, operands)
        self.extras = form.by_role(self.others)
        (queries, width), self.keys = self.q.shape[-2:], self.k.shape[-2]
        self.runs = form.runs(queries)
        area = max(queries * width // TILES_IN_QUERY, _FEWEST_ROWS**2)
        self.is_small = queries * self.keys < _FEWEST_TILES * area
        side = 1 << (math.isqrt(area).bit_length() - 1)
        self.tile_rows = min(side, *(run.stop - run.start for run in self.runs))
        self.tile_keys = min(side * side // self.tile_rows, self.keys)

    def grouped(self, x: Array) -> Array:
        return x.reshape(grouped_shape(x.shape, self.operands[0].shape, self.operands[1].shape))

    def product(self, precision: str | None, x: Array, y: Array) -> Array:
        """Matrix units take 16-bit factors, as in the fused kernels. A CPU gains nothing by it."""
        x, y = (widened(side) if self.on_cpu else side.astype(self.q.dtype) for side in (x, y))
        total = jnp.promote_types(x.dtype, np.float32)
        return jnp.matmul(x, y, precision=precision, preferred_element_type=total)

    def over_blocks(self, step: Callable[[_Block, State], State], state: State) -> State:
        shard, size = sum(self.extras["shard"]), self.tile_rows
        if self.is_small:
            for run in self.runs:
                state = step(
                    _Block(_Span(run.start, run.stop - run.start), run.position(shard)), state
                )
            return state
        table = np.array(
            [
                (min(fresh, run.stop - size), fresh, run.base - run.start, run.step)
                for run in self.runs
                for fresh in range(run.start, run.stop, size)
            ],
            np.int32,
        )
        overlaps = bool((table[:, 0] != table[:, 1]).any())

        def one_block(state: State, row: Array) -> tuple[State, None]:
            start, fresh, base, stride = row
            rows = _Span(start, size, fresh if overlaps else None)
            return step(_Block(rows, start + base + stride * shard), state), None

        return lax.scan(one_block, state, jnp.asarray(table))[0]

    def over_tiles(
        self, block: _Block, step: Callable[[_Span, State], State], state: State
    ) -> State:
        if self.is_small:
            return step(_Span(0, self.keys), state)
        (first, last), size = self.form.band, self.tile_keys
        low = jnp.clip(block.position + first, 0, self.keys) // size
        high = -(-jnp.clip(block.position + block.rows.size + last, 0, self.keys) // size)

        def one_tile(tile: Array, state: State) -> State:
            start = jnp.minimum(tile * size, self.keys - size)
            return step(_Span(start, size, tile * size if self.keys % size else None), state)

        return lax.fori_loop(low, high, one_tile, state)

    def products(self, block: _Block, keys: _Span) -> Array:
        products = self.with_keys(_cut(self.q, block.rows), _cut(self.k, keys).mT) * self.form.scale
        cap = self.form.soft_cap
        return jnp.tanh(products / cap) * cap if cap else products

    def scores(self, block: _Block, keys: _Span, products: Array) -> Array:
        def cut(x: Array) -> Array:
            return _cut(_cut(x, block.rows), keys, -1)

        (first, last), extras = self.form.band, self.extras
        positions = block.position + jnp.arange(block.rows.size, dtype=np.int32)[:, None]
        masks = list(map(cut, extras["mask"]))
        if first > -UNBOUNDED:
            masks.append(keys.indices >= positions + first)
        if last < UNBOUNDED:
            masks.append(keys.indices <= positions + last)
        if keys.fresh is not None:
            masks.append(keys.indices >= keys.fresh)
        for of_query, of_key in zip(extras["query_segment"], extras["key_segment"]):
            masks.append(cut(of_key) == cut(of_query))
        for of_query, of_key in zip(extras["query_position"], extras["key_position"]):
            masks.append(cut(of_key) <= cut(of_query))
        for bias in extras["bias"]:
            products += cut(bias).astype(products.dtype)
        for visible in masks:
            products = jnp.where(visible, products, -np.inf)
        return products

    def dropped(self, block: _Block, keys: _Span, x: Array) -> Array:
        if not (rate := self.form.dropout):
            return x
        bits = hashed_array(_cut(self.extras["seeds"][0], block.rows), keys.indices)
        return jnp.where(bits >= np.uint32(keep_threshold(rate)), x * (1 / (1 - rate)), 0)

    def forward(self) -> tuple[Array, Array]:
        def one_block(block: _Block, results: tuple[Array, Array]) -> tuple[Array, Array]:
            def one_tile(keys: _Span, state: tuple[Array, ...]) -> tuple[Array, ...]:
                before, total, mixed = state
                scores = self.scores(block, keys, self.products(block, keys))
                top = jnp.maximum(before, reduced(scores, "max", (scores.ndim - 1,))[..., None])
                shift = jnp.where(top == -np.inf, 0, top)
                weights, fade = jnp.exp(scores - shift), jnp.exp(before - shift)
                term = self.with_values(self.dropped(block, keys, weights), _cut(self.v, keys))
                return top, total * fade + weights.sum(-1, keepdims=True), mixed * fade + term

            mixed, total = (widened(jnp.zeros_like(_cut(x, block.rows))) for x in results)
            start: tuple[Array, ...] = total - np.inf, total, mixed
            top, total, mixed = self.over_tiles(block, one_tile, start)
            total = jnp.where(top == -np.inf, 1, total)
            parts = mixed / total, top + jnp.log(total)
            return _put(results[0], parts[0], block.rows), _put(results[1], parts[1], block.rows)

        y, log_sum = (
            jnp.zeros((*self.q.shape[:-1], n), self.q.dtype) for n in (self.v.shape[-1], 1)
        )
        y, log_sum = self.over_blocks(one_block, (y, widened(log_sum)))
        rows = self.operands[0].shape[:-1]
        return y.reshape(*rows, -1), log_sum.reshape(rows)

    def replayer(
        self, block: _Block, g: Array, y: Array, log_sum: Array
    ) -> Callable[[_Span], tuple[Array, Array, Array]]:
        """For a tile, it gives the capped products, the weights, and the scores' gradient."""
        seed, y, shift = (_cut(self.grouped(x), block.rows) for x in (g, y, log_sum[..., None]))
        level = (widened(seed) * widened(y)).sum(-1, keepdims=True)
        shift = jnp.where(shift == -np.inf, 0, shift)
        if block.rows.fresh is not None:
            shift = jnp.where(block.rows.indices[:, None] >= block.rows.fresh, shift, np.inf)

        def weights_of(keys: _Span, products: Array) -> Array:
            return jnp.exp(self.scores(block, keys, products) - shift)

        def add_weights(keys: _Span, total: Array) -> Array:
            return total + weights_of(keys, self.products(block, keys)).sum(-1, keepdims=True)

        divisor: Any = 1
        if self.extras["bias"]:
            is_coarse = jnp.isfinite(shift) & (abs(shift) > COARSE_LOG_SUM)
            total = lax.cond(
                is_coarse.any(),
                lambda zeros: self.over_tiles(block, add_weights, zeros),
                lambda zeros: zeros,
                jnp.zeros_like(shift),
            )
            divisor = jnp.where(is_coarse & (total > 0), total, 1)

        def replay(keys: _Span) -> tuple[Array, Array, Array]:
            products = self.products(block, keys)
            weights = weights_of(keys, products) / divisor
            pulled = self.dropped(block, keys, self.with_values(seed, _cut(self.v, keys).mT))
            return products, weights, weights * (pulled - level)

        return replay

    def backward(self, g: Array, y: Array, log_sum: Array) -> tuple[Array, ...]:
        def one_block(block: _Block, grads: tuple[Array, ...]) -> tuple[Array, ...]:
            replay, cap = self.replayer(block, g, y, log_sum), self.form.soft_cap
            q, seed = _cut(self.q, block.rows), _cut(self.grouped(g), block.rows)

            def one_tile(keys: _Span, sums: tuple[Array, ...]) -> tuple[Array, ...]:
                (products, weights, d_scores), (d_q, d_k, d_v) = replay(keys), sums
                d_products = d_scores * self.form.scale
                if cap:
                    d_products *= 1 - jnp.square(products / cap)
                return (
                    d_q + self.with_keys(d_products, _cut(self.k, keys)),
                    _added(d_k, self.with_keys(d_products.mT, q), keys),
                    _added(
                        d_v, self.with_values(self.dropped(block, keys, weights).mT, seed), keys
                    ),
                )

            d_q, *d_kv = self.over_tiles(block, one_tile, (widened(jnp.zeros_like(q)), *grads[1:]))
            return _added(grads[0], d_q, block.rows), *d_kv

        sums = (widened(jnp.zeros_like(x)) for x in (self.k, self.v))
        grads = self.over_blocks(one_block, (jnp.zeros_like(self.q), *sums))
        return tuple(grad.reshape(x.shape).astype(x.dtype) for grad, x in zip(grads, self.operands))

    def bias_gradient(self, g: Array, y: Array, log_sum: Array, of: int) -> Array:
        def one_block(block: _Block, grad: Array) -> Array:
            replay = self.replayer(block, g, y, log_sum)

            def one_tile(keys: _Span, rows: Array) -> Array:
                part = _cut(rows, keys, -1)
                return _put(rows, part + _summed_like(replay(keys)[2], part), keys, -1)

            return _put(grad, self.over_tiles(block, one_tile, _cut(grad, block.rows)), block.rows)

        grad = self.over_blocks(one_block, jnp.zeros(self.others[of].shape, log_sum.dtype))
        bias = self.operands[3 + of]
        return grad.reshape(bias.shape).astype(bias.dtype)


def attention(
    signature: Signature, arrays: Sequence[Array], platform: str | None, precision: str = ""
) -> Any:
    """The result of any attention op without empty operands, or a tuple of them."""
    kind: Any = signature.kind
    saved, operands = arrays[: kind.query_slot], arrays[kind.query_slot :]
    form, of = Form.of(signature.attrs), signature.attrs.get("of")
    words: list[Any] = precision.split() or [None, None]
    # That is what 16-bit factors get anyway, and a CPU refuses to be told so.
    plain = "{0}_{0}_F32".format(DTYPE_NAMED[operands[0].dtype.name].upper())
    if platform in ("cpu", None) and operands[0].dtype.itemsize == 2:
        words = ["default" if word == plain else word for word in words]
    tiled = _Tiled(operands, form, platform == "cpu", words)
    if kind is AttentionBiasGradientOp:
        return tiled.bias_gradient(*saved, of=of)  # type: ignore[misc,arg-type]
    if set(words) <= {None, "default", "high", "highest", plain}:
        # The kernels multiply 16-bit floats, and Mosaic refuses a higher precision for those.
        with jax.default_matmul_precision(None):
            if fused := fused_attention(operands, form, platform):
                return _results(fused, kind, saved, of)
    return _results(tiled, kind, saved, of)


def _results(kernel: Any, kind: Any, saved: Sequence[Array], of: Any) -> Any:
    if kind is AttentionBackwardOp:
        return kernel.backward(*saved)
    results = kernel.forward()
    if kind is AttentionGradientOp:
        return kernel.backward(saved[0], *results)[("query", "key", "value").index(of)]
    return results[0] if kind is AttentionOp else results
