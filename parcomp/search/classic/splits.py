"""The splits that the classic model offers an op: a count for each factor, laid out as a grid."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable
from typing import NamedTuple

from parcomp.analysis.strategies import splits
from parcomp.api.options import Options
from parcomp.dialects.nn.contractions import MatmulOp
from parcomp.dialects.nn.convolution import Conv2dOp
from parcomp.dialects.nn.normalization import BatchNormOp, SoftmaxCrossEntropyOp
from parcomp.dialects.nn.views import FlattenOp
from parcomp.dialects.nn.windows import MaxPoolOp
from parcomp.ir.op import Signature
from parcomp.sharding.layout import grid
from parcomp.sharding.rule import Placement
from parcomp.sharding.spec import Dims

# The model's table of ops, which docs/classic-model.md gives. Any other op takes any split.
_BATCH_ONLY = (Conv2dOp, BatchNormOp, MaxPoolOp, FlattenOp, SoftmaxCrossEntropyOp)
_ON_ALL_DEVICES = {"nn.matmul", "nn.conv2d"}
_ON_ALL_DEVICES_OR_REPLICATED = {
    "nn.add",
    "nn.batch_norm",
    "nn.cast",
    "nn.div",
    "nn.exp",
    "nn.flatten",
    "nn.floor_div",
    "nn.l2_loss",
    "nn.log",
    "nn.max_pool",
    "nn.mul",
    "nn.one_hot",
    "nn.prelu",
    "nn.reduce_max",
    "nn.reduce_mean",
    "nn.reduce_sum",
    "nn.relu",
    "nn.softmax_cross_entropy",
    "nn.squeeze",
    "nn.sub",
    "nn.transpose",
}

_MATRIX_FACTORS = 3
"""The last factors of a matmul are i, k and j. Those before them are batch dims."""


class Offered(NamedTuple):
    placements: list[Placement]
    """In the order that breaks ties: the batch split first, and then by rising counts."""
    passed_filters: bool
    """False if the filters left nothing, so that every legal split is offered."""


def offered_splits(signature: Signature, options: Options, devices: int) -> Offered:
    sizes = _splittable_sizes(signature)
    every = sorted(splits(sizes, devices), key=lambda counts: counts[:1] != (devices,))
    kept = every
    if options.fully_use_devices:
        kept = [counts for counts in kept if _uses_devices_fully(signature, counts, devices)]
    if options.tensor_slice_align and issubclass(signature.kind, MatmulOp):
        multiple = options.tensor_slice_align_size
        kept = [counts for counts in kept if _is_aligned(sizes, counts, multiple)]
    placements = _legal(signature, kept, devices)
    if placements:
        return Offered(placements, passed_filters=True)
    return Offered(_legal(signature, every, devices), passed_filters=False)


def batch_split(signature: Signature, devices: int, batch_sizes: Collection[int]) -> Placement:
    """All devices on the first factor if they divide it or it is a batch, or else no split."""
    rule, sizes = signature.rule, _splittable_sizes(signature)
    if not sizes:
        return rule.replicated
    first, *others = sizes
    if first % devices == 0 or (first > 1 and first in batch_sizes):
        placement = Placement(grid([devices, *[1] * len(others)]))
        if rule.allows(placement, devices):
            return placement
    return rule.replicated


def _splittable_sizes(signature: Signature) -> list[int]:
    """The size of each factor, or 1 where the model never splits it."""
    sizes = [factor.size for factor in signature.rule.factors]
    if not issubclass(signature.kind, _BATCH_ONLY):
        return sizes
    # A batch of one may have no factor, and then the first is another dim's.
    has_batch = signature.operands[0].shape[0] > 1
    return [size if has_batch and factor == 0 else 1 for factor, size in enumerate(sizes)]


def _uses_devices_fully(signature: Signature, counts: Dims, devices: int) -> bool:
    if signature.kind.name in _ON_ALL_DEVICES:
        return math.prod(counts) == devices
    if signature.kind.name in _ON_ALL_DEVICES_OR_REPLICATED:
        return math.prod(counts) in (devices, 1)
    return True


def _is_aligned(sizes: list[int], counts: Dims, multiple: int) -> bool:
    matrix = zip(sizes[-_MATRIX_FACTORS:], counts[-_MATRIX_FACTORS:])
    return all(size // shards % multiple == 0 for size, shards in matrix)


def _legal(signature: Signature, all_counts: Iterable[Dims], devices: int) -> list[Placement]:
    placements = (Placement(grid(counts)) for counts in all_counts)
    return [placement for placement in placements if signature.rule.allows(placement, devices)]
