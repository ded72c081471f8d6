"""The expert recipes, each as a limit on what one mesh axis may do.

The solver does the rest, so a recipe is carried out as well as it can be on any model: a tied
weight is reduced once, a fused QKV weight splits by heads, and an odd vocabulary is padded.
"""

from __future__ import annotations

from collections.abc import Callable

from parcomp.cost.step import Kind
from parcomp.search.timed.mesh import COPY, PEND, Choice, Choices

Recipe = Callable[[Kind, Choices], Choices]
"""From a node's legal choices to those that the recipe allows. If none is left, all are."""


def _splitting(legal: Choices, kind: str | None = None) -> Choices:
    return tuple(c for c in legal if c.factor >= 0 and kind in (None, c.kind))


def _unsplit(legal: Choices) -> Choices:
    return tuple(choice for choice in legal if choice in (COPY, PEND))


def _batch(legal: Choices) -> tuple[Choice, ...]:
    return _splitting(legal, "batch")[:1]


def free(kind: Kind, legal: Choices) -> Choices:
    return legal


def busy(kind: Kind, legal: Choices) -> Choices:
    """Anything but repeating a contraction on several devices."""
    return _splitting(legal) if kind.signature.rule.flops else legal


def by_batch(kind: Kind, legal: Choices) -> Choices:
    """The batch is split, and weights lie wherever that suits best."""
    return _batch(legal)


def data_parallel(kind: Kind, legal: Choices) -> Choices:
    return _batch(legal) or _unsplit(legal)


def zero1(kind: Kind, legal: Choices) -> Choices:
    if kind.role in ("weight", "forward"):
        return data_parallel(kind, legal)
    return fsdp(kind, legal)


def fsdp(kind: Kind, legal: Choices) -> Choices:
    """Vectors may stay whole, as gathering each by itself would cost more than it saves."""
    if kind.role in ("weight", "state") and kind.signature.spec.ndim > 1:
        return _splitting(legal)
    return _batch(legal) or (_unsplit(legal) if kind.role == "data" else legal)


def megatron(kind: Kind, legal: Choices) -> Choices:
    """Contractions split a dim of the weights. Other ops may also split the sequence."""
    weights = _splitting(legal, "weight")
    if kind.signature.rule.flops:
        return weights or _unsplit(legal)
    if kind.role == "data":
        return _unsplit(legal)
    return tuple(choice for choice in legal if choice.kind != "batch")
