"""The attention ops: the one that models hold, and those of its training step."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np

from parcomp.dialects.nn.attention import arrays
from parcomp.dialects.nn.attention.form import Band, Form, kept_rows
from parcomp.dialects.nn.attention.rule import AttentionRule, Scores, log_sum_dtype
from parcomp.dialects.nn.attention.steps import Steps
from parcomp.dialects.nn.base import (
    Fused,
    Gradients,
    Site,
    TensorOp,
    check_same_shape,
    common_dtype,
)
from parcomp.dialects.nn.slicing import sliced
from parcomp.dialects.nn.sources import is_zero
from parcomp.ir.attributes import Value, spec_of
from parcomp.ir.builder import Builder, register
from parcomp.ir.op import require
from parcomp.sharding.layout import Axes, count, is_even
from parcomp.sharding.rule import RESULT, Rule
from parcomp.sharding.spec import ITEMSIZE, Spec

_OPERANDS = ("query", "key", "value")
BACKWARD_SHARE = {"query": 0.5, "key": 1.0, "value": 1.0}
"""A fused backward kernel does five products where the forward one does two."""


def _takes_form(rule: Callable[..., Rule]) -> Callable[..., Rule]:
    """Declares the fields of `Form` as the attributes that the rule's `**attrs` stands for."""
    *own, _ = inspect.signature(rule).parameters.values()
    shared = [
        field.replace(kind=field.KEYWORD_ONLY, annotation=field.annotation.__forward_arg__)
        for field in inspect.signature(Form).parameters.values()
    ]
    rule.__dict__["__signature__"] = inspect.Signature([*own, *shared])
    return rule


def _scores(q: Spec, k: Spec, v: Spec, bias: Spec | None, *more: Spec, **attrs: Any) -> Scores:
    return Scores(q, k, v, [bias, *more] if bias else [], Form(**attrs))


def _exchanged(b: Builder, x: Value, dim: int, axes: Axes) -> Value:
    """A shard with the second half of the opposite one. A second exchange restores it."""
    rows = spec_of(x).shape[dim]
    kept, sent = sliced(b, x, dim, 0, kept_rows(rows)), sliced(b, x, dim, kept_rows(rows), rows)
    got = b.dist_permute(sent, over=axes, to=axes, mirror=True, reason="balancing causal attention")
    return b.concat(kept, got, dim=dim)


class Attention(TensorOp):
    """An op that computes scores. What it reads of the forward pass stands before the query."""

    query_slot: ClassVar[int] = 0
    log_sum_slot: ClassVar[int | None] = None

    @classmethod
    def working_bytes(cls, operands: Sequence[Spec]) -> int:
        """What an engine holds while the op runs on these shards: tiles, and sums in f32."""
        q, k, v = operands[cls.query_slot :][: len(_OPERANDS)]
        wide = ITEMSIZE[log_sum_dtype(q)]
        sums_keys = cls.query_slot > 0 and wide > ITEMSIZE[q.dtype]
        return wide * (q.size + (k.size + v.size if sums_keys else 0))

    @classmethod
    def localize(cls, b: Builder, site: Site, *operands: Value, **attrs: Any) -> Any:
        rule, form, shards = site.signature.rule, Form.of(attrs), list(operands)
        assert isinstance(rule, AttentionRule)
        axes = site.axes(cls.query_slot, -2)
        if not axes or form.band == Band():
            return b.op(cls, *shards, **attrs)
        zigzag = rule.zigzags(axes)
        for slot, dim in rule.query_dims.items():
            if zigzag and slot >= 0:
                shards[slot] = _exchanged(b, shards[slot], dim, axes)
        roles = form.role_names(len(shards) - cls.query_slot - len(_OPERANDS))
        attrs |= {"roles": " ".join([*roles, "shard"]), "shards": count(axes), "zigzag": zigzag}
        made = b.op(cls, *shards, b.dist_offset(over=axes), **attrs)
        results = list(site.signature.results_of(made))
        for slot, dim in rule.query_dims.items():
            if zigzag and slot < 0:
                results[RESULT - slot] = _exchanged(b, results[RESULT - slot], dim, axes)
        return results[0] if len(results) == 1 else tuple(results)


class _FromLogSum(Attention, Fused):
    """A gradient op that replays the weights from the forward op's log-sum-exp."""

    query_slot = 3
    log_sum_slot = 2

    @classmethod
    def localize(cls, b: Builder, site: Site, *operands: Value, **attrs: Any) -> Any:
        """Padding gets weights of zero. Otherwise a large bias could make them infinite."""
        g, y, log_sum, *rest = operands
        for dim, size in enumerate(site.signature.operands[2].shape):
            if not is_even(size, site.axes(2, dim)):
                local = b.positions(spec_of(log_sum).shape, dim, "i64")
                real = b.compare(b.add(local, site.offset(b, 2, dim, "i64")), size, test="lt")
                log_sum = b.select(real, log_sum, math.inf)
        return super().localize(b, site, g, y, log_sum, *rest, **attrs)


