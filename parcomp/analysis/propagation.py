"""Spreading splits from placed nodes to their neighbours, along the factors that they share."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from functools import lru_cache

from parcomp.analysis.graph import arrival
from parcomp.ir.op import Signature
from parcomp.ir.template import Template
from parcomp.sharding.layout import Layout
from parcomp.sharding.rule import RESULT, Placement
from parcomp.sharding.spec import Dims


@lru_cache(maxsize=1 << 16)
def _adopted(
    signature: Signature, old: Placement, slot: int, layout: Layout, devices: int
) -> Placement:
    return signature.rule.adopt(old, slot, layout, devices)


def propagate(
    signatures: Sequence[Signature],
    operands: Sequence[Dims],
    fixed: Sequence[Placement | None],
    wanted: Sequence[tuple[int, Layout]],
    devices: int,
) -> list[Placement]:
    """A placement for every node. The nearest fixed node or `wanted` result layout wins."""
    neighbours: list[list[tuple[int, int, int]]] = [[] for _ in signatures]
    for node, inputs in enumerate(operands):
        for slot, operand in enumerate(inputs):
            neighbours[operand].append((RESULT, node, slot))
            neighbours[node].append((slot, operand, RESULT))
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
    for node, layout in wanted:
        offer(node, RESULT, layout)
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
    placements = propagate(
        [*map(arrival, template.inputs), *(signature for signature, _ in template.steps)],
        [*[()] * len(inputs), *(operands for _, operands in template.steps)],
        [*(Placement(layout.dims) for layout in inputs), *[None] * len(template.steps)],
        [(n, layout) for n, layout in zip(template.outputs, outputs) if n is not None and layout],
        devices,
    )
    return placements[len(inputs) :]
