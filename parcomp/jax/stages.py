"""JAX's stages of compiling ahead of time. They speak of the user's pytrees, not of flat leaves."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax

from parcomp.errors import ParcompError
from parcomp.jax.planned import Planned


class Traced:
    """Like `jax.stages.Traced`. Its `jaxpr` is the function's own, for one device."""

    def __init__(self, traced: Any, planned_for: Callable[[str | None], Planned]) -> None:
        self._traced, self._planned_for = traced, planned_for

    def __getattr__(self, name: str) -> Any:
        return getattr(self._traced, name)

    def lower(self, *, lowering_platforms: Sequence[str] | None = None) -> Lowered:
        if lowering_platforms is not None and len(lowering_platforms) != 1:
            raise ParcompError("a plan is for one platform; lower for each of them in turn")
        return Lowered(self._planned_for(lowering_platforms[0] if lowering_platforms else None))


class _Stage:
    def __init__(self, planned: Planned, flat: Any) -> None:
        self._planned, self._flat = planned, flat
        traced = planned.traced
        self.args_info, self.in_tree, self.out_tree = (
            traced.args_info,
            traced.in_tree,
            traced.out_tree,
        )

    def __getattr__(self, name: str) -> Any:
        return getattr(self._flat, name)

    @property
    def out_info(self) -> Any:
        def placed(leaf: Any, sharding: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

        return jax.tree.map(placed, self._planned.traced.out_info, self._planned.out_shardings)


class Lowered(_Stage):
    """Like `jax.stages.Lowered`."""

    def __init__(self, planned: Planned) -> None:
        super().__init__(planned, planned.lower())

    def compile(self, compiler_options: dict[str, Any] | None = None) -> Compiled:
        self._planned.check_devices()
        return Compiled(self._planned, self._flat.compile(compiler_options))


class Compiled(_Stage):
    """Like `jax.stages.Compiled`. It is called without the static arguments."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        leaves, tree = jax.tree.flatten((args, kwargs))
        if tree != self.in_tree:
            raise ParcompError(f"this was compiled for {self.in_tree}, not {tree}; lower it again")
        return self._planned.run(leaves, self._flat)

    @property
    def input_shardings(self) -> Any:
        return self.in_tree.unflatten(jax.tree.leaves(self._planned.in_shardings))

    @property
    def input_formats(self) -> Any:
        return self._planned.as_call(self._flat.input_formats[0])

    @property
    def output_formats(self) -> Any:
        return self._planned.as_results(self._flat.output_formats)

    @property
    def output_shardings(self) -> Any:
        return self._planned.out_shardings
