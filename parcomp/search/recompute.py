"""Choosing what to recompute: the least extra work with which a step's activations fit.

Each activation is dropped, kept or replayed. One that the backward pass reads is not dropped, and
neither is an operand of a replayed one. Keeping takes memory and replaying takes time, so this is
a problem for the solver as it stands.

It is solved before the ops are placed, for work and memory that are split evenly. The joint search
learns what the placed program needs beyond that, and asks again with less room.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from parcomp.analysis.activations import Activation
from parcomp.analysis.graph import Graph
from parcomp.analysis.liveness import profile
from parcomp.cost.step import StepCostModel
from parcomp.solver import FORBIDDEN, Infeasible, Problem, solve

_DROP, _KEEP, _REPLAY = range(3)
_OPERAND_TO_USER = np.zeros((3, 3), np.int64)
_OPERAND_TO_USER[_DROP, _REPLAY] = FORBIDDEN
_SAME = FORBIDDEN * (1 - np.eye(3, dtype=np.int64))

_UNITS_PER_SECOND = 1e12
_SOLVER_WORK = 100_000_000
"""About a tenth of a second."""
_SOLVER_GAP = 0.01
"""Of the time of the replays, which is itself a small part of a step."""


class Replays(NamedTuple):
    nodes: list[int]
    seconds: float
    """The work that they add on each device."""
    peak: float
    """The bytes on a device at the peak, if all is split evenly."""


class RecomputeSearch:
    def __init__(self, model: StepCostModel, activations: Sequence[Activation]) -> None:
        graph = model.graph
        self._activations = [each for each in activations if each.idle[0] < each.idle[1]]
        shares = model.memory.shares * graph.weights / graph.devices
        self._bytes = np.array([each.kept_bytes * shares[each.node] for each in self._activations])
        nodes = [each.node for each in self._activations]
        self._seconds = graph.weights[nodes] * [_replay_seconds(model, node) for node in nodes]
        self._needed = np.array([each.is_needed for each in self._activations], bool)
        number = {each.node: i for i, each in enumerate(self._activations)}
        self._edges = [
            (number[graph.leaders[operand]], user, 0)
            for user, each in enumerate(self._activations)
            for operand in graph.operands[each.node]
            if each.can_replay and graph.leaders[operand] in number
        ]
        self._ties = _ties(graph, nodes)
        # Only the moments at which some activation starts or stops waiting differ to the solver.
        held = model.memory.least_profile(graph.devices)
        idle = np.array([each.idle for each in self._activations], int).reshape(-1, 2)
        if graph.folding:  # The layers that are left out wait until the weighted one is done.
            until = graph.folding.visit_ends[idle[:, 1]] + 1
            idle[:, 1] = np.where(graph.weights[nodes] > 1, until, idle[:, 1])
        moments = np.unique([0, *idle.ravel()])
        self._idle = np.searchsorted(moments, idle)
        self._other_bytes = np.zeros(len(moments))
        self._other_bytes = np.maximum.reduceat(held, moments) - self._held(self._needed)

    def _held(self, kept: np.ndarray) -> np.ndarray:
        starts, ends = self._idle.T
        waiting = profile(starts, ends - 1, self._bytes * kept, len(self._other_bytes))
        return self._other_bytes + waiting

    def _replays(self, labels: np.ndarray) -> Replays:
        replayed = labels == _REPLAY
        nodes = [each.node for each in itertools.compress(self._activations, replayed)]
        peak = self._held(labels == _KEEP).max()
        return Replays(nodes, float(self._seconds[replayed].sum()), float(peak))

    def nothing(self) -> Replays:
        return self._replays(np.where(self._needed, _KEEP, _DROP))

    def everything(self) -> Replays:
        """Only what passes between layers is kept."""
        wanted = self._needed.copy()
        for operand, user, _ in reversed(self._edges):
            wanted[operand] |= wanted[user]
        can_replay = np.array([each.can_replay for each in self._activations], bool)
        return self._replays(np.where(wanted, np.where(can_replay, _REPLAY, _KEEP), _DROP))

    def within(self, limit: float, gap: float = _SOLVER_GAP) -> Replays:
        """The cheapest replays with a peak of at most `limit`, or else the leanest."""
        nothing, everything = self.nothing(), self.everything()
        if nothing.peak <= limit or not everything.nodes:
            return nothing
        limit = max(limit, everything.peak)
        try:
            solution = solve(self._problem(limit), work=_SOLVER_WORK, gap=gap)
        except Infeasible:
            return everything
        if solution.cost >= FORBIDDEN:
            return everything
        best = self._replays(solution.choices[: len(self._activations)])
        return best if best.seconds < everything.seconds else everything

    def _problem(self, limit: float) -> Problem:
        costs, usages = [], []
        for each, seconds, size in zip(self._activations, self._seconds, self._bytes):
            # Even a view costs something, or the solver would replay it for no gain.
            replay = 1 + round(seconds * _UNITS_PER_SECOND) if each.can_replay else FORBIDDEN
            costs.append([FORBIDDEN if each.is_needed else 0, 0, replay])
            usages.append([0, int(size), 0])
        intervals = list(map(tuple, self._idle.tolist()))
        for moment, size in enumerate(self._other_bytes):
            costs.append([0])
            usages.append([max(int(size), 0)])
            intervals.append((moment, moment + 1))
        edges, tables = self._edges + self._ties, [_OPERAND_TO_USER, _SAME]
        return Problem.build(costs, edges, tables, usages, intervals, int(limit))


def _ties(graph: Graph, nodes: Sequence[int]) -> list[tuple[int, int, int]]:
    """In a folded pipeline, each layer counts for a share of every stage. So they must replay the
    same, or the stage that really has a layer would hold more than its share."""
    if not (graph.folding and graph.folding.stages):
        return []
    firsts: dict[int, int] = {}
    pairs = [(firsts.setdefault(graph.folding.parts[node], i), i) for i, node in enumerate(nodes)]
    return [(first, other, 1) for first, other in pairs if first != other]


def _replay_seconds(model: StepCostModel, node: int) -> float:
    """A replay reads its operands from memory and writes its results there."""
    graph = model.graph
    signature = graph.signatures[node]
    materialized = () if signature.rule.view else (True,) * len(signature.tensors)
    price = model.prices.op(signature, signature.rule.replicated, materialized)
    return price.compute * graph.trips[node] / graph.devices
