"""What a search says about the plan that it left in the graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from parcomp.analysis.graph import Graph
from parcomp.analysis.strategies import Strategy
from parcomp.errors import ParcompError
from parcomp.sharding.layout import Layout
from parcomp.solver import Problem
from parcomp.support.units import show_bytes


class Alternative(NamedTuple):
    """One way to split an op, while all other ops stay as they are."""

    strategy: Strategy
    layouts: tuple[Layout, ...]
    """Of each operand, and last of the result."""
    cost: float
    """Of the whole plan."""
    chosen: bool


class Baseline(NamedTuple):
    """An expert recipe at its best degree."""

    step_seconds: float
    bytes_sent: int
    peak_memory: int
    fits: bool
    mesh: str


@dataclass(frozen=True)
class Outcome:
    cost: float
    lower_bound: float
    optimal: bool
    space: str
    """The plans of which `lower_bound` and `optimal` speak."""
    problem: Callable[[], Problem]
    """What the solver was given, or would be."""
    peak_memory: int
    op_cost: Callable[[int], float]
    alternatives: Callable[[int], list[Alternative]]
    baselines: Callable[[], dict[str, Baseline]] = dict


def out_of_memory(
    graph: Graph, limit: int, least: int, held: Iterable[tuple[int, int]], found: int | None = None
) -> ParcompError:
    """`held` gives the node and the bytes of each tensor at the peak."""
    largest = sorted(held, key=lambda entry: -entry[1])[:5]
    tensors = ", ".join(f"{graph.name(node)} ({show_bytes(size)})" for node, size in largest)
    verdict = "no plan fits" if least > limit else "found no plan that fits"
    best = f", and the leanest one found needs {show_bytes(found)} ({found} bytes)" if found else ""
    return ParcompError(
        f"{verdict} in {show_bytes(limit)} a device: any plan needs at least {show_bytes(least)} "
        f"({least} bytes){best}. The largest tensors at the peak are {tensors}; raise the memory "
        "limit, add devices or use a smaller batch",
        graph.function.place,
    )
