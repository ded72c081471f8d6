"""The elements of a tensor as a polynomial in the scores, masks and biases."""

from __future__ import annotations

import math
from collections.abc import Container
from typing import Any

import numpy as np

from parcomp.dialects.nn.activations import TanhGradientOp
from parcomp.dialects.nn.binary import MulOp
from parcomp.dialects.nn.elementwise import CastOp, Elementwise
from parcomp.dialects.nn.sources import ConstantOp
from parcomp.dialects.nn.unary import StopGradientOp
from parcomp.engines.interpreter import evaluate
from parcomp.ir.attributes import Value, spec_of
from parcomp.ir.op import Op, signature_of
from parcomp.passes.raising.idioms import Sink, safe_softmax_operand, sink_ending_in
from parcomp.passes.raising.indices import (
    Index,
    Mismatch,
    View,
    by_dim,
    joined,
    overlap,
    same_digits,
    size_of,
    unstretched,
)
from parcomp.passes.raising.polynomials import (
    ONE,
    ZERO,
    Algebra,
    Atom,
    Polynomial,
    as_float,
    assignments,
    choice,
    from_table,
    is_positive,
    number,
    power_of,
    support,
)
from parcomp.passes.raising.values import Values, is_float_cast
from parcomp.sharding.spec import BOOL, FLOATS, Spec, numpy_dtype

_DEEPEST = 24
"""How many ops back a mask or a bias is followed."""
_LARGEST_EXPONENT = 4
_LARGEST_EXACT_INTEGER = 1 << 53


