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

from parcomp.analysis.edges import numbered
from parcomp.cost.node_info import Role
from parcomp.cost.step import StepCostModel
from parcomp.cost.value_groups import Use, ValueGroup
from parcomp.search.timed.axis_candidates import AxisCandidates, CandidateGenerator, SlotLayouts
from parcomp.search.timed.copies import copy_info
from parcomp.sharding.layout import Layout
from parcomp.sharding.spec import Spec
from parcomp.solver import Problem

_UNITS_PER_SECOND = 1e12
"""The solver takes integers, so costs are whole picoseconds."""
_MAX_COST = 1e16
"""Costs are capped well below the solver's `FORBIDDEN`, so that sums of them fit in 64 bits."""
_VARIABLES_A_KIND = 10
"""Pricing the table of one kind of edge takes as long as handling this many variables."""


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


class Weights(NamedTuple):
    """What one more second of each adds to the step. Other communication counts in full."""

    compute: float
    overlappable: float


class CostGraph:
    """The first variables are the model's node groups. The others are copies (see copies.py).

    A follower's variable has no choice and no edges: those meet at its leader's instead.
    `candidates` and `carried_over` are those of a `CandidateGenerator` for these variables.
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
        edges, kinds = self._edges_between_leaders()
        self._edge_kinds = kinds
        self._ends = [
            (source, kinds[kind].value_slot, target, kinds[kind].demand.slot, kind)
            for source, target, kind in edges
        ]
        """For each edge, the variable and the slot at each end, and the number of its kind."""
        self._edges = np.array(edges, np.int32).reshape(-1, 3)[:, :2]
        self._is_source = [info.role is Role.SOURCE for info in self.infos]
        generator = CandidateGenerator(self.infos, model.prices, plain_boundaries)
        self.candidates, self.carried_over = generator.generate, generator.carried_over
        reshards = [(x.spec, x.bucketed, x.demand._replace(slot=0)) for x in kinds]
        self._reshards = list(dict.fromkeys(reshards))
        self._reshard_of = numbered(reshards).tolist()
        """Kinds of edge that differ only in how they count have one table of reshards."""
        counts = [(x.runs, x.runs * x.overlappable, x.runs * (not x.overlappable)) for x in kinds]
        self._counts = np.array(counts, float).reshape(-1, 3)
        """For each kind, how often a step pays its local work, and its communication as
        overlappable and as other."""
        self._reshard_table = cache(self._price_reshards)

    def __len__(self) -> int:
        return len(self.infos)

    @property
    def size(self) -> int:
        """A number to which the time of one replan is about proportional."""
        return 1 + len(self.infos) + _VARIABLES_A_KIND * len(self._edge_kinds)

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
            loops = reversed(self.model.graph.loops)
            node = values.nodes[0]
            outermost = next(x for x in loops if x.inputs.start <= node < x.body.stop)
            self._edge_runs[exposed] += runs // outermost.op.trips
            runs -= runs // outermost.op.trips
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
        weights: Weights,
        live_counts: np.ndarray | None = None,
    ) -> Problem:
        """The solver's problem over these candidates, with no memory limit yet.

        A candidate's memory is its shard times `live_counts`, which says how many values of each
        node group are held at the peak.
        """
        counts = [len(own.placements) for own in candidates]
        starts = _offsets(counts)
        compute, communication, shard_bytes = _stacked([own.prices for own in candidates]).T
        seconds = (weights.compute * compute + communication) * np.repeat(self._runs, counts)
        usages = None
        if live_counts is not None:
            live = np.bincount(self._holders, live_counts, len(candidates))
            live[self._is_source] = 0
            usages = shard_bytes * np.repeat(live, counts)
            self._charge_followers_to_leaders(usages, candidates, starts, live)
        table_numbers, table_sizes, tables = self._edge_tables(candidates)
        work, overlappable, other = tables.T
        table_seconds = weights.compute * work + weights.overlappable * overlappable + other
        return Problem(
            node_start=starts,
            node_costs=_integers(seconds * _UNITS_PER_SECOND),
            edges=np.column_stack([self._edges, table_numbers]),
            table_start=_offsets(table_sizes),
            table_costs=_integers(table_seconds * _UNITS_PER_SECOND),
            usages=None if usages is None else _integers(usages),
        )

    def _charge_followers_to_leaders(
        self,
        usages: np.ndarray,
        candidates: Sequence[AxisCandidates],
        starts: np.ndarray,
        live: np.ndarray,
    ) -> None:
        """`live` counts the values of each variable, and `starts` says where its usages start."""
        shard_bytes = self.model.prices.shard_bytes
        for follower in self._followers:
            info, leader = self.infos[follower], self._leader_of[follower]
            usages[starts[follower]] = 0
            if live[follower]:
                layouts = candidates[leader].slots[info.value_slot].layouts
                sizes = np.array([shard_bytes(info.spec, layout) for layout in layouts])
                usages[starts[leader] : starts[leader + 1]] += live[follower] * sizes

    def _edge_tables(
        self, candidates: Sequence[AxisCandidates]
    ) -> tuple[np.ndarray, list[int], np.ndarray]:
        """The number of each edge's table, and the lengths and rows of the tables, which edges
        share. A row is for one pair of candidates, and has a step's seconds of local work, of
        overlappable communication and of other communication."""
        slots = [own.slots for own in candidates]
        keys = [
            (slots[source][made], slots[target][needed], kind)
            for source, made, target, needed, kind in self._ends
        ]
        distinct = dict.fromkeys(keys)
        tables = [
            self._reshard_table(made, needed, self._reshard_of[kind])
            for made, needed, kind in distinct
        ]
        sizes = list(map(len, tables))
        counts = np.repeat(self._counts[[kind for _, _, kind in distinct]], sizes, axis=0)
        return numbered(keys), sizes, _stacked(tables) * counts

    def _price_reshards(self, made: SlotLayouts, needed: SlotLayouts, number: int) -> np.ndarray:
        spec, bucketed, demand = self._reshards[number]
        targets = needed.layouts
        if demand.is_result:
            targets = tuple(demand.pin or layout.without_partial for layout in targets)
        reshard, rows = self.model.prices.reshard, []
        for source in made.layouts:
            runs = 1 if source.partial else demand.gathers  # A reduction serves all phases.
            for target in targets:
                price = reshard(spec, source, target, bucketed)
                communication = runs * price.communication
                rows.append((runs * price.compute, communication, communication))
        return np.array(rows)


def _stacked(arrays: Iterable[np.ndarray]) -> np.ndarray:
    """The rows of all, which have three columns."""
    return np.concatenate([np.zeros((0, 3)), *arrays])


def _offsets(sizes: Sequence[int]) -> np.ndarray:
    return np.array([0, *itertools.accumulate(sizes)], np.int64)


def _integers(values: np.ndarray) -> np.ndarray:
    return np.rint(np.minimum(values, _MAX_COST)).astype(np.int64)
