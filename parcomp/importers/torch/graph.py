"""Walks a functional graph and builds the `nn` ops of each node."""

from __future__ import annotations

import contextlib
import operator
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from parcomp.errors import ParcompError
from parcomp.importers.torch.checkpoints import checkpoint_of
from parcomp.importers.torch.ops import AtenBuilder, entry_for
from parcomp.importers.torch.ops.complexes import Complex, build_complex, involves_complex
from parcomp.importers.torch.ops.custom import registered_entry
from parcomp.importers.torch.ops.opaque import build_opaque, can_be_opaque
from parcomp.importers.torch.ops.table import is_float
from parcomp.importers.torch.sources import location_of, module_path
from parcomp.importers.torch.tensors import concrete, tensor_spec
from parcomp.importers.unsupported import Unsupported
from parcomp.ir.attributes import Value, spec_of
from parcomp.ir.op import Op, literal_attribute, place_of, require
from parcomp.sharding.spec import BOOL

_REFUSED = object()
"""The value of a node whose shape is unknown because of an op that has been reported."""

_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool, int, float)


def build_graph(
    b: AtenBuilder, graph: Graph, inputs: Sequence[Any], unsupported: Unsupported
) -> list[Any]:
    """The graph's outputs. They mean nothing if an op was added to `unsupported`."""
    values: dict[Node, Any] = dict(zip(graph.find_nodes(op="placeholder"), inputs))
    for node in graph.find_nodes(op="get_attr"):
        values[node] = operator.attrgetter(node.target)(graph.owning_module)
    for node in _needed(graph):
        if any(values[operand] is _REFUSED for operand in node.all_input_nodes):
            values[node] = _REFUSED
            continue
        b.location, b.node = location_of(node), node
        b.attributes = (
            {"name": literal_attribute("name", path)} if (path := module_path(node)) else {}
        )
        args: Any = map_arg(node.args, values.get)
        previous = b.block.last_op
        try:
            if node.target is torch.ops.higher_order.cond:
                values[node] = _either(b, unsupported, *args)
            else:
                values[node] = _build_node(b, node, args, map_arg(node.kwargs, values.get))
        except ParcompError as error:
            culprit: Any = node.args[0] if node.target is operator.getitem else node
            unsupported.add(_op_name(culprit), place_of(b.location), error.message or None)
            values[node] = _stand_in(b, node.meta.get("val"))
        if place := checkpoint_of(node):
            b.checkpointed.update(dict.fromkeys(_ops_since(b, previous), place))
    outputs: Any = map_arg(graph.output_node().args[0], values.get)
    return list(outputs)


def _ops_since(b: AtenBuilder, previous: Any) -> Iterator[Op]:
    op: Any = b.block.last_op
    while op is not previous:
        yield op
        op = op.prev_op


def _needed(graph: Graph) -> list[Node]:
    """The calls that an output depends on. Assertions and other dead code need no entry."""
    live = {graph.output_node()}
    for node in reversed(graph.nodes):
        if node in live:
            live.update(node.all_input_nodes)
    return [node for node in graph.nodes if node in live and node.op == "call_function"]


def _build_node(b: AtenBuilder, node: Node, args: Any, kwargs: Any) -> Any:
    example = node.meta.get("val")
    if node.target is operator.getitem:
        require(args[0][args[1]] is not None, f"its result {args[1]} is used")
        return _conformed(b, args[0][args[1]], example)
    if isinstance(example, _NUMBERS):
        return concrete(example)
    if isinstance(example, torch.Tensor) and not tensor_spec(example).size:
        return _stand_in(b, example)
    if not (b.takes_opaque and can_be_opaque(node.target)):
        return _by_entry(b, node, args, kwargs)
    require(kwargs.get("generator") is None, "it draws from a generator of its own")
    with contextlib.suppress(ParcompError):
        return _by_entry(b, node, args, kwargs)
    return build_opaque(b, node, args, kwargs)


def _by_entry(b: AtenBuilder, node: Node, args: Any, kwargs: Any) -> Any:
    example, entry = node.meta.get("val"), entry_for(node.target) or registered_entry(node.target)
    if entry is None:
        raise ParcompError("")
    if involves_complex(example, args):
        return _conformed(b, build_complex(b, entry, args, kwargs), example)
    return _conformed(b, entry(b, args, kwargs), example)


def _either(b: AtenBuilder, unsupported: Unsupported, test: Any, *parts: Any) -> list[Any]:
    """`torch.cond`. Both branches run, and the gradient of the one not taken is cut off."""
    yes, no, operands = parts
    if not isinstance(test, Value):
        return build_graph(b, (yes if test else no).graph, operands, unsupported)
    taken = b.shaped(b.to(test, BOOL), ())
    results = []
    for branch, live in ((yes, taken), (no, b.bit_not(taken))):
        inputs = [
            b.select(live, x, b.stop_gradient(x)) if isinstance(x, Value) and is_float(x) else x
            for x in operands
        ]
        results.append(build_graph(b, branch.graph, inputs, unsupported))
    tensors = all(isinstance(x, Value) for result in results for x in result)
    require(tensors, "a branch gives something other than real tensors")
    return [b.select(taken, *pair) for pair in zip(*results)]


def _conformed(b: AtenBuilder, value: Any, example: Any) -> Any:
    """Entries leave the last cast, and dims of size 1, to this."""
    if isinstance(value, Complex):
        return Complex(_conformed(b, value.real, example), _conformed(b, value.imag, example))
    if not isinstance(value, Value):
        return value
    (shape, dtype), built_shape = tensor_spec(example), spec_of(value).shape
    same = [size for size in shape if size != 1] == [size for size in built_shape if size != 1]
    require(same, f"this form gives the shape {list(shape)}, not {list(built_shape)}")
    return b.to(b.shaped(value, shape), dtype)


def _stand_in(b: AtenBuilder, example: Any) -> Any:
    """Zeros. They let the walk go on past a refused op, so that one error can list them all."""
    if isinstance(example, tuple | list):
        parts = [_stand_in(b, part) for part in example]
        return _REFUSED if any(part is _REFUSED for part in parts) else parts
    if not isinstance(example, torch.Tensor):
        return _REFUSED
    try:
        zeros = b.filled(tensor_spec(example), 0)
    except ParcompError:
        return _REFUSED
    return Complex(zeros, zeros) if example.is_complex() else zeros


def _op_name(node: Node) -> str:
    if getattr(node.target, "namespace", None) == "prims" and "original_aten" in node.meta:
        return str(node.meta["original_aten"]).removesuffix(".default")
    if isinstance(node.target, torch._ops.OpOverload):
        return str(node.target).removesuffix(".default")
    return getattr(node.target, "__name__", str(node.target))


def name_by_module(ops: Iterable[Op], taken: set[str]) -> None:
    """Turns the module path on each op into a name of its own, such as `mlp.up.matmul`."""
    uses: Counter[str] = Counter()
    for op in ops:
        if not (op.inputs and op.label):
            op.set_attribute("name", None)
            continue
        name = stem = f"{op.label}.{op.name.partition('.')[2]}"
        while name in taken:
            uses[stem] += 1
            name = f"{stem}_{uses[stem]}"
        taken.add(name)
        op.set_attribute("name", name)
