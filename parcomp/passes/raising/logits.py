"""Takes apart what a softmax reads: the scale, a soft cap, biases, and which keys are hidden."""

from __future__ import annotations

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

from parcomp.dialects.nn.attention.form import Band
from parcomp.ir.attributes import spec_of
from parcomp.passes.raising.indices import Mismatch, overlap
from parcomp.passes.raising.masks import MaskReader, Visibility
from parcomp.passes.raising.polynomials import (
    ZERO,
    Assignment,
    Atom,
    Polynomial,
    as_float,
    assignments,
    from_table,
    number,
    power_of,
)

HIDING = -9900
"""A score this far below the others hides its key. That is -1e4, also when rounded to bf16."""
_ABSORBING = {"f64": -1e29}
_ABSORBING_IN_32_BITS = -9.9e8
"""Adding this to a score leaves nothing of the score."""
_NO_SCALE = "its scores are changed by more than a scale, a soft cap, biases and masks"

Blind = Literal["zero", "nan", "mean", "absorbed"]
"""What a query gives that sees no key. It is the `mean` of the values if all its scores are one
number. `absorbed` is the same where that number was added, so that the scores keep a gradient."""


@dataclass
class Logits:
    scale: Polynomial
    """A number, perhaps times powers of tensors such as a learned temperature."""
    soft_cap: float
    biases: list[Polynomial]
    visibility: Visibility
    blind: Blind
    shift: float
    """The constant that the biases leave out. Only a sink's weight depends on it."""


def _is_infinite(level: Fraction) -> bool:
    return math.isinf(as_float(level))


def _parts(x: Polynomial) -> tuple[Polynomial, Polynomial]:
    """The terms that come from the scores, and the others."""
    scores = Polynomial(t for t in x.terms.items() if any(atom.from_scores for atom, _ in t[0]))
    return scores, x - scores


def _scale_and_cap(x: Polynomial, scores: Atom) -> tuple[Polynomial, float]:
    if scale := x.quotient(power_of(scores)):
        return scale, 0.0
    for atom in x.atoms:
        cap = x.ratio_to(power_of(atom)) if atom.kind == "tanh" else None
        if cap and (inner := atom.of.quotient(power_of(scores))):
            return number(cap) * inner, float(abs(cap))
    raise Mismatch(_NO_SCALE)


def _separate_biases(bias: Polynomial) -> list[Polynomial]:
    """Terms that share no atom stay apart, as each may be far smaller than their sum."""
    groups: list[Polynomial] = []
    for term in (bias - number(bias.offset)).terms.items():
        group = Polynomial([term])
        for other in [other for other in groups if set(other.atoms) & set(group.atoms)]:
            groups.remove(other)
            group += other
        groups.append(group)
    groups.sort(key=lambda group: group.atoms[0].number)
    # A softmax ignores a constant. Each mask takes the one that makes it zero where it is largest.
    return [x - number(max(x.given(case).offset for case in assignments(x.flags))) for x in groups]


def _lowest(x: Polynomial) -> Fraction:
    """A tensor counts as a score, unless a huge factor shows it to be a mask of zeros and ones."""
    factors = [-abs(c) for monomial, c in x.terms.items() if monomial]
    return x.offset + sum(factor for factor in factors if factor <= HIDING)


class _Cases:
    """The logits for each state of the flags."""

    def __init__(
        self, logits: Polynomial, scores: Atom, reader: MaskReader, has_sink: bool
    ) -> None:
        self.has_sink = has_sink
        self.logits, self.scores, self.reader, self.flags = logits, scores, reader, logits.flags
        self.cases = [(case, logits.given(case)) for case in assignments(self.flags)]

    def hiding(self, level: Fraction | None, at_infinity: Blind) -> Logits | None:
        """With the keys left out whose logits are down at `level`, if that changes nothing."""
        is_seen = [level is None or x.offset > level for _, x in self.cases]
        seen = [case for case, holds in zip(self.cases, is_seen) if holds]
        hidden = [x for (_, x), holds in zip(self.cases, is_seen) if not holds]
        if len({_parts(x)[0] for _, x in seen}) != 1:
            return None
        lowest = min(_lowest(x) for _, x in seen)
        # Hidden keys must lie far below the others, also below those that a bias hides.
        if level and not _is_infinite(level) and 2 * lowest < level:
            return None
        implied: Assignment = {
            flag: state
            for flag, state in seen[0][0].items()
            if all(case[flag] == state for case, _ in seen)
        }
        visibility, bias = self.reader.read(list(implied.items())), self.logits.given(implied)
        if len(seen) < 1 << (len(self.flags) - len(implied)):
            visibility.masks.append(from_table(self.flags, [*map(number, is_seen)]).given(implied))
            if any(x != (bias := seen[0][1]) for _, x in seen):
                return None
        products, bias = _parts(bias)
        scale, soft_cap = _scale_and_cap(products, self.scores)
        biases = _separate_biases(bias)
        blind: Blind | None = "zero"
        if hidden and not self.has_sink and self.reader.may_be_blind(visibility):
            blind = self._blind(hidden, at_infinity, None if soft_cap or biases else products)
        shift = as_float(bias.offset - sum(x.offset for x in biases))
        return blind and Logits(scale, soft_cap, biases, visibility, blind, shift)

    def _blind(
        self, hidden: list[Polynomial], at_infinity: Blind, plain: Polynomial | None
    ) -> Blind | None:
        if all(_is_infinite(x.offset) for x in hidden):
            return at_infinity
        if len(set(hidden)) > 1 or self.reader.band != Band():
            return None
        fill, rest = hidden[0].offset, hidden[0] - number(hidden[0].offset)
        if rest == ZERO:
            return "mean"
        dtype = spec_of(self.scores.of.value).dtype
        absorbs = fill <= _ABSORBING.get(dtype, _ABSORBING_IN_32_BITS)
        # A mask of the keys alone is as small as a bias, and simpler as one.
        has_queries = any(overlap(flag.of[0].order, self.reader.queries) for flag in self.flags)
        return "absorbed" if rest == plain and absorbs and has_queries else None


def read_logits(
    logits: Polynomial, scores: Atom, reader: MaskReader, at_infinity: Blind, has_sink: bool = False
) -> Logits:
    """Leaves out as many keys as it can. A finite mask that it cannot leave out becomes a bias.

    `at_infinity` is what a query gives whose logits are all minus infinity. With a sink, any
    query that sees no key gives zeros.
    """
    for atom in logits.atoms:
        kinds = ("tanh",) if atom.from_scores else ("tensor", "flag")
        if atom is not scores and atom.kind not in kinds:
            raise Mismatch(_NO_SCALE)
    cases = _Cases(logits, scores, reader, has_sink)
    if all(x.offset <= HIDING for _, x in cases.cases):
        raise Mismatch("its mask hides all keys")
    if any(x.offset >= -HIDING for _, x in cases.cases):
        raise Mismatch("a huge positive number rounds its scores away")
    levels = {x.offset for _, x in cases.cases if x.offset <= HIDING}
    for level in (*sorted(levels, reverse=True), None):
        if found := cases.hiding(level, at_infinity):
            return found
    raise Mismatch(
        "the keys that its masks hide may still get weight; hide them with minus infinity"
    )
