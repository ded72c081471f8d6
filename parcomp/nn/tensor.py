"""Symbolic tensors. Their operators append ops to the trace in progress."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NoReturn, Self

import numpy as np
from xdsl.ir import BlockArgument

from parcomp.ir.attributes import Value, convert, spec_of
from parcomp.ir.builder import KINDS
from parcomp.ir.op import Op, require
from parcomp.nn.recording import Recording, blaming_user, current, user_error, user_location
from parcomp.sharding.layout import Layout, grid
from parcomp.sharding.spec import BOOL, DTYPE_NAMED, FLOATS, Dims, DType, Spec

_NAME_DIMS = ("dim", "dims", "axes", "perm")
"""Attributes in which -1 means the last dim."""


def apply(kind: str, *operands: Any, **attrs: Any) -> Any:
    """Records the op `nn.<kind>` on tensors, parameters, NumPy arrays and numbers.

    It gives a tensor, or a tuple if the op has several results.
    """
    recording = current()
    recording.b.location = user_location()
    dtypes = [x.dtype for x in operands if isinstance(x, Operand) and x.dtype != BOOL]
    values = [_value(recording, x, dtypes[-1] if dtypes else "f32") for x in operands]
    if "dtype" in attrs:
        attrs["dtype"] = dtype_named(attrs["dtype"])
    if values and isinstance(values[0], Value) and "shape" not in attrs:
        for key in attrs.keys() & _NAME_DIMS:
            attrs[key] = _from_start(key, attrs[key], spec_of(values[0]).ndim)
    made = recording.b.op(KINDS[f"nn.{kind}"], *values, **attrs)
    results = made if isinstance(made, tuple) else (made,)
    recording.record(results[0].owner)
    tensors = tuple(Tensor(recording, result) for result in results)
    return tensors if isinstance(made, tuple) else tensors[0]


def _value(recording: Recording, x: Any, beside: DType) -> Value | float:
    if isinstance(x, Operand):
        return x.value_in(recording)
    if isinstance(x, int | float | np.number | np.bool_):
        return x.item() if isinstance(x, np.generic) else x
    if not isinstance(x, np.ndarray):
        type_name = type(x).__name__
        raise user_error(f"an operand is a {type_name}; use a tensor, a NumPy array or a number")
    dtype = dtype_named(x.dtype)
    # NumPy's default widths say nothing of what the user wants.
    if (dtype == "f64" and beside in FLOATS) or (dtype == "i64" and beside not in FLOATS):
        dtype = beside
    return recording.b.full(x.shape, x, dtype)


def _from_start(key: str, dims: Any, ndim: int) -> Any:
    def one(dim: Any) -> Any:
        return dim + ndim if isinstance(dim, int | np.integer) and -ndim <= dim < 0 else dim

    if key == "dim":
        return one(dims)
    return tuple(map(one, dims)) if isinstance(dims, Sequence) else (one(dims),)


def dtype_named(dtype: Any) -> DType:
    """The IR's name for `"f32"`, `"float32"` or `np.float32`."""
    if isinstance(dtype, type | np.dtype):
        dtype = np.dtype(dtype).name
    with blaming_user():
        return convert("dtype", "DType", DTYPE_NAMED.get(str(dtype), dtype))


def checked_spec(shape: Any, dtype: Any) -> Spec:
    with blaming_user():
        dims = convert("shape", "Dims", shape if isinstance(shape, Sequence) else (shape,))
        require(min(dims, default=0) >= 0, f"the shape {list(dims)} is not static; give each size")
    return Spec(dims, dtype_named(dtype))


def layout_for(counts: Any, spec: Spec) -> Layout:
    """The layout that cuts each dim into so many parts."""
    with blaming_user():
        counts = convert("the split of an input or parameter", "Dims", counts)
        valid = len(counts) == spec.ndim and min(counts, default=1) >= 1
        require(
            valid, f"cannot split {spec} as {list(counts)}; give a count of 1 or more for each dim"
        )
    return Layout(grid(counts))


def _operator(kind: str, *, flipped: bool = False, **attrs: str) -> Callable[..., Any]:
    def method(self: Operand, other: Any) -> Tensor:
        return apply(kind, *((other, self) if flipped else (self, other)), **attrs)

    return method


def _reduction(kind: str) -> Callable[..., Tensor]:
    def method(self: Operand, axes: Any = None, keep_dims: bool = False) -> Tensor:
        axes = range(self.ndim) if axes is None else axes
        return apply(kind, self, axes=axes, keep_dims=keep_dims)

    return method


