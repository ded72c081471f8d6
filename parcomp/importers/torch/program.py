"""Turns an exported program into a module: its arguments, its results and its weights."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ExportGraphSignature, InputKind, InputSpec, OutputKind
from torch.fx import Graph, Node
from torch.utils import _pytree as pytree
from xdsl.dialects.builtin import ModuleOp

from parcomp.errors import ParcompError
from parcomp.importers.experts import route_experts
from parcomp.importers.torch.checkpoints import mark_recomputed
from parcomp.importers.torch.functional import functional
from parcomp.importers.torch.graph import build_graph, name_by_module
from parcomp.importers.torch.ops import AtenBuilder
from parcomp.importers.torch.ops.complexes import Complex, view_as_complex
from parcomp.importers.torch.tensors import concrete, has_values, tensor_spec, to_numpy
from parcomp.importers.unsupported import Unsupported
from parcomp.ir import weights
from parcomp.ir.attributes import Value, spec_of
from parcomp.ir.function import Argument, Function, Result, erase_unused
from parcomp.ir.verifier import name_ops

_LARGEST_CONSTANT = 1 << 16
"""In elements. A larger tensor that the model's code holds becomes a buffer."""

RANDOM_KEY = "dropout.key"


@dataclass(frozen=True)
class ImportedProgram:
    module: ModuleOp
    in_spec: pytree.TreeSpec
    """Of `(args, kwargs)`."""
    out_spec: pytree.TreeSpec
    input_leaves: tuple[int, ...]
    """For each of the first arguments, which leaf of `in_spec` it is. Other leaves are fixed."""
    output_leaves: tuple[int, ...]
    """For each of the first results, which leaf of `out_spec` it is. Later results are updates."""
    fixed_outputs: Mapping[int, Any]
    """The leaves of `out_spec` that are no tensors."""

    def flatten_inputs(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """The first arguments of the module, from a call like the example."""
        keys = self.in_spec.child(1).context
        if set(keys) == set(kwargs):
            kwargs = {key: kwargs[key] for key in keys}
        leaves, spec = pytree.tree_flatten((tuple(args), dict(kwargs)))
        if spec != self.in_spec:
            raise ParcompError(
                "the inputs are not arranged as the example inputs were; pass "
                f"{self.in_spec.child(0).num_children} by position and {list(keys)} by name"
            )
        return [leaves[i] for i in self.input_leaves]

    def unflatten_outputs(self, results: Sequence[Any]) -> Any:
        """What the model returns, from the results of the module."""
        leaves = {**self.fixed_outputs, **dict(zip(self.output_leaves, results))}
        return pytree.tree_unflatten([leaves[i] for i in sorted(leaves)], self.out_spec)


class _Arguments:
    """Adds the module's arguments to a builder, each once."""

    def __init__(self, b: AtenBuilder) -> None:
        self.b = b
        self.records: list[Argument] = []
        self.weights: dict[str, Callable[[], np.ndarray]] = {}
        self.names: set[str] = set()
        self._by_memory: dict[Hashable, Value] = {}

    def add(self, name: str, role: str, example: torch.Tensor, init: str | None = None) -> Value:
        try:
            spec = tensor_spec(example)
        except ParcompError as error:
            raise ParcompError(f"cannot take {name}: {error.message}; convert it") from None
        self.records.append(Argument(name, role, init))
        self.names.add(name)
        return self.b.input(spec)

    def user_input(self, name: str, node: Node, reserved: Container[str]) -> Any:
        example = node.meta.get("val")
        if not isinstance(example, torch.Tensor):
            return concrete(example)
        while name in reserved or name in self.names:
            name += "_"
        if example.is_complex():
            raise ParcompError(f"the input {name} is complex; pass torch.view_as_real of it")
        return self.add(name, "data", example)

    def held(self, spec: InputSpec, tensor: torch.Tensor, known: bool, mutated: bool) -> Any:
        """A parameter, a buffer or a constant. Tied ones keep the first name."""
        if tensor.is_complex():
            pairs = self.held(spec, torch.view_as_real(tensor.resolve_conj()), known, mutated)
            return view_as_complex(self.b, pairs)
        name, constant = str(spec.target), spec.kind is InputKind.CONSTANT_TENSOR and not mutated
        if constant and not tensor.numel():
            return self.b.filled(tensor_spec(tensor), 0)
        if constant and known and tensor.numel() <= _LARGEST_CONSTANT:
            return self.b.filled(tensor_spec(tensor), to_numpy(tensor))
        view = tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
        memory = tensor.untyped_storage()._cdata, *view
        if memory not in self._by_memory:
            trained = spec.kind is InputKind.PARAMETER and tensor.requires_grad
            self._by_memory[memory] = self.add(name, "parameter" if trained else "buffer", tensor)
            if known:
                self.weights[name] = partial(to_numpy, tensor)
        return self._by_memory[memory]


def _input_names(program: ExportedProgram) -> list[str]:
    """Export lowers the case of the names in the signature, and numbers Python's own words."""
    call = program.module_call_graph[0].signature
    declared = (call and call.forward_arg_names) or []
    spelled = {f"{name.lower()}_1": name for name in declared if hasattr(builtins, name)}
    spelled |= {name.lower(): name for name in declared}
    inputs = zip(program.graph_signature.input_specs, program.graph.find_nodes(op="placeholder"))
    return [spelled.get(n.name, n.name) for spec, n in inputs if spec.kind is InputKind.USER_INPUT]


def convert(
    program: ExportedProgram,
    name: str | None = None,
    without_values: Container[str] = (),
    unsupported: Unsupported | None = None,
    complete: Callable[[Graph, ExportGraphSignature], None] | None = None,
    dense_experts: bool = False,
    takes_opaque: bool = False,
) -> ImportedProgram:
    """`name` is that of the file, and `without_values` names tensors that are only stand-ins.

    `complete` adds to the functional graph what the export left out. With `takes_opaque`, an
    operator that has no entry becomes an op that only PyTorch can run.
    """
    graph, signature = functional(program, name, takes_opaque)
    if complete:
        complete(graph, signature)
    b = AtenBuilder(takes_opaque)
    b.dense_experts = dense_experts
    arguments = _Arguments(b)
    tensors = {**program.constants, **program.state_dict}
    placeholders = list(zip(signature.input_specs, graph.find_nodes(op="placeholder")))
    mutated = {spec.target for spec in signature.output_specs}

    given = [node for spec, node in placeholders if spec.kind is InputKind.USER_INPUT]
    values = {
        node: arguments.user_input(label, node, tensors)
        for label, node in zip(_input_names(program), given, strict=True)
    }
    input_leaves = tuple(i for i, value in enumerate(values.values()) if isinstance(value, Value))
    by_target = {node.name: value for node, value in values.items()}
    for spec, node in placeholders:
        if isinstance(tensor := tensors.get(spec.target or ""), torch.Tensor):
            known = has_values(tensor) and spec.target not in without_values
            values[node] = arguments.held(spec, tensor, known, spec.target in mutated)
            by_target[str(spec.target)] = values[node]

    unsupported = unsupported or Unsupported()
    flat = build_graph(b, graph, [values.get(node) for _, node in placeholders], unsupported)
    unsupported.check(name)

    if any(isinstance(value, Complex) for value in flat):
        raise ParcompError("a result is complex; return torch.view_as_real of it", name)
    returned, updates = [], {}
    for output, value in zip(signature.output_specs, flat):
        if output.kind in (OutputKind.USER_OUTPUT, OutputKind.LOSS_OUTPUT):
            returned.append(value)
        elif output.kind.name.endswith("_MUTATION"):
            old: Any = by_target[str(output.target)]
            updates[old.index] = b.cast_like(value, spec_of(old))
    if b.key and b.draws_noise:
        b.attributes = {}
        updates[len(arguments.records)] = b.add(b.key, 1)
    output_leaves = tuple(i for i, value in enumerate(returned) if isinstance(value, Value))
    if not output_leaves:
        raise ParcompError("the model returns no tensor; return a tensor, tuple or dict", name)
    outputs = [*(returned[i] for i in output_leaves), *updates.values()]
    results = [*(Result() for _ in output_leaves), *(Result(updates=i) for i in updates)]

    module = _finished(b, arguments, outputs, results)
    in_spec, out_spec = program.call_spec
    fixed = {i: value for i, value in enumerate(returned) if not isinstance(value, Value)}
    return ImportedProgram(module, in_spec, out_spec, input_leaves, output_leaves, fixed)


def _finished(
    b: AtenBuilder, arguments: _Arguments, outputs: list[Value], results: list[Result]
) -> ModuleOp:
    erase_unused(b, outputs)
    mark_recomputed(b.checkpointed, outputs)
    if b.key:
        arguments.records.append(Argument(RANDOM_KEY, "buffer", "zeros"))
    module = Function.build(b, arguments.records, outputs, results)
    for shortfall in route_experts(Function(module)):
        shortfall.warn()
    function = Function(module)
    function.set("parcomp.source", "torch")
    name_by_module(function.ops, {record.name for record in arguments.records})
    name_ops(function)
    weights.attach(module, arguments.weights)
    return module
