"""Rewrites an exported program until it mutates nothing and all its ops have an entry.

PyTorch does most of that, but it forgets `no_grad` and the source lines inside a region. So the
regions are inlined first, with a `detach` wherever a gradient must stop.
"""

from __future__ import annotations

import dataclasses
import operator
import warnings
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch.amp.autocast_mode import _enter_autocast, _exit_autocast
from torch.export import ExportedProgram
from torch.export.graph_signature import ExportGraphSignature
from torch.fx import Graph, GraphModule, Node, map_arg

from parcomp.errors import ParcompWarning
from parcomp.importers.torch.checkpoints import in_region, ran_in_reentrant_checkpoint
from parcomp.importers.torch.exporting import tracing
from parcomp.importers.torch.ops import entry_for

aten = torch.ops.aten
_GRAD_REGION = torch.ops.higher_order.wrap_with_set_grad_enabled
_AUTOCAST_REGION = torch.ops.higher_order.wrap_with_autocast


def functional(
    program: ExportedProgram, name: str | None, keeps_unknown: bool = False
) -> tuple[Graph, ExportGraphSignature]:
    """The graph and its signature. `program` is left as it is.

    With `keeps_unknown`, an operator stays whole if it would decompose into unknown primitives.
    """
    inliner = _Inliner(program)
    outputs = inliner.inline(program.graph_module, None, grad=True, autocast=False)
    if inliner.reentrant_checkpoints:
        warnings.warn(
            "torch.export recorded a checkpoint with use_reentrant=True as no_grad. Its gradients "
            "are restored, so a real no_grad in it, around it or right after it is lost; if there "
            "is one, export with use_reentrant=False, or pass the model itself",
            ParcompWarning,
            stacklevel=5,
        )
    graph = inliner.graph
    graph.output(tuple(outputs))
    # A copied node gets another name if its own is one of Python's, such as `input`.
    signature = ExportGraphSignature(
        list(
            map(_named_as, program.graph_signature.input_specs, graph.find_nodes(op="placeholder"))
        ),
        list(map(_named_as, program.graph_signature.output_specs, outputs)),
    )
    graph.owning_module = program.graph_module
    # Tracing again takes as long as the export did, and many models have no need of it.
    if not any(map(_needs_tracing, graph.nodes)):
        return graph, signature
    with tracing(name):
        inlined = program._update(GraphModule(program.graph_module, graph), signature)
        result = inlined.run_decompositions(dict(_decompositions()))
        if keeps_unknown and (kept := _sources_of_unknown_primitives(result.graph)):
            table = {op: rule for op, rule in _decompositions().items() if str(op) not in kept}
            result = inlined.run_decompositions(table)
    return result.graph, result.graph_signature


def _named_as(spec: Any, node: Any) -> Any:
    if not isinstance(node, Node):
        return spec
    return dataclasses.replace(spec, arg=dataclasses.replace(spec.arg, name=node.name))


def _sources_of_unknown_primitives(graph: Graph) -> set[str]:
    """By name, since a node's metadata holds a copy of the operator."""
    primitives = (n for n in graph.nodes if getattr(n.target, "namespace", None) == "prims")
    return {str(n.meta.get("original_aten")) for n in primitives if not entry_for(n.target)}


def _needs_tracing(node: Node) -> bool:
    if isinstance(node.target, torch._ops.OpOverload):
        # Only an assertion has no result. Any other op may write, as batch norm does unannounced.
        asserts = not node.target._schema.returns and not _mutates(node)
        return entry_for(node.target) is None and not asserts
    return node.target is _enter_autocast or isinstance(node.target, torch._ops.HigherOrderOperator)


@cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    """Export's own table, and PyTorch's reference implementations for what that leaves."""
    references = {
        op: function
        for op, function in torch._decomp.decomposition_table.items()
        if isinstance(op, torch._ops.OpOverload)
        and op.namespace == "aten"
        and not op._schema.is_mutable
        and not {torch.Tag.core, torch.Tag.nondeterministic_seeded} & set(op.tags)
    }
    table = references | dict(torch.export.default_decompositions().items())
    return {op: function for op, function in table.items() if entry_for(op) is None}


