"""A step as the solver sees it: variables with a cost for each candidate, and edges with a cost
for each pair of candidates.

These costs add up, which the true ones do not quite: overlap has a cap, copies take memory, and
the peak moves with the plan. So the solver only proposes plans, and `StepCostModel` judges them.
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from parcomp.cost.node_info import Role
from parcomp.cost.step import StepCostModel
from parcomp.cost.value_groups import Use, ValueGroup
from parcomp.search.timed.axis_candidates import AxisCandidates, CandidateGenerator
from parcomp.search.timed.copies import copy_info
from parcomp.sharding.layout import Layout
from parcomp.sharding.spec import Spec
from parcomp.solver import Problem

_UNITS_PER_SECOND = 1e12
"""The solver takes integers, so costs are whole picoseconds."""
_MAX_COST = 1e16
"""Costs are capped well below the solver's `FORBIDDEN`, so that sums of them fit in 64 bits."""


class _Demand(NamedTuple):
    """The layout in which the target of an edge needs the value. See `Use`."""

    slot: int = 0
    is_result: bool = False
    pin: Layout | None = None
    gathers: int = 1
    """How many times a gather on this edge runs, as a gathered copy serves only one phase."""
    can_hide: bool = True
    """Whether products run beside the reshard. None do in the update, or between two loops."""


class _Edge(NamedTuple):
    """A reshard from the value of the variable `source` to a slot of the variable `target`."""

    source: int
    target: int
    demand: _Demand


class _EdgeKind(NamedTuple):
    """All that decides an edge's costs, apart from the candidates at its ends."""

    spec: Spec
    value_slot: int
    overlappable: bool
    bucketed: bool
    demand: _Demand
    runs: int


class _ReshardTable(NamedTuple):
    """Seconds for each pair of a source layout and a target layout."""

    compute: np.ndarray
    communication: np.ndarray


