"""The passes that remove calls and loops."""

from __future__ import annotations

from dataclasses import dataclass

from parcomp.ir.flattening import flatten
from parcomp.ir.function import Function
from parcomp.passes.base import Pass


@dataclass(frozen=True)
class InlinePass(Pass):
    """Replaces each `func.call` by the ops of its callee, which are named after the call."""

    name = "inline"

    def is_needed(self, function: Function) -> bool:
        return bool(function.callees)

    def transform(self, function: Function) -> None:
        flatten(function)


@dataclass(frozen=True)
class UnrollPass(Pass):
    """Replaces each `control.scan` by a copy of its body for each trip, and inlines all calls.

    Each trip can then be split in its own way. The classic cost model needs this.
    """

    name = "unroll"

    def is_needed(self, function: Function) -> bool:
        return bool(function.callees) or any(op.has_body for op in function.ops)

    def transform(self, function: Function) -> None:
        flatten(function, unrolls=lambda loop: True)
