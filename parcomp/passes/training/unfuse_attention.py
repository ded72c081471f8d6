"""Replaces attention ops by products and a softmax, which store the scores."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from parcomp.api.options import default_of
from parcomp.dialects.nn.attention import Attention, AttentionForwardOp, AttentionOp, Form
from parcomp.dialects.nn.attention.unfused import unfused_attention
from parcomp.errors import ParcompError
from parcomp.ir.attributes import Value
from parcomp.ir.builder import Builder
from parcomp.ir.function import Function
from parcomp.ir.memory_record import FUSED_ATTENTION
from parcomp.ir.op import Body, Signature
from parcomp.ir.rewriting import Rewriter
from parcomp.ir.template import Template, trace
from parcomp.passes.base import Pass
from parcomp.passes.control_flow import InlinePass
from parcomp.passes.training.expansion import expand

_OPTION = "--no-fused-attention"


@lru_cache(maxsize=1 << 10)
def _unfused(signature: Signature, gives_log_sum: bool) -> Template:
    def build(b: Builder, *operands: Value) -> Sequence[Value]:
        y, log_sum = unfused_attention(b, operands, Form.of(signature.attrs))
        return [y, log_sum] if gives_log_sum else [y]

    return trace(signature.operands, build)


def _rewritten(body: Body) -> Rewriter:
    rewriter = Rewriter(body)
    for op in body.ops:
        if not isinstance(op, Attention):
            rewriter.copy(op, _rewritten)
            continue
        rewriter.b.location = op.location
        made: list[Any] = expand(
            rewriter.b,
            _unfused(op.signature, any(result.uses for result in op.results[1:])),
            rewriter.operands(op),
            op.label,
            op.origin,
            op.phase,
            boundary=None,
            devices=1,
            recompute=op.attribute("recompute", False),
            chunk=op.attribute("chunk"),
        )
        rewriter.define(op, *made)
    return rewriter


@dataclass(frozen=True)
class UnfuseAttentionPass(Pass):
    """Replaces each attention op of a model by two products with one `nn.softmax` between them.

    They are named after the op, as in `attention$3`, and planned one by one. The backward pass
    then reads the stored weights. `--no-fused-attention` adds this pass to a pipeline.
    """

    name = "unfuse-attention"
    keeps_plan = False

    pins: Mapping[str, Any] = default_of("pins")

    @property
    def changes_meaning(self) -> bool:
        return True  # The scores are rounded to the query's dtype.

    def prerequisites(self) -> Sequence[Pass]:
        return (InlinePass(),)

    def _check(self, op: Attention) -> None:
        if not isinstance(op, AttentionOp | AttentionForwardOp):
            raise op.error(
                f"{_OPTION} cannot undo the gradient of fused attention; "
                "give the model in place of its step, or leave the option out"
            )
        if op.attribute("strategy") or op.placement or op.label in self.pins:
            raise op.error(
                f"it is pinned or planned, and {_OPTION} replaces it by other ops; "
                "pin those instead, or leave the option out"
            )

    def transform(self, function: Function) -> None:
        fused = [op for op in function.walk() if isinstance(op, Attention)]
        if fused and function.is_local:
            message = f"this program is lowered already; give {_OPTION} the single-device one"
            raise ParcompError(message, function.place)
        for op in fused:
            self._check(op)
        if fused:
            rewriter = _rewritten(function)
            function.replace(rewriter.b, rewriter.outputs)
        function.set(FUSED_ATTENTION, False)
