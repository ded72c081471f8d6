"""A module's main function, with its arguments and results as plain records."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property, lru_cache
from typing import Any

from xdsl.dialects.builtin import (
    ArrayAttr,
    DictionaryAttr,
    FloatAttr,
    FunctionType,
    IntAttr,
    IntegerAttr,
    ModuleOp,
    StringAttr,
    i1,
    i64,
)
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Attribute, Region

from parcomp._native.ops import unchecked
from parcomp.errors import ParcompError, suggest
from parcomp.ir.attributes import LayoutAttr, LiteralAttr, Value, convert, spec_of
from parcomp.ir.builder import Builder
from parcomp.ir.op import Body, place_of
from parcomp.sharding.layout import Layout
from parcomp.sharding.spec import Dims, Spec

FORMAT_VERSION = 1
DEFAULT_DEVICES = 8

ROLES = ("data", "batch", "parameter", "buffer", "state")
"""`data` arrives as the plan asks, and `batch` split along dim 0. A `parameter` is trained, a
`buffer` belongs to the model but is not trained, and `state` is an optimizer's or donated."""


@dataclass(frozen=True)
class Argument:
    name: str
    role: str = "data"
    init: str | None = None
    """How its first value is made, such as `normal(0.0, 0.02)`."""
    like: int | None = None
    """The parameter whose optimizer state this is."""
    pin: Layout | None = None
    """How the user wants it to arrive."""
    layout: Layout | None = None
    """How the plan has it arrive."""
    whole: Dims | None = None
    """Its global shape, once the function works on local ones."""
    bucket: int | None = None
    """The fusion group of its gradient."""
    batch_dim: int | None = None
    """The dim that counts the examples of a step. The role `batch` implies dim 0."""
    memory: str | None = None
    """XLA's memory kind, such as `pinned_host`, if it is not the device's."""


@dataclass(frozen=True)
class Result:
    updates: int | None = None
    """The argument whose next value this is. It keeps that argument's layout."""
    gradient: int | None = None
    """The argument whose gradient this is. It takes that argument's layout."""
    pin: Layout | None = None
    layout: Layout | None = None
    whole: Dims | None = None
    memory: str | None = None

    @property
    def partner(self) -> int | None:
        return self.gradient if self.updates is None else self.updates


_FIELDS = {
    "name": ("nn.name", "str"),
    "role": ("nn.role", "str"),
    "init": ("nn.init", "str"),
    "like": ("nn.like", "int"),
    "batch_dim": ("nn.batch_dim", "int"),
    "memory": ("xla.memory", "str"),
    "updates": ("nn.updates", "int"),
    "gradient": ("nn.gradient", "int"),
    "pin": ("dist.pin", "Layout"),
    "layout": ("dist.layout", "Layout"),
    "whole": ("dist.whole", "Dims"),
    "bucket": ("dist.bucket", "int"),
}


def to_attribute(value: Any) -> Attribute:
    if isinstance(value, Layout):
        return LayoutAttr(value)
    if isinstance(value, str):
        return StringAttr(value)
    if isinstance(value, Mapping):
        return DictionaryAttr({key: to_attribute(item) for key, item in value.items()})
    if isinstance(value, bool):
        return IntegerAttr.from_bool(value)
    if isinstance(value, int) and abs(value) < 1 << 63:
        return unchecked(IntegerAttr, value=unchecked(IntAttr, data=value), type=i64)
    return LiteralAttr(value)


_shared_attribute = lru_cache(maxsize=1 << 14, typed=True)(to_attribute)


def from_attribute(attribute: Attribute) -> Any:
    if isinstance(attribute, IntegerAttr):
        return bool(attribute.value.data) if attribute.type == i1 else attribute.value.data
    if isinstance(attribute, FloatAttr):
        return attribute.value.data
    if isinstance(attribute, ArrayAttr):
        return tuple(map(from_attribute, attribute))
    if isinstance(attribute, DictionaryAttr):
        return {key: from_attribute(item) for key, item in attribute.data.items()}
    return getattr(attribute, "data", attribute)


