"""The `nn` and `dist` dialects, and how to build, read and print them."""

from parcomp.dialects import dist, nn

__all__ = ["dist", "nn"]