@register
class AttentionOp(Attention):
    """`softmax(query @ key^T * scale + bias) @ value` over the last two dims.

    Each leading dim of the key and the value divides the query's, as with grouped heads. Query `i`
    stands at key `i + offset`. If `causal`, it sees no later key. A `window` says how many keys
    before and after that it sees, with -1 for all. A `soft_cap` squashes the scaled products with
    a tanh. `roles` says what each operand after the value is; see [Long context](long-context.md).
    A query that sees no key gives zeros. For training, `decompose` replaces the op by
    `attention_forward`.
    """

    name = "nn.attention"

    @staticmethod
    @_takes_form
    def rule(
        query: Spec, key: Spec, value: Spec, bias: Spec | None = None, *more: Spec, **attrs: Any
    ) -> Rule:
        scores = _scores(query, key, value, bias, *more, **attrs)
        return AttentionRule(scores, scores.operands, scores.result, query.dtype)

    @staticmethod
    def evaluate(*operands: np.ndarray, **attrs: Any) -> np.ndarray:
        return arrays.forward(operands, Form(**attrs))[0]

    @staticmethod
    def vjp(b: Builder, g: Value, y: Value, *operands: Value, **attrs: Any) -> Gradients:
        grads = [b.attention_gradient(g, *operands, of=of, **attrs) for of in _OPERANDS]
        steps, extras = Steps(b, operands, Form(**attrs)), operands[len(_OPERANDS) :]
        if not (biases := steps.extras["bias"]):
            return [*grads, *[None] * len(extras)]
        d_scores = steps.score_gradient(g, steps.softmax()[0])
        return [
            *grads,
            *(steps.bias_gradient(d_scores, x) if x in biases else None for x in extras),
        ]

    @staticmethod
    def decompose(b: Builder, *operands: Value, **attrs: Any) -> Value:
        return Steps(b, operands, Form(**attrs)).forward()[0]


def _with_column(b: Builder, x: Value, column: Value | float) -> Value:
    shape, dtype = spec_of(x)
    thin = (*shape[:-1], 1)
    added = b.shaped(column, thin) if isinstance(column, Value) else b.full(thin, column, dtype)
    return b.concat(x, b.to(added, dtype), dim=len(shape) - 1)


@register
class AttentionForwardOp(Attention, Fused):
    """`attention`, and the log-sum-exp of each query's scores in at least 32 bits."""

    name = "nn.attention_forward"

    @staticmethod
    @_takes_form
    def rule(
        query: Spec, key: Spec, value: Spec, bias: Spec | None = None, *more: Spec, **attrs: Any
    ) -> Rule:
        scores = _scores(query, key, value, bias, *more, **attrs)
        log_sum = scores.result[:-1], log_sum_dtype(query)
        return AttentionRule(
            scores, scores.operands, scores.result, query.dtype, more_results=[log_sum]
        )

    @staticmethod
    def evaluate(*operands: np.ndarray, **attrs: Any) -> tuple[np.ndarray, np.ndarray]:
        return arrays.forward(operands, Form(**attrs))

    @staticmethod
    def vjp(
        b: Builder, gs: Sequence[Value], results: Sequence[Value], *operands: Value, **attrs: Any
    ) -> Gradients:
        (g, d_log_sum), (y, log_sum), (q, k, v, *extras) = gs, results, operands
        *lead, depth = spec_of(v).shape
        if not is_zero(d_log_sum):
            # The backward op subtracts `sum(g * y)` from the weights' gradient, to which that of
            # the log-sum-exp adds. So one more column of `g` and `y` carries it.
            g, y = _with_column(b, g, 1), _with_column(b, y, b.neg(d_log_sum))
            v = _with_column(b, v, 0)
        read = g, y, log_sum, q, k, v, *extras
        d_q, d_k, d_v = b.attention_backward(*read, **attrs)
        d_extras = [
            b.attention_bias_gradient(*read, of=number, **attrs) if role == "bias" else None
            for number, role in enumerate(Form(**attrs).role_names(len(extras)))
        ]
        return d_q, d_k, sliced(b, d_v, len(lead), 0, depth), *d_extras

    @staticmethod
    def decompose(b: Builder, *operands: Value, **attrs: Any) -> tuple[Value, Value]:
        return Steps(b, operands, Form(**attrs)).forward()


