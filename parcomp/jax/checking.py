"""Compares a parallelized function with `jax.jit` of the same function."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from parcomp.engines.comparison import Tolerance, Verdict, distance
from parcomp.jax.arguments import Call
from parcomp.jax.leaves import as_raw, like_typed
from parcomp.sharding.spec import DTYPE_NAMED

_MOST_RERUNS = 8
"""Rounding has rare large effects, as when it tips a comparison, so one rerun is too few."""
_NOISE_ULPS = 2


def _on_host(leaf: Any) -> np.ndarray:
    raw = as_raw(leaf[...] if isinstance(leaf, jax.Ref) else leaf)
    if isinstance(raw, jax.Array) and not raw.is_fully_addressable:
        return multihost_utils.process_allgather(raw, tiled=True)
    return np.array(raw, jax.typeof(raw).dtype)


def _comparable(leaf: Any) -> np.ndarray:
    array = _on_host(leaf)
    if array.dtype == jax.dtypes.float0:
        return np.zeros(array.shape, bool)
    if np.iscomplexobj(array):
        return np.stack([array.real, array.imag], -1)
    return array if array.dtype.name in DTYPE_NAMED else array.astype(np.float32)


def _outcome(
    function: Callable[..., Any], call: Call, rng: np.random.Generator | None = None
) -> dict[str, np.ndarray]:
    """The results by their paths, and what the call leaves in refs. It runs on copies of the
    arguments, whose floats `rng` moves as rounding might."""

    def copied(leaf: Any) -> Any:
        if not hasattr(leaf, "dtype"):
            return leaf
        array = _on_host(leaf)
        if rng and jnp.issubdtype(array.dtype, np.inexact):
            reach = _NOISE_ULPS * float(jnp.finfo(array.dtype).eps)
            array = np.asarray(array * (1 + rng.uniform(-reach, reach, array.shape)), array.dtype)
        copy = like_typed(array, leaf)  # type: ignore[arg-type]
        if getattr(getattr(leaf, "sharding", None), "memory_kind", "device") != "device" or any(
            jax.typeof(leaf).sharding.spec
        ):
            copy = jax.device_put(copy, leaf.sharding)
        return jax.new_ref(copy) if isinstance(leaf, jax.Ref) else copy

    args, kwargs = call.mapped(copied)
    named = jax.tree.leaves_with_path(function(*args, **kwargs))
    found = {f"result{jax.tree_util.keystr(path)}": leaf for path, leaf in named}
    refs = (leaf for leaf in jax.tree.leaves((args, kwargs)) if isinstance(leaf, jax.Ref))
    found |= {f"ref {number}": ref for number, ref in enumerate(refs)}
    return {name: _comparable(leaf) for name, leaf in found.items()}


def compare(parallel: Callable[..., Any], plain: Any, call: Call, devices: int) -> Verdict:
    """A result may differ by a few times what the last bits of the arguments do to it."""
    expected, found = _outcome(plain, call), _outcome(parallel, call)
    tolerances = {name: Tolerance(array, None) for name, array in expected.items()}
    distances = {name: distance(found[name], array) for name, array in expected.items()}
    errors = (d.max(initial=0) / (tolerances[name].scale or 1) for name, d in distances.items())
    worst = float(max(errors, default=0))
    reruns: Iterator[dict[str, np.ndarray]] = (
        _outcome(plain, call, np.random.default_rng(seed)) for seed in range(_MOST_RERUNS)
    )
    for name, tolerance in tolerances.items():
        while excess := tolerance.excess(distances[name]):
            if (noisy := next(reruns, None)) is None:
                error, allowed = (size / (tolerance.scale or 1) for size in excess)
                message = f"{name} is off by {error:.3g} of its scale, over {allowed:.3g}"
                return Verdict(False, worst, message)
            for each, array in expected.items():
                tolerances[each].add_noise(distance(noisy[each], array))
    if expected and all(array.size and (array != array).all() for array in expected.values()):
        return Verdict(False, worst, "every result is NaN, which proves nothing; give other inputs")
    return Verdict(True, worst, f"{devices} devices agree with jax.jit; largest error {worst:.3g}")
