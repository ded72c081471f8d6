"""The loss over a large vocabulary, and its gradient, in a loop over parts of the tokens."""

from __future__ import annotations

from typing import NamedTuple

from parcomp.analysis.batch import batch_indices
from parcomp.analysis.factor_groups import FactorGroups, Span, factor_groups
from parcomp.analysis.graph import Graph
from parcomp.analysis.split_in_time import CoupledLoop, TimeSplit
from parcomp.errors import ParcompError
from parcomp.ir.function import Function
from parcomp.ir.memory_record import LOSS_PARTS
from parcomp.passes.memory.looping import run_in_loops

_LEAST_WIDENING = 2
"""The logits must be this much larger than what they are made from, or parts would save little."""


class Head(NamedTuple):
    """The ops from the last product of the forward pass to the gradients of its operands."""

    graph: Graph
    groups: FactorGroups
    nodes: set[int]
    tokens: Span
    """What the parts divide: the sequence if there is one, which leaves the batch to others."""
    logits_bytes: int
    """Those of the logits at the greatest width at which they are held."""

    @property
    def token_count(self) -> int:
        return self.tokens.end // self.tokens.start


def find_head(graph: Graph, groups: FactorGroups) -> Head | None:
    products = [
        node
        for node in graph.computed
        if graph.signatures[node].rule.flops and graph.phases[node] == "forward"
    ]
    if not products or graph.trips[products[-1]] > 1 or "backward" not in graph.phases:
        return None
    logits, batch = products[-1], batch_indices(graph, groups)
    rule, size = graph.signatures[logits].rule, graph.spec(logits).size
    for slot, operand in enumerate(graph.operands[logits]):
        factors = {factor for dim in rule.slots[slot] for _, factor in dim if factor >= 0}
        own = [groups.of_node[logits][factor] for factor in sorted(factors - set(rule.reduced))]
        spans = [span for group in own for span in groups.spans(group)]
        is_activation = any(span.index_id in batch for span in spans) or (not batch and not slot)
        if spans and is_activation and size >= _LEAST_WIDENING * graph.spec(operand).size:
            tokens = max(
                spans, key=lambda span: (span.index_id not in batch, span.end // span.start)
            )
            wide = _as_wide_as(graph, logits)
            widest = max(graph.spec(node).nbytes for node in wide)
            return Head(graph, groups, _region_around(graph, wide), tokens, widest)
    return None


def _as_wide_as(graph: Graph, logits: int) -> set[int]:
    """The logits, and the values of their size that ops join to them."""
    wide, pending, size = set(), [logits], graph.spec(logits).size
    while pending:
        node = pending.pop()
        is_op = node >= graph.first_op and not graph.is_source(node) and not graph.is_port(node)
        if is_op and node not in wide and graph.spec(node).size == size:
            wide.add(node)
            pending += [user for user, _ in graph.uses[node] if not _multiplies(graph, user)]
            if node != logits:
                pending += graph.operands[node]
    return wide


def _multiplies(graph: Graph, node: int) -> bool:
    return graph.signatures[node].rule.flops > 0


def _region_around(graph: Graph, wide: set[int]) -> set[int]:
    """The ops that make or read the wide values, and those that lie between two such ops."""
    ends = wide | {user for node in wide for user, _ in graph.uses[node]}
    after, before = graph.descendants(ends), graph.ancestors(ends)
    return {node for node in graph.computed if after[node] and before[node]}


def split_loss(function: Function, parts: int) -> None:
    if parts == function.setting(LOSS_PARTS, 1):
        return
    graph = Graph(function)
    head = find_head(graph, factor_groups(graph))
    refusal = f"this step has no loss that can run in {parts} parts; plan again"
    if head is None or parts > head.token_count:
        raise ParcompError(refusal, function.place)
    try:
        split = TimeSplit(graph, head.groups, {head.tokens.index_id}, parts, head.nodes)
    except CoupledLoop:
        raise ParcompError(refusal, function.place) from None
    run_in_loops(split, "loss_parts", cuts_batch=False)
    function.set(LOSS_PARTS, parts)
