"""The `nn`, `dist`, `control` and `xla` dialects. Importing them registers their ops."""

from parcomp.dialects import control, dist, expert_parallel, nn, xla

__all__ = ["control", "dist", "expert_parallel", "nn", "xla"]
