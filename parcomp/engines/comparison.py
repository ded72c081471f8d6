"""Holding the shards that devices computed against the single-device result."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from parcomp.dialects.nn.reductions import reduced
from parcomp.sharding.layout import Layout, group
from parcomp.sharding.shards import trimmed
from parcomp.sharding.spec import dtype_of

TOLERANCES = {"f64": 1e-9, "f32": 1e-4, "f16": 1e-2, "bf16": 5e-2}
"""As a share of the result's scale. Integers and booleans must be equal."""


class Verdict(NamedTuple):
    """`max_error` is the largest difference as a share of its result's scale."""

    ok: bool
    max_error: float
    message: str


def scale_of(array: np.ndarray) -> float:
    """The largest finite magnitude."""
    magnitudes = np.abs(array.astype(np.float64))
    return float(magnitudes.max(initial=0, where=np.isfinite(magnitudes)))


def _difference(found: np.ndarray, wanted: np.ndarray) -> float:
    unequal = (found != wanted) & ~((found != found) & (wanted != wanted))
    if not unequal.any():
        return 0.0
    gaps = np.abs(found[unequal].astype(np.float64) - wanted[unequal].astype(np.float64))
    # Large integers that differ can still be equal as floats.
    return max(float(np.nan_to_num(gaps, nan=math.inf, posinf=math.inf).max()), math.ulp(0))


def error_of(
    shards: Sequence[np.ndarray], layout: Layout, wanted: np.ndarray, least_scale: float = 0
) -> float:
    """The worst error on any device, copies included, once a pending reduction is done."""
    worst = 0.0
    with np.errstate(all="ignore"):
        for rank, shard in enumerate(shards):
            if layout.partial:
                parts = np.stack([shards[other] for other in group(rank, layout.partial)])
                shard = reduced(parts, layout.reduce, (0,))
            part = np.asarray(wanted[np.ix_(*layout.indices(wanted.shape, rank))])
            worst = max(worst, _difference(trimmed(shard, layout, wanted.shape, rank), part))
    return worst and max(worst / (max(scale_of(wanted), least_scale) or 1), math.ulp(0))


def tolerance_of(array: np.ndarray, coarsest: float = 0) -> float:
    """A float is only as exact as the `coarsest` float that it was computed from."""
    return max(TOLERANCES[dtype_of(array)], coarsest) if dtype_of(array) in TOLERANCES else 0
