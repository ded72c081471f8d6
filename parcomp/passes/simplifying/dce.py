"""Dead code elimination."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from operator import attrgetter

from xdsl.rewriter import InsertPoint, Rewriter

from parcomp.dialects.control import CallOp, ScanOp, loop_signature
from parcomp.ir.attributes import Value
from parcomp.ir.function import Function
from parcomp.ir.op import Body
from parcomp.passes.simplifying.base import Effects, SimplifyingPass, erase, function_bodies

_FIRST_USE = attrgetter("first_use")


def _needed_by(body: Body, roots: Iterable[Value], effects: Effects) -> set[Value]:
    live = set(roots)
    for op in reversed(body.ops):
        if effects.has_effect(op) or not live.isdisjoint(op.results):
            live.update(op.inputs)
    return live


def _live_results(loop: ScanOp, effects: Effects) -> list[int]:
    """Those that are used, and the carries from which a later trip computes one."""
    body = loop.body
    kept = {k for k, result in enumerate(loop.results) if result.first_use is not None}
    if loop.conditional or not kept:
        kept.add(0)
    while True:
        live = _needed_by(body, (body.outputs[k] for k in kept), effects)
        read = {k for k in range(loop.carries) if body.inputs[k] in live}
        if read <= kept:
            return sorted(kept)
        kept |= read


def _trim_loop(loop: ScanOp, effects: Effects) -> None:
    """Drops the results and operands that nothing needs."""
    body, kept = loop.body, _live_results(loop, effects)
    end = body.block.last_op
    assert end is not None
    end.operands = [body.outputs[k] for k in kept]
    _sweep(Body(body.block), effects)
    carried, sliced, invariant = loop.roles(range(len(loop.inputs)))
    carried = [i for i in carried if i in kept]
    sliced = [i for i in sliced if body.inputs[i].first_use is not None]
    invariant = [i for i in invariant if body.inputs[i].first_use is not None]
    slots = [*carried, *sliced, *invariant]
    if len(slots) == len(loop.inputs) and len(kept) == len(loop.results):
        return
    for unused in [arg for i, arg in enumerate(body.block.args) if i not in slots]:
        body.block.erase_arg(unused)
    operands = [loop.inputs[i] for i in slots]
    attrs = loop.signature.attrs | {"carries": len(carried), "slices": len(sliced)}
    signature = loop_signature(attrs, operands, end.operands)
    trimmed = ScanOp.make(signature, operands, loop.attributes, loop.location)
    trimmed.add_region(loop.detach_region(0))
    Rewriter.insert_op(trimmed, InsertPoint.before(loop))
    for k, result in zip(kept, trimmed.results):
        loop.results[k].replace_all_uses_with(result)
    erase(loop)


def _sweep(body: Body, effects: Effects) -> None:
    for op in reversed(body.ops):
        if not any(map(_FIRST_USE, op.results)) and not effects.has_effect(op):
            erase(op)
        elif isinstance(op, ScanOp) and op.attribute("layouts") is None:
            _trim_loop(op, effects)
        elif op.has_body:
            # A placed loop has a layout for each operand and result, so they all stay.
            _sweep(op.body, effects)


def _drop_uncalled(function: Function) -> None:
    uncalled, pending = dict(function.callees), [function.func]
    while pending and uncalled:
        for op in Body(pending.pop().body.block).walk():
            if isinstance(op, CallOp) and op.callee in uncalled:
                pending.append(uncalled.pop(op.callee))
    for func in uncalled.values():
        func.detach()


def eliminate_dead_code(function: Function) -> None:
    effects = Effects(function)
    for body in function_bodies(function):
        _sweep(body, effects)
    _drop_uncalled(function)


@dataclass(frozen=True)
class DeadCodePass(SimplifyingPass):
    """Removes the ops, functions, and operands and results of loops, that no result needs.

    The function's arguments stay, and so does an op that advances a buffer in training.
    """

    name = "dce"

    def transform(self, function: Function) -> None:
        eliminate_dead_code(function)
