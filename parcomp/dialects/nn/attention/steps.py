"""Attention as simpler ops, which do store the scores.

They serve second derivatives, and plans of release 1, which name these very steps.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from parcomp.dialects.nn.attention.form import COARSE_LOG_SUM, UNBOUNDED, Form, grouped_shape
from parcomp.dialects.nn.base import summed_to, widened
from parcomp.dialects.nn.dropout import hashed
from parcomp.ir.attributes import Value, spec_of
from parcomp.ir.builder import Builder
from parcomp.sharding.spec import Dims
from parcomp.support.hashing import keep_threshold


def _spread_shapes(x: Dims, query: Dims) -> tuple[Dims, Dims]:
    """The shape of a tensor with the key's heads, before and after it is copied for each group."""
    return grouped_shape(x, query, x), grouped_shape((*query[:-2], *x[-2:]), query, x)


def for_each_head(b: Builder, x: Value, query: Value) -> Value:
    """A tensor with the key's heads, copied for each head of the query."""
    shape, of_query = spec_of(x).shape, spec_of(query).shape
    thin, wide = _spread_shapes(shape, of_query)
    return b.shaped(b.expanded(b.shaped(x, thin), wide), (*of_query[:-2], *shape[-2:]))


class Steps:
    def __init__(self, b: Builder, operands: Sequence[Value], form: Form) -> None:
        self.b, self.form = b, form
        self.q, self.k, self.v, *others = operands
        self.extras, self.dtype = form.by_role(others), spec_of(self.q).dtype
        self.shape = (*spec_of(self.q).shape[:-1], spec_of(self.k).shape[-2])
        self.last = len(self.shape) - 1

    def _spread(self, x: Value) -> Value:
        return for_each_head(self.b, widened(self.b, x), self.q)

    def _summed_over_groups(self, grad: Value, x: Value) -> Value:
        b, shape = self.b, spec_of(x).shape
        thin, wide = _spread_shapes(shape, spec_of(self.q).shape)
        if axes := tuple(d for d, size in enumerate(thin) if size != wide[d]):
            return b.shaped(b.reduce_sum(b.shaped(grad, wide), axes=axes), shape)
        return grad

    def _query_positions(self, shift: int) -> Value:
        b, rows = self.b, self.b.positions(self.shape, self.last - 1)
        positions = rows
        for shard in self.extras["shard"]:
            for run in self.form.runs(self.shape[-2]):
                moved = b.add(rows, b.add(b.mul(shard, run.step), run.base - run.start))
                positions = b.select(b.compare(rows, run.start, test="ge"), moved, positions)
        return b.add(positions, shift) if shift else positions

    def _masks(self) -> Iterator[Value]:
        b, extras = self.b, self.extras
        for edge, test in zip(self.form.band, ("ge", "le")):
            if abs(edge) < UNBOUNDED:
                keys = b.positions(self.shape, self.last)
                yield b.compare(keys, self._query_positions(edge), test=test)
        yield from extras["mask"]
        for kind, test in (("segment", "eq"), ("position", "le")):
            for pair in zip(extras[f"key_{kind}"], extras[f"query_{kind}"]):
                dtype = max(spec_of(x).dtype for x in pair)
                yield b.compare(*(b.to(x, dtype) for x in pair), test=test)

    def _products(self) -> Value:
        b, cap = self.b, self.form.soft_cap
        products = b.matmul(widened(b, self.q), self._spread(self.k), transpose_b=True)
        products = b.mul(products, self.form.scale)
        return b.mul(b.tanh(b.div(products, cap)), cap) if cap else products

    def _scores(self) -> Value:
        b, scores = self.b, self._products()
        for bias in self.extras["bias"]:
            scores = b.add(scores, b.to(bias, spec_of(scores).dtype))
        for visible in self._masks():
            scores = b.select(visible, scores, -math.inf)
        return scores

    def _dropped(self, x: Value) -> Value:
        b, rate = self.b, self.form.dropout
        if not rate:
            return x
        bits = hashed(b, self.extras["seeds"][0], b.positions(self.shape, self.last, "ui32"))
        kept = b.compare(bits, keep_threshold(rate), test="ge")
        return b.select(kept, b.mul(x, 1 / (1 - rate)), 0)

    def softmax(self) -> tuple[Value, Value]:
        """The weights, and each row's log-sum-exp."""
        b, scores = self.b, self._scores()
        top = b.reduce_max(scores, axes=(self.last,), keep_dims=True)
        blind = b.compare(top, -math.inf, test="eq")
        weights = b.exp(b.sub(scores, b.select(blind, 0, top)))
        total = b.select(blind, 1, b.reduce_sum(weights, axes=(self.last,), keep_dims=True))
        return b.div(weights, total), b.shaped(b.add(top, b.log(total)), self.shape[:-1])

    def forward(self) -> tuple[Value, Value]:
        b, (weights, log_sum) = self.b, self.softmax()
        return b.to(b.matmul(self._dropped(weights), self._spread(self.v)), self.dtype), log_sum

    def _pulled(self, g: Value) -> Value:
        """The gradient of the weights."""
        b = self.b
        return self._dropped(b.matmul(widened(b, g), self._spread(self.v), transpose_b=True))

    def score_gradient(self, g: Value, weights: Value) -> Value:
        b, pulled = self.b, self._pulled(g)
        level = b.reduce_sum(b.mul(pulled, weights), axes=(self.last,), keep_dims=True)
        return b.mul(weights, b.sub(pulled, level))

    def replayed(self, g: Value, y: Value, log_sum: Value) -> tuple[Value, Value]:
        """The weights and the gradient of the scores, from the forward op's results."""
        b = self.b
        shift = b.reshape(log_sum, shape=(*self.shape[:-1], 1))
        shift = b.select(b.compare(shift, -math.inf, test="eq"), 0, shift)
        weights = b.exp(b.sub(self._scores(), shift))
        if self.extras["bias"]:
            total = b.reduce_sum(weights, axes=(self.last,), keep_dims=True)
            is_coarse = b.compare(b.abs(shift), COARSE_LOG_SUM, test="gt")
            is_coarse = b.bit_and(is_coarse, b.compare(total, 0, test="gt"))
            weights = b.div(weights, b.select(is_coarse, total, 1))
        level = b.reduce_sum(b.mul(widened(b, g), widened(b, y)), axes=(self.last,), keep_dims=True)
        return weights, b.mul(weights, b.sub(self._pulled(g), level))

    def gradients(self, g: Value, weights: Value, d_scores: Value) -> tuple[Value, ...]:
        """Those of the query, the key and the value."""
        b, cap = self.b, self.form.soft_cap
        d_products = b.mul(d_scores, self.form.scale)
        if cap:
            squashed = b.div(self._products(), cap)
            d_products = b.mul(d_products, b.sub(1, b.mul(squashed, squashed)))
        d_k = b.matmul(d_products, widened(b, self.q), transpose_a=True)
        d_v = b.matmul(self._dropped(weights), widened(b, g), transpose_a=True)
        grads = (
            b.matmul(d_products, self._spread(self.k)),
            self._summed_over_groups(d_k, self.k),
            self._summed_over_groups(d_v, self.v),
        )
        return tuple(b.to(grad, self.dtype) for grad in grads)

    def bias_gradient(self, d_scores: Value, bias: Value) -> Value:
        return self.b.to(summed_to(self.b, d_scores, bias), spec_of(bias).dtype)
