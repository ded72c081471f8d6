"""Spreading splits from placed nodes to their neighbours, along the factors that they share."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from parcomp.analysis.graph import Graph
from parcomp.analysis.ports import arrival
from parcomp.ir.op import Signature
from parcomp.ir.template import Template
from parcomp.sharding.layout import Layout
from parcomp.sharding.rule import Placement


@lru_cache(maxsize=1 << 16)
def _adopted(
    signature: Signature, old: Placement, slot: int, layout: Layout, devices: int
) -> Placement:
    return signature.rule.adopt(old, slot, layout, devices)


class Edge(NamedTuple):
    """A value, by the slots in which its maker gives it and a user reads it."""

    maker: int
    maker_slot: int
    user: int
    user_slot: int


def edges_of(graph: Graph) -> list[Edge]:
    return [
        Edge(graph.leaders[operand], graph.slots[operand], graph.leaders[node], slot)
        for node, operands in enumerate(graph.operands)
        for slot, operand in enumerate(operands)
    ]


def propagate(
    signatures: Sequence[Signature],
    edges: Sequence[Edge],
    fixed: Sequence[Placement | None],
    wanted: Sequence[tuple[int, int, Layout]],
    devices: int,
) -> list[Placement]:
    """A placement for every node. The nearest fixed node wins, or else a `wanted` layout.

    Each of `wanted` is a node, one of its slots, and the layout for that slot.
    """
    neighbours: list[list[tuple[int, int, int]]] = [[] for _ in signatures]
    for maker, maker_slot, user, user_slot in edges:
        neighbours[maker].append((maker_slot, user, user_slot))
        neighbours[user].append((user_slot, maker, maker_slot))
    placements = [given or signature.rule.replicated for given, signature in zip(fixed, signatures)]
    queue = deque(node for node, given in enumerate(fixed) if given)

    def offer(node: int, slot: int, layout: Layout) -> None:
        if fixed[node] is None:
            grown = _adopted(signatures[node], placements[node], slot, layout, devices)
            if grown != placements[node]:
                placements[node] = grown
                queue.append(node)

    def drain() -> None:
        while queue:
            node = queue.popleft()
            layouts = signatures[node].rule.layouts(placements[node])
            for own, other, slot in neighbours[node]:
                offer(other, slot, layouts[own])

    drain()
    for node, slot, layout in wanted:
        offer(node, slot, layout)
    drain()
    return placements


@lru_cache(maxsize=1 << 12)
def place_template(
    template: Template,
    inputs: tuple[Layout, ...],
    outputs: tuple[Layout | None, ...],
    devices: int,
) -> list[Placement]:
    """Placements for a template's steps that suit the layouts at its boundary."""
    makers = template.makers
    edges = [
        Edge(*makers[operand], node, slot)
        for node, (_, operands) in enumerate(template.steps, len(inputs))
        for slot, operand in enumerate(operands)
    ]
    placements = propagate(
        [*map(arrival, template.inputs), *(signature for signature, _ in template.steps)],
        edges,
        [*(Placement(layout.dims) for layout in inputs), *[None] * len(template.steps)],
        [
            (*makers[n], layout)
            for n, layout in zip(template.outputs, outputs)
            if n is not None and layout
        ],
        devices,
    )
    return placements[len(inputs) :]
