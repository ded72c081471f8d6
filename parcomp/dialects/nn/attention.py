"""Attention stays one op, so that engines can use kernels that never store the score matrix."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from parcomp.dialects.nn.base import (
    Fused,
    Gradients,
    TensorOp,
    check_same_shape,
    common_dtype,
    summed_to,
    widened,
)
from parcomp.dialects.nn.sources import is_zero
from parcomp.ir.attributes import Value, spec_of
from parcomp.ir.builder import Builder, register
from parcomp.ir.op import require
from parcomp.sharding.rule import Dim, Factor, Rule
from parcomp.sharding.spec import FLOATS, DType, Spec

_OPERANDS = ("query", "key", "value")
# A fused backward kernel does five products where the forward one does two.
BACKWARD_SHARE = {"query": 0.5, "key": 1.0, "value": 1.0}


def _dims(q: Spec, k: Spec, v: Spec, bias: Spec | None, causal: bool) -> tuple[list[Any], Any, int]:
    """The dims of the operands and of the result, and the forward arithmetic."""
    require(
        q.ndim == k.ndim == v.ndim > 1, "query, key and value need equally many dims, 2 or more"
    )
    common_dtype(q, k, v, *([bias] if bias else []), among=FLOATS)
    *batch, queries, width = q.shape
    keys = k.shape[-2]
    check_same_shape("key", k.shape, (*batch, keys, width))
    check_same_shape("value", v.shape, (*batch, keys, v.shape[-1]))
    lead = [Factor(size) for size in batch]
    rows: Dim = queries if causal else Factor(queries, even=True)
    operands = [[*lead, rows, width], [*lead, keys, width], [*lead, keys, v.shape[-1]]]
    if bias:
        scores = (*batch, queries, keys)
        stretches = bias.ndim == q.ndim and all(n in (1, m) for n, m in zip(bias.shape, scores))
        require(stretches, f"the bias {bias} must have the shape {list(scores)}, or 1 in a dim")
        operands.append(
            [d if n == m else 1 for d, n, m in zip([*lead, rows, keys], bias.shape, scores)]
        )
    flops = 2 * math.prod(batch) * queries * keys * (width + v.shape[-1])
    return operands, [*lead, rows, v.shape[-1]], flops // 2 if causal else flops


def _log_sum_dtype(query: Spec) -> DType:
    return "f64" if query.dtype == "f64" else "f32"


def _scores(q: np.ndarray, k: np.ndarray, bias: Any, scale: float, causal: bool) -> np.ndarray:
    scores = q @ k.mT * scale + bias
    if causal:
        return np.where(np.tri(scores.shape[-2], scores.shape[-1]) > 0, scores, -np.inf)
    return scores


def _softmax(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The weights, and each row's log-sum-exp."""
    top = scores.max(-1, keepdims=True, initial=-np.inf)
    weights = np.exp(scores - np.where(top == -np.inf, 0, top))
    total = np.where(top == -np.inf, 1, weights.sum(-1, keepdims=True))
    return weights / total, (top + np.log(total))[..., 0]


def _weights(q: np.ndarray, k: np.ndarray, bias: Any, scale: float, causal: bool) -> np.ndarray:
    return _softmax(_scores(q, k, bias, scale, causal))[0]


def _build_scores(
    b: Builder, q: Value, k: Value, *bias: Value, scale: float, causal: bool
) -> Value:
    scores = b.mul(b.matmul(widened(b, q), widened(b, k), transpose_b=True), scale)
    if bias:
        scores = b.add(scores, widened(b, bias[0]))
    if causal:
        shape = spec_of(scores).shape
        last = len(shape) - 1
        visible = b.compare(b.positions(shape, last), b.positions(shape, last - 1), test="le")
        scores = b.select(visible, scores, -math.inf)
    return scores


def _build_softmax(b: Builder, scores: Value) -> tuple[Value, Value]:
    shape = spec_of(scores).shape
    last = len(shape) - 1
    top = b.reduce_max(scores, axes=(last,), keep_dims=True)
    blind = b.compare(top, -math.inf, test="eq")
    weights = b.exp(b.sub(scores, b.select(blind, 0, top)))
    total = b.select(blind, 1, b.reduce_sum(weights, axes=(last,), keep_dims=True))
    return b.div(weights, total), b.shaped(b.add(top, b.log(total)), shape[:-1])


def _build_weights(b: Builder, q: Value, k: Value, *bias: Value, **attrs: Any) -> Value:
    return _build_softmax(b, _build_scores(b, q, k, *bias, **attrs))[0]


def _as_column(b: Builder, x: Value) -> Value:
    return b.reshape(x, shape=(*spec_of(x).shape, 1))


