"""Micro-batches: the batch as an axis in time."""

from __future__ import annotations

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass

from parcomp.analysis.batch import batch_dims, batch_indices, own_batch_indices
from parcomp.analysis.factor_groups import FactorGroups, Index, factor_groups
from parcomp.analysis.graph import Graph
from parcomp.analysis.phases import infer_phases
from parcomp.analysis.split_in_time import CoupledLoop, TimeSplit
from parcomp.analysis.strategies import divisors
from parcomp.api.options import AUTO
from parcomp.errors import ParcompError
from parcomp.ir.flattening import flatten
from parcomp.ir.function import Function
from parcomp.ir.memory_record import MICRO_BATCHES, STACKED_RANKS
from parcomp.ir.rewriting import cloned
from parcomp.passes.base import Pass
from parcomp.passes.control_flow import InlinePass
from parcomp.passes.memory.looping import run_in_loops
from parcomp.passes.training.decompose import DecomposePass

_MOST_REPETITION = 4
"""Micro-batches are not chosen where they would repeat the ops more often than this, as the many
loops of a deep network with batch norms do."""


def _size(groups: FactorGroups, indices: Container[Index]) -> int:
    spans = (span for own in set(groups.of_node) for group in own for span in groups.spans(group))
    return min((end // start for start, end, index in spans if index in indices), default=1)


def _splittable(graph: Graph, groups: FactorGroups) -> list[set[Index]]:
    """What micro-batches may split, best first. A rank's own rows need not travel for it."""
    return [own_batch_indices(graph, groups), batch_indices(graph, groups)]


def batch_size(graph: Graph, groups: FactorGroups) -> int:
    """The number of examples that can be told apart; 1 if the step has no batch."""
    return math.prod(_size(groups, indices) for indices in _splittable(graph, groups))


def micro_batch_counts(graph: Graph, groups: FactorGroups) -> list[int]:
    """The numbers of micro-batches that need no padding, rising."""
    own, whole = (_size(groups, indices) for indices in _splittable(graph, groups))
    return [*divisors(own), *(count for count in divisors(whole) if count > own)]


def _why_no_more_than(rows: int, graph: Graph, groups: FactorGroups) -> str:
    dims = batch_dims(graph, groups).items()
    whole = min((graph.spec(node).shape[dim] for node, dim in dims), default=rows)
    if graph.function.setting(STACKED_RANKS):
        return f"they divide either the ranks or each rank's rows; use at most {rows}"
    if graph.function.setting("parcomp.batch") == 1:
        return "its batch has one row; raise --batch, or use 1"
    if rows == 1:
        return "it has no batch of several rows; mark the batch with nn.batch_dim, or use 1"
    if whole > rows:
        return (
            f"it reshapes or slices its batch of {whole} rows, which leaves a factor of {rows} "
            "to split; use at most that many"
        )
    return f"its batch has {rows} rows; use fewer"


def batch_split(function: Function, count: int) -> TimeSplit:
    """How the step runs in `count` parts. It unrolls the loops that couple the batch."""
    while True:
        graph = Graph(function)
        groups = factor_groups(graph)
        sized = [(_size(groups, indices), indices) for indices in _splittable(graph, groups)]
        rows = max(size for size, _ in sized)
        if count > rows:
            reason = _why_no_more_than(rows, graph, groups)
            message = f"cannot run the step in {count} micro-batches, as {reason}"
            raise ParcompError(message, function.place)
        indices = next((indices for size, indices in sized if indices and size >= count), set())
        try:
            return TimeSplit(graph, groups, indices, count, range(len(graph)))
        except CoupledLoop as coupled:
            flatten(function, unrolls={coupled.op}.__contains__)
            function = Function(function.module)


def suits_micro_batches(function: Function) -> bool:
    """Whether a search should consider them, for a batch of several rows."""
    return batch_split(Function(cloned(function.module)), 2).repetition <= _MOST_REPETITION


def apply_batch_split(split: TimeSplit) -> None:
    run_in_loops(split, "micro_batches", cuts_batch=True)
    split.graph.function.set(MICRO_BATCHES, split.trips)


def split_batch(function: Function, count: int) -> None:
    done = function.setting(MICRO_BATCHES, 1)
    if done not in (1, count):
        message = (
            f"this step already runs in {done} micro-batches, not {count}; give the original model"
        )
        raise ParcompError(message, function.place)
    if done != count:
        apply_batch_split(batch_split(function, count))


@dataclass(frozen=True)
class SplitBatchPass(Pass):
    """Runs a step in a loop over `micro_batches` parts of its batch, with the same results.

    A reduction over the batch becomes a carried sum. If later ops need that sum, as those of a
    batch norm do, they run in a further loop. With `auto` the choice is left to the search.
    """

    name = "split-batch"
    keeps_plan = False

    micro_batches: int | str = AUTO

    def prerequisites(self) -> Sequence[Pass]:
        return (InlinePass(), DecomposePass())

    def transform(self, function: Function) -> None:
        if isinstance(self.micro_batches, int):
            infer_phases(Graph(function), assume_step=True)
            split_batch(function, self.micro_batches)
