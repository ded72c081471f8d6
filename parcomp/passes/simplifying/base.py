"""What the simplifying passes share: the bodies to visit, and what they must leave alone."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from xdsl.ir import BlockArgument

from parcomp.dialects.control import CallOp
from parcomp.dialects.dist import ReshardOp
from parcomp.ir.attributes import Value
from parcomp.ir.function import Function
from parcomp.ir.op import Body, Op
from parcomp.passes.base import Pass


@dataclass(frozen=True)
class SimplifyingPass(Pass):
    keeps_plan = False


def function_bodies(function: Function) -> Iterator[Body]:
    for func in (function.func, *function.callees.values()):
        yield Body(func.body.block)


def all_bodies(function: Function) -> Iterator[Body]:
    """Of the functions and their loops, innermost first."""

    def within(body: Body) -> Iterator[Body]:
        for op in body.ops:
            if op.has_body:
                yield from within(op.body)
        yield body

    for body in function_bodies(function):
        yield from within(body)


class Effects:
    """Which ops do more than give results: in training, batch norm and dropout advance a buffer."""

    def __init__(self, function: Function) -> None:
        self._callees = function.callees
        self._of_callee: dict[str, bool] = {}

    def has_effect(self, op: object) -> bool:
        if isinstance(op, CallOp):
            if op.callee not in self._of_callee:
                body = Body(self._callees[op.callee].body.block)
                self._of_callee[op.callee] = any(map(self.has_effect, body.ops))
            return self._of_callee[op.callee]
        if isinstance(op, Op) and op.has_body:
            return any(map(self.has_effect, op.body.ops))
        return getattr(op, "updates", None) is not None

    def may_replace(self, old: Value, new: Value) -> bool:
        """Whether the users of `old` may take `new`, which has the same elements."""
        users = [use.operation for use in old.uses]
        # Equal shards can be parts of different tensors, and a reshard knows its operand's.
        if any(isinstance(user, ReshardOp) for user in users):
            return False
        # An op advances a buffer only if it reads that directly.
        return not (isinstance(new, BlockArgument) and any(map(self.has_effect, users)))


def replace(op: Op, values: Sequence[Value]) -> None:
    for result, value in zip(op.results, values, strict=True):
        result.replace_all_uses_with(value)
    erase(op)


def erase(op: Op) -> None:
    op.detach()
    op.erase()
