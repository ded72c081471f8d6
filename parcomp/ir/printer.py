"""Printing IR as text that the parser reads back."""

from __future__ import annotations

import re
from io import StringIO
from typing import Any

from xdsl.dialects.builtin import DictionaryAttr, ModuleOp
from xdsl.ir import Attribute
from xdsl.printer import Printer

from parcomp.ir.attributes import (
    LayoutAttr,
    Value,
    quoted,
    spec_of,
)
from parcomp.ir.function import Function, from_attribute

_IDENTIFIER = re.compile(r"[A-Za-z_$.][\w$.-]*", re.ASCII)


def _value_names(function: Function) -> dict[Value, str]:
    """A value goes by its op's or argument's name where MLIR allows that, or else by a number."""
    labels = [(value, record.name) for value, record in zip(function.inputs, function.arguments)]
    labels += [(op.result, op.label) for op in function.ops]
    names, taken, unnamed = {}, set(), 0
    for value, label in labels:
        if label not in taken and _IDENTIFIER.fullmatch(label):
            taken.add(label)
            names[value] = f"%{label}"
        else:
            names[value] = f"%{unnamed}"
            unnamed += 1
    return names


def _attribute_text(attribute: Attribute) -> str:
    if isinstance(attribute, DictionaryAttr):
        return _dictionary_text(attribute.data).strip() or "{}"
    value = from_attribute(attribute)
    if isinstance(attribute, LayoutAttr):
        return f"#dist.layout<{value}>"
    if isinstance(value, str):
        return quoted(value)
    if isinstance(value, tuple) and all(type(item) is int for item in value):
        return str(list(value))
    return str(value) if type(value) is int and abs(value) < 1 << 63 else str(attribute)


def _dictionary_text(entries: Any, omit: str | None = None) -> str:
    def spelt(key: str) -> str:
        return key if _IDENTIFIER.fullmatch(key) and "-" not in key else quoted(key)

    pairs = [f"{spelt(k)} = {_attribute_text(value)}" for k, value in entries.items() if k != omit]
    return " {" + ", ".join(pairs) + "}" if pairs else ""


def _listed(items: list[str]) -> str:
    if sum(map(len, items)) < 40:
        return ", ".join(items)
    return "".join(f"\n      {item}," for item in items)[:-1] + "\n  "


def to_text(module: ModuleOp, *, generic: bool = False, locations: bool = False) -> str:
    """IR text that `parse` reads back. Values go by the names of their ops."""
    if generic:
        stream = StringIO()
        Printer(stream, print_generic_format=True, print_debuginfo=locations).print_op(module)
        return stream.getvalue() + "\n"
    function = Function(module)
    function.annotate(function.arguments, function.results)
    func, names = function.func, _value_names(function)
    arguments = [
        f"{names[value]}: {spec_of(value)}"
        + _dictionary_text(
            entry.data,
            "nn.name" if names[value][1:] == record.name and not record.name.isdigit() else None,
        )
        for value, record, entry in zip(function.inputs, function.arguments, func.arg_attrs or ())
    ]
    types = [str(spec_of(output)) for output in function.outputs]
    results = [t + _dictionary_text(entry.data) for t, entry in zip(types, func.res_attrs or ())]
    symbol = func.sym_name.data
    symbol = symbol if symbol.isascii() and symbol.isidentifier() else quoted(symbol)
    lines = [
        f"builtin.module attributes{_dictionary_text(module.attributes) or ' {}'} {{",
        f"  func.func @{symbol}({_listed(arguments)}) -> ({_listed(results)}) {{",
    ]
    for op in function.ops:
        name = names[op.result]
        line = f"    {name} = {op.name}{op.text(names, with_name=name[1].isdigit())}"
        lines.append(f"{line} {op.location}" if locations else line)
    returned = ", ".join(names[output] for output in function.outputs)
    lines.append(f"    func.return {returned} : {', '.join(types)}" if types else "    func.return")
    return "\n".join([*lines, "  }", "}", ""])
