"""Ops without operands. They are no part of the search: each use makes the shard it needs."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from parcomp.dialects.nn.base import Site, TensorOp, check_dims, replaced
from parcomp.errors import ParcompError
from parcomp.ir.attributes import Value, convert
from parcomp.ir.builder import Builder, register
from parcomp.ir.op import require
from parcomp.sharding.rule import RESULT, Dim, Factor, Rule
from parcomp.sharding.spec import BOOL, FLOATS, ITEMSIZE, NUMBERS, Dims, DType, numpy_dtype

_MOST_LISTED = 16


def _packed(value: Any, dtype: DType) -> bytes:
    """The elements in row-major order, or just one if all are the same."""
    try:
        if isinstance(value, str):
            data = bytes.fromhex(value.removeprefix("0x"))
        else:
            with np.errstate(all="ignore"):
                array = np.asarray(value, numpy_dtype(dtype))
            exact = dtype in FLOATS or np.array_equal(array, np.asarray(value, object))
            require(exact, f"nn.constant: the value does not fit {dtype}; use a wider dtype")
            data = array.tobytes()
    except (ValueError, TypeError, OverflowError):
        raise ParcompError(f"nn.constant: value must be a number or a list of {dtype}") from None
    first = data[: ITEMSIZE[dtype]]
    return first if data == first * (len(data) // ITEMSIZE[dtype]) else data


@register
class ConstantOp(TensorOp):
    """One `value` for all elements, a list of them in row-major order, or their bytes in hex."""

    name = "nn.constant"

    @classmethod
    def read(cls, attrs: dict[str, Any]) -> dict[str, Any]:
        if "dtype" not in attrs or isinstance(attrs.get("value", b""), bytes):
            return attrs
        return attrs | {"value": _packed(attrs["value"], convert("dtype", "DType", attrs["dtype"]))}

    @classmethod
    def shown(cls, attrs: dict[str, Any]) -> dict[str, Any]:
        dtype = attrs["dtype"]
        array = np.frombuffer(attrs["value"], numpy_dtype(dtype))
        if array.size > _MOST_LISTED or (dtype == "ui64" and array.any()):
            return attrs
        numbers = [float(str(x)) for x in array] if dtype in FLOATS else array.tolist()
        if _packed(numbers, dtype) != attrs["value"]:
            return attrs
        return attrs | {"value": numbers[0] if array.size == 1 else tuple(numbers)}

    @staticmethod
    def rule(*, value: bytes, shape: Dims, dtype: DType) -> Rule:
        given = len(value) / ITEMSIZE[dtype]
        require(given in (1, math.prod(shape)), f"value has {given:g} elements; give 1 or all")
        require(dtype != BOOL or set(value) <= {0, 1}, "a boolean must be 0 or 1")
        require(min(shape, default=0) >= 0, f"the shape {list(shape)} has a negative size")
        return Rule([], [Factor(size) if given == 1 else size for size in shape], dtype)

    @staticmethod
    def evaluate(*, value: bytes, shape: Dims, dtype: DType) -> np.ndarray:
        array = np.frombuffer(value, numpy_dtype(dtype))
        return np.broadcast_to(array[0], shape) if array.size == 1 else array.reshape(shape)


def is_zero(value: Value) -> bool:
    """Whether the value is a constant with no bit set."""
    return isinstance(value.owner, ConstantOp) and not any(value.owner.signature.attrs["value"])


def constant_of(value: Value) -> np.ndarray | None:
    """The elements of a value that an `nn.constant` gives; None for any other value."""
    op = value.owner
    if not isinstance(op, ConstantOp):
        return None
    # The properties are current even in the middle of a pass that changes them.
    attrs: Any = op.properties
    return ConstantOp.evaluate(**{key: attribute.data for key, attribute in attrs.items()})


@register
class IotaOp(TensorOp):
    """Each element is its own index along `dim`."""

    name = "nn.iota"

    @staticmethod
    def rule(*, dim: int, shape: Dims, dtype: DType) -> Rule:
        check_dims("dim", [dim], len(shape))
        require(dtype in NUMBERS, "gives numbers, not booleans")
        require(min(shape) >= 0, f"the shape {list(shape)} has a negative size")
        dims: list[Dim] = [Factor(size, contiguous=d == dim) for d, size in enumerate(shape)]
        return Rule([], dims, dtype)

    @staticmethod
    def evaluate(*, dim: int, shape: Dims, dtype: DType) -> np.ndarray:
        line = np.arange(shape[dim]).reshape(replaced([1] * len(shape), dim, shape[dim]))
        return np.broadcast_to(line, shape)

    @classmethod
    def localize(cls, b: Builder, site: Site, *operands: Value, **attrs: Any) -> Value:
        dim, dtype = attrs["dim"], attrs["dtype"]
        if not site.axes(RESULT, dim):
            return b.iota(dim=dim, shape=site.shape, dtype=dtype)
        exact = "i32" if attrs["shape"][dim] < 1 << 30 else "i64"
        local = b.iota(dim=dim, shape=site.shape, dtype=exact)
        return b.to(b.add(local, site.offset(b, RESULT, dim, exact)), dtype)
