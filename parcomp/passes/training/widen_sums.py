"""Sums over devices in f32, for products in bf16."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from parcomp.analysis.graph import Graph
from parcomp.dialects.nn.convolution import ConvOp
from parcomp.dialects.nn.widening import MATRIX_PRODUCTS, in_f32
from parcomp.ir.attributes import Value
from parcomp.ir.builder import Builder
from parcomp.ir.function import Function
from parcomp.ir.op import Body, Signature
from parcomp.ir.rewriting import Rewriter
from parcomp.ir.template import Template, trace
from parcomp.passes.base import Pass
from parcomp.passes.control_flow import InlinePass
from parcomp.passes.training.expansion import expand


@lru_cache(maxsize=1 << 10)
def _rounded_once(product: Signature) -> Template:
    def build(b: Builder, *operands: Value) -> list[Value]:
        wide = in_f32(b, product.kind, operands, product.attrs)
        # A plan may leave a sum pending through a cast, but not through a maximum.
        return [b.to(b.maximum(wide, -math.inf), product.spec.dtype)]

    return trace(product.operands, build)


@dataclass(frozen=True)
class WidenSumsPass(Pass):
    """Lets each product in bf16 give f32, and rounds that only after any sum over devices.

    Parts that are large and nearly cancel then keep their difference. Such a sum sends twice the
    bytes. The parts of a product in f16 are always f32.
    """

    name = "widen-sums"
    keeps_plan = False

    def prerequisites(self) -> Sequence[Pass]:
        return (InlinePass(),)

    def transform(self, function: Function) -> None:
        graph = Graph(function)

        def rewrite(body: Body) -> Rewriter:
            rewriter = Rewriter(body)
            for op in body.ops:
                if (
                    not isinstance(op, (*MATRIX_PRODUCTS, ConvOp))
                    or op.signature.spec.dtype != "bf16"
                ):
                    rewriter.copy(op, rewrite)
                    continue
                node, rewriter.b.location = graph.node_of(op.result), op.location
                # Only the operands keep a pin's layouts, since the sum is no longer left pending.
                pinned = (graph.boundary(node)[0], [None]) if graph.placements[node] else None
                made: list[Any] = expand(
                    rewriter.b,
                    _rounded_once(op.signature),
                    rewriter.operands(op),
                    op.label,
                    op.origin,
                    op.phase,
                    pinned,
                    graph.devices,
                    recompute=op.attribute("recompute", False),
                    chunk=op.attribute("chunk"),
                )
                rewriter.define(op, *made)
            return rewriter

        rewriter = rewrite(function)
        function.replace(rewriter.b, rewriter.outputs)
