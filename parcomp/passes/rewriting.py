"""Building a new body from an old one."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.dialects.builtin import ModuleOp

from parcomp.analysis.propagation import place_template
from parcomp.dialects import weights
from parcomp.dialects.attributes import Value, spec_of
from parcomp.dialects.builder import Builder
from parcomp.dialects.function import Function
from parcomp.dialects.op import Op, Signature, note_attribute
from parcomp.dialects.template import Template
from parcomp.sharding.layout import Layout


class Rewriter:
    """A new body with the same arguments, and what each old value became in it."""

    def __init__(self, function: Function) -> None:
        self.function, self.b = function, Builder(map(spec_of, function.inputs))
        self.values: dict[int, Value] = dict(zip(map(id, function.inputs), self.b.block.args))

    def operands(self, op: Op) -> list[Value]:
        return [self.values[id(operand)] for operand in op.inputs]

    def define(self, op: Op, value: Value) -> None:
        self.values[id(op.result)] = value

    def stand_in_for(self, op: Op) -> None:
        """Gives the ops that are built next the place and the phase of `op`."""
        self.b.location = op.location
        self.b.notes = {key: note for key, note in op.attributes.items() if key == "phase"}

    def copy(self, op: Op) -> None:
        self.b.location = op.location
        self.define(op, self.b.emit(op.signature, self.operands(op), op.attributes))

    @property
    def outputs(self) -> list[Value]:
        return [self.values[id(output)] for output in self.function.outputs]


def cloned(module: ModuleOp) -> ModuleOp:
    """Like `module.clone()`, but quicker, and with the weights that came with the module."""
    function = Function(module)
    rewriter = Rewriter(function)
    for op in function.ops:
        rewriter.copy(op)
    copy = Function.build(rewriter.b, function.arguments, rewriter.outputs, function.results)
    func = Function(copy).func
    func.sym_name, func.location = function.func.sym_name, function.func.location
    copy.attributes.update(module.attributes)
    weights.attach(copy, weights.attached(module))
    return copy


def expand(
    b: Builder,
    template: Template,
    inputs: Sequence[Value],
    name: str,
    phase: str,
    boundary: tuple[Sequence[Layout], Sequence[Layout | None]] | None,
    devices: int,
) -> list[Value | None]:
    """Emits a template. Given the layouts of its inputs and outputs, it places the steps too.

    The steps are named `name$0`, `name$1` and so on, or just `name` if there is one.
    """
    placements = boundary and place_template(template, *map(tuple, boundary), devices)
    single = sum(bool(operands) for _, operands in template.steps) == 1

    def emit(position: int, found: Signature, operands: list[Value]) -> Value:
        if not operands:
            return b.shared(found)
        notes = {"name": note_attribute("name", name if single else f"{name}${position}")}
        if phase != "forward":
            notes["phase"] = note_attribute("phase", phase)
        if placements:
            notes["placement"] = note_attribute("placement", placements[position].factors)
        return b.emit(found, operands, notes)

    return template.replay(inputs, emit)
