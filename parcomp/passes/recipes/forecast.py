"""Ranks recipes by a few formulas, so that only the promising ones need to be priced."""

from __future__ import annotations

import math
from functools import cache
from typing import NamedTuple

import numpy as np

from parcomp.analysis.sub_factors import IndexKind
from parcomp.api.recipe import FSDP, Recipe
from parcomp.cost.node_info import NodeInfo, Role
from parcomp.cost.step import StepCostModel
from parcomp.dialects.nn.experts import GroupedMatmulOp
from parcomp.passes.planning.shapes import Shape
from parcomp.passes.recipes.pricer import RecipePricer
from parcomp.pipeline.record import ONE_F_ONE_B, ZERO_BUBBLE_2P, most_deferred
from parcomp.pipeline.scheduler import in_flight_limit
from parcomp.sharding.layout import Axis
from parcomp.sharding.routes import Traffic
from parcomp.sharding.spec import ITEMSIZE

_SUM_BYTES = ITEMSIZE["f32"]
_PRODUCTS_A_BLOCK = 3.5
"""A layer of two blocks has about seven weight matrices."""
_REDUCTIONS_A_BLOCK = {"none": 2.5, "selective": 2.5, "full": 3.25}
"""Under tensor parallelism: one in each pass, and the gathers that are repeated."""
_EXCHANGES_A_BLOCK = 3
"""Under context parallelism, in tensors as large as the stream."""
_EXCHANGES_A_LAYER = {"none": 4, "selective": 5, "full": 6}
"""Under expert parallelism: there and back in each pass, and again for the replays."""


class Guess(NamedTuple):
    seconds: float
    peak_bytes: float


class _Totals(NamedTuple):
    """Of a whole step under one kind of recomputation, over all devices."""

    passes: float
    update: float
    """The seconds of the forward and backward passes, and of the optimizer."""
    launches: float
    """The host's seconds for one micro-batch."""
    kept: float
    """The bytes of the activations that wait for the backward pass."""
    transient: float
    """Those that come on top at the peak, such as the logits."""


class _Weights(NamedTuple):
    """The dense weights, or those of the experts."""

    elements: float
    matrices: float
    """How many tensors they are."""
    largest: float
    """The elements of the largest, which is an embedding or a head."""


def _has_batch(node: NodeInfo) -> bool:
    return any(part.kind == IndexKind.BATCH for parts in node.sub_factors for part in parts)


def _totals(model: StepCostModel) -> _Totals:
    graph, infos = model.graph, model.infos
    unsplit = [
        model.prices.op(x.signature, x.signature.rule.replicated, x.materialized) for x in infos
    ]
    seconds = model.runs * [price.compute for price in unsplit]
    is_update = np.array([info.phase == "update" for info in infos])
    launches = (model.runs * model.kernels)[~is_update].sum() * model.prices.cluster.host_launch
    is_activation = [x.role is Role.OP and (_has_batch(x) or not x.overlappable) for x in infos]
    held = model.memory.unsplit_profile(np.array(is_activation))
    products = [n for n in graph.computed if graph.signatures[n].rule.flops]
    kept = held[max((n for n in products if graph.phases[n] == "forward"), default=1) - 1]
    return _Totals(
        seconds[~is_update].sum(), seconds[is_update].sum(), launches, kept, held.max() - kept
    )


