"""Integer ops that are defined for all values, as padding may hold any.

Unsigned integers wider than a byte travel as the signed ones with the same bits.
"""

from __future__ import annotations

import torch
from torch import Tensor

from parcomp.engines.torch.runtime.mesh import signed


def flip_top(x: Tensor) -> Tensor:
    """Maps the order of unsigned integers to that of signed ones, and back."""
    return x ^ torch.iinfo(x.dtype).min


def shift_right(x: Tensor, count: Tensor | int) -> Tensor:
    """Fills with zeros."""
    halved = (x >> 1) & torch.iinfo(x.dtype).max
    if isinstance(count, int):
        return halved >> (count - 1) if count else x.clone()
    return torch.where(count == 0, x, halved >> (count - 1))


def quotient(x: Tensor, y: Tensor, rounding: str, by_zero: int, unsigned: bool = False) -> Tensor:
    if unsigned:
        # Halving brings the dividend into the signed range; the answer is then one short at most.
        rough = torch.where(y > 0, shift_right(x, 1) // y.clamp(min=1) << 1, 0)
        result = rough + (flip_top(x - rough * y) >= flip_top(y))
    else:
        # The lowest integer divided by -1 would trap.
        negates = (y == -1) & (y < 0)
        result = torch.div(x, y.masked_fill((y == 0) | negates, 1), rounding_mode=rounding)
        result = torch.where(negates, -x, result)
    return torch.where(y == 0, torch.zeros_like(result) + by_zero, result)


def remainder(x: Tensor, y: Tensor, unsigned: bool = False) -> Tensor:
    return x - y * quotient(x, y, "trunc", 0, unsigned)


def unsigned_power(x: Tensor, y: Tensor) -> Tensor:
    half = x ** shift_right(y, 1)
    return half * half * x ** (y & 1)


def saturated(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Floats as integers: truncated, held to the range, and 0 for NaN."""
    limits, wide = torch.iinfo(dtype), x.double().nan_to_num()
    over = wide >= float(limits.max)
    result = signed(wide.clamp(min=float(limits.min)).masked_fill(over, 0).to(dtype))
    return result.masked_fill(over, limits.max if result.dtype == dtype else -1)
