"""A light graph of `nn` ops. Equal ops are one node, and only live nodes become xDSL ops."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import numpy as np

from parcomp.engines.interpreter import evaluate
from parcomp.importers.stablehlo.places import Place
from parcomp.importers.stablehlo.scanner import Dense
from parcomp.ir.builder import KINDS
from parcomp.ir.op import Op, Signature, signature_of
from parcomp.sharding.rule import Placement
from parcomp.sharding.spec import BOOL, Dims, DType, Spec, dtype_of, numpy_dtype

if TYPE_CHECKING:
    from parcomp.importers.stablehlo.loops import Loop
    from parcomp.importers.stablehlo.trips import Trip

MOST_FOLDED = 64
"""A larger tensor stays the ops that make it, as devices can each make their own piece."""
MOST_KNOWN = 1 << 20

_FREE = frozenset(("constant", "iota", "broadcast", "reshape", "transpose", "slice"))


class Node:
    """`kind` is an `nn` op's short name, `input`, `barrier`, or `pinned` (by a constraint).

    The module `loops` describes the kinds that belong to loops.
    """

    __slots__ = (
        *("attrs", "kind", "number", "operands", "place", "placement", "signature", "spec"),
        *("depth", "dtype", "ends", "shape", "static", "thin", "value", "named_scope"),
    )

    def __init__(
        self, kind: str, operands: tuple[Node, ...], attrs: dict[str, Any], spec: Spec, g: NodeTable
    ) -> None:
        self.kind, self.operands, self.attrs, self.spec = kind, operands, attrs, spec
        self.shape, self.dtype = spec
        self.place, self.named_scope = g.place, g.named_scope
        self.number = g.count = g.count + 1
        self.depth: int = max([x.depth for x in operands], default=0) if g.depth else 0
        """How deep the innermost open loop lies whose trips change its value; 0 for none."""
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


def ancestors(
    outputs: Iterable[Node], through_known: bool = True, above_depth: int = -1
) -> list[Node]:
    """The outputs and all that they depend on, in the order of their making."""
    pending = [node for node in outputs if node.depth > above_depth]
    seen = set(pending)
    while pending:
        node = pending.pop()
        if through_known or node.value is None:
            for operand in node.operands:
                if operand not in seen and operand.depth > above_depth:
                    seen.add(operand)
                    pending.append(operand)
    return sorted(seen, key=attrgetter("number"))


class NodeTable:
    def __init__(self) -> None:
        self.place: Place = ("", 0, 0)
        self.named_scope = ""
        """Both are given to new nodes."""
        self.names_precisions = False
        """Whether the module has a precision of its own, which a default product must not take."""
        self.token: Node | None = None
        """What the last side effect gave. The next one takes it, which keeps them in order."""
        self._conditions: list[Callable[[], Node]] = []
        self.count = 0
        self.scope = 0
        """Work is not shared between scopes: a backward loop that recomputes means to."""
        self.depth = 0
        """How many loops are open, which means that their bodies are running on unknown values."""
        self.trips: dict[int, Trip] = {}
        """The open loops whose counters are known, by depth."""
        self._nodes: dict[Any, Node] = {}
        self._thinned: list[Node] = []

    @contextmanager
    def new_scope(self) -> Iterator[None]:
        outer = self.scope
        self.scope = self.count = self.count + 1
        try:
            yield
        finally:
            self.scope = outer

    @contextmanager
    def loop_body(self) -> Iterator[None]:
        self.depth += 1
        try:
            with self.new_scope():
                yield
        finally:
            self.depth -= 1

    @contextmanager
    def only_if(self, holds: Callable[[], Node]) -> Iterator[None]:
        """For a branch, whose ops run whether it is taken or not."""
        self._conditions.append(holds)
        try:
            yield
        finally:
            self._conditions.pop()

    def condition(self) -> Node:
        """Whether the source program gets to the op that is being imported."""
        tests = [holds() for holds in self._conditions] or [self.scalar(True, BOOL)]
        return reduce(partial(self.op, "bit_and"), tests)

    def mark(self) -> tuple[int, int]:
        return len(self._nodes), len(self._thinned)

    def forget_since(self, mark: tuple[int, int]) -> None:
        """Undoes a trial, which must not change the order of the ops that are made in the end."""
        nodes, thinned = mark
        while len(self._nodes) > nodes:
            self._nodes.popitem()
        while len(self._thinned) > thinned:
            self._thinned.pop().thin = None

    def variable(self, kind: str, spec: Spec) -> Node:
        """A value that changes with each trip of the innermost open loop."""
        node = Node(kind, (), {}, spec, self)
        node.depth = self.depth
        return node

    def copy(self, x: Node, operands: tuple[Node, ...]) -> Node:
        """The op of `x` on other operands, neither simplified nor shared."""
        node = Node(x.kind, operands, x.attrs, x.spec, self)
        node.place, node.signature, node.placement = x.place, x.signature, x.placement
        node.named_scope = x.named_scope
        return node

    def loop(self, loop: Loop, operands: Sequence[Node]) -> Node:
        """It has no value of its own; `result` gives its results."""
        return Node("scan", tuple(operands), {"loop": loop}, Spec((), "i32"), self)

    def result(self, maker: Node, key: int, spec: Spec) -> Node:
        """One result of a loop, or of an op with several."""
        return Node("result", (maker,), {"key": key}, spec, self)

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

    def external(self, kind: type[Op], operands: Sequence[Node], **attrs: Any) -> list[Node]:
        """The results of an op that must not be folded, and that may have several."""
        key = (kind, tuple(operands), self.scope, *attrs.items())
        if key not in self._nodes:
            signature = signature_of(kind, tuple([x.spec for x in operands]), attrs)
            node = Node(kind.name, tuple(operands), signature.attrs, signature.spec, self)
            node.signature, self._nodes[key] = signature, node
        node = self._nodes[key]
        if len(specs := node.signed().specs) == 1:
            return [node]
        for k, spec in enumerate(specs):
            self._nodes.setdefault((node, k), self.result(node, k, spec))
        return [self._nodes[node, k] for k in range(len(specs))]

    def stack(self, parts: Sequence[Node], dim: int, spec: Spec) -> Node:
        """A `concat` that is neither checked nor remembered, as a loop makes one in every trip."""
        return self._folded(Node("concat", tuple(parts), {"dim": dim}, spec, self))

    def barrier(self, x: Node) -> Node:
        """`x` under a new name, so that what `jax.checkpoint` recomputes from it is not shared."""
        if x.static or x.kind == "broadcast":
            return x
        node = Node("barrier", (x,), {}, x.spec, self)
        node.depth = self.depth  # What follows it must not move out of a loop either.
        return node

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
