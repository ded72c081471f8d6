"""`parallelize`: traces a function once for each kind of arguments, and keeps its plans."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from parcomp.api.options import Options, given, objectives_of
from parcomp.api.unstaged import without_stages
from parcomp.errors import ParcompError
from parcomp.importers.stablehlo import from_stablehlo
from parcomp.jax.hardware import cluster_of
from parcomp.jax.planned import Planned
from parcomp.jax.processes import check_same_model, shared_plan
from parcomp.passes import manager

_JIT_OPTIONS = (
    "static_argnums",
    "static_argnames",
    "donate_argnums",
    "donate_argnames",
    "in_shardings",
    "out_shardings",
)
_FOR_STAGES = (
    "plan with parcomp.parallelize(parcomp.from_jax(step, *arguments), stages=N), "
    'and call its .run(arrays, "xla")'
)


def _listed(value: Any) -> list[Any]:
    return [] if value is None else [value] if isinstance(value, int | str) else list(value)


def _static_arguments(fn: Callable[..., Any], jit_options: dict[str, Any]) -> set[int | str]:
    """Positions and names. As in `jax.jit`, one kind that is given alone implies the other."""
    numbers, names = (_listed(jit_options.get(f"static_arg{kind}")) for kind in ("nums", "names"))
    static = {*numbers, *names}
    if bool(numbers) != bool(names):
        for i, parameter in enumerate(inspect.signature(fn).parameters.values()):
            if parameter.kind is parameter.POSITIONAL_OR_KEYWORD and {i, parameter.name} & static:
                static |= {i, parameter.name}
    return static


def _abstract(leaf: Any) -> tuple[Any, ...]:
    try:
        aval = leaf if isinstance(leaf, jax.ShapeDtypeStruct) else jax.typeof(leaf)
    except TypeError:
        message = f"an argument holds a {type(leaf).__name__}, which is no array"
        raise ParcompError(f"{message}; list it in static_argnums") from None
    return aval.shape, aval.dtype, aval.weak_type


def _traced_as(leaf: Any) -> jax.ShapeDtypeStruct:
    """Without its sharding, which would pin the plan to wherever the array happens to be."""
    shape, dtype, weak_type = _abstract(leaf)
    return jax.ShapeDtypeStruct(shape, dtype, weak_type=weak_type)


class Parallelized:
    """What `parallelize` gives. It is called like the function."""

    def __init__(self, fn: Callable[..., Any], devices: Any, options: dict[str, Any]) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._jit_options = {key: options.pop(key) for key in _JIT_OPTIONS if key in options}
        self._compiler_options = options.pop("compiler_options", None)
        self._jitted = jax.jit(fn, keep_unused=True, **self._jit_options)
        self._static = _static_arguments(fn, self._jit_options)
        self._devices = _listed_devices(devices, self._jit_options)
        if devices is not None or self._devices:
            options["devices"] = devices if self._devices is None else len(self._devices)
        asked = (options.pop("options", None) or Options()).replace(**options)
        self._options = without_stages(asked, "parcomp.jax.parallelize", _FOR_STAGES)
        if objectives_of(self._options):
            raise ParcompError("a JAX function is the whole step; use jax.grad in it, not train")
        if self._options.precision:
            raise ParcompError("a JAX function is the whole step; cast in it, and drop precision")
        self._plans: dict[Any, Planned] = {}

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        planned, leaves = self._find(args, kwargs)
        return planned.run(leaves)

    def plan(self, *args: Any, **kwargs: Any) -> Planned:
        """The plan for such arguments, which may be `jax.ShapeDtypeStruct`s. Nothing runs."""
        return self._find(args, kwargs)[0]

    def lower(self, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """The program on flat leaves, for `.as_text()` or `.compile().memory_analysis()`."""
        return self.plan(*args, **kwargs).lower()

    def _find(self, args: tuple, kwargs: dict[str, Any]) -> tuple[Planned, list[Any]]:
        passed: dict[Any, Any] = dict(enumerate(args)) | kwargs
        keys = {
            k % len(args) if isinstance(k, int) and -len(args) <= k < 0 else k for k in self._static
        }
        static = {key: value for key, value in passed.items() if key in keys}
        dynamic = [x for i, x in enumerate(args) if i not in keys]
        leaves, tree = jax.tree.flatten(
            (dynamic, {k: x for k, x in kwargs.items() if k not in keys})
        )
        try:
            fixed = frozenset((key, type(value), value) for key, value in static.items())
        except TypeError as error:
            raise ParcompError(f"a static argument has an {error}; use a tuple") from None
        kind = tree, fixed, tuple(map(_abstract, leaves)), _tracing_settings()
        if kind not in self._plans:
            shapes = {
                k: x if k in static else jax.tree.map(_traced_as, x) for k, x in passed.items()
            }
            positional = [shapes.pop(i) for i in range(len(args))]
            self._plans[kind] = self._search(self._jitted.trace(*positional, **shapes))
        return self._plans[kind], leaves

    def _search(self, traced: Any) -> Planned:
        # For the CPU, JAX emits no kernels that only one accelerator has.
        text = traced.lower(lowering_platforms=("cpu",)).as_text(debug_info=True)
        module = from_stablehlo(text, f"<{traced.fun_name}>")
        check_same_model(module)
        program = manager.parallelize(module, self._completed_options())
        lowered = shared_plan(program.lowered)
        return Planned(program, lowered, traced, self._devices, self._compiler_options)

    def _completed_options(self) -> Options:
        """What the caller left open is read off JAX's devices, as late as can be."""
        options = self._options
        defaults: dict[str, Any] = {"plain_boundaries": True}
        if not (options.cluster or options.plan):
            devices = self._devices or jax.devices()
            defaults["devices"] = count = options.devices or len(devices)
            if count <= len(devices) and options.cost_model != "classic":
                defaults["cluster"] = cluster_of(devices[:count])
        return Options(**defaults | given(options))


def _listed_devices(devices: Any, jit_options: dict[str, Any]) -> list[Any] | None:
    """By rank, if the caller named them: directly, as a mesh, or by a sharding."""
    if devices is None:
        meshes = (getattr(x, "mesh", None) for x in jax.tree.leaves(jit_options))
        devices = next((mesh for mesh in meshes if isinstance(mesh, Mesh)), None)
    listed = np.ravel(devices.devices if isinstance(devices, Mesh) else devices).tolist()
    return listed if all(isinstance(device, jax.Device) for device in listed) else None


def _tracing_settings() -> tuple[Any, ...]:
    return jax.enable_x64.value, jax.default_matmul_precision.value


def parallelize(
    fn: Callable[..., Any] | None = None, /, *, devices: Any = None, **options: Any
) -> Any:
    """`jax.jit` with a searched plan. Without `fn`, it gives a decorator.

    `devices` is a count, or JAX devices in rank order; by default, all of them. The other keywords
    are those of `parcomp.Options`, and `jax.jit`'s for static and donated arguments, shardings
    (which pin the plan) and compiler options. Results stay sharded, and one that replaces a donated
    argument is sharded like it.
    """
    if fn is None:
        return functools.partial(parallelize, devices=devices, **options)
    return Parallelized(fn, devices, options)