class Formulas(Algebra):
    """`inside` holds the values that come from the scores. Casts between floats count as exact."""

    def __init__(self, values: Values, keys: Index, inside: Container[Value]) -> None:
        super().__init__(size_of(keys))
        self.values, self.keys, self._inside = values, keys, inside
        self.has_safe_softmax = False
        """Whether it met a softmax that gives zeros for scores that are all minus infinity."""
        self.guards_divisor = False
        """Whether it took a sum of exponentials to be above zero, as it is if a key is seen."""
        self._known: dict[View, Polynomial] = {}

    def of(self, view: View, depth: int = 0) -> Polynomial:
        view = self.values.source(view)
        if view not in self._known:
            op = self.values.maker(view.value)
            formula = None
            if view.value in self._inside:
                formula = self._of_op(view, op) if op else None
            elif isinstance(op, Elementwise) and depth < _DEEPEST:
                formula = self._of_mask_op(view, op, depth + 1)
            self._known[view] = self._leaf(view) if formula is None else formula
        return self._known[view]

    def tensor(self, view: View) -> Atom:
        has_keys, inside = overlap(view.order, self.keys), view.value in self._inside
        return self.atom("tensor", self.values.key(view), view, has_keys, inside)

    def _flag(self, view: View, element: Any) -> Polynomial:
        has_keys, inside = overlap(view.order, self.keys), view.value in self._inside
        key = self.values.key(view), element
        return power_of(self.atom("flag", key, (view, element), has_keys, inside))

    def _leaf(self, view: View) -> Polynomial:
        """A constant with one or two different elements is a number, or a mask."""
        spec, op = spec_of(view.value), view.value.owner
        if isinstance(op, ConstantOp):
            array: Any = np.frombuffer(op.signature.attrs["value"], numpy_dtype(spec.dtype))
        else:
            array = None if spec.dtype == BOOL and spec.size > 1 else self.values.array(view.value)
        if array is not None and array.size:
            low, high = array.min(), array.max()
            if (low == high or ((array == low) | (array == high)).all()) and _is_exact(low, high):
                ends = number(float(high)), number(float(low))
                return ends[0] if low == high else choice(self._flag(view, high.item()), *ends)
        return self._flag(view, True) if spec.dtype == BOOL else power_of(self.tensor(view))

    def _operands(self, view: View, op: Op, depth: int) -> list[Polynomial]:
        return [self.of(unstretched(view, operand), depth) for operand in op.inputs]

    def _of_mask_op(self, view: View, op: Op, depth: int) -> Polynomial | None:
        """An op outside the region is opened only if that shows a mask or a constant factor."""
        if isinstance(op, StopGradientOp):
            stopped = self.of(View(op.inputs[0], view.order), depth)
            return stopped if stopped.atoms == stopped.flags else None
        try:
            operands = self._operands(view, op, depth)
            if (table := _tabulated(op, operands)) is not None:
                return table
            if (test := self._of_zero_test(view, op, operands, depth)) is not None:
                return test
            is_float = all(s.dtype in (*FLOATS, BOOL) for s in op.signature.tensors)
            formula = _polynomial(op, operands) if is_float else None
        except Mismatch:
            return None
        if formula is None or formula.flags:
            return formula
        is_multiple = len(formula.atoms) == 1 and formula.ratio_to(power_of(formula.atoms[0]))
        return formula if is_multiple and not is_float_cast(op) else None

    def _of_zero_test(
        self, view: View, op: Op, operands: list[Polynomial], depth: int
    ) -> Polynomial | None:
        """Masks of numbers are combined by multiplying them, and then compared with zero."""
        test = op.signature.attrs.get("test") if operands[-1] == ZERO else None
        if isinstance(op, CastOp) and op.signature.spec.dtype == BOOL:
            test = "ne"
        if test not in ("eq", "ne"):
            return None
        factors = self._factors(unstretched(view, op.inputs[0]), depth)
        if len(factors) == 1:
            return None
        holds = math.prod((self._is_not_zero(factor, depth) for factor in factors), start=ONE)
        return holds if test == "ne" else ONE - holds

    def _factors(self, view: View, depth: int) -> list[View]:
        view = self.values.source(view, rounded=True)
        op = self.values.maker(view.value)
        keeps_zeros = isinstance(op, CastOp) and op.signature.spec.dtype in FLOATS
        if op is None or depth >= _DEEPEST or not (keeps_zeros or isinstance(op, MulOp)):
            return [view]
        return [y for x in op.inputs for y in self._factors(unstretched(view, x), depth + 1)]

    def _is_not_zero(self, view: View, depth: int) -> Polynomial:
        x = self.of(view, depth)
        return support(x) if x.atoms == x.flags else ONE - self._flag(view, 0)

    def _of_op(self, view: View, op: Op) -> Polynomial | None:
        if op.name == "nn.reduce_sum":
            return self._of_sum(view, op)
        if op.name.endswith(("softmax", "softmax_gradient")):
            return self._of_softmax(view, op, *op.inputs)
        if op.name == "nn.dropout":
            kept = self.atom("dropout", view, view, has_keys=True, from_scores=False)
            return self.of(View(op.inputs[0], view.order)) * power_of(kept)
        if sink := sink_ending_in(op):
            return self._of_sink(view, sink)
        if scores := safe_softmax_operand(op):
            self.has_safe_softmax = True
            return self._of_softmax(view, op.inputs[2].owner, scores)
        if not isinstance(op, Elementwise | TanhGradientOp) or isinstance(op, StopGradientOp):
            return None
        operands = self._operands(view, op, 0)
        if (table := _tabulated(op, operands)) is not None:
            return table
        x, y = operands[0], operands[-1]
        match op.name.removeprefix("nn."):
            case "exp":
                return self.exp(x)
            case "tanh" | "log" as kind:
                return self.apply(kind, x)
            case "tanh_gradient":
                return x * (ONE - y * y)
            case "div":
                return x * self.inverse(y)
            case "pow" if not y.atoms and y.offset in range(-_LARGEST_EXPONENT, _LARGEST_EXPONENT):
                return self.power(x, int(y.offset))
            case "abs" if is_positive(x):
                return x
            case "compare" if is_positive(x) and y == ZERO:
                test = op.signature.attrs["test"]
                self.guards_divisor |= test not in ("ge", "lt")
                return number(test in ("gt", "ge", "ne"))
        return _polynomial(op, operands)

    def _of_sum(self, view: View, op: Op) -> Polynomial | None:
        shape, axes = op.signature.operands[0].shape, op.signature.attrs["axes"]
        summed = tuple(size for d, size in enumerate(shape) if d in axes)
        count = np.prod(summed)
        if count == 1:
            return self.of(View(op.inputs[0], view.order))
        if count != size_of(self.keys) or overlap(view.order, self.keys):
            return None
        kept = tuple(size for d, size in enumerate(shape) if d not in axes)
        rows, keys = iter(by_dim(view.order, kept)), iter(by_dim(self.keys, summed))
        index = joined([next(keys if d in axes else rows) for d in range(len(shape))])
        return self.total(self.of(View(op.inputs[0], index)))

    def _of_sink(self, view: View, sink: Sink) -> Polynomial | None:
        scores, column = sink.join.inputs
        along = by_dim(view.order, spec_of(scores).shape)[sink.dim]
        if not same_digits(along, self.keys) or column in self._inside:
            return None
        logit = self.values.source(unstretched(view, column))
        kept = self.atom("sink", logit, logit, has_keys=False, from_scores=False)
        terms = self.exp(self.of(View(scores, view.order)))
        if not all(atom.has_keys for atom in terms.atoms):
            raise Mismatch("its scores are shifted, and its sink is not")
        return terms * self.inverse(self.total(terms)) * power_of(kept)

    def _of_softmax(self, view: View, op: Any, *inputs: Value) -> Polynomial | None:
        along = by_dim(view.order, op.signature.spec.shape)[op.signature.attrs["dim"]]
        if not same_digits(along, self.keys):
            return None
        x, y = (self.of(View(operand, view.order)) for operand in (inputs[0], inputs[-1]))
        match op.name.removeprefix("nn."):
            case "softmax":
                return self.exp(x) * self.inverse(self.total(self.exp(x)))
            case "log_softmax":
                return x - self.apply("log", self.total(self.exp(x)))
            case "softmax_gradient":
                return y * (x - self.total(x * y))
        return x - self.exp(y) * self.total(x)


