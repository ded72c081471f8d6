"""Reading IR. Every use of a private member of xDSL's parser is here."""

from __future__ import annotations

import re
from typing import Any, NoReturn

from xdsl.context import Context
from xdsl.dialects.builtin import UNKNOWN_LOC, Builtin, DictionaryAttr, ModuleOp, StringAttr
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Attribute, Operation
from xdsl.parser import Parser
from xdsl.utils.exceptions import ParseError
from xdsl.utils.mlir_lexer import StringLiteral

from parcomp.errors import ParcompError, suggest
from parcomp.ir.attributes import (
    MAX_NDIM,
    MAX_NESTING,
    LayoutAttr,
    LiteralAttr,
    Value,
    spec_of,
    unquoted,
)
from parcomp.ir.builder import KINDS, YieldOp, location
from parcomp.ir.function import FORMAT_VERSION, Function, to_attribute
from parcomp.ir.op import Op, Signature, literal_attribute, place_of
from parcomp.ir.verifier import name_ops, verify

MAX_OPS = 2_000_000

_STRING = r'"(?:[^"\\\n\v\f]++|\\["nt\\]|\\[0-9A-Fa-f]{2})*+"'
_BRACKET = re.compile(_STRING + r'|//.*|->|[][(){}<>"]')
_LONG_SHAPE = re.compile(rf"<\s*+(?:[\d?]++x){{{MAX_NDIM + 1}}}")
_ONLY_COMMENTS = re.compile(r"(?:\s++|//.*+)*+")
_NAME = r"%(\d+|[A-Za-z_$.][\w$.-]*)"
_PLAIN_OP = re.compile(rf"{_NAME} = (\w+\.\w+)((?: {_NAME},?)*)( [^%\n]*>)\n", re.ASCII)


def context() -> Context:
    ctx = Context()
    ctx.load_dialect(Builtin)
    ops: list[type[Operation]] = [FuncOp, ReturnOp, YieldOp, *KINDS.values()]
    for op in ops:
        ctx.load_op(op)
    for attribute in (LiteralAttr, LayoutAttr):
        ctx.load_attr_or_type(attribute)
    return ctx


class _Parser(Parser):
    """Stamps each op with its place and its name, and parses a repeated line only once."""

    # xDSL computes the range of an integer type, however wide.
    _builtin_integer_type_regex = re.compile(r"^[su]?i(\d{1,4})$")

    def __init__(self, text: str, name: str, first_line: int) -> None:
        self.text, self.file = text, name
        self.position, self.line = 0, first_line
        self.seen: dict[tuple[str, str], tuple[Signature, dict[str, Attribute]]] = {}
        self.names: dict[Value, str] = {}
        super().__init__(context(), text, name)

    def locate(self, position: int) -> tuple[int, int]:
        self.line += self.text.count("\n", self.position, position)
        self.line -= self.text.count("\n", position, self.position)
        self.position = position
        return self.line, position - self.text.rfind("\n", 0, position)

    def place(self, position: int) -> str:
        return "{}:{}:{}".format(self.file, *self.locate(position))

    def parse_operation(self) -> Operation:
        start = self.pos
        here: Any = location(self.file, *self.locate(start))
        line = _PLAIN_OP.match(self.text, start)
        try:
            op = (line and self._repeated(line)) or super().parse_operation()
        except ParcompError as error:
            raise ParcompError(error.message, error.place or self.place(start)) from None
        if line and isinstance(op, Op) and not op.regions and op.location is UNKNOWN_LOC:
            ends_with_line = self.pos >= line.end() and not self.text[line.end() : self.pos].strip()
            if ends_with_line:
                self.seen.setdefault((line[2], line[5]), (op.signature, dict(op.attributes)))
        if place_of(op.location) is None:
            op.location = here
        if isinstance(op, Op) and op.results and op.result in self.names:
            op.attributes.setdefault("name", literal_attribute("name", self.names[op.result]))
        return op

    def _repeated(self, line: re.Match[str]) -> Op | None:
        if not (known := self.seen.get((line[2], line[5]))):
            return None
        signature, attributes = known
        groups = [self.ssa_values.get(name.strip(" %"), ()) for name in line[3].split(",") if name]
        operands = [values[0] for values in groups if len(values) == 1]
        if len(operands) != len(groups) or tuple(map(spec_of, operands)) != signature.operands:
            return None
        span = self._current_token.span
        self._resume_from(line.end())
        op = signature.kind.make(signature, operands, attributes)
        op.location = self.parse_optional_location() or op.location
        self._register_ssa_definition(line[1], op.results, span)
        return op

    def resolve_operand(self, operand: Any, type: Any) -> Any:
        if operand.operand_name not in self.ssa_values:
            name = f"%{operand.operand_name}"
            fix = suggest(name, (f"%{known}" for known in self.ssa_values))
            self.raise_error(f"{name} is not defined above this line; {fix}", operand.span)
        return super().resolve_operand(operand, type)

    def _register_ssa_definition(self, name: str, values: Any, span: Any) -> None:
        if name in self.ssa_values:
            self.raise_error(f"%{name} is defined twice; rename one", span)
        self.ssa_values[name] = tuple(values)
        if not name.isdigit():
            self.names.update(dict.fromkeys(values, name))

    def parse_optional_str_literal(self) -> str | None:
        # xDSL takes any literal with an escaped byte for bytes, where MLIR reads UTF-8.
        data = self.parse_optional_bytes_literal()
        return super().parse_optional_str_literal() if data is None else unquoted(data)

    def parse_optional_symbol_name(self) -> StringAttr | None:
        span = self._current_token.span
        if not span.text.startswith('@"'):
            return super().parse_optional_symbol_name()
        self._consume_token()
        literal = StringLiteral(span.start + 1, span.end, span.input)
        return StringAttr(unquoted(literal.bytes_contents))

    def parse_dense_int_or_fp_elements_attr(self, type: Any) -> Any:
        # xDSL would write out a splat in full, however large its type.
        self.raise_error("dense attributes are not supported; write nn.constant value [1, 2]")

    def _get_op_by_name(self, name: str) -> type[Operation]:
        if kind := self.ctx.get_optional_op(name, dialect_stack=self._parser_state.dialect_stack):
            return kind
        raise ParcompError(f"unknown op {name[:80]}; {suggest(name, ['func.func', *KINDS])}")


