"""Rules for the places where values enter and leave a function or a loop.

With these, planning treats an argument or a loop's boundary like any op.
"""

from __future__ import annotations

from functools import lru_cache

from parcomp.ir.op import Op, Signature, signature_of
from parcomp.sharding.layout import Layout, fits
from parcomp.sharding.rule import Placement, Rule, factors_of
from parcomp.sharding.spec import BOOL, Dims, DType, Spec


class _ArgumentRule(Rule):
    """An argument may arrive in any layout, also one that leaves devices empty."""

    def _derive(self, placement: Placement) -> tuple[Layout, ...] | None:
        legal = not placement.partial and all(map(fits, self.spec.shape, placement.factors))
        self._layouts[placement] = layouts = (Layout(placement.factors),) if legal else None
        return layouts


class _Arrival(Op):
    name = "argument"
    declared_by = "rule"

    @staticmethod
    def rule(*, shape: Dims, dtype: DType) -> Rule:
        return _ArgumentRule([], factors_of(Spec(shape, dtype)), dtype)


@lru_cache(maxsize=1 << 12)
def arrival(spec: Spec) -> Signature:
    return signature_of(_Arrival, (), spec._asdict())


class LoopPort(Op):
    """Its factors are the dims of the value in the body, so its placement is a layout."""

    declared_by = "rule"

    @staticmethod
    def strategy_slots(operands: int) -> Dims:
        return (0,)


class CarryPort(LoopPort):
    """Every trip leaves a carried value as it found it laid out. A sum may stay pending."""

    name = "control.carry"

    @staticmethod
    def rule(x: Spec) -> Rule:
        factors = factors_of(x)
        return Rule([factors], factors, x.dtype, linear=x.dtype != BOOL, view=True)


class InvariantPort(LoopPort):
    """An invariant is resharded once before the loop, or by its uses in every trip."""

    name = "control.invariant"

    @staticmethod
    def rule(x: Spec) -> Rule:
        factors = factors_of(x)
        return Rule([factors], factors, x.dtype, view=True)


class SlicePort(LoopPort):
    name = "control.slice"

    @staticmethod
    def rule(x: Spec) -> Rule:
        factors = factors_of(x)[1:]
        return Rule([[x.shape[0], *factors]], factors, x.dtype, view=True)


class StackPort(LoopPort):
    name = "control.stack"

    @staticmethod
    def rule(x: Spec, *, trips: int) -> Rule:
        factors = factors_of(x)
        return Rule([factors], [trips, *factors], x.dtype, linear=x.dtype != BOOL, view=True)
