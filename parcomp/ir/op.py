"""The base of all ops: one syntax, one verifier, and a shared signature for equal ops."""

from __future__ import annotations

import inspect
from abc import ABCMeta
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, cached_property, lru_cache
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self
from weakref import WeakValueDictionary

from xdsl.dialects.builtin import UNKNOWN_LOC, FileLineColLoc, FunctionType
from xdsl.ir import Attribute, Block, Operation
from xdsl.irdl import traits_def
from xdsl.parser import Parser
from xdsl.printer import Printer

from parcomp._native.ops import (
    OpFields,
    any_has_body,
    having,
    instances,
    make_op,
    ops_in,
    unchecked,
)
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
from parcomp.sharding.layout import Axes
from parcomp.sharding.rule import Placement, Rule
from parcomp.sharding.spec import Spec

ATTRIBUTES = {
    "name": "str",
    "strategy": "Strategy",
    "placement": "DimAxes",
    "pending": "Axes",
    "pending_each": "DimAxes",
    "layouts": "Layouts",
    "batch_dims": "Dims",
    "recompute": "bool",
    "replays": "str",
    "follows": "bool",
    "phase": "str",
    "group": "Dims",
    "reason": "str",
    "scope": "str",
    "origin": "str",
    "named_scope": "str",
    "matmul_precision": "str",
    "async": "bool",
    "chunk": "int",
    "pipelined": "bool",
}
"""What users and passes may write on any op, beside its own attributes."""

PHASES = ("forward", "backward", "update")
_FROM_RESULT_TYPE = ("shape", "dtype", "results")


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
        self.specs = _result_specs(inferred)
        self.spec = self.specs[0]
        """That of the first result, which for most ops is the only one."""
        self.types = tuple(map(tensor_type, self.specs))
        self.properties = {key: LiteralAttr(value) for key, value in attrs.items()}

    @cached_property
    def tensors(self) -> tuple[Spec, ...]:
        """The spec in each slot of the rule."""
        return (*self.operands, *reversed(self.specs))

    @cached_property
    def result_bytes(self) -> tuple[int, ...]:
        return tuple(spec.nbytes for spec in self.specs)

    def results_of(self, made: Any) -> Sequence[Any]:
        """As a sequence. What builds or runs an op gives one only if there are several results."""
        return made if len(self.specs) > 1 else (made,)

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
        return f" : ({', '.join(map(str, self.operands))}) -> {_specs_text(self.specs)}"


def _result_specs(inferred: Rule | Spec | Sequence[Spec]) -> tuple[Spec, ...]:
    if isinstance(inferred, Rule):
        return inferred.specs
    return (inferred,) if isinstance(inferred, Spec) else tuple(inferred)


def _specs_text(specs: Sequence[Spec]) -> str:
    return str(specs[0]) if len(specs) == 1 else f"({', '.join(map(str, specs))})"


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


LIVE_SIGNATURES: WeakValueDictionary[tuple, Signature] = WeakValueDictionary()
"""Passes compare signatures by identity, so one that a cache has dropped must be found again."""


@lru_cache(maxsize=1 << 14)
def _interned(kind: type[Op], operands: tuple[Spec, ...], values: tuple) -> Signature:
    key = kind, operands, values
    if (signature := LIVE_SIGNATURES.get(key)) is None:
        attrs = dict(zip(declaration(kind).attrs, values))
        signature = LIVE_SIGNATURES[key] = Signature(kind, operands, attrs)
    return signature


@lru_cache(maxsize=1 << 12)
def _shared_literal(key: str, value: Any) -> LiteralAttr:
    return LiteralAttr(value)


def literal_attribute(key: str, value: Any) -> LiteralAttr:
    if key in ("name", "origin"):
        return unchecked(LiteralAttr, data=value)
    return _shared_literal(key, value)


@lru_cache(maxsize=1 << 12)
def _attribute_text(key: str, value: Any) -> str:
    return f" {key} {show_literal(value)}"


def place_of(location: Attribute) -> str | None:
    if isinstance(location, FileLineColLoc):
        return f"{location.filename.data}:{location.line.data}:{location.column.data}"
    return None


class _OpKind(ABCMeta):
    """No op kind has virtual subclasses, so `isinstance` can skip `ABCMeta`'s slow search."""

    __instancecheck__ = type.__instancecheck__


