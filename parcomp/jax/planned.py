"""One plan of a JAX function: its shardings, and the jitted `shard_map` that runs it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np
from jax._src.mesh import get_concrete_mesh
from jax.extend.core import get_opaque_trace_state
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec, Sharding

from parcomp.engines.xla.collectives import Collectives
from parcomp.engines.xla.cpu import true_to_plan
from parcomp.engines.xla.tracing import device_function
from parcomp.engines.xla.verbatim import Callback, retyped
from parcomp.errors import ParcompError
from parcomp.importers.jax_lowering import lowered_to_read
from parcomp.ir.function import Function
from parcomp.jax.devices import in_torus_order, platform_of_device
from parcomp.jax.leaves import as_raw, as_tensor, from_tensor, like_typed
from parcomp.jax.meshes import common_mesh, layout_of, partition_spec
from parcomp.jax.planning import Solved
from parcomp.sharding.layout import Layout, canonical
from parcomp.sharding.spec import Dims


class Target(NamedTuple):
    """What a plan is to run on."""

    platform: str
    mesh: Any
    """The user's, if there is one."""
    devices: Sequence[Any] | None
    """By rank, if the user has named them."""
    compiler_options: dict[str, Any] | None
    out_shardings: Any = None
    """As the user gave them to `jax.jit`."""


class _Boundary(NamedTuple):
    """An argument or result: how the plan holds it, and the nearest that JAX can."""

    shape: Dims
    inner: Layout
    outer: Layout
    spec: PartitionSpec
    memory: str | None
    leaf: Any

    @staticmethod
    def of(shape: Dims, record: Any, leaf: Any, mesh: AbstractMesh) -> _Boundary:
        # The words of a random key are never apart, nor are the parts of a complex number.
        spec = partition_spec(record.layout, shape[: len(leaf.shape)], mesh)
        outer = layout_of(NamedSharding(mesh, spec), len(shape))
        return _Boundary(shape, record.layout, outer, spec, record.memory, leaf)

    @property
    def reduced(self) -> frozenset[str]:
        """The axes that its type marks so, which changes only the type of its gradient."""
        sharding = getattr(self.leaf, "sharding", None)
        return sharding.spec.reduced if isinstance(sharding, NamedSharding) else frozenset()

    def enter(self, collectives: Collectives, x: jax.Array) -> jax.Array:
        # JAX would refuse to mix memories, and the program's own annotations say when it moves.
        return self._carry(collectives, as_tensor(retyped(x) if self.memory else x), inward=True)

    def leave(self, collectives: Collectives, x: jax.Array) -> jax.Array:
        x = from_tensor(self._carry(collectives, x, inward=False), self.leaf)
        return retyped(x, weak_type=True) if getattr(self.leaf, "weak_type", False) else x

    def _carry(self, collectives: Collectives, x: jax.Array, inward: bool) -> jax.Array:
        inner, outer = (tuple(map(canonical, self.shape, s.dims)) for s in (self.inner, self.outer))
        if inner == outer:
            return x
        source, target = (outer, inner) if inward else (inner, outer)
        return collectives.exchange(x, whole=self.shape, source=source, target=target)


def _held(dtype: Any) -> Any:
    """The gradient of integers has no elements, and stands in a program as booleans."""
    return bool if dtype == jax.dtypes.float0 else dtype


def _placed(leaf: Any, sharding: NamedSharding) -> Any:
    """`leaf` on its devices. One that is not a global array must be whole in every process."""
    if isinstance(leaf, jax.Array):
        if isinstance(leaf, jax.core.Tracer):
            explicit = sharding.mesh.are_all_axes_explicit
            return jax.sharding.reshard(leaf, sharding) if explicit else leaf
        if leaf.sharding == sharding:
            return leaf
        if sharding.is_fully_addressable or not leaf.is_fully_addressable:
            return jax.device_put(leaf, sharding)
    raw = as_raw(leaf)
    dtype = jax.typeof(raw).dtype
    whole = np.zeros(raw.shape, bool) if dtype == jax.dtypes.float0 else np.asarray(raw, dtype)
    return like_typed(jax.make_array_from_callback(whole.shape, sharding, whole.__getitem__), leaf)


def _has_devices(sharding: Any) -> bool:
    if isinstance(sharding, NamedSharding):
        return isinstance(sharding.mesh, Mesh) and PartitionSpec.UNCONSTRAINED not in sharding.spec
    return isinstance(sharding, Sharding)


