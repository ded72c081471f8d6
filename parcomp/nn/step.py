"""A traced model as a callable that runs on N devices and keeps its state there."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from parcomp.api.options import Options, objectives_of
from parcomp.api.program import Program, engine_module
from parcomp.engines.simulator import check_size
from parcomp.ir.function import Function
from parcomp.nn.parameter import Parameter
from parcomp.nn.recording import blaming_user, user_error
from parcomp.nn.tracing import Traced, record, refilled
from parcomp.passes import manager
from parcomp.passes.settings import resolve
from parcomp.passes.training.set_precision import require_weights_kept
from parcomp.sharding.layout import Layout
from parcomp.sharding.shards import assemble, cut
from parcomp.sharding.spec import Spec, numpy_dtype


def parallelize(
    model: Callable[..., Any],
    *inputs: Any,
    options: Options | None = None,
    seed: int = 0,
    engine: str = "numpy",
    training: bool | None = None,
    **overrides: Any,
) -> Step:
    """Traces `model` as `trace` does, and plans it as `parcomp.parallelize` does.

    With an `optimizer`, `train` or `objectives`, it is a training step, and is traced as one
    unless `training` says otherwise. `seed` is for the parameters that are not initialised yet.
    """
    with blaming_user():
        options = (options or Options()).replace(**overrides)
        if training is None:
            training = bool(objectives_of(options))
        traced = record(model, inputs, training)
        function = Function(traced.module)
        require_weights_kept(function, resolve(function, options).precision)
        return Step(traced, manager.parallelize(traced.module, options), seed, engine)


class Step:
    """Call it with an array for each input. It returns what the model does, as NumPy arrays.

    Parameters, buffers and optimizer state stay in pieces from one call to the next. They live in
    the model's `Parameter` objects, so any other step of that model sees the trained values.
    """

    def __init__(self, traced: Traced, program: Program, seed: int, engine: str) -> None:
        self.program, self.plan = program, program.plan
        self.module = traced.module
        """The model's own IR. `lowered` is what each device runs."""
        self.lowered = program.lowered
        self.state: dict[str, Parameter] = {}
        """All that the step keeps, by argument name, optimizer state included."""
        self.gradients: dict[str, np.ndarray] = {}
        """From the last call, for the objectives that have no optimizer."""
        function, self._returned = Function(program.lowered), traced.returned
        self._run = engine_module(engine).run
        self._inputs: dict[str, Spec] = {}
        for argument, spec in zip(function.arguments, function.input_specs):
            name, kept = argument.name, traced.parameters.get(argument.name)
            if kept is None and argument.init:
                kept = Parameter(spec.shape, argument.init, spec.dtype, trainable=False)
            if kept is None:
                self._inputs[name] = spec
            else:
                self.state[name] = kept.initialize(seed, argument.layout, name)

    @cached_property
    def _runnable(self) -> Function:
        """A step too large for this machine can still be planned and read."""
        function = Function(self.lowered)
        if function.setting("dist.rank") is not None:
            raise user_error("this is one rank's program; leave out the rank to run it")
        check_size(function)
        return function

    def __call__(self, *arrays: Any) -> Any:
        function = self._runnable
        if len(arrays) != len(self._inputs):
            wanted = ", ".join(self._inputs) or "no input"
            raise user_error(f"the step takes {wanted}, not {len(arrays)} arrays; give just those")
        given = {
            name: _checked(name, x, spec) for (name, spec), x in zip(self._inputs.items(), arrays)
        }
        pieces = [self._pieces(a.name, a.layout, given) for a in function.arguments]
        with blaming_user():
            outputs = self._run(self.lowered, pieces)
        returned, self.gradients = [], {}
        for result, spec, parts in zip(function.results, function.output_specs, outputs):
            assert result.layout is not None
            if result.updates is not None:
                if (name := function.arguments[result.updates].name) in self.state:
                    self.state[name].store(result.layout, parts)
            elif result.gradient is not None:
                name = function.arguments[result.gradient].name
                self.gradients[name] = assemble(parts, result.layout, spec.shape)
            else:
                returned.append(assemble(parts, result.layout, spec.shape))
        return refilled(self._returned, iter(returned))

    def _pieces(
        self, name: str, layout: Layout | None, given: dict[str, np.ndarray]
    ) -> list[np.ndarray]:
        assert layout is not None
        devices = self._runnable.devices
        if name in self.state:
            return self.state[name].pieces(layout, devices)
        return [cut(given[name], layout, rank) for rank in range(devices)]


def _checked(name: str, given: Any, spec: Spec) -> np.ndarray:
    try:
        array, dtype = np.asarray(given), numpy_dtype(spec.dtype)
    except ValueError:
        raise user_error(f"{name} is ragged; give an array") from None
    if array.shape != spec.shape:
        shapes = f"{list(array.shape)}, but the step is planned for {list(spec.shape)}"
        raise user_error(f"{name} has the shape {shapes}; pad it or plan another step")
    if array.dtype.kind not in "biufV":
        raise user_error(f"{name} holds {array.dtype}; give numbers")
    with np.errstate(invalid="ignore"):
        cast = array.astype(dtype, copy=False)
    if dtype.kind in "biu" and not np.array_equal(cast, array):
        raise user_error(f"{name} has values that {spec.dtype} cannot hold; round or cast it")
    return cast
