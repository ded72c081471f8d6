"""Holding the shards that devices computed against the single-device result."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from parcomp.dialects.nn.reductions import reduced
from parcomp.engines.rounding import EPSILON, scale_of, to_f64
from parcomp.sharding.layout import Layout, group
from parcomp.sharding.shards import trimmed
from parcomp.sharding.spec import FLOATS, dtype_of

NOISE_MULTIPLE = 4
"""How much further off a right result may be than the furthest of the reruns with noise."""

FLOOR_ULPS = 2
"""An error far below one ulp can still tip a result's last rounding, or the last two."""

FLOOR_SHARES = {"f64": 1e-9, "f32": 1e-4, "f16": 1e-4, "bf16": 1e-4}
"""Of a result's change. Kernels accumulate in f32 or f64, and in an order of their own."""


class Verdict(NamedTuple):
    """`max_error` is the largest difference as a share of its result's scale."""

    ok: bool
    max_error: float
    message: str


def distance(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """For each element: 0 if equal or both NaN, and infinite if only one of them is finite."""
    with np.errstate(all="ignore"):
        same = (actual == expected) | ((actual != actual) & (expected != expected))
        gaps = np.abs(actual.astype(np.float64) - expected.astype(np.float64))
    if dtype_of(expected) not in FLOATS:
        gaps = np.maximum(gaps, 1)  # Large integers that differ can be equal as floats.
    return np.where(same, 0, np.where(np.isnan(gaps), math.inf, gaps))


def worst_distance(
    shards: Sequence[np.ndarray], layout: Layout, expected: np.ndarray
) -> np.ndarray:
    """For each element, its worst copy on any device, once a pending reduction is done."""
    worst = np.zeros(expected.shape)
    for rank, shard in enumerate(shards):
        if layout.partial:
            parts = np.stack([shards[other] for other in group(rank, layout.partial)])
            with np.errstate(all="ignore"):
                shard = reduced(parts, layout.reduce, (0,))
        window = np.ix_(*layout.indices(expected.shape, rank)) if any(layout.dims) else ...
        actual = trimmed(shard, layout, expected.shape, rank)
        worst[window] = np.maximum(worst[window], distance(actual, np.asarray(expected[window])))
    return worst


class Tolerance:
    """How far rounding can move one result. It grows with each sample of noise.

    It bounds the largest error, which shows a fault in a few elements, and the errors' 2-norm,
    which shows a fault of under an ulp in many, such as a lost update of bf16 weights.
    `before` is the argument that the result updates, if there is one.
    """

    def __init__(self, expected: np.ndarray, before: np.ndarray | None) -> None:
        self.expected, self.scale = expected, scale_of(expected)
        self.change = self.scale
        if before is not None:
            with np.errstate(all="ignore"):
                self.change = scale_of(np.asarray(to_f64(expected) - to_f64(before)))
        dtype = dtype_of(expected)
        self._ulps = FLOOR_ULPS * EPSILON.get(dtype, 0) * self.scale
        self._share = FLOOR_SHARES.get(dtype, 0) * min(self.change, self.scale)
        self._largest_noise = self._noise_norm = 0.0
        self._stays_finite: np.ndarray = np.ones((), bool)

    def add_noise(self, distances: np.ndarray) -> None:
        """Takes in how far rounding alone moved each element in one run."""
        is_finite = np.isfinite(distances)
        if not is_finite.all():
            self._stays_finite = self._stays_finite & is_finite
        largest, norm = _sizes(np.where(is_finite, distances, 0))
        self._largest_noise = max(self._largest_noise, largest)
        self._noise_norm = max(self._noise_norm, norm)

    @property
    def largest(self) -> float:
        return NOISE_MULTIPLE * self._largest_noise + self._share + self._ulps

    @property
    def norm(self) -> float:
        spread = self._share * math.sqrt(self.expected.size)
        return NOISE_MULTIPLE * self._noise_norm + spread + self._ulps

    @property
    def hides_the_change(self) -> bool:
        """Whether a result that was left at zero, or at its old value, might pass."""
        return 0 < self.change <= NOISE_MULTIPLE * self._largest_noise

    def excess(self, distances: np.ndarray) -> tuple[float, float] | None:
        """An error that rounding cannot explain and its bound, both for one element."""
        largest, norm = _sizes(np.where(self._stays_finite, distances, 0))
        if largest > self.largest:
            return largest, self.largest
        if norm > self.norm:
            root = math.sqrt(distances.size)
            return norm / root, self.norm / root
        return None


def _sizes(distances: np.ndarray) -> tuple[float, float]:
    """The largest distance and the 2-norm, which is scaled so that no square overflows."""
    largest = float(distances.max(initial=0))
    if largest in (0, math.inf):
        return largest, largest
    return largest, largest * float(np.linalg.norm(np.ravel(distances / largest)))
