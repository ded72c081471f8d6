"""The PyTorch model that step_time.py and pipeline_time.py train."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

HEADS, EPSILON = 8, 1e-5


class Model(NamedTuple):
    """A stack of Llama blocks, with RMSNorm and SwiGLU, and a squared error as its loss."""

    batch: int
    context: int
    width: int
    layers: int


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.head_width = width // HEADS
        self.q, self.k, self.v, self.out = (nn.Linear(width, width, bias=False) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        # The count of heads is left open, as tensor parallelism gives a rank only some.
        qkv = (f(x).unflatten(-1, (-1, self.head_width)) for f in (self.q, self.k, self.v))
        mixed = F.scaled_dot_product_attention(*(h.transpose(1, 2) for h in qkv), is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class SwiGLU(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gate, self.up = (nn.Linear(width, 3 * width, bias=False) for _ in range(2))
        self.down = nn.Linear(3 * width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1, self.attention = nn.RMSNorm(width, EPSILON), Attention(width)
        self.norm2, self.mlp = nn.RMSNorm(width, EPSILON), SwiGLU(width)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class Stack(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.blocks = nn.Sequential(*(Block(model.width) for _ in range(model.layers)))

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return F.mse_loss(self.blocks(x), y)


def made(model: Model) -> tuple[Stack, Tensor, Tensor]:
    """The module, its input and its target, the same in every process."""
    torch.manual_seed(0)
    return Stack(model), *torch.randn(2, model.batch, model.context, model.width)
