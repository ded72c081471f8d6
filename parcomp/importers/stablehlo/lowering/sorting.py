"""Sorts. A comparator is taken apart into the keys that it orders by."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from parcomp.importers.stablehlo.algebra import Algebra
from parcomp.importers.stablehlo.forms import Form
from parcomp.importers.stablehlo.graph import Node, ancestors
from parcomp.importers.stablehlo.lowering.bits import ordered_bits
from parcomp.importers.stablehlo.lowering.reductions import Reducer, is_iota, scalars
from parcomp.importers.stablehlo.lowering.table import Refusal, lowers
from parcomp.sharding.spec import FLOATS


def _replayed(g: Algebra, formula: Node, bound: dict[Node, Node]) -> Node | None:
    """A scalar formula on tensors; None if it reads an input that is not `bound`."""
    values = dict(bound)
    for node in ancestors([formula]):
        if node.kind == "constant":
            values[node] = node
        elif node.kind != "input":
            values[node] = g.map(node.kind, *(values[x] for x in node.operands), **node.attrs)
        elif node not in bound:
            return None
    return values[formula]


def _either_order(node: Node, kind: str) -> list[tuple[Node, ...]]:
    return [node.operands, node.operands[::-1]] if node.kind == kind else []


def _tests(g: Algebra, before: Node) -> list[Node]:
    """The strict comparisons in `a < b or (a == b and ...)`, most significant first."""
    if before.kind == "compare" and before.attrs["test"] in ("lt", "gt"):
        return [before]
    for strict, tie in _either_order(before, "bit_or"):
        for equal, rest in _either_order(tie, "bit_and"):
            if strict.kind == "compare" and equal is g.map("compare", *strict.operands, test="eq"):
                return _tests(g, strict) + _tests(g, rest)
    raise Refusal("with a comparator that does not order by keys")


def _keys(g: Algebra, comparator: Reducer, xs: Sequence[Node]) -> list[tuple[Node, bool]]:
    """Each key, and whether it falls."""
    lefts, rights = scalars(g, xs), scalars(g, xs)
    (before,) = comparator(*itertools.chain(*zip(lefts, rights)))
    keys = []
    for test in _tests(g, before):
        for (left, right), falling in ((test.operands, "gt"), (test.operands[::-1], "lt")):
            key = _replayed(g, left, dict(zip(lefts, xs)))
            if key is not None and key is _replayed(g, right, dict(zip(rights, xs))):
                keys.append((g.expand(key, xs[0].shape), test.attrs["test"] == falling))
                break
        else:
            raise Refusal("with a comparator that does not order by keys")
    return keys


def _taken(g: Algebra, x: Node, order: Node, dim: int) -> Node:
    if is_iota(g, x, dim):
        return g.cast(order, x.dtype)
    batch = tuple((d, d) for d in range(x.ndim) if d != dim)
    return g.op("gather", x, order, dims=(dim,), batch=batch)


def _order(g: Algebra, comparator: Reducer, xs: Sequence[Node], dim: int) -> Node:
    """Stable sorts from the last key to the first give the order of them all."""
    order = g.iota(xs[0].shape, dim)
    for key, falls in reversed(_keys(g, comparator, xs)):
        key = key if is_iota(g, order, dim) else _taken(g, key, order, dim)
        order = _taken(g, order, g.op("argsort", key, dim=dim, descending=falls), dim)
    return order


@lowers("sort")
def _sort(g: Algebra, op: Form, *xs: Node) -> list[Node]:
    dim = range(xs[0].ndim)[op.attrs.get("dimension", -1)]
    order = _order(g, op.regions[0], xs, dim)
    return [_taken(g, x, order, dim) for x in xs]


@lowers("chlo.top_k")
def _top_k(g: Algebra, op: Form, x: Node) -> list[Node]:
    dim = x.ndim - 1
    key = ordered_bits(g, x) if x.dtype in FLOATS else x
    order = g.op("top_k", key, dim=dim, k=op.attrs["k"], indices=True)
    return [_taken(g, x, order, dim), order]


def approximate_top_k(
    g: Algebra, op: Form, dim: int, comparator: Reducer, operands: Sequence[Node]
) -> list[Node]:
    """The exact answer, which meets any recall target."""
    xs = operands[: len(op.results)]
    order = g.cut(_order(g, comparator, xs, dim), dim, 0, op.spec.shape[dim])
    return [_taken(g, x, order, dim) for x in xs]
