"""The constants of dropout's hash, which the engines' attention computes too."""

from __future__ import annotations

HASH_ROUNDS = ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1))
"""The rounds of MurmurHash3's finaliser: a right shift to mix in, then a multiplier."""
GOLDEN = 0x9E3779B9


def keep_threshold(rate: float) -> int:
    """An element is kept if its random bits are at least this."""
    return min(int(rate * 2**32), 2**32 - 1)
