"""Writes into a per-device program where its collectives end, and what must not be merged."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp

from parcomp.cost.prices import Prices
from parcomp.dialects.dist import DistOp, MarkerOp, ReshardOp, is_async, is_collective
from parcomp.errors import ParcompError
from parcomp.ir.flattening import without_calls
from parcomp.ir.function import Function
from parcomp.ir.rewriting import cloned
from parcomp.passes.base import Pass
from parcomp.passes.control_flow import InlinePass
from parcomp.passes.lowering.barriers import place_barriers
from parcomp.passes.lowering.base import LoweringPass
from parcomp.passes.lowering.overlap import overlap_collectives
from parcomp.passes.lowering.verify_lowered import check_waits
from parcomp.passes.settings import Lowering


@dataclass(frozen=True)
class SchedulePass(LoweringPass):
    """Overlaps collectives with computation, and puts barriers before recomputed ops.

    Compute ops keep their order. A collective that overlaps with them becomes `async`, and gets a
    `dist.wait`, as [Overlap](overlap.md#the-schedule) describes. Peak memory stays within the limit
    in `dist.lowering`. A program that has waits keeps them.

    An op that repeats an earlier one whose result was freed, such as a weight's second gather or a
    recomputed activation, reads its operands through a `dist.optimization_barrier`, together with
    the work that precedes it. So does an op in a loop that reads only the loop's invariants.
    """

    name = "schedule"

    memory_limit: int | None = None

    def prerequisites(self) -> Sequence[Pass]:
        return (InlinePass(),)

    def transform(self, function: Function) -> None:
        if not function.is_local:
            raise ParcompError("this is a single-device program; run shard first", function.place)
        for op in function.find(ReshardOp):
            raise op.error("has not been lowered to collectives; run insert-collectives")
        if function.stages == 1:
            _schedule(function, self.memory_limit or Lowering.of(function).memory_limit)


def _schedule(function: Function, memory_limit: int | None) -> None:
    collectives = list(filter(is_collective, function.find(DistOp)))
    if collectives and not any(map(is_async, collectives)):
        prices = Prices(Lowering.of(function).cluster_for(function))
        overlap_collectives(function, prices, memory_limit)
    place_barriers(Function(function.module))


def with_schedule(lowered: ModuleOp) -> Function:
    """The function that an engine follows. One without waits or barriers is scheduled in a copy.

    That keeps its peak, since the plan has counted the memory of the program as it stands.
    """
    function = without_calls(lowered)
    if function.stages > 1:
        message = "this program has stages, so it is not one function for all devices"
        raise ParcompError(f"{message}; use Program.run or --emit torch, or plan without stages")
    check_waits(function)
    if function.find(MarkerOp | ReshardOp):
        return function
    module = cloned(function.module)
    _schedule(Function(module), memory_limit=None)
    return Function(module)
