"""Running passes from Python."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from parcomp.analysis.graph import Graph
from parcomp.api.options import Options
from parcomp.api.plan import Plan
from parcomp.api.program import Program
from parcomp.dialects.nn.base import Composite
from parcomp.ir import verifier
from parcomp.ir.builder import paused_collector
from parcomp.ir.function import Function
from parcomp.ir.rewriting import cloned
from parcomp.passes import pipelines
from parcomp.passes.base import Pass, scheduled
from parcomp.passes.lowering.shard import ShardPass
from parcomp.passes.lowering.verify_lowered import verify_lowered
from parcomp.passes.planning.strategies import last_search

Observer = Callable[[str, ModuleOp], None]


class PassManager:
    """A pipeline: the passes named as for `parcomp-opt -p`, or else the whole of `--auto-parallel`.

    Keywords are fields of `Options`, and win over `options`.
    """

    def __init__(
        self,
        passes: str | Sequence[str] | None = None,
        options: Options | None = None,
        **changes: Any,
    ) -> None:
        self.options = (options or Options()).replace(**changes)
        spec = passes if passes is None or isinstance(passes, str) else ",".join(passes)
        self._stages = None if spec is None else pipelines.parse_pipeline(spec, self.options)

    def run(self, module: ModuleOp, after_pass: Observer | None = None) -> Program:
        """Leaves `module` as it is. `after_pass(name, module)` sees the IR after each pass."""
        with paused_collector():
            verifier.verify(module)
            source = cloned(module)
            return run_in_place(self, cloned(source), after_pass, lambda: source)


def run_in_place(
    manager: PassManager,
    module: ModuleOp,
    after_pass: Observer | None,
    source: Callable[[], ModuleOp],
) -> Program:
    """Rewrites a verified module. `source` gives it as it was, should a reference be needed."""
    start, function = time.perf_counter(), Function(module)
    verifier.name_ops(function)
    composites = {op.label: op.signature for op in function.ops if isinstance(op, Composite)}
    stages = manager._stages
    if stages is None:
        stages = pipelines.auto_parallel(function, manager.options)
    ran: list[Pass] = []
    placed = None
    for stage in stages:
        for step in scheduled(stage.configure(Function(module)), module):
            before, attributes = Function(module), dict(module.attributes)
            step.transform(Function(module))
            if isinstance(step, ShardPass):
                # `shard` builds a new function, and leaves the placed one whole.
                placed = ModuleOp([before.func], attributes)
            ran.append(step)
            if after_pass:
                after_pass(step.name, module)
    final = Function(module)
    names = [step.name for step in ran]
    if "insert-collectives" in names and names[-1] != "verify-lowered":
        verify_lowered(final)
    planned = last_search(module)
    plan = planned and Plan(planned, final, composites, time.perf_counter() - start)
    return Program(
        module,
        plan,
        lambda: _reference(source(), ran, final.devices),
        lambda: None if placed is None else Graph(Function(placed)),
    )


def _reference(source: ModuleOp, ran: Sequence[Pass], devices: int) -> ModuleOp:
    """The single-device module: the source after the passes that changed its meaning."""
    module = cloned(source)
    Function(module).set("dist.devices", devices)
    earlier: dict[type, Pass] = {}
    for step in ran:
        if step.changes_meaning:
            for each in scheduled(step, module):
                # A prerequisite that the pipeline had run on its own keeps the options it had.
                same = each if each is step else earlier.get(type(each), each)
                same.transform(Function(module))
        earlier.setdefault(type(step), step)
    return module


def parallelize(module: ModuleOp, options: Options | None = None, **changes: Any) -> Program:
    """Plans and lowers a single-device module. Keywords are fields of `Options`."""
    return PassManager(None, options, **changes).run(module)
