"""One plan of a JAX function: its shardings, and the jitted `shard_map` that runs it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from xdsl.dialects.builtin import ModuleOp

from parcomp.engines.xla.collectives import Collectives
from parcomp.engines.xla.cpu import true_to_plan
from parcomp.engines.xla.tracing import device_function
from parcomp.errors import ParcompError
from parcomp.ir.function import Function
from parcomp.jax.leaves import as_raw, like_typed
from parcomp.jax.meshes import common_mesh, layout_of, partition_spec
from parcomp.sharding.layout import Layout, canonical
from parcomp.sharding.spec import Dims

if TYPE_CHECKING:
    from parcomp.api.program import Program


class _Boundary(NamedTuple):
    """An argument or result: how the plan holds it, and the nearest that JAX can."""

    shape: Dims
    inner: Layout
    outer: Layout
    spec: PartitionSpec

    @staticmethod
    def of(shape: Dims, layout: Layout, leaf: Any, mesh: AbstractMesh) -> _Boundary:
        # The words of a random key are never apart.
        spec = partition_spec(layout, shape[: len(leaf.shape)], mesh)
        return _Boundary(shape, layout, layout_of(NamedSharding(mesh, spec), len(shape)), spec)

    def carry(self, collectives: Collectives, x: jax.Array, inward: bool) -> jax.Array:
        inner, outer = (tuple(map(canonical, self.shape, s.dims)) for s in (self.inner, self.outer))
        if inner == outer:
            return x
        source, target = (outer, inner) if inward else (inner, outer)
        return collectives.exchange(x, whole=self.shape, source=source, target=target)


def _placed(leaf: Any, sharding: NamedSharding) -> Any:
    """`leaf` on its devices. One that is not a global array must be whole in every process."""
    if isinstance(leaf, jax.Array):
        if isinstance(leaf, jax.core.Tracer) or leaf.sharding == sharding:
            return leaf
        if sharding.is_fully_addressable or not leaf.is_fully_addressable:
            return jax.device_put(leaf, sharding)
    raw = as_raw(leaf)
    dtype = jax.typeof(raw).dtype
    whole = np.asarray(raw, dtype)
    return like_typed(jax.make_array_from_callback(whole.shape, sharding, whole.__getitem__), leaf)


def _without_gradient(function: Callable[..., Any]) -> Any:
    """The per-device program works on padding and on bits, where JAX's derivatives are wrong."""

    def refuse(*_: Any) -> Any:
        raise ParcompError("a parallelized function has no gradient; parallelize jax.grad(fn)")

    guarded = jax.custom_jvp(function)
    guarded.defjvp(refuse)
    return guarded


def _is_traced() -> bool:
    """Whether the caller runs inside `jax.jit` or another transformation."""
    current = get_opaque_trace_state()
    with jax.core.eval_context():
        return current != get_opaque_trace_state()