def _is_exact(*elements: Any) -> bool:
    """Whether a Python float holds each, and none is NaN."""
    return all(
        abs(int(x)) <= _LARGEST_EXACT_INTEGER if isinstance(x, np.integer) else x == x
        for x in elements
    )


def _polynomial(op: Op, operands: list[Polynomial]) -> Polynomial | None:
    x, y = operands[0], operands[-1]
    match op.name.removeprefix("nn."):
        case "add":
            return x + y
        case "sub":
            return x - y
        case "neg":
            return -x
        case "mul":
            return x * y
        case "div" if y.offset and not y.atoms:
            return x * number(1 / y.offset)
        case "select":
            return choice(*operands)
    return x if is_float_cast(op) else None


def _tabulated(op: Op, operands: list[Polynomial]) -> Polynomial | None:
    """Any elementwise op on masks and numbers, from its own result for each case."""
    atoms = {atom for operand in operands for atom in operand.atoms}
    if any(atom.kind != "flag" for atom in atoms):
        return None
    flags = sorted(atoms, key=lambda atom: atom.number)
    cases = list(assignments(flags))
    specs = tuple(Spec((len(cases),), spec.dtype) for spec in op.signature.operands)
    columns = [
        np.array([as_float(x.given(case).offset) for case in cases]).astype(numpy_dtype(spec.dtype))
        for x, spec in zip(operands, specs)
    ]
    results = evaluate(signature_of(type(op), specs, op.signature.attrs), columns)
    return from_table(flags, [number(float(x)) for x in results]) if _is_exact(*results) else None