class RecipeForecast:
    def __init__(self, pricer: RecipePricer) -> None:
        self._pricer, self._prices = pricer, pricer.prices
        self._totals = cache(lambda recompute: _totals(pricer.unsplit(recompute)))
        self._collective = cache(self._price_collective)
        self._unevenness = cache(self._find_unevenness)
        model = pricer.unsplit("none")
        counts = np.bincount(model.group_of, model.graph.weights)
        weights = np.zeros((2, 3))
        state = routed = stream = products = 0.0
        self._compute_bytes = _SUM_BYTES
        for node, count, runs in zip(model.infos, counts, model.runs):
            if node.role in (Role.WEIGHT, Role.OPTIMIZER_STATE):
                state += count * node.spec.nbytes
            if node.role is Role.WEIGHT and len(node.spec.shape) > 1:
                own = weights[int(pricer.indices.has_experts(node))]
                own[:] = (
                    own[0] + count * node.spec.size,
                    own[1] + count,
                    max(own[2], node.spec.size),
                )
            if node.phase == "forward" and node.signature.rule.flops and runs:
                smallest = min(spec.nbytes for spec in (node.signature.operands[0], node.spec))
                itemsize = ITEMSIZE[node.signature.operands[0].dtype]
                self._compute_bytes = min(self._compute_bytes, itemsize)
                if node.signature.kind is GroupedMatmulOp:
                    routed += runs * max(node.signature.operands[0].nbytes, node.spec.nbytes)
                stream, products = stream + runs * smallest, products + runs
        self._dense, self._experts = map(_Weights._make, weights.tolist())
        self._state_bytes = state / max(weights[:, 0].sum(), 1)
        """For each element of the weights, with the optimizer's state."""
        self._routed_bytes = routed / max(self._experts.matrices, 1)
        """What a layer sends to its experts, for the whole batch."""
        self._expert_layers = self._experts.matrices / 2
        self._blocks = products / _PRODUCTS_A_BLOCK
        self._stream_bytes = stream / max(products, 1)
        if pricer.fold:
            self._blocks = len(pricer.blocks.sequence)
            self._stream_bytes = pricer.blocks.stream_bytes

    def _price_collective(self, kind: str, size: int, stride: int, size_bytes: float) -> float:
        if size == 1:
            return 0
        traffic = Traffic(kind, (Axis(size, stride),), round(size_bytes), size)
        return self._prices.collective(traffic, 1).seconds

    def _find_unevenness(self, stages: int, chunks: int, has_spare: bool) -> float:
        if self._pricer.fold is None or stages == 1:
            return 1
        blocks = self._pricer.blocks
        borders = blocks.between_layers(stages * chunks, balance=True)
        return blocks.unevenness(stages, borders, has_spare)

    def of(self, recipe: Recipe, trips: int) -> Guess:
        stages, recompute = recipe.stages, recipe.recompute or "none"
        totals, ranks = self._totals(recompute), self._pricer.function.ranks
        shape = Shape(stages, recipe.schedule or ONE_F_ONE_B, trips, recipe.chunks)
        work = math.hypot(totals.passes / ranks, totals.launches * trips / stages)
        each_trip = once = held = 0.0
        for weights, is_expert in ((self._dense, False), (self._experts, True)):
            if weights.elements:
                local, sent, sent_once, size = self._state(recipe, weights, is_expert, trips)
                work, each_trip, once = work + local, each_trip + sent, once + sent_once
                held += size
        once += totals.update / ranks * recipe.replicas * recipe.cp / recipe.shards
        if trips == 1:
            each_trip, once = each_trip + once, 0
        overlap = self._prices.cluster.overlap
        busy = work + each_trip * trips - min(overlap * each_trip * trips, work)
        busy += trips * self._activation_traffic(recipe, trips)
        # However the work is dealt out, one micro-batch must pass through all stages.
        busy *= max(1 + shape.bubble, stages / trips)
        busy *= self._unevenness(stages, recipe.chunks, trips > stages)
        stream = self._stream_bytes * stages / trips / ranks
        hops = 2 * (stages - 1) * recipe.chunks + 2 * trips * (shape.schedule == ONE_F_ONE_B)
        sends = hops * self._prices.send(0, ranks // stages, round(stream)) if stages > 1 else 0
        return Guess(busy + sends + once, held + self._activations(shape, totals))

    def _activations(self, shape: Shape, totals: _Totals) -> float:
        stages, schedule, trips, chunks = shape
        deferred = most_deferred(schedule, stages) if schedule == ZERO_BUBBLE_2P else 0
        in_flight = min(in_flight_limit(schedule, stages, 0, deferred, chunks) / chunks, trips)
        first, last = totals.kept * in_flight / stages, totals.kept / stages + totals.transient
        return max(first, last) * stages / trips / self._pricer.function.ranks

    def _activation_traffic(self, recipe: Recipe, trips: int) -> float:
        """The seconds of a stage for one micro-batch."""
        tp, cp, recompute = recipe.tp, recipe.cp, recipe.recompute or "none"
        share = 1 / (trips * recipe.replicas * cp)
        stream = self._stream_bytes * share
        block = _REDUCTIONS_A_BLOCK[recompute] * self._collective("all_reduce", tp, 1, stream)
        block += _EXCHANGES_A_BLOCK * self._collective("all_to_all", cp, tp, stream / tp)
        routed = self._collective("all_to_all", recipe.ep, 1, self._routed_bytes * share / tp)
        experts = self._expert_layers * _EXCHANGES_A_LAYER[recompute] * routed
        return (self._blocks * block + experts) / recipe.stages

    def _state(
        self, recipe: Recipe, weights: _Weights, is_expert: bool, trips: int
    ) -> tuple[float, float, float, float]:
        """What these weights cost a device: the seconds to add up their gradients, those of their
        traffic for each micro-batch and once a step, and their bytes."""
        ways = max(recipe.tp, recipe.ep) if is_expert else recipe.tp
        copies = self._pricer.function.ranks // recipe.stages // ways
        shards = max(recipe.shards * recipe.tp // ways, 1) if recipe.zero else 1
        elements, tensors = (
            weights.elements / recipe.stages / ways,
            weights.matrices / recipe.stages,
        )
        if not is_expert:  # The first stage has all of the embedding, beside its share of layers.
            elements += weights.largest / ways * max(1 - 2 / recipe.stages, 0)
        each = elements / tensors
        gather = tensors * self._collective("all_gather", shards, ways, each * self._compute_bytes)
        scatter = tensors * self._collective("reduce_scatter", shards, ways, each * _SUM_BYTES)
        across = "all_reduce", copies // shards, ways * shards, each * _SUM_BYTES / shards
        once = tensors * self._collective(*across)
        cast = self._compute_bytes if self._compute_bytes < _SUM_BYTES or recipe.zero else 0
        sums = _SUM_BYTES * elements / (shards if recipe.zero > 1 else 1)
        held = self._state_bytes * elements / shards + sums * (trips > 1)
        adding = trips * sums / self._prices.cluster.memory_bandwidth if trips > 1 else 0
        if recipe.zero == FSDP:
            return adding, 2 * gather + scatter, once, held + cast * elements / shards
        held += cast * elements
        if recipe.zero > 1:
            return adding, scatter, once + gather, held
        return adding, 0, once + gather + scatter, held
