"""A step with only three of its equal layers, of which the middle one stands for all the others.

The folded step is never run. It only has to cost what the whole step costs, so where a layer is
left out, its readers take the same value of a layer that is kept.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from parcomp.analysis.equal_layers import equal_layers, look_of
from parcomp.analysis.graph import Folding, Graph
from parcomp.analysis.phases import infer_phases
from parcomp.ir.attributes import Value
from parcomp.ir.builder import Builder
from parcomp.ir.function import Function, erase_unused
from parcomp.ir.rewriting import cloned
from parcomp.pipeline.chunks import marked_chunks

FIRST, MIDDLE, LAST = KEPT = (0, 1, -1)
"""The layers that are kept, by their positions in the run."""
_FEWEST_LAYERS = 8
_UNKNOWN = -1


class Trace(NamedTuple):
    """What the nodes of a step are, after any rewrites, and whether it is folded or whole."""

    origins: list[int]
    """The node of the whole step, before any rewrite, that each one is or serves. A source and
    what follows from sources alone may have none, and then has -1."""
    parts: list[int]
    """Equal for nodes that play the same part, in whichever layer and graph."""


class _Unordered(Exception):
    """An op reads a layer that is left out before any kept layer has made that value."""


class Fold:
    """`function` is the folded step, and `whole` the graph that it was made from."""

    def __init__(
        self, whole: Graph, layers: Sequence[Sequence[int]], depth: int | None = None
    ) -> None:
        """With a `depth`, it stands for a step of that many layers, which can only be priced."""
        self.whole, self.layers = whole, layers
        self.depth = depth or len(layers)
        self.weight = self.depth - 2
        self._layer_of: dict[int, int] = {}
        self._part_of: dict[int, Hashable] = {}
        for layer, nodes in enumerate(layers):
            self._layer_of.update(dict.fromkeys(nodes, layer))
            self._part_of.update((node, part) for part, node in enumerate(nodes))
        self._term_of: dict[int, int] = {}
        self._passed_on = self._find_joins()
        self._numbers: dict[Hashable, int] = {}
        self._by_label = {whole.op(node).label: node for node in whole.computed}
        self._by_label.pop("", None)
        self._arguments = [node for node in range(whole.first_op) if self._is_kept(node)]
        self.function = self._spliced()

    @staticmethod
    def of(function: Function, fewest_layers: int = _FEWEST_LAYERS) -> Fold | None:
        """None unless the step has many equal layers, and is not cut into chunks yet."""
        if marked_chunks(function):
            return None
        graph = Graph(function)
        if "backward" not in graph.phases:
            graph = Graph(Function(cloned(function.module)))
            infer_phases(graph, assume_step=True)
        layers = equal_layers(graph)
        try:
            return Fold(graph, layers) if len(layers) >= fewest_layers else None
        except _Unordered:
            return None

    def stand_in(self, origin: int) -> int | None:
        """The kept layer that stands for that of a node of `whole`, if it is in one."""
        layer = self._layer_of.get(origin)
        if layer is None:
            return None
        return LAST if layer == len(self.layers) - 1 else min(layer, MIDDLE)

    def in_layer(self, origin: int, layer: int) -> int:
        """The node that plays the same part in another layer. Where that layer's term is not
        joined to the total by an op of its own, the term stands in for the join."""
        part = self._part_of[origin]
        if isinstance(part, int):
            return self.layers[layer][part]
        term = self.in_layer(self._term_of[origin], layer)
        return next((join for join, own in self._term_of.items() if own == term), term)

    def _is_kept(self, node: int) -> bool:
        return self._layer_of.get(node, FIRST) <= MIDDLE or self.stand_in(node) == LAST

    def _find_joins(self) -> dict[int, int]:
        """The ops outside the layers that add a layer's term to a total, as for the norm of all
        gradients, each with the total so far. They count with the layer of their term."""
        graph, joins = self.whole, {}
        for node in graph.computed:
            operands = graph.operands[node]
            if (
                node in self._layer_of
                or len(operands) != 2
                or len(graph.signatures[node].specs) > 1
            ):
                continue
            for total, term in (operands, operands[::-1]):
                is_outside = total in joins or total not in self._layer_of
                is_term = term in self._layer_of and term not in joins
                if is_outside and is_term and graph.spec(total) == graph.spec(node):
                    joins[node], self._term_of[node] = total, term
                    self._layer_of[node] = self._layer_of[term]
                    self._part_of[node] = "joins", self._part_of[term]
                    break
        return joins

    def _spliced(self) -> Function:
        graph = self.whole
        b = Builder(map(graph.spec, self._arguments))
        values: dict[int, Value] = dict(zip(self._arguments, b.block.args))

        def value_for(reader: int, node: int) -> Value:
            while node not in values and node in self._passed_on:
                node = self._passed_on[node]
            if node in values:
                return values[node]
            if graph.is_source(node):
                op = graph.op(node)
                values.update(enumerate(b.emit_op(op.signature, ()).results, graph.leaders[node]))
                return values[node]
            nearest_first = (LAST, FIRST) if self.stand_in(reader) == MIDDLE else (MIDDLE, LAST)
            for twin in (self.in_layer(node, layer) for layer in (*nearest_first, FIRST)):
                if twin in values:
                    return values[twin]
            raise _Unordered

        for node in filter(self._is_kept, graph.computed):
            op = graph.op(node)
            operands = [value_for(node, operand) for operand in graph.operands[node]]
            b.location = op.location
            values.update(enumerate(b.emit_op(op.signature, operands, op.attributes).results, node))
        numbers: dict[int | None, int] = {node: n for n, node in enumerate(self._arguments)}
        arguments = [graph.arguments[node] for node in self._arguments]
        arguments = [replace(x, like=numbers.get(x.like)) for x in arguments]
        outputs, results = [], []
        for node, x in zip(graph.outputs, graph.results):
            if self._is_kept(node) or node in self._passed_on:
                outputs.append(value_for(node, node))
                updates, gradient = numbers.get(x.updates), numbers.get(x.gradient)
                results.append(replace(x, updates=updates, gradient=gradient))
        erase_unused(b, outputs)
        module = Function.build(b, arguments, outputs, results)
        module.attributes.update(graph.function.module.attributes)
        function = Function(module)
        function.func.location = graph.function.func.location
        return function

    def _number(self, *key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def _named(self, label: str, is_whole: bool) -> tuple[int, str]:
        """A rewrite names its copy of an op by adding to the name, as in `fc$replay`."""
        name = label
        while name and name not in self._by_label:
            name = name.rpartition("$")[0]
        origin = self._by_label.get(name, _UNKNOWN)
        # A new op of the folded step may get the name of one in a layer that was left out.
        if not is_whole and not self._is_kept(origin):
            origin = _UNKNOWN
        return origin, label[len(name) :]

    def trace(self, graph: Graph) -> Trace:
        """A node that a rewrite has added without a name goes by its operand, or else its user."""
        is_whole = graph.first_op == self.whole.first_op
        origins = list(range(graph.first_op) if is_whole else self._arguments)
        origins += [_UNKNOWN] * (len(graph) - graph.first_op)
        looks = list(zip(map(look_of, graph.signatures), graph.slots))
        parts = [0] * len(graph)
        for node, look in enumerate(looks):
            suffix, leader, inputs = "", graph.leaders[node], graph.dependencies[node]
            if node >= graph.first_op and leader == node and not graph.is_port(node):
                origins[node], suffix = self._named(graph.op(node).label, is_whole)
            if (origin := origins[node]) != _UNKNOWN:
                parts[node] = self._number(look, self._part_of.get(origin, ~origin), suffix)
            elif known := [x for x in inputs if origins[x] != _UNKNOWN]:
                maker = max(known, key=lambda x: origins[x] in self._layer_of)
                loop = graph.op(node).label if graph.is_port(node) else None
                origins[node], parts[node] = (
                    origins[maker],
                    self._number(look, parts[maker], loop, 0),
                )
            else:
                parts[node] = self._number(look)
        for node in reversed(graph.computed):
            if origins[node] == _UNKNOWN and graph.uses[node]:
                user, slot = graph.uses[node][0]
                origins[node] = origins[user]
                parts[node] = self._number(looks[node], parts[user], slot, 1)
        return Trace(origins, parts)

    def folding(self, graph: Graph, trace: Trace) -> Folding:
        """For the folded step, after any rewrites."""
        layers = list(map(self.stand_in, trace.origins))
        weights = np.array([self.weight if layer == MIDDLE else 1 for layer in layers])
        visits: list[list[int]] = [[]]
        for node in range(graph.first_op, len(graph)):
            if layers[node] == MIDDLE:
                visits[-1].append(node)
            elif layers[node] is not None and visits[-1]:
                visits.append([])
        end_of = {trace.parts[node]: visit[-1] for visit in visits for node in visit}
        visit_ends = np.array([end_of.get(part, node) for node, part in enumerate(trace.parts)])
        is_outside = np.array([layer is None for layer in layers])
        traffic_weights = np.where(is_outside, graph.function.stages, weights)
        return Folding(weights, traffic_weights, trace.parts, visit_ends, stages={})
