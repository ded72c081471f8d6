"""The local work that each node of a step takes under any plan, as if on one device."""

from __future__ import annotations

from functools import cache

from parcomp.analysis.graph import Graph
from parcomp.cost.bound.replays import AnyReplays
from parcomp.cost.kernel_fusion import materialized_slots, values_in_memory
from parcomp.cost.prices import Prices
from parcomp.ir.op import Signature
from parcomp.sharding.rule import RESULT


class LeastWork:
    """Seconds over all the trips of a step. If plans `may_replay`, under any choice of replays."""

    def __init__(self, graph: Graph, prices: Prices, may_replay: bool) -> None:
        self.graph, self.prices = graph, prices
        self.needed = graph.ancestors(graph.outputs)
        self.ops = [node for node in graph.computed if self.needed[node]]
        self.own = [0.0] * len(graph)
        """For each op, what a device that repeats it pays in full."""
        self.movable = [0.0] * len(graph)
        """For each op, the memory traffic that a replay would leave to other ops."""
        self.kernels = 0
        """How many the host launches."""
        self._seconds = cache(self._unsplit_seconds)
        if may_replay:
            self._price_with(AnyReplays(graph, self.ops))
        else:
            materialized = materialized_slots(graph, values_in_memory(graph, graph.edges))
            for node in self.ops:
                self._price(node, materialized[node])
        self.total = sum(self.own) + sum(self.movable)

    def _unsplit_seconds(self, signature: Signature, slots: tuple[bool, ...]) -> float:
        return self.prices.op(signature, signature.rule.replicated, slots).compute

    def _price(self, node: int, slots: tuple[bool, ...]) -> None:
        self.kernels += self.graph.trips[node] * any(slots[RESULT:])
        self.own[node] = self.graph.trips[node] * self._seconds(self.graph.signatures[node], slots)

    def _price_with(self, replays: AnyReplays) -> None:
        graph, optional = self.graph, replays.optional
        materialized = materialized_slots(graph, replays.in_memory)
        for node in self.ops:
            signature, operands = graph.signatures[node], graph.operands[node]
            if signature.rule.view:
                continue
            slots = list(materialized[node])
            shares = {}
            if replays.read_late[node] and not slots[-1]:
                shares[len(operands)] = 1.0
            if not replays.early[node] and not signature.rule.flops:
                shares |= {k: replays.shares[x] for k, x in enumerate(operands) if optional[x]}
            for slot, share in shares.items():
                slots[slot] = False
                alone = tuple([each == slot for each in range(len(slots))])
                self.movable[node] += graph.trips[node] * share * self._seconds(signature, alone)
            self._price(node, tuple(slots))
