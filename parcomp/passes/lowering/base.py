"""What the lowering passes share."""

from __future__ import annotations

from dataclasses import dataclass

from parcomp.passes.base import Pass


@dataclass(frozen=True)
class LoweringPass(Pass):
    """A pass that follows `dist.lowering`. A pipeline writes that first if the module has none."""
