"""The parts of a plan that parcomp cannot see into, so that its figures are rough there."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from parcomp.analysis.graph import Graph
from parcomp.dialects.xla import OpaqueOp
from parcomp.ir.op import place_of


class OpaqueRow(NamedTuple):
    """An op that passes through to XLA."""

    name: str
    what: str
    is_split: bool
    cost: float
    """Of its own work in a step, which is taken to be the reading and writing of its tensors."""
    place: str | None


def opaque_rows(graph: Graph, op_cost: Callable[[int], float]) -> list[OpaqueRow]:
    rows = []
    for node in graph.computed:
        if isinstance(op := graph.op(node), OpaqueOp):
            is_split = any(layout.axes for layout in graph.layouts(node))
            what = op.signature.attrs["what"]
            rows.append(OpaqueRow(op.label, what, is_split, op_cost(node), place_of(op.location)))
    return rows


def clauses(graph: Graph, rows: list[OpaqueRow], show: Callable[[float], str]) -> list[str]:
    costs: dict[tuple[str, bool], float] = {}
    for row in sorted(rows, key=lambda row: -row.cost):
        costs[row.what, row.is_split] = costs.get((row.what, row.is_split), 0) + row.cost
    ops = ", ".join(
        f"{what} ({'split' if is_split else 'whole'}, {show(cost)})"
        for (what, is_split), cost in costs.items()
    )
    loops = (loop.op for loop in graph.loops if loop.op.conditional)
    trips = ", ".join(f"{op.trips:,}" for op in loops)
    return [
        *[f"no rule for {ops}"] * bool(ops),
        *[f"while loops priced at {trips} trips"] * bool(trips),
    ]
