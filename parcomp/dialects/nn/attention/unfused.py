"""Attention as frameworks ran it before fused kernels: two products with a softmax between them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce

from parcomp.dialects.nn.attention.form import Form
from parcomp.dialects.nn.attention.steps import Steps, for_each_head
from parcomp.dialects.nn.base import widened
from parcomp.ir.attributes import Value, spec_of
from parcomp.ir.builder import Builder
from parcomp.sharding.spec import DType


def unfused_attention(b: Builder, operands: Sequence[Value], form: Form) -> tuple[Value, Value]:
    """What `attention_forward` gives. Scores and weights have the query's dtype.

    The log-sum-exp takes ops of its own, which a caller that does not read it should erase.
    """
    return _Unfused(b, operands, form).forward()


class _Unfused(Steps):
    def _score_dtype(self) -> DType:
        """A bias is never narrowed. In f16, adding a mask's least number could overflow."""
        dtypes = {spec_of(bias).dtype for bias in self.extras["bias"]}
        if not dtypes:
            return self.dtype
        dtypes.add(self.dtype)
        return "bf16" if dtypes == {"bf16"} else "f64" if "f64" in dtypes else "f32"

    def _products(self) -> Value:
        b, cap = self.b, self.form.soft_cap
        # The query is smaller than the scores, and products that are not scaled may overflow f16.
        scaled = b.to(b.mul(widened(b, self.q), self.form.scale), self.dtype)
        products = b.matmul(scaled, for_each_head(b, self.k, self.q), transpose_b=True)
        return b.mul(b.tanh(b.div(products, cap)), cap) if cap else products

    def _joint_bias(self, dtype: DType) -> Value | None:
        """All biases and masks as one term, so that a mask costs nothing in the backward pass."""
        b = self.b
        biases = [b.to(bias, dtype) for bias in self.extras["bias"]]
        bias = reduce(b.add, biases) if biases else None
        if masks := list(self._masks()):
            return b.select(reduce(b.bit_and, masks), bias or b.scalar(0, dtype), -math.inf)
        return bias

    def _may_be_blind(self) -> bool:
        """Whether some query may see no key."""
        if any(values for role, values in self.extras.items() if role != "seeds"):
            return True
        queries, keys = self.shape[-2:]
        seen = (self.form.band.keys_of(row, row + 1, keys) for row in (0, queries - 1))
        return any(part.start == part.stop for part in seen)

    def _log_sum(self, scores: Value) -> Value:
        b, along_keys = self.b, {"axes": (self.last,), "keep_dims": True}
        top = widened(b, b.reduce_max(b.stop_gradient(scores), **along_keys))
        total = b.reduce_sum(b.exp(b.sub(widened(b, scores), top)), **along_keys)
        return b.add(top, b.log(total))

    def forward(self) -> tuple[Value, Value]:
        b, dtype, blind = self.b, self._score_dtype(), None
        scores = b.to(self._products(), dtype)
        if bias := self._joint_bias(dtype):
            if self._may_be_blind():
                # The softmax of such a row would be NaN, and so would all gradients.
                top = b.reduce_max(bias, axes=(self.last,), keep_dims=True)
                blind = b.compare(top, -math.inf, test="eq")
                bias = b.select(blind, 0, bias)
            scores = b.add(scores, bias)
        weights = self._dropped(b.to(b.softmax(scores, dim=self.last), self.dtype))
        y, log_sum = b.matmul(weights, for_each_head(b, self.v, self.q)), self._log_sum(scores)
        if blind:
            y, log_sum = b.select(blind, 0, y), b.select(blind, -math.inf, log_sum)
        wide = "f64" if self.dtype == "f64" else "f32"
        return y, b.to(b.shaped(log_sum, self.shape[:-1]), wide)
