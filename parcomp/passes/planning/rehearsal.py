"""A search lowers its last plan to measure it. The passes that follow take over that work."""

from __future__ import annotations

from typing import NamedTuple
from weakref import WeakKeyDictionary

from parcomp.analysis.graph import Graph
from parcomp.ir.function import Function
from parcomp.ir.rewriting import cloned
from parcomp.passes.base import Pass, scheduled
from parcomp.passes.lowering.insert_collectives import InsertCollectivesPass
from parcomp.passes.lowering.shard import ShardPass
from parcomp.sharding.rule import Placement


class Rehearsed(NamedTuple):
    """A pass, and a view of the function that it made."""

    step: Pass
    made: Function


_LATEST: WeakKeyDictionary[Graph, tuple[list[Placement | None], list[Rehearsed]]]
_LATEST = WeakKeyDictionary()


def rehearse(graph: Graph) -> Function:
    """The per-device program of the graph as it is placed now, which the caller must not change."""
    graph.store()
    module, steps = cloned(graph.function.module), []
    for wanted in (ShardPass(), InsertCollectivesPass()):
        for step in scheduled(wanted, module):
            # Both build a new function, and leave the one before it whole.
            step.transform(Function(module))
            steps.append(Rehearsed(step, Function(module)))
    if [type(step) for step, _ in steps] == [ShardPass, InsertCollectivesPass]:
        _LATEST[graph] = list(graph.placements), steps
    return steps[-1].made


def take_rehearsed(graph: Graph) -> list[Rehearsed]:
    """The passes that have already run on the graph as it is placed now, in their order."""
    placements, steps = _LATEST.pop(graph, (None, []))
    return steps if placements == graph.placements else []


def take_over(function: Function, rehearsed: Rehearsed) -> None:
    """Has the effect of the rehearsed pass."""
    function.take_body(rehearsed.made)
    function.set("dist.local", True)
