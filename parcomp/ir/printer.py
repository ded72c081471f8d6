"""Printing IR as text that the parser reads back."""

from __future__ import annotations

import re
from collections.abc import Sequence
from io import StringIO
from typing import Any

from xdsl.dialects.builtin import DictionaryAttr, FileLineColLoc, ModuleOp
from xdsl.ir import Attribute
from xdsl.printer import Printer

from parcomp.ir.attributes import (
    LayoutAttr,
    Value,
    quoted,
    spec_of,
    symbol_text,
)
from parcomp.ir.function import Function, from_attribute
from parcomp.ir.op import Body

_IDENTIFIER = re.compile(r"[A-Za-z_$.][\w$.-]*", re.ASCII)
_BARE_KEY = re.compile(r"[A-Za-z_][\w$.]*", re.ASCII)


class _GenericPrinter(Printer):
    def print_string_literal(self, string: str) -> None:
        # xDSL would write JSON's escapes, which MLIR does not read.
        self.print_string(quoted(string))


def _value_names(body: Body, input_names: Sequence[str]) -> dict[Value, str]:
    """A value goes by its op's or argument's name where MLIR allows that, or else by a number."""
    labels = list(zip(body.inputs, input_names))
    for op in body.walk():
        labels.append((op.result, op.label))
        if len(op.results) > 1:
            labels += [(result, "") for result in op.results[1:]]
        if op.has_body:
            labels += [(value, "") for value in op.body.inputs]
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
        return key if _BARE_KEY.fullmatch(key) else quoted(key)

    pairs = [f"{spelt(k)} = {_attribute_text(value)}" for k, value in entries.items() if k != omit]
    return " {" + ", ".join(pairs) + "}" if pairs else ""


def _listed(items: list[str]) -> str:
    if sum(map(len, items)) < 40:
        return ", ".join(items)
    return "".join(f"\n      {item}," for item in items)[:-1] + "\n  "


def _location_text(location: Attribute) -> str:
    if not isinstance(location, FileLineColLoc):
        return "loc(unknown)"
    return f"loc({quoted(location.filename.data)}:{location.line.data}:{location.column.data})"


def _inputs_text(body: Body, names: dict[Value, str]) -> list[str]:
    return [f"{names[value]}: {spec_of(value)}" for value in body.inputs]


def _body_lines(body: Body, names: dict[Value, str], indent: str, locations: bool) -> list[str]:
    lines = []
    for op in body.ops:
        results = ", ".join(map(names.__getitem__, op.results))
        text = op.text(names, with_name=results[1].isdigit())
        lines.append(f"{indent}{results} = {op.name}{text}")
        if op.has_body:
            lines[-1] += " {"
            lines.append(f"{indent}^body({', '.join(_inputs_text(op.body, names))}):")
            lines += _body_lines(op.body, names, f"{indent}  ", locations)
            lines.append(f"{indent}}}")
        if locations:
            lines[-1] += f" {_location_text(op.location)}"
    assert body.block.last_op is not None
    end = f"{indent}{body.block.last_op.name}"
    if body.outputs:
        returned = ", ".join(names[output] for output in body.outputs)
        end += f" {returned} : {', '.join(str(spec_of(output)) for output in body.outputs)}"
    return [*lines, end]


def _callee_lines(name: str, body: Body, locations: bool) -> list[str]:
    names = _value_names(body, [""] * len(body.inputs))
    arguments = _listed(_inputs_text(body, names))
    results = _listed([str(spec_of(output)) for output in body.outputs])
    head = f"  func.func private {symbol_text(name)}({arguments}) -> ({results}) {{"
    return [head, *_body_lines(body, names, "    ", locations), "  }"]


def to_text(module: ModuleOp, *, generic: bool = False, locations: bool = False) -> str:
    """IR text that `parse` reads back. Values go by the names of their ops."""
    if generic:
        stream = StringIO()
        printer = _GenericPrinter(stream, print_generic_format=True, print_debuginfo=locations)
        printer.print_op(module)
        return stream.getvalue() + "\n"
    function = Function(module)
    function.annotate(function.arguments, function.results)
    func = function.func
    names = _value_names(function, [argument.name for argument in function.arguments])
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
    symbol = symbol_text(func.sym_name.data)
    lines = [
        f"builtin.module attributes{_dictionary_text(module.attributes) or ' {}'} {{",
        f"  func.func {symbol}({_listed(arguments)}) -> ({_listed(results)}) {{",
        *_body_lines(function, names, "    ", locations),
        "  }",
    ]
    for name, callee in function.callees.items():
        lines += _callee_lines(name, Body(callee.body.block), locations)
    return "\n".join([*lines, "}", ""])
