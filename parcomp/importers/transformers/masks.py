"""Keeps masks out of attention that is plainly causal, or that sees everything.

Run eagerly, transformers looks at its tensors and then passes no mask. Under export it cannot look,
and spells out a mask that holds the sequence twice. Our steps have one unpadded sequence in each
row, so the answer is known without looking.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
from transformers import masking_utils


class _Ones(torch.overrides.TorchFunctionMode):
    """Follows tensors of ones, which some models make in place of a missing padding mask."""

    def __init__(self) -> None:
        super().__init__()
        self._tensors: list[tuple[torch.Tensor, int]] = []

    def holds(self, tensor: Any) -> bool:
        return any(tensor is ones and ones._version == version for ones, version in self._tensors)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is torch.ones or (func is torch.Tensor.to and self.holds(args[0])):
            self._tensors.append((result, result._version))
        return result


def _mask(ones: _Ones, **request: Any) -> torch.Tensor | None:
    padding, window = request.get("attention_mask"), request.get("local_size")
    keys = request["kv_length"]
    if ones.holds(padding) and padding.shape[-1] == keys:  # type: ignore[union-attr]
        request["attention_mask"] = padding = None
    causal = request.get("allow_is_causal_skip", True) and request["q_length"] == keys
    plain = causal or request.get("allow_is_bidirectional_skip", False)
    if plain and padding is None and (window is None or keys <= window):
        return None
    return masking_utils.sdpa_mask(**request)


@contextmanager
def without_plain_masks() -> Iterator[None]:
    ones = _Ones()
    masks = masking_utils.ALL_MASK_ATTENTION_FUNCTIONS
    with (
        mock.patch.dict(masks._local_mapping, sdpa=partial(_mask, ones)),
        mock.patch.object(masking_utils, "find_packed_sequence_indices", lambda positions: None),
        ones,
    ):
        yield
