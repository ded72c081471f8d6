"""Gives a plan under the time model the lower bound of all that its options leave open."""

from __future__ import annotations

import contextlib
from dataclasses import replace

from parcomp.analysis.factor_groups import factor_groups
from parcomp.analysis.graph import Graph
from parcomp.analysis.phases import infer_phases
from parcomp.api.options import AUTO, Options
from parcomp.cost.bound import LeastWork, filled_seconds, least_step_seconds
from parcomp.cost.prices import Prices
from parcomp.errors import ParcompError
from parcomp.ir.function import Function
from parcomp.ir.memory_record import FIXED_REPLAYS, MICRO_BATCHES, Rewrites
from parcomp.ir.rewriting import cloned
from parcomp.passes.folding.fold import Fold
from parcomp.passes.memory.recompute import has_marks
from parcomp.passes.memory.rewrites import replay, split_in_time
from parcomp.passes.memory.split_batch import batch_size
from parcomp.passes.planning.pricing import Pricing
from parcomp.passes.planning.stages import cut_into_stages, without_heavy_loops
from parcomp.pipeline.record import INTERLEAVED, ONE_F_ONE_B, PipelineRecord

_ROUNDING = 1e-9
"""The relative error of a sum of seconds."""


def with_bound(pricing: Pricing, searched: Function | None) -> Pricing:
    """`searched` is the step before a search rewrote it. Without one, only placements are open."""
    options, outcome, graph = pricing.model.options, pricing.outcome, pricing.graph
    assert options.cluster is not None
    prices = Prices(options.cluster, options.fusion_bytes)
    if searched is None:
        work = LeastWork(graph, prices, may_replay=False)
        bound, space = _seconds(work, graph.function.setting(MICRO_BATCHES, 1)), outcome.space
        if outcome.recipe:
            space = "all placements with the recipe's stages, micro-batches and recomputation"
    else:
        bound, space = _of_search(searched, graph, options, prices)
    optimal = abs(outcome.cost - bound) <= _ROUNDING * bound
    bound = outcome.cost if optimal else bound
    outcome = replace(outcome, lower_bound=bound, optimal=optimal, space=space)
    return pricing._replace(outcome=outcome)


def _seconds(work: LeastWork, micro_batches: int) -> float:
    """With the stages that the step is cut into."""
    stages = work.graph.function.stages
    seconds = least_step_seconds(work, stages, stages)
    return max(seconds, filled_seconds(work, micro_batches)) if stages > 1 else seconds


def _of_search(
    function: Function, planned: Graph, options: Options, prices: Prices
) -> tuple[float, str]:
    found = planned.function
    count = function.setting(MICRO_BATCHES) or options.micro_batches
    may_replay = options.recompute == AUTO and _was_short_of_memory(found, count)
    is_open = {"placements": True, "micro-batches": count == AUTO, "recomputation": may_replay}

    def least_work(step: Function) -> LeastWork:
        graph = _as_asked(step, options, may_replay, planned)
        return LeastWork(graph, prices, may_replay and "backward" in graph.phases)

    hosts, stages = function.ranks // prices.cluster.links[0].size, found.stages
    kind = "stages of whole hosts"
    if hosts % stages:  # Only a recipe has such stages.
        hosts, kind = function.ranks, "stages"
    is_open[kind] = options.stages == AUTO and hosts > 1
    is_open["schedules"] = options.stages != AUTO and stages > 1 and options.schedule == AUTO
    if is_open[kind]:
        seconds = least_step_seconds(least_work(_unrolled(function)), 1, hosts)
    elif stages == 1:
        seconds = least_step_seconds(least_work(function), 1, 1)
    elif options.schedule in (AUTO, INTERLEAVED) and Fold.of(function):
        # The search may deal out many small chunks, which leave next to no fill.
        seconds = least_step_seconds(least_work(_unrolled(function)), stages, stages)
    else:
        works = list(map(least_work, _cut(function, found, options, prices)))
        graph = works[0].graph
        most = batch_size(graph, factor_groups(graph)) if count == AUTO else int(count)
        seconds = min(_seconds(work, max(most, 1)) for work in works)
    *others, last = (name for name, value in is_open.items() if value)
    return seconds, f"all {', '.join(others)}{' and ' * bool(others)}{last} of this program"


def _was_short_of_memory(found: Function, asked_count: int | str) -> bool:
    """Only then does the search consider replays. A pipeline has micro-batches in any case."""
    rewrites = Rewrites.of(found)
    chose_count = asked_count == AUTO and rewrites.micro_batches > 1 and found.stages == 1
    return bool(rewrites.recomputed) or rewrites.loss_parts > 1 or chose_count


def _clone(function: Function) -> Function:
    return Function(cloned(function.module))


def _unrolled(function: Function) -> Function:
    """As a pipeline runs it."""
    has_loops = any(op.has_body for op in function.ops)
    return without_heavy_loops(_clone(function)) if has_loops else function


def _cut(function: Function, found: Function, options: Options, prices: Prices) -> list[Function]:
    """The step as the plan cuts it, and as the other schedules that are open would."""
    record = PipelineRecord.of(found)
    steps = [cut_into_stages(_clone(function), found.stages, record.schedule, prices, record.cuts)]
    if options.schedule == AUTO:
        other = ONE_F_ONE_B if record.schedule == INTERLEAVED else INTERLEAVED
        with contextlib.suppress(ParcompError):  # Too few ops for its chunks.
            steps.append(cut_into_stages(_clone(function), found.stages, other, prices))
    return steps


def _as_asked(function: Function, options: Options, may_replay: bool, planned: Graph) -> Graph:
    """The step with only the rewrites that were asked for, as further loops only add work."""
    count = 1 if options.micro_batches == AUTO else int(options.micro_batches)
    if count > 1 or options.recompute in FIXED_REPLAYS or has_marks(function):
        function = replay(split_in_time(_clone(function), count, 1), setting=options.recompute)
    graph = planned if planned.function.func is function.func else Graph(function)
    if may_replay and "backward" not in graph.phases:
        graph = Graph(_clone(function))
        infer_phases(graph, assume_step=True)
    return graph
