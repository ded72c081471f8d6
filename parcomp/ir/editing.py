"""Changing a few ops of a large program in place, on trial."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from xdsl.ir import Block, Operation, Use

from parcomp._native.ops import ops_in, relink
from parcomp.ir.attributes import Value
from parcomp.ir.builder import Builder
from parcomp.ir.op import Body, Op


class Edit:
    """It ends with `keep` or `undo`. Any `Body` from before it goes on showing the old ops."""

    def __init__(self) -> None:
        self._old_orders: list[tuple[Block, list[Operation]]] = []
        self._replaced: list[tuple[Op, list[Use]]] = []
        self._new_ops: list[Op] = []

    def replace(self, ops: Sequence[Op], build: Callable[[Builder], list[Value]]) -> list[Op]:
        """`build` makes a new value for each op's result. Returns its ops, for `reorder`."""
        b = Builder()
        for op, value in zip(ops, build(b)):
            self._replaced.append((op, list(op.result.uses)))
            op.result.replace_all_uses_with(value)
        new_ops = ops_in(b.block)
        self._new_ops += new_ops
        return new_ops

    def reorder(self, body: Body, ops: Sequence[Op]) -> None:
        """`ops` are the body's own in any order, with the new ones in place of the replaced."""
        end = body.block.last_op
        assert end is not None
        self._old_orders.append((body.block, [*body.ops, end]))
        relink(body.block, [*ops, end])

    def keep(self) -> None:
        for op, _ in self._replaced:
            op.drop_all_references()

    def undo(self) -> None:
        for op, uses in reversed(self._replaced):
            for use in uses:
                use.operation.operands[use.index] = op.result
        for op in self._new_ops:
            op.drop_all_references()
        for block, ops in self._old_orders:
            relink(block, ops)
