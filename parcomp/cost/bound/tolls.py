"""What it costs at least to hold a value on more devices than one, or to leave a sum pending.

A value with `n` copies was gathered, or its op ran `n` times on operands that had `n` copies too.
A *toll* is the price of each copy beyond the first. It is a flow from the products that want the
copies back to the collectives and the repeated ops that can pay for them, so that none pays twice.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from parcomp.analysis.graph import Graph


class Tolls(NamedTuple):
    """In seconds, summed over the devices."""

    operands: dict[int, list[float]]
    """For each product, the toll of each operand."""
    repeats: dict[int, float]
    """For each product, what later tolls have claimed of the cost of each repetition."""
    pending: dict[int, float]
    """For each result of a product, the price of each part of its sum beyond the first."""


class TollNetwork:
    """`work` has what each repetition of an op costs. `products` choose their splits by tolls."""

    def __init__(
        self, graph: Graph, needed: Sequence[bool], work: Sequence[float], products: set[int]
    ) -> None:
        self._graph, self._work, self._products = graph, work, products
        self._bytes = [
            0 if graph.is_source(node) else graph.trips[node] * graph.spec(node).nbytes
            for node in range(len(graph))
        ]
        # A further result of an op has the copies that the op has. That of a loop reads a value.
        self._makers = [n if graph.operands[n] else graph.leaders[n] for n in range(len(graph))]
        self._operands = [
            # Old weights are paid for by the new ones, so the update asks nothing of them.
            [x for x in operands if x >= graph.first_op]
            if phase == "update" and node not in products
            else operands
            for node, (operands, phase) in enumerate(zip(graph.operands, graph.phases))
        ]
        self._next_values = [
            (node, result.partner)
            for node, result in zip(graph.outputs, graph.results)
            if result.partner is not None
            and not (result.pin or result.layout)
            and any(graph.phases[user] != "update" for user, _ in graph.uses[result.partner])
        ]
        """A result that is laid out as an argument, and that argument."""
        self._passing = self._sums_passed_on(needed)

    def tolls(self, seconds_a_byte: float) -> Tolls:
        limits = [seconds_a_byte * size for size in self._bytes]
        asked, asks, repeats = self._demands(limits)
        nodes = [node for node, amount in enumerate(asked) if amount or asks[node]]
        granted = [0.0] * len(limits)
        """For each value, the share of what its uses ask that it can give."""
        for _ in range(2):  # The first round finds what the new weights can pay for the old.
            self._grant(nodes, limits, asked, asks, granted)
        operands = {
            node: [limits[x] * granted[x] for x in self._graph.operands[node]]
            for node in self._products
        }
        return Tolls(operands, repeats, self._pending(limits))

    def _demands(self, limits: list[float]) -> tuple[list[float], list[float], dict[int, float]]:
        """What is asked of each value, what each op asks of each operand, and the `repeats`."""
        asked, asks, repeats = [0.0] * len(limits), [0.0] * len(limits), {}
        for node, _ in self._next_values:
            asked[node] += limits[node]
        for node in reversed(range(self._graph.first_op, len(limits))):
            asks[self._makers[node]] += min(asked[node], limits[node])
            if node in self._products:
                repeats[node] = min(asks[node], self._work[node])
                for x in self._operands[node]:
                    asked[x] += limits[x]
            elif (rest := asks[node] - self._work[node]) > 0:
                for x in self._operands[node]:
                    asked[x] += min(rest, limits[x])
        return asked, asks, repeats

    def _grant(
        self,
        nodes: Sequence[int],
        limits: Sequence[float],
        asked: Sequence[float],
        asks: Sequence[float],
        granted: list[float],
    ) -> None:
        """Each value shares out what it gets in proportion to what its uses ask."""
        from_results = [0.0] * self._graph.first_op
        for node, argument in self._next_values:
            from_results[argument] += limits[node] * granted[node]
        met: dict[int, float] = {}
        for node in nodes:
            if node < self._graph.first_op:
                granted[node] = min(from_results[node], limits[node]) / asked[node]
                continue
            if asks[node]:
                supply = self._work[node]
                if (rest := asks[node] - supply) > 0 and node not in self._products:
                    supply += sum([min(rest, limits[x]) * granted[x] for x in self._operands[node]])
                met[node] = min(supply / asks[node], 1)
            if asked[node]:
                wanted = min(asked[node], limits[node])
                granted[node] = wanted * met.get(self._makers[node], 0) / asked[node]

    def _sums_passed_on(self, needed: Sequence[bool]) -> dict[int, list[int]]:
        """The values that a product may leave pending, in order. Each has the linear ops that
        could take it so, or none if some use needs it reduced anyway."""
        graph, outputs = self._graph, set(self._graph.outputs)
        passing: dict[int, list[int]] = {}
        reached = set(self._products)
        for node in range(len(graph)):
            if self._makers[node] in reached:
                users = [user for user, _ in graph.uses[node] if needed[user]]
                is_linear = all(graph.signatures[user].rule.linear for user in users)
                passing[node] = users if is_linear and node not in outputs else []
                reached.update(passing[node])
        return {node: users for node, users in passing.items() if needed[node]}

    def _pending(self, limits: Sequence[float]) -> dict[int, float]:
        """A sum is reduced where it is, or else its users run on each part and pass it on."""
        sharers = Counter(user for users in self._passing.values() for user in users)
        tolls: dict[int, float] = {}
        for node, users in reversed(self._passing.items()):
            later = (
                (self._work[user] + tolls.get(user, 0)) / sharers[user]
                for user in users
                if user not in self._products
            )
            tolls[node] = min(limits[node], sum(later)) if users else limits[node]
        return tolls
