"""Runs a per-device program on NumPy: separate buffers that meet only in collectives."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from parcomp.analysis.liveness import memory_profile, shares_memory, values_read, working_bytes
from parcomp.dialects.control import IndexOp, ScanOp
from parcomp.dialects.dist import DistOp, MarkerOp, OffsetOp, ReshardOp, WaitOp, is_async
from parcomp.dialects.expert_parallel import ExpertParallelOp
from parcomp.engines.interpreter import Evaluator, evaluate, with_last_uses
from parcomp.engines.limits import check_devices
from parcomp.engines.stages import run_stages
from parcomp.errors import ParcompError
from parcomp.ir.attributes import Value, spec_of
from parcomp.ir.flattening import without_calls
from parcomp.ir.function import Function
from parcomp.ir.op import Body, Op
from parcomp.passes.lowering.pipeline import Pipeline
from parcomp.support.units import show_bytes

Shards = list[np.ndarray]

MAX_BYTES = 16 << 30


def bytes_needed(function: Function) -> int:
    devices = function.devices if function.is_local else 1
    return int(memory_profile(function).max()) * devices


def check_size(function: Function) -> None:
    """Refuses what would exhaust this machine, before anything is allocated."""
    devices = function.devices if function.is_local else 1
    check_devices("numpy", devices)
    needed = bytes_needed(function)
    if needed > MAX_BYTES:
        raise ParcompError(
            f"running this on one machine takes {show_bytes(needed)} on {devices} devices, and the "
            f"limit is {show_bytes(MAX_BYTES)}; run the model at a smaller size",
            function.place,
        )


class _Buffers:
    """Counts the holders of each buffer of one body. A buffer goes by the value that made it."""

    def __init__(self, inputs: Sequence[Value]) -> None:
        self._buffer_of: dict[Value, Value] = {}
        self._holders: Counter[Value] = Counter()
        self.make(inputs)

    def make(self, values: Sequence[Value]) -> None:
        self._buffer_of.update(zip(values, values))
        self.hold(values)

    def share(self, values: Sequence[Value], originals: Sequence[Value]) -> None:
        self._buffer_of.update(zip(values, [self._buffer_of[value] for value in originals]))
        self.hold(values)

    def hold(self, values: Iterable[Value]) -> None:
        for value in values:
            self._holders[self._buffer_of[value]] += 1

    def release(self, values: Iterable[Value]) -> int:
        """The bytes that this frees."""
        freed = 0
        for value in values:
            buffer = self._buffer_of[value]
            self._holders[buffer] -= 1
            if not self._holders[buffer]:
                freed += spec_of(buffer).nbytes
        return freed


class Simulator:
    """Steps all devices through each op. `peak_bytes` is the most that one of them held."""

    def __init__(self, evaluate: Evaluator = evaluate) -> None:
        self.evaluate = evaluate
        self.peak_bytes = self._live_bytes = self._devices = 0

    def run(self, lowered: ModuleOp, shards: Sequence[Sequence[np.ndarray]]) -> list[Shards]:
        function, arguments = without_calls(lowered), list(map(list, shards))
        self._devices, self.peak_bytes, self._live_bytes = function.devices, 0, 0
        self._allocate(_bytes_of(arguments))
        return self._run_body(function, arguments, trip=0)

    def _allocate(self, size: int) -> None:
        self._live_bytes += size
        self.peak_bytes = max(self.peak_bytes, self._live_bytes)

    def _run_body(self, body: Body, inputs: Sequence[Shards], trip: int) -> list[Shards]:
        values = dict(zip(body.inputs, inputs, strict=True))
        buffers = _Buffers(body.inputs)
        for op, finished in with_last_uses(body):
            operands = [values[operand] for operand in op.inputs]
            released = list(finished)
            if isinstance(op, ScanOp):
                # The loop takes over the buffer of a carried operand that nothing else needs.
                taken = set(finished) & set(op.inputs[: op.carries]) - set(op.inputs[op.carries :])
                self._live_bytes -= buffers.release(taken)
                released = [value for value in finished if value not in taken]
                results = self._run_loop(op, operands)
                buffers.make(op.results)
            else:
                results = self._apply(op, operands, trip)
                if shares_memory(op):
                    buffers.share(op.results, op.inputs)
                else:
                    self._allocate(_bytes_of(results) + working_bytes(op.signature))
                    self._live_bytes -= working_bytes(op.signature)
                    buffers.make(op.results)
            if is_async(op):
                buffers.hold(op.inputs)
            elif isinstance(op, WaitOp):
                released += values_read(op)[1:]
            values.update(zip(op.results, results))
            self._live_bytes -= buffers.release(released)
            for value in finished:
                del values[value]
        return [values[output] for output in body.outputs]

    def _run_loop(self, loop: ScanOp, operands: Sequence[Shards]) -> list[Shards]:
        (carried, sliced, invariant), body = loop.roles(operands), loop.body
        self._allocate(sum(spec.nbytes for spec in loop.signature.specs[loop.carries :]))
        rows: dict[int, list[Shards]] = {}
        between_trips = self._live_bytes + _bytes_of(carried)
        for trip in loop.indices:
            if loop.conditional and not carried[0][0]:
                self._live_bytes = between_trips
                return list(carried)
            elements = [[shard[trip, ...] for shard in stack] for stack in sliced]
            self._live_bytes = between_trips + _bytes_of(elements)
            yielded = self._run_body(body, [*carried, *elements, *invariant], trip)
            carried, rows[trip] = yielded[: loop.carries], yielded[loop.carries :]
        self._live_bytes = between_trips
        # A stack takes the dtype of its rows, which an evaluator may have widened.
        columns = zip(*(rows[trip] for trip in range(loop.trips)))
        return [*carried, *([np.stack(shards) for shards in zip(*column)] for column in columns)]

    def _apply(self, op: Op, operands: list[Shards], trip: int) -> list[Shards]:
        signature, ranks = op.signature, range(self._devices)
        if isinstance(op, IndexOp):
            return [[np.array(trip, np.int32) for _ in ranks]]
        if isinstance(op, MarkerOp):
            return operands
        if isinstance(op, OffsetOp):
            return [[op.on(rank, **signature.attrs) for rank in ranks]]
        if isinstance(op, ReshardOp):
            raise op.error("has not been lowered to collectives; run insert-collectives")
        if isinstance(op, ExpertParallelOp):
            return [op.meet(self.evaluate, operands)]
        if isinstance(op, DistOp):
            with np.errstate(all="ignore"):
                return [op.collect(operands[0], **signature.attrs)]
        by_rank = (self.evaluate(signature, [x[rank] for x in operands]) for rank in ranks)
        return list(map(list, zip(*map(signature.results_of, by_rank))))


def _bytes_of(tensors: Iterable[Shards]) -> int:
    """What one device holds of them."""
    return sum(shards[0].nbytes for shards in tensors)


def run(lowered: ModuleOp, shards: Sequence[Sequence[np.ndarray]]) -> list[Shards]:
    """Each result's shard on each rank, from each argument's.

    With stages, those are the ranks of the stage that has the tensor.
    """
    if Function(lowered).stages == 1:
        return Simulator().run(lowered, shards)
    pipeline = Pipeline(lowered)

    def run_task(task: int, trip: int, tensors: list[Shards]) -> list[Shards]:
        trips = [np.array(trip, np.int32)] * pipeline.devices
        return Simulator().run(pipeline.modules[task], [trips, *tensors])

    def move(tensors: list[Shards], stage: int) -> list[Shards]:
        return [[shard.copy() for shard in tensor] for tensor in tensors]

    return run_stages(pipeline, list(map(list, shards)), run_task, move)
