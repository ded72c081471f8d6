"""The classic model's two measures of memory: what is resident, and the peak of what is live."""

from __future__ import annotations

import itertools
from functools import cache
from typing import NamedTuple

from parcomp.analysis.graph import Graph
from parcomp.analysis.peak_tensors import Held
from parcomp.analysis.tensor_kinds import GRADIENTS, OPTIMIZER_STATE, TensorKinds
from parcomp.api.options import Options, objectives_of
from parcomp.sharding.layout import shard_bytes

_WEIGHT_AND_GRADIENT = 2


class Lifetime(NamedTuple):
    """A node holds `tensors` tensors like its value, at the times `start <= t < end`."""

    tensors: int
    start: int
    end: int


Lifetimes = dict[int, Lifetime]
"""By node. A node that is left out takes no memory."""


def _is_resident(graph: Graph) -> list[bool]:
    """Used parameters, buffers and state, and all that depends on a trainable parameter."""
    roles = [argument.role for argument in graph.arguments]
    resident = graph.descendants(node for node, role in enumerate(roles) if role == "parameter")
    for node, role in enumerate(roles):
        resident[node] = role in ("parameter", "buffer", "state") and bool(graph.uses[node])
    return resident


def resident_lifetimes(graph: Graph) -> Lifetimes:
    """What `device_memory_capacity` limits: all that is resident, held at the same time."""
    at_once = Lifetime(tensors=1, start=0, end=1)
    return {node: at_once for node, resident in enumerate(_is_resident(graph)) if resident}


def resident_bytes(graph: Graph) -> int:
    return peak_bytes(graph, resident_lifetimes(graph))


def live_lifetimes(graph: Graph, options: Options) -> Lifetimes:
    """What `memory_limit` limits: each value until its last use. A time is the node that runs.

    The graph is only the forward pass. So in training, results are kept to the end for the
    backward pass, and a parameter also holds its gradient and the optimizer's state.
    """
    objectives, end = objectives_of(options), len(graph)
    kept_to_end = set(graph.outputs)
    parameter_tensors = 1
    if objectives:
        kept_to_end.update(resident_lifetimes(graph))
        state = max((len(o.optimizer.slots) for o in objectives if o.optimizer), default=0)
        parameter_tensors = _WEIGHT_AND_GRADIENT + state
    lifetimes = {}
    for node, argument in enumerate(graph.arguments):
        lifetimes[node] = Lifetime(parameter_tensors if argument.role == "parameter" else 1, 0, end)
    for node in (*graph.computed, *graph.followers):
        last_use = max([user for user, _ in graph.uses[node]], default=node)
        lifetimes[node] = Lifetime(
            1, graph.leaders[node], end if node in kept_to_end else last_use + 1
        )
    return lifetimes


def _profile(graph: Graph, lifetimes: Lifetimes) -> list[int]:
    """For a placed graph. It counts in Python's integers, which cannot overflow."""
    changes = [0] * (len(graph) + 1)
    memoised_bytes = cache(shard_bytes)
    for node, (tensors, start, end) in lifetimes.items():
        size = tensors * memoised_bytes(graph.spec(node), graph.layout(node))
        changes[start] += size
        changes[end] -= size
    return list(itertools.accumulate(changes))


def peak_bytes(graph: Graph, lifetimes: Lifetimes) -> int:
    return max(_profile(graph, lifetimes))


def live_at_peak(kinds: TensorKinds, options: Options) -> list[Held]:
    """The tensors at the peak of `live_lifetimes`."""
    graph = kinds.graph
    lifetimes = live_lifetimes(graph, options)
    profile = _profile(graph, lifetimes)
    peak, held = profile.index(max(profile)), []
    for node, (tensors, start, end) in lifetimes.items():
        if start <= peak < end:
            spec, layout = graph.spec(node), graph.layout(node)
            local = spec._replace(shape=layout.local_shape(spec.shape))
            own = [kinds.of_node[node], GRADIENTS, *itertools.repeat(OPTIMIZER_STATE, tensors)]
            held += [Held(kind, node, local, shard_bytes(spec, layout)) for kind in own[:tensors]]
    return held
