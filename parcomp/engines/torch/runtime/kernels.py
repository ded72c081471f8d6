"""The `nn` ops that are more than one call of torch."""

from __future__ import annotations

import base64
import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


@functools.cache
def decoded(text: str, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A constant from its bytes."""
    return torch.frombuffer(bytearray(base64.b64decode(text)), dtype=dtype).view(shape).to(device)


def neutral(reduce: str, dtype: torch.dtype) -> Any:
    """The element that a reduction ignores."""
    if reduce in ("sum", "prod") or dtype == torch.bool:
        return reduce in ("prod", "min")
    if dtype.is_floating_point:
        return math.inf if reduce == "min" else -math.inf
    return torch.iinfo(dtype).max if reduce == "min" else torch.iinfo(dtype).min


def widened(x: Tensor) -> Tensor:
    """16-bit floats are combined in 32 bits, and rounded once."""
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x


def product_in_f32(x: Tensor, y: Tensor) -> Tensor:
    """Of 16-bit matrices, and not rounded to 16 bits. Only GPUs have a kernel for it."""
    return torch.mm(x, y, out_dtype=torch.float32) if x.is_cuda else x.float() @ y.float()


def add_product(total: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """Adds the product of two matrices to `total` as the kernel writes, so it is never stored."""
    if not total.is_contiguous():
        return total.add_((x @ y).view(total.shape))
    total.view(x.shape[0], y.shape[1]).addmm_(x, y)
    return total


def reduced(x: Tensor, reduce: str, dims: tuple[int, ...]) -> Tensor:
    if not dims or not x.numel():
        shape = [size for d, size in enumerate(x.shape) if d not in dims]
        return x.new_full(shape, neutral(reduce, x.dtype)) if dims else x.clone()
    if reduce == "prod":
        return functools.reduce(torch.prod, sorted(dims, reverse=True), widened(x)).to(x.dtype)
    if reduce == "sum":
        return x.sum(dims, dtype=x.dtype)
    return x.amax(dims) if reduce == "max" else x.amin(dims)


def cumulative(x: Tensor, dim: int, reduce: str, reverse: bool) -> Tensor:
    if reverse:
        return cumulative(x.flip(dim), dim, reduce, False).flip(dim)
    if reduce in ("max", "min"):
        return (x.cummax(dim) if reduce == "max" else x.cummin(dim)).values
    return (widened(x).cumsum(dim) if reduce == "sum" else widened(x).cumprod(dim)).to(x.dtype)


def pad(
    x: Tensor, fill: Any, low: Sequence[int], high: Sequence[int], interior: Sequence[int] = ()
) -> Tensor:
    """Puts `fill` before, after and between the elements."""
    inside = [
        slice(first, first + max((size - 1) * (gap + 1) + 1, 0), gap + 1)
        for size, first, gap in zip(x.shape, low, interior or [0] * x.ndim)
    ]
    result = x.new_empty([span.stop + after for span, after in zip(inside, high)]).fill_(fill)
    result[tuple(inside)] = x
    return result


def moving_box(x: Tensor, starts: Sequence[Tensor], sizes: dict[int, int]) -> list[Tensor]:
    """The indices along some dims of a box at `starts`, moved inside where it overhangs."""
    return [
        start.long().clamp(0, x.shape[d] - size) + torch.arange(size, device=x.device)
        for start, (d, size) in zip(starts, sizes.items())
    ]


def dynamic_slice(x: Tensor, starts: Sequence[Tensor], sizes: dict[int, int]) -> Tensor:
    for d, indices in zip(sizes, moving_box(x, starts, sizes)):
        x = x.index_select(d, indices)
    return x


def dynamic_update(
    x: Tensor, update: Tensor, starts: Sequence[Tensor], dims: tuple[int, ...]
) -> Tensor:
    lines = moving_box(x, starts, {d: update.shape[d] for d in dims})
    result, front = x.clone(), tuple(range(len(dims)))
    result.movedim(dims, front)[torch.meshgrid(lines, indexing="ij")] = update.movedim(dims, front)
    return result


def addresses(
    shape: Sequence[int], indices: Sequence[Tensor], dims: Sequence[int], batch: Sequence[Any]
) -> tuple[list[int], list[Tensor], Tensor]:
    """The addressed dims of a table, each point's index in them, and the points that miss it."""
    points = torch.broadcast_tensors(*indices)
    columns = [index.clamp(0, max(shape[d] - 1, 0)) for index, d in zip(points, dims)]
    outside = functools.reduce(torch.logical_or, map(torch.ne, columns, points))
    for d, i in batch:
        line = torch.arange(shape[d], device=outside.device)
        columns.append(line.view(shape[d], *[1] * (outside.ndim - 1 - i)))
    # In the table's own order, so that a scatter leaves no transposed result for its user to copy.
    by_dim = dict(zip([*dims, *(d for d, _ in batch)], columns))
    addressed = sorted(by_dim)
    return addressed, [by_dim[d] for d in addressed], outside


def gather(
    table: Tensor, indices: Sequence[Tensor], dims: Sequence[int], batch: Sequence[Any] = ()
) -> Tensor:
    """An index outside the table reads zero."""
    addressed, columns, outside = addresses(table.shape, indices, dims, batch)
    table = table.movedim(addressed, list(range(len(addressed))))
    rest = table.shape[len(addressed) :]
    if not table.numel():
        return table.new_zeros(outside.shape + rest)
    if len(columns) == 1:
        found = table.index_select(0, columns[0].flatten()).view(outside.shape + rest)
    else:
        found = table[tuple(column[None] for column in columns)][0]
    return found.masked_fill_(outside.view(outside.shape + (1,) * len(rest)), 0)


def scatter(
    updates: Tensor,
    indices: Sequence[Tensor],
    shape: Sequence[int],
    dims: Sequence[int],
    batch: Sequence[Any] = (),
    reduce: str = "sum",
) -> Tensor:
    """Reduces `updates` into a new table. An index outside it writes nothing."""
    addressed, columns, outside = addresses(shape, indices, dims, batch)
    lead, rest = [shape[d] for d in addressed], list(updates.shape[outside.ndim :])
    rows: int = math.prod(lead)
    row = torch.zeros_like(outside, dtype=torch.int64)
    for size, column in zip(lead, columns):
        row = row * size + column
    # One more row takes all that misses the table.
    row = row.masked_fill(outside, rows).flatten()
    values = widened(updates).reshape(len(row), -1)
    table = values.new_full((rows + 1, values.shape[1]), neutral(reduce, values.dtype))
    if reduce == "sum":
        table.index_add_(0, row, values)
    else:
        how = "prod" if reduce == "prod" else f"a{reduce}"
        table.scatter_reduce_(0, row[:, None].expand_as(values), values, how)
    table = table[:-1].view(lead + rest).to(updates.dtype)
    return table.movedim(list(range(len(addressed))), addressed)


def relu_gradient(g: Tensor, y: Tensor) -> Tensor:
    """`g` where `y` is positive. The kernel alone would let it through at a NaN."""
    return torch.ops.aten.threshold_backward(g, y.nan_to_num(), 0)
