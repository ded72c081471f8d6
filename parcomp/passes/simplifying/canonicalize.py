"""Constant folding, and the driver of the rewrites in `rules`."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from xdsl.rewriter import InsertPoint, Rewriter

from parcomp.dialects.nn.base import TensorOp
from parcomp.dialects.nn.elementwise import Elementwise
from parcomp.dialects.nn.sources import ConstantOp, IotaOp
from parcomp.engines.interpreter import evaluate
from parcomp.ir.attributes import Value, spec_of
from parcomp.ir.builder import KINDS
from parcomp.ir.function import Function
from parcomp.ir.op import Op, signature_of
from parcomp.passes.simplifying.base import Effects, SimplifyingPass, all_bodies, replace
from parcomp.passes.simplifying.dce import eliminate_dead_code
from parcomp.passes.simplifying.rules import RULES, NewOp, is_decided, splat_of
from parcomp.sharding.spec import Spec

_MOST_FOLDED = 64
"""A constant of unequal elements cannot be split, so a larger result stays the ops that make it."""
_MOST_READ = 1 << 16
"""The most elements of an operand on which folding spends time."""


def _constant(array: np.ndarray, spec: Spec) -> NewOp:
    return NewOp("nn.constant", (), ConstantOp.read({"value": array, **spec._asdict()}))


def _folded_splat(op: Op) -> list[NewOp] | None:
    """An op that treats all elements alike needs only one of them, whatever its size."""
    signature, scalars = op.signature, list(map(splat_of, op.inputs))
    if any(scalar is None for scalar in scalars):
        return None
    arrays = [scalar for scalar in scalars if scalar is not None]
    if signature.rule.view and len(arrays) == 1:
        return [_constant(arrays[0], signature.spec)]
    if isinstance(op, Elementwise) and len(op.results) == 1:
        specs = tuple(Spec((), spec.dtype) for spec in signature.operands)
        on_scalars = signature_of(signature.kind, specs, signature.attrs)
        return [_constant(evaluate(on_scalars, arrays), signature.spec)]
    return None


def _folded(op: Op) -> list[NewOp] | None:
    """A constant for each result, if the op reads nothing but small constants."""
    sources = [operand.owner for operand in op.inputs]
    known = [source for source in sources if isinstance(source, ConstantOp | IotaOp)]
    if len(known) < len(sources):
        return None
    if splat := _folded_splat(op):
        return splat
    signature = op.signature
    if not all(0 < spec.size <= _MOST_FOLDED for spec in signature.specs):
        return None
    if any(spec.size > _MOST_READ for spec in signature.operands):
        return None
    arrays = [evaluate(source.signature, ()) for source in known]
    return list(map(_constant, signature.results_of(evaluate(signature, arrays)), signature.specs))


def _insert(new: NewOp, old: Op, keeps_name: bool = True) -> Op:
    signature = signature_of(KINDS[new.kind], tuple(map(spec_of, new.operands)), new.attrs)
    attributes = {
        key: value for key, value in old.attributes.items() if keeps_name or key != "name"
    }
    op = signature.kind.make(signature, new.operands, attributes, old.location)
    Rewriter.insert_op(op, InsertPoint.before(old))
    return op


def _simplify(op: Op, effects: Effects) -> None:
    if not isinstance(op, TensorOp) or not op.inputs or is_decided(op) or effects.has_effect(op):
        return
    if constants := _folded(op):
        made = [_insert(constant, op, keeps_name=k == 0) for k, constant in enumerate(constants)]
        replace(op, [constant.result for constant in made])
        return
    rewrite = RULES[op.name](op) if op.name in RULES else None
    if isinstance(rewrite, NewOp):
        new = _insert(rewrite, op)
        replace(op, new.results)
        _simplify(new, effects)
    elif isinstance(rewrite, Value) and effects.may_replace(op.result, rewrite):
        replace(op, [rewrite])


@dataclass(frozen=True)
class CanonicalizePass(SimplifyingPass):
    """Folds constants, merges views, drops ops that change nothing, and then runs `dce`.

    Every rewrite is exact, so `x + 0.0` and `x * 0.0` stay. A pinned or placed op stays as it is,
    and a rewritten one keeps its name, its origin and its phase.
    """

    name = "canonicalize"

    def transform(self, function: Function) -> None:
        effects = Effects(function)
        for body in all_bodies(function):
            for op in body.ops:
                _simplify(op, effects)
        eliminate_dead_code(function)
