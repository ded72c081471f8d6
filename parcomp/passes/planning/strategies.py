"""The passes that give every op a placement. Each keeps the pins, and prices its plan."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from xdsl.dialects.builtin import ModuleOp

from parcomp.analysis.graph import Graph
from parcomp.analysis.liveness import memory_profile
from parcomp.analysis.propagation import propagate
from parcomp.api import plan_file
from parcomp.api.options import Options
from parcomp.dialects.nn.elementwise import Elementwise
from parcomp.errors import ParcompError
from parcomp.ir.function import Function
from parcomp.ir.rewriting import cloned
from parcomp.passes.base import Pass, run_passes
from parcomp.passes.lowering.insert_collectives import InsertCollectivesPass
from parcomp.passes.lowering.shard import ShardPass
from parcomp.passes.settings import Lowering
from parcomp.passes.training.decompose import DecomposePass
from parcomp.search.classic import search as classic
from parcomp.search.classic.splits import batch_split
from parcomp.search.outcome import Outcome
from parcomp.search.random_plan import place_randomly
from parcomp.search.timed import search as timed
from parcomp.support.units import show_bytes

_NOTABLE_BYTES = 1 << 10


class Planned(NamedTuple):
    graph: Graph
    outcome: Outcome
    options: Options


def last_search(module: ModuleOp) -> Planned | None:
    """The priced graph that a strategy pass left with the module, to spare a second pricing."""
    return module.__dict__.get("_planned")


def _warn_of_unsplittable(graph: Graph) -> None:
    def is_stuck(signature: Any) -> bool:
        largest = max(spec.nbytes for spec in (*signature.operands, signature.spec))
        return largest >= _NOTABLE_BYTES and math.prod(f.size for f in signature.rule.factors) < 2

    verdicts = {
        signature: is_stuck(signature)
        for signature in {graph.signatures[n] for n in graph.computed}
    }
    if graph.devices > 1 and (
        stuck := [n for n in graph.computed if verdicts[graph.signatures[n]]]
    ):
        names = ", ".join(f"{graph.name(n)} ({graph.op(n).name})" for n in stuck[:3])
        held = sum(spec.nbytes for n in stuck for spec in graph.signatures[n].operands)
        graph.warn(
            f"no split fits {names}{', ...' * (len(stuck) > 3)}, so each of the {graph.devices} "
            f"devices repeats that work, replicated, "
            f"and must get all {show_bytes(held)} of operands",
        )


def _peak(graph: Graph) -> int:
    """The peak memory of the program that the placements so far would lower to."""
    graph.store()
    module = cloned(graph.function.module)
    run_passes([ShardPass(), InsertCollectivesPass()], module)
    return int(memory_profile(Function(module)).max())


@dataclass(frozen=True)
class StrategyPass(Pass):
    options: Options
    """Resolved for the module. They choose the cost model and tune its search."""

    searches: ClassVar[bool] = False

    def prerequisites(self) -> Sequence[Pass]:
        return (DecomposePass(),) if self.options.cost_model == "time" else ()

    def place(self, graph: Graph, options: Options) -> None:
        """Decides what this pass decides before the cost model has its say."""

    def transform(self, function: Function) -> None:
        options = self.options
        Lowering.implied_by(options).store(function)
        graph = Graph(function)
        self.place(graph, options)
        if options.cost_model == "time":
            outcome = timed.search(graph, options, self.searches, lambda: _peak(graph))
        else:
            outcome = classic.search(graph, options, self.searches)
        _warn_of_unsplittable(graph)
        graph.store()
        summary = {"cost_model": options.cost_model, "cost": f"{outcome.cost:.12g}"}
        if options.cost_model == "time" and options.cluster:
            summary["cluster"] = options.cluster.name
        function.set("dist.plan", summary | {"optimal": outcome.optimal})
        function.module.__dict__["_planned"] = Planned(graph, outcome, options)


@dataclass(frozen=True)
class SearchStrategiesPass(StrategyPass):
    """Finds the cheapest plan that keeps the pins and fits in memory (mode `auto`)."""

    name = "search-strategies"
    searches = True


@dataclass(frozen=True)
class DefaultStrategiesPass(StrategyPass):
    """Splits each op that has no pin by batch (modes `semi-auto` and `data-parallel`)."""

    name = "default-strategies"

    def place(self, graph: Graph, options: Options) -> None:
        batches = {
            argument.name: graph.spec(node).shape[0]
            for node, argument in enumerate(graph.arguments)
            if argument.role == "batch" and graph.spec(node).shape
        }
        for name, rows in batches.items():
            if options.mode == "data-parallel" and rows == 1 < graph.devices:
                raise ParcompError(
                    f"the batch {name!r} has one row, which {graph.devices} devices cannot share; "
                    "use a larger batch, or the mode auto",
                    graph.function.place,
                )
        # The time model sees the whole step, so it follows the batch dim itself.
        for node in graph.computed if options.cost_model == "classic" else ():
            if graph.placements[node] is None:
                found, sizes = graph.signatures[node], batches.values()
                graph.placements[node] = batch_split(found, graph.devices, sizes)


@dataclass(frozen=True)
class PropagateStrategiesPass(StrategyPass):
    """Spreads the pins' splits along shared factors, nearest pin first (mode `propagate`).

    A batch's own split spreads afterwards, where it still can. What nothing reaches runs whole.
    """

    name = "propagate-strategies"

    def place(self, graph: Graph, options: Options) -> None:
        pins = list(graph.placements)
        wanted = [(n, result.pin) for n, result in zip(graph.outputs, graph.results) if result.pin]
        for node, argument in enumerate(graph.arguments):
            if pins[node] and not argument.pin:
                pins[node] = None
                wanted.append((node, graph.layouts(node)[-1]))
        spread = propagate(graph.signatures, graph.operands, pins, wanted, graph.devices)
        for node in graph.computed:
            graph.placements[node] = spread[node]


@dataclass(frozen=True)
class RandomStrategiesPass(StrategyPass):
    """Gives each op and argument that has no pin a random legal placement, from `random_plan`."""

    name = "random-strategies"

    def place(self, graph: Graph, options: Options) -> None:
        place_randomly(graph, options.random_plan or 0, options.plain_boundaries)


@dataclass(frozen=True)
class LoadPlanPass(StrategyPass):
    """Takes the placements from the plan file `plan`."""

    name = "load-plan"

    def place(self, graph: Graph, options: Options) -> None:
        plan_file.place(graph, options)


@dataclass(frozen=True)
class ElementwiseFollowPass(Pass):
    """Marks each elementwise op of one operand `follows`.

    The classic search then splits it just as its uses need it, so a weight's cast is split as
    its matmul reads it.
    """

    name = "elementwise-follow"

    def transform(self, function: Function) -> None:
        for op in function.ops:
            if isinstance(op, Elementwise) and len(op.inputs) == 1:
                op.set_attribute("follows", True)
