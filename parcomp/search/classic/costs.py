"""The classic cost model: bytes of work and of communication on a flat set of devices.

docs/classic-model.md states it. Costs are whole thousandths, so that comparisons are exact.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from parcomp.analysis.graph import Graph
from parcomp.analysis.strategies import splits
from parcomp.api.options import Options
from parcomp.dialects.nn.contractions import MatmulOp
from parcomp.dialects.nn.convolution import Conv2dOp
from parcomp.dialects.nn.normalization import BatchNormOp, SoftmaxCrossEntropyOp
from parcomp.dialects.nn.views import FlattenOp
from parcomp.dialects.nn.windows import MaxPoolOp
from parcomp.ir.op import Signature
from parcomp.sharding.layout import (
    Axes,
    Axis,
    Layout,
    as_set,
    count,
    grid,
    group,
    is_even,
    is_strided,
    merged,
    shard_bytes,
)
from parcomp.sharding.rule import RESULT, Placement
from parcomp.sharding.spec import Dims, Spec

UNIT = 1000
_MAX_COST = 1e17
_GATHER_WEIGHT = 0.7
"""A calibration against the reference plans, not a measurement."""

# Where the model's table of ops is narrower than the op's own rule.
_BATCH_ONLY = (Conv2dOp, BatchNormOp, MaxPoolOp, FlattenOp, SoftmaxCrossEntropyOp)
_NEVER_REPLICATED = (MatmulOp, Conv2dOp)
_ALIGNED = (MatmulOp,)
_TABLE = {
    f"nn.{kind}"
    for kind in [
        "matmul",
        "relu",
        "exp",
        "log",
        "cast",
        "add",
        "sub",
        "mul",
        "div",
        "floor_div",
        "prelu",
        "transpose",
        "reduce_sum",
        "reduce_mean",
        "reduce_max",
        "squeeze",
        "l2_loss",
        "one_hot",
        "softmax_cross_entropy",
        "conv2d",
        "batch_norm",
        "max_pool",
        "flatten",
    ]
}


def in_table(signature: Signature) -> bool:
    """Whether the model's filters speak of this op. Any other takes any split of its rule."""
    return signature.kind.name in _TABLE


def _open_sizes(signature: Signature) -> list[int]:
    """The size of each factor, or 1 where the model keeps it whole."""
    sizes = [factor.size for factor in signature.rule.factors]
    if not issubclass(signature.kind, _BATCH_ONLY):
        return sizes
    # A batch of one may have no factor, and then the first is another dim's.
    return [n if f == 0 and signature.operands[0].shape[0] > 1 else 1 for f, n in enumerate(sizes)]


def batch_split(signature: Signature, devices: int, batches: Collection[int]) -> Placement:
    """All devices on the first factor if they divide it or it is a batch, or else no split."""
    rule, sizes = signature.rule, _open_sizes(signature)
    if sizes and (sizes[0] % devices == 0 or (sizes[0] > 1 and sizes[0] in batches)):
        placement = Placement(grid([devices, *[1] * (len(rule.factors) - 1)]))
        if rule.allows(placement, devices):
            return placement
    return rule.replicated


