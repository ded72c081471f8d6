"""The one program of all devices, as one of them sees it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from parcomp.dialects.dist import DistOp, OffsetOp, SliceOp
from parcomp.dialects.nn.slicing import sliced
from parcomp.errors import ParcompError
from parcomp.ir.function import Function
from parcomp.ir.op import Body
from parcomp.ir.rewriting import Rewriter
from parcomp.passes.base import Pass
from parcomp.passes.control_flow import InlinePass
from parcomp.sharding.layout import coordinate, group


@dataclass(frozen=True)
class SpecializePass(Pass):
    """Folds the offsets and slices of device `rank` into constants, and lists its groups."""

    name = "specialize-rank"

    rank: int | None = None

    def prerequisites(self) -> Sequence[Pass]:
        return (InlinePass(),)

    def transform(self, function: Function) -> None:
        rank, devices = self.rank or 0, function.devices
        if not function.is_local:
            raise ParcompError("this is a single-device program; run shard first", function.place)
        if function.stages > 1:
            raise ParcompError(
                "a program with stages cannot be specialised to one rank; leave out the rank"
            )
        if rank >= devices:
            raise ParcompError(
                f"there is no rank {rank} on {devices} devices; use 0 to {devices - 1}"
            )
        if function.setting("dist.rank", rank) != rank:
            raise ParcompError("this is another rank's program; start from the shared one")
        rewriter = _specialized(function, rank)
        function.replace(rewriter.b, rewriter.outputs)
        function.set("dist.rank", rank)


def _specialized(body: Body, rank: int) -> Rewriter:
    rewriter = Rewriter(body)
    for op in body.ops:
        attrs, spec, b = op.signature.attrs, op.signature.spec, rewriter.b
        rewriter.stand_in_for(op)
        if isinstance(op, OffsetOp):
            rewriter.define(op, b.scalar(op.on(rank, **attrs), spec.dtype))
        elif isinstance(op, SliceOp):
            dim, (x,) = attrs["dim"], rewriter.operands(op)
            start = coordinate(rank, attrs["over"]) * spec.shape[dim]
            rewriter.define(op, sliced(b, x, dim, start, start + spec.shape[dim]))
        else:
            copy = rewriter.copy(op, lambda inner: _specialized(inner, rank))
            if isinstance(op, DistOp) and "over" in attrs:
                copy.set_attribute("group", group(rank, attrs["over"]))
    return rewriter
