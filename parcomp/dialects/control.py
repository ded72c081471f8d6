"""Loops and calls."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

from xdsl.ir import Block, BlockArgument, OpResult, SSAValues
from xdsl.parser import Parser
from xdsl.printer import Printer

from parcomp.errors import ParcompError
from parcomp.ir.attributes import Specs, Value, spec_of, symbol_text, tensor_type
from parcomp.ir.builder import Builder, register
from parcomp.ir.op import Op, Signature, require, signature_of
from parcomp.sharding.rule import Rule
from parcomp.sharding.spec import BOOL, Spec

MAX_TRIPS = (1 << 31) - 1
"""The index of a trip is an i32."""


class Roles(NamedTuple):
    """A loop's operands, or its body's inputs, by what the loop does with them."""

    carried: Sequence[Any]
    sliced: Sequence[Any]
    invariant: Sequence[Any]


@register
class ScanOp(Op):
    """Runs its body `trips` times, as `jax.lax.scan` does.

    The first `carries` operands are carried: the body yields their next values, and the last ones
    are the loop's first results. Of the next `slices` operands, trip `i` gets element `i` of
    dim 0. Each trip gets the other operands as they are. Further values that the body yields are
    stacked along a new dim 0. With `reverse`, the index counts down.

    A `conditional` loop is a `while`: it runs for as long as its first carry is true, and has no
    slices, stacks or index. Its `trips` are only the count that the cost model assumes.
    """

    name = "control.scan"
    has_body = True

    @staticmethod
    def infer(
        *operands: Spec,
        trips: int,
        carries: int = 0,
        slices: int = 0,
        reverse: bool = False,
        conditional: bool = False,
        results: Specs,
    ) -> Specs:
        require(1 <= trips <= MAX_TRIPS, f"trips must be from 1 to {MAX_TRIPS:,}, not {trips}")
        counted = min(carries, slices) >= 0 and carries + slices <= len(operands)
        require(counted, f"carries and slices must count some of its {len(operands)} operands")
        require(results, "must have a result")
        same = operands[:carries] == results[:carries]
        require(same, f"its first {carries} results must have the types of the carried operands")
        for spec in (*operands[carries : carries + slices], *results[carries:]):
            require(spec.shape[:1] == (trips,), f"dim 0 of {spec} must be its {trips} trips")
        if conditional:
            require(results[0] == Spec((), BOOL), "its first carry must be one boolean")
            require(
                not slices and len(results) == carries,
                "is conditional, so it can have no slices or stacked results",
            )
        return results

    @property
    def trips(self) -> int:
        return self.signature.attrs["trips"]

    @property
    def carries(self) -> int:
        return self.signature.attrs["carries"]

    @property
    def reverse(self) -> bool:
        return self.signature.attrs["reverse"]

    @property
    def conditional(self) -> bool:
        return self.signature.attrs["conditional"]

    @property
    def course(self) -> dict[str, Any]:
        """What `LoopBuilder.finish` takes to make a loop with the same trips."""
        return {key: self.signature.attrs[key] for key in ("trips", "reverse", "conditional")}

    @property
    def indices(self) -> range:
        """The index of each trip, in the order in which they run."""
        if self.conditional:
            return range(MAX_TRIPS)
        return range(self.trips)[::-1] if self.reverse else range(self.trips)

    def roles(self, operands: Sequence[Any]) -> Roles:
        carries, end = self.carries, self.carries + self.signature.attrs["slices"]
        return Roles(operands[:carries], operands[carries:end], operands[end:])

    def stack_of(self, value: Value) -> Value:
        """The result that stacks a value of the body. If there is none, the loop gains one."""
        yielded, end = list(self.body.outputs), self.body.block.last_op
        if value in yielded[self.carries :]:
            return self.results[yielded.index(value, self.carries)]
        assert end is not None
        end.operands = [*yielded, value]
        self._update_signature()
        stack = OpResult(self.signature.types[-1], self, len(yielded))
        self.results = SSAValues((*self.results, stack))
        return stack

    def input_for(self, value: Value, sliced: bool) -> Value:
        """The body's input for a sliced or invariant operand. If there is none, it gains one."""
        _, slices, invariants = self.roles(range(len(self.inputs)))
        for position in slices if sliced else invariants:
            if self.inputs[position] is value:
                return self.body.inputs[position]
        position = self.carries + len(slices) if sliced else len(self.inputs)
        spec = element_of(spec_of(value)) if sliced else spec_of(value)
        self.operands = [*self.inputs[:position], value, *self.inputs[position:]]
        added = self.body.block.insert_arg(tensor_type(spec), position)
        self._update_signature(slices=len(slices) + sliced)
        return added

    def _update_signature(self, **changes: int) -> None:
        """Brings the signature up to date. What was decided for the old ports no longer holds."""
        signature = loop_signature(self.signature.attrs | changes, self.inputs, self.body.outputs)
        self.properties = dict(signature.properties)
        self.signature = signature
        self.set_attribute("layouts", None)
        self.set_attribute("batch_dims", None)

    def verify_(self) -> None:
        super().verify_()
        carried, sliced, invariant = self.roles(self.signature.operands)
        stacked = self.signature.specs[self.carries :]
        for verb, values, wanted in (
            ("take", self.body.inputs, [*carried, *map(element_of, sliced), *invariant]),
            ("yield", self.body.outputs, [*carried, *map(element_of, stacked)]),
        ):
            if list(map(spec_of, values)) != wanted:
                raise self.error(f"its body must {verb} ({', '.join(map(str, wanted))}); fix it")
        is_marked_alone = "chunk" in self.attributes and not self.body.having("chunk")
        if is_marked_alone and any(op.inputs for op in self.body.walk()):
            raise self.error("a loop goes to the chunk of its body; mark an op there instead")


