"""The `nn`, `dist` and `control` dialects. Importing them registers their ops."""

from parcomp.dialects import control, dist, expert_parallel, nn

__all__ = ["control", "dist", "expert_parallel", "nn"]
