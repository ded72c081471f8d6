"""The table from StableHLO ops to the functions that say them in `nn` ops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

from parcomp.importers.stablehlo.graph import Node

Lowering = Callable[..., Node | Sequence[Node]]
"""Takes the graph, the op's form and its operands."""
L = TypeVar("L", bound=Lowering)

LOWERINGS: dict[str, Lowering] = {}
ELEMENTWISE: set[str] = set()
"""The ops whose lowerings take operands of any shape, so that a region can run on tensors."""


class Refusal(Exception):
    """The op has no lowering, or none for the case that `reason` names."""

    def __init__(self, reason: str | None = None) -> None:
        super().__init__(reason)
        self.reason = reason


def lowers(*names: str, elementwise: bool = False) -> Callable[[L], L]:
    """Names without a dialect are StableHLO's."""

    def add(lowering: L) -> L:
        for name in names:
            full = name if "." in name else f"stablehlo.{name}"
            LOWERINGS[full] = lowering
            if elementwise:
                ELEMENTWISE.add(full)
        return lowering

    return add
