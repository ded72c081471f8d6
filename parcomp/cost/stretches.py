"""Cuts a step into *stretches*: runs of nodes with one phase, which no loop begins or ends in.

A collective can hide only behind the work of its own stretch.
"""

from __future__ import annotations

import numpy as np

from parcomp.analysis.graph import Graph


class Stretches:
    """A *point* lies between two nodes: point `i` is just before the `i`th node to run.

    `parts` gives each node the number of its task, if a pipeline runs the step in several.
    """

    def __init__(self, graph: Graph, parts: np.ndarray | None = None) -> None:
        nodes = np.arange(len(graph))
        parts = np.zeros_like(nodes) if parts is None else parts
        self.order = np.argsort(parts, kind="stable")
        """The nodes, in the order in which they run."""
        position = np.argsort(self.order)

        borders = np.zeros(len(graph) + 1, int)
        # A reshard of a loop's input, or of what it yields, runs inside the loop.
        made_at, read_at = nodes.copy(), nodes.copy()
        bodies = np.zeros_like(nodes)
        for number, loop in enumerate(reversed(graph.loops), 1):
            bodies[loop.body] = number
            if loop.body:
                borders[[loop.body.start, loop.body.stop]] = 1
                made_at[loop.inputs] = loop.body.start
                read_at[loop.results] = loop.body.stop - 1
        self.made_at, self.read_at = made_at, read_at
        """For each node, the node beside which its value appears, and its operands are needed."""
        self.after_making = position[made_at] + (made_at == nodes)
        self.before_reading = position[read_at] + (read_at != nodes)

        blocks = borders.cumsum()[self.order]
        has_jumped = _changes(blocks) | _changes(parts[self.order])
        begins = has_jumped | _changes(_phases(graph, self.order))
        self.of_node = (begins.cumsum() - 1)[position]
        self.starts = np.flatnonzero(begins)
        self.ends = np.append(self.starts[1:], len(graph))
        self.is_cold = has_jumped[self.starts]
        """Whether nothing can be fetched for it before it starts."""
        self.parts = parts[self.order][self.starts]
        self.bodies = self.parts * (len(graph.loops) + 1) + bodies[self.order][self.starts]
        """A number for the task and the loop that it lies in. A bucket stays within those."""
        is_product = graph.contraction_mask
        products = np.append(0, is_product[self.order].cumsum())
        self.has_products = products[self.ends] > products[self.starts]
        self.products_before = products[position] - products[self.starts][self.of_node]
        self.products_after = products[self.ends][self.of_node] - products[position + 1]
        """For each node, how many products of its stretch run before it, and after it."""

    def __len__(self) -> int:
        return len(self.starts)


def _changes(values: np.ndarray) -> np.ndarray:
    """Where a value differs from the one before it. The first does."""
    return np.append(True, values[1:] != values[:-1])[: len(values)]


def _phases(graph: Graph, order: np.ndarray) -> np.ndarray:
    """Only products count, and after the last of them the update. Other nodes follow along, as
    constants have no phase and an imported step may mix in some of another."""
    phases = (~graph.in_phase("forward")).astype(int)[order]
    is_product = graph.contraction_mask[order]
    if not is_product.any():
        return np.zeros_like(phases)
    products = np.flatnonzero(is_product)
    latest = products[np.maximum(is_product.cumsum() - 1, 0)]
    found = phases[latest]
    updates = graph.in_phase("update")[order]
    updates[: products[-1] + 1] = False
    return np.where(np.maximum.accumulate(updates), -1, found)
