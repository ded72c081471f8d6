"""The `nn` dialect: tensor ops with single-device meaning, one file for each family."""

from parcomp.dialects.nn import (
    attention,
    binary,
    contractions,
    convolution,
    dropout,
    elementwise,
    indexing,
    normalization,
    reductions,
    slicing,
    sources,
    unary,
    views,
    windows,
)

__all__ = [
    "attention",
    "binary",
    "contractions",
    "convolution",
    "dropout",
    "elementwise",
    "indexing",
    "normalization",
    "reductions",
    "slicing",
    "sources",
    "unary",
    "views",
    "windows",
]
