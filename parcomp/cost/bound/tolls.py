"""What it costs at least to hold a value on more devices than one, or to leave a sum pending.

A value with `n` copies was gathered, or its op ran `n` times on operands that had `n` copies too.
A *toll* is the price of each copy beyond the first. It is a flow from the products that want the
copies back to the collectives and the repeated ops that can pay for them, so that none pays twice.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from parcomp._native.tolls import Flow
from parcomp.analysis.edges import offsets
from parcomp.analysis.graph import Graph


class Tolls(NamedTuple):
    """In seconds, summed over the devices."""

    operands: dict[int, list[float]]
    """For each product, the toll of each operand."""
    repeats: list[float]
    """For each op, what later tolls have claimed of the cost of each repetition."""
    pending: dict[int, float]
    """For each result of a product, the price of each part of its sum beyond the first."""


class TollNetwork:
    """`work` has what each repetition of an op costs. `products` choose their splits by tolls."""

    def __init__(
        self, graph: Graph, needed: Sequence[bool], work: Sequence[float], products: set[int]
    ) -> None:
        self._graph, self._work, self._products = graph, work, products
        sizes = graph.of_specs(lambda spec: spec.nbytes, float) * np.array(graph.trips, float)
        self._bytes = np.where(graph.source_mask, 0, sizes)
        # A further result of an op has the copies that the op has. That of a loop reads a value.
        self._makers = list(graph.leaders)
        for node in graph.followers:
            if graph.operands[node]:
                self._makers[node] = node
        # Old weights are paid for by the new ones, so the update asks nothing of them.
        edges, is_product = graph.edges, graph.mask(products)
        in_update = graph.in_phase("update")
        is_free = (in_update & ~is_product)[edges.users] & (edges.values < graph.first_op)
        asking = edges.where(~is_free)
        used_before_update = set(edges.values[~in_update[edges.users]].tolist())
        # Each result that is laid out as an argument, with that argument.
        next_values = [
            (node, result.partner)
            for node, result in zip(graph.outputs, graph.results)
            if result.partner is not None
            and result.partner in used_before_update
            and not (result.pin or result.layout)
        ]
        self._flow = Flow(
            graph.first_op,
            offsets(asking.users, len(graph)).tolist(),
            asking.values.tolist(),
            self._makers,
            is_product.tolist(),
            work,
            next_values,
        )
        self._passing = self._sums_passed_on(needed)

    def tolls(self, seconds_a_byte: float) -> Tolls:
        limits = (seconds_a_byte * self._bytes).tolist()
        granted, repeats = self._flow.run(limits)
        operands = {
            node: [limits[x] * granted[x] for x in self._graph.operands[node]]
            for node in self._products
        }
        return Tolls(operands, repeats, self._pending(limits))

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