def _weights_and_score_gradient(
    b: Builder, g: Value, y: Value, log_sum: Value, *operands: Value, **attrs: Any
) -> tuple[Value, Value]:
    """From the results of the forward op, so with no reduction over the keys."""
    q, k, v, *bias = operands
    g, shift = widened(b, g), _as_column(b, log_sum)
    shift = b.select(b.compare(shift, -math.inf, test="eq"), 0, shift)
    weights = b.exp(b.sub(_build_scores(b, q, k, *bias, **attrs), shift))
    level = b.reduce_sum(b.mul(g, widened(b, y)), axes=(spec_of(g).ndim - 1,), keep_dims=True)
    return weights, b.mul(weights, b.sub(b.matmul(g, widened(b, v), transpose_b=True), level))


def _operand_gradients(
    b: Builder, g: Value, q: Value, k: Value, weights: Value, d_scores: Value, scale: float
) -> tuple[Value, ...]:
    d_products = b.mul(d_scores, scale)
    grads = (
        b.matmul(d_products, widened(b, k)),
        b.matmul(d_products, widened(b, q), transpose_a=True),
        b.matmul(weights, widened(b, g), transpose_a=True),
    )
    return tuple(b.to(grad, spec_of(g).dtype) for grad in grads)


def _score_gradient(b: Builder, g: Value, v: Value, weights: Value) -> Value:
    pulled = b.matmul(widened(b, g), widened(b, v), transpose_b=True)
    level = b.reduce_sum(b.mul(pulled, weights), axes=(spec_of(g).ndim - 1,), keep_dims=True)
    return b.mul(weights, b.sub(pulled, level))


@register
class AttentionOp(TensorOp):
    """`softmax(query @ key^T * scale + bias) @ value` over the last two dims.

    The optional `bias` has as many dims as the scores. If `causal`, query `i` sees keys up to `i`.
    A query whose scores are all minus infinity gives zeros. For training, `decompose` replaces
    the op by `attention_forward`.
    """

    name = "nn.attention"

    @staticmethod
    def rule(
        query: Spec,
        key: Spec,
        value: Spec,
        bias: Spec | None = None,
        *,
        scale: float,
        causal: bool = False,
    ) -> Rule:
        operands, result, flops = _dims(query, key, value, bias, causal)
        return Rule(operands, result, query.dtype, flops=flops)

    @staticmethod
    def evaluate(
        q: np.ndarray, k: np.ndarray, v: np.ndarray, bias: Any = 0, **attrs: Any
    ) -> np.ndarray:
        return _weights(q, k, bias, **attrs) @ v

    @staticmethod
    def vjp(b: Builder, g: Value, y: Value, *operands: Value, **attrs: Any) -> Gradients:
        grads = [b.attention_gradient(g, *operands, of=of, **attrs) for of in _OPERANDS]
        q, k, v, *bias = operands
        if bias:
            scores = _score_gradient(b, g, v, _build_weights(b, q, k, *bias, **attrs))
            grads.append(b.to(summed_to(b, scores, bias[0]), spec_of(g).dtype))
        return grads

    @staticmethod
    def decompose(b: Builder, q: Value, k: Value, v: Value, *bias: Value, **attrs: Any) -> Value:
        weights = _build_weights(b, q, k, *bias, **attrs)
        return b.to(b.matmul(weights, widened(b, v)), spec_of(q).dtype)


@register
class AttentionForwardOp(Fused):
    """`attention`, and the log-sum-exp of each query's scores in at least 32 bits."""

    name = "nn.attention_forward"

    @staticmethod
    def rule(
        query: Spec,
        key: Spec,
        value: Spec,
        bias: Spec | None = None,
        *,
        scale: float,
        causal: bool = False,
    ) -> Rule:
        operands, result, flops = _dims(query, key, value, bias, causal)
        log_sum = result[:-1], _log_sum_dtype(query)
        return Rule(operands, result, query.dtype, flops=flops, more_results=[log_sum])

    @staticmethod
    def evaluate(
        q: np.ndarray, k: np.ndarray, v: np.ndarray, bias: Any = 0, **attrs: Any
    ) -> tuple[np.ndarray, np.ndarray]:
        weights, log_sum = _softmax(_scores(q, k, bias, **attrs))
        return weights @ v, log_sum

    @staticmethod
    def vjp(
        b: Builder, gs: Sequence[Value], results: Sequence[Value], *operands: Value, **attrs: Any
    ) -> Gradients:
        (g, d_log_sum), (q, k, _, *bias) = gs, operands
        weights, d_scores = _weights_and_score_gradient(b, g, *results, *operands, **attrs)
        if is_zero(d_log_sum):
            grads = b.attention_backward(g, *results, *operands, **attrs)
        else:
            # No fused kernel takes a gradient for the log-sum-exp.
            d_scores = b.add(d_scores, b.mul(weights, _as_column(b, d_log_sum)))
            grads = _operand_gradients(b, g, q, k, weights, d_scores, attrs["scale"])
        return *grads, *(b.to(summed_to(b, d_scores, x), spec_of(g).dtype) for x in bias)

    @staticmethod
    def decompose(
        b: Builder, q: Value, k: Value, v: Value, *bias: Value, **attrs: Any
    ) -> tuple[Value, Value]:
        weights, log_sum = _build_softmax(b, _build_scores(b, q, k, *bias, **attrs))
        return b.to(b.matmul(weights, widened(b, v)), spec_of(q).dtype), log_sum


