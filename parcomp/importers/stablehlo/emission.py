"""Turns the live nodes of a graph into xDSL ops."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import cache
from typing import Any

from parcomp.dialects.control import LoopBuilder, trip_index
from parcomp.importers.stablehlo.graph import Node, ancestors
from parcomp.importers.stablehlo.loops import Loop
from parcomp.ir.attributes import Value
from parcomp.ir.builder import KINDS, Builder, location
from parcomp.ir.op import Signature, signature_of


def emit(b: Builder, inputs: Sequence[Node], outputs: Sequence[Node]) -> list[Value]:
    return _emit_body(b, {node: b.input(node.spec) for node in inputs}, outputs)


def _emit_body(b: Builder, values: dict[Node, Any], outputs: Sequence[Node]) -> list[Value]:
    """`values` has the body's inputs. The value of a loop is its results by key."""
    nodes = ancestors(outputs)
    uses = Counter([x for node in nodes for x in node.operands] + list(outputs))
    for node in nodes:
        if len(node.operands) == 1:
            _absorb(node, node.operands[0], uses)
    locate = cache(location)
    for node in nodes:
        if node.kind == "barrier":
            values[node] = values[node.operands[0]]
        elif node.kind == "scan":
            b.location = locate(*node.place)
            values[node] = _emit_loop(b, node.attrs["loop"], [values[x] for x in node.operands])
        elif node.kind == "result":
            values[node] = values[node.operands[0]][node.attrs["key"]]
        elif node.kind == "index":
            values[node] = trip_index(b)
        elif uses[node] and node not in values:
            b.location = locate(*node.place)
            op = b.emit_op(node.signed(), list(map(values.__getitem__, node.operands)))
            values[node] = op.result if len(op.results) == 1 else op.results
            if node.placement:
                op.placement = node.placement
            if node.named_scope and node.operands:
                op.set_attribute("named_scope", node.named_scope)
    return [values[node] for node in outputs]


def _emit_loop(b: Builder, loop: Loop, operands: Sequence[Value]) -> dict[int, Value]:
    builder = LoopBuilder()
    take = {"carry": builder.carry, "row": builder.slice, "invariant": builder.invariant}
    inputs = {x: take[x.kind](operand) for x, operand in zip(loop.inputs, operands)}
    yielded = _emit_body(builder.b, inputs, list(loop.outputs.values()))
    carries = sum(x.kind == "carry" for x in loop.inputs)
    carried, stacked = yielded[:carries], yielded[carries:]
    op = builder.finish(
        b, carried, stacked, trips=loop.trips, reverse=loop.reverse, conditional=loop.conditional
    )
    return dict(zip(loop.outputs, op.results))


def _absorb(view: Node, source: Node, uses: Counter[Node]) -> None:
    """Makes one op of a view and its source. Only now is it known who else needs the source."""
    if view.kind == "broadcast" and (merged := _stretched_source(view, source)):
        view.signature, view.operands = merged, ()
        uses[source] -= 1
    elif uses[source] == 1 and (rewritten := _with_view(view, source)):
        view.kind, view.signature, view.operands = "merged", *rewritten
        view.place, view.named_scope = source.place, source.named_scope
        uses[source] = 0


def _stretched_source(view: Node, source: Node) -> Signature | None:
    if source.kind == "iota":
        dim = view.attrs["dims"][source.attrs["dim"]]
        if view.shape[dim] == source.spec.size:
            return signature_of(
                KINDS["nn.iota"], (), source.attrs | {"dim": dim, "shape": view.shape}
            )
    if source.kind == "constant" and not source.shape:
        return signature_of(KINDS["nn.constant"], (), source.attrs | {"shape": view.shape})
    return None


def _with_view(view: Node, source: Node) -> tuple[Signature, tuple[Node, ...]] | None:
    attrs, operands = source.attrs, source.operands
    if view.kind == "reshape" and source.kind.startswith("reduce_") and "axes" in attrs:
        kept = tuple(1 if d in attrs["axes"] else n for d, n in enumerate(operands[0].shape))
        if view.shape != kept:
            return None
        attrs = attrs | {"keep_dims": True}
    elif view.kind == "transpose" and source.kind == "dot":
        lead, end = len(attrs["batch"]), operands[0].ndim - len(attrs["contract"])
        if view.attrs["perm"] != (*range(lead), *range(end, view.ndim), *range(lead, end)):
            return None
        swapped = {key: tuple((j, i) for i, j in attrs[key]) for key in ("batch", "contract")}
        if "," in attrs["precision"]:
            return None  # Each side has its own.
        attrs, operands = attrs | swapped, operands[::-1]
    else:
        return None
    return signature_of(source.signed().kind, tuple(x.spec for x in operands), attrs), operands
