"""Tensor types, and the plain values that ops carry as attributes."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any, Literal

from xdsl.dialects import builtin
from xdsl.ir import Attribute, Data, SSAValue
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer

from parcomp.errors import ParcompError
from parcomp.sharding.layout import Axes, Axis, Layout, as_set
from parcomp.sharding.spec import DTYPE_NAMED, DTYPES, ITEMSIZE, Spec

Value = SSAValue
Reduction = Literal["sum", "max", "min", "prod"]
DimAxes = tuple[Axes, ...]
Specs = tuple[Spec, ...]

MAX_NDIM = 32
MAX_ELEMENTS = 1 << 56
MAX_NESTING = 64

_SPECS: dict[int, Spec] = {}
"""By the identity of the types that `tensor_type` keeps alive: hashing a type is slow."""


@cache
def tensor_type(spec: Spec) -> Attribute:
    shape, dtype = spec
    if len(shape) > MAX_NDIM or math.prod(filter(None, shape)) > MAX_ELEMENTS:
        raise ParcompError(f"a tensor may have {MAX_NDIM} dims and 2^56 elements; make it smaller")
    if any(size < 0 for size in shape):
        raise ParcompError(f"the shape {list(shape)} has a negative size; check the sizes")
    floats = {"f16": builtin.f16, "bf16": builtin.bf16, "f32": builtin.f32, "f64": builtin.f64}
    sign = builtin.Signedness.UNSIGNED if dtype[0] == "u" else builtin.Signedness.SIGNLESS
    width = 1 if dtype == "i1" else ITEMSIZE[dtype] * 8
    made = builtin.TensorType(floats.get(dtype) or builtin.IntegerType(width, sign), shape)
    _SPECS[id(made)] = spec
    return made


@lru_cache(maxsize=64)
def _printed(element_type: Attribute) -> str:
    return str(element_type)


def spec_of_type(type_: Attribute) -> Spec:
    if spec := _SPECS.get(id(type_)):
        return spec
    if not isinstance(type_, builtin.TensorType):
        raise ParcompError(f"{type_} is not a tensor; write a scalar as in tensor<f32>")
    if any(size < 0 for size in type_.get_shape()):
        raise ParcompError(f"{type_} has a dynamic shape; give every dim a size")
    dtype = _printed(type_.element_type)
    if dtype not in DTYPES:
        raise ParcompError(f"the dtype {dtype} is not supported; use one of {', '.join(DTYPES)}")
    spec = Spec(tuple(type_.get_shape()), dtype)
    tensor_type(spec)
    return spec


def spec_of(value: Value) -> Spec:
    return _SPECS.get(id(value._type)) or spec_of_type(value.type)


_WORD = re.compile(r"[a-z_][a-z0-9_]*")
_SPECIAL = {"true": True, "false": False, "inf": math.inf, "nan": math.nan}


def quoted(text: str) -> str:
    """An MLIR string literal."""
    if text.isascii() and text.isprintable():
        return json.dumps(text)
    data = text.encode(errors="surrogatepass")
    plain = (chr(c) if 32 <= c < 127 and c not in b'"\\' else f"\\{c:02X}" for c in data)
    return '"' + "".join(plain) + '"'


def symbol_text(name: str) -> str:
    return f"@{name if name.isascii() and name.isidentifier() else quoted(name)}"


def show_literal(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, Axis):
        return str(value)
    if isinstance(value, Layout):
        return f"#dist.layout<{value}>"
    if isinstance(value, tuple):
        return "[" + ", ".join(map(show_literal, value)) + "]"
    if isinstance(value, bytes):
        return f'"0x{value.hex()}"'
    if isinstance(value, str):
        return value if _WORD.fullmatch(value) and value not in _SPECIAL else quoted(value)
    text = repr(value)
    return text.replace("e", ".0e") if "e" in text and "." not in text else text


def unquoted(data: bytes) -> str:
    """The text of a string literal's bytes, as `quoted` wrote them."""
    try:
        return data.decode(errors="surrogatepass")
    except UnicodeDecodeError:
        return data.decode(errors="replace")


