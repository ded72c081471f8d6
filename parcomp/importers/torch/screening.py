"""Checks the JSON of an archive's graph before PyTorch reads it.

PyTorch would call any function that the graph names, evaluate its size expressions, paste its
names into generated code, and import the modules of its container types. Here the first three
must be harmless, and the containers are replaced by flat tuples.
"""

from __future__ import annotations

import ast
import operator
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch._export.serde.serialize import _SYM_OPS
from torch.utils import _pytree as pytree
from torch.utils._sympy import functions as size_functions

from parcomp.importers.torch.ops import entry_for
from parcomp.importers.torch.ops.custom import registered_entry
from parcomp.importers.torch.sources import trace_location
from parcomp.importers.unsupported import Unsupported
from parcomp.ir.op import place_of, require

_AUTOCAST = "torch.ops.higher_order.wrap_with_autocast"
_GRAD_REGION = "torch.ops.higher_order.wrap_with_set_grad_enabled"
_HARMLESS = {
    _AUTOCAST,
    _GRAD_REGION,
    "torch.ops.higher_order.cond",
    "_operator.getitem",
    *(f"{function.__module__}.{function.__name__}" for function in _SYM_OPS),
}
_OPERATOR = re.compile(r"torch\.ops\.(\w+\.\w+\.\w+)")
_WITH_EFFECTS = ("aten::from_file", "aten::_print")

_SYMPY_WORD = re.compile(
    r"Symbol|Integer|Float|Rational|Add|Mul|Pow|Max|Min|Mod|Abs|floor|ceiling|And|Or|Not|true|false"
    r"|Equality|Unequality|(Strict)?(Less|Greater)Than|Piecewise|ExprCondPair"
)
_SIZE_SYNTAX = (ast.Expression, ast.Call, ast.keyword, ast.Load, ast.UnaryOp, ast.USub)
_SYMBOL_OR_NUMBER = re.compile(r"[a-z]{1,3}\d+|[-+.\de]+")
_TENSOR_NAMES = ("parameter_name", "buffer_name", "tensor_constant_name")


def screen(document: dict[str, Any], name: str) -> Unsupported:
    """Changes `document` in place. Gives the ops that it has replaced by stand-ins."""
    module = document["graph_module"]
    _flatten_calls(module)
    document.update(guards_code=[], verifiers=["TRAINING"])
    module.update(metadata={}, treespec_namedtuple_fields={})
    unsupported, accelerators = Unsupported(), set()
    replaced_all = True
    for record in _records(document):
        for key, value in record.items():
            _check_field(key, value)
        if record.keys() == {"type", "index"} and record["type"] != "meta":
            accelerators.add(record["type"])
            record.update(type="cpu", index=None)
        if "nodes" in record:
            record["nodes"] = [node for node in record["nodes"] if not _is_empty_region(node)]
            for node in record["nodes"]:
                replaced_all &= _screen_node(node, record["tensor_values"], unsupported)
    if not replaced_all:
        unsupported.check(name)
    for record in _records(document):
        if record.get("target") == _AUTOCAST:
            device = record["inputs"][0]["arg"]
            device["as_string"] = "cpu" if device["as_string"] in accelerators else "cuda"
    return unsupported


def _is_empty_region(node: dict[str, Any]) -> bool:
    """One lies between two reentrant checkpoints, and PyTorch cannot read it back."""
    if node["target"] != _GRAD_REGION or node["outputs"]:
        return False
    return not node["inputs"][1]["arg"]["as_graph"]["graph"]["nodes"]


def _records(document: Any) -> Iterator[dict[str, Any]]:
    pending = [document]
    while pending:
        item = pending.pop()
        if isinstance(item, dict):
            yield item
            pending += item.values()
        elif isinstance(item, list):
            pending += item


def _flatten_calls(module: dict[str, Any]) -> None:
    """This also reads a model that returns a type from a package that is not installed."""
    signature = module["signature"]
    inputs = sum("user_input" in s or "constant_input" in s for s in signature["input_specs"])
    outputs = sum("user_output" in s for s in signature["output_specs"])
    in_spec = pytree.treespec_dumps(pytree.tree_structure(((0,) * inputs, {})))
    out_spec = pytree.treespec_dumps(pytree.tree_structure((0,) * outputs))
    call: dict[str, Any] = {"inputs": [], "outputs": [], "in_spec": in_spec, "out_spec": out_spec}
    names = module["module_call_graph"][0]["signature"].get("forward_arg_names") or []
    fitting = len(names) == inputs and all(map(str.isidentifier, names))
    call["forward_arg_names"] = names if fitting else None
    module["module_call_graph"] = [{"fqn": "", "signature": call}]


def _check_field(key: str, value: Any) -> None:
    if isinstance(value, dict):
        return
    if key in ("name", "as_name", "user_input_name"):
        plain = not value or value.isidentifier()
    elif key in _TENSOR_NAMES:
        plain = value.isprintable() and not set(value) & set("\"'\\")
    elif key == "expr_str":
        plain = all(map(_is_size_syntax, ast.walk(ast.parse(value, mode="eval"))))
    else:
        plain = key != "as_operator" or _is_harmless(value)
    require(plain, f"the {key} {str(value)[:60]!r} could run code; export the model again")


def _is_size_syntax(node: ast.AST) -> bool:
    if isinstance(node, ast.Name):
        return node.id in size_functions.__all__ or bool(_SYMPY_WORD.fullmatch(node.id))
    if isinstance(node, ast.Constant):
        return not isinstance(node.value, str) or bool(_SYMBOL_OR_NUMBER.fullmatch(node.value))
    return isinstance(node, _SIZE_SYNTAX)


def _is_harmless(target: str) -> bool:
    if not (match := _OPERATOR.fullmatch(target)):
        return target in _HARMLESS
    try:
        op = operator.attrgetter(match[1])(torch.ops)
    except AttributeError:
        return False
    if not isinstance(op, torch._ops.OpOverload) or op._schema.name in _WITH_EFFECTS:
        return False
    # An op without a kernel is TorchScript's, and would really run even on fake tensors.
    known = op.namespace in ("aten", "prims") or entry_for(op) or registered_entry(op)
    return bool(known) and torch._C._dispatch_has_kernel(op.name())


def _screen_node(node: dict[str, Any], tensors: dict[str, Any], unsupported: Unsupported) -> bool:
    """Whether the node is harmless now. A stand-in lets the other unsupported ops be found."""
    kept = ("stack_trace", "nn_module_stack", "torch_fn")
    node["metadata"] = {key: text for key, text in node["metadata"].items() if key in kept}
    if _is_harmless(node["target"]):
        return True
    place = place_of(trace_location(node["metadata"].get("stack_trace", "")))
    unsupported.add(node["target"].removeprefix("torch.ops.").removesuffix(".default"), place)
    operands = [entry["arg"] for entry in node["inputs"] if "as_tensor" in entry["arg"]]
    if not operands or [list(output) for output in node["outputs"]] != [["as_tensor"]]:
        return False
    result = tensors[node["outputs"][0]["as_tensor"]["name"]]
    if not all("as_int" in size for size in result["sizes"]):
        return False
    node["target"] = "torch.ops.aten.new_empty.default"
    node["inputs"] = [
        {"name": "self", "arg": operands[0], "kind": 1},
        {"name": "size", "arg": {"as_ints": [s["as_int"] for s in result["sizes"]]}, "kind": 1},
        {"name": "dtype", "arg": {"as_scalar_type": result["dtype"]}, "kind": 2},
    ]
    return True
