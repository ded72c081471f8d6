"""PyTorch's tensors, sizes and dtypes in parcomp's terms."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch._subclasses.fake_tensor import is_fake

from parcomp.errors import ParcompError
from parcomp.sharding.spec import DTYPE_NAMED, DType, Spec, numpy_dtype

DATA_DEPENDENT = "its shape or value depends on the data"


def dtype_from_torch(dtype: torch.dtype) -> DType:
    """That of each part, if it is complex."""
    name = str(dtype.to_real()).removeprefix("torch.")
    if name not in DTYPE_NAMED:
        raise ParcompError(f"there is no dtype {name}")
    return DTYPE_NAMED[name]


def concrete(number: Any) -> Any:
    """A symbolic size takes the value that it had in the example inputs."""
    if not isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool):
        return number
    if number.node.hint is None:
        raise ParcompError(DATA_DEPENDENT)
    return number.node.pytype(number.node.hint)


def tensor_spec(tensor: torch.Tensor) -> Spec:
    return Spec(tuple(map(concrete, tensor.shape)), dtype_from_torch(tensor.dtype))


def has_values(tensor: torch.Tensor) -> bool:
    return not tensor.is_meta and not is_fake(tensor)


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """Shares the memory of a tensor that is on the CPU."""
    tensor = tensor.detach().cpu()
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(numpy_dtype("bf16"))
    return tensor.numpy()
