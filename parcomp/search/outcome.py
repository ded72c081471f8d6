"""What a search says about the plan that it left in the graph, under either cost model."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from parcomp.analysis.graph import Graph
from parcomp.analysis.strategies import Strategy
from parcomp.api.module_names import folded, pattern_of
from parcomp.api.options import AUTO, Options
from parcomp.api.recipe import Recipe
from parcomp.errors import ParcompError
from parcomp.sharding.layout import Layout
from parcomp.solver import Problem
from parcomp.support.units import show_bytes

_TENSORS_NAMED = 5
"""A refusal names only the largest tensors, so that it stays short enough to read."""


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


BEST_RECIPE = "best-recipe"


class RecipeCost(NamedTuple):
    recipe: Recipe
    baseline: Baseline
    layers_by_chunk: Sequence[int] = ()
    """If it has a pipeline whose chunks are whole layers."""
    leaves_devices_idle: bool = False
    """Such as more replicas than examples. The option `recipe` and the tools refuse that."""

    @property
    def sort_key(self) -> tuple[int, float]:
        return 0 if self.baseline.fits else self.baseline.peak_memory, self.baseline.step_seconds


@dataclass(frozen=True)
class Outcome:
    """The figures that take time to compute are functions, so only those who ask pay for them."""

    cost: float
    lower_bound: float
    optimal: bool
    space: str
    """The plans of which `lower_bound` and `optimal` speak."""
    problem: Callable[[], Problem]
    """What the solver was given, or would be."""
    peak_memory: int
    op_cost: Callable[[int], float]
    """From a node to its share of `cost`."""
    alternatives: Callable[[int], list[Alternative]]
    """From a node to its own placement, and then the others from the cheapest."""
    work: Callable[[], list[float]] = list
    """Under the time model, each node's seconds of local work in a step."""
    baselines: Callable[[], dict[str, RecipeCost]] = dict
    promised: float | None = None
    """The estimate on the folded step, if the plan was searched there, as its baselines are."""
    recipe: Recipe | None = None
    """The one that the plan was told to follow."""
    cut_short: str | None = None
    """What ended the search early, if anything did."""
    faster_on_fewer: Callable[[], tuple[int, float] | None] = lambda: None
    """A smaller number of devices that would be faster, and the seconds on those."""


class OutOfMemory(ParcompError):
    """No plan was found that fits. Under the time model, `leanest` is the nearest one."""

    leanest: tuple[Graph, Outcome] | None = None
    """The placed graph, and what the plan costs."""
    limit = needed = 0
    """The bytes that a device may hold, and those that the nearest plan needs."""
    is_peak = True
    """Otherwise they count what the classic model holds against `device_memory_capacity`."""
    fix = "raise the memory limit, add devices or use a smaller batch"
    """The part of the message that says what to do."""
    tensors = ""
    """The part that names the largest tensors."""

    def advise_for(self, options: Options) -> None:
        """For a search that ran under narrower options than these, which are the user's."""
        fix = _fix(options)
        self.message, self.fix = self.message.replace(self.fix, fix), fix

    def __reduce__(self) -> tuple[Any, ...]:
        return ParcompError, (self.message, self.place)  # A graph does not cross processes.


def tensors_text(families: Iterable[tuple[str, int, int]]) -> str:
    """From the name of each family of tensors, their number, and the bytes of them all."""
    largest = sorted(families, key=lambda family: -family[2])[:_TENSORS_NAMED]
    return ", ".join(
        f"{name}{f' x{times}' * (times > 1)} ({show_bytes(size)})" for name, times, size in largest
    )


def _families(graph: Graph, held: Iterable[tuple[int, int]]) -> list[tuple[str, int, int]]:
    """Under the names of the user's program, with the layers of its modules folded."""
    families: dict[str, dict[str, int]] = {}
    for node, size in held:
        name = graph.name(_passed_on(graph, node)).partition("$")[0] or "a constant"
        family = families.setdefault(pattern_of(name) if "." in name else name, {})
        family[name] = max(family.get(name, 0), size)  # Its copies and slices share the name.
    return [(folded(list(sizes)), len(sizes), sum(sizes.values())) for sizes in families.values()]


def _passed_on(graph: Graph, node: int) -> int:
    """The value behind a loop's port. A running sum starts from zeros, so it is its next value."""
    while graph.is_port(node):
        source = graph.operands[node][0]
        if graph.is_source(source):
            readers = (user for user, _ in graph.uses[node] if not graph.is_port(user))
            return next(readers, source)
        node = source
    return node


def _fix(options: Options | None) -> str:
    if options and options.recipe:
        return "change the recipe, or leave it out to search"
    fixed = []
    if options and options.micro_batches != AUTO:
        fixed.append(f"micro_batches={options.micro_batches}")
    if options and options.recompute == "none":
        fixed.append('recompute="none"')
    if options and options.stages not in (AUTO, 1):
        fixed.append(f"stages={options.stages}")
    if not fixed:
        return OutOfMemory.fix
    return f"it may fit without {' and '.join(fixed)}; else {OutOfMemory.fix}"


def out_of_memory(
    graph: Graph,
    limit: int,
    least: int,
    held: Iterable[tuple[int, int]],
    leanest: int | None = None,
    options: Options | None = None,
) -> OutOfMemory:
    """The refusal when no plan was found within `limit` bytes.

    Any plan needs `least` bytes, and `held` gives the node and the bytes of each tensor at that
    peak. `leanest` is the peak of the best plan that the search reached, if it reached any.
    `options` are those of a search that could have chosen micro-batches and recomputation.
    """
    verdict = "no plan fits" if least > limit else "found no plan that fits"
    needs = f"any plan needs at least {show_bytes(least)} ({least} bytes)"
    if leanest:
        needs += f", and the smallest one found needs {show_bytes(leanest)} ({leanest} bytes)"
    tensors, fix = tensors_text(_families(graph, held)), _fix(options)
    refusal = OutOfMemory(
        f"{verdict} in {show_bytes(limit)} a device: {needs}. The largest tensors at the peak are "
        f"{tensors}; {fix}",
        graph.function.place,
    )
    refusal.limit, refusal.needed = limit, leanest or least
    refusal.tensors, refusal.fix = tensors, fix
    return refusal
