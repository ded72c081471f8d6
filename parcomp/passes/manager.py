"""Running passes from Python."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from parcomp.analysis.graph import Graph
from parcomp.api.options import Options, objectives_of
from parcomp.api.plan import Plan
from parcomp.api.program import Program
from parcomp.dialects.nn.base import Composite
from parcomp.ir import verifier
from parcomp.ir.builder import paused_collector
from parcomp.ir.function import Function
from parcomp.ir.rewriting import cloned
from parcomp.passes import pipelines
from parcomp.passes.base import Pass, resolve
from parcomp.passes.lowering.verify_lowered import verify_lowered
from parcomp.passes.planning.strategies import Planned

Observer = Callable[[str, ModuleOp], None]
_SINGLE_DEVICE = ("autodiff", "apply-optimizer")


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
        self._passes = None if spec is None else pipelines.parse_pipeline(spec, self.options)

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
    passes: Sequence[Pass] | None = manager._passes
    if passes is None:
        passes = pipelines.auto_parallel(resolve(function, manager.options))
    planned = sharded = None
    for step in passes:
        made = step.run(module)
        planned = made if isinstance(made, Planned) else planned
        sharded = made if isinstance(made, Graph) else sharded
        if after_pass:
            after_pass(step.name, module)
    final = Function(module)
    names = [step.name for step in passes]
    if "insert-collectives" in names and names[-1] != "verify-lowered":
        verify_lowered(final)

    def reference() -> ModuleOp:
        single = cloned(source())
        Function(single).set("dist.devices", final.devices)
        for step in passes:
            if step.name in _SINGLE_DEVICE or (
                step.name == "decompose" and objectives_of(step.options)
            ):
                type(step)(step.options.replace(devices=final.devices)).run(single)
        return single

    plan = planned and Plan(planned, final, composites, time.perf_counter() - start)
    return Program(module, plan, reference, sharded)


def parallelize(module: ModuleOp, options: Options | None = None, **changes: Any) -> Program:
    """Plans and lowers a single-device module. Keywords are fields of `Options`."""
    return PassManager(None, options, **changes).run(module)
