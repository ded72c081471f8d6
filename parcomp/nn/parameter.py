"""Parameters that are born sharded: nothing is allocated until a device asks for its piece."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from parcomp import initializers
from parcomp.errors import ParcompError
from parcomp.initializers import Initializer
from parcomp.ir.attributes import Value
from parcomp.ir.function import Argument
from parcomp.ir.op import require
from parcomp.nn.recording import Recording, blaming_user, user_error
from parcomp.nn.tensor import Operand, checked_spec, layout_for
from parcomp.sharding.layout import Layout, coordinate, count, with_coordinate
from parcomp.sharding.shards import cut, trimmed
from parcomp.sharding.spec import Dims, numpy_dtype


class ParameterTypeError(ParcompError, TypeError):
    pass


class ParameterShapeError(ParcompError, ValueError):
    pass


class Parameter(Operand):
    """A tensor that outlives a step: a weight or, if not `trainable`, a buffer.

    It goes by `name` if it has one, and else by its attribute path in the traced model.
    """

    def __init__(
        self,
        shape: int | Sequence[int],
        init: Initializer | str = "zeros",
        dtype: Any = "f32",
        *,
        trainable: bool = True,
        name: str | None = None,
    ) -> None:
        self.spec = checked_spec(shape, dtype)
        self.init = self._checked(init)
        self.trainable, self.name = trainable, name
        self.layout: Layout | None = None
        """How its pieces are cut, once it is initialised."""
        self._pin: Layout | None = None
        self._stream = 0, ""
        """The seed and the name from which it draws."""
        self._pieces: dict[Dims, np.ndarray] = {}
        """By their coordinates, so that copies share memory. `init` gives those not here."""

    def __repr__(self) -> str:
        return f"Parameter({list(self.shape)}, {self.init}, {self.dtype})"

    def _checked(self, init: Any) -> Initializer:
        with blaming_user():
            init = initializers.parse(init) if isinstance(init, str) else init
            fix = "give values with .initialize().assign(array)"
            require(isinstance(init, Initializer), f"init must be an initialiser; {fix}")
            init.check(self.spec)
        return init

    def value_in(self, recording: Recording) -> Value:
        if self not in recording.parameters:
            unnamed = f"parameter_{len(recording.parameters)}"
            name = self.name or recording.paths.get(id(self)) or unnamed
            role = "parameter" if self.trainable else "buffer"
            argument = Argument(name, role, str(self.init), pin=self._pin)
            recording.parameters[self] = recording.argument(self.spec, argument)
        return recording.parameters[self]

    def shard(self, counts: Sequence[int]) -> Self:
        """Pins how it is stored: one count for each dim, with copies on spare devices."""
        self._pin = layout_for(counts, self.spec)
        return self

    def initialize(self, seed: int = 0, layout: Layout | None = None, name: str = "") -> Self:
        """Fixes its values, which depend on the seed and its name only. Once is all that counts.

        A step does this for its parameters, with their layouts and attribute paths.
        """
        if self.layout is None:
            self.layout = layout or self._pin or Layout.whole(self.ndim)
            self._stream = seed, self.name or name
        return self

    def _live_layout(self, doing: str) -> Layout:
        if self.layout is None:
            fix = "call .initialize() or nn.parallelize first"
            raise user_error(f"cannot {doing} an uninitialised {self}; {fix}", ParameterTypeError)
        return self.layout

    def piece(self, rank: int) -> np.ndarray:
        """A copy of the slice that device `rank` holds. No other slice is made for it."""
        layout = self._live_layout("read")
        return trimmed(self._padded(layout, rank), layout, self.shape, rank).copy()

    def _padded(self, layout: Layout, rank: int) -> np.ndarray:
        where = _coordinates(layout, rank)
        if where not in self._pieces:
            self._pieces[where] = self.init.piece(self.spec, layout, rank, *self._stream)
        return self._pieces[where]

    def numpy(self) -> np.ndarray:
        """A copy of the whole tensor."""
        layout = self._live_layout("read")
        whole = np.empty(self.shape, numpy_dtype(self.dtype))
        for rank in _holders(layout):
            piece = trimmed(self._padded(layout, rank), layout, self.shape, rank)
            whole[np.ix_(*layout.indices(self.shape, rank))] = piece
        return whole

    def assign(self, value: np.ndarray | Initializer, *, slice_of: int | None = None) -> Self:
        """Takes an initialiser, a whole array, or the slice of the device `slice_of`."""
        layout = self._live_layout("assign to")
        if isinstance(value, Initializer):
            if slice_of is not None:
                raise user_error("an initialiser fills all slices; drop slice_of")
            self.init, self._pieces = self._checked(value), {}
            return self
        array, dtype = np.asarray(value), numpy_dtype(self.dtype)
        if array.dtype != dtype:
            message = f"cannot assign {array.dtype} to {self}; cast it to {dtype}"
            raise user_error(message, ParameterTypeError)
        if slice_of is None:
            _check_shape(array, self.shape, "reshape it, or say slice_of=RANK if it is a slice")
            self._pieces = {
                _coordinates(layout, r): cut(array, layout, r) for r in _holders(layout)
            }
        else:
            piece = np.zeros(layout.local_shape(self.shape), dtype)
            window = trimmed(piece, layout, self.shape, slice_of)
            _check_shape(array, window.shape, f"give the slice of device {slice_of}")
            window[...] = array
            self._pieces[_coordinates(layout, slice_of)] = piece
        return self

    def pieces(self, layout: Layout, devices: int) -> list[np.ndarray]:
        """Each device's padded piece under `layout`, as an engine takes them."""
        if not self._pieces:
            self.layout = layout
        if layout == self.layout:
            return [self._padded(layout, rank) for rank in range(devices)]
        whole = self.numpy()
        recut = {_coordinates(layout, r): cut(whole, layout, r) for r in _holders(layout)}
        return [recut[_coordinates(layout, rank)] for rank in range(devices)]

    def store(self, layout: Layout, pieces: Sequence[np.ndarray]) -> None:
        """Keeps an engine's result as it is."""
        self.layout = layout
        self._pieces = {_coordinates(layout, r): pieces[r] for r in _holders(layout)}


def _check_shape(array: np.ndarray, wanted: Dims, fix: str) -> None:
    if array.shape != wanted:
        message = f"cannot assign the shape {list(array.shape)} to {list(wanted)}; {fix}"
        raise user_error(message, ParameterShapeError)


def _coordinates(layout: Layout, rank: int) -> Dims:
    return tuple(coordinate(rank, axes) for axes in layout.dims)


def _holders(layout: Layout) -> list[int]:
    """The lowest rank that holds each different piece."""
    return [with_coordinate(0, layout.axes, piece) for piece in range(count(layout.axes))]
