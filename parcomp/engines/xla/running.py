"""Runs a lowered program on XLA: as one executable, or with one for each task of a pipeline.

A single program for all stages would force them into lockstep, and pad the smaller ones.
"""

from __future__ import annotations

from collections.abc import Sequence

import jax
import numpy as np
from xdsl.dialects.builtin import ModuleOp

from parcomp.engines.stages import run_stages
from parcomp.engines.xla.replicas import Executable, check_shards, local_devices
from parcomp.errors import ParcompError
from parcomp.ir.function import Function
from parcomp.passes.lowering.pipeline import Pipeline

Shards = list[jax.Array]


class PipelineExecutable:
    """Like `Executable`. A tensor is the list of its shards on the devices of its stage.

    JAX starts a task and returns at once, so the stages work at the same time.
    """

    def __init__(self, lowered: ModuleOp, once: bool = False, donate: bool = False) -> None:
        self.pipeline = pipeline = Pipeline(lowered)
        devices, each = local_devices(pipeline.function.ranks), pipeline.devices
        self.devices = [devices[first : first + each] for first in range(0, len(devices), each)]
        self.tasks = [
            Executable(module, once, donate, self.devices[task.stage])
            for module, task in zip(pipeline.modules, pipeline.flow.tasks)
        ]

    def _moved(
        self, tensors: Sequence[Sequence[np.ndarray | jax.Array]], stage: int
    ) -> list[Shards]:
        with jax.enable_x64(True):
            return [jax.device_put(list(shards), self.devices[stage]) for shards in tensors]

    def place(self, shards: Sequence[Sequence[np.ndarray]]) -> list[Shards]:
        check_shards(self.pipeline.function, shards)
        stages = self.pipeline.tasks.argument_stages
        return [self._moved([parts], stage)[0] for parts, stage in zip(shards, stages)]

    def _run_task(self, number: int, trip: int, tensors: list[Shards]) -> list[Shards]:
        task = self.tasks[number]
        trips = jax.device_put([np.array(trip, np.int32)] * len(task.devices), task.devices)
        return task.start([task.joined(shards) for shards in (trips, *tensors)])

    def __call__(self, arguments: Sequence[Shards]) -> list[Shards]:
        results = run_stages(self.pipeline, arguments, self._run_task, self._moved)
        return jax.block_until_ready(results)


def run(lowered: ModuleOp, shards: Sequence[Sequence[np.ndarray]]) -> list[list[np.ndarray]]:
    """Both `shards` and the answer are indexed by tensor, and then by rank within its stage."""
    try:
        if Function(lowered).stages > 1:
            pipeline = PipelineExecutable(lowered, once=True)
            results = pipeline(pipeline.place(shards))
        else:
            executable = Executable(lowered, once=True)
            results = executable(executable.place(shards))
        return [[np.array(shard) for shard in result] for result in results]
    except jax.errors.JaxRuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise ParcompError(f"XLA failed: {cause}; try the numpy engine") from error
