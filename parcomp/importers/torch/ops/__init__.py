"""The ATen ops that are taken as they are, one file for each family. PyTorch decomposes others."""

from parcomp.importers.torch.ops import (
    attention,
    complexes,
    experts,
    indexing,
    losses,
    noise,
    norms,
    pointwise,
    products,
    reductions,
    shapes,
    sources,
    spatial,
)
from parcomp.importers.torch.ops.table import AtenBuilder, entry_for

__all__ = [
    "AtenBuilder",
    "attention",
    "complexes",
    "entry_for",
    "experts",
    "indexing",
    "losses",
    "noise",
    "norms",
    "pointwise",
    "products",
    "reductions",
    "shapes",
    "sources",
    "spatial",
]
