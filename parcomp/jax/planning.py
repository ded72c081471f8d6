"""From an imported step to its program: what is pinned for JAX's sake, and when no search runs."""

from __future__ import annotations

import json
import math
import tempfile
from collections.abc import Hashable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from xdsl.dialects.builtin import ModuleOp

from parcomp.analysis.batch import batch_dims
from parcomp.analysis.factor_groups import factor_groups
from parcomp.analysis.graph import Graph
from parcomp.api.options import Options
from parcomp.api.plan_file import ANY_SIZES
from parcomp.api.program import Program
from parcomp.dialects.nn.base import replaced
from parcomp.errors import ParcompError
from parcomp.ir.function import Function
from parcomp.jax.meshes import on_mesh
from parcomp.jax.processes import agreed, check_same_model, digest_of, shared_plan
from parcomp.passes import manager
from parcomp.sharding.layout import Axis, Layout
from parcomp.sharding.spec import Spec


class Solved(NamedTuple):
    program: Program
    lowered: ModuleOp
    """What all processes run."""
    data: frozenset[int]
    """The arguments that hold the batch."""


class Planner:
    """Keeps the programs of one function."""

    def __init__(self) -> None:
        self._by_module: dict[Hashable, Solved] = {}
        self._first: dict[Hashable, Solved] = {}
        self._folders: list[tempfile.TemporaryDirectory[str]] = []

    def solved(self, module: ModuleOp, options: Options, mesh: Any, family: Hashable) -> Solved:
        """`mesh` is the user's, if there is one. The calls of a `family` may share a plan."""
        check_same_model(module)
        sizes = mesh and mesh.axis_sizes
        key = digest_of(module), Function(module).setting("xla.precision"), options, sizes
        if key not in self._by_module:
            family = family, options, sizes
            solved = self._solve(module, options, mesh, self._first.get(family))
            self._by_module[key] = solved
            self._first.setdefault(family, solved)
        return self._by_module[key]

    def _solve(
        self, module: ModuleOp, options: Options, mesh: Any, earlier: Solved | None
    ) -> Solved:
        function = Function(module)
        assert options.devices is not None
        function.set("dist.devices", options.devices)
        graph = Graph(function)
        dims = batch_dims(graph, factor_groups(graph))
        # A recipe places everything itself, at any sizes.
        if earlier and (options.recipe or not _has_same_weights(function, earlier, dims)):
            earlier = None
        if earlier or not (options.plan or options.recipe):
            _pin_batch(function, dims, options.devices)
        program = earlier and self._reused(module, options, earlier)
        if program is None:
            if earlier:
                options = options.replace(plan=None)
                _pin_state(function, Function(earlier.lowered))
            program = manager.parallelize(module, options)
        lowered = shared_plan(program.lowered)
        while mesh and not options.plan and _pin_to_mesh(function, Function(lowered), mesh):
            program = manager.parallelize(module, options)
            lowered = shared_plan(program.lowered)
        return Solved(program, lowered, frozenset(dims))

    def _reused(self, module: ModuleOp, options: Options, earlier: Solved) -> Program | None:
        """The earlier plan at these sizes, unless the ops differ or it no longer fits."""
        # A program reads its plan file again later, as when it is saved.
        self._folders.append(folder := tempfile.TemporaryDirectory())
        path = Path(folder.name, "plan.json")
        earlier.program.plan.save(path)
        path.write_text(agreed(json.dumps(json.loads(path.read_text()) | {"model": ANY_SIZES})))
        try:
            program = manager.parallelize(module, options.replace(plan=path, random_plan=None))
            return program if program.plan.fits else None
        except ParcompError:
            return None


def _has_same_weights(function: Function, earlier: Solved, batch: dict[int, int]) -> bool:
    """Whether only arguments that hold the batch have other types than before."""
    now, before = function.input_specs, Function(earlier.lowered).input_specs
    changed = {n for n, (new, old) in enumerate(zip(now, before)) if new != old}
    return len(now) == len(before) and changed <= earlier.data | batch.keys()


def _pin_batch(function: Function, dims: dict[int, int], devices: int) -> None:
    """Data arrives split by its batch, so that each host loads only its share."""
    arguments, specs = list(function.arguments), function.input_specs
    for n, dim in dims.items():
        ways = math.gcd(specs[n].shape[dim], devices)
        if ways > 1 and arguments[n].role == "data" and not arguments[n].pin:
            whole = Layout.whole(specs[n].ndim).dims
            pin = Layout(replaced(whole, dim, (Axis(ways, devices // ways),)))
            arguments[n] = replace(arguments[n], pin=pin)
    function.annotate(arguments, function.results)


def _pin_state(function: Function, earlier: Function) -> None:
    """Weights stay where an earlier plan has them, as calls may alternate between the two."""
    arguments = list(function.arguments)
    for n, (new, old) in enumerate(zip(function.input_specs, earlier.input_specs)):
        if new == old and not arguments[n].pin:
            arguments[n] = replace(arguments[n], pin=earlier.arguments[n].layout)
    function.annotate(arguments, function.results)


def _pin_to_mesh(function: Function, planned: Function, mesh: Any) -> bool:
    """Pins what the plan has in a layout that the mesh cannot name. True if there was any."""

    def pinned(records: Sequence[Any], placed: Sequence[Any], specs: Sequence[Spec]) -> list[Any]:
        changed = []
        for record, own, spec in zip(records, placed, specs):
            nearest = on_mesh(own.layout, spec.shape, mesh)
            is_free = not record.pin and getattr(record, "partner", None) is None
            changed.append(
                replace(record, pin=nearest) if is_free and nearest != own.layout else record
            )
        return changed

    before = function.arguments, function.results
    function.annotate(
        pinned(function.arguments, planned.arguments, planned.input_specs),
        pinned(function.results, planned.results, planned.output_specs),
    )
    return before != (function.arguments, function.results)
