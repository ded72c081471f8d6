"""Between NumPy and torch, neither of which knows the other's bf16."""

from __future__ import annotations

import numpy as np
import torch

from parcomp.sharding.spec import numpy_dtype


def to_tensor(array: np.ndarray) -> torch.Tensor:
    array = np.require(array, requirements=("C", "W"))
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def to_array(tensor: torch.Tensor) -> np.ndarray:
    if tensor.dtype == torch.bfloat16:
        return to_array(tensor.view(torch.int16)).view(numpy_dtype("bf16"))
    return np.array(tensor.numpy(force=True), order="C")
