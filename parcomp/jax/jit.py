"""`parallelize`: traces a function once for each kind of arguments, and keeps its plans."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import jax

from parcomp.api import plan_format
from parcomp.api.options import Options, given, objectives_of
from parcomp.api.unstaged import without_stages
from parcomp.engines.comparison import Verdict
from parcomp.errors import ParcompError
from parcomp.importers.jax_lowering import lowered_for
from parcomp.importers.stablehlo import from_stablehlo
from parcomp.importers.stablehlo.ports import unique_names
from parcomp.ir.function import Function
from parcomp.jax.arguments import Call, static_arguments
from parcomp.jax.checking import compare
from parcomp.jax.devices import listed, platform_of_cluster, platform_of_device, users_mesh
from parcomp.jax.hardware import cluster_of
from parcomp.jax.planned import Planned, Target
from parcomp.jax.planning import Planner
from parcomp.jax.stages import Lowered, Traced

_JIT_OPTIONS = (
    "static_argnums",
    "static_argnames",
    "donate_argnums",
    "donate_argnames",
    "in_shardings",
    "out_shardings",
)
_IDLE_JIT_OPTIONS = ("keep_unused", "inline")
"""These change nothing that a caller can see."""
_FOR_STAGES = (
    "plan with parcomp.parallelize(parcomp.from_jax(step, *arguments), stages=N), "
    'and call its .run(arrays, "xla")'
)


class Parallelized:
    """What `parallelize` gives. It is called like the function."""

    def __init__(self, fn: Callable[..., Any], devices: Any, options: dict[str, Any]) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._jit_options = {key: options.pop(key) for key in _JIT_OPTIONS if key in options}
        for key in _IDLE_JIT_OPTIONS:
            options.pop(key, None)
        self._compiler_options = options.pop("compiler_options", None)
        self._platform = options.pop("platform", None)
        self._jitted: Any = jax.jit(fn, keep_unused=True, **self._jit_options)
        self._static = static_arguments(fn, self._jit_options)
        self._devices = devices
        if devices is not None:
            options["devices"] = (
                getattr(devices, "size", None) or len(listed(devices) or ()) or devices
            )
        asked = (options.pop("options", None) or Options()).replace(**options)
        self._options = without_stages(asked, "parcomp.jax.parallelize", _FOR_STAGES)
        if objectives_of(self._options):
            raise ParcompError("a JAX function is the whole step; use jax.grad in it, not train")
        if self._options.precision:
            raise ParcompError("a JAX function is the whole step; cast in it, and drop precision")
        self.clear_cache()

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = Call(self._static, args, kwargs)
        return self._planned(call, None).run(call.leaves)

    def plan(self, *args: Any, **kwargs: Any) -> Planned:
        """The plan for such arguments on the cluster. They may be `jax.ShapeDtypeStruct`s."""
        return self._planned(Call(self._static, args, kwargs), self._cluster_platform)

    def trace(self, *args: Any, **kwargs: Any) -> Traced:
        call = Call(self._static, args, kwargs)
        return Traced(call.traced_by(self._jitted), functools.partial(self._planned, call))

    def lower(self, *args: Any, **kwargs: Any) -> Lowered:
        """The program that a call would run, for `.as_text()` or `.compile()`."""
        return self.trace(*args, **kwargs).lower()

    def eval_shape(self, *args: Any, **kwargs: Any) -> Any:
        """The shapes and dtypes of the results. Nothing is planned."""
        return self.trace(*args, **kwargs).out_info

    def verify(self, *args: Any, **kwargs: Any) -> Verdict:
        """Runs the plan and `jax.jit` on copies of the arguments, and compares their results."""
        call = Call(self._static, args, kwargs)
        devices = self._planned(call, None).program.devices
        return compare(self, self._jitted, call, devices)

    def clear_cache(self) -> None:
        """Forgets all plans, so that the next call searches for its own sizes."""
        self._plans: dict[Hashable, Planned] = {}
        self._planner = Planner()
        self._jitted.clear_cache()

    @property
    def _cluster_platform(self) -> str | None:
        return self._platform or platform_of_cluster(self._options.cluster)

    def _planned(self, call: Call, platform: str | None) -> Planned:
        """Without a `platform`, for that of the devices, or of the cluster if they are too few."""
        if planned := self._plans.get((call.key, platform)):
            return planned
        traced = call.traced_by(self._jitted)
        _refuse_unreduced(traced)
        asked = self._count if self._devices is None else self._devices
        mesh = users_mesh(asked, self._jit_options, call.leaves, traced)
        named = listed(self._devices) or listed(mesh)
        devices = named or jax.devices()
        options = self._completed_options(devices, mesh.size if mesh else len(devices))
        assert options.devices is not None
        is_present = options.devices <= len(devices)
        own = (
            platform
            or (not is_present and self._cluster_platform)
            or platform_of_device(devices[0])
        )
        if not (planned := self._plans.get((call.key, own))):
            lowering = lowered_for(traced, own, keeps_callbacks=True)
            module = from_stablehlo(lowering.text, f"<{traced.fun_name.strip('<>')}>")
            _name_arguments(Function(module), traced)
            solved = self._planner.solved(module, options, mesh, call.family)
            target = Target(
                own, mesh, named, self._compiler_options, self._jit_options.get("out_shardings")
            )
            planned = Planned(solved, traced, lowering.callbacks, target)
        if not planned.holds_tracers:
            self._plans[call.key, platform] = self._plans[call.key, own] = planned
        return planned

    @property
    def _count(self) -> int | None:
        """Of the devices, if an option says it."""
        options = self._options
        stored = plan_format.read(options.plan).devices if options.plan else None
        return options.devices or (options.cluster.devices if options.cluster else stored)

    def _completed_options(self, devices: list[Any], count: int) -> Options:
        """What the caller left open is read off JAX's devices, as late as can be."""
        options, count = self._options, self._count or count
        defaults: dict[str, Any] = {"plain_boundaries": True, "devices": count}
        is_open = not (options.cluster or options.plan or options.cost_model == "classic")
        if is_open and count <= len(devices):
            defaults["cluster"] = cluster_of(devices[:count])
        return Options(**defaults | given(options))


