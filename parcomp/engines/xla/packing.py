"""Between JAX's arrays of the types that parcomp lacks, and the parts that it holds them as."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from parcomp.sharding.spec import DTYPE_NAMED

_BYTE = 8


def _bits_type(dtype: Any) -> Any:
    bits = jnp.finfo(dtype).bits
    return np.uint8 if bits == _BYTE else jnp.dtype(f"uint{bits}")


def split(x: Any) -> list[Array]:
    if x.dtype.name in DTYPE_NAMED:
        return [x]
    if jnp.issubdtype(x.dtype, np.complexfloating):
        return [lax.real(x), lax.imag(x)]
    if jnp.issubdtype(x.dtype, np.floating):
        x = lax.bitcast_convert_type(x, _bits_type(x.dtype))
    is_signed = jnp.issubdtype(x.dtype, np.signedinteger)
    return [lax.convert_element_type(x, np.int8 if is_signed else np.uint8)]


def joined(parts: Sequence[Array], dtype: Any) -> Array:
    """Undoes `split`."""
    if len(parts) == 2:
        return lax.complex(*parts)
    if dtype.name in DTYPE_NAMED:
        return parts[0]
    if jnp.issubdtype(dtype, np.floating):
        return lax.bitcast_convert_type(parts[0].astype(_bits_type(dtype)), dtype)
    return lax.convert_element_type(parts[0], dtype)
