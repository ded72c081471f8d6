"""The values that a step compares for equality, as the gradient of a maximum does.

Computing a value again may round it differently, since it may be split or fused differently. If
its maximum stems from the first time, nothing then equals it, and the gradient is lost.
"""

from __future__ import annotations

from collections.abc import Iterator

from parcomp.analysis.graph import Graph
from parcomp.sharding.spec import FLOATS

_SELECTING = frozenset(
    f"nn.{name}"
    for name in (
        *("maximum", "minimum", "relu", "abs", "neg", "select", "cast", "stop_gradient"),
        *("slice", "concat", "pad", "reverse", "gather", "dynamic_slice", "dynamic_update"),
    )
)


def only_selects(graph: Graph, node: int) -> bool:
    """Whether each element of its result is an element of an operand, whatever the placement."""
    signature = graph.signatures[node]
    if signature.rule.view or signature.kind.name in _SELECTING:
        return True
    return signature.attrs.get("reduce", signature.rule.reduce) in ("max", "min")


def compared_values(graph: Graph) -> Iterator[set[int]]:
    """For each test of floats for equality, the nodes of which its operands are selections."""
    for node in graph.computed:
        signature, operands = graph.signatures[node], graph.operands[node]
        if signature.kind.name != "nn.compare" or signature.attrs["test"] not in ("eq", "ne"):
            continue
        if graph.spec(operands[0]).dtype not in FLOATS or any(map(graph.is_source, operands)):
            continue
        reached, pending = set(), list(operands)
        while pending:
            value = pending.pop()
            if value not in reached and graph.spec(value).dtype in FLOATS:
                reached.add(value)
                if only_selects(graph, value):
                    pending += graph.operands[value]
        yield reached