def _check_size(text: str, name: str, first_line: int) -> None:
    if text.count(" = ") > 4 * MAX_OPS:
        raise ParcompError(f"over the limit of {MAX_OPS:,} ops; plan a part of the model", name)

    def refuse(match: re.Match[str], message: str) -> NoReturn:
        raise ParcompError(message, f"{name}:{first_line + text.count(chr(10), 0, match.start())}")

    # xDSL's lexer takes quadratic time on a long shape, and exponential time on an open string.
    depth = 0
    for match in _BRACKET.finditer(text):
        if len(token := match[0]) == 1:
            depth = depth + 1 if token in "([{<" else max(depth - 1, 0)
            if depth > MAX_NESTING:
                refuse(match, f"brackets nest over {MAX_NESTING} deep; flatten them")
            if token == "<" and _LONG_SHAPE.match(text, match.start()):
                refuse(match, f"a tensor may have {MAX_NDIM} dims; merge some")
            if token == '"':
                refuse(match, "a string is not closed or has a bad escape; fix it")


def parse(text: str, name: str = "<string>", first_line: int = 1) -> ModuleOp:
    """A verified module from IR text. `name` is the file that errors will cite."""
    if _ONLY_COMMENTS.fullmatch(text):
        raise ParcompError("there is no function here; add a func.func", f"{name}:{first_line}")
    _check_size(text, name, first_line)
    parser = _Parser.__new__(_Parser)
    try:
        parser.__init__(text, name, first_line)  # type: ignore[misc]
        module = parser.parse_module()
    except ParseError as error:
        cause = " ".join(error.msg.split())[:300].rstrip(".!")
        message = cause[:1].lower() + cause[1:] + ("" if ";" in cause else "; fix the syntax here")
        raise ParcompError(message, parser.place(min(error.span.start, len(text)))) from None
    except ParcompError:
        raise
    except Exception as error:
        # xDSL's attributes refuse bad values with exceptions of many kinds, and with no place.
        cause = str(error).strip().partition("\n")[0][:200] or type(error).__name__
        raise ParcompError(f"invalid IR ({cause}); fix it here", parser.place(parser.pos)) from None
    if module.location is UNKNOWN_LOC:
        module.location = location(name, first_line)  # type: ignore[assignment]
    _check_version(Function(module))
    _name_arguments(Function(module), parser.names)
    verify(module)
    name_ops(Function(module))
    return module


def _check_version(function: Function) -> None:
    version = function.setting("parcomp.version", FORMAT_VERSION)
    if version != FORMAT_VERSION:
        message = f"this parcomp reads IR of version {FORMAT_VERSION}, not {version!r}; upgrade it"
        raise ParcompError(message, function.place)
    function.set("parcomp.version", version)


def _name_arguments(function: Function, names: dict[Value, str]) -> None:
    func, empty = function.func, DictionaryAttr({})
    entries = list(func.arg_attrs or [empty] * len(function.inputs))
    for i, (value, entry) in enumerate(zip(function.inputs, entries)):
        if value in names:
            entries[i] = DictionaryAttr({"nn.name": to_attribute(names[value]), **entry.data})
    func.arg_attrs = type(func.function_type.inputs)(entries)  # type: ignore[assignment, arg-type]
