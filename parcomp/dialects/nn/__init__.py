"""The `nn` dialect: tensor ops with single-device meaning, one file for each family."""

from parcomp.dialects.nn import (
    activations,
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
    softmax,
    sources,
    unary,
    views,
    windows,
)

__all__ = [
    "activations",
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
    "softmax",
    "sources",
    "unary",
    "views",
    "windows",
]
