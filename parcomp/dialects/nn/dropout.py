"""Dropout. Its mask is a hash of a key and the global index, so every plan draws the same one."""

from __future__ import annotations

from typing import Any

import numpy as np

from parcomp.dialects.nn.base import Composite, check_same_shape, common_dtype
from parcomp.dialects.nn.elementwise import pointwise
from parcomp.ir.attributes import Value, spec_of
from parcomp.ir.builder import Builder, register
from parcomp.ir.op import require
from parcomp.sharding.rule import Rule
from parcomp.sharding.spec import FLOATS, INTEGERS, Dims, Spec

# The rounds of MurmurHash3's finaliser: a right shift to mix in, then a multiplier.
_ROUNDS = ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1))
_GOLDEN = 0x9E3779B9


def _threshold(rate: float) -> int:
    return min(int(rate * 2**32), 2**32 - 1)


def random_bits(b: Builder, shape: Dims, key: Value, salt: int) -> Value:
    """A ui32 for each element of `shape`."""
    indices = (b.positions(shape, d, "ui32") for d in range(len(shape)))
    bits = b.scalar(0, "ui32")
    for word in (b.to(key, "ui32"), b.scalar(salt % 2**32, "ui32"), *indices):
        bits = b.add(bits, b.mul(b.add(word, 1), _GOLDEN))
        for shift, multiplier in _ROUNDS:
            bits = b.bit_xor(bits, b.shift_right(bits, shift))
            bits = b.mul(bits, multiplier) if multiplier > 1 else bits
    return bits


@register
class DropoutOp(Composite):
    """Zeroes a share `rate` of the elements, and scales the rest to keep the mean.

    The mask depends on the integer scalar `key`, which a training step advances by one, and on
    `salt`, which tells apart the ops that share a key.
    """

    name = "nn.dropout"

    @staticmethod
    def rule(x: Spec, key: Spec, *, rate: float, salt: int = 0) -> Rule:
        require(0 <= rate < 1, f"rate must be at least 0 and below 1, not {rate}")
        check_same_shape("key", key.shape, ())
        common_dtype(key, among=INTEGERS)
        return pointwise([x, key], common_dtype(x, among=FLOATS))

    @staticmethod
    def evaluate(x: np.ndarray, key: np.ndarray, *, rate: float, salt: int) -> np.ndarray:
        bits = np.zeros(1, np.uint32)
        # The hash wraps around on purpose, of which NumPy warns for scalars but not for arrays.
        for word in np.atleast_1d(key, salt % 2**32, *np.indices(x.shape, sparse=True)):
            bits = bits + (word.astype(np.uint32) + np.uint32(1)) * np.uint32(_GOLDEN)
            for shift, multiplier in _ROUNDS:
                bits = (bits ^ (bits >> shift)) * np.uint32(multiplier)
        return np.where(bits.reshape(x.shape) >= _threshold(rate), x * (1 / (1 - rate)), 0)

    @staticmethod
    def decompose(b: Builder, x: Value, key: Value, *, rate: float, salt: int) -> Value:
        bits = random_bits(b, spec_of(x).shape, key, salt)
        return b.select(b.compare(bits, _threshold(rate), test="ge"), b.mul(x, 1 / (1 - rate)), 0)

    @staticmethod
    def updates(b: Builder, x: Value, key: Value, **attrs: Any) -> dict[int, Value]:
        return {1: b.add(key, 1)}