@lru_cache(maxsize=1 << 15)
def _encoded_record(record: Argument | Result) -> DictionaryAttr:
    """Each pass that builds a new function writes the same thousands of records again."""
    defaults = vars(type(record))
    given = ((key, value) for key, value in vars(record).items() if value != defaults.get(key))
    return DictionaryAttr({_FIELDS[key][0]: _shared_attribute(value) for key, value in given})


def _encoded(records: Iterable[Argument | Result]) -> ArrayAttr[DictionaryAttr]:
    return unchecked(ArrayAttr, data=tuple(map(_encoded_record, records)))


def _decoded(kind: Any, attributes: Mapping[str, Attribute], **defaults: Any) -> Any:
    known = {_FIELDS[field.name][0]: field.name for field in fields(kind)}
    for key, attribute in attributes.items():
        if key not in known:
            raise ParcompError(f"unknown attribute {key}; {suggest(key, known)}")
        defaults[known[key]] = convert(key, _FIELDS[known[key]][1], from_attribute(attribute))
    return kind(**defaults)


class Function(Body):
    """A view of a module's main function. Passes read it, build a new body, and `replace` it.

    The module's other functions are its `callees`, by name.
    """

    def __init__(self, module: ModuleOp) -> None:
        self.module = module
        funcs = _functions(module)
        public = [name for name, func in funcs.items() if not _is_private(func)]
        candidates = ["main"] if "main" in funcs else public or list(funcs)
        if len(candidates) != 1:
            message = "a module must hold one func.func, or one named main and those that it calls"
            raise ParcompError(message, place_of((module.body.block.last_op or module).location))
        self.func = funcs.pop(candidates[0])
        self.callees = funcs
        super().__init__(self.func.body.block)

    @staticmethod
    def build(
        b: Builder,
        arguments: Sequence[Argument],
        outputs: Sequence[Value],
        results: Sequence[Result] | None = None,
    ) -> ModuleOp:
        """A new module from the builder's block, which has one input for each argument."""
        func = _func(b, arguments, outputs, results or [Result()] * len(outputs))
        return ModuleOp([func], {"parcomp.version": to_attribute(FORMAT_VERSION)})

    def replace(
        self,
        b: Builder,
        outputs: Sequence[Value],
        arguments: Sequence[Argument] | None = None,
        results: Sequence[Result] | None = None,
    ) -> None:
        arguments = self.arguments if arguments is None else arguments
        results = self.results if results is None else results
        self._install(_func(b, arguments, outputs, results))

    def take_body(self, other: Function) -> None:
        """Replaces the function by another module's, which loses it."""
        if other.func.parent:
            other.func.detach()
        self._install(other.func)

    def _install(self, func: FuncOp) -> None:
        func.sym_name, func.location = self.func.sym_name, self.func.location
        self.func.detach()
        self.module.body.block.add_op(func)

    def reopen(self) -> Builder:
        """A builder that goes on where the body ends. `replace` must follow."""
        self.arguments, self.results, self.ops  # noqa: B018  (cached while the body is whole)
        b = Builder()
        b.block = self.func.body.detach_block(self.block)
        assert b.block.last_op is not None
        b.block.erase_op(b.block.last_op)
        return b

    def annotate(self, arguments: Sequence[Argument], results: Sequence[Result]) -> None:
        """Changes the records and leaves the body alone."""
        self.arguments, self.results = tuple(arguments), tuple(results)
        _store(self.func, self.arguments, self.results)

    @property
    def place(self) -> str | None:
        return place_of(self.func.location)

    @cached_property
    def arguments(self) -> tuple[Argument, ...]:
        return self._records(Argument, self.func.arg_attrs, len(self.inputs))

    @cached_property
    def results(self) -> tuple[Result, ...]:
        return self._records(Result, self.func.res_attrs, len(self.outputs))

    def _records(self, kind: type, encoded: Any, length: int) -> tuple[Any, ...]:
        known = self.func.__dict__.get(kind.__name__)
        if known and known[0] is encoded:
            return known[1]
        dictionaries = [entry.data for entry in encoded] if encoded else [{}] * length
        records = []
        for i, attributes in enumerate(dictionaries):
            try:
                defaults = {"name": f"arg{i}"} if kind is Argument else {}
                records.append(_decoded(kind, attributes, **defaults))
            except ParcompError as error:
                what = kind.__name__.lower()
                raise ParcompError(f"{what} {i}: {error.message}", self.place) from None
        self.func.__dict__[kind.__name__] = encoded, tuple(records)
        return tuple(records)

    @property
    def input_specs(self) -> list[Spec]:
        """Global, also after `shard`."""
        return list(map(_global_spec, self.inputs, self.arguments))

    @property
    def output_specs(self) -> list[Spec]:
        """Global, also after `shard`."""
        return list(map(_global_spec, self.outputs, self.results))

    @property
    def is_local(self) -> bool:
        """Whether `shard` has turned this into the program of one device."""
        return "dist.local" in self.module.attributes

    def setting(self, key: str, default: Any = None) -> Any:
        """A module attribute as a plain value."""
        attribute = self.module.attributes.get(key)
        return default if attribute is None else from_attribute(attribute)

    def set(self, key: str, value: Any) -> None:
        self.module.attributes[key] = to_attribute(value)

    @property
    def ranks(self) -> int:
        """The devices of all stages."""
        return self.setting("dist.devices", DEFAULT_DEVICES)

    @property
    def stages(self) -> int:
        return self.setting("dist.stages", 1)

    @property
    def devices(self) -> int:
        """Those that share each op: all of them, or those of one stage of a pipeline."""
        return self.ranks // self.stages

    def about_pins(self, message: str) -> str:
        """The refusal of a pin, with the reason why it counts fewer devices than were given."""
        return message + " (a pin speaks of the devices of one stage)" * (self.stages > 1)


