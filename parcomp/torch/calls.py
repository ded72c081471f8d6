"""The arguments of a call, with only the kind of each tensor."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from parcomp.errors import ParcompError
from parcomp.torch.skeleton import Skeleton, taken_apart

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Like(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype

    def __repr__(self) -> str:
        return f"{self.dtype} {list(self.shape)}"


class Call(NamedTuple):
    """All about a call that a trace depends on, but for the state of the model."""

    skeleton: Skeleton
    tensors: tuple[Like, ...]
    requires_grad: tuple[bool, ...]
    grad_enabled: bool
    autocast: torch.dtype | None

    @staticmethod
    def of(
        arguments: Arguments, device: torch.device, declared: Container[str] = ()
    ) -> tuple[Call, list[Tensor]]:
        """It gives the tensors too, and raises a `ParcompError` if no program could take them.

        The order of keywords counts, since `**kwargs` shows it, but for those that are `declared`.
        """
        args, kwargs = arguments
        names = sorted(kwargs, key=lambda name: (0, name) if name in declared else (1, ""))
        try:
            ordered = args, {name: kwargs[name] for name in names}
            skeleton, tensors = taken_apart(ordered, by_value=True)
        except Exception as error:
            raise ParcompError(f"an input cannot be copied ({error})") from None
        for x in tensors:
            if (
                type(x) not in (Tensor, torch.nn.Parameter)
                or x.layout != torch.strided
                or x.is_nested
            ):
                raise ParcompError(
                    f"an input is a {type(x).__name__} that is no plain dense tensor"
                )
        grad_enabled, kind = torch.is_grad_enabled(), device.type
        call = Call(
            skeleton,
            tuple(Like(tuple(x.shape), x.dtype) for x in tensors),
            tuple(grad_enabled and x.requires_grad for x in tensors),
            grad_enabled,
            torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None,
        )
        return call, tensors

    @property
    def shared_part(self) -> tuple[Any, ...]:
        """What ranks can compare. Classes and functions print their addresses."""
        return self.skeleton.data, *self[1:]

    def joined(self, count: int) -> Call:
        """That of `count` such calls, joined along dim 0."""
        shapes = ((*(size * count for size in x.shape[:1]), *x.shape[1:]) for x in self.tensors)
        return self._replace(tensors=tuple(Like(s, x.dtype) for s, x in zip(shapes, self.tensors)))

    def names(self, forward: Callable[..., Any]) -> list[str]:
        """For each tensor the name of its parameter, and then its keys, as in `xs_0`."""
        markers = [torch.empty(0, device="meta") for _ in self.tensors]
        args, kwargs = self.skeleton.filled(markers)
        try:
            named = inspect.signature(forward).bind_partial(*args).arguments | kwargs
        except (TypeError, ValueError):
            named = {"args": args} | kwargs
        names = {}
        for path, leaf in pytree.tree_leaves_with_path(dict(named)):
            keys = (str(key).strip(".[]'") for key in path)
            names[id(leaf)] = "_".join(keys)
        return [names.get(id(marker), f"input_{i}") for i, marker in enumerate(markers)]


class Example(NamedTuple):
    """A call that a `ParallelModule` accepts, in a form that says how another differs."""

    tree: pytree.TreeSpec
    leaves: tuple[Any, ...]

    @staticmethod
    def of(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Example:
        leaves, tree = pytree.tree_flatten((tuple(args), dict(sorted(kwargs.items()))))
        if any(isinstance(x, np.ndarray) for x in leaves):
            raise ParcompError("an input is a NumPy array; convert it with torch.from_numpy")
        likes = (Like(tuple(x.shape), x.dtype) if isinstance(x, Tensor) else x for x in leaves)
        return Example(tree, tuple(likes))

    def refusal(self, other: Example) -> ParcompError:
        fix = "pass inputs like the example, or add these with also_accept()"
        args, kwargs = numbered = pytree.tree_unflatten(range(len(self.leaves)), self.tree)
        if other.tree != self.tree:
            wanted = f"{len(args)} by position and {list(kwargs)} by name"
            return ParcompError(f"the inputs are not arranged as the example's {wanted}; {fix}")
        path, given, wanted = next(
            (path, other.leaves[i], self.leaves[i])
            for path, i in pytree.tree_leaves_with_path(numbered)
            if other.leaves[i] != self.leaves[i]
        )
        name = pytree.keystr(path[1:])
        return ParcompError(f"input {name} is {given!r}, but the plan is for {wanted!r}; {fix}")
