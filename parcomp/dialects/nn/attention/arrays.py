"""Attention on NumPy arrays, in blocks of queries. A block skips the keys outside its band."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from parcomp.dialects.nn.attention.form import COARSE_LOG_SUM, Form, grouped_shape
from parcomp.dialects.nn.dropout import hashed_array
from parcomp.support.hashing import keep_threshold

_BLOCK_SCORES = 1 << 20
"""A block has about this many scores, and at least one query."""


class _Block:
    """Some queries with the keys that they may see."""

    def __init__(self, form: Form, rows: slice, position: int, keys: int, is_only: bool) -> None:
        self.form, self.rows = form, rows
        stop = position + rows.stop - rows.start
        self.keys = slice(0, keys) if is_only else form.band.keys_of(position, stop, keys)
        self._positions = np.arange(position, stop)[:, None]
        self._key_positions = np.arange(keys)[self.keys]

    def cut(self, x: np.ndarray) -> np.ndarray:
        """Its part of an array that broadcasts to the scores."""
        rows, keys = (
            part if n > 1 else slice(None) for part, n in zip((self.rows, self.keys), x.shape[-2:])
        )
        return x[..., rows, keys]

    def products(self, q: np.ndarray, k: np.ndarray) -> np.ndarray:
        products, cap = q[..., self.rows, :] @ k[..., self.keys, :].mT, self.form.soft_cap
        products *= self.form.scale
        return np.tanh(products / cap) * cap if cap else products

    def scores(self, products: np.ndarray, extras: dict[str, list[np.ndarray]]) -> np.ndarray:
        cut, (first, last) = self.cut, self.form.band
        distance = self._key_positions - self._positions
        visible = (first <= distance) & (distance <= last)
        for mask in extras["mask"]:
            visible = visible & cut(mask)
        for of_query, of_key in zip(extras["query_segment"], extras["key_segment"]):
            visible = visible & (cut(of_key) == cut(of_query))
        for of_query, of_key in zip(extras["query_position"], extras["key_position"]):
            visible = visible & (cut(of_key) <= cut(of_query))
        for bias in extras["bias"]:
            products = products + cut(bias).astype(products.dtype)
        return np.where(visible, products, -np.inf)

    def dropped(self, x: np.ndarray, extras: dict[str, list[np.ndarray]]) -> np.ndarray:
        if not (rate := self.form.dropout):
            return x
        bits = hashed_array(self.cut(extras["seeds"][0]), self._key_positions)
        return np.where(bits >= keep_threshold(rate), x * (1 / (1 - rate)), 0)


class _Operands:
    """The operands, with grouped heads as two dims."""

    def __init__(self, operands: Sequence[np.ndarray], form: Form) -> None:
        self.form, self._shapes = form, (operands[0].shape, operands[1].shape)
        self.q, self.k, self.v, *self.others = map(self.grouped, operands)
        self.extras = form.by_role(self.others)

    def grouped(self, x: np.ndarray) -> np.ndarray:
        return x.reshape(grouped_shape(x.shape, *self._shapes))

    def blocks(self) -> Iterator[_Block]:
        (*batch, queries, _), keys = self.q.shape, self.k.shape[-2]
        size = max(_BLOCK_SCORES // max(math.prod(batch) * keys, 1), 1)
        shard = sum(map(int, self.extras["shard"]))
        for run in self.form.runs(queries):
            for start in range(run.start, run.stop, size):
                rows = slice(start, min(start + size, run.stop))
                position = run.position(shard) + start - run.start
                yield _Block(self.form, rows, position, keys, is_only=size >= queries)

    def score_gradients(
        self, g: np.ndarray, y: np.ndarray, log_sum: np.ndarray
    ) -> Iterator[tuple[_Block, np.ndarray, np.ndarray, np.ndarray]]:
        """Each block with its capped products, its weights, and the gradient of its scores."""
        level = self.grouped((g * y).sum(-1, keepdims=True))
        shift = self.grouped(np.where(log_sum == -np.inf, 0, log_sum)[..., None])
        g = self.grouped(g)
        for block in self.blocks():
            rows, products = block.rows, block.products(self.q, self.k)
            weights = np.exp(block.scores(products, self.extras) - shift[..., rows, :])
            if self.extras["bias"]:
                total = weights.sum(-1, keepdims=True)
                is_coarse = (np.abs(shift[..., rows, :]) > COARSE_LOG_SUM) & (total > 0)
                weights /= np.where(is_coarse, total, 1)
            pulled = block.dropped(g[..., rows, :] @ self.v[..., block.keys, :].mT, self.extras)
            yield block, products, weights, weights * (pulled - level[..., rows, :])


def _add_to(total: np.ndarray, term: np.ndarray) -> None:
    """Sums over the dims in which `total` is broadcast."""
    axes = tuple(d for d, size in enumerate(total.shape) if size != term.shape[d])
    total += term.sum(axes, keepdims=True)


def forward(operands: Sequence[np.ndarray], form: Form) -> tuple[np.ndarray, np.ndarray]:
    """The result, and the log-sum-exp of each query's scores."""
    x, rows, depth = _Operands(operands, form), operands[0].shape[:-1], operands[2].shape[-1]
    y, log_sum = (np.empty((*x.q.shape[:-1], width), x.q.dtype) for width in (depth, 1))
    for block in x.blocks():
        scores = block.scores(block.products(x.q, x.k), x.extras)
        top = scores.max(-1, keepdims=True, initial=-np.inf)
        weights = np.exp(scores - np.where(top == -np.inf, 0, top))
        total = np.where(top == -np.inf, 1, weights.sum(-1, keepdims=True))
        y[..., block.rows, :] = block.dropped(weights / total, x.extras) @ x.v[..., block.keys, :]
        log_sum[..., block.rows, :] = top + np.log(total)
    return y.reshape(*rows, depth), log_sum.reshape(rows)


def backward(
    g: np.ndarray, y: np.ndarray, log_sum: np.ndarray, operands: Sequence[np.ndarray], form: Form
) -> tuple[np.ndarray, ...]:
    """The gradients of the query, the key and the value."""
    x = _Operands(operands, form)
    d_q, d_k, d_v = grads = [np.zeros(each.shape, g.dtype) for each in (x.q, x.k, x.v)]
    for block, products, weights, d_scores in x.score_gradients(g, y, log_sum):
        rows, keys, d_products = block.rows, block.keys, d_scores * form.scale
        if form.soft_cap:
            d_products *= 1 - np.square(products / form.soft_cap)
        d_q[..., rows, :] = d_products @ x.k[..., keys, :]
        _add_to(d_k[..., keys, :], d_products.mT @ x.q[..., rows, :])
        _add_to(d_v[..., keys, :], block.dropped(weights, x.extras).mT @ x.grouped(g)[..., rows, :])
    return tuple(grad.reshape(each.shape) for grad, each in zip(grads, operands))


def bias_gradient(
    g: np.ndarray,
    y: np.ndarray,
    log_sum: np.ndarray,
    operands: Sequence[np.ndarray],
    form: Form,
    of: int,
) -> np.ndarray:
    x = _Operands(operands, form)
    grad = np.zeros(x.others[of].shape, g.dtype)
    for block, _, _, d_scores in x.score_gradients(g, y, log_sum):
        _add_to(block.cut(grad), d_scores)
    return grad.reshape(operands[3 + of].shape)