class Planned:
    """`in_specs` and `out_specs` are pytrees of `PartitionSpec`s on the axes of `mesh`.

    `in_specs` and `in_shardings` have an entry for each positional argument that is not static,
    and then a dictionary for the keyword arguments, if there are any. `program` is parcomp's.
    """

    def __init__(
        self,
        program: Program,
        lowered: ModuleOp,
        traced: Any,
        devices: Sequence[Any] | None,
        compiler_options: dict[str, Any] | None,
    ) -> None:
        self.program, self._function = program, Function(lowered)
        self._devices, self._compiler_options = devices, compiler_options
        self._in_tree, self._out_tree = traced.in_tree, traced.out_tree
        self._inputs, self._outputs = map(jax.tree.leaves, (traced.args_info, traced.out_info))
        function = self._function
        records: list[Any] = [*function.arguments, *function.results]
        layouts = [record.layout for record in records]
        self._axes = common_mesh(layouts, function.devices)
        specs = [*function.input_specs, *function.output_specs]
        boundaries = [
            _Boundary.of(spec.shape, layout, leaf, self._axes)
            for spec, layout, leaf in zip(specs, layouts, self._inputs + self._outputs, strict=True)
        ]
        self._entries, self._exits = (
            boundaries[: len(self._inputs)],
            boundaries[len(self._inputs) :],
        )

    @cached_property
    def mesh(self) -> Mesh | AbstractMesh:
        """Abstract if the plan is for more devices than JAX has."""
        devices = (self._devices or jax.devices())[: self._axes.size]
        if len(devices) < self._axes.size:
            return self._axes
        return Mesh(np.reshape(devices, self._axes.axis_sizes), self._axes.axis_names)

    @property
    def in_specs(self) -> tuple[Any, ...]:
        args, kwargs = self._in_tree.unflatten(entry.spec for entry in self._entries)
        return (*args, kwargs) if kwargs else tuple(args)

    @property
    def out_specs(self) -> Any:
        return self._out_tree.unflatten(exit.spec for exit in self._exits)

    @property
    def in_shardings(self) -> tuple[Any, ...]:
        return jax.tree.map(self._sharding, self.in_specs)

    @property
    def out_shardings(self) -> Any:
        return jax.tree.map(self._sharding, self.out_specs)

    def _sharding(self, spec: PartitionSpec) -> NamedSharding:
        return NamedSharding(self.mesh, spec)

    @cached_property
    def _entry_shardings(self) -> list[NamedSharding]:
        return [self._sharding(entry.spec) for entry in self._entries]

    def _check_devices(self) -> None:
        wanted = self._axes.size
        if not isinstance(self.mesh, Mesh):
            raise ParcompError(
                f"the plan is for {wanted} devices, but JAX has {jax.device_count()}; pass devices="
                f"{jax.device_count()}, or on a CPU start with JAX_NUM_CPU_DEVICES={wanted}"
            )
        if len({device.process_index for device in self.mesh.devices.flat}) < jax.process_count():
            message = f"the plan's {wanted} devices leave a process with none"
            raise ParcompError(f"{message}; use all {jax.device_count()}, or list the devices")

    @cached_property
    def _platform(self) -> str:
        self._check_devices()
        assert isinstance(self.mesh, Mesh)
        return self.mesh.devices.flat[0].platform

    @cached_property
    def _jitted(self) -> Any:
        options = self._compiler_options or {}
        return self._jit(true_to_plan(options) if self._platform == "cpu" else options)

    @cached_property
    def _nested(self) -> Any:
        """JAX takes compiler options only from the outermost `jit`."""
        return self._jit(self._compiler_options)

    def _jit(self, compiler_options: dict[str, Any] | None) -> Any:
        names = self._axes.axis_names
        body = device_function(self._function, names, self._platform)

        def per_device(*pieces: jax.Array) -> list[jax.Array]:
            collectives = Collectives(names, self._axes.size)
            results = body(*(e.carry(collectives, x, True) for e, x in zip(self._entries, pieces)))
            return [e.carry(collectives, x, False) for e, x in zip(self._exits, results)]

        out_specs = [exit.spec for exit in self._exits]
        in_specs = tuple(entry.spec for entry in self._entries)
        mapped = jax.shard_map(
            per_device, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
        )

        def parallelized(*leaves: Any) -> list[jax.Array]:
            results = _without_gradient(mapped)(*map(as_raw, leaves))
            return list(map(like_typed, results, self._outputs))

        return jax.jit(
            parallelized,
            in_shardings=self._entry_shardings,
            out_shardings=list(map(self._sharding, out_specs)),
            donate_argnums=[i for i, leaf in enumerate(self._inputs) if leaf.donated],
            compiler_options=compiler_options,
        )

    def lower(self) -> jax.stages.Lowered:
        return self._jitted.lower(*(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in self._inputs))

    def run(self, leaves: Sequence[Any]) -> Any:
        jitted = self._nested if _is_traced() else self._jitted
        return self._out_tree.unflatten(jitted(*map(_placed, leaves, self._entry_shardings)))
