"""Values of the element types that parcomp lacks, held as nodes of types that it has.

Ops that only move elements run on those nodes, and so does the plainest complex arithmetic.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from parcomp.importers.stablehlo.algebra import Algebra
from parcomp.importers.stablehlo.forms import Form
from parcomp.importers.stablehlo.graph import Node
from parcomp.importers.stablehlo.lowering import LOWERINGS, Refusal
from parcomp.importers.stablehlo.scanner import Dense
from parcomp.sharding.foreign import foreign, parts_of
from parcomp.sharding.spec import DTYPES, FLOATS, Spec, numpy_dtype

MOVING = frozenset(
    f"stablehlo.{name}"
    for name in (
        *("broadcast", "broadcast_in_dim", "concatenate", "dynamic_slice", "dynamic_update_slice"),
        *("gather", "pad", "reshape", "reverse", "select", "slice", "transpose"),
    )
)
_PART_BY_PART = ("stablehlo.add", "stablehlo.subtract", "stablehlo.negate")
_ON_TOKENS = ("stablehlo.create_token", "stablehlo.after_all")


class Packed(NamedTuple):
    spec: Spec
    parts: tuple[Node, ...]


Operand = Node | Packed


def nodes_of(values: Iterable[Operand]) -> list[Node]:
    return [part for x in values for part in (x.parts if isinstance(x, Packed) else (x,))]


def held_specs(specs: Iterable[Spec]) -> list[Spec]:
    """The types of the nodes that hold values of these types."""
    held: list[Spec] = []
    for spec in specs:
        if (parts := parts_of(spec)) is None:
            raise Refusal(f"on {spec.dtype}")
        held += parts
    return held


def packed(specs: Iterable[Spec], nodes: Iterable[Node]) -> list[Operand]:
    """Undoes `nodes_of`. Nodes that are left over are ignored."""
    rest = iter(nodes)
    return [
        next(rest)
        if spec.dtype in DTYPES
        else Packed(spec, tuple([next(rest) for _ in held_specs([spec])]))
        for spec in specs
    ]


def boundary_spec(spec: Spec) -> Spec:
    """An argument or a result is one tensor, so a complex one has its parts in a last dim."""
    first, *others = held_specs([spec])
    return Spec((*first.shape, 2), first.dtype) if others else first


def from_boundary(g: Algebra, spec: Spec, x: Node) -> Operand:
    if x.shape == spec.shape:
        return packed([spec], [x])[0]
    return Packed(spec, tuple(g.reshape(g.cut(x, spec.ndim, k, k + 1), spec.shape) for k in (0, 1)))


def to_boundary(g: Algebra, value: Operand) -> Node:
    parts = nodes_of([value])
    if len(parts) == 1:
        return parts[0]
    return g.concat([g.reshape(part, (*part.shape, 1)) for part in parts], parts[0].ndim)


def on_parts(g: Algebra, op: Form, operands: Sequence[Operand]) -> list[Operand]:
    """The results of an op on a foreign type, if ops on its parts can give them."""
    held = held_specs(op.results)
    if op.name in _ON_TOKENS:
        return packed(op.results, ())
    if op.name == "stablehlo.constant":
        arrays = _decoded(op.attrs["value"])
        return packed(op.results, [g.expand(g.constant(x), op.spec.shape) for x in arrays])
    if op.name in MOVING or (op.name in _PART_BY_PART and len(held) == 2):
        parts = []
        for k, spec in enumerate(held):
            xs = [x.parts[k] if isinstance(x, Packed) else x for x in operands]
            parts.append(LOWERINGS[op.name](g, op._replace(results=(spec,)), *xs))
        return packed(op.results, parts)  # type: ignore[arg-type]
    return packed(op.results, _arithmetic(g, op, held, operands))


def _arithmetic(
    g: Algebra, op: Form, held: Sequence[Spec], operands: Sequence[Operand]
) -> list[Node]:
    name, xs = op.name.removeprefix("stablehlo."), nodes_of(operands)
    takes_complex = len(xs) == 2 * len(operands)
    if name == "complex":
        return xs
    if name in ("real", "imag") and takes_complex:
        return [xs[name == "imag"]]
    if name == "multiply" and takes_complex:
        a, b, c, d = xs
        return [g.sub(g.mul(a, c), g.mul(b, d)), g.add(g.mul(a, d), g.mul(b, c))]
    if name == "convert" and (takes_complex or isinstance(operands[0], Node)):
        if len(held) == 2:
            imaginary = xs[1] if takes_complex else g.full(op.spec.shape, 0, held[1].dtype)
            return [g.cast(xs[0], held[0].dtype), g.cast(imaginary, held[1].dtype)]
        if op.spec.dtype in FLOATS:
            return [g.cast(xs[0], op.spec.dtype)]
    raise Refusal(f"on {op.foreign}")


def _decoded(literal: Dense) -> list[np.ndarray]:
    """The parts of a constant."""
    shape, dtype = literal.spec
    held = foreign(dtype)
    assert held is not None
    part, is_integer = held.parts[0], not dtype.startswith("f")
    if len(held.parts) == 2:
        text = re.sub("[()]", " ", literal.text)
        is_splat = literal.text.startswith("(") or len(text) == 4 + 2 * held.numpy.itemsize
        pairs = Dense(text, Spec((2,) if is_splat else (*shape, 2), part)).array()
        return [pairs[..., 0].copy(), pairs[..., 1].copy()]
    if literal.text.startswith('"'):
        bits = Dense(literal.text, Spec(shape, "ui8")).array()
        return [bits.view(held.numpy).astype(numpy_dtype(part)) if is_integer else bits]
    if is_integer:
        return [Dense(literal.text, Spec(shape, part)).array()]

    def as_bits(word: re.Match[str]) -> str:
        if word[0].startswith("0x"):
            return word[0]
        return str(np.array(float(word[0]), held.numpy).view(np.uint8))

    return [Dense(re.sub(r"[^\s,\[\]]+", as_bits, literal.text), Spec(shape, part)).array()]
