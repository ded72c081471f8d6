"""What a module that adds an op imports; see docs/adding-an-op.md."""

from parcomp.ir.builder import register

__all__ = ["register"]
