"""The two cost models behind one interface, so that no pass has to ask which one is in use."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from typing import ClassVar

from parcomp.analysis.graph import Graph
from parcomp.analysis.liveness import memory_profile
from parcomp.analysis.peak_tensors import Held, held_at_peak
from parcomp.analysis.tensor_kinds import TensorKinds
from parcomp.api import plan_file
from parcomp.api.options import Options
from parcomp.cost.cluster import Cluster, as_text
from parcomp.cost.prices import DEFAULT_BUCKET_BYTES
from parcomp.ir.function import Function
from parcomp.ir.rewriting import cloned
from parcomp.passes.base import Pass, run_passes
from parcomp.passes.control_flow import UnrollPass
from parcomp.passes.lowering.insert_collectives import InsertCollectivesPass
from parcomp.passes.lowering.shard import ShardPass, to_primitives
from parcomp.passes.settings import Lowering
from parcomp.search.classic import search as classic
from parcomp.search.classic.collectives import Priced, priced_collectives
from parcomp.search.classic.memory import live_at_peak, resident_bytes
from parcomp.search.classic.splits import batch_split
from parcomp.search.outcome import Outcome
from parcomp.search.timed import search as timed


class CostModel(ABC):
    """Prices plans and searches for one, under options that are resolved for a module."""

    name: ClassVar[str]
    plans_whole_step: ClassVar[bool]
    """Whether it plans the primitives of the whole step, or else the forward ops as written."""

    cluster: Cluster | None = None
    """The hardware, if the cost is the time of a step on it."""

    def __init__(self, options: Options) -> None:
        self.options = options

    @abstractmethod
    def prerequisites(self) -> Sequence[Pass]:
        """The passes that remove the ops which it cannot price."""

    @abstractmethod
    def lowering(self) -> Lowering:
        """What its prices assume of the lowering passes."""

    @abstractmethod
    def split_by_batch(self, graph: Graph, batch_sizes: Collection[int]) -> None:
        """Prepares a call of `complete` that does not search, but splits the rest by batch."""

    @abstractmethod
    def complete(self, graph: Graph, search: bool, lowered_peak: Callable[[], int]) -> Outcome:
        """Places what is undecided, and prices the plan.

        `lowered_peak` gives the peak memory of the program that the graph, as placed, lowers to.
        """

    def peak_memory(self, outcome: Outcome, final: Function) -> int:
        """The figure to report, given what the pipeline made of the plan."""
        return outcome.peak_memory

    @abstractmethod
    def held_at_peak(self, kinds: TensorKinds, final: Function) -> list[Held]:
        """The tensors that make up `peak_memory`."""

    def resident_bytes(self, graph: Graph) -> int | None:
        """What it holds against `device_memory_capacity`, if it has that limit."""
        return None

    def priced_collectives(self, graph: Graph) -> list[Priced]:
        """The collectives that it prices, if they are not those of the lowered program."""
        return []


class ClassicModel(CostModel):
    name = "classic"
    plans_whole_step = False

    def prerequisites(self) -> Sequence[Pass]:
        return (UnrollPass(),)

    def lowering(self) -> Lowering:
        return Lowering(
            plain_boundaries=self.options.plain_boundaries,
            bucket_bytes=self.options.fusion_bytes,
            memory_limit=self.options.memory_limit,
        )

    def split_by_batch(self, graph: Graph, batch_sizes: Collection[int]) -> None:
        for node in graph.computed:
            if graph.placements[node] is None:
                split = batch_split(graph.signatures[node], graph.devices, batch_sizes)
                graph.placements[node] = split

    def complete(self, graph: Graph, search: bool, lowered_peak: Callable[[], int]) -> Outcome:
        return classic.search(graph, self.options, search)

    def held_at_peak(self, kinds: TensorKinds, final: Function) -> list[Held]:
        return live_at_peak(kinds, self.options)

    def resident_bytes(self, graph: Graph) -> int:
        return resident_bytes(graph)

    def priced_collectives(self, graph: Graph) -> list[Priced]:
        return priced_collectives(graph)


class TimeModel(CostModel):
    name = "time"
    plans_whole_step = True

    cluster: Cluster

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        assert options.cluster is not None
        self.cluster = options.cluster

    def prerequisites(self) -> Sequence[Pass]:
        return to_primitives(plan_file.is_opened(self.options))

    def lowering(self) -> Lowering:
        return Lowering(
            regather=True,
            plain_boundaries=self.options.plain_boundaries,
            bucket_bytes=self.options.fusion_bytes or DEFAULT_BUCKET_BYTES,
            memory_limit=self.options.memory_limit or self.cluster.capacity,
            cluster=as_text(self.cluster),
        )

    def split_by_batch(self, graph: Graph, batch_sizes: Collection[int]) -> None:
        """This model sees the whole step, so `complete` follows the batch dim itself."""

    def complete(self, graph: Graph, search: bool, lowered_peak: Callable[[], int]) -> Outcome:
        return timed.search(graph, self.options, search, lowered_peak)

    def peak_memory(self, outcome: Outcome, final: Function) -> int:
        return int(memory_profile(final).max()) if final.is_local else outcome.peak_memory

    def held_at_peak(self, kinds: TensorKinds, final: Function) -> list[Held]:
        return held_at_peak(kinds, final if final.is_local else lowered_copy(kinds.graph))


def lowered_copy(graph: Graph) -> Function:
    """The per-device program of the graph as it is placed now."""
    graph.store()
    module = cloned(graph.function.module)
    run_passes([ShardPass(), InsertCollectivesPass()], module)
    return Function(module)


def cost_model_of(options: Options) -> CostModel:
    """The model that resolved options choose."""
    return TimeModel(options) if options.cost_model == TimeModel.name else ClassicModel(options)
