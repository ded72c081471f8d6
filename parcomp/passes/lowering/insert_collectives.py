"""Carries out each `dist.reshard`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from parcomp._native.ops import instances
from parcomp.dialects.dist import ReshardOp
from parcomp.dialects.nn.base import replaced
from parcomp.dialects.nn.slicing import sliced
from parcomp.errors import ParcompError
from parcomp.ir.attributes import Value, spec_of
from parcomp.ir.builder import KINDS, Builder
from parcomp.ir.function import Function
from parcomp.ir.op import Body, Op
from parcomp.ir.rewriting import Rewriter
from parcomp.passes.base import Pass
from parcomp.passes.control_flow import InlinePass
from parcomp.passes.lowering.base import LoweringPass
from parcomp.sharding.layout import Layout, nests
from parcomp.sharding.reshard import ReshardStep, plan_reshard
from parcomp.sharding.routes import route
from parcomp.sharding.spec import FLOATS, Dims


def _resized(b: Builder, x: Value, shape: Dims) -> Value:
    for dim, size in enumerate(shape):
        have, dtype = spec_of(x)
        if size > have[dim]:
            x = b.concat(x, b.full(replaced(have, dim, size - have[dim]), 0, dtype), dim=dim)
        else:
            x = sliced(b, x, dim, 0, size)
    return x


def _emit(b: Builder, x: Value, step: ReshardStep, reason: str | None, pending: bool) -> Value:
    if step.kind == "reshape":
        return b.shaped(x, step.shape)
    if step.kind == "resize":
        return _resized(b, x, step.shape)
    if step.kind == "keep_first":
        first = b.compare(b.dist_offset(**step.attrs), 0, test="eq")
        if not pending and spec_of(x).dtype in FLOATS:
            # Every device keeps the zeros, or -0 would add up to +0.
            first = b.bit_or(first, b.compare(x, 0, test="eq"))
        return b.select(first, x, 0, pending=step.attrs["over"])
    return b.op(KINDS[f"dist.{step.kind}"], x, reason=reason, **step.attrs)


class _Copies:
    """The layouts in which one value is held. Each is made when it is first wanted."""

    def __init__(self, requests: list[Op]) -> None:
        attrs = requests[0].signature.attrs
        self.requests, self.whole, self.source = requests, attrs["whole"], attrs["source"]
        wants = tuple((op.signature.attrs["target"], op.attribute("scope")) for op in requests)
        self.route = route(self.whole, self.source, wants)
        self.layouts: list[Layout] = [self.source, *(layout for _, layout in self.route.hops)]
        self.values: dict[int, Value] = {}

    def make(self, b: Builder, copy: int, request: Op) -> Value:
        if copy not in self.values:
            start, target = self.route.hops[copy - 1]
            value = self.make(b, start, request)
            source = self.layouts[start]
            for step in plan_reshard(self.whole, source, target):
                value = _emit(b, value, step, request.attribute("reason"), bool(source.partial))
            self.values[copy] = value
        return self.values[copy]


@dataclass(frozen=True)
class InsertCollectivesPass(LoweringPass):
    """Replaces each `dist.reshard` by collectives, and serves all uses of a value together.

    A pending reduction is done once, right after its op, and as a reduce-scatter where it is
    needed split. Any other copy is made at its first use, from the cheapest one that exists.
    A gathered copy that is made for a reshard with a `scope` serves only that scope, so a weight
    can be freed after the forward pass and gathered again for the backward pass.
    """

    name = "insert-collectives"

    def prerequisites(self) -> Sequence[Pass]:
        return (InlinePass(),)

    def transform(self, function: Function) -> None:
        if not function.is_local:
            raise ParcompError("this is a single-device program; run shard first", function.place)
        rewriter = _carried_out(function, function.devices)
        function.replace(rewriter.b, rewriter.outputs)


def _carried_out(body: Body, devices: int) -> Rewriter:
    requests: dict[int, list[Op]] = {}
    for op in instances(body.ops, ReshardOp):
        same = requests.setdefault(id(op.inputs[0]), [])
        same.append(op)
        _check(op, same[0], devices)
    held = {key: _Copies(ops) for key, ops in requests.items()}
    makers = {ops[0].inputs[0].owner for ops in requests.values()}
    rewriter, in_loops = Rewriter(body), partial(_carried_out, devices=devices)
    for op in body.ops:
        if isinstance(op, ReshardOp):
            copies = held[id(op.inputs[0])]
            copies.values[0] = rewriter.operands(op)[0]
            rewriter.stand_in_for(op)
            served = copies.route.served[copies.requests.index(op)]
            rewriter.define(op, copies.make(rewriter.b, served, op))
            continue
        copy = rewriter.copy(op, in_loops)
        if op not in makers:
            continue
        for old, new in zip(op.results, copy.results):
            if (made := held.get(id(old))) and made.source.partial and made.route.hops:
                made.values[0] = new
                rewriter.stand_in_for(op)
                made.make(rewriter.b, 1, made.requests[0])
    return rewriter


def _check(op: Op, first: Op, devices: int) -> None:
    attrs, earlier = op.signature.attrs, first.signature.attrs
    if (attrs["whole"], attrs["source"]) != (earlier["whole"], earlier["source"]):
        raise op.error("an earlier reshard gives its operand another source; make them agree")
    for layout in (attrs["source"], attrs["target"]):
        if not nests((*layout.axes, *layout.partial), devices):
            raise op.error(f"{devices} devices cannot hold the layout {layout}; fix its axes")
