"""Cuts the forward pass into chunks of nearly equal time, at points where little is live."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Sequence

import numpy as np

from parcomp.analysis.layers import block_starts, narrowest_points
from parcomp.errors import ParcompError, suggest
from parcomp.ir.attributes import spec_of
from parcomp.ir.function import Function
from parcomp.ir.op import Op
from parcomp.pipeline.chunks import Chunks

_BOTTLENECK_POWER = 8
"""A sum of such powers is ruled by the slowest chunk, and still prefers the others to be even."""
_MOST_CANDIDATES = 1024


def has_products(op: Op) -> bool:
    ops = op.body.walk() if op.has_body else (op,)
    return any(not each.has_body and each.signature.rule.flops for each in ops)


def markable_ops(function: Function, chunks: int) -> list[Op]:
    """The forward products and what follows from them; if those are too few, all forward ops."""
    forward = [op for op in function.ops if op.inputs and op.phase == "forward"]
    following: dict[Op, None] = {}
    for op in forward:
        if has_products(op) or any(x.owner in following for x in op.inputs):
            following[op] = None
    return list(following) if len(following) >= chunks else forward


def mark(ops: Sequence[Op], starts: Sequence[int]) -> None:
    """`starts` has the position of the first op of each chunk but the first."""
    for position, op in enumerate(ops):
        chunk = bisect.bisect_right(starts, position)
        for each in (op, *op.body.walk()) if op.has_body else (op,):
            if each.inputs:
                each.set_attribute("chunk", chunk)


def starts_named(ops: Sequence[Op], names: Sequence[str]) -> list[int]:
    positions = {op.label: position for position, op in enumerate(ops)}
    for name in names:
        if name not in positions:
            raise ParcompError(f"no chunk can begin at {name!r}; {suggest(name, positions)}")
    starts = [positions[name] for name in names]
    if any(a >= b for a, b in itertools.pairwise([0, *starts])):
        raise ParcompError("its cuts must follow the order of the forward pass; reorder them")
    return starts


def candidate_starts(ops: Sequence[Op], chunks: int) -> list[int]:
    """Between blocks if there are enough, or else between products, or else anywhere."""
    positions: dict[object, int] = {op: position for position, op in enumerate(ops)}
    changes = [0] * (len(ops) + 1)
    for position, op in enumerate(ops):
        for result in op.results:
            last = max((positions.get(use.operation, 0) for use in result.uses), default=0)
            if last > position:
                changes[position + 1] += spec_of(result).nbytes
                changes[last + 1] -= spec_of(result).nbytes
    live = list(itertools.accumulate(changes))
    products = [position for position, op in enumerate(ops) if has_products(op)]
    for starts in (block_starts(live, products), narrowest_points(live, products)):
        if len(starts) + 1 >= chunks:
            break
    else:
        starts = list(range(1, len(ops)))
    return starts[:: max(len(starts) // max(_MOST_CANDIDATES, chunks), 1)]


def even_borders(seconds: np.ndarray, chunks: int) -> list[int]:
    """The segments at which the chunks after the first begin, by dynamic programming."""
    sums = np.concatenate([[0], np.cumsum(seconds / (seconds.sum() or 1) * chunks)])
    cost = np.abs(sums[None, :] - sums[:, None]) ** _BOTTLENECK_POWER
    cost[np.tril_indices(len(sums))] = np.inf  # From a row's segment up to a column's.
    best, choices = cost[0], []
    for _ in range(chunks - 1):
        totals = best[:, None] + cost
        choices.append(totals.argmin(0))
        best = totals.min(0)
    borders = [len(seconds)]
    for choice in reversed(choices):
        borders.append(int(choice[borders[-1]]))
    return borders[:0:-1]


def even_starts(
    function: Function, ops: Sequence[Op], chunks: int, seconds_of: Callable[[Op], float]
) -> list[int]:
    """A chunk's time includes its backward pass. This leaves other marks on `ops`."""
    candidates = candidate_starts(ops, chunks)
    mark(ops, candidates)
    seconds = np.zeros(len(candidates) + 1)
    for op, segment in Chunks(function).of_op.items():
        if op.phase != "update":
            seconds[segment] += seconds_of(op)
    return [candidates[segment - 1] for segment in even_borders(seconds, chunks)]
