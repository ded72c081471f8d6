"""The placements among which the solver picks for one variable."""

from __future__ import annotations

from collections.abc import Sequence

from parcomp.ir.op import Signature
from parcomp.sharding.layout import Layout
from parcomp.sharding.rule import Placement


class Candidates:
    """Equal nodes share one object, so cost tables can be memoised on its identity."""

    def __init__(self, signature: Signature, placements: Sequence[Placement]) -> None:
        self.signature, self.placements = signature, placements
        self.layouts: list[tuple[Layout, ...]] = list(zip(*map(signature.rule.layouts, placements)))
        """For each slot, its layout under each candidate."""

    def __len__(self) -> int:
        return len(self.placements)
