"""Complex tensors, as far as rotary position embeddings use them: a pair of real ones."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import _pytree as pytree

from parcomp.importers.torch.ops.shapes import narrow
from parcomp.importers.torch.ops.table import AtenBuilder, Entry, aten
from parcomp.ir.attributes import Value, spec_of
from parcomp.ir.op import require

_PART_BY_PART = re.compile(
    r"view|reshape|_unsafe_view|(un)?flatten|(un)?squeeze|expand|permute|t|transpose|slice|select"
    r"|narrow|index|index_select|gather|cat|stack|repeat|flip|to|_to_copy|type_as|clone|contiguous"
    r"|alias|detach|lift_fresh_copy|neg|add|sub|sum|mean"
)
_WHOLE = {"view_as_complex", "view_as_real", "complex", "polar", "real", "imag", "_conj"}


@dataclass(frozen=True)
class Complex:
    real: Value
    imag: Value


def involves_complex(example: Any, args: Sequence[Any]) -> bool:
    operands = (x for arg in args for x in (arg if isinstance(arg, list) else [arg]))
    examples = example if isinstance(example, tuple | list) else [example]
    return any(isinstance(x, Complex) for x in operands) or any(
        isinstance(x, torch.Tensor) and x.is_complex() for x in examples
    )


def build_complex(
    b: AtenBuilder, entry: Entry, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    name = str(b.node.target).split(".")[1]
    if name in _WHOLE:
        return entry(b, args, kwargs)
    if name == "mul":
        return _product(b, *(_parts(b, x) for x in args))
    if name in ("add", "sub"):
        args = [*(_parts(b, x) for x in args[:2]), *args[2:]]
    first = args[0] if args and isinstance(args[0], list) else args[:1]
    linear = _PART_BY_PART.fullmatch(name) and all(isinstance(x, Complex) for x in first)
    require(linear and b.node.meta["val"].is_complex(), "on complex numbers")
    real = pytree.tree_map_only(Complex, lambda z: z.real, args)
    imag = pytree.tree_map_only(Complex, lambda z: z.imag, args)
    return Complex(entry(b, real, kwargs), entry(b, imag, kwargs))


def _parts(b: AtenBuilder, x: Any) -> Complex:
    if isinstance(x, Value):
        return Complex(b.typed(x), b.typed(0))
    return Complex(b.typed(x.real), b.typed(x.imag))


def _product(b: AtenBuilder, x: Complex, y: Complex) -> Complex:
    return Complex(
        b.sub(b.mul(x.real, y.real), b.mul(x.imag, y.imag)),
        b.add(b.mul(x.real, y.imag), b.mul(x.imag, y.real)),
    )


@aten("view_as_complex")
def view_as_complex(b: AtenBuilder, x: Value) -> Complex:
    return Complex(*(b.shaped(narrow(b, x, -1, i), spec_of(x).shape[:-1]) for i in (0, 1)))


@aten("view_as_real")
def view_as_real(b: AtenBuilder, z: Complex) -> Value:
    shape = spec_of(z.real).shape
    return b.concat(*(b.shaped(part, (*shape, 1)) for part in (z.real, z.imag)), dim=len(shape))


@aten("complex")
def from_parts(b: AtenBuilder, real: Value, imag: Value) -> Complex:
    return Complex(b.expanded(real, b.out.shape), b.expanded(imag, b.out.shape))


@aten("polar")
def polar(b: AtenBuilder, radius: Value, angle: Value) -> Complex:
    return Complex(b.mul(radius, b.cos(angle)), b.mul(radius, b.sin(angle)))


@aten("real")
def real_part(b: AtenBuilder, z: Complex | Value) -> Value:
    return z.real if isinstance(z, Complex) else z


@aten("imag")
def imaginary_part(b: AtenBuilder, z: Complex) -> Value:
    return z.imag


@aten("_conj")
def conjugate(b: AtenBuilder, z: Complex) -> Complex:
    return Complex(z.real, b.neg(z.imag))
