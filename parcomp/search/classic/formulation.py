"""A graph as one solver problem under the classic model, with all splits of each op at once."""

from __future__ import annotations

from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from parcomp.analysis.graph import Graph, normalized
from parcomp.analysis.ports import arrival
from parcomp.api.options import Options
from parcomp.ir.op import Signature
from parcomp.search.classic.candidates import Candidates
from parcomp.search.classic.costs import edge_costs, op_costs, trained_slots
from parcomp.search.classic.memory import Lifetimes
from parcomp.search.classic.splits import offered_splits
from parcomp.sharding.layout import is_plain, shard_bytes
from parcomp.sharding.rule import RESULT, Placement
from parcomp.sharding.spec import Spec
from parcomp.solver import FORBIDDEN, Problem, Solution


class _VariableSlot(NamedTuple):
    """One slot of a variable. Each of the variable's candidates gives it a layout."""

    variable: int
    slot: int


class _Edge(NamedTuple):
    source: int
    target: int
    table: int


@cache
def _zeros(count: int) -> np.ndarray:
    return np.zeros(count, np.int64)


class Formulation:
    """Each op is a variable, and each use of a value is an edge that prices its reshard.

    A *binding* edge forbids the reshard instead, so that the two ends must agree. An argument with
    binding edges needs no variable of its own, and takes its first use's. Then only ops count when
    the solver breaks ties.
    """

    def __init__(self, graph: Graph, options: Options, constrained: bool) -> None:
        """Unless `constrained`, no edge is binding."""
        self._graph, self._options, self._constrained = graph, options, constrained
        self._candidates: list[Candidates] = []
        self._costs: list[np.ndarray] = []
        self._edges: list[_Edge] = []
        self._tables: list[np.ndarray] = []
        self._value_slots: dict[int, _VariableSlot] = {}
        """For each node but the sources, the slot that decides the layout of its value."""
        self.unfiltered: list[int] = []
        """The ops for which the filters left no split."""
        # Equal nodes share their candidates, and with them their costs and their tables.
        self._offered = cache(self._list_offered)
        self._pinned = cache(lambda signature, placement: Candidates(signature, [placement]))
        self._as_used = cache(self._list_as_used)
        self._op_costs = cache(lambda own, trained: op_costs(own, trained, options, graph.devices))
        self._table = cache(self._add_table)
        self._shard_bytes = cache(_shard_bytes)

        for node in graph.computed:
            self._add_op(node)
        for node in graph.followers:
            variable = self._value_slots[graph.leaders[node]].variable
            self._value_slots[node] = _VariableSlot(variable, graph.slots[node])
        binding = [self._arrives_as_needed(node) for node in range(graph.first_op)]
        for node in range(graph.first_op):
            self._add_argument(node, binding[node])
        for node in (*graph.computed, *graph.followers):
            self._add_uses(node, binding=bool(graph.op(node).attribute("follows")))
        for node in range(graph.first_op):
            self._add_uses(node, binding[node])
        for position, node in enumerate(graph.outputs):
            if not graph.is_source(node):
                self._add_result(position, node)

    def _add_variable(
        self, candidates: Candidates, costs: np.ndarray | None = None
    ) -> _VariableSlot:
        self._candidates.append(candidates)
        self._costs.append(_zeros(len(candidates)) if costs is None else costs)
        return _VariableSlot(len(self._candidates) - 1, RESULT)

    def _list_offered(self, signature: Signature) -> tuple[Candidates, bool]:
        placements, passed_filters = offered_splits(signature, self._options, self._graph.devices)
        return Candidates(signature, placements), passed_filters

    def _add_op(self, node: int) -> None:
        signature, pin = self._graph.signatures[node], self._graph.placements[node]
        if pin:
            candidates = self._pinned(signature, pin)
        else:
            candidates, passed_filters = self._offered(signature)
            if not passed_filters:
                self.unfiltered.append(node)
        costs = self._op_costs(candidates, trained_slots(self._graph, node))
        self._value_slots[node] = self._add_variable(candidates, costs)

    def _use_slots(self, node: int) -> list[_VariableSlot]:
        uses = self._graph.uses[node]
        return [_VariableSlot(self._value_slots[user].variable, slot) for user, slot in uses]

    def _arrives_as_needed(self, node: int) -> bool:
        """Whether all uses of an argument must need exactly the layout in which it arrives."""
        graph, uses = self._graph, self._graph.uses[node]
        if graph.placements[node] or not uses or self._options.plain_boundaries:
            return False
        pinned = {graph.layouts(user)[slot] for user, slot in uses if graph.placements[user]}
        if len(pinned) > 1:
            return False
        return self._constrained or len(uses) == 1

    def _add_argument(self, node: int, binding: bool) -> None:
        signature, pin = self._graph.signatures[node], self._graph.placements[node]
        uses = self._use_slots(node)
        if pin or not uses:
            slot = self._add_variable(self._pinned(signature, pin or signature.rule.replicated))
        elif binding and self._options.memory_limit is None:
            # With a memory limit it needs a variable, as it lives longer than its first user.
            slot = uses[0]
        else:
            needs = tuple((self._candidates[use.variable], use.slot) for use in uses)
            slot = self._add_variable(self._as_used(signature, needs))
        self._value_slots[node] = slot

    def _list_as_used(
        self, signature: Signature, uses: tuple[tuple[Candidates, int], ...]
    ) -> Candidates:
        """An argument may arrive in any layout that one of its uses may need."""
        layouts = [layout for user, slot in uses for layout in user.layouts[slot]]
        if self._options.plain_boundaries:
            layouts = [layout for layout in layouts if is_plain(signature.spec.shape, layout)]
        placements = list(dict.fromkeys(Placement(layout.dims) for layout in layouts))
        return Candidates(signature, placements or [signature.rule.replicated])

    def _add_uses(self, node: int, binding: bool) -> None:
        for target in self._use_slots(node):
            self._add_edge(node, target, binding)

    def _add_result(self, position: int, node: int) -> None:
        """A result is resharded to its pin, or to the layout of the argument it is paired with."""
        result, spec = self._graph.results[position], self._graph.spec(node)
        if result.pin:
            pin = Placement(normalized(result.pin, spec.shape).dims)
            target = self._add_variable(self._pinned(arrival(spec), pin))
            self._add_edge(node, target, binding=False)
        elif result.partner is not None:
            self._add_edge(node, self._value_slots[result.partner], binding=False)

    def _add_edge(self, node: int, target: _VariableSlot, binding: bool) -> None:
        """Prices the reshard of the value of `node` to the layout of `target`."""
        source = self._value_slots[node]
        if source == target:
            return
        producer, user = self._candidates[source.variable], self._candidates[target.variable]
        # If neither end has a choice, the reshard is priced: forbidding it could change nothing.
        binding = binding and self._constrained and (len(producer) > 1 or len(user) > 1)
        spec = self._graph.spec(node)
        table = self._table(spec, producer, source.slot, user, target.slot, binding)
        self._edges.append(_Edge(source.variable, target.variable, table))

    def _add_table(
        self,
        spec: Spec,
        source: Candidates,
        source_slot: int,
        target: Candidates,
        target_slot: int,
        binding: bool,
    ) -> int:
        layouts = source.layouts[source_slot], target.layouts[target_slot]
        costs, unchanged = edge_costs(spec, *layouts, self._options)
        self._tables.append(np.where(unchanged, 0, FORBIDDEN) if binding else costs)
        return len(self._tables) - 1

    def shard_bytes(self, node: int) -> np.ndarray:
        """The bytes of a node's value on one device, under each candidate of its variable."""
        variable, slot = self._value_slots[node]
        return self._shard_bytes(self._graph.spec(node), self._candidates[variable], slot)

    def problem(self, lifetimes: Lifetimes, memory_limit: int | None) -> Problem:
        usages = [_zeros(len(candidates)) for candidates in self._candidates]
        intervals = [(0, 0)] * len(usages)
        for node, (tensors, start, end) in lifetimes.items():
            variable = self._value_slots[node].variable
            usages[variable] = usages[variable] + tensors * self.shard_bytes(node)
            # The results of one op count for as long as any of them lives.
            intervals[variable] = start, max(end, intervals[variable][1])
        return Problem.build(
            self._costs, self._edges, self._tables, usages, intervals, memory_limit
        )

    def _edge_cost(self, edge: _Edge, solution: Solution) -> int:
        picks = solution.choices
        return int(self._tables[edge.table][picks[edge.source], picks[edge.target]])

    def breaks_constraints(self, solution: Solution) -> bool:
        """Whether the solver had to reshard on a binding edge."""
        if solution.cost < FORBIDDEN:
            return False
        return any(self._edge_cost(edge, solution) == FORBIDDEN for edge in self._edges)

    def cost_of(self, node: int, solution: Solution) -> int:
        """An op's own cost, and that of the edges into it."""
        variable = self._value_slots[node].variable
        reshards = sum(self._edge_cost(edge, solution) for edge in self._edges_into[variable])
        return int(self._costs[variable][solution.choices[variable]]) + reshards

    @cached_property
    def _edges_into(self) -> list[list[_Edge]]:
        edges: list[list[_Edge]] = [[] for _ in self._candidates]
        for edge in self._edges:
            edges[edge.target].append(edge)
        return edges

    def place(self, solution: Solution) -> None:
        """Writes the solution into the graph."""
        picks = solution.choices.tolist()
        for node, (variable, slot) in self._value_slots.items():
            candidates, pick = self._candidates[variable], picks[variable]
            if slot == RESULT:
                self._graph.placements[node] = candidates.placements[pick]
            elif node < self._graph.first_op:
                # This is an argument that took its first use's variable.
                self._graph.placements[node] = Placement(candidates.layouts[slot][pick].dims)


def _shard_bytes(spec: Spec, candidates: Candidates, slot: int) -> np.ndarray:
    return np.array([shard_bytes(spec, layout) for layout in candidates.layouts[slot]])
