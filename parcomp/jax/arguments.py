"""The arguments of one call: which are static, and what tracing may know of the others."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable
from typing import Any

import jax
from jax._src.config import trace_context
from jax.sharding import NamedSharding

from parcomp.errors import ParcompError


def _listed(value: Any) -> list[Any]:
    return [] if value is None else [value] if isinstance(value, int | str) else list(value)


def static_arguments(fn: Callable[..., Any], jit_options: dict[str, Any]) -> set[int | str]:
    """Positions and names. As in `jax.jit`, one kind that is given alone implies the other."""
    numbers, names = (_listed(jit_options.get(f"static_arg{kind}")) for kind in ("nums", "names"))
    static = {*numbers, *names}
    if bool(numbers) != bool(names):
        for i, parameter in enumerate(inspect.signature(fn).parameters.values()):
            if parameter.kind is parameter.POSITIONAL_OR_KEYWORD and {i, parameter.name} & static:
                static |= {i, parameter.name}
    return static


def _abstract(leaf: Any) -> tuple[Any, ...]:
    try:
        aval = leaf if isinstance(leaf, jax.ShapeDtypeStruct) else jax.typeof(leaf)
    except TypeError:
        message = f"an argument holds a {type(leaf).__name__}, which is no array"
        raise ParcompError(f"{message}; list it in static_argnums") from None
    return (
        aval.shape,
        aval.dtype,
        aval.weak_type,
        _binding_sharding(leaf, aval),
        isinstance(leaf, jax.Ref),
    )


def _binding_sharding(leaf: Any, aval: Any) -> Any:
    """Where an array happens to be is no pin, unless that is a part of its type."""
    sharding = (
        aval.sharding if isinstance(leaf, jax.core.Tracer) else getattr(leaf, "sharding", None)
    )
    is_explicit = isinstance(sharding, NamedSharding) and sharding.mesh.explicit_axes
    is_on_host = "host" in (getattr(sharding, "memory_kind", None) or "")
    return sharding if is_explicit or is_on_host else None


def _traced_as(leaf: Any) -> Any:
    shape, dtype, weak_type, sharding, is_ref = _abstract(leaf)
    if is_ref:
        return leaf
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding, weak_type=weak_type)


class Call:
    """Calls with an equal `key` have one trace, and those of one `family` differ only in types."""

    def __init__(self, static: set[int | str], args: tuple, kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs = args, kwargs
        self._static = {
            k % len(args) if isinstance(k, int) and -len(args) <= k < 0 else k for k in static
        }
        dynamic = [x for i, x in enumerate(args) if i not in self._static]
        self.leaves, tree = jax.tree.flatten(
            (dynamic, {k: x for k, x in kwargs.items() if k not in self._static})
        )
        passed = (*enumerate(args), *kwargs.items())
        try:
            fixed = frozenset((k, type(x), x) for k, x in passed if k in self._static)
        except TypeError as error:
            raise ParcompError(f"a static argument has an {error}; use a tuple") from None
        self.family: Hashable = tree, fixed
        # The context is what `jax.jit` keys its own traces on: the settings, and the current mesh.
        self.key: Hashable = self.family, tuple(map(_abstract, self.leaves)), trace_context()

    def mapped(self, change: Callable[[Any], Any]) -> tuple[list[Any], dict[str, Any]]:
        """The positional and the keyword arguments, with each leaf that is not static changed."""

        def changed(key: int | str, argument: Any) -> Any:
            return argument if key in self._static else jax.tree.map(change, argument)

        args = [changed(i, x) for i, x in enumerate(self.args)]
        return args, {key: changed(key, x) for key, x in self.kwargs.items()}

    def traced_by(self, jitted: Any) -> Any:
        args, kwargs = self.mapped(_traced_as)
        return jitted.trace(*args, **kwargs)
