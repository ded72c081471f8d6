"""Finds the structure in a mask, so that it needs no tensor of queries by keys."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from parcomp.dialects.nn.attention.form import UNBOUNDED, Band
from parcomp.dialects.nn.sources import IotaOp
from parcomp.ir.attributes import spec_of
from parcomp.passes.raising.indices import (
    Index,
    View,
    by_dim,
    joined,
    overlap,
    refined,
    size_of,
    unstretched,
)
from parcomp.passes.raising.polynomials import ONE, Atom, Polynomial, power_of
from parcomp.passes.raising.values import Values
from parcomp.sharding.spec import FLOATS

_NEGATED = {"eq": "ne", "ne": "eq", "lt": "ge", "ge": "lt", "le": "gt", "gt": "le"}
_SIGNS = {"nn.add": (1, 1), "nn.sub": (1, -1), "nn.neg": (-1,), "nn.cast": (1,)}
_HOLDS_POSITIONS = ("i32", "i64", "f32", "f64")
"""Sums of positions neither wrap nor round in these."""


class Side(NamedTuple):
    """Integers for the queries or for the keys: `slope * position + constant`, plus tensors."""

    slope: int = 0
    constant: int = 0
    terms: tuple[tuple[int, View], ...] = ()
    """Each has a sign."""

    def plus(self, other: Side, sign: int = 1) -> Side:
        terms = self.terms + tuple((sign * own, view) for own, view in other.terms)
        return Side(self.slope + sign * other.slope, self.constant + sign * other.constant, terms)


class Pair(NamedTuple):
    """As a number for each score, it is the keys' side minus the queries'."""

    queries: Side = Side()
    keys: Side = Side()

    def plus(self, other: Pair, sign: int = 1) -> Pair:
        return Pair(self.queries.plus(other.queries, sign), self.keys.plus(other.keys, sign))

    def shifted(self, constant: int) -> Pair:
        return self.plus(Pair(Side(constant=-constant)))

    def negated(self) -> Pair:
        return Pair().plus(self, -1)


@dataclass
class Visibility:
    """A query sees the keys for which all of these hold."""

    band: Band
    segments: list[Pair] = field(default_factory=list)
    """Each is zero."""
    positions: list[Pair] = field(default_factory=list)
    """Each is at most zero."""
    masks: list[Polynomial] = field(default_factory=list)
    """Each is one."""

    def narrow(self, band: Band) -> None:
        self.band = Band(max(self.band.first, band.first), min(self.band.last, band.last))


class MaskReader:
    """Keys outside `band` are hidden whatever the masks say."""

    def __init__(self, values: Values, queries: Index, keys: Index, band: Band) -> None:
        self.values, self.queries, self.keys, self.band = values, queries, keys, band

    def read(self, literals: Sequence[tuple[Atom, bool]]) -> Visibility:
        """From flags, each with the state that it has wherever a key is seen."""
        visibility = Visibility(self.band)
        for flag, holds in literals:
            view, element = flag.of
            if self._is_square(view):
                if element is True and self._read_comparison(visibility, view, holds):
                    continue
                if band := self._known_band(view, element, holds):
                    visibility.narrow(band)
                    continue
            visibility.masks.append(power_of(flag) if holds else ONE - power_of(flag))
        first, last = visibility.band
        visibility.band = Band(
            first if first > 1 - size_of(self.queries) else -UNBOUNDED,
            last if last < size_of(self.keys) - 1 else UNBOUNDED,
        )
        return visibility

    def may_be_blind(self, visibility: Visibility) -> bool:
        """Whether a query might see no key at all."""
        first, last = visibility.band
        if visibility.masks or first > last or last < 0:
            return True
        if size_of(self.queries) + first > size_of(self.keys):
            return True
        own = [self._at_own_key(pair) for pair in (*visibility.segments, *visibility.positions)]
        if own and (first > 0 or None in own):
            return True
        return any(own[: len(visibility.segments)]) or any(x and x > 0 for x in own)

    def _at_own_key(self, pair: Pair) -> int | None:
        """The pair's number for a query and the key at its position, if that is one for all."""

        def as_keys(view: View) -> View:
            digits = refined(view.order, self.queries)
            return View(
                view.value, joined(self.keys if (d,) == self.queries else (d,) for d in digits)
            )

        if size_of(self.queries) != size_of(self.keys) or pair.queries.slope != pair.keys.slope:
            return None
        of_queries = [(sign, self.values.key(as_keys(view))) for sign, view in pair.queries.terms]
        of_keys = [(sign, self.values.key(view)) for sign, view in pair.keys.terms]
        return pair.keys.constant - pair.queries.constant if of_queries == of_keys else None

    def _is_square(self, view: View) -> bool:
        return overlap(view.order, self.queries) and overlap(view.order, self.keys)

    def _operands(self, view: View) -> list[View]:
        op: Any = view.value.owner
        return [self.values.source(unstretched(view, operand)) for operand in op.inputs]

    def _kind(self, view: View) -> str:
        op = self.values.maker(view.value)
        return op.name if op else ""

    def _read_comparison(self, visibility: Visibility, view: View, holds: bool) -> bool:
        if self._kind(view) != "nn.compare":
            return False
        op: Any = view.value.owner
        test = op.signature.attrs["test"] if holds else _NEGATED[op.signature.attrs["test"]]
        small, large = self._operands(view)[:: -1 if test in ("gt", "ge") else 1]
        is_distance = self._kind(small) == "nn.abs" and self._is_square(small)
        left = self._linear(self._operands(small)[0] if is_distance else small)
        right = self._linear(large)
        if left is None or right is None or test == "ne" or (is_distance and test == "eq"):
            return False
        for side in (left, left.negated()) if is_distance else (left,):
            pair = side.plus(right, -1).shifted(test in ("lt", "gt"))
            if test == "eq" and all(sign < 0 for sign, _ in pair.keys.terms):
                pair = pair.negated()
            slope, reach = pair.keys.slope, pair.queries.constant - pair.keys.constant
            if pair.queries.terms or pair.keys.terms or not pair.queries.slope == slope in (1, -1):
                (visibility.segments if test == "eq" else visibility.positions).append(pair)
            elif test == "eq":
                visibility.narrow(Band(slope * reach, slope * reach))
            else:
                visibility.narrow(Band(last=reach) if slope > 0 else Band(first=-reach))
        return True

    def _linear(self, view: View) -> Pair | None:
        """Integers that are the sum of a part for the query and a part for the key."""
        op = self.values.maker(view.value)
        if spec_of(view.value).dtype in _HOLDS_POSITIONS and isinstance(op, IotaOp):
            along = by_dim(view.order, op.signature.spec.shape)[op.signature.attrs["dim"]]
            if line := self._line(joined([along]), slope=1, constant=0):
                return line
        if not self._is_square(view):
            return self._thin(view)
        if op is None or op.name not in _SIGNS or op.signature.spec.dtype not in _HOLDS_POSITIONS:
            return None
        total = Pair()
        for sign, operand in zip(_SIGNS[op.name], self._operands(view)):
            if (part := self._linear(operand)) is None:
                return None
            total = total.plus(part, sign)
        return total

    def _line(self, index: Index, slope: int, constant: int) -> Pair | None:
        if index == self.keys:
            return Pair(keys=Side(slope, constant))
        return Pair(Side(-slope, -constant)) if index == self.queries else None

    def _thin(self, view: View) -> Pair | None:
        if (array := self.values.array(view.value)) is not None:
            numbers = array.astype(np.float64).ravel()
            steps = np.diff(numbers)
            if abs(numbers[0]) < UNBOUNDED and numbers[0].is_integer():
                if not steps.any():
                    return Pair().shifted(int(numbers[0]))
                counts = abs(steps[0]) == 1 and (steps == steps[0]).all()
                if counts and (line := self._line(view.order, int(steps[0]), int(numbers[0]))):
                    return line
        if spec_of(view.value).dtype in (*FLOATS, "ui64"):
            return None
        if overlap(view.order, self.keys):
            return Pair(keys=Side(terms=((1, view),)))
        return Pair(Side(terms=((-1, view),)))

    def _known_band(self, view: View, element: Any, holds: bool) -> Band | None:
        """From the elements of a constant."""
        key = self.values.key(view), element, self.queries, self.keys, holds
        if key not in self.values.bands:
            array, band = self.values.array(view.value), None
            held = refined(view.order, self.queries, self.keys)
            plane = refined(self.queries + self.keys, held)
            if array is not None and set(plane) <= set(held):
                seen = ((array == element) == holds).reshape([digit.size for digit in held])
                seen = np.moveaxis(seen, list(map(held.index, plane)), range(-len(plane), 0))
                band = _band_of(seen.reshape(-1, size_of(self.queries), size_of(self.keys)))
            self.values.bands[key] = band
        return self.values.bands[key]


def _band_of(seen: np.ndarray) -> Band | None:
    """The band that each of these masks is. Its edges cross the first row or column."""
    _, queries, keys = seen.shape
    (distances,) = np.nonzero(np.concatenate([seen[0, :0:-1, 0], seen[0, 0]]))
    if not distances.size:
        return None
    first, last = (int(distance) + 1 - queries for distance in distances[[0, -1]])
    band = np.tri(queries, keys, last, bool) & ~np.tri(queries, keys, first - 1, bool)
    return Band(first, last) if (seen == band).all() else None
