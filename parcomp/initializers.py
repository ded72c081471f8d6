"""Recipes for a tensor's first value, of which a device can make just its own piece.

A random element is a hash of the seed, the tensor's name and the element's global index. So the
pieces put together are the same bits under every layout and device count.
"""

from __future__ import annotations

import hashlib
import math
import numbers
import operator
import re
from abc import ABC, abstractmethod
from dataclasses import astuple, dataclass, fields
from typing import Any

import numpy as np

from parcomp.errors import ParcompError, suggest
from parcomp.sharding.layout import Layout
from parcomp.sharding.spec import FLOATS, INTEGERS, Spec, numpy_dtype

__all__ = [
    "Constant",
    "He",
    "Initializer",
    "Normal",
    "Ones",
    "Uniform",
    "Xavier",
    "Zeros",
    "parse",
]

_CHUNK = 1 << 13
"""Elements hashed at a time, so that the temporaries stay in cache."""


@dataclass(frozen=True)
class Initializer(ABC):
    """`str` gives the text that the IR keeps in `nn.init`, and `parse` reads it back."""

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            self._require(isinstance(value, numbers.Real), f"{field.name} must be a number")
            plain = int(value) if isinstance(value, numbers.Integral) else float(value)
            object.__setattr__(self, field.name, plain)

    def __str__(self) -> str:
        name, values = type(self).__name__.lower(), astuple(self)
        return f"{name}({', '.join(map(repr, values))})" if values else name

    def _require(self, condition: object, message: str) -> None:
        if not condition:
            raise ParcompError(f"initialiser {self}: {message}")

    @abstractmethod
    def check(self, spec: Spec) -> None:
        """Raises if this cannot fill such a tensor."""

    @abstractmethod
    def _fill(self, out: np.ndarray, spec: Spec, indices: list[np.ndarray], key: int) -> None:
        """Writes into `out` the elements at the outer product of the global `indices`."""

    def piece(
        self, spec: Spec, layout: Layout, rank: int, seed: int = 0, name: str = ""
    ) -> np.ndarray:
        """What device `rank` holds of the tensor, padded with zeros where the split is uneven."""
        self.check(spec)
        indices = layout.indices(spec.shape, rank)
        piece = np.zeros(layout.local_shape(spec.shape), numpy_dtype(spec.dtype))
        window: Any = (*(slice(len(index)) for index in indices), ...)
        self._fill(piece[window], spec, indices, _key(seed, name))
        return piece

    def whole(self, spec: Spec, seed: int = 0, name: str = "") -> np.ndarray:
        """The tensor as one device makes it."""
        return self.piece(spec, Layout.whole(spec.ndim), 0, seed, name)


@dataclass(frozen=True)
class Zeros(Initializer):
    def check(self, spec: Spec) -> None:
        """Every dtype has a zero."""

    def _fill(self, out: np.ndarray, spec: Spec, indices: list[np.ndarray], key: int) -> None:
        """Pieces start as zeros, and untouched pages cost nothing."""


@dataclass(frozen=True)
class Ones(Initializer):
    def check(self, spec: Spec) -> None:
        """Every dtype has a one."""

    def _fill(self, out: np.ndarray, spec: Spec, indices: list[np.ndarray], key: int) -> None:
        out[...] = 1


@dataclass(frozen=True)
class Constant(Initializer):
    value: float

    def check(self, spec: Spec) -> None:
        if spec.dtype not in FLOATS:
            low, high = _limits(spec)
            fits = low <= self.value <= high and self.value == int(self.value)
            self._require(fits, f"{spec} cannot hold it; use an integer from {low} to {high}")

    def _fill(self, out: np.ndarray, spec: Spec, indices: list[np.ndarray], key: int) -> None:
        out[...] = float(self.value) if spec.dtype in FLOATS else int(self.value)


