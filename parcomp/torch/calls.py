"""The calls that a parallel module accepts: those that are like an example."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from parcomp.errors import ParcompError


class _Like(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype

    def __repr__(self) -> str:
        return f"{self.dtype} {list(self.shape)}"


class Call(NamedTuple):
    """The arguments of a call, with only the shape and dtype of each tensor."""

    tree: pytree.TreeSpec
    leaves: tuple[Any, ...]

    @staticmethod
    def of(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
        leaves, tree = pytree.tree_flatten((tuple(args), dict(sorted(kwargs.items()))))
        if any(isinstance(x, np.ndarray) for x in leaves):
            raise ParcompError("an input is a NumPy array; convert it with torch.from_numpy")
        likes = (_Like(tuple(x.shape), x.dtype) if isinstance(x, Tensor) else x for x in leaves)
        return Call(tree, tuple(likes))

    def example(self, batches: int) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Meta tensors for `batches` such calls joined along dim 0."""

        def stand_in(like: _Like) -> Tensor:
            shape = [size * batches for size in like.shape[:1]] + list(like.shape[1:])
            return torch.empty(shape, dtype=like.dtype, device="meta")

        leaves = [stand_in(x) if isinstance(x, _Like) else x for x in self.leaves]
        return pytree.tree_unflatten(leaves, self.tree)

    def refusal(self, other: Call) -> ParcompError:
        fix = "pass inputs like the example, or add these with also_accept()"
        if other.tree != self.tree:
            args, kwargs = self.example(1)
            wanted = f"{len(args)} by position and {list(kwargs)} by name"
            return ParcompError(f"the inputs are not arranged as the example's {wanted}; {fix}")
        paths, _ = pytree.tree_flatten_with_path(self.example(1))
        path, given, wanted = next(
            (path, given, wanted)
            for (path, _), given, wanted in zip(paths, other.leaves, self.leaves)
            if given != wanted
        )
        name = pytree.keystr(path[1:])
        return ParcompError(f"input {name} is {given!r}, but the plan is for {wanted!r}; {fix}")
