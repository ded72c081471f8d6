"""Replacing calls and loops by the ops that they run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from parcomp.errors import ParcompError
from parcomp.ir.attributes import Value, spec_of
from parcomp.ir.builder import Builder
from parcomp.ir.function import Function
from parcomp.ir.op import Body, Op
from parcomp.ir.parser import MAX_OPS
from parcomp.ir.rewriting import Rewriter, cloned
from parcomp.ir.verifier import name_ops

LoopFilter = Callable[[Op], bool]


class _Flattener:
    """Inlines every call, and unrolls the loops that `unrolls` picks."""

    def __init__(self, function: Function, unrolls: LoopFilter) -> None:
        self.callees = {name: Body(func.body.block) for name, func in function.callees.items()}
        self.unrolls = lambda loop: unrolls(loop) and not loop.signature.attrs["conditional"]
        self.taken = {op.label for op in function.walk()}
        self._rows: dict[Value, Sequence[Value]] = {}
        """For each stack that an unrolled loop gave, its elements, which a later one may read."""
        self._callee_size = cache(lambda name: self.size(self.callees[name]))

    def size(self, body: Body) -> int:
        """How many ops there will be, so that too many are refused before the work."""
        total = len(body.ops)
        for op in body.ops:
            if op.name == "func.call":
                total += self._callee_size(op.signature.attrs["callee"])
            elif op.has_body:
                copies = op.signature.attrs["trips"] if self.unrolls(op) else 1
                total += copies * (self.size(op.body) + len(op.inputs) + len(op.results))
        return total

    def run(self, rewriter: Rewriter, prefix: str = "", index: Value | None = None) -> Rewriter:
        """Copies the rewriter's body. `index` stands for `control.index` in an unrolled trip."""
        for op in rewriter.body.ops:
            inner_prefix = f"{prefix}{op.label or 'call'}."
            if op.name == "func.call":
                callee = self.callees[op.signature.attrs["callee"]]
                inner = Rewriter(callee, rewriter.b, rewriter.operands(op))
                rewriter.define(op, *self.run(inner, inner_prefix).outputs)
            elif op.has_body and self.unrolls(op):
                rewriter.define(op, *self._unrolled(rewriter, op, inner_prefix))
            elif op.name == "control.index" and index is not None:
                rewriter.define(op, index)
            else:
                copy = rewriter.copy(op, lambda body: self.run(Rewriter(body), prefix))
                if prefix and op.label:
                    copy.set_attribute("name", self._fresh(prefix + op.label))
        return rewriter

    def _fresh(self, name: str) -> str:
        while name in self.taken:
            name += "_"
        self.taken.add(name)
        return name

    def _unrolled(self, rewriter: Rewriter, loop: Any, prefix: str) -> list[Value]:
        b, body = rewriter.b, loop.body
        carried, sliced, invariant = loop.roles(rewriter.operands(loop))
        reads_index = any(op.name == "control.index" for op in body.ops)
        rows: dict[int, Sequence[Value]] = {}
        for trip in loop.indices:
            rewriter.stand_in_for(loop)
            inputs = [*carried, *(self._element(b, stack, trip) for stack in sliced), *invariant]
            index = b.scalar(trip, "i32") if reads_index else None
            yielded = self.run(Rewriter(body, b, inputs), f"{prefix}{trip}.", index).outputs
            carried, rows[trip] = yielded[: loop.carries], yielded[loop.carries :]
        rewriter.stand_in_for(loop)
        columns = zip(*(rows[trip] for trip in range(loop.trips)))
        stacks = {_stack(b, column): column for column in columns}
        self._rows.update(stacks)
        return [*carried, *stacks]

    def _element(self, b: Builder, stack: Value, index: int) -> Value:
        if stack in self._rows:
            return self._rows[stack][index]
        _, *shape = spec_of(stack).shape
        row = b.slice(stack, start=(index, *[0] * len(shape)), stop=(index + 1, *shape))
        return b.reshape(row, shape=tuple(shape))


def _stack(b: Builder, elements: Sequence[Value]) -> Value:
    rows = [b.reshape(element, shape=(1, *spec_of(element).shape)) for element in elements]
    return b.concat(*rows, dim=0)


def flatten(function: Function, unrolls: LoopFilter = lambda loop: False) -> None:
    """Inlines all calls, and unrolls the loops that `unrolls` picks.

    A copied op is named after the way to it, as in `layers.3.up` for `up` in trip 3 of `layers`.
    """
    flattener = _Flattener(function, unrolls)
    if flattener.size(function) > MAX_OPS:
        message = f"inlined and unrolled, there are over {MAX_OPS:,} ops; use fewer"
        raise ParcompError(message, function.place)
    rewriter = flattener.run(Rewriter(function))
    function.replace(rewriter.b, rewriter.outputs)
    for callee in function.callees.values():
        callee.detach()
    name_ops(Function(function.module))


def without_calls(module: ModuleOp) -> Function:
    """The module's function, or that of an inlined copy if it calls others."""
    if not Function(module).callees:
        return Function(module)
    copy = cloned(module)
    flatten(Function(copy))
    return Function(copy)
