"""A compiled program: its plan, its per-device IR, and ways to run and check it."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from parcomp.analysis.graph import Graph
from parcomp.api.plan import Plan
from parcomp.engines import comparison, simulator
from parcomp.engines.comparison import Verdict
from parcomp.engines.inputs import Inputs, complete, initial, seeded
from parcomp.engines.interpreter import evaluate, interpret
from parcomp.errors import ParcompError, suggest
from parcomp.ir import weights
from parcomp.ir.attributes import quoted
from parcomp.ir.function import Function, Result
from parcomp.ir.op import place_of
from parcomp.ir.rewriting import Rewriter, cloned
from parcomp.passes.training.decompose import decompose
from parcomp.sharding.layout import Layout
from parcomp.sharding.rule import RESULT
from parcomp.sharding.shards import assemble, cut

ENGINES = {"numpy": "simulator", "xla": "xla", "torch": "torch"}
EMITTERS = {"stablehlo": "xla", "torch": "torch"}

_GRADIENT_FLOOR = 0.01
"""A gradient that is truly zero holds only rounding noise, so its scale is at least this share
of the largest gradient's."""


def engine_module(name: str, known: dict[str, str] = ENGINES) -> Any:
    if name.lower() not in known:
        raise ParcompError(f"there is no engine or target {name!r}; {suggest(name, known)}")
    return importlib.import_module(f"parcomp.engines.{known[name.lower()]}")


class Program:
    """What a pipeline leaves. `lowered` is the one program that every device runs."""

    def __init__(
        self,
        lowered: ModuleOp,
        plan: Plan | None,
        reference: Callable[[], ModuleOp],
        sharded: Callable[[], Graph | None],
    ) -> None:
        self.lowered, self._plan = lowered, plan
        self._reference, self._sharded = reference, sharded
        self.devices: int = Function(lowered).devices

    @property
    def plan(self) -> Plan:
        if self._plan is None:
            raise ParcompError("no pass made a plan; add one such as search-strategies")
        return self._plan

    @cached_property
    def reference(self) -> ModuleOp:
        """The single-device module that this program must agree with."""
        return self._reference()

    def emit(self, target: str) -> str:
        """The per-device program as `stablehlo` text or as a `torch` Python module."""
        self._function()
        return engine_module(target, EMITTERS).emit(self.lowered)

    def run(self, arrays: Inputs, engine: str = "numpy", seed: int = 0) -> list[np.ndarray]:
        """The whole results, from whole arguments in order or by name.

        An argument left out takes the model's own weights, or its initialiser under `seed`.
        """
        function = self._function(running=True)
        given = self._complete(arrays, partial(initial, seed=seed))
        shards = self._execute(self.lowered, given, engine)
        ends = zip(shards, _layouts(function.results), function.output_specs)
        return [assemble(shard, layout, spec.shape) for shard, layout, spec in ends]

    def verify(self, inputs: Inputs | None = None, engine: str = "numpy", seed: int = 0) -> Verdict:
        """Compares each device's results with the single-device ones; inputs default to random."""
        function = self._function(running=True)
        simulator.check_size(Function(self.reference))
        given = self._complete(inputs or {}, self._seeded(seed))
        wanted = interpret(self.reference, given)
        shards = self._execute(self.lowered, given, engine)
        gradients = [
            w for w, result in zip(wanted, function.results) if result.gradient is not None
        ]
        floor = _GRADIENT_FLOOR * max(map(comparison.scale_of, gradients), default=0)
        errors = [
            comparison.error_of(shard, layout, want, 0 if result.gradient is None else floor)
            for shard, layout, want, result in zip(
                shards, _layouts(function.results), wanted, function.results
            )
        ]
        worst, coarsest = max(errors, default=0.0), self._coarsest()
        for k, (error, want) in enumerate(zip(errors, wanted)):
            if error > (allowed := comparison.tolerance_of(want, coarsest[k])):
                culprit = self._first_difference(given, engine)
                message = (
                    f"result {k} is off by {error:.3g} of its scale, over {allowed:g}{culprit}"
                )
                return Verdict(False, worst, message)
        # An optimizer's step count is right whatever the inputs.
        telling = [
            want
            for want, result in zip(wanted, function.results)
            if want.size and (result.updates is None or want.dtype.kind not in "iu")
        ]
        if telling and all((want != want).all() for want in telling):
            return Verdict(
                False, worst, "every result is NaN, which proves nothing; give other inputs"
            )
        return Verdict(
            True, worst, f"{self.devices} devices agree with one; largest error {worst:.3g}"
        )

    def _function(self, running: bool = False) -> Function:
        function = Function(self.lowered)
        if not function.is_local:
            raise ParcompError("the program is not lowered; add shard and insert-collectives")
        if running:
            if function.setting("dist.rank") is not None:
                raise ParcompError("this is one rank's program; leave out the rank to run it")
            simulator.check_size(function)
        return function

    def _seeded(self, seed: int) -> Any:
        primitive = cloned(self.reference)
        decompose(Function(primitive), training=False)
        return seeded(Function(primitive), seed)

    def _complete(self, arrays: Inputs, make: Any) -> list[np.ndarray]:
        return complete(Function(self.lowered), arrays, weights.attached(self.lowered), make)

    def _execute(self, module: ModuleOp, arrays: Sequence[np.ndarray], engine: str) -> Any:
        ranks, layouts = range(self.devices), _layouts(Function(module).arguments)
        shards = [[cut(array, layout, r) for r in ranks] for array, layout in zip(arrays, layouts)]
        return engine_module(engine).run(module, shards)

    def _coarsest(self) -> list[float]:
        """For each result, the tolerance of the narrowest float in which an op computed for it."""
        function = Function(self.reference)
        found: dict[int, float] = {}
        for op in function.ops:
            own = comparison.TOLERANCES.get(op.signature.spec.dtype, 0) if op.inputs else 0
            found[id(op.result)] = max([own, *(found.get(id(x), 0) for x in op.inputs)])
        return [found.get(id(output), 0) for output in function.outputs]

    def _first_difference(self, arrays: Sequence[np.ndarray], engine: str) -> str:
        """Runs again, with the result of every op of the global program returned."""
        graph, function = self._sharded(), Function(self.lowered)
        if graph is None:
            return ""
        rewriter, nodes = Rewriter(function), {graph.name(node): node for node in graph.computed}
        for op in function.ops:
            rewriter.copy(op)
        named = [op for op in function.ops if op.label in nodes]
        specs = [op.signature.spec for op in named]
        results = [Result(layout=Layout.whole(spec.ndim), whole=spec.shape) for spec in specs]
        outputs = [rewriter.values[id(op.result)] for op in named]
        probe = Function.build(rewriter.b, function.arguments, outputs, results)
        probe.attributes.update(self.lowered.attributes)
        values = list(arrays)
        for found, operands in zip(
            graph.signatures[graph.first_op :], graph.operands[graph.first_op :]
        ):
            values.append(evaluate(found, [values[x] for x in operands]))
        for op, shards in zip(named, self._execute(probe, arrays, engine)):
            node = nodes[op.label]
            error = comparison.error_of(shards, graph.layouts(node)[RESULT], values[node])
            if error > comparison.tolerance_of(values[node]):
                place = f" at {place}" if (place := place_of(op.location)) else ""
                culprit = f"{graph.op(node).name} {quoted(op.label)}{place}"
                return f"; the first op that differs is {culprit}"
        return "; every op agrees, so a result's last reshard differs"


def _layouts(records: Sequence[Any]) -> list[Layout]:
    return [record.layout for record in records]
