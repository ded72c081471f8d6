"""A compiled program: its plan, its per-device IR, and ways to run and check it."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from parcomp.analysis.graph import Graph
from parcomp.engines.limits import check_devices
from parcomp.errors import ParcompError, suggest
from parcomp.ir import weights
from parcomp.ir.function import Function
from parcomp.sharding.shards import assemble

# What only reports on a program or runs it is imported on first use, for a quick start.
if TYPE_CHECKING:
    from parcomp.api.plan import Plan
    from parcomp.engines.comparison import Verdict
    from parcomp.engines.inputs import Inputs

ENGINES = {"numpy": "simulator", "xla": "xla", "torch": "torch"}
EMITTERS = {"stablehlo": "xla", "torch": "torch"}


def engine_module(name: str, known: dict[str, str] = ENGINES) -> Any:
    if name.lower() not in known:
        raise ParcompError(f"there is no engine or target {name!r}; {suggest(name, known)}")
    return importlib.import_module(f"parcomp.engines.{known[name.lower()]}")


class Program:
    """What a pipeline leaves. `lowered` is the one program that every device runs."""

    def __init__(
        self,
        lowered: ModuleOp,
        plan: Callable[[], Plan],
        reference: Callable[[], ModuleOp],
        sharded: Callable[[], Graph | None],
    ) -> None:
        self.lowered, self._plan = lowered, plan
        self._reference, self._sharded = reference, sharded
        self.devices: int = Function(lowered).ranks

    @property
    def plan(self) -> Plan:
        return self._plan()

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
        from parcomp.engines.inputs import initial, shards_of

        function = self._function(engine)
        given = self._complete(arrays, partial(initial, seed=seed))
        shards = engine_module(engine).run(self.lowered, shards_of(function, given))
        layouts: list[Any] = [result.layout for result in function.results]
        ends = zip(shards, layouts, function.output_specs)
        return [assemble(shard, layout, spec.shape) for shard, layout, spec in ends]

    def verify(self, inputs: Inputs | None = None, engine: str = "numpy", seed: int = 0) -> Verdict:
        """Compares each device's results with the single-device ones; inputs default to random."""
        from parcomp.api.verify import verify
        from parcomp.engines.inputs import seeded

        self._function(engine)
        engine_module("numpy").check_size(Function(self.reference))
        given = self._complete(inputs or {}, seeded(self.reference, seed))
        return verify(self.lowered, self.reference, self._sharded, given, engine_module(engine).run)

    def _function(self, engine: str | None = None) -> Function:
        """With the engine that is to run it, it checks that engine's limits too."""
        function = Function(self.lowered)
        if not function.is_local:
            raise ParcompError("the program is not lowered; add shard and insert-collectives")
        if engine:
            check_devices(engine.lower(), self.devices)
            if function.setting("dist.rank") is not None:
                raise ParcompError("this is one rank's program; leave out the rank to run it")
            engine_module("numpy").check_size(function)
        return function

    def _complete(self, arrays: Inputs, make: Any) -> list[np.ndarray]:
        from parcomp.engines.inputs import complete

        return complete(Function(self.lowered), arrays, weights.attached(self.lowered), make)
