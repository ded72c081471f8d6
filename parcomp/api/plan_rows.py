"""A plan as rows for reports, which are the same under either cost model."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from enum import Enum
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from parcomp.analysis.arithmetic import model_flops
from parcomp.analysis.liveness import memory_profile
from parcomp.analysis.peak_tensors import Held, held_values
from parcomp.analysis.strategies import Strategy, strategy_of
from parcomp.analysis.tensor_kinds import TensorKinds
from parcomp.api import opaque_rows, plan_words
from parcomp.api.module_names import ModuleNames, folded, pattern_of
from parcomp.api.options import given
from parcomp.api.timing import Timing, timing_of, with_collectives
from parcomp.cost.cluster import data_sheet_rate
from parcomp.cost.prices import Prices
from parcomp.dialects.nn.attention import AttentionRule
from parcomp.ir.function import Function
from parcomp.ir.op import PHASES, Signature, place_of
from parcomp.passes.lowering.pipeline import Pipeline
from parcomp.passes.planning.pricing import Pricing
from parcomp.sharding.layout import Layout
from parcomp.sharding.routes import Traffic
from parcomp.sharding.spec import Dims, DType, Spec
from parcomp.support.units import show_seconds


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
    """Of all its runs in a step, in the `cost_unit` of the rows."""
    is_major: bool
    """Whether it is a contraction, a window or a lookup, which a short listing should keep."""
    likeness: Hashable
    """Equal for ops that differ only in their names and their places, as in repeated layers."""
    module: str
    """The user's module that it belongs to, or else the user's op that it came from."""


class ModuleRow(NamedTuple):
    """A module, or the same one in all layers that are split alike."""

    name: str
    """Such as `layers.*.mlp.up`."""
    times: int
    main: OpRow
    """The most expensive op of the first of them, and a forward one if it has any."""
    cost: float
    """Of all their ops, in all phases of a whole step."""


class HeldRow(NamedTuple):
    """Tensors at the peak of memory that differ only in their layer."""

    name: str
    times: int
    kind: str
    local: Spec
    bytes: int
    """Of them all."""
    place: str | None


class Arithmetic(NamedTuple):
    """The model's own work in a step, and the rate that MFU holds it against."""

    flops: int
    dtype: DType
    """That of most of the work."""
    device_rate: float
    is_data_sheet: bool
    """Otherwise the rate is one that the devices reach, as a cluster file gives it."""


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
        self._final, self._model = final, model
        self.kinds = TensorKinds(self._graph)
        self._names = ModuleNames(self.kinds)
        self.memory_limit: int | None = model.options.memory_limit
        self.cost_unit, self.collective_unit = Unit.SCORE, Unit.BYTES
        self._prices: Prices | None = None
        if model.cluster:
            self.memory_limit = self.memory_limit or model.cluster.capacity
            self.cost_unit = self.collective_unit = Unit.SECONDS
            self._prices = Prices(model.cluster)

    @cached_property
    def lowered(self) -> Function:
        return with_collectives(self._graph, self._final)

    @property
    def stages(self) -> int:
        return self._graph.function.stages

    @cached_property
    def pipeline(self) -> Pipeline | None:
        """None without stages."""
        if self.stages == 1:
            return None
        return Pipeline(self.lowered.module)

    @cached_property
    def timing(self) -> Timing | None:
        """None without a cluster."""
        if self._prices is None:
            return None
        program = self.pipeline or self.lowered
        return timing_of(self._graph, self._outcome.work(), self._prices, program)

    @cached_property
    def seconds_by_kind(self) -> dict[str, float]:
        """How the mean device spends a step. They add up to its time."""
        assert self.timing is not None
        graph, timing = self._graph, self.timing
        work = self._outcome.work()
        replays = (node for node in graph.computed if graph.op(node).attribute("replays"))
        replayed = sum(work[node] for node in replays) / graph.function.stages
        computed = sum(work) / graph.function.stages
        bubble = timing.bubble * timing.seconds
        return {
            "computation": computed - replayed,
            "recomputation": replayed,
            "communication": timing.seconds - computed - bubble,
            "bubble": bubble,
        }

    @cached_property
    def faster_on_fewer(self) -> tuple[int, float] | None:
        return self._outcome.faster_on_fewer()

    @property
    def has_considered_stages(self) -> bool:
        return "stages" in given(self._model.options)

    @cached_property
    def arguments(self) -> list[ArgumentRow]:
        graph = self._graph
        return [
            ArgumentRow(argument.name, argument.role, Tensor(graph.spec(node), graph.layout(node)))
            for node, argument in enumerate(graph.arguments)
        ]

    @cached_property
    def ops(self) -> list[OpRow]:
        """The ops that have a placement, in the order of the program. A loop's port counts only if
        it reshards."""
        graph, rows = self._graph, []
        tensors_of, is_major = cache(_tensors), cache(_is_major)
        for node in graph.computed:
            signature, layouts = graph.signatures[node], graph.layouts(node)
            named = self._names.behind(node)
            if graph.is_port(node) and not self._reshards(node):
                continue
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
                module=self._names.module(named) or self._names.origin(named),
            )
            rows.append(row)
        return rows

    def _reshards(self, port: int) -> bool:
        graph = self._graph
        if graph.is_source(self._names.behind(port)):
            return False
        return graph.layout(graph.operands[port][0]) != graph.layouts(port)[0]

    @cached_property
    def modules(self) -> list[ModuleRow]:
        """In the order of the program."""
        ops_of: dict[str, list[OpRow]] = {}
        for op in self.ops:
            ops_of.setdefault(op.module, []).append(op)
        families: dict[Hashable, list[ModuleRow]] = {}
        for name, ops in ops_of.items():
            main = max(ops, key=lambda op: (op.phase == "forward", op.is_major, op.cost))
            row = ModuleRow(name, 1, main, sum(op.cost for op in ops))
            # Which small op costs the most turns on what is fused, so only their results count.
            spec, layout = main.results[0]
            likeness = main.likeness if main.is_major else (spec.shape, layout)
            families.setdefault((pattern_of(name), likeness), []).append(row)
        rows = [
            ModuleRow(
                folded([row.name for row in family]),
                len(family),
                family[0].main,
                sum(row.cost for row in family),
            )
            for family in families.values()
        ]
        positions = {op.name: position for position, op in enumerate(self.ops)}
        return sorted(rows, key=lambda row: positions[row.main.name])

    @cached_property
    def ports(self) -> dict[str, str]:
        """For each port of a loop, the name of the value that it passes on."""
        graph = self._graph
        nodes = (node for loop in graph.loops for node in (*loop.inputs, *loop.results))
        return {graph.name(n): graph.name(self._names.behind(n)) or graph.name(n) for n in nodes}

    @cached_property
    def clauses(self) -> list[str]:
        """The plan in the words of the field."""
        stages = []
        if self.pipeline and self.timing:
            stages = [plan_words.pipeline_clause(self.pipeline, self.timing.bubble)]
        show = show_seconds if self.cost_unit is Unit.SECONDS else "{:,.2f}".format
        rough = opaque_rows.clauses(self._graph, self.opaque, show)
        return stages + plan_words.clauses(self.kinds, self._names) + rough

    @cached_property
    def opaque(self) -> list[opaque_rows.OpaqueRow]:
        return opaque_rows.opaque_rows(self._graph, self._outcome.op_cost)

    @property
    def workload(self) -> str | None:
        """What was made of a config, whose sizes and optimizer may all be defaults."""
        return plan_words.workload(self._graph, self._model.options)

    @property
    def examples(self) -> int | None:
        return self.kinds.examples

    @property
    def is_transformer(self) -> bool:
        return any(isinstance(x.rule, AttentionRule) for x in set(self._graph.signatures))

    @property
    def tokens(self) -> int | None:
        """Those of a whole step, if the module says."""
        tokens = self._graph.function.setting("parcomp.tokens")
        return tokens if type(tokens) is int else None

    @cached_property
    def arithmetic(self) -> Arithmetic | None:
        """None without a cluster, or without products."""
        cluster, flops = self._model.cluster, model_flops(self._graph)
        if cluster is None or not flops.total():
            return None
        dtype = flops.most_common(1)[0][0]
        peak = data_sheet_rate(cluster, dtype)
        return Arithmetic(flops.total(), dtype, peak or cluster.rate(dtype), peak is not None)

    @cached_property
    def held(self) -> list[Held]:
        """Each tensor at the peak of memory."""
        if self.pipeline:
            return held_values(self.kinds, self.pipeline.function, self.pipeline.values_at_peak())
        return self._model.held_at_peak(self.kinds, self._final)

    @cached_property
    def largest(self) -> list[HeldRow]:
        """The tensors at the peak, from the family that takes the most."""
        graph = self._graph
        families: dict[Hashable, list[HeldRow]] = {}
        for kind, node, local, size in self.held:
            name = "a constant" if node is None else graph.name(node).partition("$")[0]
            row = HeldRow(name, 1, kind, local, size, self._place(node))
            families.setdefault((pattern_of(name), kind, local), []).append(row)
        rows = [
            family[0]._replace(
                name=folded([row.name for row in family]),
                times=len(family),
                bytes=sum(row.bytes for row in family),
            )
            for family in families.values()
        ]
        return sorted(rows, key=lambda row: -row.bytes)

    def _place(self, node: int | None) -> str | None:
        """A weight and its state have no source line, so they take that of the op that reads it."""
        graph = self._graph
        if node is not None:
            node = self._names.argument_behind(node)
        while node is not None:
            is_copy = node < graph.first_op or graph.is_port(node) or node in self.kinds.weight_of
            if not is_copy and (place := place_of(graph.op(node).location)):
                return place
            node = graph.uses[node][0][0] if graph.uses[node] else None
        return None

    @cached_property
    def memory(self) -> MemoryTimeline:
        if self.pipeline:
            return MemoryTimeline(np.array(self.pipeline.fullest.profile, float), {})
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
