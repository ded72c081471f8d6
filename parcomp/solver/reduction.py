"""Shrinks a problem without changing its optimum, and carries plans between the two."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from parcomp._native.contraction import Contraction
from parcomp._native.memory import Memory
from parcomp._native.pruning import prune
from parcomp.solver.incumbent import Task
from parcomp.solver.kernels import PairwiseGraph
from parcomp.solver.problem import Choices, Ints


@dataclass(frozen=True)
class Round:
    """Node `v` takes `follows[first[v] + c]` when the merged node `group[v]` takes `c`."""

    group: Choices
    first: Ints
    follows: Choices
    roots: Choices
    node_start: Ints

    def expand(self, plan: Choices) -> Choices:
        return self.follows[self.first + plan[self.group]]

    def project(self, plan: Choices) -> Choices:
        """Each group takes its root's choice, or its first if that one was dropped."""
        owner = np.repeat(np.arange(len(self.roots)), np.diff(self.node_start))
        choice = np.arange(len(owner)) - self.node_start[owner]
        root = self.roots[owner]
        same = self.follows[self.first[root] + choice] == plan[root]
        smaller = np.zeros(len(self.roots), np.int32)
        smaller[owner[same]] = choice[same]
        return smaller


@dataclass(frozen=True)
class Reduction:
    """A problem in which a plan below FORBIDDEN costs what its expansion costs in the original."""

    graph: PairwiseGraph
    memory: Memory
    rounds: tuple[Round, ...] = ()

    def expand(self, plan: Choices) -> Choices:
        for step in reversed(self.rounds):
            plan = step.expand(plan)
        return plan

    def project(self, plan: Choices) -> Choices:
        for step in self.rounds:
            plan = step.project(plan)
        return plan


def reduce(graph: PairwiseGraph, memory: Memory, work: float) -> Task[Reduction | None]:
    """Prunes and contracts while that pays. None proves that every plan costs FORBIDDEN or more."""
    rounds = []
    while graph.nodes and (needed := _round_work(graph)) <= work:
        work -= needed
        alive = np.empty(graph.choices, np.uint8)
        if not prune(graph, memory, alive):
            return None
        yield needed / 2
        contraction, before = Contraction(graph, memory, alive), graph
        graph, memory = contraction.build()
        rounds.append(Round(*contraction.mapping()))
        yield needed / 2
        if graph.choices + graph.edges >= 0.995 * (before.choices + before.edges):
            break
    return Reduction(graph, memory, tuple(rounds))


def _round_work(graph: PairwiseGraph) -> float:
    return 400 * (graph.nodes + graph.edges) + 30 * graph.entries
