"""The uses of each value, and the values that any plan reshards alike."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from parcomp.analysis.edges import Edges, by_node, offsets
from parcomp.analysis.graph import Graph, normalized
from parcomp.cost.node_info import NodeInfo
from parcomp.sharding.layout import Layout

GroupLayouts = Sequence[tuple[Layout, ...]]
"""A plan as layouts: for each node group, the layout of each slot."""


class Use(NamedTuple):
    """A use of a value, which needs it in the layout of slot `slot` of `user`.

    A result of the program is a use too. Its `user` is the node whose layout it must have: the
    argument that it is paired with, as a new weight is with the old, or else its own node.
    """

    user: int
    """A node. In a `ValueGroup` it is a node group."""
    slot: int
    phase: str
    is_result: bool = False
    pin: Layout | None = None
    """The layout of a pinned result, which overrides the user's."""

    def needs(self, layouts: GroupLayouts) -> Layout:
        """For a use in a `ValueGroup`. A program's result is never left partial."""
        layout = self.pin or layouts[self.user][self.slot]
        return layout.without_partial if self.is_result else layout


class ValueGroup(NamedTuple):
    """Values of one node group whose uses are alike too, so that one price serves them all."""

    producer: int
    """The node group."""
    uses: tuple[Use, ...]
    nodes: np.ndarray
    """The node of each value."""
    use_times: np.ndarray
    """For each use, a row that says when it reads each value. A time is the node that runs."""
    runs: int
    """How many times a step pays for a reshard of this group."""


class Uses(NamedTuple):
    """The fields of all uses, sorted by value. A value's uses as a result come first."""

    edges: Edges
    phases: np.ndarray
    is_result: np.ndarray
    pins: np.ndarray


def all_uses(graph: Graph, needed: Sequence[bool]) -> Uses:
    """Those as a result, and those by the ops that are `needed`."""
    by_ops = graph.edges.where(np.array(needed, bool)[graph.edges.users])
    as_results = np.zeros((3, len(graph.outputs)), np.int64)
    pins = np.full(len(graph.outputs) + len(by_ops.values), None)
    for k, (node, result) in enumerate(zip(graph.outputs, graph.results)):
        user = node
        if pin := result.pin or result.layout:
            pins[k] = normalized(pin, graph.spec(node).shape)
        elif result.partner is not None:
            user = result.partner
        as_results[:, k] = node, user, graph.slots[user]
    edges = Edges(*np.concatenate([as_results, by_ops], axis=1))
    order = np.argsort(edges.values, kind="stable")
    edges, is_result = edges.where(order), order < len(graph.outputs)
    phases = np.array(graph.phases, object)[np.where(is_result, edges.values, edges.users)]
    return Uses(edges, phases, is_result, pins[order])


def group_values(
    uses: Uses, group_of: np.ndarray, infos: Sequence[NodeInfo], weights: np.ndarray
) -> list[ValueGroup]:
    """Groups all values that a plan might reshard. `infos` has an entry for each node group."""
    (values, users, slots), count = uses.edges, len(group_of)
    fields = group_of[users], slots, uses.phases, uses.is_result, uses.pins
    of_nodes = by_node(list(zip(*[field.tolist() for field in fields])), values, count)
    alike: dict[tuple[int, tuple], list[int]] = defaultdict(list)
    for node, key in enumerate(zip(group_of.tolist(), of_nodes)):
        alike[key].append(node)
    # A result is resharded as soon as it is made.
    times, starts = np.where(uses.is_result, values, users), offsets(values, count)
    groups = []
    for (producer, own), members in alike.items():
        info = infos[producer]
        # A scalar has only one layout, unless it is partial.
        if own and (info.spec.shape or info.may_be_partial):
            nodes = np.array(members)
            use_times = times[np.arange(len(own))[:, None] + starts[nodes]]
            runs = int(weights[nodes].sum()) * info.trips
            groups.append(ValueGroup(producer, tuple(map(Use._make, own)), nodes, use_times, runs))
    return groups
