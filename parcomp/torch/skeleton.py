"""Any nest of Python objects, taken apart into its tensors and the rest.

Pickle does the walking, so dataclasses, model outputs and key-value caches need no rules.
"""

from __future__ import annotations

import io
import pickle
import types
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import SymBool, SymFloat, SymInt, Tensor, nn

SYMBOLS = (SymBool, SymFloat, SymInt)
_KEPT_AS_THEY_ARE = (type, types.FunctionType, types.ModuleType, nn.Module, *SYMBOLS)


class TensorStandIn:
    """The base of what counts as a tensor here."""


class Skeleton(NamedTuple):
    data: bytes
    kept: tuple[Any, ...]
    """The classes, functions and modules in it, which are never copied."""

    def filled(self, tensors: Sequence[Any]) -> Any:
        """A new copy of the nest, with these in the places of its tensors."""
        return _Joiner(self, tensors).load()


class _Splitter(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: list[Any] = []
        self.kept: list[Any] = []

    def persistent_id(self, x: Any) -> int | None:
        if isinstance(x, Tensor | TensorStandIn):
            self.tensors.append(x)
            return len(self.tensors) - 1
        if isinstance(x, _KEPT_AS_THEY_ARE):
            self.kept.append(x)
            return -len(self.kept)
        return None


class _Joiner(pickle.Unpickler):
    def __init__(self, skeleton: Skeleton, tensors: Sequence[Any]) -> None:
        super().__init__(io.BytesIO(skeleton.data))
        self._kept, self._tensors = skeleton.kept, tensors

    def persistent_load(self, number: int) -> Any:
        return self._tensors[number] if number >= 0 else self._kept[-number - 1]


def taken_apart(nest: Any, by_value: bool = False) -> tuple[Skeleton, list[Tensor]]:
    """A tensor is listed once for each place that it has.

    With `by_value`, equal nests give equal skeletons, whichever of their parts are one object.
    """
    splitter = _Splitter(file := io.BytesIO())
    splitter.fast = by_value
    splitter.dump(nest)
    return Skeleton(file.getvalue(), tuple(splitter.kept)), splitter.tensors
