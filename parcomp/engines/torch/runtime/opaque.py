"""Operators that parcomp does not know, run by PyTorch as they are."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Operator = Callable[..., Sequence[Tensor]]


def for_each_row(function: Operator, operands: Sequence[Tensor], stacked: bool) -> list[Tensor]:
    """The results are new tensors, which the program may overwrite."""
    if not stacked:
        return [x.clone(memory_format=torch.contiguous_format) for x in function(*operands)]
    rows = [function(*row) for row in zip(*operands)]
    return [torch.stack(parts) for parts in zip(*rows)]


def under_seed(function: Operator, operands: Sequence[Tensor], seeded: bool) -> Sequence[Tensor]:
    """With the last operand as the seed, an operator draws the same numbers when it runs again."""
    dense = [x.contiguous() for x in operands]
    if not seeded:
        return function(*dense)
    device = dense[-1].device
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        seed = int(dense.pop())
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.manual_seed(seed)
        return function(*dense)


def opaque(
    function: Operator, operands: Sequence[Tensor], stacked: bool, seeded: bool
) -> list[Tensor]:
    return for_each_row(lambda *row: under_seed(function, row, seeded), operands, stacked)


def opaque_gradient(
    function: Operator, operands: Sequence[Tensor], cotangents: int, stacked: bool, seeded: bool
) -> list[Tensor]:
    def gradients(*row: Tensor) -> Sequence[Tensor]:
        inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in row[cotangents:]]
        floats = [x for x in inputs if x.requires_grad]
        with torch.enable_grad():
            results = under_seed(function, inputs, seeded)
        pairs = [(y, g) for y, g in zip(results, row) if y.requires_grad]
        if not pairs:
            return [torch.zeros_like(x) for x in floats]
        ends, seeds = zip(*pairs)
        return torch.autograd.grad(ends, floats, seeds, materialize_grads=True)

    return for_each_row(gradients, operands, stacked)
