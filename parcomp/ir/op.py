"""The base of all ops: one syntax, one verifier, and a shared signature for equal ops."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property, lru_cache
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

from xdsl.dialects.builtin import FileLineColLoc, FunctionType
from xdsl.ir import Attribute, Operation
from xdsl.irdl import traits_def
from xdsl.parser import Parser
from xdsl.printer import Printer

from parcomp.errors import ParcompError, suggest
from parcomp.ir.attributes import (
    LiteralAttr,
    Value,
    convert,
    parse_literal,
    quoted,
    show_literal,
    spec_of,
    spec_of_type,
    tensor_type,
)
from parcomp.sharding.rule import Placement, Rule
from parcomp.sharding.spec import Spec

ATTRIBUTES = {
    "name": "str",
    "strategy": "Strategy",
    "placement": "DimAxes",
    "pending": "Axes",
    "follows": "bool",
    "phase": "str",
    "group": "Dims",
    "reason": "str",
    "scope": "str",
    "origin": "str",
}
"""What users and passes may write on any op, beside its own attributes."""

PHASES = ("forward", "backward", "update")
_FROM_RESULT_TYPE = ("shape", "dtype")


def require(condition: object, message: str) -> None:
    """Refuses an op's operands or attributes. The caller adds the op and its place."""
    if not condition:
        raise ParcompError(message)


class _Declaration(NamedTuple):
    fewest: int
    most: float
    attrs: dict[str, inspect.Parameter]


