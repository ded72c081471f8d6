"""Explaining a plan: what it would cost if one op alone were split differently."""

from __future__ import annotations

import numpy as np

from parcomp.analysis.graph import Graph
from parcomp.analysis.strategies import strategy_of
from parcomp.api.options import Options
from parcomp.search.classic.candidates import Candidates
from parcomp.search.classic.costs import UNIT, edge_costs, op_costs, trained_slots
from parcomp.search.classic.splits import offered_splits
from parcomp.search.outcome import Alternative
from parcomp.sharding.layout import Layout


def alternatives(graph: Graph, options: Options, node: int, plan_cost: int) -> list[Alternative]:
    """For a node of a placed graph: its own split, and then the others from the cheapest.

    `plan_cost` is in the solver's units.
    """
    signature, chosen = graph.signatures[node], graph.placements[node]
    assert chosen is not None
    offered = offered_splits(signature, options, graph.devices).placements
    candidates = Candidates(signature, list(dict.fromkeys([chosen, *offered])))
    local_costs = _local_costs(graph, options, node, candidates).tolist()
    cost_of_rest = plan_cost - local_costs[0]
    entries = []
    for placement, local_cost in zip(candidates.placements, local_costs):
        layouts = signature.rule.layouts(placement)
        strategy, cost = strategy_of(signature, layouts), (cost_of_rest + local_cost) / UNIT
        entries.append(Alternative(strategy, layouts, cost, chosen=placement == chosen))
    return [entries[0], *sorted(entries[1:], key=lambda alternative: alternative.cost)]


def _local_costs(graph: Graph, options: Options, node: int, candidates: Candidates) -> np.ndarray:
    """The cost of the op and of its edges under each candidate, while its neighbours stay."""
    costs = op_costs(candidates, trained_slots(graph, node), options, graph.devices)
    for slot, operand in enumerate(graph.operands[node]):
        if not _moves_with_its_user(graph, operand):
            held = [graph.layout(operand)]
            edge = edge_costs(graph.spec(operand), held, candidates.layouts[slot], options)
            costs = costs + edge.costs.ravel()
    for result in range(node, node + len(graph.signatures[node].specs)):
        given = candidates.layouts[graph.slots[result]]
        for needed in _layouts_needed(graph, result):
            edge = edge_costs(graph.spec(result), given, [needed], options)
            costs = costs + edge.costs.ravel()
    return costs


def _layouts_needed(graph: Graph, node: int) -> list[Layout]:
    """Those of a value's uses, and of the pinned or paired results of the program that it is."""
    layouts = [graph.layouts(user)[slot] for user, slot in graph.uses[node]]
    for position, (output, result) in enumerate(zip(graph.outputs, graph.results)):
        if output == node and (result.pin or result.partner is not None):
            layouts.append(graph.output_layout(position))
    return layouts


def _moves_with_its_user(graph: Graph, node: int) -> bool:
    """A source is made as each use needs it, and a free argument with one use arrives so."""
    if node >= graph.first_op:
        return graph.is_source(node)
    argument = graph.arguments[node]
    return not argument.pin and argument.role != "batch" and len(graph.uses[node]) == 1
