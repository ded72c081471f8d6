"""The classic cost model: bytes of work and of communication on a flat set of devices.

docs/classic-model.md states it. Costs are whole thousandths, so that comparisons are exact.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from parcomp.analysis.graph import Graph
from parcomp.api.options import Options
from parcomp.ir.op import Signature
from parcomp.search.classic.candidates import Candidates
from parcomp.sharding.layout import (
    Axes,
    Axis,
    Layout,
    count,
    is_even,
    is_strided,
    merged,
    shard_bytes,
)
from parcomp.sharding.spec import Dims, Spec

UNIT = 1000
"""The solver's integer units in one unit of cost."""
_MAX_COST = 1e17
"""A tenth of the solver's `FORBIDDEN`, so that no cost is taken for a broken constraint."""
_GATHER_WEIGHT = 0.7
"""A calibration against the reference plans, not a measurement."""


def _partial_bytes(signature: Signature, layouts: tuple[Layout, ...]) -> int:
    """The shards of the results that must be all-reduced."""
    results = zip(signature.specs, reversed(layouts))
    return sum(shard_bytes(spec, layout) for spec, layout in results if layout.partial)


def op_work(signature: Signature, layouts: tuple[Layout, ...]) -> int:
    """The shards of an op's operands, and those of its results that must be all-reduced."""
    return sum(map(shard_bytes, signature.operands, layouts)) + _partial_bytes(signature, layouts)


def trained_slots(graph: Graph, node: int) -> tuple[int, ...]:
    """The slots in which an op reads a trainable parameter."""
    return tuple(
        slot
        for slot, operand in enumerate(graph.operands[node])
        if operand < graph.first_op and graph.arguments[operand].role == "parameter"
    )


def op_costs(
    candidates: Candidates, trained: Sequence[int], options: Options, devices: int
) -> np.ndarray:
    """The cost of an op under each candidate. `trained` is its `trained_slots`."""
    signature, operands = candidates.signature, candidates.signature.operands
    work, partial, gradients = [], [], []
    for layouts in zip(*candidates.layouts):
        work.append(op_work(signature, layouts))
        partial.append(_partial_bytes(signature, layouts))
        # The gradient of a parameter that has replicas must be all-reduced.
        replicated = [slot for slot in trained if count(layouts[slot].axes) < devices]
        gradients.append(sum(shard_bytes(operands[slot], layouts[slot]) for slot in replicated))
    communication = _with_latency(np.array(partial, float), options)
    communication += options.gamma * np.array(gradients, float)
    return _in_units(options.alpha * np.array(work, float) + options.beta * communication)


class EdgeCosts(NamedTuple):
    """Tables with a row for each source layout and a column for each target layout."""

    costs: np.ndarray
    unchanged: np.ndarray
    """Whether the two layouts have the same shards, so that nothing moves."""


def edge_costs(
    spec: Spec, sources: Sequence[Layout], targets: Sequence[Layout], options: Options
) -> EdgeCosts:
    """A change of layout is a local slice, an all-gather, or else an all-to-all."""
    before = np.array([shard_bytes(spec, layout) for layout in sources], float)[:, None]
    after = np.array([shard_bytes(spec, layout) for layout in targets], float)[None, :]
    source_in_target = _containment(spec.shape, sources, targets)
    unchanged = (source_in_target == _EQUAL).all(axis=0)
    is_gather = (source_in_target != _APART).all(axis=0)
    is_slice = (_containment(spec.shape, targets, sources) != _APART).all(axis=0).T

    # Each collective is paid for twice: once forward, and once for the gradient.
    gather = _with_latency(_GATHER_WEIGHT * after, options)
    gather = gather + _with_latency(_GATHER_WEIGHT * before, options)
    all_to_all = 2 * _with_latency(2 * np.maximum(before, after), options)
    communication = np.where(is_slice, 0, np.where(is_gather, gather, all_to_all))

    # A gather joins along dim 0. For any other dim, its result is split and joined once more.
    is_repacked = is_gather & (source_in_target[1:] == _INSIDE).any(axis=0)
    work = before + np.where(is_repacked, 2 * after, 0)
    costs = options.alpha * work + options.beta * communication
    return EdgeCosts(_in_units(np.where(unchanged, 0, costs)), unchanged)


def extra_axes(size: int, fine: Axes, coarse: Axes) -> Axes | None:
    """The axes by which `fine` cuts a dim's shards under `coarse` further.

    None if that is not all it does, so that some fine shard lies outside its coarse one.
    """
    if not coarse or fine == coarse:
        return fine[len(coarse) :]
    if len(fine) < len(coarse) or not is_even(size, fine) or is_strided(fine) != is_strided(coarse):
        return None
    # The first extra axis may have been merged into the last one that the two share.
    shared, later = fine[: len(coarse)], fine[len(coarse) :]
    merged_in = Axis(shared[-1].size // coarse[-1].size, shared[-1].stride)
    if merged((*coarse, merged_in)) != shared:
        return None
    return merged((merged_in, *later))


_APART, _INSIDE, _EQUAL = range(3)
"""How a device's shard of a dim under one layout lies to its shard under another."""


def _dim_containment(size: int, inner: Axes, outer: Axes) -> int:
    if inner == outer:
        return _EQUAL
    return _APART if extra_axes(size, inner, outer) is None else _INSIDE


def _containment(shape: Dims, inner: Sequence[Layout], outer: Sequence[Layout]) -> np.ndarray:
    """`_dim_containment` for each dim, each layout of `inner` and each layout of `outer`."""
    table = np.empty((len(shape), len(inner), len(outer)), np.int8)
    for dim, size in enumerate(shape):
        # Many layouts agree on a dim, so only the distinct pairs are compared.
        rows: dict[Axes, int] = {}
        columns: dict[Axes, int] = {}
        row_of = [rows.setdefault(layout.dims[dim], len(rows)) for layout in inner]
        column_of = [columns.setdefault(layout.dims[dim], len(columns)) for layout in outer]
        distinct = [[_dim_containment(size, row, column) for column in columns] for row in rows]
        table[dim] = np.array(distinct)[np.ix_(row_of, column_of)]
    return table


def _with_latency(message_bytes: np.ndarray, options: Options) -> np.ndarray:
    """The manual's `refine`: a small message costs a constant, and a large one a bias more."""
    small = np.where(message_bytes > 0, options.comm_const, 0)
    is_large = message_bytes > options.comm_threshold
    return np.where(is_large, message_bytes + options.comm_bias, small)


def _in_units(costs: np.ndarray) -> np.ndarray:
    return np.rint(np.minimum(costs * UNIT, _MAX_COST)).astype(np.int64)
