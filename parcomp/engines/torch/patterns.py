"""Expressions to look for among ops, written with Python's operators."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

from parcomp.engines.torch.spelling import splat
from parcomp.ir.attributes import Value
from parcomp.ir.op import Op

Bindings = dict["Pattern", Value]
_COMMUTATIVE = ("nn.add", "nn.mul")


class Pattern:
    """An `nn` op of this kind on operands that match, or with no kind, any value.

    A pattern that appears twice must match the same value both times. A number matches a constant.
    """

    def __init__(self, kind: str = "", *operands: Pattern | float, **attrs: Any) -> None:
        self.name, self.operands, self.attrs = kind and f"nn.{kind}", operands, attrs

    def __add__(self, other: Pattern | float) -> Pattern:
        return Pattern("add", self, other)

    def __sub__(self, other: Pattern | float) -> Pattern:
        return Pattern("sub", self, other)

    def __mul__(self, other: Pattern | float) -> Pattern:
        return Pattern("mul", self, other)

    def __truediv__(self, other: Pattern | float) -> Pattern:
        return Pattern("div", self, other)

    def __neg__(self) -> Pattern:
        return Pattern("neg", self)

    def match(self, value: Value) -> Bindings | None:
        """The value of each part of the pattern."""
        return next(_matches(self, value, {}), None)


def number_in(value: Value) -> Any:
    """What all elements of a constant are, or None."""
    return splat(value.owner.signature) if isinstance(value.owner, Op) else None


def _matches(pattern: Pattern | float, value: Value, bound: Bindings) -> Iterator[Bindings]:
    op = value.owner
    if not isinstance(pattern, Pattern):
        number, digits = number_in(value), 1e-15 if "f64" in str(value.type) else 1e-7
        if number is not None and math.isclose(number, pattern, rel_tol=digits):
            yield bound
    elif pattern in bound:
        if bound[pattern] is value:
            yield bound
    elif not pattern.name:
        yield bound | {pattern: value}
    elif isinstance(op, Op) and op.name == pattern.name:
        alike = pattern.attrs.items() <= op.signature.attrs.items()
        orders = (op.inputs, op.inputs[::-1]) if op.name in _COMMUTATIVE else (op.inputs,)
        for operands in orders if alike else ():
            yield from _all_match(pattern.operands, operands, bound | {pattern: value})


def _all_match(
    patterns: Sequence[Pattern | float], values: Sequence[Value], bound: Bindings
) -> Iterator[Bindings]:
    if not patterns:
        yield bound
        return
    for extended in _matches(patterns[0], values[0], bound):
        yield from _all_match(patterns[1:], values[1:], extended)
