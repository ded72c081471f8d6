"""The arithmetic of a step: how much the model itself asks for, and how a plan divides it."""

from __future__ import annotations

import math
import re
from collections import Counter
from typing import NamedTuple

from parcomp.analysis.batch import batch_indices
from parcomp.analysis.factor_groups import Group, Index
from parcomp.analysis.graph import Graph, Loop
from parcomp.analysis.tensor_kinds import TensorKinds
from parcomp.dialects.nn.attention import (
    BACKWARD_SHARE,
    Attention,
    AttentionBackwardOp,
    AttentionBiasGradientOp,
    AttentionGradientOp,
    AttentionRule,
)
from parcomp.dialects.nn.slicing import PadOp
from parcomp.sharding.layout import Axes, count
from parcomp.sharding.spec import DType

_IN_EARLIER_LOOP = re.compile(r"\$(micro_batches|loss_parts)\d+(\$|$)")
"""An op that several loops run keeps its name in the last, and bears the loop's in the others."""
_IN_JAX_REPLAY = re.compile(r"\brematted_computation\b")
"""The scope of the ops that `jax.checkpoint` runs again in the backward pass."""
_OWN_ATTENTION_SHARE = 2 / sum(BACKWARD_SHARE.values())
"""A backward pass takes twice the forward one. Attention's takes more, as it replays the scores."""


def products(graph: Graph) -> list[int]:
    """The matrix products, convolutions and attentions, which are all that MFU counts."""
    return [node for node in graph.computed if graph.signatures[node].rule.flops]


def _unpadded_share(graph: Graph, loop: Loop) -> float:
    """Parts that do not divide their dim are cut from padded tensors."""

    def share(node: int) -> float:
        node = graph.operands[node][0]
        while graph.operands[node] and not graph.is_port(node):
            signature = graph.signatures[node]
            if signature.kind is PadOp and signature.spec.size:
                return signature.operands[0].size / signature.spec.size
            if not signature.rule.view and signature.kind.name != "nn.transpose":
                break
            node = graph.operands[node][0]
        return 1

    return max(map(share, loop.op.roles(loop.inputs).sliced), default=1)


def model_flops(graph: Graph) -> Counter[DType]:
    """By dtype, what one device would do for the step: no replays, repeats or padding."""
    padded = [(loop.body, _unpadded_share(graph, loop)) for loop in graph.loops]
    flops: Counter[DType] = Counter()
    for node in products(graph):
        op, signature = graph.op(node), graph.signatures[node]
        if op.attribute("replays") or _IN_EARLIER_LOOP.search(op.label):
            continue
        if _IN_JAX_REPLAY.search(op.attribute("named_scope", "")):
            continue
        if signature.kind is AttentionBiasGradientOp:
            continue  # It only repeats two products of the backward op.
        share = math.prod(share for body, share in padded if node in body)
        if signature.kind in (AttentionBackwardOp, AttentionGradientOp):
            share *= _OWN_ATTENTION_SHARE
        flops[signature.operands[0].dtype] += round(
            signature.rule.flops * graph.trips[node] * share
        )
    return flops


class Degrees(NamedTuple):
    """Into how many pieces an op's work is cut along each kind of dim."""

    data: int = 1
    expert: int = 1
    """Along the experts to which rows are routed."""
    tensor: int = 1
    """Along dims that weights have, such as features and heads."""
    sequence: int = 1
    """Along the other dims of an example."""
    spatial: int = 1
    """The same under a sliding window."""


class _Dims:
    """Tells the batch and the dims of weights from the others."""

    def __init__(self, kinds: TensorKinds) -> None:
        graph, groups = kinds.graph, kinds.groups
        self._graph, self._groups = graph, groups
        self._batch = batch_indices(graph, groups)
        multiplied = {x for node in products(graph) for x in graph.operands[node]}
        self._in_weights: set[Index] = set()
        for node in multiplied & kinds.weight_of.keys():
            self._in_weights |= groups.indices(groups.of_node[node])

    def _kind(self, index: Index, other: str) -> str:
        if index in self._batch:
            return "data"
        return "tensor" if index in self._in_weights else other

    def _cuts(self, group: Group, axes: Axes, other: str) -> list[tuple[str, int]]:
        """A factor may join several dims, as `[batch * sequence]` does, the major one first."""
        cuts, start, spans = [], 1, self._groups.spans(group)
        for size, stride in axes:
            left = size if stride else 1
            for span in spans:
                if span.end > start * size // left and left > 1:
                    taken = math.gcd(left, span.end // max(span.start, start))
                    if span is spans[-1]:
                        taken = left
                    cuts.append((self._kind(span.index_id, other), taken))
                    left //= taken
            start *= size
        return cuts

    def degrees(self, node: int) -> Degrees:
        rule, placement = self._graph.signatures[node].rule, self._graph.placements[node]
        degrees = Degrees()._asdict()
        other = "spatial" if rule.halos else "sequence"
        splits = zip(self._groups.of_node[node], placement.factors if placement else ())
        for factor, (group, axes) in enumerate(splits):
            if factor == rule.home:
                degrees["expert"] = count(axes)
            elif count(axes) > 1:
                for kind, pieces in self._cuts(group, axes, other):
                    degrees[kind] *= pieces
        return Degrees(**degrees)

    def exchanged_for_heads(self, node: int) -> int:
        """How many ways attention splits heads, where its query's product splits the sequence."""
        graph = self._graph
        kind = graph.signatures[node].kind
        if not issubclass(kind, Attention):
            return 1
        sources = [graph.operands[node][kind.query_slot]]
        for source in sources:
            if graph.signatures[source].rule.flops:
                own, before = self.degrees(node), self.degrees(source)
                lost = before.sequence // math.gcd(before.sequence, own.sequence)
                return math.gcd(lost, own.tensor // math.gcd(own.tensor, before.tensor))
            sources += [x for x in graph.operands[source] if x not in sources]
        return 1


class ContextParallelism(NamedTuple):
    """How an attention op copes with a split sequence."""

    to_heads: int = 1
    """The ways of an all-to-all from the sequence to the heads."""
    queries: int = 1
    """The ways that the queries stay split, while the keys are gathered."""
    zigzag: bool = False


def context_parallelism(kinds: TensorKinds) -> Counter[ContextParallelism]:
    """The arithmetic of attention under each such split."""
    graph, dims = kinds.graph, _Dims(kinds)
    work: Counter[ContextParallelism] = Counter()
    for node in products(graph):
        rule, placement = graph.signatures[node].rule, graph.placements[node]
        if isinstance(rule, AttentionRule) and placement:
            axes = rule.query_axes(placement)
            way = ContextParallelism(
                dims.exchanged_for_heads(node), count(axes), rule.zigzags(axes)
            )
            work[way] += rule.flops * graph.trips[node]
    return work


def parallelism(kinds: TensorKinds) -> Counter[Degrees]:
    """The arithmetic that runs under each split. A program without products is weighed by size."""
    graph, dims = kinds.graph, _Dims(kinds)
    work: Counter[Degrees] = Counter()
    for node in products(graph) or graph.computed:
        signature = graph.signatures[node]
        size = signature.rule.flops or max(spec.size for spec in signature.tensors)
        degrees, ways = dims.degrees(node), dims.exchanged_for_heads(node)
        degrees = degrees._replace(tensor=degrees.tensor // ways, sequence=degrees.sequence * ways)
        work[degrees] += size * graph.trips[node]
    return work
