"""Passes that write into the IR what the time model would otherwise have to guess."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from parcomp.analysis.batch import batch_dims
from parcomp.analysis.factor_groups import factor_groups
from parcomp.analysis.graph import Graph
from parcomp.analysis.phases import infer_phases
from parcomp.ir.function import Function
from parcomp.passes.base import Pass
from parcomp.passes.lowering.shard import to_primitives


class _InferencePass(Pass):
    def prerequisites(self) -> Sequence[Pass]:
        """It reads the same primitives that the time model plans."""
        return to_primitives()


@dataclass(frozen=True)
class InferPhasesPass(_InferencePass):
    """Writes `phase` on the backward and update ops of a training step that came as one program.

    The forward pass ends at the loss. The update is the final run of ops in which every tensor has
    the shape of some state. Nothing changes if any op has a phase, or if no result updates state.
    """

    name = "infer-phases"

    def transform(self, function: Function) -> None:
        infer_phases(Graph(function))


@dataclass(frozen=True)
class InferBatchPass(_InferencePass):
    """Writes `nn.batch_dim` on each argument that holds the batch.

    Where an argument has that attribute or the role `batch`, it is kept and only spread to the
    other arguments. Otherwise the batch is the dim of the data that is in no weight, runs through
    the most arithmetic, and is not mixed as a sequence is.
    """

    name = "infer-batch"

    def transform(self, function: Function) -> None:
        graph = Graph(function)
        arguments = list(function.arguments)
        for node, dim in batch_dims(graph, factor_groups(graph)).items():
            arguments[node] = replace(arguments[node], batch_dim=dim)
        function.annotate(arguments, function.results)
