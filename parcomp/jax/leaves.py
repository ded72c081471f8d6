"""The leaves of pytrees as tensors.

A typed random key is stored and sent as its raw words. In a plan, a complex array has a last dim
for its two parts, and an array of 8-bit floats or 4-bit integers consists of bytes.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from parcomp.engines.xla.packing import joined, split
from parcomp.errors import ParcompError
from parcomp.sharding.spec import DTYPE_NAMED, Spec


def is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def as_raw(leaf: Any) -> Any:
    return jax.random.key_data(leaf) if is_key(leaf) else leaf


def like_typed(raw: jax.Array, like: Any) -> jax.Array:
    """Undoes `as_raw`."""
    return jax.random.wrap_key_data(raw, dtype=like.dtype) if is_key(like) else raw


def as_tensor(raw: Any) -> jax.Array:
    """In one of parcomp's dtypes."""
    parts = split(raw)
    return parts[0] if len(parts) == 1 else jnp.stack(parts, -1)


def from_tensor(tensor: jax.Array, like: Any) -> jax.Array:
    """Undoes `as_tensor`."""
    if is_key(like) or like.dtype == jax.dtypes.float0:
        return tensor
    is_pair = tensor.ndim > len(like.shape)
    return joined([tensor[..., 0], tensor[..., 1]] if is_pair else [tensor], like.dtype)


def spec_of_leaf(leaf: Any, name: str, canonical: bool = False) -> Spec:
    """`canonical` narrows 64-bit types as JAX does."""
    if canonical or is_key(leaf):
        leaf = jax.eval_shape(as_raw, leaf)
    if leaf.dtype.name not in DTYPE_NAMED:
        raise ParcompError(f"{name} has the dtype {leaf.dtype}, which parcomp lacks; cast it")
    return Spec(tuple(leaf.shape), DTYPE_NAMED[leaf.dtype.name])
