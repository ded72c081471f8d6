"""The Python front end: it traces functions and layers into the `nn` dialect.

Every op of the dialect is a function here, as in `nn.matmul(x, w, transpose_b=True)`.
"""

from __future__ import annotations

from collections.abc import Callable

from parcomp.errors import suggest
from parcomp.nn.functions import (
    binary_cross_entropy,
    constant,
    cross_entropy,
    mean_squared_error,
    one_hot,
    op_function,
    op_names,
)
from parcomp.nn.layers import (
    AvgPool,
    BatchNorm,
    Conv2d,
    Dense,
    Dropout,
    Embedding,
    Experts,
    Layer,
    LayerNorm,
    MaxPool,
    PReLU,
    Sequential,
)
from parcomp.nn.parameter import Parameter
from parcomp.nn.step import Step, parallelize
from parcomp.nn.tensor import Tensor
from parcomp.nn.tracing import Batch, trace

__all__ = [
    "AvgPool",
    "Batch",
    "BatchNorm",
    "Conv2d",
    "Dense",
    "Dropout",
    "Embedding",
    "Experts",
    "Layer",
    "LayerNorm",
    "MaxPool",
    "PReLU",
    "Parameter",
    "Sequential",
    "Step",
    "Tensor",
    "binary_cross_entropy",
    "constant",
    "cross_entropy",
    "mean_squared_error",
    "one_hot",
    "parallelize",
    "trace",
]


def __getattr__(name: str) -> Callable[..., Tensor]:
    if name not in op_names():
        raise AttributeError(f"parcomp.nn has no {name!r}; {suggest(name, __dir__())}")
    return op_function(name)


def __dir__() -> list[str]:
    return sorted({*__all__, *op_names()})
