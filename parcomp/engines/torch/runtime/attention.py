"""Attention that never stores its scores, nor a mask of their size.

It is cut into tiles, each of which is one call of a fused kernel. A window or a mask that is built
from several operands is spelled out for a block of queries at a time. Where no kernel serves, as
for soft caps and dropout, the tiles are small and plain ops compute them.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from parcomp.dialects.nn.attention.form import (
    COARSE_LOG_SUM,
    TILES_IN_QUERY,
    UNBOUNDED,
    Form,
    grouped_shape,
    kernel_batch_dims,
    kernel_shape,
)
from parcomp.engines.torch.runtime.attention_kernels import (
    attention_kernel,
    fused_backward,
    fused_forward,
)
from parcomp.engines.torch.runtime.kernels import widened
from parcomp.support.hashing import GOLDEN, HASH_ROUNDS, keep_threshold

FEWEST_TILE_ROWS = 64
"""Products of fewer rows waste most of a matrix unit."""
FEWEST_TILE_ELEMENTS = 1 << 16
TILES_IN_BAND = 8
"""A block of queries is at most this part of the band, since it also reads keys beside the band."""


class Tile(NamedTuple):
    rows: slice
    keys: slice
    position: int
    """That of its first query in the whole sequence."""
    causal: bool = False
    """Whether it is a square whose upper triangle the kernel hides."""

    def cut(self, x: Tensor) -> Tensor:
        """Its part of a tensor that broadcasts to the scores."""
        rows = self.rows if x.shape[-2] > 1 else slice(None)
        return x[..., rows, self.keys if x.shape[-1] > 1 else slice(None)]


def is_tame(tensors: list[Tensor], biases: list[Tensor]) -> bool:
    """The kernels drop some NaNs and let in hidden ones. On the CPU, looking first costs no wait.

    It may also say no if a sum overflows.
    """
    if tensors[0].device.type != "cpu":
        return True
    tensors = [*tensors, *(bias.amax().relu() for bias in biases)]
    wide = torch.promote_types(tensors[0].dtype, torch.float32)
    return math.isfinite(sum(float(x.sum(dtype=wide)) for x in tensors))


def kept_by_dropout(seeds: Tensor, keys: Tensor, rate: float) -> Tensor:
    """The last step of dropout's hash. It works on 32 of 64 bits, as torch lacks unsigned ones."""
    bits = (seeds.long() + (keys + 1) * GOLDEN) & 0xFFFFFFFF
    for shift, multiplier in HASH_ROUNDS:
        bits = bits.bitwise_xor_(bits >> shift).mul_(multiplier).bitwise_and_(0xFFFFFFFF)
    return bits >= keep_threshold(rate)


def add_summed(total: Tensor, term: Tensor) -> None:
    total += term.sum_to_size(total.shape)