def candidates(
    signature: Signature, options: Options, devices: int
) -> tuple[list[Placement], bool]:
    """The placements that the search may take, by rank; and whether the filters left any."""
    rule, sizes = signature.rule, _open_sizes(signature)
    every = sorted(splits(sizes, devices), key=lambda counts: counts[:1] != (devices,))

    def passes(counts: Dims) -> bool:
        allowed = (devices,) if issubclass(signature.kind, _NEVER_REPLICATED) else (devices, 1)
        if options.fully_use_devices and in_table(signature) and math.prod(counts) not in allowed:
            return False
        shards = (size // n for size, n in zip(sizes[-3:], counts[-3:]))
        aligned = options.tensor_slice_align and issubclass(signature.kind, _ALIGNED)
        return not aligned or all(n % options.tensor_slice_align_size == 0 for n in shards)

    def legal(options: Sequence[Dims]) -> list[Placement]:
        placements = (Placement(grid(counts)) for counts in options)
        return [placement for placement in placements if rule.allows(placement, devices)]

    filtered = legal([counts for counts in every if passes(counts)])
    return filtered or legal(every), bool(filtered)


def work(signature: Signature, layouts: tuple[Layout, ...]) -> tuple[int, int]:
    """An op's work, and the part of it that is its partial result."""
    partial = shard_bytes(signature.spec, layouts[RESULT]) if layouts[RESULT].partial else 0
    return sum(map(shard_bytes, signature.operands, layouts)) + partial, partial


def _refined(size: Any, options: Options) -> Any:
    small = np.where(size > 0, options.comm_const, 0)
    return np.where(size > options.comm_threshold, size + options.comm_bias, small)


def _rounded(cost: np.ndarray) -> np.ndarray:
    return np.rint(np.minimum(cost * UNIT, _MAX_COST)).astype(np.int64)


def op_costs(
    signature: Signature,
    placements: Sequence[Placement],
    trained: Sequence[int],
    options: Options,
    devices: int,
) -> np.ndarray:
    """`trained` lists the slots that hold trainable parameters."""
    rows = []
    for layouts in map(signature.rule.layouts, placements):
        copied = (slot for slot in trained if count(layouts[slot].axes) < devices)
        gradient = sum(shard_bytes(signature.operands[slot], layouts[slot]) for slot in copied)
        rows.append((*work(signature, layouts), gradient))
    total, partial, gradients = np.array(rows, float).T
    traffic = _refined(partial, options) + options.gamma * gradients
    return _rounded(options.alpha * total + options.beta * traffic)


def _surplus(size: int, fine: Axes, coarse: Axes) -> Axes | None:
    """The digits by which `fine` cuts the shards of `coarse` further, if that is all it does."""
    if not coarse or fine == coarse:
        return fine[len(coarse) :]
    if len(fine) < len(coarse) or not is_even(size, fine) or is_strided(fine) != is_strided(coarse):
        return None
    ours, theirs = fine[len(coarse) - 1], coarse[-1]
    rest = Axis(ours.size // theirs.size, ours.stride)
    head = merged((*coarse, rest))
    return merged((rest, *fine[len(coarse) :])) if head == fine[: len(coarse)] else None


def _inside(shape: Dims, fine: Sequence[Layout], coarse: Sequence[Layout]) -> np.ndarray:
    """For each dim and each pair, whether every shard under `fine` lies within `coarse`'s."""
    table = np.ones((len(shape), len(fine), len(coarse)), np.int8)
    for d, size in enumerate(shape):
        rows: dict[Axes, int] = {}
        columns: dict[Axes, int] = {}
        across = [rows.setdefault(layout.dims[d], len(rows)) for layout in fine]
        down = [columns.setdefault(layout.dims[d], len(columns)) for layout in coarse]
        # 0: not inside, 1: strictly inside, 2: the same.
        kinds = [[(_surplus(size, a, b) is not None) + (a == b) for b in columns] for a in rows]
        table[d] = np.array(kinds)[np.ix_(across, down)]
    return table


def edge_costs(
    spec: Spec, sources: Sequence[Layout], targets: Sequence[Layout], options: Options
) -> tuple[np.ndarray, np.ndarray]:
    """The cost of each change of layout, and which of them are none."""
    a = np.array([shard_bytes(spec, layout) for layout in sources], float)[:, None]
    b = np.array([shard_bytes(spec, layout) for layout in targets], float)[None, :]
    growing = _inside(spec.shape, sources, targets)
    same, gathers = (growing == 2).all(0), (growing > 0).all(0)
    slices = (_inside(spec.shape, targets, sources) > 0).all(0).T
    repacked = gathers & (growing[1:] == 1).any(0)
    exchanged = 2 * _refined(2 * np.maximum(a, b), options)
    gathered = _refined(_GATHER_WEIGHT * b, options) + _refined(_GATHER_WEIGHT * a, options)
    traffic = np.where(slices, 0, np.where(gathers, gathered, exchanged))
    cost = options.alpha * (a + 2 * b * repacked) + options.beta * traffic
    return _rounded(np.where(same, 0, cost)), same


class Priced(NamedTuple):
    """A forward collective as the classic model prices it. The lowering may do better.

    An `all_reduce` follows `op`. An `all_gather` or `all_to_all` comes before its `operand`.
    """

    kind: str
    op: str
    operand: int | None
    reduce: str | None
    axes: Axes

    def group(self, rank: int) -> Dims:
        return group(rank, self.axes)


def priced_collectives(graph: Graph) -> list[Priced]:
    found = []
    for node in graph.computed:
        *needed, result = graph.layouts(node)
        for slot, (operand, target) in enumerate(zip(graph.operands[node], needed)):
            shape, source = graph.spec(operand).shape, graph.layouts(operand)[RESULT]
            if None not in list(map(_surplus, shape, target.dims, source.dims)):
                continue
            surplus = list(map(_surplus, shape, source.dims, target.dims))
            kind = "all_to_all" if None in surplus else "all_gather"
            axes = source.axes if None in surplus else [a for s in surplus for a in s or ()]
            found.append(Priced(kind, graph.name(node), slot, None, as_set(axes)))
        if result.partial:
            found.append(
                Priced("all_reduce", graph.name(node), None, result.reduce, result.partial)
            )
    return found


def resident(graph: Graph) -> list[bool]:
    """What the model's memory counts: used parameters, and all that depends on trained ones."""
    roles = [argument.role for argument in graph.arguments]
    counted = graph.descendants(n for n, role in enumerate(roles) if role == "parameter")
    for node, role in enumerate(roles):
        counted[node] = role in ("parameter", "buffer", "state") and bool(graph.uses[node])
    return counted


def resident_bytes(graph: Graph) -> int:
    nodes = (node for node, counted in enumerate(resident(graph)) if counted)
    return sum(shard_bytes(graph.spec(node), graph.layouts(node)[RESULT]) for node in nodes)
