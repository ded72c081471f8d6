"""Runs a per-device program on NumPy: separate buffers that meet only in collectives."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from parcomp.analysis.liveness import memory_profile
from parcomp.dialects.dist import DistOp, OffsetOp, ReshardOp
from parcomp.engines.interpreter import Evaluator, evaluate, with_last_uses
from parcomp.errors import ParcompError
from parcomp.ir.function import Function
from parcomp.ir.op import Op
from parcomp.support.units import show_bytes

Shards = list[np.ndarray]

MAX_BYTES = 16 << 30
MAX_DEVICES = 4096


def bytes_needed(function: Function) -> int:
    devices = function.devices if function.is_local else 1
    return int(memory_profile(function).max()) * devices


def check_size(function: Function) -> None:
    """Refuses what would exhaust this machine, before anything is allocated."""
    devices = function.devices if function.is_local else 1
    needed = bytes_needed(function)
    if needed > MAX_BYTES or devices > MAX_DEVICES:
        raise ParcompError(
            f"running this on one machine takes {show_bytes(needed)} on {devices} devices, and the "
            f"limit is {show_bytes(MAX_BYTES)} on {MAX_DEVICES}; run the model at a smaller size",
            function.place,
        )


class Simulator:
    """Steps all devices through each op. `peak_bytes` is the most that one of them held."""

    def __init__(self, evaluate: Evaluator = evaluate) -> None:
        self.evaluate = evaluate
        self.peak_bytes = 0

    def run(self, lowered: ModuleOp, shards: Sequence[Sequence[np.ndarray]]) -> list[Shards]:
        function = Function(lowered)
        values = dict(zip(function.inputs, map(list, shards), strict=True))
        live = sum(shard[0].nbytes for shard in values.values())
        self.peak_bytes = live
        for op, finished in with_last_uses(function):
            values[op.result] = _step(
                op, [values[x] for x in op.inputs], function.devices, self.evaluate
            )
            live += values[op.result][0].nbytes
            self.peak_bytes = max(self.peak_bytes, live)
            live -= sum(values.pop(value)[0].nbytes for value in finished)
        return [values[output] for output in function.outputs]


def _step(op: Op, operands: list[Shards], devices: int, evaluate: Evaluator) -> Shards:
    signature = op.signature
    if isinstance(op, OffsetOp):
        return [op.on(rank, **signature.attrs) for rank in range(devices)]
    if isinstance(op, ReshardOp):
        raise op.error("has not been carried out; run insert-collectives")
    if isinstance(op, DistOp):
        with np.errstate(all="ignore"):
            return op.collect(operands[0], **signature.attrs)
    return [evaluate(signature, [operand[rank] for operand in operands]) for rank in range(devices)]


def run(lowered: ModuleOp, shards: Sequence[Sequence[np.ndarray]]) -> list[Shards]:
    """Each result's shard on each rank, from each argument's."""
    return Simulator().run(lowered, shards)