@cache
def declaration(kind: type[Op]) -> _Declaration:
    """An op declares its operands and attributes as the parameters of its `rule` or `infer`."""
    parameters = inspect.signature(getattr(kind, kind.declared_by)).parameters.values()
    operands = [p for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    variadic = any(p.kind is p.VAR_POSITIONAL for p in parameters)
    return _Declaration(
        sum(p.default is p.empty for p in operands),
        float("inf") if variadic else len(operands),
        {p.name: p for p in parameters if p.kind is p.KEYWORD_ONLY},
    )


class Signature:
    """An op kind with its operand specs and attributes. Planning is memoised on these."""

    def __init__(self, kind: type[Op], operands: tuple[Spec, ...], attrs: dict[str, Any]) -> None:
        self.kind, self.operands, self.attrs = kind, operands, attrs
        inferred = getattr(kind, kind.declared_by)(*operands, **attrs)
        self.rule: Rule = inferred
        self.spec: Spec = inferred if isinstance(inferred, Spec) else inferred.spec
        self.types = (tensor_type(self.spec),)
        self.properties = {key: LiteralAttr(value) for key, value in attrs.items()}

    @cached_property
    def attrs_text(self) -> str:
        declared = declaration(self.kind).attrs
        return "".join(
            f" {key} {show_literal(value)}"
            for key, value in self.kind.shown(self.attrs).items()
            if key not in _FROM_RESULT_TYPE and value != declared[key].default
        )

    @cached_property
    def type_text(self) -> str:
        return f" : ({', '.join(map(str, self.operands))}) -> {self.spec}"


def signature_of(kind: type[Op], operands: tuple[Spec, ...], attrs: Mapping[str, Any]) -> Signature:
    """The shared signature of such an op; an error if there can be no such op."""
    try:
        hash(items := tuple(attrs.items()))
    except TypeError:
        return _checked.__wrapped__(kind, operands, items)
    return _checked(kind, operands, items)


@lru_cache(maxsize=1 << 14)
def _checked(kind: type[Op], operands: tuple[Spec, ...], items: tuple) -> Signature:
    fewest, most, declared = declaration(kind)
    try:
        wanted = (
            fewest if fewest == most else f"at least {fewest}" if len(operands) < fewest else most
        )
        require(fewest <= len(operands) <= most, f"takes {wanted} operands, not {len(operands)}")
        attrs = kind.read(dict(items))
        for key in attrs:
            if key not in declared:
                raise ParcompError(
                    f"has no attribute {key!r}; {suggest(key, [*declared, *ATTRIBUTES])}"
                )
        values = []
        for key, parameter in declared.items():
            value = attrs.get(key, parameter.default)
            require(value is not parameter.empty, f"needs the attribute {key!r}; add it")
            annotation = getattr(parameter.annotation, "__name__", parameter.annotation)
            values.append(convert(key, {"tuple": "Dims"}.get(annotation, annotation), value))
        return _interned(kind, operands, tuple(values))
    except ParcompError as error:
        raise ParcompError(f"{kind.name}: {error.message}") from None


@lru_cache(maxsize=1 << 14)
def _interned(kind: type[Op], operands: tuple[Spec, ...], values: tuple) -> Signature:
    return Signature(kind, operands, dict(zip(declaration(kind).attrs, values)))


@lru_cache(maxsize=1 << 12)
def _shared_literal(key: str, value: Any) -> LiteralAttr:
    return LiteralAttr(value)


def literal_attribute(key: str, value: Any) -> LiteralAttr:
    return LiteralAttr(value) if key in ("name", "origin") else _shared_literal(key, value)


@lru_cache(maxsize=1 << 12)
def _attribute_text(key: str, value: Any) -> str:
    return f" {key} {show_literal(value)}"


def place_of(location: Attribute) -> str | None:
    if isinstance(location, FileLineColLoc):
        return f"{location.filename.data}:{location.line.data}:{location.column.data}"
    return None


class Op(Operation):
    """An op with one tensor result, written `nn.kind %a, %b key value ... : (types) -> type`.

    The attributes `shape` and `dtype` are read off the result type and never printed.
    """

    traits = traits_def()
    declared_by: ClassVar[str] = "infer"

    if TYPE_CHECKING:
        evaluate: ClassVar[Callable[..., Any]]

    @classmethod
    def read(cls, attrs: dict[str, Any]) -> dict[str, Any]:
        """The attributes as they are stored, from any form that people may write."""
        return attrs

    @classmethod
    def shown(cls, attrs: dict[str, Any]) -> dict[str, Any]:
        """The attributes as they are printed."""
        return attrs

    @classmethod
    def make(
        cls,
        signature: Signature,
        operands: Sequence[Value],
        attributes: Mapping[str, Attribute],
        location: Any = None,
    ) -> Self:
        op = cls.create(
            operands=operands,
            result_types=signature.types,
            properties=signature.properties,
            attributes=attributes,
            location=location,
        )
        op.__dict__["signature"] = signature
        return op

    @cached_property
    def signature(self) -> Signature:
        return self._fresh_signature()

    def _fresh_signature(self) -> Signature:
        attrs = {key: getattr(value, "data", value) for key, value in self.properties.items()}
        return signature_of(type(self), tuple(map(spec_of, self.inputs)), attrs)

    @property
    def inputs(self) -> tuple[Value, ...]:
        """The operands as a plain tuple, which is far quicker to walk than `operands`."""
        return self._operands

    @property
    def result(self) -> Value:
        (result,) = self.results
        return result

    def attribute(self, key: str, default: Any = None) -> Any:
        attribute = self.attributes.get(key)
        return default if attribute is None else attribute.data  # type: ignore[attr-defined]

    def set_attribute(self, key: str, value: Any) -> None:
        if value is None:
            self.attributes.pop(key, None)
        else:
            self.attributes[key] = literal_attribute(key, value)

    @property
    def label(self) -> str:
        """The name by which pins and plans know the op."""
        return self.attribute("name", "")

    @property
    def origin(self) -> str:
        """The name of the op or parameter in the user's program that this op is or came from."""
        return self.attribute("origin") or self.label

    @property
    def phase(self) -> str:
        return self.attribute("phase", "forward")

    @property
    def placement(self) -> Placement | None:
        factors = self.attribute("placement")
        return None if factors is None else Placement(factors, self.attribute("pending", ()))

    @placement.setter
    def placement(self, placement: Placement | None) -> None:
        self.set_attribute("placement", placement and placement.factors)
        self.set_attribute("pending", (placement and placement.partial) or None)

    def error(self, message: str) -> ParcompError:
        subject = f"{self.name} {quoted(str(self.label))}" if self.label else self.name
        message = message.removeprefix(f"{self.name}: ")
        return ParcompError(f"{subject}: {message}", place_of(self.location))

    def verify_(self) -> None:
        try:
            require(len(self.results) == 1, "must have one result")
            require(not self.regions and not self.successors, "takes no regions or successors")
            self.__dict__["signature"] = found = self._fresh_signature()
            _check_result(found, spec_of(self.result))
            for key, attribute in self.attributes.items():
                require(isinstance(attribute, LiteralAttr), f"{key} must be a #nn.literal")
                if key != "name" or type(self.label) is not str:
                    _checked_attribute(key, self.attribute(key))
        except ParcompError as error:
            raise self.error(error.message) from None

    def text(self, names: Mapping[Value, str], with_name: bool) -> str:
        """All that follows the op's kind."""
        operands = ", ".join([names[operand] for operand in self.inputs])
        attributes = "".join(
            [_attribute_text(key, self.attribute(key)) for key in self.attributes if key != "name"]
        )
        name = f" name {quoted(self.label)}" if with_name and self.label else ""
        signature, space = self.signature, " " if operands else ""
        return f"{space}{operands}{signature.attrs_text}{name}{attributes}{signature.type_text}"

    def print(self, printer: Printer) -> None:
        for position, operand in enumerate(self.inputs):
            printer.print_string(", " if position else " ")
            printer.print_ssa_value(operand)
        if self.label:
            printer.print_string(f" name {quoted(self.label)}")
        attributes = (
            _attribute_text(key, self.attribute(key)) for key in self.attributes if key != "name"
        )
        printer.print_string(
            self.signature.attrs_text + "".join(attributes) + self.signature.type_text
        )

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        names = parser.parse_optional_undelimited_comma_separated_list(
            parser.parse_optional_unresolved_operand, parser.parse_unresolved_operand
        )
        attrs: dict[str, Any] = {}
        attributes = {}
        while (key := parser.parse_optional_identifier()) is not None:
            require(key not in attrs and key not in attributes, f"{cls.name}: {key} is given twice")
            if key in ATTRIBUTES and key not in declaration(cls).attrs:
                attributes[key] = literal_attribute(
                    key, _checked_attribute(key, parse_literal(parser))
                )
            else:
                attrs[key] = parse_literal(parser)
        parser.parse_punctuation(":", " and the op's type")
        type_ = parser.parse_type()
        if not isinstance(type_, FunctionType) or len(type_.outputs) != 1:
            raise ParcompError(f"{cls.name}: write its type as (operand types) -> result type")
        if len(names or ()) != len(type_.inputs):
            raise ParcompError(f"{cls.name}: give one type for each of its operands")
        operands = [parser.resolve_operand(*pair) for pair in zip(names or (), type_.inputs)]
        result = spec_of_type(type_.outputs.data[0])
        implied = {k: v for k, v in result._asdict().items() if k in declaration(cls).attrs}
        signature = signature_of(cls, tuple(map(spec_of, operands)), implied | attrs)
        _check_result(signature, result)
        return cls.make(signature, operands, attributes)


def _check_result(signature: Signature, written: Spec) -> None:
    if written != signature.spec:
        raise ParcompError(
            f"{signature.kind.name}: gives {signature.spec}, not {written}; fix the type"
        )


@lru_cache(maxsize=1 << 12)
def _checked_attribute(key: str, value: Any) -> Any:
    if key not in ATTRIBUTES:
        raise ParcompError(f"has no attribute {key!r}; {suggest(key, ATTRIBUTES)}")
    require(key != "phase" or value in PHASES, f"phase must be one of {', '.join(PHASES)}")
    return convert(key, ATTRIBUTES[key], value)
