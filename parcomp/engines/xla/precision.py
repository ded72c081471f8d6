"""The `precision` of a product, as `jax.lax` takes it."""

from __future__ import annotations

from typing import Any

import numpy as np
from jax import lax

from parcomp.errors import ParcompError
from parcomp.sharding.foreign import foreign
from parcomp.sharding.spec import DTYPES, numpy_dtype


def lax_precision(text: str) -> Any:
    """None leaves it to `jax.default_matmul_precision`."""
    if " " in text:
        return _algorithm(text)
    sides = tuple(lax.Precision(side) for side in text.split(",") if side)
    return sides * 2 if len(sides) == 1 else sides or None


def _algorithm(text: str) -> Any:
    left, right, total, *counts, imprecise = text.split()
    lefts, rights, passes = map(int, counts)
    preset = f"{left}_{right}_{total}".upper() + (f"_X{passes}" if passes > 1 else "")
    if (lefts, rights, imprecise) == (
        1,
        1,
        "false",
    ) and preset in lax.DotAlgorithmPreset.__members__:
        return lax.DotAlgorithmPreset[preset]
    types = _dtype(left), _dtype(right), _dtype(total)
    return lax.DotAlgorithm(*types, lefts, rights, passes, imprecise == "true")


def _dtype(name: str) -> np.dtype[Any]:
    if name in DTYPES:
        return numpy_dtype(name)
    if (held := foreign(name)) is None:
        raise ParcompError(f"a dot algorithm names the type {name}, which JAX lacks; fix it")
    return held.numpy
