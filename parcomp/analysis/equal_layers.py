"""Finding a run of equal layers in a whole step, without names.

The forward pass shows where layers begin. Every other node then joins the layer that it serves: a
weight goes with its readers, a gradient with the activations that it meets, and an update with
its weight. Two layers are equal if they list the same nodes, wired in the same way.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable, Sequence
from functools import lru_cache

from parcomp.analysis.graph import Graph
from parcomp.analysis.layers import layer_starts
from parcomp.ir.op import Signature


@lru_cache(maxsize=1 << 14)
def look_of(signature: Signature) -> int:
    """Equal for ops that are split and priced alike, such as two dropouts with different keys."""
    rule = signature.rule
    halos = [(slot, halo[1:]) for slot, halo in rule.halos.items()]
    factors = [(factor.size, factor.contiguous, factor.even) for factor in rule.factors]
    parts = signature.kind, signature.tensors, rule.slots, rule.flops, rule.linear, rule.inner
    return _LOOKS.setdefault((*parts, *halos, *factors), len(_LOOKS))


_LOOKS: dict[Hashable, int] = {}


def equal_layers(graph: Graph) -> list[list[int]]:
    """The longest run of equal layers. Each lists its nodes, and equal positions play one part.

    It is empty for a graph with loops, which have their layers once already.
    """
    if graph.loops:
        return []
    stream = _stream(graph)
    starts = _repeating_starts(graph, stream)
    if not starts:
        return []
    layer_of = _Assignment(graph, stream, starts).layer_of
    layers: list[list[int]] = [[] for _ in range(len(starts) + 1)]
    for node, layer in enumerate(layer_of):
        if layer is not None and not graph.is_source(node):
            layers[layer].append(node)
    layers = layers[1:-1]  # What comes before the first layer, and what comes after the last.
    results: dict[int, Hashable] = {
        node: (result.pin, result.partner is None)
        for node, result in zip(graph.outputs, graph.results)
    }
    run = _longest_run([_wiring(graph, nodes, results) for nodes in layers])
    return layers[run.start : run.stop]


def _stream(graph: Graph) -> list[int]:
    """The forward ops that depend on the data."""
    arguments = list(enumerate(graph.arguments))
    data = [n for n, x in arguments if x.batch_dim is not None or x.role == "batch"]
    has_data = graph.descendants(data or [n for n, x in arguments if x.role == "data"])
    ops = range(graph.first_op, len(graph))
    return [node for node in ops if has_data[node] and graph.phases[node] == "forward"]


def _longest_run(items: Sequence[object]) -> range:
    best, start = range(0), 0
    for _, equal in itertools.groupby(items):
        stop = start + len(list(equal))
        best, start = max(best, range(start, stop), key=len), stop
    return best


def _repeating_starts(graph: Graph, stream: Sequence[int]) -> range:
    """The positions in `stream` at which like layers begin, and at which the last one ends."""
    positions = {node: position for position, node in enumerate(stream)}
    looks = [look_of(graph.signatures[node]) for node in stream]
    changes = [0] * (len(stream) + 1)
    products: dict[int, Hashable] = {}
    for position, node in enumerate(stream):
        if graph.signatures[node].rule.flops and graph.leaders[node] == node:
            products[position] = looks[position]
        last = max((positions.get(user, 0) for user, _ in graph.uses[node]), default=0)
        if last > position:
            changes[position + 1] += graph.spec(node).nbytes
            changes[last + 1] -= graph.spec(node).nbytes
    starts = layer_starts(list(itertools.accumulate(changes)), products)
    run = _longest_run([looks[start:stop] for start, stop in itertools.pairwise(starts)])
    if not run:
        return range(0)
    first, last = starts[run.start], starts[run.stop]
    period = starts[run.start + 1] - first
    # No start is found between the embedding and the first layer, nor always before the head.
    pattern = looks[first : first + period]
    while first >= period and looks[first - period : first] == pattern:
        first -= period
    while looks[last : last + period] == pattern:
        last += period
    return range(first, last + 1, period)


class _Assignment:
    """`layer_of` counts from 1, and has None for what several layers share."""

    def __init__(self, graph: Graph, stream: Sequence[int], starts: range) -> None:
        self.graph = graph
        self.layer_of: list[int | None] = [None] * len(graph)
        for position, node in enumerate(stream):
            self.layer_of[node] = min(
                max((position - starts[0]) // starts.step + 1, 0), len(starts)
            )
        forward = [node for node, phase in enumerate(graph.phases) if phase == "forward"]
        later = [node for node, phase in enumerate(graph.phases) if phase != "forward"]
        self._follow_users(forward)
        self._highest = self._highest_readers(forward)
        feeds_product = graph.ancestors(n for n in graph.computed if graph.signatures[n].rule.flops)
        # The gradient's way back through the first layer feeds no product, but looks the same.
        looks = {look_of(graph.signatures[node]) for node in later if feeds_product[node]}
        backward = (node for node in later if graph.phases[node] == "backward")
        self._follow_operands(n for n in backward if look_of(graph.signatures[n]) in looks)
        for node, result in zip(graph.outputs, graph.results):
            if result.partner is not None and self.layer_of[node] is None:
                self.layer_of[node] = self.layer_of[result.partner]
        self._follow_users(later)
        self._follow_operands(later)
        self._follow_users(range(len(graph)))
        self._hand_down(later)
        for node in graph.followers:
            self.layer_of[node] = self.layer_of[graph.leaders[node]]

    def _highest_readers(self, forward: Sequence[int]) -> dict[int, int]:
        """A layer's input is made by the layer before, but its gradient ops read it too."""
        highest: dict[int, int] = {}
        for node in forward:
            if (layer := self.layer_of[node]) is not None:
                for operand in self.graph.operands[node]:
                    highest[operand] = max(highest.get(operand, 0), layer)
        return highest

    def _follow_users(self, nodes: Sequence[int]) -> None:
        layer_of, dependents = self.layer_of, self.graph.dependents
        for node in reversed(nodes):
            if layer_of[node] is None and not self.graph.is_source(node):
                layers = {layer_of[user] for user in dependents[node]} - {None}
                if len(layers) == 1:
                    (layer_of[node],) = layers

    def _hand_down(self, nodes: Sequence[int]) -> None:
        """A gradient's casts and views on its way into the layer below belong to that layer. The
        first layer has none below it, and would otherwise differ from the rest."""
        graph, layer_of = self.graph, self.layer_of
        for node in reversed(nodes):
            own = layer_of[node] if len(graph.operands[node]) == 1 else None
            if own and {layer_of[user] for user in graph.dependents[node]} == {own - 1}:
                layer_of[node] = own - 1

    def _follow_operands(self, nodes: Iterable[int]) -> None:
        """A scalar, such as the factor that clips all gradients, says nothing of any layer."""
        graph, layer_of = self.graph, self.layer_of
        for node in nodes:
            if layer_of[node] is None:
                layers = [
                    self._highest.get(operand, layer)
                    for operand in graph.dependencies[node]
                    if (layer := layer_of[operand]) is not None and graph.spec(operand).shape
                ]
                layer_of[node] = min(layers, default=None)


def _wiring(graph: Graph, nodes: Sequence[int], results: dict[int, Hashable]) -> object:
    """What equal layers agree on."""
    parts = {node: part for part, node in enumerate(nodes)}
    wiring = []
    for node in nodes:
        if node < graph.first_op:
            marks: Hashable = graph.arguments[node].role
        else:
            marks = graph.op(node).attribute("recompute")
        operands = [parts.get(operand) for operand in graph.operands[node]]
        own = look_of(graph.signatures[node]), graph.slots[node], graph.phases[node], marks
        wiring.append((own, operands, graph.placements[node], results.get(node)))
    return wiring
