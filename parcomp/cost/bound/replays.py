"""The memory traffic that remains whichever ops of the forward pass a plan replays.

A replay can save some: the copy fuses into its reader, and the first value need not be stored.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from parcomp.analysis.graph import Graph
from parcomp.cost.kernel_fusion import values_in_memory
from parcomp.sharding.spec import ITEMSIZE


class AnyReplays:
    """Each list has an entry for each node. `ops` are those that the results need, in order."""

    def __init__(self, graph: Graph, ops: Sequence[int]) -> None:
        self._graph, self._ops = graph, ops
        losses = (node for node in graph.outputs if graph.phases[node] == "forward")
        phases = zip(graph.ancestors(losses), graph.phases)
        self.early = [is_needed and phase == "forward" for is_needed, phase in phases]
        """Whether a result of the forward pass needs it, so that it runs there in any case."""
        self.optional = self._optional_values()
        """Whether it is of the forward pass and could fuse into a reader, or views such a value."""
        edges = graph.edges
        optional, early = np.array([self.optional, self.early], bool)
        is_late = optional[edges.values] & ~early[edges.users]
        self.in_memory = values_in_memory(graph, edges.where(~is_late))
        """Whether it is stored even if no later op reads an optional value."""
        self.read_late = self._values_read_late()
        """Whether later ops read it from memory, be it the first value or its replay."""
        self._reads = list(map(float, self.in_memory))
        self.shares = list(self._reads)
        """The bytes that one later use makes a device move, over those of the value."""
        for node in ops:
            if self.optional[node]:
                self._reads[node], self.shares[node] = self._cheapest_way(node)

    def _optional_values(self) -> list[bool]:
        graph, optional = self._graph, [False] * len(self._graph)
        carried = {port for loop in graph.loops for port in loop.inputs[: loop.op.carries]}
        for node in self._ops:
            rule = graph.signatures[node].rule
            if rule.view:
                optional[node] = node not in carried and optional[graph.operands[node][0]]
            elif graph.phases[node] == "forward":
                optional[node] = not (rule.flops or rule.reduced or rule.inner or rule.specs[1:])
        return optional

    def _values_read_late(self) -> list[bool]:
        """An op is replayed at most once, so that copy serves all the later uses of its value."""
        graph, is_read = self._graph, [False] * len(self._graph)
        for node in reversed(self._ops):
            if not self.optional[node]:
                continue
            late_uses = 0
            for user, _ in graph.uses[node]:
                rule, is_late = graph.signatures[user].rule, graph.phases[user] != "forward"
                late_uses += is_late and not graph.is_port(user)
                if (is_late and (rule.flops or rule.inner)) or (rule.view and is_read[user]):
                    is_read[node] = True
            is_read[node] |= late_uses > 1
        return is_read

    def _cheapest_way(self, node: int) -> tuple[float, float]:
        """The least share of reads alone, and of reads and writes, between storing the value and
        replaying it. A write may serve all the uses of a value, so each pays only its part."""
        graph, spec = self._graph, self._graph.spec(node)
        operands, uses = graph.operands[node], max(len(graph.uses[node]), 1)
        is_view = graph.signatures[node].rule.view
        if is_view:
            is_broadcast = not graph.is_port(node) and graph.spec(operands[0]).size != spec.size
            weights = [float(not is_broadcast)]
        else:
            sizes = (min(x.size, spec.size) * ITEMSIZE[x.dtype] for x in map(graph.spec, operands))
            weights = [size / (spec.nbytes or 1) for size in sizes]
        reads = sum([weight * self._reads[x] for weight, x in zip(weights, operands)])
        both = sum([weight * self.shares[x] for weight, x in zip(weights, operands)])
        replayed = reads + (both - reads) / uses
        if is_view:
            return reads, replayed
        if self.read_late[node]:
            return 1, 1
        if not self.early[node]:
            return 0, 0  # Its op runs once in any case, and pays for its operands itself.
        return min(reads, 1), min(replayed, 1 + self._storing(node) / uses)

    def _storing(self, node: int) -> int:
        """How often storing an early value moves it: a write, and a read by its one user."""
        graph = self._graph
        if self.in_memory[node]:
            return 0
        user = next((user for user, _ in graph.uses[node] if self.early[user]), None)
        if user is None or graph.signatures[user].rule.view:
            return 1
        reads_all = (
            graph.signatures[user].rule.reduced or graph.spec(user).size >= graph.spec(node).size
        )
        return 2 if reads_all else 1
