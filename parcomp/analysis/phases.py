"""Telling forward, backward and update apart in a training step that came as one program."""

from __future__ import annotations

from collections import Counter

import numpy as np

from parcomp.analysis.graph import Graph
from parcomp.analysis.liveness import memory_profile
from parcomp.ir.op import Signature
from parcomp.sharding.spec import FLOATS, Dims

_MOST_DATA_ARGUMENTS = 4
"""A step takes few floats of which it returns no gradient or next value."""


def _outline(shape: Dims) -> Dims:
    return tuple(sorted(size for size in shape if size > 1))


def _loss_of_one_trip(graph: Graph, loss: int) -> int:
    """A loop over micro-batches has the loss in its body: its last step that reads a tensor."""
    feeds_loss = graph.ancestors([loss])
    for node in reversed(graph.computed):
        in_body = graph.trips[node] > 1 and not graph.is_port(node)
        if feeds_loss[node] and in_body and any(x.shape for x in graph.signatures[node].operands):
            return node
    return loss


def _end_of_forward(graph: Graph) -> int:
    """The loss, or without one the op at which the most is live."""
    flops = np.cumsum(graph.of_rules(lambda rule: rule.flops, float) * np.array(graph.trips, float))
    for node, result in zip(graph.outputs, graph.results):
        is_loss = result.partner is None and graph.spec(node) in {((), d) for d in FLOATS}
        # A scalar that comes after nearly all the work is a metric, such as a gradient norm.
        if is_loss and 0 < flops[node] < 0.7 * flops[-1]:
            return node
        if is_loss and graph.loops:
            node = _loss_of_one_trip(graph, node)
            if 0 < flops[node] < 0.7 * flops[-1]:
                return node
    ops, peak = list(graph.function.walk()), int(memory_profile(graph.function).argmax())
    return graph.node_of(ops[peak - 1].result) if peak else graph.first_op - 1


def returns_like_arguments(graph: Graph) -> bool:
    """Whether it gives a value like each argument but a few, as gradients or new weights are."""
    floats = [graph.spec(n) for n in range(graph.first_op) if graph.spec(n).dtype in FLOATS]
    returned = Counter(graph.spec(node) for node in graph.outputs)
    matched = sum((Counter(spec for spec in floats if spec.shape) & returned).values())
    return matched >= max(len(floats) - _MOST_DATA_ARGUMENTS, len(floats) / 3, 1)


def infer_phases(graph: Graph, assume_step: bool = False) -> None:
    """The update is the tail of the program in which all has the shape of some state.

    A step that donates no state is known only by its results, and only if `assume_step`.
    """
    updated = [r.updates for r in graph.results if r.updates is not None]
    states = [node for node in updated if graph.arguments[node].role == "state"]
    if any(phase != "forward" for phase in graph.phases):
        return
    if not states and not (assume_step and returns_like_arguments(graph)):
        return
    outlines = {(), *(_outline(graph.spec(node).shape) for node in states)}
    end = _end_of_forward(graph)

    def may_update(signature: Signature) -> bool:
        shaped = all(_outline(spec.shape) in outlines for spec in signature.tensors)
        return shaped and len(signature.specs) == 1 and not signature.rule.flops

    follows_loss = graph.mask(graph.computed) & ~graph.port_mask & (np.arange(len(graph)) > end)
    candidates = follows_loss & graph.of_signatures(may_update) & (np.array(graph.trips) == 1)
    precedes_update = graph.edges.ancestors(~candidates).tolist()
    for node in follows_loss.nonzero()[0].tolist():
        graph.phases[node] = "backward" if precedes_update[node] else "update"
        graph.op(node).set_attribute("phase", graph.phases[node])
    for node in graph.followers:
        graph.phases[node] = graph.phases[graph.leaders[node]]
    for loop in graph.loops:
        graph.assign_port_phases(loop)
        if loop.inputs.start > end:
            loop.op.set_attribute("phase", "backward")
