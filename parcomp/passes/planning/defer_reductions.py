"""Lets pending sums pass through linear ops."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from parcomp.analysis.graph import Graph
from parcomp.ir.function import Function
from parcomp.passes.base import Pass
from parcomp.passes.control_flow import InlinePass
from parcomp.sharding.layout import as_set


@dataclass(frozen=True)
class DeferReductionsPass(Pass):
    """Outside the forward pass, keeps a sum pending through the linear ops that alone use it.

    So the gradients of a weight with two uses are added on each device and reduced once.
    """

    name = "defer-reductions"

    def prerequisites(self) -> Sequence[Pass]:
        return (InlinePass(),)

    def transform(self, function: Function) -> None:
        graph = Graph(function)
        outputs = set(graph.outputs)
        for node in graph.computed:
            rule, placement = graph.signatures[node].rule, graph.placements[node]
            if graph.phases[node] == "forward" or not rule.linear or not placement:
                continue
            if graph.op(node).has_body:
                continue  # Both ends of a loop's carry would have to agree.
            for operand, needed in zip(graph.operands[node], graph.layouts(node)):
                given = graph.layout(operand)
                alone = len(graph.uses[operand]) == 1 and operand not in outputs
                # A gradient's reduction must not wait for the update.
                alone &= graph.phases[operand] == graph.phases[node]
                if alone and given.partial and (given.dims, given.reduce) == (needed.dims, "sum"):
                    trial = placement._replace(partial=as_set({*placement.partial, *given.partial}))
                    placement = trial if rule.allows(trial, graph.devices) else placement
            if placement.partial:
                graph.placements[node] = graph.op(node).placement = placement
