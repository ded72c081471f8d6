"""Exact polynomials over the tensors of an attention, in which equal formulas look the same.

Factors that are the same for all keys move out of sums over the keys. So a softmax loses the
maximum that it subtracts, and its gradient has one form however it was derived.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import product
from typing import Any

from parcomp.passes.raising.indices import Mismatch

INFINITY = Fraction(1 << 1100)
"""Stands for infinity: no float is as large, and yet it cancels exactly."""
_MOST_TERMS = 256
_MOST_FLAGS = 8


@dataclass(frozen=True, eq=False)
class Atom:
    """A variable. Equal ones are one object.

    A `tensor` is a `View`, and a `flag` is 1 where a `View` has a certain element and 0 elsewhere.
    An `exp`, `tanh`, `log`, `inverse`, or `sum` over the keys is of a `Polynomial`. A `dropout` is
    the factor that such an op applies, and a `sink` the share that a further logit leaves.
    """

    kind: str
    of: Any
    has_keys: bool
    """Whether it may differ from key to key."""
    from_scores: bool
    number: int
    """Orders the atoms, so that the same ops are built in every run."""

    @property
    def is_row_factor(self) -> bool:
        return self.kind == "tensor" and not self.has_keys and not self.from_scores


Monomial = frozenset[tuple[Atom, int]]
Assignment = Mapping[Atom, bool]


def _times(left: Monomial, right: Monomial) -> Monomial:
    if not left or not right:
        return left or right
    powers = dict(left)
    for atom, power in right:
        powers[atom] = 1 if atom.kind == "flag" else powers.get(atom, 0) + power
    return frozenset(item for item in powers.items() if item[1])


class Polynomial:
    """A coefficient for each product of integer powers of atoms."""

    def __init__(self, terms: Iterable[tuple[Monomial, Fraction]] = ()) -> None:
        sums: dict[Monomial, Fraction] = {}
        for monomial, coefficient in terms:
            sums[monomial] = sums[monomial] + coefficient if monomial in sums else coefficient
        self.terms = {monomial: total for monomial, total in sums.items() if total}
        if len(self.terms) > _MOST_TERMS:
            raise Mismatch("its formula is too long")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Polynomial) and self.terms == other.terms

    def __hash__(self) -> int:
        return hash(frozenset(self.terms))

    def __add__(self, other: Polynomial) -> Polynomial:
        return Polynomial([*self.terms.items(), *other.terms.items()])

    def __neg__(self) -> Polynomial:
        return Polynomial((monomial, -c) for monomial, c in self.terms.items())

    def __sub__(self, other: Polynomial) -> Polynomial:
        return self + -other

    def __mul__(self, other: Polynomial) -> Polynomial:
        pairs = product(self.terms.items(), other.terms.items())
        return Polynomial((_times(m, n), c * d) for (m, c), (n, d) in pairs)

    @property
    def atoms(self) -> list[Atom]:
        atoms = {atom for monomial in self.terms for atom, _ in monomial}
        return sorted(atoms, key=lambda atom: atom.number)

    @property
    def flags(self) -> list[Atom]:
        return [atom for atom in self.atoms if atom.kind == "flag"]

    @property
    def offset(self) -> Fraction:
        """The term without atoms."""
        return self.terms.get(frozenset(), Fraction(0))

    def given(self, assignment: Assignment) -> Polynomial:
        """With these flags set."""
        return Polynomial(
            (frozenset(item for item in monomial if item[0] not in assignment), coefficient)
            for monomial, coefficient in self.terms.items()
            if all(assignment.get(atom, True) for atom, _ in monomial)
        )

    def ratio_to(self, other: Polynomial) -> Fraction | None:
        """The number by which `other` must be multiplied to give this, if there is one."""
        if not other.terms or self.terms.keys() != other.terms.keys():
            return None
        ratios = {c / other.terms[monomial] for monomial, c in self.terms.items()}
        return ratios.pop() if len(ratios) == 1 else None

    def quotient(self, other: Polynomial) -> Polynomial | None:
        """Like `ratio_to`, with powers of tensors that neither the keys nor the scores change."""
        for monomial, coefficient in list(other.terms.items())[:1]:
            reciprocal = frozenset((atom, -power) for atom, power in monomial)
            for own, own_coefficient in self.terms.items():
                powers = Counter(dict(own))
                powers.update(dict(reciprocal))
                term = frozenset(item for item in powers.items() if item[1])
                factor = Polynomial([(term, own_coefficient / coefficient)])
                if all(atom.is_row_factor for atom in factor.atoms) and factor * other == self:
                    return factor
        return None

    def derivative(self, variable: Atom) -> Polynomial:
        """The atoms that hold `variable` must be it, or a `tanh`."""
        total = ZERO
        for atom in self.atoms:
            if atom is variable or atom.kind == "tanh":
                outer = Polynomial(
                    (_times(monomial, frozenset([(atom, -1)])), coefficient * power)
                    for monomial, coefficient in self.terms.items()
                    if (power := dict(monomial).get(atom))
                )
                if atom is not variable:
                    outer *= (ONE - power_of(atom, 2)) * atom.of.derivative(variable)
                total += outer
        return total


def number(value: float | Fraction) -> Polynomial:
    if isinstance(value, float) and math.isinf(value):
        value = INFINITY if value > 0 else -INFINITY
    return Polynomial([(frozenset(), Fraction(value))])


def as_float(value: Fraction) -> float:
    try:
        return float(value)
    except OverflowError:
        return math.inf if value > 0 else -math.inf


def power_of(atom: Atom, power: int = 1) -> Polynomial:
    return Polynomial([(frozenset([(atom, power)]), Fraction(1))])


ZERO, ONE = number(0), number(1)


def choice(condition: Polynomial, x: Polynomial, y: Polynomial) -> Polynomial:
    return y + condition * (x - y)


def assignments(flags: Sequence[Atom]) -> Iterator[Assignment]:
    if len(flags) > _MOST_FLAGS:
        raise Mismatch(f"its mask has more than {_MOST_FLAGS} parts")
    return (dict(zip(flags, bits)) for bits in product((False, True), repeat=len(flags)))


def from_table(flags: Sequence[Atom], entries: Sequence[Polynomial]) -> Polynomial:
    """The polynomial that has these values for the `assignments` of the flags."""
    if not flags:
        return entries[0]
    half = len(entries) // 2
    unset, set_ = from_table(flags[1:], entries[:half]), from_table(flags[1:], entries[half:])
    return choice(power_of(flags[0]), set_, unset)


def support(x: Polynomial) -> Polynomial:
    """One for the states of the flags in which `x` is not zero, and zero for the others."""
    return from_table(x.flags, [number(x.given(case) != ZERO) for case in assignments(x.flags)])


class Algebra:
    """Makes the atoms for scores with this many keys, and the functions that are no polynomials."""

    def __init__(self, keys: int) -> None:
        self._keys = keys
        self._atoms: dict[Any, Atom] = {}

    def atom(self, kind: str, key: Any, of: Any, has_keys: bool, from_scores: bool) -> Atom:
        if (kind, key) not in self._atoms:
            self._atoms[kind, key] = Atom(kind, of, has_keys, from_scores, len(self._atoms))
        return self._atoms[kind, key]

    def apply(self, kind: str, x: Polynomial, power: int = 1) -> Polynomial:
        atoms = x.atoms
        has_keys = kind != "sum" and any(atom.has_keys for atom in atoms)
        from_scores = any(atom.from_scores for atom in atoms)
        return power_of(self.atom(kind, x, x, has_keys, from_scores), power)

    def power(self, x: Polynomial, exponent: int) -> Polynomial:
        base = x if exponent >= 0 else self.inverse(x)
        return math.prod([base] * abs(exponent), start=ONE)

    def inverse(self, x: Polynomial) -> Polynomial:
        if not x.terms:
            raise Mismatch("it divides by zero")
        shared = frozenset.intersection(*x.terms)
        outside = frozenset((atom, -power) for atom, power in shared if atom.kind != "flag")
        rest = Polynomial((_times(monomial, outside), c) for monomial, c in x.terms.items())
        factor = Polynomial([(outside, Fraction(1))])
        return factor * (self.apply("inverse", rest) if rest.atoms else number(1 / rest.offset))

    def exp(self, x: Polynomial) -> Polynomial:
        """What is subtracted from a row of scores becomes a factor of its own."""
        result, rest = ONE, []
        for monomial, coefficient in x.terms.items():
            term = Polynomial([(monomial, Fraction(1))])
            atoms = term.atoms
            is_shift = any(a.from_scores for a in atoms) and not any(a.has_keys for a in atoms)
            if not is_shift or abs(coefficient) != 1:
                rest.append((monomial, coefficient))
            elif atoms[0].kind == "log" and term == power_of(atoms[0]):
                result *= self.power(atoms[0].of, int(coefficient))
            else:
                result *= self.apply("exp", term, int(coefficient))
        return result * self.apply("exp", Polynomial(rest)) if rest else result

    def total(self, x: Polynomial) -> Polynomial:
        """The sum over the keys."""
        factors = defaultdict(list)
        for monomial, coefficient in x.terms.items():
            inside = frozenset(item for item in monomial if item[0].has_keys)
            factors[inside].append((monomial - inside, coefficient))
        result = ZERO
        for inside, terms in factors.items():
            summand = Polynomial([(inside, Fraction(1))])
            summed = self.apply("sum", summand) if inside else number(self._keys)
            result += summed * Polynomial(terms)
        return result


def is_positive(x: Polynomial) -> bool:
    """Whether it is plainly so, as a sum of exponentials is."""
    atoms_are = all(a.kind == "exp" or (a.kind == "sum" and is_positive(a.of)) for a in x.atoms)
    return atoms_are and min(x.terms.values(), default=0) > 0
