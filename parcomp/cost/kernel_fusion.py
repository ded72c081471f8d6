"""Which values go through memory, and which stay inside a fused kernel."""

from __future__ import annotations

from functools import cache

import numpy as np

from parcomp.analysis.edges import Edges, by_node, numbered
from parcomp.analysis.graph import Graph
from parcomp.ir.op import Signature


def _read_from_memory(graph: Graph, uses: Edges) -> np.ndarray:
    """For each value, whether some user cannot take it straight from the kernel that makes it."""
    is_read = (np.bincount(uses.values, minlength=len(graph)) > 1) | graph.mask(graph.outputs)
    is_kernel = graph.of_rules(lambda rule: bool(rule.flops or rule.inner or rule.is_kernel))
    phases = numbered(graph.phases)
    is_apart = (is_kernel | graph.port_mask)[uses.users] | (
        phases[uses.values] != phases[uses.users]
    )
    is_read[uses.values[is_apart]] = True
    is_view = graph.of_rules(lambda rule: rule.view)
    return uses.where(is_view[uses.users]).ancestors(is_read)


def _keeps_size(signature: Signature) -> bool:
    return any(operand.size == signature.spec.size for operand in signature.operands[:1])


def values_in_memory(graph: Graph, uses: Edges) -> np.ndarray:
    """For each value, whether it is written to memory, if it has these `uses`.

    Engines fuse an op into its only user, unless the op is a reduction, either is a contraction
    or reduces inside like a norm, or they lie in different phases.
    """
    computed, is_view = graph.mask(graph.computed), graph.of_rules(lambda rule: rule.view)
    stands_alone = graph.port_mask | graph.of_rules(lambda r: len(r.specs) > 1 or r.is_kernel)
    ends_kernel = graph.of_rules(lambda rule: bool(rule.flops or rule.reduced or rule.inner))
    is_written = stands_alone | (~is_view & (ends_kernel | _read_from_memory(graph, uses)))
    in_memory = graph.mask([*range(graph.first_op), *graph.followers]) | (computed & is_written)
    # A broadcast is not in memory at its own size.
    edges, shows_operand = graph.edges, is_view & graph.of_signatures(_keeps_size)
    return edges.where(shows_operand[edges.users] & (edges.slots == 0)).descendants(in_memory)


def _accumulates_contraction(graph: Graph, node: int) -> bool:
    """Whether an `nn.add` in a loop adds a contraction to the loop's running sum.

    The contraction's kernel does that as it writes, so only the reading of the sum is extra.
    """
    total, term = sorted(graph.operands[node])  # A port comes before the ops of the body.
    if any(len(graph.uses[each]) != 1 for each in (total, term, node)):
        return False
    ((user, _),) = graph.uses[node]
    is_carried = graph.is_port(total) and graph.leaders[user] == total
    contracts = graph.signatures[term].rule.flops > 0 and graph.spec(term) == graph.spec(node)
    return is_carried and contracts


def _slots(signature: Signature, read: tuple[bool, ...], written: bool) -> tuple[bool, ...]:
    return () if signature.rule.view else (*read, *[written] * len(signature.specs))


def materialized_slots(graph: Graph, in_memory: np.ndarray) -> list[tuple[bool, ...]]:
    """For each op, whether each slot goes through memory. A view has none."""
    edges, is_contraction = graph.edges, graph.contraction_mask
    is_read = in_memory[edges.values] | is_contraction[edges.users]
    read = by_node(is_read.tolist(), edges.users, len(graph))
    slots = list(map(cache(_slots), graph.signatures, read, in_memory.tolist()))
    is_add = graph.of_signatures(lambda signature: signature.kind.name == "nn.add")
    for node in (is_add & (np.array(graph.trips) > 1)).nonzero()[0].tolist():
        if _accumulates_contraction(graph, node):
            slots[node] = (*map(graph.is_port, graph.operands[node]), False)
    return slots
