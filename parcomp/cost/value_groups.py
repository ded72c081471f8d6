"""The uses of each value, and the values that any plan reshards alike."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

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


def uses_by_node(graph: Graph, needed: Sequence[bool]) -> list[list[Use]]:
    """The uses of each node's value: first as a result, then by the ops that are `needed`."""
    uses: list[list[Use]] = [[] for _ in range(len(graph))]
    for node, result in zip(graph.outputs, graph.results):
        user, pin = node, result.pin or result.layout
        if pin:
            pin = normalized(pin, graph.spec(node).shape)
        elif result.partner is not None:
            user = result.partner
        uses[node].append(Use(user, graph.slots[user], graph.phases[node], is_result=True, pin=pin))
    for node, users in enumerate(graph.uses):
        uses[node] += [Use(user, slot, graph.phases[user]) for user, slot in users if needed[user]]
    return uses


def group_values(
    uses: Sequence[Sequence[Use]],
    group_of: Sequence[int],
    infos: Sequence[NodeInfo],
    weights: np.ndarray,
) -> list[ValueGroup]:
    """Groups all values that a plan might reshard. `infos` has an entry for each node group."""
    alike: dict[tuple[int, tuple[Use, ...]], list[int]] = {}
    for node, own in enumerate(uses):
        info = infos[group_of[node]]
        # A scalar has only one layout, unless it is partial.
        if own and (info.spec.shape or info.may_be_partial):
            by_group = tuple(
                [Use(group_of[u.user], u.slot, u.phase, u.is_result, u.pin) for u in own]
            )
            alike.setdefault((group_of[node], by_group), []).append(node)

    def use_times(node: int) -> list[int]:
        """A result is resharded as soon as it is made."""
        return [node if use.is_result else use.user for use in uses[node]]

    return [
        ValueGroup(
            producer,
            own,
            np.array(nodes),
            np.array(list(map(use_times, nodes))).T,
            runs=int(weights[nodes].sum()) * infos[producer].trips,
        )
        for (producer, own), nodes in alike.items()
    ]