@dataclass(frozen=True)
class _Random(Initializer):
    def __post_init__(self) -> None:
        super().__post_init__()
        self._require(all(map(math.isfinite, astuple(self))), "use finite numbers")

    def check(self, spec: Spec) -> None:
        self._require(spec.dtype in FLOATS, f"cannot fill {spec}; use a float type")

    @abstractmethod
    def _quantile(self, unit: np.ndarray, spec: Spec) -> np.ndarray:
        """The distribution's inverse CDF, of numbers strictly between 0 and 1."""

    def _fill(self, out: np.ndarray, spec: Spec, indices: list[np.ndarray], key: int) -> None:
        if not out.size:
            return
        # An element's row-major index is the start of its row plus its column.
        rows = np.zeros(1, np.int64)
        *outer, columns = indices or [rows]
        for index, size in zip(outer, spec.shape[1:]):
            rows = np.add.outer(rows, index).ravel()
            rows *= size
        # A padded piece has no flat view.
        dense = out if out.flags.c_contiguous else np.empty(out.shape, out.dtype)
        table = dense.reshape(len(rows), len(columns))
        height = max(_CHUNK // len(columns), 1)
        for top in range(0, len(rows), height):
            for left in range(0, len(columns), _CHUNK):
                down, across = slice(top, top + height), slice(left, left + _CHUNK)
                counters = np.add.outer(rows[down], columns[across]).view(np.uint64)
                table[down, across] = self._quantile(_unit_hash(counters, key), spec)
        if dense is not out:
            out[...] = dense


@dataclass(frozen=True)
class Uniform(_Random):
    """Between `low` and `high`. An integer tensor never holds `high` itself."""

    low: float = 0.0
    high: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require(self.low <= self.high, "low is above high; swap them")

    def check(self, spec: Spec) -> None:
        if spec.dtype not in FLOATS:
            low, high = _limits(spec)
            fits = low <= self.low < self.high <= high + 1
            self._require(fits, f"cannot fill {spec}; use a range within {low} to {high + 1}")

    def _quantile(self, unit: np.ndarray, spec: Spec) -> np.ndarray:
        values = unit * float(self.high - self.low) + float(self.low)
        if spec.dtype in FLOATS:
            return values
        return np.floor(np.minimum(values, math.nextafter(self.high, -math.inf)))


@dataclass(frozen=True)
class Normal(_Random):
    mean: float = 0.0
    std: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require(self.std >= 0, "std is negative; use 0 or more")

    def _quantile(self, unit: np.ndarray, spec: Spec) -> np.ndarray:
        return _gaussian(unit) * self.std + self.mean


@dataclass(frozen=True)
class Xavier(_Random):
    """Uniform with variance `2 gain**2 / (fan_in + fan_out)`, for a weight `[out, in, ...]`."""

    gain: float = 1.0

    def _quantile(self, unit: np.ndarray, spec: Spec) -> np.ndarray:
        outputs, inputs, *window = (*spec.shape, 1, 1)
        bound = self.gain * math.sqrt(6 / ((outputs + inputs) * math.prod(window)))
        return (2 * unit - 1) * bound


@dataclass(frozen=True)
class He(_Random):
    """Normal with variance `2 / ((1 + slope**2) fan_in)`, for a ReLU that leaks by `slope`.

    The fan-in is the product of all dims but `out_dim`: 0 for a weight `[out, in, ...]`, and -1
    for one used as `x @ w`.
    """

    slope: float = 0.0
    out_dim: int = 0

    def check(self, spec: Spec) -> None:
        super().check(spec)
        exists = isinstance(self.out_dim, int) and -spec.ndim <= self.out_dim < spec.ndim
        self._require(exists, f"{spec} has no dim {self.out_dim}; give an out_dim that it has")

    def _quantile(self, unit: np.ndarray, spec: Spec) -> np.ndarray:
        fan_in = spec.size // spec.shape[self.out_dim]
        return _gaussian(unit) * (math.sqrt(2 / fan_in) / math.hypot(1, self.slope))


_KINDS = {k.__name__.lower(): k for k in (Zeros, Ones, Constant, Uniform, Normal, Xavier, He)}


def parse(text: str) -> Initializer:
    """The initialiser that prints as `text`, such as `zeros` or `normal(0.0, 0.02)`."""
    match = re.fullmatch(r"\s*(\w+)\s*(?:\(([^()]*)\)\s*)?", text)
    if not match:
        raise ParcompError(f"cannot read the initialiser {text!r}; write it as normal(0.0, 0.02)")
    name, listed = match[1], (match[2] or "").strip()
    if name not in _KINDS:
        raise ParcompError(f"there is no initialiser {name!r}; {suggest(name, _KINDS)}")
    try:
        return _KINDS[name](*map(_number, listed.split(",") if listed else ()))
    except (TypeError, ValueError):
        wanted = ", ".join(field.name for field in fields(_KINDS[name]))
        fix = f"write {name}({wanted}) with numbers" if wanted else f"write just {name}"
        raise ParcompError(f"cannot read the initialiser {text!r}; {fix}") from None


def _number(text: str) -> Any:
    return int(text) if re.fullmatch(r"\s*[-+]?\d{1,20}\s*", text) else float(text)


def _limits(spec: Spec) -> tuple[int, int]:
    if spec.dtype not in INTEGERS:
        return 0, 1
    limits = np.iinfo(numpy_dtype(spec.dtype))
    return int(limits.min), int(limits.max)


def _key(seed: int, name: str) -> int:
    text = f"{operator.index(seed)}:{name}".encode(errors="surrogatepass")
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little")


def _unit_hash(counters: np.ndarray, key: int) -> np.ndarray:
    """Output number `counter` of SplitMix64 seeded with `key`, strictly between 0 and 1."""
    bits = counters * np.uint64(0x9E3779B97F4A7C15)
    bits += np.uint64(key)
    for shift, multiplier in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        bits ^= bits >> np.uint64(shift)
        bits *= np.uint64(multiplier)
    bits ^= bits >> np.uint64(31)
    return ((bits >> np.uint64(12)).view(np.int64) + 0.5) * 2.0**-52


def _gaussian(unit: np.ndarray) -> np.ndarray:
    # A scalar loop. NumPy's vector log and cos do not promise the same bits in every lane.
    from scipy.special import ndtri

    return ndtri(unit)