def _write(ref: Any, value: jax.Array) -> None:
    """A ref stays where it is, so one that is sharded like its argument costs no transfer."""
    ref[...] = value if isinstance(value, jax.core.Tracer) else jax.device_put(value, ref.sharding)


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
        self, solved: Solved, traced: Any, callbacks: Sequence[Callback], target: Target
    ) -> None:
        self.program, self.traced, self.platform = solved.program, traced, target.platform
        self._callbacks, self._target = callbacks, target
        self._function = function = Function(solved.lowered)
        # The program takes the tracers that the function closes over, its arguments, and the refs
        # that it closes over. It gives the results, what each ref then holds, and perhaps a token.
        self._tracers = list(traced._consts)
        self._refs = [x for x in traced.jaxpr.consts if isinstance(x, jax.Ref)]
        self.holds_tracers = any(isinstance(x, jax.core.Tracer) for x in self._tracers + self._refs)
        arguments, results = map(jax.tree.leaves, (traced.args_info, traced.out_info))
        self._own = slice(len(self._tracers), len(self._tracers) + len(arguments))
        inputs = [*self._tracers, *arguments, *self._refs]
        avals = [*traced.jaxpr.in_avals, *map(jax.typeof, self._refs)]
        self._written = [n for n, aval in enumerate(avals) if isinstance(aval, jax.ref.AbstractRef)]
        self._donated = [n for n, leaf in enumerate(inputs) if getattr(leaf, "donated", False)]
        outputs = [*results, *(inputs[n] for n in self._written)]
        records: list[Any] = [*function.arguments, *function.results]
        self._axes: AbstractMesh = (
            target.mesh.abstract_mesh
            if target.mesh
            else common_mesh([record.layout for record in records], function.devices)
        )
        self._entries, self._exits = (
            [_Boundary.of(spec.shape, record, leaf, self._axes) for spec, record, leaf in ports]
            for ports in (
                zip(function.input_specs, function.arguments, inputs, strict=True),
                zip(function.output_specs, function.results, outputs),
            )
        )

    @cached_property
    def mesh(self) -> Mesh | AbstractMesh:
        """Abstract if the plan is for more devices than JAX has."""
        if isinstance(self._target.mesh, Mesh):
            return self._target.mesh
        axes, devices = self._axes, self._target.devices
        if devices is None:
            used = (op.signature.attrs.get("over") for op in self._function.walk())
            devices = in_torus_order(jax.devices()[: axes.size], filter(None, used))
        if len(devices) < axes.size:
            return axes
        return Mesh(np.reshape(devices, axes.axis_sizes), axes.axis_names, axes.axis_types)

    def as_call(self, leaves: Sequence[Any]) -> tuple[Any, Any]:
        """The positional and the keyword arguments, from one leaf for each input of the program."""
        return self.traced.in_tree.unflatten(leaves[self._own])

    def _as_arguments(self, leaves: Sequence[Any]) -> tuple[Any, ...]:
        args, kwargs = self.as_call(leaves)
        return (*args, kwargs) if kwargs else tuple(args)

    def as_results(self, leaves: Sequence[Any]) -> Any:
        return self.traced.out_tree.unflatten(leaves[: self.traced.out_tree.num_leaves])

    @property
    def in_specs(self) -> tuple[Any, ...]:
        return self._as_arguments([entry.spec for entry in self._entries])

    @property
    def out_specs(self) -> Any:
        return self.as_results([exit.spec for exit in self._exits])

    @property
    def in_shardings(self) -> tuple[Any, ...]:
        return self._as_arguments(self._entry_shardings)

    @property
    def out_shardings(self) -> Any:
        own = map(self._sharding, self._exits)
        return self.as_results([self._moved.get(n, sharding) for n, sharding in enumerate(own)])

    @cached_property
    def _moved(self) -> dict[int, Sharding]:
        """Results that the user wants as the plan's mesh cannot have them: on another mesh, or on
        the same devices in another order."""
        if self._target.out_shardings is None or not isinstance(self.mesh, Mesh):
            return {}
        tree = self.traced.out_tree
        asked = jax.tree.broadcast(
            self._target.out_shardings, self.traced.out_info, is_leaf=lambda x: x is None
        )
        moved = {}
        for n, (wanted, exit) in enumerate(zip(tree.flatten_up_to(asked), self._exits)):
            wanted = getattr(wanted, "sharding", wanted)  # A `Format` has one.
            own, ndim = self._sharding(exit), len(exit.leaf.shape)
            if _has_devices(wanted) and not wanted.is_equivalent_to(own, ndim):
                moved[n] = wanted
        return moved

    def _sharding(self, boundary: _Boundary) -> NamedSharding:
        spec = boundary.spec.update(reduced=boundary.reduced)
        return NamedSharding(self.mesh, spec, memory_kind=boundary.memory)

    @cached_property
    def _entry_shardings(self) -> list[NamedSharding]:
        return list(map(self._sharding, self._entries))

    def check_devices(self) -> None:
        wanted = self._axes.size
        if not isinstance(self.mesh, Mesh):
            raise ParcompError(
                f"the plan is for {wanted} devices, but JAX has {jax.device_count()}; pass devices="
                f"{jax.device_count()}, or on a CPU start with JAX_NUM_CPU_DEVICES={wanted}"
            )
        if len({device.process_index for device in self.mesh.devices.flat}) < jax.process_count():
            message = f"the plan's {wanted} devices leave a process with none"
            raise ParcompError(f"{message}; use all {jax.device_count()}, or list the devices")
        if (present := platform_of_device(self.mesh.devices.flat[0])) != self.platform:
            cause = f"this was lowered for {self.platform}, and the devices are {present}"
            raise ParcompError(f"{cause}; lower it for those")

    @cached_property
    def _jitted(self) -> Any:
        options = self._target.compiler_options or {}
        return self._jit(true_to_plan(options) if self.platform == "cpu" else options)

    @cached_property
    def _runnable(self) -> tuple[Any, Any]:
        """Alone, and inside a `jit`: JAX takes compiler options only from the outermost."""
        self.check_devices()
        return self._jitted, self._jit(self._target.compiler_options)

    def _jit(self, compiler_options: dict[str, Any] | None) -> Any:
        names = self._axes.axis_names
        platform = "gpu" if self.platform == "cuda" else self.platform  # As devices call it.
        body = device_function(self._function, names, platform, self._callbacks)

        def per_device(*pieces: jax.Array) -> list[jax.Array]:
            collectives = Collectives(names, self._axes.size)
            # The module says the precision of each product, whatever the caller's default is.
            with jax.default_matmul_precision(None):
                results = body(*(e.enter(collectives, x) for e, x in zip(self._entries, pieces)))
            return [exit.leave(collectives, x) for exit, x in zip(self._exits, results)]

        out_specs = [exit.spec for exit in self._exits]
        in_specs = tuple(entry.spec for entry in self._entries)
        mapped = jax.shard_map(
            per_device, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
        )

        def parallelized(*leaves: Any) -> list[jax.Array]:
            results = _without_gradient(mapped)(*map(as_raw, leaves))
            return [like_typed(x, exit.leaf) for x, exit in zip(results, self._exits)]

        parallelized.__name__ = self.traced.fun_name
        return jax.jit(
            parallelized,
            in_shardings=self._entry_shardings,
            out_shardings=list(map(self._sharding, self._exits)),
            donate_argnums=[*self._donated, *self._written],
            compiler_options=compiler_options,
        )

    def _own_context(self, is_traced: bool) -> AbstractContextManager[Any]:
        """Under `jax.set_mesh`, JAX takes no other mesh."""
        current = jax.sharding.get_abstract_mesh()
        concrete = get_concrete_mesh()
        is_own = current == self._axes and (is_traced or concrete.empty or concrete == self.mesh)
        if current.empty or (self._target.mesh is not None and is_own):
            return nullcontext()
        if is_traced or not isinstance(self.mesh, Mesh):
            return jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh)
        return jax.set_mesh(self.mesh)

    def lower(self) -> jax.stages.Lowered:
        """The program on flat leaves."""
        shapes = [
            jax.ShapeDtypeStruct(entry.leaf.shape, _held(entry.leaf.dtype), sharding=sharding)
            for entry, sharding in zip(self._entries, self._entry_shardings)
        ]
        with self._own_context(is_traced=False):
            traced = self._jitted.trace(*shapes)
            if self._callbacks and not self._has_its_platform:
                return lowered_to_read(traced, self.platform)
            return traced.lower(lowering_platforms=(self.platform,))

    @property
    def _has_its_platform(self) -> bool:
        mesh = self.mesh
        return isinstance(mesh, Mesh) and platform_of_device(mesh.devices.flat[0]) == self.platform

    def run(self, leaves: Sequence[Any], compiled: Any = None) -> Any:
        is_traced = _is_traced()
        function = compiled or self._runnable[is_traced]
        inputs = [*self._tracers, *leaves, *self._refs]
        refs = [inputs[n] for n in self._written]
        for n in self._written:
            inputs[n] = inputs[n][...]
        with self._own_context(is_traced):
            results = function(*map(_placed, inputs, self._entry_shardings))
        if not is_traced:
            for n, sharding in self._moved.items():
                results[n] = jax.device_put(results[n], sharding)
        for n, exit in enumerate(self._exits):
            if exit.leaf.dtype == jax.dtypes.float0:  # The gradient of integers has no elements.
                results[n] = np.zeros(exit.leaf.shape, jax.dtypes.float0)
        for ref, value in zip(refs, results[len(results) - len(refs) :]):
            _write(ref, value)
        return self.as_results(results)
