"""Traces one layer of each kind, and copies its nodes for the others.

The model's own loop over its layers still runs in full. A layer is skipped only if an earlier one
must have done the same: it has equal submodules and tensors, was called with equal arguments, and
read no attribute in which the two differ, such as its index. `copy_layers` then checks on the graph
that nothing entered or left that layer except through its call.
"""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch.export.graph_signature import ExportGraphSignature
from torch.fx import Graph, Node
from torch.nn import Module
from torch.utils import _pytree as pytree

from parcomp.importers.torch.checkpoints import checkpoint_of, move_to_region
from parcomp.importers.torch.ops.table import aten
from parcomp.importers.torch.sources import module_path

_PLAIN = (bool, int, float, str, type(None), torch.dtype, torch.device)
_REGISTRIES = ("_parameters", "_buffers", "_modules")
_ABSENT = object()


class EntangledLayers(Exception):
    """The layers exchange tensors outside their calls, so each must be traced."""


@torch.library.custom_op("parcomp::layer", mutates_args=())
def _layer(
    path: str, inputs: list[torch.Tensor], outputs: list[torch.Tensor]
) -> list[torch.Tensor]:
    """Marks a call of the layer at `path`. `outputs` are those of the layer that was traced."""
    raise NotImplementedError("the mark is only ever traced")


