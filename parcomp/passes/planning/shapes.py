"""The shape of a pipeline: all that is settled before its ops are placed."""

from __future__ import annotations

from typing import NamedTuple

from parcomp.pipeline.record import SPLIT_BACKWARD

WEIGHT_AND_GRADIENT = 1.5
"""A 16-bit copy and a 32-bit sum, over the bytes of a 32-bit weight."""
_ZERO_BUBBLE_IDLE = 1 / 3


class Shape(NamedTuple):
    stages: int
    schedule: str
    micro_batches: int
    chunks: int
    """Those of one stage."""

    @property
    def bubble(self) -> float:
        """The least that a stage waits, over what it works."""
        idle = _ZERO_BUBBLE_IDLE if self.schedule in SPLIT_BACKWARD else 1 / self.chunks
        return (self.stages - 1) * idle / self.micro_batches
