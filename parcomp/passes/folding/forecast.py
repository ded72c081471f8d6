"""Guesses the step time of a pipeline's shape in a few formulas, to choose those worth a search.

It assumes the usual plan: tensor parallelism on the fewest devices that will do, weights that are
gathered once a step, and the cheapest replays that fit. No figure that a user sees comes from here.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from parcomp.analysis.strategies import divisors
from parcomp.api.options import AUTO, Options
from parcomp.cost.node_info import Role
from parcomp.cost.prices import Prices
from parcomp.cost.step import StepCostModel
from parcomp.ir.memory_record import FIXED_REPLAYS
from parcomp.passes.folding.blocks import Blocks
from parcomp.passes.folding.fold import Fold
from parcomp.passes.folding.planner import FoldedStep
from parcomp.passes.memory.recompute import find_activations
from parcomp.passes.planning.shapes import WEIGHT_AND_GRADIENT, Shape
from parcomp.pipeline.record import SPLIT_BACKWARD
from parcomp.pipeline.scheduler import in_flight_limit
from parcomp.search.recompute import RecomputeSearch
from parcomp.sharding.layout import Axis
from parcomp.sharding.routes import Traffic

_REDUCTIONS_A_BLOCK = 2.5
"""Tensor parallelism reduces once in each pass, and the backward pass gathers an input again."""
_FRONTIER_POINTS, _FRONTIER_GAP = 7, 0.15
_FOR_BUFFERS = 0.06
"""The share of the limit that goes to the buffers of single ops and collectives."""
_WAITING_GRADIENTS = 1.5
"""Under zero-bubble, a micro-batch whose weight gradients wait holds about this much more."""


class Guess(NamedTuple):
    is_too_large: bool
    seconds: float
    """With all replays, if it is too large. A search may still fit it."""
    reserved: float
    """What a device holds beyond an even split, such as gathered weights and their gradients."""


class Forecast:
    def __init__(self, fold: Fold, blocks: Blocks, rows: int, options: Options, prices: Prices):
        self._blocks, self._rows, self._prices = blocks, rows, prices
        self._limit = options.memory_limit or prices.cluster.capacity
        graph = FoldedStep(fold).graph(fold.function)
        model = StepCostModel(graph, prices, graph.placements)
        self._ranks = graph.function.ranks
        evenly = graph.devices / self._ranks
        self.least_seconds = model.least_seconds() * evenly
        """The step's work, split evenly over all devices."""
        self._launches = model.runs @ model.kernels * prices.cluster.host_launch
        """The host's seconds for one micro-batch, in all stages."""
        sizes = dict.fromkeys(Role, 0.0)
        for node, weight in enumerate(graph.weights[: graph.first_op].tolist()):
            sizes[model.infos[model.group_of[node]].role] += weight * graph.spec(node).nbytes
        self._weights = sizes[Role.WEIGHT]
        self._state = (sizes[Role.WEIGHT] + sizes[Role.OPTIMIZER_STATE]) / self._ranks
        search = RecomputeSearch(model, find_activations(graph))
        least, most = search.everything(), search.nothing()
        frontier = [least] if options.recompute in FIXED_REPLAYS else [most]
        if options.recompute == AUTO:
            limits = np.linspace(least.peak, most.peak, _FRONTIER_POINTS)
            frontier = [search.within(limit, _FRONTIER_GAP) for limit in limits]
        self._activations = sorted(each.peak * evenly - self._state for each in frontier)
        self._replays = sorted((each.seconds * evenly for each in frontier), reverse=True)
        """The seconds of the replays that leave each of `_activations`, for the whole batch."""

    def of(self, shape: Shape, unevenness: float = 1) -> Guess:
        """`unevenness` is the work that the slowest chunks hold a pipeline to, over the mean."""
        devices, host = self._ranks // shape.stages, self._prices.cluster.links[0].size
        sharing = devices * shape.micro_batches / self._rows
        degrees = [degree for degree in divisors(devices) if degree >= sharing] or [devices]
        usual = [degree for degree in degrees if degree <= host] or degrees[:1]
        return min(self._with_degree(shape, degree, unevenness) for degree in usual)

    def _with_degree(self, shape: Shape, degree: int, unevenness: float) -> Guess:
        stages, trips, devices = shape.stages, shape.micro_batches, self._ranks // shape.stages
        held = WEIGHT_AND_GRADIENT * self._weights / stages / degree
        limit = in_flight_limit(shape.schedule, stages, stage=0, chunks=shape.chunks)
        in_flight = min(limit / shape.chunks, trips)
        if shape.schedule in SPLIT_BACKWARD:
            in_flight *= _WAITING_GRADIENTS
        reserved = held + _FOR_BUFFERS * self._limit
        room = (self._limit - self._state - reserved) * trips / in_flight
        stream = self._blocks.stream_bytes / trips / devices
        reduction = self._collective("all_reduce", Axis(degree, 1), stream * degree)
        work = self.least_seconds + np.interp(room, self._activations, self._replays)
        work = np.hypot(work, self._launches * trips / stages)
        work += _REDUCTIONS_A_BLOCK * reduction * trips * len(self._blocks.sequence) / stages
        # With no micro-batch to spare, every message between chunks is waited for.
        hops = 2 * stages * (shape.chunks if trips <= stages else 1)
        sends = hops * self._prices.send(0, devices, round(stream))
        once = self._collective("all_gather", Axis(devices // degree, degree), held)
        seconds = float(work * unevenness * (1 + shape.bubble) + sends + once)
        return Guess(room < self._activations[0], seconds, reserved)

    def _collective(self, kind: str, axis: Axis, size: float) -> float:
        if axis.size == 1:
            return 0
        return self._prices.collective(Traffic(kind, (axis,), round(size), axis.size), 1).seconds