class CostGraph:
    """The first variables are the model's node groups. The others are copies (see copies.py).

    A follower's variable has no choice and no edges: those meet at its leader's instead.
    `candidates` is `CandidateGenerator.generate` for these variables.
    """

    def __init__(self, model: StepCostModel, plain_boundaries: bool) -> None:
        self.model = model
        self.infos = list(model.infos)
        self._holders = list(range(len(model.infos)))
        """For each node group, the variable in whose layout its values wait for their uses, and
        which is charged for their memory: its reduced copy if it has one, or else itself."""
        self._copies: dict[tuple[int, Hashable], int] = {}
        """The variable of each copy, by its node group and its purpose."""
        self._edge_runs: Counter[_Edge] = Counter()
        """The edges, and how often a step pays for each."""
        for values in model.value_groups:
            if self.infos[values.producer].role is not Role.SOURCE:
                self._add_edges(values)
        # A copy does no work of its own: the edges into it and out of it carry the reshards.
        self._runs = np.pad(model.runs, (0, len(self._copies)))
        self._leader_of = [*model.leader_of, *range(len(model.infos), len(self.infos))]
        """For each variable, the one whose choice lays out its value."""
        self._followers = [n for n, leader in enumerate(self._leader_of) if leader != n]
        self._edges, self._edge_kinds = self._edges_between_leaders()
        self._is_source = [info.role is Role.SOURCE for info in self.infos]
        self.candidates = CandidateGenerator(self.infos, model.prices, plain_boundaries).generate
        self._reshard_table = cache(self._price_reshards)

    def __len__(self) -> int:
        return len(self.infos)

    def _add_edges(self, values: ValueGroup) -> None:
        """As in the lowering, a partial value is reduced once, and a gather serves one phase.

        The longest path to a use is: producer -> reduced copy -> copy of the phase -> user.
        """
        producer, can_hide = self.infos[values.producer], self.model.timer.can_hide
        uses_by_phase: dict[str, list[Use]] = defaultdict(list)
        for use in values.uses:
            uses_by_phase[use.phase].append(use)
        one_use = len(values.uses) == 1
        used_once_in_own_phase = one_use and producer.phase in uses_by_phase
        has_reduced_copy = producer.may_be_partial and not used_once_in_own_phase

        holder = values.producer
        if has_reduced_copy:
            # Only a single use can take the value while it is still partial.
            purpose, gathers = ("reduced", one_use), len(uses_by_phase)
            demand = _Demand(gathers=gathers, can_hide=can_hide(values, None))
            holder = self._add_copy(values, holder, purpose, one_use, demand)
            self._holders[values.producer] = holder
        holder_is_shared_copy = has_reduced_copy and len(uses_by_phase) == 1
        for phase, uses in uses_by_phase.items():
            source = holder
            if len(uses) > 1 and not holder_is_shared_copy:
                demand = _Demand(can_hide=can_hide(values, uses[0]))
                source = self._add_copy(values, holder, phase, may_be_partial=False, demand=demand)
            for use in uses:
                target, slot = use.user, use.slot
                if use.is_result and use.user == values.producer:
                    # No other node decides this result's layout, so the edge returns to its start.
                    # It prices a reduction that is still pending, or the way to a pin.
                    target, slot = source, self.infos[source].value_slot
                demand = _Demand(slot, use.is_result, use.pin, can_hide=can_hide(values, use))
                self._add_edge(values, _Edge(source, target, demand))

    def _add_copy(
        self,
        values: ValueGroup,
        source: int,
        purpose: Hashable,
        may_be_partial: bool,
        demand: _Demand,
    ) -> int:
        """Adds an edge from `source` to the producer's copy for `purpose`, which it returns."""
        key = values.producer, purpose
        if key not in self._copies:
            self._copies[key] = len(self.infos)
            self.infos.append(copy_info(self.infos[values.producer], may_be_partial))
        copy = self._copies[key]
        self._add_edge(values, _Edge(source, copy, demand))
        return copy

    def _add_edge(self, values: ValueGroup, edge: _Edge) -> None:
        """A loop leaves about one trip's traffic exposed, so repeating a reshard never pays."""
        producer, runs = self.infos[values.producer], values.runs
        if producer.overlappable and producer.trips > 1 and edge.demand.can_hide:
            exposed = edge._replace(demand=edge.demand._replace(can_hide=False))
            self._edge_runs[exposed] += runs // producer.trips
            runs -= runs // producer.trips
        self._edge_runs[edge] += runs

    def _edges_between_leaders(self) -> tuple[list[tuple[int, int, int]], list[_EdgeKind]]:
        """The source, the target and the number of the kind of each edge, and those kinds."""
        edges = []
        numbers: dict[_EdgeKind, int] = {}
        for (source, target, demand), runs in self._edge_runs.items():
            info = self.infos[source]
            overlappable = info.overlappable and demand.can_hide
            kind = _EdgeKind(info.spec, info.value_slot, overlappable, info.bucketed, demand, runs)
            number = numbers.setdefault(kind, len(numbers))
            edges.append((self._leader_of[source], self._leader_of[target], number))
        return edges, list(numbers)

    def problem(
        self,
        candidates: Sequence[AxisCandidates],
        exposed_fraction: float,
        live_counts: np.ndarray | None = None,
    ) -> Problem:
        """The solver's problem over these candidates, with no memory limit yet.

        Overlappable communication counts by `exposed_fraction`. A candidate's memory is its shard
        times `live_counts`, which says how many values of each node group are held at the peak.
        """
        counts = [len(own.placements) for own in candidates]
        seconds = _concatenated(own.seconds for own in candidates) * np.repeat(self._runs, counts)
        edges, tables = self._edge_costs(candidates, exposed_fraction)
        usages = None
        if live_counts is not None:
            live = np.bincount(self._holders, live_counts, len(candidates))
            live[self._is_source] = 0
            usages = _integers(self._live_bytes(candidates, live))
        table_seconds = _concatenated(table.ravel() for table in tables)
        return Problem(
            node_start=_offsets(counts),
            node_costs=_integers(seconds * _UNITS_PER_SECOND),
            edges=np.array(edges, np.int32).reshape(-1, 3),
            table_start=_offsets([table.size for table in tables]),
            table_costs=_integers(table_seconds * _UNITS_PER_SECOND),
            usages=usages,
        )

    def _live_bytes(self, candidates: Sequence[AxisCandidates], live: np.ndarray) -> np.ndarray:
        """For each candidate, the bytes of the live values of its variable and of its followers.

        `live` counts those values for each variable.
        """
        counts = [len(own.placements) for own in candidates]
        total = _concatenated(own.shard_bytes for own in candidates) * np.repeat(live, counts)
        starts, shard_bytes = _offsets(counts), self.model.prices.shard_bytes
        for follower in self._followers:
            info, leader = self.infos[follower], self._leader_of[follower]
            total[starts[follower]] = 0
            if live[follower]:
                layouts = candidates[leader].layouts[info.value_slot]
                sizes = np.array([shard_bytes(info.spec, layout) for layout in layouts])
                total[starts[leader] : starts[leader + 1]] += live[follower] * sizes
        return total

    def _edge_costs(
        self, candidates: Sequence[AxisCandidates], exposed_fraction: float
    ) -> tuple[list[tuple[int, int, int]], list[np.ndarray]]:
        """The source, target and table number of each edge, and the tables, which edges share."""
        edges = []
        tables: list[np.ndarray] = []
        table_numbers: dict[tuple, int] = {}
        for source, target, kind in self._edges:
            key = candidates[source], candidates[target], kind
            if key not in table_numbers:
                table_numbers[key] = len(tables)
                tables.append(self._edge_table(*key, exposed_fraction))
            edges.append((source, target, table_numbers[key]))
        return edges, tables

    def _edge_table(
        self, source: AxisCandidates, target: AxisCandidates, kind: int, exposed_fraction: float
    ) -> np.ndarray:
        spec, value_slot, overlappable, bucketed, demand, runs = self._edge_kinds[kind]
        made, needed = source.layouts[value_slot], target.layouts[demand.slot]
        if demand.is_result:
            needed = tuple(demand.pin or layout.without_partial for layout in needed)
        table = self._reshard_table(spec, made, needed, bucketed, demand.gathers)
        exposed = exposed_fraction if overlappable else 1
        return runs * (table.compute + table.communication * exposed)

    def _price_reshards(
        self,
        spec: Spec,
        sources: tuple[Layout, ...],
        targets: tuple[Layout, ...],
        bucketed: bool,
        gathers: int,
    ) -> _ReshardTable:
        reshard = self.model.prices.reshard
        compute, communication = [], []
        for source in sources:
            runs = 1 if source.partial else gathers  # A reduction serves all phases.
            prices = [reshard(spec, source, target, bucketed) for target in targets]
            compute.append([runs * price.compute for price in prices])
            communication.append([runs * price.communication for price in prices])
        return _ReshardTable(np.array(compute), np.array(communication))


def _concatenated(arrays: Iterable[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.zeros(0), *arrays])


def _offsets(sizes: Sequence[int]) -> np.ndarray:
    return np.array([0, *itertools.accumulate(sizes)], np.int64)


def _integers(values: np.ndarray) -> np.ndarray:
    return np.rint(np.minimum(values, _MAX_COST)).astype(np.int64)
