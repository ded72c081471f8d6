"""A placed module with its price, and the summary of a search that the module carries."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from xdsl.dialects.builtin import ModuleOp

from parcomp.analysis.graph import Graph
from parcomp.analysis.liveness import memory_profile
from parcomp.api.options import Options
from parcomp.cost.prices import Prices
from parcomp.cost.simulation import Simulation, seconds_by_name
from parcomp.errors import ParcompError
from parcomp.ir.function import Function
from parcomp.ir.rewriting import cloned
from parcomp.passes.base import run_passes
from parcomp.passes.lowering.fuse_collectives import FuseCollectivesPass
from parcomp.passes.lowering.pipeline import Pipeline
from parcomp.passes.lowering.schedule import with_schedule
from parcomp.passes.planning.cost_models import CostModel, cost_model_of
from parcomp.passes.planning.rehearsal import rehearse
from parcomp.passes.settings import resolve
from parcomp.search.outcome import Outcome

SUMMARY = "dist.plan"
"""The module attribute that says which model made the placements, and what its search proved."""

_CACHE_KEY = "parcomp_pricing"


class Pricing(NamedTuple):
    """An analysis of a placed module: its graph, and what a cost model says of that."""

    graph: Graph
    outcome: Outcome
    model: CostModel


def lowered_peak(graph: Graph) -> int:
    lowered = rehearse(graph)
    if lowered.stages > 1:
        return Pipeline(lowered.module, finished=False).fullest.peak
    return int(memory_profile(lowered).max())


def simulated_seconds(graph: Graph, prices: Prices, work: Sequence[float]) -> float:
    """The step time of a graph without stages, with the buckets that its memory limit allows."""
    module = cloned(rehearse(graph).module)
    run_passes([FuseCollectivesPass()], module)
    function = with_schedule(module)
    simulation = Simulation(prices, seconds_by_name(graph, work, function.walk()))
    return simulation.timeline(function).seconds


def complete(graph: Graph, model: CostModel, search: bool) -> Pricing:
    """Lets the model place what is undecided, and writes the placements into the IR."""
    outcome = model.complete(graph, search, lambda: lowered_peak(graph))
    graph.store()
    return Pricing(graph, outcome, model)


def record(function: Function, pricing: Pricing) -> None:
    """Writes the summary, and leaves the analysis with the module to spare a second pricing."""
    _, outcome, model = pricing
    summary: dict[str, Any] = {"cost_model": model.name, "cost": f"{outcome.cost:.12g}"}
    if model.cluster:
        summary["cluster"] = model.cluster.name
    summary["optimal"] = outcome.optimal
    summary["lower_bound"] = f"{outcome.lower_bound:.12g}"
    summary["space"] = outcome.space
    function.set(SUMMARY, summary)
    function.module.__dict__[_CACHE_KEY] = pricing


def take_recorded(module: ModuleOp) -> Pricing | None:
    """The analysis that a strategy pass has just left, if one has."""
    return module.__dict__.pop(_CACHE_KEY, None)


def _summary(function: Function) -> dict[str, Any]:
    summary = function.setting(SUMMARY, {})
    if not isinstance(summary, dict):
        raise ParcompError(f"{SUMMARY} must be a dictionary; remove it", function.place)
    return summary


def forget_statistics(function: Function) -> None:
    """For a module that has changed since its search."""
    kept = {k: value for k, value in _summary(function).items() if k in ("cost_model", "cluster")}
    function.set(SUMMARY, kept)


def price(module: ModuleOp, options: Options) -> Pricing:
    """Prices a module as `shard` would read it. The search's statistics come from its summary."""
    summary = _summary(Function(module))
    options = resolve(Function(module), options.replace(cost_model=summary.get("cost_model")))
    model = cost_model_of(options)
    if model.cluster and model.cluster.name != summary.get("cluster"):
        raise ParcompError(
            f"this module was planned for the cluster {summary.get('cluster')}, not "
            f"{model.cluster.name}; give that cluster to see its plan",
            Function(module).place,
        )
    for step in model.prerequisites():
        if step.is_needed(Function(module)):
            run_passes([step], module)
    graph = Graph(Function(module))
    for node in graph.computed:
        graph.placements[node] = graph.placements[node] or graph.signatures[node].rule.replicated
    graph.arrive_as_first_used()
    pricing = complete(graph, model, search=False)
    if "lower_bound" not in summary:
        return pricing
    try:
        outcome = replace(
            pricing.outcome,
            cost=float(summary["cost"]),
            lower_bound=float(summary["lower_bound"]),
            optimal=bool(summary["optimal"]),
            space=str(summary["space"]),
        )
    except (KeyError, TypeError, ValueError):
        raise ParcompError(f"{SUMMARY} is damaged; plan again", graph.function.place) from None
    return pricing._replace(outcome=outcome)
