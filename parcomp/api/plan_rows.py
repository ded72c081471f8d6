"""A plan as rows for reports, which are the same under either cost model."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from enum import Enum
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from parcomp.analysis.liveness import memory_profile
from parcomp.analysis.strategies import Strategy, strategy_of
from parcomp.cost.prices import Prices
from parcomp.ir.function import Function
from parcomp.ir.op import PHASES, Signature, place_of
from parcomp.passes.planning.pricing import Pricing
from parcomp.sharding.layout import Layout
from parcomp.sharding.routes import Traffic
from parcomp.sharding.spec import Dims, Spec


class Unit(Enum):
    SECONDS = "seconds"
    BYTES = "bytes"
    SCORE = "score"
    """A number that means something only beside other plans' under the same cost model."""


class Tensor(NamedTuple):
    spec: Spec
    layout: Layout

    @property
    def local_shape(self) -> Dims:
        return self.layout.local_shape(self.spec.shape)


class ArgumentRow(NamedTuple):
    name: str
    role: str
    tensor: Tensor


class OpRow(NamedTuple):
    name: str
    kind: str
    """Such as `nn.matmul`."""
    phase: str
    place: str | None
    operands: tuple[Tensor, ...]
    results: tuple[Tensor, ...]
    strategy: Strategy
    cost: float
    """In the `cost_unit` of the rows."""
    is_major: bool
    """Whether it is a contraction, a window or a lookup, which a short listing should keep."""
    likeness: Hashable
    """Equal for ops that differ only in their names and their places, as in repeated layers."""


class MemoryTimeline(NamedTuple):
    held_bytes: np.ndarray
    """On one device: on entry, and then while each op of its program runs."""
    phase_starts: dict[str, int]
    """The position in `held_bytes` at which each phase begins."""


class PlanRows:
    """Each table is built when it is first read.

    `cost_unit` is that of the plan's cost and of its ops', `collective_unit` that of
    `collective_cost`, and `memory_limit` what a device may hold, if anything limits it.
    """

    def __init__(self, pricing: Pricing, final: Function) -> None:
        self._graph, self._outcome, model = pricing
        self._final = final
        self.memory_limit: int | None = model.options.memory_limit
        self.cost_unit, self.collective_unit = Unit.SCORE, Unit.BYTES
        self._prices: Prices | None = None
        if model.cluster:
            self.memory_limit = self.memory_limit or model.cluster.memory
            self.cost_unit = self.collective_unit = Unit.SECONDS
            self._prices = Prices(model.cluster)

    @cached_property
    def arguments(self) -> list[ArgumentRow]:
        graph = self._graph
        return [
            ArgumentRow(argument.name, argument.role, Tensor(graph.spec(node), graph.layout(node)))
            for node, argument in enumerate(graph.arguments)
        ]

    @cached_property
    def ops(self) -> list[OpRow]:
        """The ops that have a placement, in the order of the program."""
        graph, rows = self._graph, []
        tensors_of, is_major = cache(_tensors), cache(_is_major)
        for node in graph.computed:
            signature, layouts = graph.signatures[node], graph.layouts(node)
            operands, results = tensors_of(signature, layouts)
            row = OpRow(
                name=graph.name(node),
                kind=signature.kind.name,
                phase=graph.phases[node],
                place=place_of(graph.op(node).location),
                operands=operands,
                results=results,
                strategy=strategy_of(signature, layouts),
                cost=self._outcome.op_cost(node),
                is_major=is_major(signature),
                likeness=(signature, layouts),
            )
            rows.append(row)
        return rows

    @cached_property
    def memory(self) -> MemoryTimeline:
        # Counted, as ops that wait for a collective stand in a later phase. Constants have none.
        timed = [(time, op.phase) for time, op in enumerate(self._final.walk(), 1) if op.inputs]
        counts = Counter(phase for _, phase in timed)
        starts, earlier = {}, 0
        for phase in filter(counts.get, PHASES):
            starts[phase] = timed[earlier - 1][0] if earlier else 0
            earlier += counts[phase]
        return MemoryTimeline(memory_profile(self._final), starts)

    def collective_cost(self, traffic: Traffic) -> float:
        """Of one collective that moves `traffic.elements` bytes, before any overlap."""
        if self._prices is None:
            return traffic.sent
        return self._prices.collective(traffic, itemsize=1).seconds


def _tensors(
    signature: Signature, layouts: tuple[Layout, ...]
) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
    """The operands and the results. A rule numbers its results from the last slot backwards."""
    tensors, arity = tuple(map(Tensor, signature.tensors, layouts)), len(signature.operands)
    return tensors[:arity], tensors[arity:][::-1]


def _is_major(signature: Signature) -> bool:
    rule = signature.rule
    return rule.flops > 0 or any(factor.contiguous for factor in rule.factors)
