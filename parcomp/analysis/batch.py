"""Finding the index that counts the examples of a step."""

from __future__ import annotations

from collections import Counter

from parcomp.analysis.factor_groups import FactorGroups, Index
from parcomp.analysis.graph import Graph


def batch_index(graph: Graph, groups: FactorGroups) -> Index | None:
    """Among the leading dims of the data, the one that runs through the most work."""
    work: Counter[Index] = Counter()
    for (own, signature), times in Counter(zip(groups.of_node, graph.signatures)).items():
        work.update(dict.fromkeys(groups.indices(own), times * (signature.rule.flops or 1)))
    leading = [
        (argument.role == "batch", work[span.index_id], node, span.index_id)
        for node, argument in enumerate(graph.arguments)
        if argument.role in ("data", "batch")
        for group in groups.of_node[node][:1]
        for span in groups.spans(group)[:1]
    ]
    return max(leading)[-1] if leading else None