class TiledAttention:
    """The operands of one op, in which grouped heads are two dims."""

    def __init__(
        self, operands: tuple[Any, ...], form: Form, read: tuple[Tensor, ...] = ()
    ) -> None:
        """`read` are the further tensors in which a NaN rules out the kernels."""
        self.form, self.operands = form, operands
        self.shapes = tuple(operands[0].shape), tuple(operands[1].shape)
        self.q, self.k, self.v = map(self.grouped, operands[:3])
        roles = form.by_role(operands[3:])
        self.shard = sum(map(int, roles.pop("shard")))
        self.extras = {role: list(map(self.grouped, xs)) for role, xs in roles.items()}
        self.queries, self.keys = self.q.shape[-2], self.k.shape[-2]
        self.budget = max(self.q.numel() // TILES_IN_QUERY, FEWEST_TILE_ELEMENTS)
        """The most elements in the scores or in the mask of a tile."""
        self.is_tame = is_tame([*operands[:3], *read], roles["bias"])
        self.batch_dims = kernel_batch_dims(*self.shapes)
        self.masks = [x for role, xs in self.extras.items() for x in xs if role != "seeds"]
        self.kernel = self.usable_kernel()

    def usable_kernel(self) -> str:
        form, (q, k, v) = self.form, self.operands[:3]
        if form.soft_cap or form.dropout or form.scale <= 0:
            return "none"
        if not self.is_tame or self.batch_dims is None:
            return "none"
        # Only the CPU's kernel takes an f32 bias beside 16-bit operands.
        dtypes = (q.dtype, widened(q[..., :0]).dtype) if q.device.type == "cpu" else (q.dtype,)
        if any(bias.dtype not in dtypes for bias in self.extras["bias"]):
            return "none"
        return attention_kernel(q, k, v, bool(self.masks) or form.band.first > -UNBOUNDED)

    def grouped(self, x: Tensor) -> Tensor:
        return x.reshape(grouped_shape(tuple(x.shape), *self.shapes))

    def folded(self, x: Tensor) -> Tensor:
        """A tensor with the heads of the query or of the key, as the kernels take it."""
        return x.reshape(kernel_shape(tuple(x.shape), self.batch_dims or 0))

    def mask_lead(self) -> tuple[int, ...]:
        """The leading dims of the kernel's mask, which has all of the heads or none."""
        lead = torch.broadcast_shapes(*(x.shape[:-2] for x in self.masks), (1,) * (self.q.ndim - 2))
        first = self.batch_dims or 0
        return (
            *lead[:first],
            *(self.q.shape[first:-2] if any(n > 1 for n in lead[first:]) else lead[first:]),
        )

    def distances(self, tile: Tile) -> Tensor:
        """How far each key is after each query."""
        rows, device = tile.rows.stop - tile.rows.start, self.q.device
        keys = torch.arange(tile.keys.start, tile.keys.stop, dtype=torch.int32, device=device)
        return (
            keys - (tile.position + torch.arange(rows, dtype=torch.int32, device=device))[:, None]
        )

    def hidden(self, tile: Tile) -> Iterator[Tensor]:
        """Booleans, any of which hides a score."""
        (first, last), cut, extras = self.form.band, tile.cut, self.extras
        last_position = tile.position + tile.rows.stop - tile.rows.start - 1
        if tile.keys.start - last_position < first:
            yield self.distances(tile) < first
        if tile.keys.stop - 1 - tile.position > last and not tile.causal:
            yield self.distances(tile) > last
        yield from (~cut(mask) for mask in extras["mask"])
        for of_query, of_key in zip(extras["query_segment"], extras["key_segment"]):
            yield cut(of_key) != cut(of_query)
        for of_query, of_key in zip(extras["query_position"], extras["key_position"]):
            yield cut(of_key) > cut(of_query)

    def kernel_mask(self, tile: Tile) -> Tensor | None:
        """All biases and masks as one bias."""
        bias = None
        for term in map(tile.cut, self.extras["bias"]):
            bias = term if bias is None else widened(bias) + term
        for hidden in self.hidden(tile):
            bias = torch.where(hidden, -math.inf, self.q.new_zeros(()) if bias is None else bias)
        if bias is None:
            return None
        if bias.device.type != "cpu":
            bias = bias.to(self.q.dtype)
        return self.folded(bias.expand(*self.mask_lead(), *bias.shape[-2:]))

    def blocks(self, rows: int) -> Iterator[Tile]:
        """Blocks of queries, each with all keys that it may see."""
        for run in self.form.runs(self.queries):
            for start in range(run.start, run.stop, rows):
                stop, position = (
                    min(start + rows, run.stop),
                    run.position(self.shard) + start - run.start,
                )
                keys = self.form.band.keys_of(position, position + stop - start, self.keys)
                yield Tile(
                    slice(start, stop), keys if self.is_tame else slice(0, self.keys), position
                )

    def kernel_tiles(self) -> list[Tile]:
        """As few as the kernel's own causal flag allows, or else blocks with a mask each."""
        (first, last), heads = self.form.band, math.prod(self.mask_lead())
        tiles = [part for block in self.blocks(self.queries) for part in self.triangle(block)]
        shape = torch.broadcast_shapes(*(x.shape for x in self.masks), (1, 1))
        size = heads * shape[-2] * self.keys
        is_given = (
            len(self.masks) == len(self.extras["bias"]) == 1 and size == self.masks[0].numel()
        )
        # Under a huge bias, log-sum-exps are too coarse to weigh two results against each other.
        merges = bool(self.extras["bias"]) and len({tile.rows.start for tile in tiles}) < len(tiles)
        if first > -UNBOUNDED or merges or (self.masks and size > self.budget and not is_given):
            span = min(last - first + 1, self.keys)
            rows = min(self.budget // (heads * span), span // TILES_IN_BAND)
            tiles = list(self.blocks(max(rows, FEWEST_TILE_ROWS)))
        return [tile for tile in tiles if tile.keys.start < tile.keys.stop]

    def triangle(self, block: Tile) -> Iterator[Tile]:
        """Causal queries as the square on the diagonal, and what lies to its left and below it."""
        (start, stop), edge = (
            (block.rows.start, block.rows.stop),
            block.position + self.form.band.last,
        )

        def tile(low: int, high: int, keys: slice, causal: bool = False) -> Tile:
            return Tile(slice(low, high), keys, block.position + low - start, causal)

        low = min(start + max(-edge, 0), stop)
        high = min(max(start + self.keys - edge, low), stop)
        if low < high:
            corner = max(edge, 0)
            yield tile(low, high, slice(corner, corner + high - low), causal=True)
            if corner:
                yield tile(low, high, slice(0, corner))
        if high < stop:
            yield tile(high, stop, slice(0, self.keys))

    def plain_tiles(self) -> Iterator[tuple[slice, list[Tile]]]:
        """Each block of queries with its tiles."""
        area = max(self.budget // math.prod(self.q.shape[:-2]), FEWEST_TILE_ROWS**2)
        rows = min(math.isqrt(area), self.queries)
        for block in self.blocks(rows):
            starts, stop = range(block.keys.start, block.keys.stop, area // rows), block.keys.stop
            keys = (slice(start, min(start + area // rows, stop)) for start in starts)
            yield block.rows, [block._replace(keys=part) for part in keys]

    def products(self, tile: Tile) -> Tensor:
        products = widened(self.q[..., tile.rows, :]) @ widened(self.k[..., tile.keys, :]).mT
        products, cap = products.mul_(self.form.scale), self.form.soft_cap
        return products.div_(cap).tanh_().mul_(cap) if cap else products

    def scores(self, tile: Tile, products: Tensor) -> Tensor:
        """In the place of the products."""
        for bias in self.extras["bias"]:
            products += tile.cut(bias)
        for hidden in self.hidden(tile):
            products.masked_fill_(hidden, -math.inf)
        return products

    def dropped(self, tile: Tile, *tensors: Tensor) -> list[Tensor]:
        if not (rate := self.form.dropout):
            return list(tensors)
        keys = torch.arange(tile.keys.start, tile.keys.stop, device=self.q.device)
        kept = kept_by_dropout(tile.cut(self.extras["seeds"][0]), keys, rate)
        return [torch.where(kept, x * (1 / (1 - rate)), 0) for x in tensors]

    def blind_results(self, q: Tensor) -> tuple[Tensor, Tensor]:
        """The result and the log-sum-exp of queries that see no key."""
        log_sum = widened(q.new_full(q.shape[:-1], -math.inf))
        return q.new_zeros(*q.shape[:-1], self.v.shape[-1]), log_sum

    def plain_forward(self) -> tuple[Tensor, Tensor]:
        y, log_sum = self.blind_results(self.q)
        for rows, tiles in self.plain_tiles():
            top = log_sum[..., rows, None].clone()
            total, mixed = torch.zeros_like(top), widened(y[..., rows, :])
            for tile in tiles:
                scores = self.scores(tile, self.products(tile))
                before, top = top, torch.maximum(top, scores.amax(-1, keepdim=True))
                shift = top.masked_fill(top == -math.inf, 0)
                weights, fade = scores.sub_(shift).exp_(), (before - shift).exp_()
                total = total * fade + weights.sum(-1, keepdim=True)
                values = widened(self.v[..., tile.keys, :])
                mixed = mixed * fade + self.dropped(tile, weights)[0] @ values
            total.masked_fill_(top == -math.inf, 1)
            y[..., rows, :], log_sum[..., rows, None] = mixed / total, top + total.log()
        return y, log_sum

    def kernel_call(self, tile: Tile, q: Tensor, k: Tensor, v: Tensor) -> tuple[Any, ...]:
        qkv = q[:, :, tile.rows], k[:, :, tile.keys], v[:, :, tile.keys]
        return *qkv, self.kernel_mask(tile), tile.causal, self.form.scale

    def is_whole(self, tiles: list[Tile]) -> bool:
        return [tile[:2] for tile in tiles] == [(slice(0, self.queries), slice(0, self.keys))]

    def kernel_forward(self) -> tuple[Tensor, Tensor]:
        qkv, tiles = list(map(self.folded, self.operands[:3])), self.kernel_tiles()
        if self.is_whole(tiles):
            return fused_forward(self.kernel, *self.kernel_call(tiles[0], *qkv))
        (y, log_sum), previous = self.blind_results(qkv[0]), None
        for tile in tiles:
            part, own = fused_forward(self.kernel, *self.kernel_call(tile, *qkv))
            if tile.rows == previous:
                both = torch.logaddexp(log_sum[..., tile.rows], own)
                share = (own - both).exp().nan_to_num(0)[..., None]
                part, own = torch.lerp(widened(y[..., tile.rows, :]), widened(part), share), both
            y[..., tile.rows, :], log_sum[..., tile.rows], previous = part, own, tile.rows
        return y, log_sum

    def score_gradients(
        self, g: Tensor, y: Tensor, log_sum: Tensor
    ) -> Iterator[tuple[Tile, Tensor, Tensor, Tensor | float]]:
        """Each tile with its weights after dropout, its scores' gradient, and their slope."""
        g, y, log_sum = map(self.grouped, (g, y, log_sum[..., None]))
        cap = self.form.soft_cap
        for rows, tiles in self.plain_tiles():
            seed, shift = widened(g[..., rows, :]), log_sum[..., rows, :]
            level, total = (seed * y[..., rows, :]).sum(-1, keepdim=True), None
            if self.has_coarse_rows(shift):
                again = (
                    self.scores(tile, self.products(tile)).sub_(shift).exp_() for tile in tiles
                )
                total = sum((x.sum(-1, keepdim=True) for x in again), torch.zeros_like(shift))
                total = torch.where((shift.abs() > COARSE_LOG_SUM) & (total > 0), total, 1)
            for tile in tiles:
                products = self.products(tile)
                slope = 1 - (products / cap).square_() if cap else 1
                weights = self.scores(tile, products).sub_(shift).exp_()
                if total is not None:
                    weights /= total
                pulled = seed @ widened(self.v[..., tile.keys, :]).mT
                kept, pulled = self.dropped(tile, weights, pulled)
                yield tile, kept, pulled.sub_(level).mul_(weights), slope

    def has_coarse_rows(self, log_sum: Tensor) -> bool:
        """Looking waits for the device, but only attention with a bias has to."""
        if not self.extras["bias"] or log_sum.is_meta:
            return False
        return bool((log_sum.nan_to_num(0, 0, 0).abs() > COARSE_LOG_SUM).any())

    def plain_backward(self, g: Tensor, y: Tensor, log_sum: Tensor) -> list[Tensor]:
        d_q, d_k, d_v = (log_sum.new_zeros(x.shape) for x in (self.q, self.k, self.v))
        seeds = self.grouped(g)
        for tile, weights, d_scores, slope in self.score_gradients(g, y, log_sum):
            rows, keys, d_products = tile.rows, tile.keys, d_scores.mul_(slope * self.form.scale)
            d_q[..., rows, :] += d_products @ widened(self.k[..., keys, :])
            add_summed(d_k[..., keys, :], d_products.mT @ widened(self.q[..., rows, :]))
            add_summed(d_v[..., keys, :], weights.mT @ widened(seeds[..., rows, :]))
        return [d_q, d_k, d_v]

    def kernel_backward(self, g: Tensor, y: Tensor, log_sum: Tensor) -> list[Tensor]:
        g, y, *qkv = map(self.folded, (g, y, *self.operands[:3]))
        log_sum, tiles = log_sum.reshape(g.shape[:-1]), self.kernel_tiles()

        def gradients(tile: Tile) -> list[Tensor]:
            saved = g[:, :, tile.rows], y[:, :, tile.rows], log_sum[:, :, tile.rows]
            return fused_backward(self.kernel, saved, *self.kernel_call(tile, *qkv))

        if self.is_whole(tiles):
            return gradients(tiles[0])
        # A query has at most two terms, and a key may have many.
        sums = [torch.zeros_like(qkv[0]), *(log_sum.new_zeros(x.shape) for x in qkv[1:])]
        for tile in tiles:
            for total, part, term in zip(sums, (tile.rows, tile.keys, tile.keys), gradients(tile)):
                total[:, :, part] += term
        return sums


def attention_forward(*operands: Any, **attrs: Any) -> tuple[Tensor, Tensor]:
    """The result, and the log-sum-exp of each query's scores. `attrs` are those of `Form`."""
    tiled, rows = TiledAttention(operands, Form(**attrs)), operands[0].shape[:-1]
    y, log_sum = tiled.plain_forward() if tiled.kernel == "none" else tiled.kernel_forward()
    return y.reshape(*rows, -1), log_sum.reshape(rows)


def attention(*operands: Any, **attrs: Any) -> Tensor:
    return attention_forward(*operands, **attrs)[0]


def as_shift(log_sum: Tensor) -> Tensor:
    """A query that sees no key has no finite score to shift."""
    return log_sum.masked_fill(log_sum == -math.inf, 0)


def attention_backward(
    g: Tensor, y: Tensor, log_sum: Tensor, *operands: Any, **attrs: Any
) -> tuple[Tensor, ...]:
    """The gradients of the query, the key and the value."""
    tiled, shift = TiledAttention(operands, Form(**attrs), (g, y)), as_shift(log_sum)
    is_plain = tiled.kernel == "none" or tiled.has_coarse_rows(shift)
    grads = tiled.plain_backward(g, y, shift) if is_plain else tiled.kernel_backward(g, y, shift)
    return tuple(grad.reshape(x.shape).to(x.dtype) for grad, x in zip(grads, operands))


def attention_bias_gradient(
    g: Tensor, y: Tensor, log_sum: Tensor, *operands: Any, of: int, **attrs: Any
) -> Tensor:
    tiled, bias = TiledAttention(operands, Form(**attrs), (g, y)), operands[3 + of]
    grad = log_sum.new_zeros(tiled.grouped(bias).shape)
    for tile, _, d_scores, _ in tiled.score_gradients(g, y, as_shift(log_sum)):
        add_summed(tile.cut(grad), d_scores)
    return grad.reshape(bias.shape).to(bias.dtype)


def attention_gradient(g: Tensor, *operands: Any, of: str, **attrs: Any) -> Tensor:
    grads = attention_backward(g, *attention_forward(*operands, **attrs), *operands, **attrs)
    return grads[("query", "key", "value").index(of)]
