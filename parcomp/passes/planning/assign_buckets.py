"""Gives parameters their fusion groups."""

from __future__ import annotations

from dataclasses import dataclass, replace

from parcomp.analysis.graph import Graph
from parcomp.api.options import Options
from parcomp.ir.function import Function
from parcomp.passes.base import Pass
from parcomp.search.classic.buckets import assign_buckets


@dataclass(frozen=True)
class AssignBucketsPass(Pass):
    """Writes `dist.bucket` on each trainable parameter that has copies, by the fusion options."""

    name = "assign-buckets"

    def transform(self, function: Function, options: Options) -> None:
        graph = Graph(function)
        graph.arrive_as_first_used()
        groups = assign_buckets(graph, options)
        arguments = [replace(a, bucket=groups.get(n)) for n, a in enumerate(function.arguments)]
        function.annotate(arguments, function.results)
