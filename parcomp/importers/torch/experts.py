"""Exports transformers' expert layers as grouped products on rows in the order of their tokens.

The library runs each such layer through its experts interface. Its own implementations sort the
tokens, copy an expert for each, or loop over data, so an export gets this one in their place. They
all mean the same, and neither the model nor its config is changed.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor

_INTERFACE = "transformers.integrations.moe"


@torch.library.custom_op("parcomp::grouped_matmul", mutates_args=())
def _grouped_matmul(rows: Tensor, weights: Tensor, ids: Tensor, transpose: bool) -> Tensor:
    """Stands for `nn.grouped_matmul`."""
    raise NotImplementedError("the op is only ever traced")


@_grouped_matmul.register_fake
def _(rows: Tensor, weights: Tensor, ids: Tensor, transpose: bool) -> Tensor:
    return rows.new_empty((*ids.shape, weights.shape[1 if transpose else 2]))


def _routed_forward(
    self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """The parameters are named by the interface. A layer's own hooks expect a matrix of rows."""
    (tokens, k), ids = top_k_index.shape, top_k_index.reshape(-1)

    def linear(rows: Tensor, name: str) -> Tensor:
        weights = getattr(self, name)
        product = _grouped_matmul(rows.to(weights.dtype), weights, ids, not self.is_transposed)
        if self.has_bias:
            return product + torch.nn.functional.embedding(ids, getattr(self, f"{name}_bias"))
        return product

    rows = hidden_states.unsqueeze(1).expand(-1, k, -1).reshape(tokens * k, -1)
    if self.has_gate:
        rows = self._apply_gate(linear(rows, "gate_up_proj"))
    else:
        rows = self.act_fn(linear(rows, "up_proj"))
    rows = linear(rows, "down_proj")
    if self.has_post_expert_norm:
        rows = self._apply_post_expert_norm(rows, ids)
    weighted = rows.reshape(tokens, k, -1) * top_k_weights.reshape(tokens, k, 1)
    return weighted.sum(dim=1).to(rows.dtype).to(hidden_states.dtype)


@contextmanager
def routing_experts() -> Iterator[None]:
    """An implementation of the user's own may mean anything, so it is traced as it is."""
    if _INTERFACE not in sys.modules:
        yield
        return
    interface = sys.modules[_INTERFACE].ALL_EXPERTS_FUNCTIONS
    look_up, thread = interface.get_interface, threading.get_ident()

    def get_interface(name: str, default: Callable[..., Any]) -> Callable[..., Any]:
        forward = look_up(name, default)
        is_built_in = getattr(forward, "__module__", "").startswith("transformers.")
        return _routed_forward if is_built_in and threading.get_ident() == thread else forward

    with mock.patch.object(interface, "get_interface", get_interface):
        yield
