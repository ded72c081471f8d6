"""How transformers would fill a model's tensors, learnt without allocating them."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from parcomp.importers.torch.tensors import to_numpy
from parcomp.initializers import Constant, Initializer, Normal, Ones, Uniform, Zeros

aten = torch.ops.aten
StartingValue = Initializer | np.ndarray


def _constant(value: float) -> Initializer:
    return {0: Zeros(), 1: Ones()}.get(value) or Constant(value)  # type: ignore[call-overload]


def _written(op: Any, target: torch.Tensor, *args: Any) -> StartingValue | None:
    """What `op` leaves in `target`, if that can be told."""
    if op is aten.normal_.default:
        return Normal(*args)
    if op is aten.uniform_.default:
        return Uniform(*args)
    if op is aten.zero_.default:
        return Zeros()
    if op is aten.fill_.Scalar:
        return _constant(*args)
    if op is aten.copy_.default and not args[0].is_meta:
        return to_numpy(args[0].to(target.dtype).expand(target.shape))
    return None


class _Writes(TorchDispatchMode):
    """Notes the writes to meta tensors instead of doing them."""

    def __init__(self) -> None:
        super().__init__()
        self.by_storage: dict[int, StartingValue | None] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.inplace not in op.tags or not args[0].is_meta:
            return op(*args, **(kwargs or {}))
        target, storage = args[0], args[0].untyped_storage()
        if target.nbytes == storage.nbytes() and target.is_contiguous():
            self.by_storage[storage._cdata] = _written(op, *args)
        elif op is not aten.zero_.default:
            # Zeroing a part is how an embedding clears its padding row, which may start at random.
            self.by_storage[storage._cdata] = None
        return target


def starting_values(model: Any) -> dict[str, StartingValue]:
    """By name, for the parameters and buffers of a model on the meta device.

    A tensor that is filled in a way that no initialiser describes is left out.
    """
    with torch.random.fork_rng(devices=[]), _Writes() as writes:
        torch.default_generator.manual_seed(0)
        model.initialize_weights()
    values = {}
    for name, tensor in [
        *model.named_parameters(remove_duplicate=False),
        *model.named_buffers(remove_duplicate=False),
    ]:
        value = writes.by_storage.get(tensor.untyped_storage()._cdata)
        if value is not None:
            values[name] = value
    return values
