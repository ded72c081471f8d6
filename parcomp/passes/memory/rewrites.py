"""The rewrites that a plan includes: micro-batches, a loss in parts, and recomputation."""

from __future__ import annotations

from collections.abc import Sequence

from parcomp.analysis.graph import Graph
from parcomp.analysis.phases import infer_phases
from parcomp.errors import ParcompError, suggest
from parcomp.ir.function import Function
from parcomp.passes.memory.recompute import RecomputePass, mark
from parcomp.passes.memory.split_batch import split_batch
from parcomp.passes.memory.split_loss import split_loss


def split_in_time(function: Function, micro_batches: int, loss_parts: int) -> Function:
    """Makes the loops. They hide where the backward pass begins, so that is settled first."""
    if micro_batches > 1 or loss_parts > 1:
        infer_phases(Graph(function), assume_step=True)
    if loss_parts > 1:
        split_loss(function, loss_parts)
    if micro_batches > 1:
        split_batch(Function(function.module), micro_batches)
    return Function(function.module)


def replay(function: Function, names: Sequence[str] = (), setting: str = "auto") -> Function:
    """Replays the named ops, those that the model itself has marked, and those of `setting`."""
    if names:
        infer_phases(Graph(function), assume_step=True)
        ops = {op.label: op for op in function.walk()}
        for name in names:
            if name not in ops:
                raise ParcompError(f"there is no op {name!r} to recompute; {suggest(name, ops)}")
        mark(ops[name] for name in names)
    RecomputePass(setting).transform(function)
    return Function(function.module)
