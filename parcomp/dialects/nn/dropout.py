"""Dropout. Its mask is a hash of a key and the global index, so every plan draws the same one."""

from __future__ import annotations

from functools import reduce
from typing import Any

import numpy as np

from parcomp.dialects.nn.base import Composite, check_same_shape, common_dtype
from parcomp.dialects.nn.elementwise import pointwise
from parcomp.ir.attributes import Value, spec_of
from parcomp.ir.builder import Builder, register
from parcomp.ir.op import require
from parcomp.sharding.rule import RESULT, Factor, Rule
from parcomp.sharding.spec import FLOATS, INTEGERS, Dims, Spec
from parcomp.support.hashing import GOLDEN, HASH_ROUNDS, keep_threshold


def hashed(b: Builder, bits: Value, word: Value) -> Value:
    """`bits` with one more ui32 mixed in."""
    bits = b.add(bits, b.mul(b.add(word, 1), GOLDEN))
    for shift, multiplier in HASH_ROUNDS:
        bits = b.bit_xor(bits, b.shift_right(bits, shift))
        bits = b.mul(bits, multiplier) if multiplier > 1 else bits
    return bits


def hashed_array(bits: Any, word: Any) -> Any:
    """`hashed` on arrays of NumPy or JAX. It wraps around, of which NumPy warns for scalars."""
    bits = bits + (word.astype(np.uint32) + np.uint32(1)) * np.uint32(GOLDEN)
    for shift, multiplier in HASH_ROUNDS:
        bits = (bits ^ (bits >> shift)) * np.uint32(multiplier)
    return bits


def random_bits(b: Builder, shape: Dims, key: Value, salt: int, dims: int | None = None) -> Value:
    """A ui32 for each element of `shape`, or for each index of its first `dims`."""
    indices = (b.positions(shape, d, "ui32") for d in range(len(shape))[:dims])
    bits = b.scalar(0, "ui32")
    for word in (b.to(key, "ui32"), b.scalar(salt % 2**32, "ui32"), *indices):
        bits = hashed(b, bits, word)
    return bits


def _random_array(shape: Dims, key: np.ndarray, salt: int) -> np.ndarray:
    words = np.atleast_1d(key, salt % 2**32, *np.indices(shape, sparse=True))
    return reduce(hashed_array, words, np.zeros(1, np.uint32)).reshape(shape)


def _check_key(key: Spec) -> None:
    check_same_shape("key", key.shape, ())
    common_dtype(key, among=INTEGERS)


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
        _check_key(key)
        return pointwise([x, key], common_dtype(x, among=FLOATS))

    @staticmethod
    def evaluate(x: np.ndarray, key: np.ndarray, *, rate: float, salt: int) -> np.ndarray:
        kept = _random_array(x.shape, key, salt) >= keep_threshold(rate)
        return np.where(kept, x * (1 / (1 - rate)), 0)

    @staticmethod
    def decompose(b: Builder, x: Value, key: Value, *, rate: float, salt: int) -> Value:
        bits = random_bits(b, spec_of(x).shape, key, salt)
        kept = b.compare(bits, keep_threshold(rate), test="ge")
        return b.select(kept, b.mul(x, 1 / (1 - rate)), 0)

    @staticmethod
    def updates(b: Builder, x: Value, key: Value, **attrs: Any) -> dict[int, Value]:
        return {1: b.add(key, 1)}


@register
class DropoutSeedsOp(Composite):
    """The hash of `dropout` for each row, before the last dim is mixed in.

    Attention finishes it for each key. The last dim of `shape` is 1.
    """

    name = "nn.dropout_seeds"

    @staticmethod
    def rule(key: Spec, *, shape: Dims, salt: int = 0) -> Rule:
        _check_key(key)
        is_column = len(shape) > 1 and shape[-1] == 1 and min(shape) >= 0
        require(is_column, f"the shape {list(shape)} must have 2 or more dims, and end in 1")
        return Rule([[]], [Factor(size) for size in shape], "ui32")

    @classmethod
    def strategy_slots(cls, operands: int) -> Dims:
        return (RESULT,)

    @staticmethod
    def evaluate(key: np.ndarray, *, shape: Dims, salt: int) -> np.ndarray:
        return _random_array(shape[:-1], key, salt)[..., None]

    @staticmethod
    def decompose(b: Builder, key: Value, *, shape: Dims, salt: int) -> Value:
        return random_bits(b, shape, key, salt, dims=len(shape) - 1)

    @staticmethod
    def updates(b: Builder, key: Value, **attrs: Any) -> dict[int, Value]:
        return {0: b.add(key, 1)}
