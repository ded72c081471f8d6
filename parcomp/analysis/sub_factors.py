"""The sub-factors of every node, each marked as the batch, a dim of the weights, or neither."""

from __future__ import annotations

from collections import Counter, defaultdict
from enum import StrEnum
from functools import cache
from typing import NamedTuple

from parcomp.analysis.batch import batch_indices
from parcomp.analysis.factor_groups import Group, Index, Span, factor_groups
from parcomp.analysis.graph import Graph


class IndexKind(StrEnum):
    BATCH = "batch"
    WEIGHT = "weight"
    """Only arguments without a batch bring it in: heads, hidden units, experts."""
    OTHER = "other"
    """Such as a sequence."""


class SubFactor(NamedTuple):
    """The digits of a factor between two products of its leading digits.

    It does not name its index, so the sub-factors of repeated layers compare equal.
    """

    start: int
    end: int
    kind: IndexKind
    reach: int
    """How many nodes its index runs through. This tells apart two indices of one size."""

    @property
    def size(self) -> int:
        return self.end // self.start


SubFactors = tuple[tuple[SubFactor, ...], ...]
"""For each factor of a node, its sub-factors, major first."""


class SubFactorAnalysis(NamedTuple):
    of_node: list[SubFactors]
    batch_arguments: list[int]
    """The arguments through which the batch runs."""


def single_example(graph: Graph) -> list[int]:
    """In a step without a batch, the arguments that are data, if roles tell them from weights."""
    roles = [argument.role for argument in graph.arguments]
    return [node for node, role in enumerate(roles) if role == "data" and "parameter" in roles]


def analyze_sub_factors(graph: Graph) -> SubFactorAnalysis:
    groups = factor_groups(graph)
    batch = batch_indices(graph, groups)
    # Many nodes have the same groups, so the work is done once for each distinct tuple.
    node_counts = Counter(groups.of_node)
    indices = {own: groups.indices(own) for own in node_counts}
    reach: dict[Index, int] = defaultdict(int)
    for own, nodes in node_counts.items():
        for index in indices[own]:
            reach[index] += nodes

    batch_arguments = []
    in_data: set[Index] = set()
    in_weights: set[Index] = set()
    unbatched = [] if batch else single_example(graph)
    for node, own in enumerate(groups.of_node[: graph.first_op]):
        if batch & indices[own]:
            batch_arguments.append(node)
            in_data |= indices[own]
        elif node in unbatched:
            in_data |= indices[own]
        else:
            in_weights |= indices[own]

    def sub_factor(span: Span) -> SubFactor:
        if span.index_id in batch:
            kind = IndexKind.BATCH
        elif span.index_id in in_weights and span.index_id not in in_data:
            kind = IndexKind.WEIGHT
        else:
            kind = IndexKind.OTHER
        return SubFactor(span.start, span.end, kind, reach[span.index_id])

    @cache
    def of_group(group: Group) -> tuple[SubFactor, ...]:
        return tuple(map(sub_factor, groups.spans(group)))

    sub_factors = {own: tuple(map(of_group, own)) for own in node_counts}
    return SubFactorAnalysis(list(map(sub_factors.__getitem__, groups.of_node)), batch_arguments)


def batch_sub_factors(graph: Graph) -> list[dict[int, SubFactor]]:
    """For each node, the factors through which the batch runs, each with its batch sub-factor.

    An op has two such factors if it compares the examples with each other, as a contrastive loss.
    """
    return [
        {
            factor: sub_factor
            for factor, of_factor in enumerate(sub_factors)
            for sub_factor in of_factor
            if sub_factor.kind == IndexKind.BATCH
        }
        for sub_factors in analyze_sub_factors(graph).of_node
    ]
