"""Common subexpression elimination."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

from parcomp.dialects.dist import DistOp
from parcomp.ir.function import Function
from parcomp.ir.op import Body, Op
from parcomp.passes.simplifying.base import Effects, SimplifyingPass, all_bodies, replace

_LABELS = ("name", "origin", "reason")
"""The attributes in which equal ops may differ."""


def _computation(op: Op) -> Hashable:
    """All that makes an op what it is, but for its operands."""
    attributes = frozenset((key, op.attribute(key)) for key in op.attributes if key not in _LABELS)
    body = _structure(op.body) if op.has_body else None
    return op.name, op.signature.operands, tuple(op.signature.attrs.items()), attributes, body


def _structure(body: Body) -> Hashable:
    numbers = {value: i for i, value in enumerate(body.inputs)}
    ops = []
    for op in body.ops:
        ops.append((_computation(op), tuple(numbers[operand] for operand in op.inputs)))
        for result in op.results:
            numbers[result] = len(numbers)
    return tuple(ops), tuple(numbers[output] for output in body.outputs)


def _is_repeated_on_purpose(op: Op, is_local: bool) -> bool:
    """Lowering shares the copies that it should, and repeats others to free them in between."""
    if isinstance(op, DistOp) and op.inputs:
        return True
    return is_local and not op.inputs and bool(op.signature.spec.shape)


@dataclass(frozen=True)
class CommonSubexpressionPass(SimplifyingPass):
    """Merges ops that agree in kind, operands and attributes, and keeps the first one's name.

    Deliberate repeats are not merged: ops with different pins, phases or scopes,
    collectives, and ops from StableHLO, where the importer leaves only recomputation.
    """

    name = "cse"

    def transform(self, function: Function) -> None:
        effects, is_local = Effects(function), function.is_local
        keeps_origins = function.setting("parcomp.source") == "stablehlo"
        for body in all_bodies(function):
            seen: dict[Hashable, Op] = {}
            for op in body.ops:
                if effects.has_effect(op) or _is_repeated_on_purpose(op, is_local):
                    continue
                origin = op.origin if keeps_origins and op.inputs else None
                first = seen.setdefault((_computation(op), op.inputs, origin), op)
                if first is not op and all(map(effects.may_replace, op.results, first.results)):
                    replace(op, first.results)