@_layer.register_fake
def _(path: str, inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> list[torch.Tensor]:
    return [torch.empty_like(output) for output in outputs]


@aten("parcomp.layer")
def _keep_mark(*_: Any) -> None:
    """An op without an entry would be decomposed, by tracing the whole graph a second time."""
    raise NotImplementedError("copy_layers removes every mark")


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _outline(tree: Any) -> Any:
    """All that traced code can tell of `tree`. One with an unknown object equals no other."""
    leaves, structure = pytree.tree_flatten(tree)
    outlines = []
    for leaf in leaves:
        if isinstance(leaf, torch.Tensor):
            outlines.append((leaf.shape, leaf.stride(), leaf.dtype, leaf.requires_grad))
        else:
            outlines.append((type(leaf), leaf) if isinstance(leaf, _PLAIN) else object())  # type: ignore[arg-type]
    return structure, outlines


def _state(layer: Module) -> dict[str, torch.Tensor]:
    return dict(layer.named_parameters()) | dict(layer.named_buffers())


def _equal(one: Any, other: Any) -> bool:
    if one is other:
        return True
    if type(one) is not type(other):
        return False
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(map(_equal, one, other))
    if isinstance(one, dict):
        return _equal(list(one.items()), list(other.items()))
    if isinstance(one, partial):
        return _equal((one.func, one.args, one.keywords), (other.func, other.args, other.keywords))
    if isinstance(one, Module):
        return _equal(vars(one), vars(other))
    return isinstance(one, (*_PLAIN, set)) and one == other


@dataclass
class _Trace:
    """One traced call of a layer."""

    outline: Any
    """Of the arguments, the layer's tensors and its submodules."""
    reads: list[tuple[str, str, Any]]
    """The submodule, the name and the value of each attribute that the call read."""
    output: Any

    def stands_for(self, outline: Any, submodules: dict[str, Module]) -> bool:
        return outline == self.outline and all(
            _equal(vars(submodules[path]).get(name, _ABSENT), value)
            for path, name, value in self.reads
        )


@contextmanager
def _noting_reads(submodules: dict[str, Module]) -> Iterator[list[tuple[str, str, Any]]]:
    paths = {id(module): path for path, module in submodules.items()}
    before = {path: dict(vars(module)) for path, module in submodules.items()}
    read: set[tuple[str, str]] = set()

    def get(module: Module, name: str) -> Any:
        if id(module) in paths and name not in _REGISTRIES:
            read.add((paths[id(module)], name))
        return object.__getattribute__(module, name)

    reads: list[tuple[str, str, Any]] = []
    with mock.patch.object(Module, "__getattribute__", get):
        yield reads
    reads += [(path, name, before[path].get(name, _ABSENT)) for path, name in read]


def _call(
    traces: list[_Trace], path: str, layer: Module, forward: Callable, /, *args: Any, **kwargs: Any
) -> Any:
    submodules, inputs = dict(layer.named_modules()), _tensors((args, kwargs))
    kinds = {name: type(module) for name, module in submodules.items()}
    state = _state(layer)
    with torch._C.DisableTorchFunction():  # Each look at a shape would pass through every mode.
        outline = _outline((args, kwargs, state)), kinds, torch.is_grad_enabled()
    trace = next((trace for trace in traces if trace.stands_for(outline, submodules)), None)
    if trace is None:

        def footprint() -> list[tuple[int, int]]:
            held = [dict(vars(module)) for module in submodules.values()]
            return [(id(tensor), tensor._version) for tensor in _tensors((args, kwargs, held))]

        before = footprint()
        with _noting_reads(submodules) as reads:
            output = forward(*args, **kwargs)
        if footprint() != before or _outline(output) != _outline(output):
            return output
        trace = _Trace(outline, reads, output)
        traces.append(trace)
    marked = iter(_layer(path, inputs, _tensors(trace.output)))
    return pytree.tree_map_only(torch.Tensor, lambda _: next(marked), trace.output)


def _layers(module: Module, prefix: str = "") -> Iterator[tuple[str, Module]]:
    """The members of the outermost lists of modules."""
    for name, child in module.named_children():
        if isinstance(module, torch.nn.ModuleList) and not isinstance(child, torch.nn.ModuleList):
            yield prefix + name, child
        else:
            yield from _layers(child, f"{prefix}{name}.")


@contextmanager
def skipping_equal_layers(model: Module) -> Iterator[None]:
    """An export of `model` under this leaves marks, which `copy_layers` must replace."""
    held = [
        *model.named_parameters(remove_duplicate=False),
        *model.named_buffers(remove_duplicate=False),
    ]
    holders = Counter(id(tensor) for _, tensor in held)
    traces: list[_Trace] = []
    with ExitStack() as patches:
        for path, layer in _layers(model):
            # The graph knows a tied tensor by only one of its names.
            if all(holders[id(tensor)] == 1 for tensor in _state(layer).values()):
                call = partial(_call, traces, path, layer, layer.forward)
                patches.enter_context(mock.patch.object(layer, "forward", call))
        yield


def _is_under(name: str, path: str) -> bool:
    return name == path or name.startswith(f"{path}.")


@dataclass
class _Body:
    """The nodes of a traced layer."""

    path: str
    inputs: list[Node]
    nodes: list[Node]
    outputs: list[Node]
    is_checkpointed: bool
    """Whether a checkpoint was around the whole call."""


def _body(mark: Node) -> _Body:
    """The nodes between the inputs of a traced call and its mark."""
    path: Any
    inputs: Any
    outputs: Any
    path, inputs, outputs = mark.args
    inside, pending = set(), list(outputs)
    while pending:
        node = pending.pop()
        if node not in inside and node not in inputs and node.op == "call_function":
            if not _is_under(module_path(node), path) or _is_mark(node):
                raise EntangledLayers
            inside.add(node)
            pending += node.all_input_nodes
    return _Body(path, inputs, sorted(inside), outputs, checkpoint_of(mark) is not None)


def _is_mark(node: Node) -> bool:
    return node.target is torch.ops.parcomp.layer.default


def _check_sealed(graph: Graph, marks: list[Node]) -> None:
    """What a traced layer hands out on the side, the skipped ones would have handed out too."""
    paths = {mark.args[0] for mark in marks}

    def layer_of(node: Node) -> Any:
        names = (name for name, _ in (node.meta.get("nn_module_stack") or {}).values())
        return next((name for name in names if name in paths), None)

    live = {graph.output_node()}
    for node in reversed(graph.nodes):
        if node not in live:
            continue
        live.update(node.all_input_nodes)
        operands: Any = node.args[1] if _is_mark(node) else node.all_input_nodes
        for operand in operands:
            returned = operand.target is operator.getitem and _is_mark(operand.args[0])
            if not returned and layer_of(operand) not in (None, layer_of(node)):
                raise EntangledLayers


def _region_of_copy(node: Node, body: _Body, mark: Node) -> Hashable | None:
    """A copy must not join the traced layer's checkpoint, or nothing between them is kept."""
    if around := checkpoint_of(mark):
        return around.region
    inside = checkpoint_of(node)
    return (inside.region, mark.name) if inside and not body.is_checkpointed else None


def _copy(graph: Graph, body: _Body, mark: Node, state: dict[str, Node]) -> list[Node]:
    path: Any
    inputs: Any
    path, inputs, _ = mark.args
    copies: dict[Node, Node] = {}
    for traced, given in zip(body.inputs, inputs, strict=True):
        if copies.setdefault(traced, given) is not given:
            raise EntangledLayers
    for name, node in state.items():
        if _is_under(name, body.path):
            if (own := state.get(path + name.removeprefix(body.path))) is None:
                raise EntangledLayers
            copies[node] = own
    with graph.inserting_before(mark):
        for node in body.nodes:
            copies[node] = graph.node_copy(node, lambda operand: copies.get(operand, operand))
            moved = path + module_path(node).removeprefix(body.path)
            copies[node].meta["nn_module_stack"] = {moved: (moved, None)}
            move_to_region(copies[node], _region_of_copy(node, body, mark))
    return [copies.get(output, output) for output in body.outputs]


def copy_layers(graph: Graph, signature: ExportGraphSignature) -> None:
    """Leaves the functional graph that tracing every layer would have given."""
    marks = list(filter(_is_mark, graph.nodes))
    _check_sealed(graph, marks)
    placeholders = zip(signature.input_specs, graph.find_nodes(op="placeholder"))
    state = {spec.target: node for spec, node in placeholders if spec.target}
    bodies: dict[Any, _Body] = {}
    results = {}
    for mark in marks:
        traced = tuple(mark.args[2])  # type: ignore[arg-type]
        if traced in bodies:
            results[mark] = _copy(graph, bodies[traced], mark, state)
        else:
            bodies[traced] = _body(mark)
            results[mark] = bodies[traced].outputs
    # Last first, as a layer may return one of its inputs, which an earlier mark gives.
    for mark in reversed(marks):
        for user in list(mark.users):
            user.replace_all_uses_with(results[mark][user.args[1]])  # type: ignore[index]
            graph.erase_node(user)
        graph.erase_node(mark)