def _refuse_unreduced(traced: Any) -> None:
    for aval in (*traced.jaxpr.in_avals, *traced.jaxpr.out_avals):
        if hasattr(aval, "sharding") and aval.sharding.spec.unreduced:
            cause = f"an argument or a result is unreduced, {aval}, and a plan has whole sums"
            raise ParcompError(f"{cause}; reshard it to a spec without unreduced")


def _name_arguments(function: Function, traced: Any) -> None:
    """JAX leaves the paths out of the text of a function that takes refs."""
    if any(isinstance(aval, jax.ref.AbstractRef) for aval in traced.jaxpr.in_avals):
        paths = [*(traced.jaxpr.jaxpr.debug_info.arg_names or ()), *[None] * len(function.inputs)]
        names = unique_names(paths[: len(function.inputs)])
        arguments = [replace(old, name=name) for old, name in zip(function.arguments, names)]
        function.annotate(arguments, function.results)


def parallelize(
    fn: Callable[..., Any] | None = None, /, *, devices: Any = None, **options: Any
) -> Any:
    """`jax.jit` with a searched plan. Without `fn`, it gives a decorator.

    `devices` is a count, a mesh, or JAX devices in rank order; by default, the current mesh or all
    devices. `platform` names that of a cluster which is no preset. The other keywords are those of
    `parcomp.Options`, and `jax.jit`'s for static and donated arguments, shardings (which pin the
    plan) and compiler options. Results stay sharded, and one that replaces a donated argument is
    sharded like it.
    """
    if fn is None:
        return functools.partial(parallelize, devices=devices, **options)
    return Parallelized(fn, devices, options)