@register
class AttentionBackwardOp(Fused):
    """The gradients of the `query`, the `key` and the `value` of an `attention_forward`.

    `y` and `log_sum` are that op's results, and `g` is the gradient of `y`.
    """

    name = "nn.attention_backward"

    @staticmethod
    def rule(
        g: Spec,
        y: Spec,
        log_sum: Spec,
        query: Spec,
        key: Spec,
        value: Spec,
        bias: Spec | None = None,
        *,
        scale: float,
        causal: bool = False,
    ) -> Rule:
        operands, result, flops = _dims(query, key, value, bias, causal)
        for what, spec in (("g", g), ("y", y)):
            check_same_shape(what, spec.shape, (*query.shape[:-1], value.shape[-1]))
        check_same_shape("log_sum", log_sum.shape, query.shape[:-1])
        common_dtype(log_sum, among=(_log_sum_dtype(query),))
        dtype = common_dtype(g, y, query)
        return Rule(
            [result, result, result[:-1], *operands],
            operands[0],
            dtype,
            flops=int(flops * sum(BACKWARD_SHARE.values())),
            more_results=[(operands[1], dtype), (operands[2], dtype)],
        )

    @staticmethod
    def evaluate(
        g: np.ndarray,
        y: np.ndarray,
        log_sum: np.ndarray,
        q: np.ndarray,
        k: np.ndarray,
        v: np.ndarray,
        bias: Any = 0,
        **attrs: Any,
    ) -> tuple[np.ndarray, ...]:
        shift = np.where(log_sum == -np.inf, 0, log_sum)[..., None]
        weights = np.exp(_scores(q, k, bias, **attrs) - shift)
        d_products = weights * (g @ v.mT - (g * y).sum(-1, keepdims=True)) * attrs["scale"]
        return d_products @ k, d_products.mT @ q, weights.mT @ g

    @staticmethod
    def decompose(
        b: Builder, g: Value, y: Value, log_sum: Value, *operands: Value, **attrs: Any
    ) -> tuple[Value, ...]:
        weights, d_scores = _weights_and_score_gradient(b, g, y, log_sum, *operands, **attrs)
        return _operand_gradients(b, g, operands[0], operands[1], weights, d_scores, attrs["scale"])


@register
class AttentionGradientOp(TensorOp):
    """The gradient `of` the `query`, `key` or `value` of an `attention` whose result's is `g`.

    Training steps of release 1 hold this op. `attention_backward` gives all three at once.
    """

    name = "nn.attention_gradient"

    @staticmethod
    def rule(
        g: Spec,
        query: Spec,
        key: Spec,
        value: Spec,
        bias: Spec | None = None,
        *,
        of: str,
        scale: float,
        causal: bool = False,
    ) -> Rule:
        require(of in _OPERANDS, f"of must be query, key or value, not {of}")
        operands, result, flops = _dims(query, key, value, bias, causal)
        check_same_shape("g", g.shape, (*query.shape[:-1], value.shape[-1]))
        wanted, share = operands[_OPERANDS.index(of)], BACKWARD_SHARE[of]
        return Rule([result, *operands], wanted, common_dtype(g, query), flops=int(flops * share))

    @staticmethod
    def evaluate(
        g: np.ndarray,
        q: np.ndarray,
        k: np.ndarray,
        v: np.ndarray,
        bias: Any = 0,
        *,
        of: str,
        **attrs: Any,
    ) -> np.ndarray:
        weights = _weights(q, k, bias, **attrs)
        if of == "value":
            return weights.mT @ g
        pulled = g @ v.mT
        scores = weights * (pulled - (pulled * weights).sum(-1, keepdims=True)) * attrs["scale"]
        return scores @ k if of == "query" else scores.mT @ q

    @staticmethod
    def decompose(
        b: Builder, g: Value, q: Value, k: Value, v: Value, *bias: Value, of: str, **attrs: Any
    ) -> Value:
        left, right = _build_weights(b, q, k, *bias, **attrs), g
        if of != "value":
            left = b.mul(_score_gradient(b, g, v, left), attrs["scale"])
            right = k if of == "query" else q
        return b.to(b.matmul(left, widened(b, right), transpose_a=of != "query"), spec_of(g).dtype)