@register
class AttentionBackwardOp(_FromLogSum):
    """The gradients of the `query`, the `key` and the `value` of an `attention_forward`.

    `y` and `log_sum` are that op's results, and `g` is the gradient of `y`.
    """

    name = "nn.attention_backward"

    @staticmethod
    @_takes_form
    def rule(
        g: Spec,
        y: Spec,
        log_sum: Spec,
        query: Spec,
        key: Spec,
        value: Spec,
        bias: Spec | None = None,
        *more: Spec,
        **attrs: Any,
    ) -> Rule:
        scores = _scores(query, key, value, bias, *more, **attrs)
        operands = scores.operands
        return AttentionRule(
            scores,
            [*scores.saved(g, y, log_sum, query, value), *operands],
            operands[0],
            query.dtype,
            passes=sum(BACKWARD_SHARE.values()),
            more_results=[(operands[1], query.dtype), (operands[2], query.dtype)],
        )

    @staticmethod
    def evaluate(
        g: np.ndarray, y: np.ndarray, log_sum: np.ndarray, *operands: np.ndarray, **attrs: Any
    ) -> tuple[np.ndarray, ...]:
        return arrays.backward(g, y, log_sum, operands, Form(**attrs))

    @staticmethod
    def decompose(
        b: Builder, g: Value, y: Value, log_sum: Value, *operands: Value, **attrs: Any
    ) -> tuple[Value, ...]:
        steps = Steps(b, operands, Form(**attrs))
        return steps.gradients(g, *steps.replayed(g, y, log_sum))


@register
class AttentionBiasGradientOp(_FromLogSum):
    """The gradient of a bias of an `attention_forward`, from the operands of `attention_backward`.

    `of` counts the operands after the value, from 0.
    """

    name = "nn.attention_bias_gradient"

    @staticmethod
    @_takes_form
    def rule(
        g: Spec,
        y: Spec,
        log_sum: Spec,
        query: Spec,
        key: Spec,
        value: Spec,
        bias: Spec,
        *more: Spec,
        of: int = 0,
        **attrs: Any,
    ) -> Rule:
        scores, extras = _scores(query, key, value, bias, *more, **attrs), (bias, *more)
        is_bias = 0 <= of < len(extras) and scores.form.role_names(len(extras))[of] == "bias"
        require(
            is_bias, f"the attribute 'of' is {of}, but that operand after the value is not a bias"
        )
        operands = [*scores.saved(g, y, log_sum, query, value), *scores.operands]
        result = scores.operands[len(_OPERANDS) + of]
        # Its result may have the queries and yet be a pending sum, which is not exchanged.
        return AttentionRule(scores, operands, result, extras[of].dtype, balances=False)

    @staticmethod
    def evaluate(
        g: np.ndarray,
        y: np.ndarray,
        log_sum: np.ndarray,
        *operands: np.ndarray,
        of: int,
        **attrs: Any,
    ) -> np.ndarray:
        return arrays.bias_gradient(g, y, log_sum, operands, Form(**attrs), of)

    @staticmethod
    def decompose(
        b: Builder, g: Value, y: Value, log_sum: Value, *operands: Value, of: int, **attrs: Any
    ) -> Value:
        steps = Steps(b, operands, Form(**attrs))
        return steps.bias_gradient(steps.replayed(g, y, log_sum)[1], operands[len(_OPERANDS) + of])


@register
class AttentionGradientOp(Attention):
    """The gradient `of` the `query`, `key` or `value` of an `attention`, from the gradient `g`.

    Training steps of release 1 hold this op. `attention_backward` gives all three at once.
    """

    name = "nn.attention_gradient"
    query_slot = 1

    @staticmethod
    @_takes_form
    def rule(
        g: Spec,
        query: Spec,
        key: Spec,
        value: Spec,
        bias: Spec | None = None,
        *more: Spec,
        of: str,
        **attrs: Any,
    ) -> Rule:
        require(of in _OPERANDS, f"the attribute 'of' must be query, key or value, not {of}")
        scores = _scores(query, key, value, bias, *more, **attrs)
        check_same_shape("g", g.shape, (*query.shape[:-1], value.shape[-1]))
        operands, wanted = [scores.result, *scores.operands], scores.operands[_OPERANDS.index(of)]
        dtype = common_dtype(g, query)
        return AttentionRule(scores, operands, wanted, dtype, passes=BACKWARD_SHARE[of])

    @staticmethod
    def evaluate(g: np.ndarray, *operands: np.ndarray, of: str, **attrs: Any) -> np.ndarray:
        form = Form(**attrs)
        grads = arrays.backward(g, *arrays.forward(operands, form), operands, form)
        return grads[_OPERANDS.index(of)]

    @staticmethod
    def decompose(b: Builder, g: Value, *operands: Value, of: str, **attrs: Any) -> Value:
        steps = Steps(b, operands, Form(**attrs))
        weights = steps.softmax()[0]
        return steps.gradients(g, weights, steps.score_gradient(g, weights))[_OPERANDS.index(of)]
