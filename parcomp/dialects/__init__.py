"""The `nn` and `dist` dialects. Importing them registers their ops."""

from parcomp.dialects import dist, nn

__all__ = ["dist", "nn"]