def _mutates(node: Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def _is_float(value: Any) -> bool:
    example = value.meta.get("val") if isinstance(value, Node) else None
    return isinstance(example, torch.Tensor) and example.is_floating_point()


def _base(node: Node) -> Node:
    """The node whose memory `node` views or has overwritten."""
    while isinstance(node.target, torch._ops.OpOverload) and node.all_input_nodes:
        if not any(result.alias_info for result in node.target._schema.returns):
            break
        node = node.all_input_nodes[0]
    return node


class _Inliner:
    def __init__(self, program: ExportedProgram) -> None:
        self.graph = Graph()
        self._buffers = program.graph_signature.inputs_to_buffers
        self._made_without_grad: set[Node] = set()
        self.reentrant_checkpoints = 0
        """How many a program holds that the user exported."""
        self._follows_checkpoint = False

    def inline(
        self, module: GraphModule, inputs: Sequence[Any] | None, grad: bool, autocast: bool
    ) -> list[Any]:
        """Copies the nodes of the whole program, or of a region that is given `inputs`."""
        values: dict[Node, Any] = {}
        if inputs is not None:
            values.update(zip(module.graph.find_nodes(op="placeholder"), inputs))
        for node in module.graph.nodes:
            if node in values or node.op == "output":
                continue
            if node.op == "get_attr" and all(map(_is_region, node.users)):
                values[node] = operator.attrgetter(node.target)(module)
            elif _is_region(node):
                values[node] = self._region(node, map_arg(node.args, values.get), grad, autocast)
            elif node.target is operator.getitem and _is_region(node.args[0]):
                values[node] = values[node.args[0]][node.args[1]]
            else:
                values[node] = self._copy(node, values, grad)
                self._follows_checkpoint = False
        outputs: Any = map_arg(module.graph.output_node().args[0], values.get)
        if isinstance(outputs, tuple | list):
            return list(outputs)
        return [outputs] if outputs else []

    def _region(self, node: Node, args: Any, grad: bool, autocast: bool) -> list[Any]:
        if node.target is _GRAD_REGION:
            enabled, body, *inputs = args
            if not enabled and _is_reentrant_checkpoint(body):
                return self._checkpoint(body, inputs, autocast)
            # Export misses that gradients are on again once such a checkpoint returns.
            enabled = enabled or self._follows_checkpoint
            outputs = self.inline(body, inputs, enabled, autocast)
            return outputs if enabled else list(map(self._leaving_no_grad, outputs))
        settings, (body, *inputs) = args[:4], args[4:]
        enabled = settings[2]
        if not (enabled or autocast or torch.is_autocast_enabled(settings[0])):
            return self.inline(body, inputs, grad, autocast)
        entered = self._call(_enter_autocast, *settings, like=node)
        outputs = self.inline(body, inputs, grad, enabled)
        self._call(_exit_autocast, entered, like=node)
        return outputs

    def _checkpoint(self, body: GraphModule, inputs: Sequence[Any], autocast: bool) -> list[Any]:
        self.reentrant_checkpoints += 1
        with in_region(self.graph, self.reentrant_checkpoints):
            outputs = self.inline(body, inputs, True, autocast)
        self._follows_checkpoint = True
        return outputs

    def _copy(self, node: Node, values: dict[Node, Any], grad: bool) -> Node:
        if node.target is aten.detach_.default and len(node.all_input_nodes[0].users) == 1:
            # Every `torch.tensor(...)` leaves one, which alone would need the second trace.
            return self._call(aten.detach.default, values[node.all_input_nodes[0]], like=node)
        if not grad and _mutates(node) and isinstance(node.args[0], Node):
            return self._overwrite_without_grad(node, values)
        copy = self.graph.node_copy(node, values.__getitem__)
        if not grad:
            self._made_without_grad.add(copy)
        return copy

    def _overwrite_without_grad(self, node: Node, values: dict[Node, Any]) -> Node:
        """Autograd does not see such a write: the gradient reaches the old value unchanged."""
        target = values[node.all_input_nodes[0]]
        others = map_arg(node.args[1:], lambda operand: self._detached(values[operand]))
        kwargs = map_arg(node.kwargs, lambda operand: self._detached(values[operand]))
        base = _base(target)
        if not _is_float(target) or base in self._made_without_grad or base.name in self._buffers:
            return self._call(node.target, target, *others, like=node, kwargs=kwargs)
        scratch = self._call(aten.clone.default, self._detached(target), like=node)
        written = self._call(node.target, scratch, *others, like=node, kwargs=kwargs)
        finite = self._call(aten.nan_to_num.default, target, like=node)
        zero = self._call(aten.sub.Tensor, finite, self._detached(finite), like=node)
        total = self._call(aten.add.Tensor, written, zero, like=node)
        return self._call(aten.copy_.default, target, total, like=node)

    def _leaving_no_grad(self, value: Any) -> Any:
        overwrites = _is_float(value) and _mutates(value)
        if overwrites and _base(value) not in self._made_without_grad:
            return value
        self._made_without_grad.discard(value)
        return self._detached(value)

    def _detached(self, value: Any) -> Any:
        return self._call(aten.detach.default, value, like=value) if _is_float(value) else value

    def _call(self, target: Any, *args: Any, like: Node, kwargs: Any = None) -> Node:
        node = self.graph.call_function(target, args, kwargs)
        node.meta = dict(like.meta)
        return node


def _is_reentrant_checkpoint(body: GraphModule) -> bool:
    return any(n.op == "call_function" and ran_in_reentrant_checkpoint(n) for n in body.graph.nodes)


def _is_region(node: Any) -> bool:
    return node.target is _GRAD_REGION or node.target is _AUTOCAST_REGION
