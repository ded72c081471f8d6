"""Building a new body from an old one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import final

from xdsl.dialects.builtin import ModuleOp

from parcomp._native.ops import append_copy
from parcomp.ir import import_forms, weights
from parcomp.ir.attributes import Value, spec_of
from parcomp.ir.builder import Builder
from parcomp.ir.function import Function
from parcomp.ir.op import Body, Op


class Rewriter:
    """A new body with the same arguments, and what each old value became in it.

    Given a builder and `inputs` in it, the new ops go there instead, as inlining needs.
    """

    def __init__(
        self, body: Body, b: Builder | None = None, inputs: Sequence[Value] | None = None
    ) -> None:
        self.body, self.b = body, b or Builder(map(spec_of, body.inputs))
        inputs = self.b.block.args if inputs is None else inputs
        self.values: dict[int, Value] = dict(zip(map(id, body.inputs), inputs))

    @final  # `copy` reads `values` without it.
    def operands(self, op: Op) -> list[Value]:
        return list(map(self.values.__getitem__, map(id, op.inputs)))

    def define(self, op: Op, *results: Value) -> None:
        for old, new in zip(op.results, results):
            self.values[id(old)] = new

    def stand_in_for(self, op: Op) -> None:
        """Gives the ops that are built next the place and the phase of `op`."""
        self.b.location = op.location
        self.b.attributes = {key: value for key, value in op.attributes.items() if key == "phase"}

    def copy(self, op: Op, rewrite: Callable[[Body], Rewriter] | None = None) -> Op:
        """If the op has a body, `rewrite` makes the new one; by default that is copied too."""
        self.b.location = op.location
        if not op.has_body:
            return append_copy(self.b.block, op, self.values)
        operands, inner = self.operands(op), (rewrite or copied)(op.body)
        copy = self.b.emit_with_body(op.signature, operands, op.attributes, inner.b, inner.outputs)
        self.define(op, *copy.results)
        return copy

    @property
    def outputs(self) -> list[Value]:
        return [self.values[id(output)] for output in self.body.outputs]


def copied(body: Body) -> Rewriter:
    rewriter = Rewriter(body)
    for op in body.ops:
        rewriter.copy(op)
    return rewriter


def cloned(module: ModuleOp) -> ModuleOp:
    """Like `module.clone()`, but quicker, and with the weights that came with the module."""
    function = Function(module)
    rewriter = copied(function)
    copy = Function.build(rewriter.b, function.arguments, rewriter.outputs, function.results)
    func = Function(copy).func
    func.sym_name, func.location = function.func.sym_name, function.func.location
    copy.body.block.add_ops(callee.clone() for callee in function.callees.values())
    copy.attributes.update(module.attributes)
    weights.attach(copy, weights.attached(module))
    import_forms.hand_on(module, copy)
    return copy
