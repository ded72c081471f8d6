"""Gives parameters their fusion groups."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

from parcomp.analysis.graph import Graph
from parcomp.api.options import Options, default_of
from parcomp.ir.function import Function
from parcomp.passes.base import Pass
from parcomp.passes.control_flow import InlinePass
from parcomp.search.classic.buckets import assign_buckets


@dataclass(frozen=True)
class AssignBucketsPass(Pass):
    """Writes `dist.bucket` on each trainable parameter that has copies, by the fusion options."""

    name = "assign-buckets"

    fusion_bytes: int | None = default_of("fusion_bytes")
    fusion_algorithm: int = default_of("fusion_algorithm")
    fusion_times: int = default_of("fusion_times")
    fusion_tail_percent: float = default_of("fusion_tail_percent")
    fusion_tail_time: float = default_of("fusion_tail_time")
    fusion_inherent_time: float = default_of("fusion_inherent_time")
    fusion_bandwidth: float = default_of("fusion_bandwidth")
    fusion_computation_time: float = default_of("fusion_computation_time")
    fusion_distance: str = default_of("fusion_distance")

    def prerequisites(self) -> Sequence[Pass]:
        return (InlinePass(),)

    def transform(self, function: Function) -> None:
        graph = Graph(function)
        graph.arrive_as_first_used()
        groups = assign_buckets(graph, Options(**asdict(self)))
        arguments = [replace(a, bucket=groups.get(n)) for n, a in enumerate(function.arguments)]
        function.annotate(arguments, function.results)
