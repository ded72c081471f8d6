"""What an op's rule imports; see docs/adding-an-op.md."""

from parcomp.ir.op import require

__all__ = ["require"]