class Operand(ABC):
    """What tensors and parameters share: a spec, and NumPy's operators."""

    spec: Spec
    __array_ufunc__ = None
    __hash__ = object.__hash__

    @abstractmethod
    def value_in(self, recording: Recording) -> Value: ...

    @property
    def shape(self) -> Dims:
        return self.spec.shape

    @property
    def dtype(self) -> DType:
        return self.spec.dtype

    @property
    def ndim(self) -> int:
        return self.spec.ndim

    __add__, __radd__ = _operator("add"), _operator("add", flipped=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", flipped=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", flipped=True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", flipped=True)
    __matmul__, __rmatmul__ = _operator("matmul"), _operator("matmul", flipped=True)
    __floordiv__, __rfloordiv__ = _operator("floor_div"), _operator("floor_div", flipped=True)
    __and__ = __rand__ = _operator("bit_and")
    __or__ = __ror__ = _operator("bit_or")
    __xor__ = __rxor__ = _operator("bit_xor")
    __eq__, __ne__ = _operator("compare", test="eq"), _operator("compare", test="ne")
    __lt__, __le__ = _operator("compare", test="lt"), _operator("compare", test="le")
    __gt__, __ge__ = _operator("compare", test="gt"), _operator("compare", test="ge")
    sum, mean = _reduction("reduce_sum"), _reduction("reduce_mean")
    max, min = _reduction("reduce_max"), _reduction("reduce_min")

    def __truediv__(self, other: Any) -> Tensor:
        return apply("div", self._float(), other)

    def __rtruediv__(self, other: Any) -> Tensor:
        return apply("div", other, self._float())

    def _float(self) -> Self:
        # `nn.div` rounds integers, which nobody expects of `/`.
        if self.dtype not in FLOATS:
            raise user_error(f"/ takes floats, not {self.dtype}; use // or .astype('f32')")
        return self

    def __neg__(self) -> Tensor:
        return apply("neg", self)

    def __abs__(self) -> Tensor:
        return apply("abs", self)

    def __invert__(self) -> Tensor:
        return apply("bit_not", self)

    def astype(self, dtype: Any) -> Tensor:
        return apply("cast", self, dtype=dtype)

    def reshape(self, *shape: Any) -> Tensor:
        """One size may be -1."""
        sizes = list(shape[0] if len(shape) == 1 and isinstance(shape[0], Sequence) else shape)
        if sizes.count(-1) == 1 and (known := -math.prod(sizes)) > 0:
            sizes[sizes.index(-1)] = self.spec.size // known
        return apply("reshape", self, shape=tuple(sizes))

    def transpose(self, *perm: Any) -> Tensor:
        order = perm[0] if len(perm) == 1 and isinstance(perm[0], Sequence) else perm
        return apply("transpose", self, perm=order or range(self.ndim)[::-1])

    @property
    def T(self) -> Tensor:
        return self.transpose()

    def __getitem__(self, index: Any) -> Tensor:
        """NumPy's basic indexing, or a look-up of rows by one integer tensor."""
        if isinstance(index, Operand | np.ndarray):
            return apply("gather", self, index, dims=(0,))
        ranges, shape = _basic_index(self.shape, index if isinstance(index, tuple) else (index,))
        rising = [(r[::-1] if r.step < 0 else r) or range(0) for r in ranges]
        result = apply(
            "slice",
            self,
            start=tuple(r.start for r in rising),
            stop=tuple(r[-1] + 1 if r else 0 for r in rising),
            step=tuple(r.step for r in rising),
        )
        if falling := tuple(dim for dim, r in enumerate(ranges) if r.step < 0):
            result = apply("reverse", result, dims=falling)
        return result if result.shape == shape else result.reshape(shape)

    def __iter__(self) -> Iterator[Tensor]:
        if not self.ndim:
            raise user_error("cannot iterate over a scalar; use it as it is")
        return (self[i] for i in range(self.shape[0]))

    def _has_no_value(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise user_error(
            "a traced tensor has no value; use nn.select in place of `if`, parcomp.nn in place "
            "of NumPy, and .numpy() to read a parameter"
        )

    __bool__ = __float__ = __int__ = __array__ = _has_no_value


def _basic_index(shape: Dims, entries: tuple[Any, ...]) -> tuple[list[range], Dims]:
    """The elements taken from each dim, and the result's shape."""
    spare = len(shape) - sum(entry is not None and entry is not ... for entry in entries)
    ellipses = [i for i, entry in enumerate(entries) if entry is ...] or [len(entries)]
    if spare < 0 or len(ellipses) > 1:
        raise user_error(f"too many indices for the shape {list(shape)}; remove some")
    ranges: list[range] = []
    result = []
    for entry in (*entries[: ellipses[0]], *[slice(None)] * spare, *entries[ellipses[0] + 1 :]):
        if entry is None:
            result.append(1)
            continue
        size = shape[len(ranges)]
        try:
            taken = range(size)[entry]
        except (IndexError, TypeError, ValueError):
            message = f"cannot index a dim of size {size} with {entry!r}; use a slice or an index"
            raise user_error(f"{message} within it, or nn.gather") from None
        if isinstance(taken, range):
            result.append(len(taken))
        ranges.append(taken if isinstance(taken, range) else range(taken, taken + 1))
    return ranges, tuple(result)


class Tensor(Operand):
    """An input or an op's result while a function is traced. It has a spec and no values."""

    def __init__(self, recording: Recording, value: Value) -> None:
        self._recording, self._value, self.spec = recording, value, spec_of(value)

    def __repr__(self) -> str:
        return f"Tensor({list(self.shape)}, {self.dtype})"

    def value_in(self, recording: Recording) -> Value:
        if recording is not self._recording:
            raise user_error("this tensor is left over from another trace; pass it as an input")
        return self._value

    def shard(self, strategy: Sequence[Any]) -> Self:
        """Pins the op that made this tensor, as in `(x @ w).shard([[8, 1], [1, 1]])`.

        An input takes one count for each dim, as in `x.shard([4, 2])`, and then arrives so.
        """
        value = self.value_in(current())
        if isinstance(value, BlockArgument):
            arguments, layout = self._recording.arguments, layout_for(strategy, self.spec)
            arguments[value.index] = replace(arguments[value.index], pin=layout)
        else:
            assert isinstance(value.owner, Op)
            pin(value.owner, strategy)
        return self


def pin(op: Op, strategy: Any) -> None:
    with blaming_user():
        require(op.inputs, f"{op.name} has no operands to split; shard the op that uses it")
        op.set_attribute("strategy", convert("a strategy", "Strategy", strategy))
