"""Each StableHLO op in terms of `nn` ops, one file for each family."""

from parcomp.importers.stablehlo.lowering import (  # noqa: F401
    bits,
    contractions,
    control,
    elementwise,
    indexing,
    reductions,
    shapes,
    sorting,
)
from parcomp.importers.stablehlo.lowering.table import ELEMENTWISE, LOWERINGS, Refusal

__all__ = ["ELEMENTWISE", "LOWERINGS", "Refusal"]
