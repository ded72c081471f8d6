"""Finding the batch: the index that counts the independent examples of a step.

The attribute `nn.batch_dim` of an argument says where it is. Without one, every sub-factor of
every dim of the data is a candidate, and the batch is the one that

1. is in no weight,
2. runs through the most arithmetic without being mixed, and
3. is mixed by the fewest ops. An op *mixes* an index if one position of it affects another, as
   attention does along a sequence. The sums that end in the loss or in a gradient do not count.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import NamedTuple

from parcomp.analysis.factor_groups import FactorGroups, Index
from parcomp.analysis.graph import Graph
from parcomp.dialects.nn.attention import Attention, AttentionRule
from parcomp.ir.memory_record import STACKED_RANKS

_DATA_ROLES = ("data", "batch")

_NOTABLE_WORK = 0.05
"""An index is in a weight if this share of its arithmetic sums over it against one. The width of
a model has a sixth or more; a weighted sum over the examples has far less."""


def batch_dims(graph: Graph, groups: FactorGroups) -> dict[int, int]:
    """For each argument that holds the batch, which dim that is. Declared dims are kept."""
    declared = _declared_dims(graph)
    indices = _indices_in_dims(graph, groups, declared) if declared else _guess(graph, groups)
    dims: dict[int, int] = {}
    for node in range(graph.first_op):
        for dim, group in enumerate(groups.of_node[node]):
            if groups.indices((group,)) & indices:
                dims.setdefault(node, dim)
    return dims | declared


def batch_indices(graph: Graph, groups: FactorGroups) -> set[Index]:
    """The batch of a step. There are several only if dims are declared that no op ties together."""
    dims = _declared_dims(graph) or batch_dims(graph, groups)
    return _indices_in_dims(graph, groups, dims | _micro_batch_dims(graph))


def own_batch_indices(graph: Graph, groups: FactorGroups) -> set[Index]:
    """In a step with a dim of ranks, the batch of one rank. It has none if that has one row."""
    if not graph.function.setting(STACKED_RANKS):
        return set()
    ranks = {index for node in _declared_dims(graph) for index in _in_dim(groups, node, 0)}
    return _guess(graph, groups, ranks)


def _in_dim(groups: FactorGroups, node: int, dim: int) -> set[Index]:
    return groups.indices((groups.of_node[node][dim],))


def _micro_batch_dims(graph: Graph) -> dict[int, int]:
    """Where a loop over micro-batches says that its slices hold the batch. Padding the batch to
    equal parts makes it a new index, which no rule ties to that of the arguments."""
    dims: dict[int, int] = {}
    for loop in graph.loops:
        for port, dim in zip(
            loop.op.roles(loop.inputs).sliced, loop.op.attribute("batch_dims", ())
        ):
            if 0 <= dim < graph.spec(port).ndim:
                dims[port] = dim
    return dims


def _declared_dims(graph: Graph) -> dict[int, int]:
    dims = {}
    for node, argument in enumerate(graph.arguments):
        if argument.batch_dim is not None:
            dims[node] = argument.batch_dim
        elif argument.role == "batch":
            dims[node] = 0
    return dims


def _indices_in_dims(graph: Graph, groups: FactorGroups, dims: dict[int, int]) -> set[Index]:
    """The batch within each of these dims. A dim that is reshaped to `[micro, rows]` has two."""
    evidence, indices = _Evidence(graph, groups), set()
    for group in {groups.of_node[node][dim] for node, dim in dims.items()}:
        candidates = [span.index_id for span in groups.spans(group)]
        if candidates:
            indices.add(evidence.likeliest_batch(candidates))
    return indices


class _Position(NamedTuple):
    """Where an index lies in the data. If nothing else tells two apart, the lesser is the batch."""

    dim: int
    start: int
    in_state: bool
    """Whether a buffer or state has it too. Those are often weights, though a cache has a batch."""
    later_arguments: int
    """Steps usually take their weights first and their data last."""


def _positions(graph: Graph, groups: FactorGroups) -> dict[Index, _Position]:
    """All indices of the data, each with its foremost position."""
    in_state = _indices_of_role(graph, groups, ("buffer", "state"))
    positions: dict[Index, _Position] = {}
    for node, argument in enumerate(graph.arguments):
        if argument.role not in _DATA_ROLES:
            continue
        for dim, group in enumerate(groups.of_node[node]):
            for start, _, index in groups.spans(group):
                position = _Position(dim, start, index in in_state, graph.first_op - node)
                positions[index] = min(position, positions.get(index, position))
    return positions


def _indices_of_role(graph: Graph, groups: FactorGroups, roles: Collection[str]) -> set[Index]:
    nodes = (node for node, argument in enumerate(graph.arguments) if argument.role in roles)
    return {index for node in nodes for index in groups.indices(groups.of_node[node])}


def _guess(graph: Graph, groups: FactorGroups, ranks: Collection[Index] = ()) -> set[Index]:
    """The batch among all indices of the data but `ranks`, or nothing if the step has none."""
    evidence = _Evidence(graph, groups)
    positions = {i: at for i, at in _positions(graph, groups).items() if i not in ranks}
    in_weights = _indices_of_role(graph, groups, ("parameter",)) | evidence.summed_against_weights()
    candidates = [index for index in positions if index not in in_weights]
    if not candidates:
        # As in a graph network, whose nodes are summed against an adjacency matrix.
        candidates = [index for index, position in positions.items() if position.dim == 0]
    if not candidates:
        return set()
    batch = evidence.likeliest_batch(sorted(candidates, key=positions.__getitem__))
    if _follows_single_example(graph, groups, batch) and evidence.times_mixed({batch})[batch]:
        return set()
    return {batch}


def _follows_single_example(graph: Graph, groups: FactorGroups, index: Index) -> bool:
    """Whether some data has it after a leading dim of 1. A batch of one has no index of its own."""
    first = 1 if graph.function.setting(STACKED_RANKS) else 0
    return any(
        graph.spec(node).shape[first:][:1] == (1,) and index in groups.indices(groups.of_node[node])
        for node, argument in enumerate(graph.arguments)
        if argument.role in _DATA_ROLES
    )


class _Evidence:
    """What the ops of a step do with each index."""

    def __init__(self, graph: Graph, groups: FactorGroups) -> None:
        self._graph, self._groups = graph, groups

    def likeliest_batch(self, candidates: Sequence[Index]) -> Index:
        """The first of those that have the most work, and among them are mixed least."""
        if len(candidates) > 1:
            work = self._unmixed_work
            most = max(work[index] for index in candidates)
            candidates = [index for index in candidates if work[index] == most]
        if len(candidates) == 1:
            return candidates[0]
        return min(candidates, key=self.times_mixed(set(candidates)).__getitem__)

    def times_mixed(self, indices: set[Index]) -> Counter[Index]:
        """For each of `indices`, how many ops mix it.

        That includes an op which reads it but has no factor for it, as a running sum or a sort.
        """
        graph, groups = self._graph, self._groups
        held = {own: groups.indices(own) & indices for own in set(groups.of_node)}
        times: Counter[Index] = Counter()
        in_value = [held[own] for own in groups.of_node]
        for node in graph.computed:
            in_op, rule = in_value[node], graph.signatures[node].rule
            read = [in_value[graph.leaders[operand]] for operand in graph.operands[node]]
            mixed = set().union(*read) - in_op
            if in_op and (rule.reduced or rule.halos or isinstance(rule, AttentionRule)):
                mixed |= self._mixed_by_factors(node) & indices
                in_value[node] = self._kept(node) & indices
            for index in mixed:
                times[index] += 1
        return times

    def summed_against_weights(self) -> set[Index]:
        """The indices of weights, whatever their role: importers take a plain argument for data.

        A product with a weight has operands that come from different arguments. Both operands of
        attention or of a weight's gradient come from the same data.
        """
        graph = self._graph
        origins = [1 << node for node in range(graph.first_op)]  # Sets of arguments, as bits.
        for node in range(graph.first_op, len(graph)):
            leader = graph.leaders[node]
            bits = 0 if leader == node else origins[leader]
            for operand in graph.operands[node]:
                bits |= origins[operand]
            origins.append(bits)
        work: Counter[Index] = Counter()
        summed_work: Counter[Index] = Counter()
        for node, flops in self._contractions:
            work.update(dict.fromkeys(self._indices(node), flops))
            first, *others = (origins[operand] for operand in graph.operands[node])
            apart = any(first and other and not first & other for other in others)
            if apart and graph.spec(node).shape:
                summed_work.update(dict.fromkeys(self._summed(node), flops))
        return {index for index in summed_work if summed_work[index] >= _NOTABLE_WORK * work[index]}

    @cached_property
    def _unmixed_work(self) -> Counter[Index]:
        """For each index, the arithmetic of the contractions that have it and do not mix it."""
        work: Counter[Index] = Counter()
        for node, flops in self._contractions:
            work.update(dict.fromkeys(self._indices(node) - self._mixed_by_factors(node), flops))
        return work

    @cached_property
    def _feeds_contraction(self) -> list[bool]:
        graph = self._graph
        return graph.ancestors(x for node, _ in self._contractions for x in graph.operands[node])

    @cached_property
    def _contractions(self) -> list[tuple[int, int]]:
        """The node of each, and its arithmetic in a whole step."""
        graph = self._graph
        is_contraction = graph.contraction_mask & graph.mask(graph.computed)
        nodes = is_contraction.nonzero()[0].tolist()
        return [(node, graph.signatures[node].rule.flops * graph.trips[node]) for node in nodes]

    def _mixed_by_factors(self, node: int) -> set[Index]:
        """Those under a window or attention, and those of a sum that the model goes on with."""
        rule = self._graph.signatures[node].rule
        windows = [rule.factors.index(halo.factor) for halo in rule.halos.values()]
        summed = self._summed(node)
        if not (self._feeds_contraction[node] and self._graph.spec(node).shape):
            # This ends in a loss or a gradient, unless the result still has the index, as that of
            # attention has its sequence.
            summed &= self._kept(node)
        return summed | self._of_factors(node, windows) | self._attended(node)

    def _attended(self, node: int) -> set[Index]:
        """The sequence of self-attention: the queries count it, and so do the keys."""
        signature = self._graph.signatures[node]
        if not issubclass(signature.kind, Attention):
            return set()
        slot = signature.kind.query_slot
        ((_, queries),) = signature.rule.slots[slot][-2]
        of_keys = self._indices(self._graph.operands[node][slot + 1])
        return self._of_factors(node, [queries]) & of_keys if queries >= 0 else set()

    def _indices(self, node: int) -> set[Index]:
        return self._groups.indices(self._groups.of_node[node])

    def _summed(self, node: int) -> set[Index]:
        return self._of_factors(node, self._graph.signatures[node].rule.reduced)

    def _kept(self, node: int) -> set[Index]:
        rule = self._graph.signatures[node].rule
        kept = [factor for factor in range(len(rule.factors)) if factor not in rule.reduced]
        return self._of_factors(node, kept)

    def _of_factors(self, node: int, factors: Sequence[int]) -> set[Index]:
        own = self._groups.of_node[node]
        return self._groups.indices(tuple([own[factor] for factor in factors]))
