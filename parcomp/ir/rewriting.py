"""Building a new body from an old one."""

from __future__ import annotations

from xdsl.dialects.builtin import ModuleOp

from parcomp.ir import weights
from parcomp.ir.attributes import Value, spec_of
from parcomp.ir.builder import Builder
from parcomp.ir.function import Function
from parcomp.ir.op import Op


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
        self.b.attributes = {key: value for key, value in op.attributes.items() if key == "phase"}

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
