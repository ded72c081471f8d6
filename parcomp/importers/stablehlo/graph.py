"""A light graph of `nn` ops. Equal ops are one node, and only live nodes become xDSL ops."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from parcomp.engines.interpreter import evaluate
from parcomp.importers.stablehlo.places import Place
from parcomp.importers.stablehlo.scanner import Dense
from parcomp.ir.builder import KINDS
from parcomp.ir.op import Signature, signature_of
from parcomp.sharding.rule import Placement
from parcomp.sharding.spec import Dims, DType, Spec, dtype_of, numpy_dtype

MOST_FOLDED = 64
"""A larger tensor stays the ops that make it, as devices can each make their own piece."""
MOST_KNOWN = 1 << 20

_FREE = frozenset(("constant", "iota", "broadcast", "reshape", "transpose", "slice"))


class Node:
    """`kind` is an `nn` op's short name, `input`, `barrier`, or `pinned` (by a constraint)."""

    __slots__ = (
        *("attrs", "kind", "number", "operands", "place", "placement", "signature", "spec"),
        *("dtype", "ends", "shape", "static", "thin", "value"),
    )

    def __init__(
        self, kind: str, operands: tuple[Node, ...], attrs: dict[str, Any], spec: Spec, g: NodeTable
    ) -> None:
        self.kind, self.operands, self.attrs, self.spec = kind, operands, attrs, spec
        self.shape, self.dtype = spec
        self.place = g.place
        self.number = g.count = g.count + 1
        self.signature: Signature | None = None
        self.placement: Placement | None = None
        self.static = False
        """Whether its value can be computed now, at a modest cost."""
        self.value: np.ndarray | None = None
        self.ends: list[int] | None = None
        """For a concat: where each operand ends."""
        self.thin: Node | None = None
        """For a broadcast: its operand in a shape that NumPy would stretch alike."""

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def signed(self) -> Signature:
        if self.signature is None:
            specs = tuple(operand.spec for operand in self.operands)
            self.signature = signature_of(KINDS[f"nn.{self.kind}"], specs, self.attrs)
        return self.signature

    def known(self) -> np.ndarray | None:
        """The value, if it depends on no argument."""
        if self.static and self.value is None:
            values: dict[Node, np.ndarray] = {}
            for node in ancestors([self], through_known=False):
                if (value := node.value) is None:
                    value = evaluate(node.signed(), [values[x] for x in node.operands])
                values[node] = value
            self.value = values[self]
        return self.value


def ancestors(outputs: Iterable[Node], through_known: bool = True) -> list[Node]:
    """The outputs and all that they depend on, in the order of their making."""
    pending = list(outputs)
    seen = set(pending)
    while pending:
        node = pending.pop()
        if through_known or node.value is None:
            for operand in node.operands:
                if operand not in seen:
                    seen.add(operand)
                    pending.append(operand)
    return sorted(seen, key=lambda node: node.number)


class NodeTable:
    def __init__(self) -> None:
        self.place: Place = ("", 0, 0)
        """Given to new nodes."""
        self.count = 0
        self.scope = 0
        """Work is not shared between scopes: a backward loop that recomputes means to."""
        self._nodes: dict[Any, Node] = {}

    def input(self, spec: Spec) -> Node:
        """A value of which nothing is known."""
        return Node("input", (), {}, spec, self)

    def op(self, kind: str, *operands: Node, **attrs: Any) -> Node:
        """The op as it is given, unless it is already there or is a small constant."""
        key = (kind, operands, 0 if kind in _FREE else self.scope, *attrs.items())
        if (node := self._nodes.get(key)) is None:
            specs = tuple([operand.spec for operand in operands])
            signature = signature_of(KINDS.get(kind) or KINDS[f"nn.{kind}"], specs, attrs)
            node = Node(kind, operands, signature.attrs, signature.spec, self)
            node.signature = signature
            node = self._nodes[key] = self._folded(node)
        return node

    def stack(self, parts: Sequence[Node], dim: int, spec: Spec) -> Node:
        """A `concat` that is neither checked nor remembered, as a loop makes one in every trip."""
        return self._folded(Node("concat", tuple(parts), {"dim": dim}, spec, self))

    def barrier(self, x: Node) -> Node:
        """`x` under a new name, so that what `jax.checkpoint` recomputes from it is not shared."""
        return x if x.static or x.kind == "broadcast" else Node("barrier", (x,), {}, x.spec, self)

    def pinned(self, x: Node, placement: Placement, identity: Signature) -> Node:
        """`x` through an op that no simplification looks into."""
        if (node := self._nodes.get((x, placement))) is None:
            node = self._nodes[x, placement] = Node("pinned", (x,), {}, x.spec, self)
            node.signature, node.placement = identity, placement
        return node

    def _folded(self, node: Node) -> Node:
        for operand in node.operands:
            if not operand.static:
                return node
        size = node.spec.size
        node.static = size <= MOST_KNOWN
        if size <= MOST_FOLDED and node.kind not in ("constant", "iota", "broadcast"):
            return self.constant(np.asarray(node.known()))
        return node

    def constant(self, array: np.ndarray) -> Node:
        """A tensor of equal elements is a broadcast scalar."""
        data, dtype = array.tobytes(), dtype_of(array)
        if array.ndim and data == data[: array.itemsize] * array.size:
            return self.full(array.shape, array.flat[0] if array.size else 0, dtype)
        node = self.op("constant", value=data, shape=array.shape, dtype=dtype)
        node.value, node.static = array, True
        return node

    def literal(self, dense: Dense) -> Node:
        """Decoding takes longer than most ops, and the same few literals recur."""
        if dense not in self._nodes:
            self._nodes[dense] = self.constant(dense.array())
        return self._nodes[dense]

    def scalar(self, value: Any, dtype: DType) -> Node:
        return self.constant(np.asarray(value, numpy_dtype(dtype)))

    def full(self, shape: Dims, value: Any, dtype: DType) -> Node:
        scalar = self.scalar(value, dtype)
        return self.op("broadcast", scalar, dims=(), shape=shape) if shape else scalar


def splat(x: Node) -> Any:
    """The one value of all elements of a constant, or else None."""
    if x.kind == "broadcast":
        x = x.operands[0]
    return x.value[()] if x.value is not None and not x.shape else None
