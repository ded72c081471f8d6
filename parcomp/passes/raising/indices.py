"""Names for the dims of tensors that hold through transposes, reshapes and broadcasts.

Each score has a number: its place in the product that made it. A dim of any other tensor runs over
some *digits* of that number. An *index* lists a tensor's digits in row-major order, so a reshape
leaves it as it is.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from parcomp.ir.attributes import Value, spec_of
from parcomp.ir.builder import Builder
from parcomp.ir.op import Op
from parcomp.sharding.rule import RESULT
from parcomp.sharding.spec import Dims

_REMEMBERED = 1 << 10
"""Equal layers ask the same questions about the same indices."""


class Mismatch(Exception):
    """The ops are not attention, or none that the attention ops can compute. It says why."""


class Digit(NamedTuple):
    is_feature: bool
    """Whether it counts within a head's vector, which is a number of its own."""
    stride: int
    size: int

    @property
    def end(self) -> int:
        return self.stride * self.size


Index = tuple[Digit, ...]


class View(NamedTuple):
    """A tensor, and the digits that its elements run over."""

    value: Value
    order: Index


def whole(size: int, is_feature: bool = False) -> Index:
    return (Digit(is_feature, 1, size),) if size > 1 else ()


def size_of(index: Iterable[Digit]) -> int:
    return math.prod(digit.size for digit in index)


def joined(parts: Iterable[Index]) -> Index:
    """One after the other, with neighbours merged so that equal indices compare equal."""
    digits: list[Digit] = []
    for digit in (digit for part in parts for digit in part):
        if digits and digits[-1][:2] == (digit.is_feature, digit.end):
            digit = digit._replace(size=digit.size * digits.pop().size)
        digits.append(digit)
    return tuple(digits)


def _quotient(number: int, divisor: int) -> int:
    if number % divisor:
        raise Mismatch("a reshape mixes the dims of the scores")
    return number // divisor


@lru_cache(maxsize=_REMEMBERED)
def by_dim(index: Index, shape: Dims) -> tuple[Index, ...]:
    rest, dims = list(reversed(index)), []
    for size in shape:
        digits = []
        while size > 1:
            digit = rest.pop()
            if digit.size > size:
                rest.append(minor := digit._replace(size=_quotient(digit.size, size)))
                digit = Digit(digit.is_feature, minor.end, size)
            digits.append(digit)
            size = _quotient(size, digit.size)
        dims.append(tuple(digits))
    return tuple(dims)


@lru_cache(maxsize=_REMEMBERED)
def refined(index: Index, *others: Index) -> Index:
    """`index`, cut wherever a digit of the others begins or ends."""
    cuts = {(d.is_feature, cut) for other in others for d in other for cut in (d.stride, d.end)}
    digits = []
    for digit in index:
        inside = {
            c for kind, c in cuts if kind == digit.is_feature and digit.stride < c < digit.end
        }
        for high, low in pairwise(sorted({digit.stride, digit.end, *inside}, reverse=True)):
            digits.append(Digit(digit.is_feature, low, _quotient(high, low)))
    return tuple(digits)


def _meet(a: Digit, b: Digit) -> bool:
    return a.is_feature == b.is_feature and a.stride < b.end and b.stride < a.end


@lru_cache(maxsize=_REMEMBERED)
def overlap(index: Index, other: Index) -> bool:
    return any(_meet(a, b) for a in index for b in other)


def within(index: Index, other: Index) -> Index:
    """The digits of `index` that `other` has too."""
    return tuple(digit for digit in refined(index, other) if overlap((digit,), other))


@lru_cache(maxsize=_REMEMBERED)
def without(index: Index, other: Index) -> Index:
    return tuple(digit for digit in refined(index, other) if not overlap((digit,), other))


def same_digits(index: Index, other: Index) -> bool:
    return not without(index, other) and not without(other, index)


def features(index: Index) -> Index:
    return tuple(digit for digit in index if digit.is_feature)


@lru_cache(maxsize=_REMEMBERED)
def transposed(index: Index, shape: Dims, perm: Dims) -> Index:
    dims = by_dim(index, shape)
    return joined(dims[d] for d in perm)


def unstretched(view: View, operand: Value, dims: Sequence[int] | None = None) -> View:
    """An operand that is broadcast to `view`, along `dims` or else as NumPy would."""
    shape, thin = spec_of(view.value).shape, spec_of(operand).shape
    if math.prod(thin) == math.prod(shape):
        return View(operand, view.order)
    dims = range(len(shape) - len(thin), len(shape)) if dims is None else dims
    digits = by_dim(view.order, shape)
    return View(operand, joined(digits[d] for d, size in zip(dims, thin) if size > 1))


def product_indices(product: Op, slot: int, index: Index) -> tuple[Index, Index, Index]:
    """Those of both operands and the result, from one of them. Other dims are features."""
    rule = product.signature.rule
    factors = [[dim[0][1] for dim in rule.slots[s]] for s in (0, 1, RESULT)]
    digits = {-1: (), **dict(zip(factors[slot], by_dim(index, rule.shape(slot))))}
    others = [f for f in dict.fromkeys(f for dims in factors for f in dims) if f not in digits]
    sizes = tuple(rule.factors[f].size for f in others)
    digits.update(zip(others, by_dim(whole(math.prod(sizes), is_feature=True), sizes)))
    left, right, result = (joined(digits[f] for f in dims) for dims in factors)
    return left, right, result


def arranged(b: Builder, view: View, dims: Sequence[Index], stretch: Index = ()) -> Value:
    """The view's elements with these dims.

    A dim of which the view has no digit gets size 1, unless it is among those to `stretch`. Digits
    of the view that no dim has are summed over.
    """
    wanted = [refined(dim, view.order) for dim in dims]
    wanted = [dim if overlap(dim, view.order + stretch) else () for dim in wanted]
    target = tuple(digit for dim in wanted for digit in dim)
    held, x = refined(view.order, target), view.value
    if summed := tuple(d for d, digit in enumerate(held) if digit not in target):
        x = b.reduce_sum(b.shaped(x, [digit.size for digit in held]), axes=summed)
        held = tuple(digit for digit in held if digit in target)
    present = [digit for digit in target if digit in held]
    if present != list(held):
        x = b.shaped(x, [digit.size for digit in held])
        x = b.permuted(x, [held.index(digit) for digit in present])
    if len(present) < len(target):
        x = b.shaped(x, [digit.size if digit in held else 1 for digit in target])
        x = b.expanded(x, [digit.size for digit in target])
    return b.shaped(x, [size_of(dim) for dim in wanted])
