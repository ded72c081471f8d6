"""The leaves of pytrees as tensors. A typed random key is stored and sent as its raw words."""

from __future__ import annotations

from typing import Any

import jax

from parcomp.errors import ParcompError
from parcomp.sharding.spec import DTYPE_NAMED, Spec


def _is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def as_raw(leaf: Any) -> Any:
    return jax.random.key_data(leaf) if _is_key(leaf) else leaf


def like_typed(raw: jax.Array, like: Any) -> jax.Array:
    """Undoes `as_raw`."""
    return jax.random.wrap_key_data(raw, dtype=like.dtype) if _is_key(like) else raw


def spec_of_leaf(leaf: Any, name: str, canonical: bool = False) -> Spec:
    """`canonical` narrows 64-bit types as JAX does."""
    if canonical or _is_key(leaf):
        leaf = jax.eval_shape(as_raw, leaf)
    if leaf.dtype.name not in DTYPE_NAMED:
        raise ParcompError(f"{name} has the dtype {leaf.dtype}, which parcomp lacks; cast it")
    return Spec(tuple(leaf.shape), DTYPE_NAMED[leaf.dtype.name])
