"""The per-device program as StableHLO text, and that text run as XLA replicas."""

from __future__ import annotations

import io
from collections.abc import Sequence
from functools import cache
from typing import Any

import jax
import jax.extend
import numpy as np
from jax.extend.mlir import ir
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec
from jaxlib import xla_client
from xdsl.dialects.builtin import ModuleOp

from parcomp.dialects.xla import OWN_PRECISION
from parcomp.engines.limits import check_devices
from parcomp.engines.xla.cpu import true_to_plan
from parcomp.engines.xla.tracing import device_function
from parcomp.errors import ParcompError
from parcomp.ir.attributes import spec_of
from parcomp.ir.function import Function
from parcomp.sharding.spec import numpy_dtype

_AXIS = "devices"
_EXACT_AND_PATIENT: dict[str, Any] = {
    "xla_allow_excess_precision": False,
    # Virtual devices take turns on the cores, and XLA aborts the process if one seems late.
    "xla_cpu_collective_call_warn_stuck_seconds": 600,
    "xla_cpu_collective_call_terminate_timeout_seconds": 3600,
}
_HASTY: dict[str, Any] = {
    "xla_backend_optimization_level": 0,
    "xla_llvm_disable_expensive_passes": True,
}
if jax.version.__version_info__ < (0, 11):
    _HASTY["xla_cpu_use_fusion_emitters"] = False
_HASTY_ELEMENTS_AN_OP = 1 << 19
"""With smaller ops, over all devices, optimising machine code takes longer than one run."""


def _as_replica(op: Any) -> Any:
    """`shard_map` numbers devices as partitions, which need channels. Replicas need none."""
    for key in ("channel_handle", "use_global_device_ids"):
        if key in op.attributes:
            del op.attributes[key]
    if op.name == "stablehlo.partition_id":
        with ir.InsertionPoint(op), op.location:
            replica = ir.Operation.create("stablehlo.replica_id", [op.result.type])
        op.result.replace_all_uses_with(replica.result)
        op.erase()
    return ir.WalkResult.ADVANCE


def _describe_ports(main: Any, function: Function, donate: bool) -> None:
    """Writes the memory kinds. With `donate`, a result takes the buffer of what it updates."""

    def in_memory(kind: str | None) -> dict[str, Any]:
        return {"mhlo.memory_kind": ir.StringAttr.get(kind)} if kind else {}

    arguments = [in_memory(argument.memory) for argument in function.arguments]
    results = [in_memory(result.memory) for result in function.results]
    for k, result in enumerate(function.results):
        if donate and result.updates is not None:
            number = ir.IntegerAttr.get(ir.IntegerType.get_signless(32), k)
            arguments[result.updates]["tf.aliasing_output"] = number
    for key, attributes in (("arg_attrs", arguments), ("res_attrs", results)):
        if any(attributes):
            main.attributes[key] = ir.ArrayAttr.get(list(map(ir.DictAttr.get, attributes)))


def _lowered(traced: Any, function: Function, on_cpu: bool) -> Any:
    """For a CPU, JAX writes portable ops, but it refuses most dot algorithms."""
    precisions = {op.signature.attrs.get("precision", "") for op in function.walk()}
    algorithms = sorted(precision for precision in precisions if " " in precision)
    words = {word for op in function.walk() for word in op.attribute(OWN_PRECISION, "").split()}
    algorithms += sorted(filter(str.isupper, words))
    platform = "cuda" if algorithms and not on_cpu else "cpu"
    try:
        return traced.lower(lowering_platforms=(platform,)).compiler_ir()
    except ValueError as error:
        if not algorithms:
            raise
        cause = f"a CPU lacks one of the dot algorithms {algorithms}"
        raise ParcompError(f"{cause}; run it on an accelerator, or use the numpy engine") from error