def _functions(module: ModuleOp) -> dict[str, FuncOp]:
    funcs: dict[str, FuncOp] = {}
    if len(module.body.blocks) != 1:
        message = "a module must hold one block; remove the ^labels outside its functions"
        raise ParcompError(message, place_of(module.location))
    for op in module.ops:
        place = place_of(op.location)
        if not isinstance(op, FuncOp) or len(op.body.blocks) != 1:
            raise ParcompError("a module must hold only func.func ops of one block", place)
        if not _is_declared(op.properties):
            message = "func.func needs a sym_name, a function_type, and lists of dictionaries"
            raise ParcompError(f"{message} as arg_attrs and res_attrs; fix them", place)
        if funcs.setdefault(op.sym_name.data, op) is not op:
            raise ParcompError(f"two functions are named {op.sym_name.data!r}; rename one", place)
    return funcs


def _is_private(func: FuncOp) -> bool:
    return func.properties.get("sym_visibility") == StringAttr("private")


def _is_declared(properties: Mapping[str, Attribute]) -> bool:
    """The generic syntax lets a function carry any properties at all."""
    lists = [properties[key] for key in ("arg_attrs", "res_attrs") if key in properties]
    return (
        isinstance(properties.get("sym_name"), StringAttr)
        and isinstance(properties.get("function_type"), FunctionType)
        and all(
            isinstance(x, ArrayAttr) and {*map(type, x.data)} <= {DictionaryAttr} for x in lists
        )
    )


def _global_spec(value: Value, record: Argument | Result) -> Spec:
    spec = spec_of(value)
    return spec if record.whole is None else spec._replace(shape=record.whole)


def _store(func: FuncOp, arguments: tuple[Argument, ...], results: tuple[Result, ...]) -> None:
    func.arg_attrs, func.res_attrs = _encoded(arguments), _encoded(results)
    # Decoding thousands of arguments in every pass would be slow.
    func.__dict__.update(Argument=(func.arg_attrs, arguments), Result=(func.res_attrs, results))


def _func(
    b: Builder,
    arguments: Sequence[Argument],
    outputs: Sequence[Value],
    results: Sequence[Result],
) -> FuncOp:
    b.block.add_op(ReturnOp(*outputs))
    types = b.block.arg_types, [output.type for output in outputs]
    func = FuncOp("main", types, Region(b.block))
    _store(func, tuple(arguments), tuple(results))
    return func


def erase_unused(b: Builder, outputs: Iterable[Value]) -> None:
    """Drops the ops of an unfinished block that no output depends on."""
    kept = {id(output) for output in outputs}
    for op in reversed(list(b.block.ops)):
        if all([result.first_use is None and id(result) not in kept for result in op.results]):
            b.block.erase_op(op)
