"""Starts each gather of a weight early, so that it travels while the products before it run."""

from __future__ import annotations

from collections.abc import Sequence

from parcomp.analysis.liveness import is_view, memory_profile
from parcomp.dialects.dist import AllGatherOp, DistOp
from parcomp.ir.function import Function
from parcomp.ir.op import Body, Op

_MOST_PRODUCTS_PASSED = 4
_PREPARING = {"nn.cast", "nn.pad", "nn.slice", "dist.slice", "dist.all_gather"}
"""With views and sources, these get a shard ready for its gather, and so move with it."""


def _flops(op: Op) -> int:
    return 0 if op.has_body or isinstance(op, DistOp) else op.signature.rule.flops


def _prepares(op: Op) -> bool:
    return not op.has_body and (op.name in _PREPARING or not op.inputs or is_view(op))


def _bytes_made(ops: Sequence[Op]) -> int:
    return sum([spec.nbytes for op in ops for spec in op.signature.specs])


class _Prefetcher:
    """Moves the gathers of one function, without raising its peak of memory."""

    def __init__(self, function: Function) -> None:
        self.held = memory_profile(function)
        self.peak = self.held.max()
        self.written = {id(op): time for time, op in enumerate(function.walk(), 1)}
        """When each op ran before anything moved. These times index `held`."""
        self.runs_before = {op: time + 1 for op, time in self.written.items()}
        """For each op, the first of those times that it precedes now."""

    def visit(self, body: Body) -> None:
        passable: list[Op] = []
        waiting: list[Op] = []
        for op in body.ops:
            if isinstance(op, AllGatherOp):
                waiting.append(op)
            elif op.has_body or _flops(op):
                for gather in waiting:
                    # Later gathers must not overtake it, since a group's collectives run in turn.
                    passable = self._hoist(gather, passable, _flops(op)) or passable
                waiting, passable = [], [*passable, op][-_MOST_PRODUCTS_PASSED:]
            if op.has_body:
                self.visit(op.body)
                passable = []
        for gather in waiting:
            self._hoist(gather, passable, 0)

    def _hoist(self, gather: Op, products: list[Op], reader_flops: int) -> list[Op]:
        """Moves the gather before some of the last `products`, and returns those.

        It passes as much work as the product after it does. That work grows with the weight just
        as the gather's time does, so if any product can hide a gather, this much can.
        """
        now, passed, flops = self.written[id(gather)], 0, 0
        moving: list[Op] = []
        for product in reversed(products):
            start = self.written[id(product)]
            ops = self._preparation(gather, start) if product.phase == gather.phase else []
            if not ops or self.held[start:now].max() + _bytes_made(ops) > self.peak:
                break
            moving, passed, flops = ops, passed + 1, flops + _flops(product)
            if flops >= reader_flops:
                break
        if not passed:
            return []
        self._move(moving, products[-passed], now)
        return products[-passed:]

    def _preparation(self, gather: Op, start: int) -> list[Op]:
        """The gather, with the ops from `start` on that it needs. Nothing if one is real work."""
        needed, unvisited = {id(gather): gather}, [gather]
        while unvisited:
            for operand in unvisited.pop().inputs:
                maker = operand.owner
                if not isinstance(maker, Op) or self.runs_before[id(maker)] <= start:
                    continue
                if not _prepares(maker):
                    return []
                if id(maker) not in needed:
                    needed[id(maker)] = maker
                    unvisited.append(maker)
        return sorted(needed.values(), key=lambda op: self.written[id(op)])

    def _move(self, ops: Sequence[Op], product: Op, now: int) -> None:
        start = self.written[id(product)]
        self.held[start:now] += _bytes_made(ops)
        for op in ops:
            op.detach()
            self.runs_before[id(op)] = start
        assert product.parent is not None
        product.parent.insert_ops_before(ops, product)


def prefetch(function: Function) -> None:
    """Reorders the ops, so the caller must make a new `Function`."""
    if any(isinstance(op, AllGatherOp) for op in function.walk()):
        _Prefetcher(function).visit(function)