def emit(lowered: ModuleOp, *, donate: bool = False, on_cpu: bool = False) -> str:
    """A module whose `@main` takes and gives one device's shards, to be compiled as N replicas."""
    function = Function(lowered)
    mesh, same = AbstractMesh((function.devices,), (_AXIS,), (AxisType.Auto,)), PartitionSpec()
    body = jax.jit(device_function(function, (_AXIS,), "cpu" if on_cpu else None), keep_unused=True)
    mapped = jax.shard_map(body, mesh=mesh, in_specs=same, out_specs=same, check_vma=False)
    with jax.enable_x64(True):
        specs = map(spec_of, function.inputs)
        shards = [jax.ShapeDtypeStruct(shape, numpy_dtype(dtype)) for shape, dtype in specs]
        traced = jax.jit(mapped, keep_unused=True).trace(*shards)
        module = _lowered(traced, function, on_cpu)
    with module.context:
        symbols = {op.attributes["sym_name"].value: op for op in module.body.operations}
        for name, op in symbols.items():
            if name == "main" or op.operation.name != "func.func":
                op.erase()
        ir.SymbolTable.set_symbol_name(symbols["per_device"], "main")
        ir.SymbolTable.set_visibility(symbols["per_device"], "public")
        _describe_ports(symbols["per_device"], function, donate)
        module.operation.walk(_as_replica)
        i32, attributes = ir.IntegerType.get_signless(32), module.operation.attributes
        attributes["sym_name"] = ir.StringAttr.get("parcomp")
        attributes["mhlo.num_replicas"] = ir.IntegerAttr.get(i32, function.devices)
        attributes["mhlo.num_partitions"] = ir.IntegerAttr.get(i32, 1)
        module.operation.print(file=(text := io.StringIO()))
    return text.getvalue()


@cache
def local_devices(count: int) -> list[Any]:
    """JAX's own devices if it has enough, or else virtual CPU devices of a private client."""
    if len(jax.local_devices()) >= count:
        return jax.local_devices()[:count]
    check_devices("xla", count)
    client: Any = xla_client.make_cpu_client(num_devices=count)
    return client.devices()


class Executable:
    """A compiled program on local devices. `place` its arguments once, and call it often.

    With `donate`, a call consumes the arguments that its results update, as a plan's peak assumes.
    """

    def __init__(
        self,
        lowered: ModuleOp,
        once: bool = False,
        donate: bool = False,
        devices: Sequence[Any] = (),
    ) -> None:
        self.function = Function(lowered)
        self.devices = list(devices) or local_devices(self.function.devices)
        # Nothing checks that the parts of a replicated array are equal.
        self._everywhere = NamedSharding(
            Mesh(np.array(self.devices), (_AXIS,), (AxisType.Auto,)), PartitionSpec()
        )
        sizes = [op.signature.spec.size * len(self.devices) for op in self.function.walk()]
        hasty = once and sum(sizes) <= _HASTY_ELEMENTS_AN_OP * len(sizes)
        on_cpu = self.devices[0].platform == "cpu"
        overrides = _EXACT_AND_PATIENT | (_HASTY if hasty else {})
        options = jax.extend.backend.get_compile_options(
            num_replicas=len(self.devices),
            num_partitions=1,
            device_assignment=np.array([[device.id] for device in self.devices]),
            env_options_overrides=true_to_plan(overrides) if on_cpu else overrides,
        )
        with jax.default_matmul_precision("highest"):
            text = emit(lowered, donate=donate, on_cpu=on_cpu)
        self._loaded = self.devices[0].client.compile_and_load(text, self.devices, options)

    def memory_analysis(self) -> Any:
        """XLA's figures for one device, as in `jax.stages.Compiled`."""
        return self._loaded.get_compiled_memory_stats()

    def place(self, shards: Sequence[Sequence[np.ndarray]]) -> list[jax.Array]:
        """Puts `shards[argument][rank]` on the devices."""
        check_shards(self.function, shards)
        with jax.enable_x64(True):
            return [self.joined(jax.device_put(list(parts), self.devices)) for parts in shards]

    def joined(self, parts: Sequence[jax.Array]) -> jax.Array:
        """One argument, from its shards on the devices."""
        with jax.enable_x64(True):
            return jax.make_array_from_single_device_arrays(parts[0].shape, self._everywhere, parts)

    def start(self, arguments: Sequence[jax.Array]) -> list[list[jax.Array]]:
        """The results as `[result][rank]`, which may not be computed yet."""
        with jax.enable_x64(True):
            return self._loaded.execute_sharded(arguments).disassemble_into_single_device_arrays()

    def __call__(self, arguments: Sequence[jax.Array]) -> list[list[jax.Array]]:
        """The finished results."""
        return jax.block_until_ready(self.start(arguments))


def check_shards(function: Function, shards: Sequence[Sequence[np.ndarray]]) -> None:
    if len(shards) != len(function.inputs):
        raise ParcompError(f"the program takes {len(function.inputs)} arguments, not {len(shards)}")
    for argument, value, parts in zip(function.arguments, function.inputs, shards):
        spec = spec_of(value)
        wanted = [(spec.shape, numpy_dtype(spec.dtype))] * function.devices
        if [(part.shape, part.dtype) for part in parts] != wanted:
            message = f"give one {spec} for each of the {function.devices} devices"
            raise ParcompError(f"the pieces of {argument.name} do not fit; {message}")