class Op(OpFields, Operation, metaclass=_OpKind):
    """An op with tensor results, written `nn.kind %a, %b key value ... : (types) -> type`.

    The attributes `shape`, `dtype` and `results` are read off the result types and never printed.
    """

    __hash__, __eq__ = object.__hash__, object.__eq__  # As in xDSL, but not written in Python.

    traits = traits_def()
    declared_by: ClassVar[str] = "infer"
    has_body: ClassVar[bool] = False
    """Whether it holds a region of one block, which sees nothing but its own arguments."""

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
        """What `create` gives, in a fraction of its time."""
        return make_op(signature, operands, attributes, location or UNKNOWN_LOC)

    def _fresh_signature(self) -> Signature:
        attrs = {key: getattr(value, "data", value) for key, value in self.properties.items()}
        return signature_of(type(self), tuple(map(spec_of, self.inputs)), attrs)

    @property
    def body(self) -> Body:
        return Body(self.regions[0].block)

    @property
    def runs(self) -> int:
        """How often one run of the function runs the op: the trips of all loops around it."""
        loop = self.parent_op()
        if isinstance(loop, Op):
            return loop.signature.attrs["trips"] * loop.runs
        return 1

    def pending_axes(self, result: int) -> Axes:
        """In a lowered program, the axes on which the op leaves a result to be reduced."""
        each = self.attribute("pending_each")
        return self.attribute("pending", ()) if each is None else each[result]

    def set_attribute(self, key: str, value: Any) -> None:
        if value is None:
            self.attributes.pop(key, None)
        else:
            self.attributes[key] = literal_attribute(key, value)

    @property
    def origin(self) -> str:
        """The name of the op or parameter in the user's program that this op is or came from."""
        return self.attribute("origin") or self.label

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
            if self.has_body:
                blocks = [len(region.blocks) for region in self.regions]
                require(blocks == [1] and not self.successors, "takes one region of one block")
            else:
                require(not self.regions and not self.successors, "takes no regions or successors")
            self.signature = signature = self._fresh_signature()
            _check_results(signature, tuple(map(spec_of, self.results)))
            for key, attribute in self.attributes.items():
                require(isinstance(attribute, LiteralAttr), f"{key} must be a #nn.literal")
                if key != "name" or type(self.label) is not str:
                    _checked_attribute(key, self.attribute(key))
            each = self.attribute("pending_each", self.results)
            require(len(each) == len(self.results), "pending_each needs a list for each result")
        except ParcompError as error:
            raise self.error(error.message) from None

    def operands_text(self, names: Mapping[Value, str]) -> str:
        return " " + ", ".join(map(names.__getitem__, self.inputs)) if self.inputs else ""

    def text(self, names: Mapping[Value, str], with_name: bool) -> str:
        """All that follows the op's kind, but for a body."""
        signature = self.signature
        text = self.operands_text(names) + signature.attrs_text
        if with_name and self.label:
            text += f" name {quoted(self.label)}"
        return text + self._attributes_text() + signature.type_text

    def _attributes_text(self) -> str:
        text = ""
        for key in self.attributes:
            if key != "name":
                text += _attribute_text(key, self.attribute(key))
        return text

    def print_operands(self, printer: Printer) -> None:
        for position, operand in enumerate(self.inputs):
            printer.print_string(", " if position else " ")
            printer.print_ssa_value(operand)

    def print(self, printer: Printer) -> None:
        self.print_operands(printer)
        if self.label:
            printer.print_string(f" name {quoted(self.label)}")
        signature = self.signature
        printer.print_string(signature.attrs_text + self._attributes_text() + signature.type_text)
        for region in self.regions:
            printer.print_string(" ")
            printer.print_region(region)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        names = parser.parse_optional_undelimited_comma_separated_list(
            parser.parse_optional_unresolved_operand, parser.parse_unresolved_operand
        )
        return cls.parse_rest(parser, names or (), {})

    @classmethod
    def parse_rest(cls, parser: Parser, names: Sequence[Any], attrs: dict[str, Any]) -> Self:
        """All that follows the operands."""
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
        if not isinstance(type_, FunctionType) or not type_.outputs:
            raise ParcompError(f"{cls.name}: write its type as (operand types) -> result type")
        if len(names) != len(type_.inputs):
            raise ParcompError(f"{cls.name}: give one type for each of its operands")
        operands = [parser.resolve_operand(*pair) for pair in zip(names, type_.inputs)]
        results = tuple(map(spec_of_type, type_.outputs))
        written = results[0]._asdict() | {"results": results}
        implied = {key: value for key, value in written.items() if key in declaration(cls).attrs}
        signature = signature_of(cls, tuple(map(spec_of, operands)), implied | attrs)
        _check_results(signature, results)
        op = cls.make(signature, operands, attributes)
        if cls.has_body:
            op.add_region(parser.parse_region())
        return op


class Body:
    """A view of a block: its inputs, its ops, and the values that its last op gives back."""

    def __init__(self, block: Block) -> None:
        self.block = block
        self.inputs: Sequence[Value] = block.args

    @cached_property
    def ops(self) -> list[Op]:
        return ops_in(self.block)[:-1]

    @cached_property
    def outputs(self) -> Sequence[Value]:
        assert self.block.last_op is not None
        return tuple(self.block.last_op.operands)

    @cached_property
    def has_loops(self) -> bool:
        return any_has_body(self.ops)

    def walk(self) -> Iterator[Op]:
        """All ops in order, each loop followed by the ops of its body."""
        return self._walk_into_loops() if self.has_loops else iter(self.ops)

    def _walk_into_loops(self) -> Iterator[Op]:
        for op in self.ops:
            yield op
            if op.has_body:
                yield from op.body.walk()

    def find(self, kinds: Any) -> list[Op]:
        """Those ops of `walk` that are instances of `kinds`."""
        return instances(self._all_ops(), kinds)

    def having(self, *keys: str) -> list[Op]:
        """Those ops of `walk` that have any of these attributes."""
        return having(self._all_ops(), keys)

    def _all_ops(self) -> list[Op]:
        return list(self.walk()) if self.has_loops else self.ops


def _check_results(signature: Signature, written: tuple[Spec, ...]) -> None:
    if written != signature.specs:
        cause = f"gives {_specs_text(signature.specs)}, not {_specs_text(written)}"
        raise ParcompError(f"{signature.kind.name}: {cause}; fix the type")


@lru_cache(maxsize=1 << 12)
def _checked_attribute(key: str, value: Any) -> Any:
    if key not in ATTRIBUTES:
        raise ParcompError(f"has no attribute {key!r}; {suggest(key, ATTRIBUTES)}")
    require(key != "phase" or value in PHASES, f"phase must be one of {', '.join(PHASES)}")
    return convert(key, ATTRIBUTES[key], value)
