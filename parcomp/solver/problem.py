"""What the solver is asked, and what it answers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from parcomp.errors import ParcompError
from parcomp.solver.kernels import PairwiseGraph

FORBIDDEN = 10**18
"""The cost of a choice, or a pair of them, that a plan takes only as a last resort."""

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]
Choices = NDArray[np.int32]

_INT64_MAX = 2**63 - 1


@dataclass(frozen=True, eq=False)
class Problem:
    """Pick one choice per node so that the sum of node and edge costs is least.

    Node `v` owns `node_costs[node_start[v]:node_start[v + 1]]`, and the same range of `usages`.
    An edge `(u, v, table)` costs entry `choice of u * choices of v + choice of v` of
    `table_costs[table_start[table]:table_start[table + 1]]`. A node holds its usage at the times
    `start <= t < end` of its interval (at time 0 if there are no intervals), and at no time may
    the sum exceed `usage_limit`. The arrays are borrowed, so do not change them afterwards.
    """

    node_start: Ints
    node_costs: Ints
    edges: NDArray[np.int32]
    table_start: Ints
    table_costs: Ints
    usages: Ints | None = None
    intervals: Ints | None = None
    usage_limit: int | None = None

    def __post_init__(self) -> None:
        for name in ("node_start", "node_costs", "table_start", "table_costs", "usages"):
            if (values := getattr(self, name)) is not None:
                object.__setattr__(self, name, _naturals(values, name).reshape(-1))
        _check_starts(self.node_start, self.node_costs, "node")
        _check_starts(self.table_start, self.table_costs, "table")
        sizes = self.sizes
        if not sizes.all():
            raise ParcompError(f"node {sizes.argmin()} has no choices; give it at least one")
        edges = _rows(self.edges, 3, "edges")
        _check_edges(edges, sizes, np.diff(self.table_start))
        object.__setattr__(self, "edges", edges.astype(np.int32))
        self._check_memory()

    def _check_memory(self) -> None:
        if self.usages is not None and len(self.usages) != len(self.node_costs):
            raise ParcompError(
                f"there are {len(self.usages)} usages for {len(self.node_costs)} choices;"
                " give one for each"
            )
        if self.intervals is not None:
            intervals = _rows(self.intervals, 2, "intervals")
            object.__setattr__(self, "intervals", intervals)
            if len(intervals) != len(self):
                raise ParcompError(
                    f"there are {len(intervals)} intervals for {len(self)} nodes; give one for each"
                )
        if (limit := self.usage_limit) is not None:
            if not isinstance(limit, Integral) or limit < 0:
                raise ParcompError(f"usage_limit is {limit!r}; use a whole number from 0")
            object.__setattr__(self, "usage_limit", int(limit))

    @classmethod
    def build(
        cls,
        node_costs: Sequence[ArrayLike],
        edges: ArrayLike,
        tables: Sequence[ArrayLike],
        usages: Sequence[ArrayLike] | None = None,
        intervals: ArrayLike | None = None,
        usage_limit: int | None = None,
    ) -> Problem:
        """A problem from an array for each node and a matrix for each table."""
        node_start, flat_costs = _flatten(node_costs, "node_costs")
        flat_usages = None
        if usages is not None:
            usage_start, flat_usages = _flatten(usages, "usages")
            if not np.array_equal(usage_start, node_start):
                raise ParcompError("usages and node_costs differ in shape; give a usage per choice")
        return cls(
            node_start,
            flat_costs,
            np.asarray(edges),
            *_flatten([np.ravel(table) for table in tables], "tables"),
            flat_usages,
            None if intervals is None else np.asarray(intervals),
            usage_limit,
        )

    def __len__(self) -> int:
        return len(self.node_start) - 1

    def __bool__(self) -> bool:
        return True

    @property
    def sizes(self) -> Ints:
        """The number of choices of each node."""
        return self.node_start[1:] - self.node_start[:-1]

    def cost(self, choices: ArrayLike) -> int:
        return graph_of(self).cost(checked_choices(self, choices))

    def peak(self, choices: ArrayLike) -> int:
        """The most memory that a plan holds at any time."""
        picked = checked_choices(self, choices)
        if self.usages is None:
            return 0
        return highest_usage(self.usages[self.node_start[:-1] + picked], self.intervals)[0]


@dataclass(frozen=True, eq=False)
class Solution:
    """A plan within the memory limit. No such plan costs less than `lower_bound`."""

    choices: Choices
    cost: int
    lower_bound: int
    peak: int

    @property
    def optimal(self) -> bool:
        return self.cost == self.lower_bound

    @property
    def gap(self) -> float:
        """The share of the cost that a better plan could save at most."""
        return (self.cost - self.lower_bound) / self.cost if self.cost else 0.0


class Infeasible(ParcompError):
    """No plan fits: at `time`, every plan holds at least `least_usage`."""

    proven = True
    """Forbidden entries are only costs, so the leanest choices always settle the question."""

    def __init__(self, least_usage: int, time: int, limit: int, place: str | None = None) -> None:
        super().__init__(
            f"no plan fits: at time {time} even the leanest choices hold {least_usage}, over the"
            f" limit of {limit}; raise the limit",
            place,
        )
        self.args = (least_usage, time, limit, place)
        self.least_usage = least_usage
        self.time = time


class Interrupted(KeyboardInterrupt):
    """Ctrl-C stopped the search; `solution` is the best plan so far."""

    def __init__(self, solution: Solution) -> None:
        super().__init__(solution)
        self.solution = solution


def graph_of(problem: Problem) -> PairwiseGraph:
    return PairwiseGraph(
        problem.node_start,
        problem.node_costs,
        problem.edges,
        problem.table_start,
        problem.table_costs,
    )


def checked_choices(problem: Problem, choices: ArrayLike) -> Choices:
    picked, sizes = _naturals(choices, "a plan"), problem.sizes
    if picked.shape != sizes.shape:
        raise ParcompError(f"the plan has shape {picked.shape}; give {len(sizes)} choices")
    if (beyond := picked >= sizes).any():
        node = beyond.argmax()
        raise ParcompError(f"node {node} has no choice {picked[node]}; use 0 to {sizes[node] - 1}")
    return picked.astype(np.int32)


def highest_usage(held: Ints, intervals: Ints | None) -> tuple[int, int]:
    """The peak when each node holds `held`, and the first time at which it is reached."""
    amounts = held if held.sum(dtype=float) < 2**62 else held.astype(object)
    if intervals is None:
        return int(amounts.sum()), 0
    live = intervals[:, 0] < intervals[:, 1]
    if not live.any():
        return 0, 0
    # Ends come first, so that a stable sort frees memory before it takes more at the same time.
    times = np.concatenate([intervals[live, 1], intervals[live, 0]])
    order = times.argsort(kind="stable")
    levels = np.concatenate([-amounts[live], amounts[live]])[order].cumsum()
    top = levels.argmax()
    return int(levels[top]), int(times[order[top]])


def _naturals(values: Any, name: str) -> Ints:
    array = np.asarray(values)
    if array.size:
        kind = array.dtype.kind
        whole = kind in "iu" or (kind == "O" and all(isinstance(x, Integral) for x in array.flat))
        if not whole or array.min() < 0 or (kind != "i" and array.max() > _INT64_MAX):
            raise ParcompError(f"{name} must hold whole numbers from 0 to 2**63 - 1")
    return np.ascontiguousarray(array, np.int64)


def _rows(values: Any, width: int, name: str) -> Ints:
    array = _naturals(values, name)
    if array.size and array.shape[1:] != (width,):
        raise ParcompError(f"{name} has shape {array.shape}; give rows of {width} numbers")
    return array.reshape(-1, width)


def _flatten(rows: Sequence[Any], name: str) -> tuple[Ints, Ints]:
    starts = np.zeros(len(rows) + 1, np.int64)
    np.cumsum(np.fromiter(map(len, rows), np.int64, len(rows)), out=starts[1:])
    filled = rows if np.diff(starts).all() else [row for row in rows if len(row)]
    return starts, _naturals(np.concatenate(filled) if len(filled) else (), name)


def _check_starts(starts: Ints, flat: Ints, name: str) -> None:
    if not len(starts) or starts[0] or starts[-1] != len(flat) or (starts[1:] < starts[:-1]).any():
        raise ParcompError(f"{name}_start must rise from 0 to {len(flat)}, the number of costs")


def _check_edges(edges: Ints, sizes: Ints, lengths: Ints) -> None:
    for column, name, count in zip(
        edges.T, ("node", "node", "table"), (len(sizes), len(sizes), len(lengths))
    ):
        if len(column) and column.max() >= count:
            edge = column.argmax()
            raise ParcompError(
                f"edge {edge} names {name} {column[edge]}, but there are {count}; count from 0"
            )
    u, v, table = edges.T
    if (wrong := sizes[u] * sizes[v] != lengths[table]).any():
        edge = wrong.argmax()
        rows, columns = sizes[u[edge]], sizes[v[edge]]
        raise ParcompError(
            f"edge {edge} has {lengths[table[edge]]} costs, but nodes {u[edge]} and {v[edge]} have"
            f" {rows} and {columns} choices; give it {rows * columns}"
        )