def parse_literal(parser: AttrParser, depth: int = 0) -> Any:
    """A number, word, string, axis (`2:4`), layout, or a list of those."""
    if depth > MAX_NESTING:
        parser.raise_error(f"lists nest more than {MAX_NESTING} deep; flatten them")
    if parser.parse_optional_punctuation("["):
        items: list[Any] = []
        while not parser.parse_optional_punctuation("]"):
            if items:
                parser.parse_punctuation(",", " or ']' in the list")
            item = parse_literal(parser, depth + 1)
            if type(item) is int and parser.parse_optional_punctuation(":"):
                item = Axis(item, parser.parse_integer(allow_boolean=False))
            items.append(item)
        return tuple(items)
    if parser.parse_optional_punctuation("-"):
        if type(number := parse_literal(parser, depth + 1)) not in (int, float):
            parser.raise_error("expected a number after '-'")
        return -number
    if (word := parser.parse_optional_identifier()) is not None:
        return _SPECIAL.get(word, word)
    if (text := parser.parse_optional_str_literal()) is not None:
        return text
    if (number := parser.parse_optional_number()) is not None:
        return number
    if isinstance(attribute := parser.parse_optional_attribute(), LayoutAttr):
        return attribute.data
    parser.raise_error("expected a number, a word, a string or a list")


@irdl_attr_definition
class LiteralAttr(Data[Any]):
    """A plain value. Custom syntax shows it bare, so this name appears only in generic form."""

    name = "nn.literal"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Any:
        with parser.in_angle_brackets():
            return parse_literal(parser)

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{show_literal(self.data)}>")


@irdl_attr_definition
class LayoutAttr(Data[Layout]):
    """The axes of each dim: `#dist.layout<[[2:4], []] partial sum [4:1]>`."""

    name = "dist.layout"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Layout:
        with parser.in_angle_brackets():
            dims = convert("a layout", "DimAxes", parse_literal(parser))
            if not parser.parse_optional_keyword("partial"):
                return Layout(dims)
            reduce = convert("a pending reduction", "Reduction", parse_literal(parser))
            partial = as_set(convert("partial", "Axes", parse_literal(parser)))
            return Layout(dims, partial, reduce) if partial else Layout(dims)

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{self.data}>")


def _integer(value: Any) -> int:
    if isinstance(value, bool) or abs(value.__index__()) > 1 << 63:
        raise ValueError
    return value.__index__()


def _number(value: Any) -> float:
    if isinstance(value, str | bool):
        raise ValueError
    return float(value)


def _each(item: Callable[[Any], Any], length: int | None = None) -> Callable[[Any], tuple]:
    def items(value: Any) -> tuple:
        if isinstance(value, str | bytes) or length not in (None, len(value)):
            raise ValueError
        return tuple(map(item, value))

    return items


def _axis(value: Any) -> Axis:
    axis = Axis(*_each(_integer, 2)(value))
    if axis.size < 2 or axis.stride < 0:
        raise ValueError
    return axis


def _spec(value: Any) -> Spec:
    shape, dtype = value
    return Spec(_each(_integer)(shape), _one_of(*DTYPES)(dtype))


def _one_of(*choices: Any) -> Callable[[Any], Any]:
    return lambda value: choices[choices.index(value)]


def _instance(kind: type) -> Callable[[Any], Any]:
    return lambda value: {True: value}[isinstance(value, kind)]


_KINDS: dict[str, tuple[Callable[[Any], Any], str]] = {
    "int": (_integer, "a whole number"),
    "float": (_number, "a number"),
    "bool": (_one_of(False, True), "true or false"),
    "str": (_instance(str), "a word or a string"),
    "bytes": (_instance(bytes), "packed elements"),
    "Dims": (_each(_integer), "a list of whole numbers"),
    "Pairs": (_each(_each(_integer, 2)), "a list of pairs such as [[0, 1]]"),
    "Strategy": (_each(_each(_integer)), "one list of split counts an operand, as in [[8, 1]]"),
    "DType": (lambda v: _one_of(*DTYPES)(DTYPE_NAMED.get(v, v)), f"one of {', '.join(DTYPES)}"),
    "Reduction": (_one_of("sum", "max", "min", "prod"), "sum, max, min or prod"),
    "Axes": (_each(_axis), "a list of axes such as [2:4, 2:1]"),
    "DimAxes": (_each(_each(_axis)), "lists of axes such as [[2:4], []]"),
    "Layout": (_instance(Layout), "a #dist.layout"),
    "Layouts": (_each(_instance(Layout)), "a list of #dist.layout"),
    "Specs": (_each(_spec), "a list of shapes and dtypes such as [[[8, 4], f32]]"),
}


def convert(name: str, kind: str, value: Any) -> Any:
    """`value` in the canonical form of the annotation `kind`, or an error that says what fits."""
    if kind not in _KINDS:
        raise ParcompError(f"attribute {name} has the type {kind}; use one of {', '.join(_KINDS)}")
    converter, expected = _KINDS[kind]
    try:
        return converter(value)
    except (ValueError, TypeError, AttributeError, KeyError, OverflowError):
        raise ParcompError(f"{name} must be {expected}, not {show_literal(value)[:80]}") from None