def element_of(stacked: Spec) -> Spec:
    return Spec(stacked.shape[1:], stacked.dtype)


def _order_inputs(block: Block, inputs: Sequence[Value]) -> None:
    """`inputs` lists all of the block's, in their new order."""
    arguments = [value for value in inputs if isinstance(value, BlockArgument)]
    assert len(arguments) == len(block.args)
    for index, argument in enumerate(arguments):
        argument.index = index
    block._args = tuple(arguments)


class LoopBuilder:
    """Builds a loop whose operands turn up while its body is built with `b`."""

    def __init__(self, b: Builder | None = None) -> None:
        self.b = b or Builder()
        self._initial: list[Value] = []
        self._carries: list[Value] = []
        self._slices: dict[Value, Value] = {}
        self._invariants: dict[Value, Value] = {}

    def carry(self, initial: Value) -> Value:
        """The body's input for a value that starts as `initial`."""
        self._initial.append(initial)
        self._carries.append(self.b.input(spec_of(initial)))
        return self._carries[-1]

    def slice(self, stack: Value) -> Value:
        """The body's input for this trip's element of `stack`."""
        if stack not in self._slices:
            self._slices[stack] = self.b.input(element_of(spec_of(stack)))
        return self._slices[stack]

    def invariant(self, value: Value) -> Value:
        """The body's input for a value from outside the loop."""
        if value not in self._invariants:
            self._invariants[value] = self.b.input(spec_of(value))
        return self._invariants[value]

    def finish(
        self,
        outer: Builder,
        carried: Sequence[Value],
        stacked: Sequence[Value],
        *,
        trips: int,
        reverse: bool = False,
        conditional: bool = False,
    ) -> Op:
        """Appends the loop to `outer`. `carried` has the next value of each carry, in order."""
        _order_inputs(
            self.b.block, [*self._carries, *self._slices.values(), *self._invariants.values()]
        )
        operands = [*self._initial, *self._slices, *self._invariants]
        yielded = [*carried, *stacked]
        attrs = {"trips": trips, "carries": len(carried), "slices": len(self._slices)}
        attrs |= {"reverse": reverse, "conditional": conditional}
        signature = loop_signature(attrs, operands, yielded)
        return outer.emit_with_body(signature, operands, None, self.b, yielded)


def loop_signature(
    attrs: Mapping[str, Any], operands: Sequence[Value], yielded: Sequence[Value]
) -> Signature:
    """That of a loop with these attributes, whose results follow from what its body yields."""
    specs, carries = list(map(spec_of, yielded)), attrs["carries"]
    stacks = [Spec((attrs["trips"], *shape), dtype) for shape, dtype in specs[carries:]]
    results = (*specs[:carries], *stacks)
    return signature_of(ScanOp, tuple(map(spec_of, operands)), {**attrs, "results": results})


@register
class IndexOp(Op):
    """The index of the current trip of the nearest loop around it, as an i32."""

    name = "control.index"
    declared_by = "rule"

    @staticmethod
    def rule() -> Rule:
        return Rule([], [], "i32")

    @classmethod
    def localize(cls, b: Builder, site: object) -> Value:
        return trip_index(b)

    def verify_(self) -> None:
        super().verify_()
        if not isinstance(loop := self.parent_op(), ScanOp) or loop.conditional:
            raise self.error("is outside a loop; move it into the body of a control.scan")


def trip_index(b: Builder) -> Value:
    return b.shared(signature_of(IndexOp, (), {}))


@register
class CallOp(Op):
    """The results of another function of the module, written `func.call @callee(%a, %b)`."""

    name = "func.call"

    @staticmethod
    def infer(*operands: Spec, callee: str, results: Specs) -> Specs:
        require(results, "must have a result")
        return results

    @classmethod
    def shown(cls, attrs: dict[str, Any]) -> dict[str, Any]:
        return {}

    @property
    def callee(self) -> str:
        return self.signature.attrs["callee"]

    def operands_text(self, names: Mapping[Value, str]) -> str:
        return f" {symbol_text(self.callee)}({', '.join(names[x] for x in self.inputs)})"

    def print_operands(self, printer: Printer) -> None:
        printer.print_string(f" {symbol_text(self.callee)}")
        printer.print_operands(self.inputs)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        if (callee := parser.parse_optional_symbol_name()) is None:
            raise ParcompError(f"{cls.name}: name the function, as in func.call @layer(%x)")
        names = parser.parse_comma_separated_list(
            parser.Delimiter.PAREN, parser.parse_unresolved_operand
        )
        return cls.parse_rest(parser, names, {"callee": callee.data})
