"""An op's text without the names of its values. Pretty and generic text give the same form."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from parcomp.importers.stablehlo.scanner import Dense, Scanner
from parcomp.ir.op import require
from parcomp.sharding.spec import DTYPES, Spec

_RESULTS = re.compile(r"(?:%(?::\d{1,6})?\s*,?\s*)+=")
_PUNCTUATION = re.compile(r"(?:[%,()\s]|= %)+")
_CONV_DIMS = re.compile(r"\[[\w, ]*\]x\[[\w, ]*\]->\[[\w, ]*\]")
_ALIASES = {"call": "func.call", "return": "func.return"}

_LONGEST_LIST = 1 << 20
"""A splat can stand for a list of any length."""


class Form(NamedTuple):
    """Attributes have the names of the generic syntax."""

    name: str
    attrs: dict[str, Any]
    operands: tuple[Spec, ...] | None
    """None where the pretty syntax leaves the operands' types out."""
    results: tuple[Spec, ...]
    groups: tuple[int, ...]
    """How many results each name on the left stands for."""
    foreign: str | None
    """One of its types that parcomp lacks."""
    regions: tuple[Callable[..., Any], ...] = ()
    """Set when the op runs: each region as a function from nodes to a list of nodes."""
    unchanged: frozenset[int] = frozenset()
    """Set when a `while` runs: the positions of the values that its body only hands on."""

    @property
    def spec(self) -> Spec:
        return self.results[0]

    def ints(self, key: str) -> tuple[Any, ...]:
        """A list attribute, or a list of pairs; empty if it is absent."""
        value = self.attrs.get(key, ())
        if not isinstance(value, Dense):
            return tuple(value)
        short = math.prod(filter(None, value.spec.shape)) <= _LONGEST_LIST
        require(short, f"its {key} has over {_LONGEST_LIST:,} entries; fix its type")
        items = np.broadcast_to(value.array(), value.spec.shape).tolist()
        return tuple(tuple(item) if isinstance(item, list) else item for item in items)


def foreign_type(specs: tuple[Spec, ...]) -> str | None:
    return next((spec.dtype for spec in specs if spec.dtype not in DTYPES), None)


def read_form(text: str) -> Form:
    """`text` is one op with a bare `%` for each value, and without its regions."""
    s = Scanner(text)
    left = s.match(_RESULTS) or ""
    groups = tuple(int(size or 1) for size in re.findall(r"%(?::(\d+))?", left))
    generic = s.peek() == '"'
    name = s.name()
    name = _ALIASES.get(name, name)
    attrs, words = _header(s, typed=generic or bool(groups))
    operands, results = _types(s, name, attrs, sum(groups))
    if s.take("attributes"):
        attrs |= s.dictionary()
    if s.peek():
        raise s.expected("the end of the line")
    if not generic:
        attrs = {_RENAMED.get(name, {}).get(key, key): value for key, value in attrs.items()}
        attrs |= dict(zip(_POSITIONAL.get(name, ()), words))
        attrs |= _REGROUPED[name](attrs) if name in _REGROUPED else {}
    return Form(name, attrs, operands, results, groups, foreign_type((operands or ()) + results))


def _header(s: Scanner, typed: bool) -> tuple[dict[str, Any], list[Any]]:
    """All between the op's name and its types: the named attributes, and the bare ones."""
    attrs: dict[str, Any] = {}
    words: list[Any] = []
    while True:
        s.match(_PUNCTUATION)
        if s.peek() == ":" or not (s.peek() or (typed and not attrs.get("value"))):
            return attrs, words
        if s.take("<{"):
            attrs |= s.listed(s.entry, "}")
            s.expect(">")
        elif s.peek() == "{":
            attrs |= s.dictionary()
        elif s.peek() == "[":
            words.append(s.bracketed())
        elif s.peek() in "@<":
            words.append(s.name() if s.take("@") else s.value())
        elif isinstance(word := s.value(), Dense):
            attrs["value"] = word
        elif word == "init":
            s.expect(":")
        elif not s.take("="):
            words.append(word)
        else:
            value = s.match(_CONV_DIMS) or s.value()
            attrs[str(word)] = (value, s.value()) if s.take("x ") else value


def _types(
    s: Scanner, name: str, attrs: dict[str, Any], count: int
) -> tuple[tuple[Spec, ...] | None, tuple[Spec, ...]]:
    if not s.take(":"):
        return None, (attrs["value"].spec,) if count else ()
    specs = s.types()
    if s.take("->"):
        return specs, s.types()
    return None, specs[len(specs) - count :]


def _dot(attrs: dict[str, Any]) -> dict[str, Any]:
    numbers = {
        f"{side}_{kind}_dimensions": dims
        for kind in ("batching", "contracting")
        for side, dims in zip(("lhs", "rhs"), attrs.get(f"{kind}_dims", ()))
    }
    return {"dot_dimension_numbers": numbers}


def _convolution(attrs: dict[str, Any]) -> dict[str, Any]:
    names = {
        "stride": "window_strides",
        "pad": "padding",
        "lhs_dilate": "lhs_dilation",
        "rhs_dilate": "rhs_dilation",
        "reverse": "window_reversal",
    }
    return {names[key]: value for key, value in attrs.get("window", {}).items()}


def _slice(attrs: dict[str, Any]) -> dict[str, Any]:
    ranges = [[*map(int, part.split(":")), 1] for part in attrs["ranges"].split(",") if part]
    keys = ("start_indices", "limit_indices", "strides")
    return {key: tuple(bounds[i] for bounds in ranges) for i, key in enumerate(keys)}


def _precision(attrs: dict[str, Any]) -> dict[str, Any]:
    exponent, mantissa = map(int, attrs["format"][1:].split("m"))
    return {"exponent_bits": exponent, "mantissa_bits": mantissa}


_RENAMED = {
    "stablehlo.broadcast": {"sizes": "broadcast_sizes"},
    "stablehlo.broadcast_in_dim": {"dims": "broadcast_dimensions"},
    "stablehlo.concatenate": {"dim": "dimension"},
    "stablehlo.convolution": {"dim_numbers": "dimension_numbers"},
    "stablehlo.dynamic_slice": {"sizes": "slice_sizes"},
    "stablehlo.get_dimension_size": {"dim": "dimension"},
    "stablehlo.iota": {"dim": "iota_dimension"},
    "stablehlo.pad": {
        "low": "edge_padding_low",
        "high": "edge_padding_high",
        "interior": "interior_padding",
    },
    "stablehlo.reverse": {"dims": "dimensions"},
    "stablehlo.transpose": {"dims": "permutation"},
}
_POSITIONAL = {
    "func.call": ("callee",),
    "sdy.reshard": ("sharding",),
    "sdy.sharding_constraint": ("sharding",),
    "stablehlo.compare": ("comparison_direction", "compare_type"),
    "stablehlo.composite": ("name",),
    "stablehlo.custom_call": ("call_target_name",),
    "stablehlo.reduce": ("keyword", "applies"),
    "stablehlo.slice": ("ranges",),
}
_REGROUPED = {
    "stablehlo.convolution": _convolution,
    "stablehlo.dot_general": _dot,
    "stablehlo.reduce_precision": _precision,
    "stablehlo.slice": _slice,
}
