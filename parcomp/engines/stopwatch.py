"""Times lowered programs on a real engine's local devices, with their arguments in place."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from parcomp.errors import ParcompError
from parcomp.ir.attributes import spec_of
from parcomp.ir.function import Function
from parcomp.sharding.spec import Spec, numpy_dtype
from parcomp.support.extras import require

Timer = Callable[[], float]
"""Runs one step, and gives the seconds until the last device has finished."""


class Stopwatch(NamedTuple):
    device: str
    devices: int
    memory: int
    """Of one device."""
    load: Callable[[ModuleOp], Timer]


def _filler(spec: Spec) -> np.ndarray:
    """Small enough not to overflow, and 0 as an index."""
    return np.full(spec.shape, 1e-3).astype(numpy_dtype(spec.dtype))


def _host_share(devices: int) -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // devices


def _on_xla(devices: int | None) -> Stopwatch:
    from parcomp.engines.xla.replicas import Executable, local_devices

    found = require("jax").local_devices()
    count = devices or (len(found) if len(found) > 1 or found[0].platform != "cpu" else 8)

    def load(lowered: ModuleOp) -> Timer:
        executable = Executable(lowered)
        specs = map(spec_of, executable.function.inputs)
        arguments = executable.place([[_filler(spec)] * count for spec in specs])

        def timer() -> float:
            start = time.perf_counter()
            executable(arguments)
            return time.perf_counter() - start

        return timer

    first = local_devices(count)[0]
    memory = (first.memory_stats() or {}).get("bytes_limit") or _host_share(count)
    return Stopwatch(first.device_kind, count, memory, load)


_steps_of_this_rank: list[Timer] = []


def _describe_rank() -> tuple[str, int]:
    from parcomp.engines.torch.runtime.mesh import join_job

    torch = require("torch")
    if (device := join_job()).type == "cpu":
        return "cpu", _host_share(torch.distributed.get_world_size())
    properties = torch.cuda.get_device_properties(device)
    return properties.name, properties.total_memory


def _load_on_rank(source: str, specs: list[Spec]) -> int:
    from parcomp.engines.torch.arrays import to_tensor
    from parcomp.engines.torch.runtime.mesh import Mesh, join_job
    from parcomp.engines.torch.writer import loaded

    torch, program = require("torch"), loaded(source)
    mesh = Mesh(program.DEVICES, program.GROUPS, join_job())
    arguments = [to_tensor(_filler(spec)).to(mesh.device) for spec in specs]

    def timer() -> float:
        torch.distributed.barrier()
        start = time.perf_counter()
        program.step(mesh, *arguments)
        torch.get_device_module(mesh.device).synchronize()
        torch.distributed.barrier()
        return time.perf_counter() - start

    _steps_of_this_rank.append(timer)
    return len(_steps_of_this_rank) - 1


def _time_on_rank(number: int) -> float:
    return _steps_of_this_rank[number]()


def _on_torch(ranks: Any) -> Stopwatch:
    from parcomp.engines.torch.writer import step_source

    def load(lowered: ModuleOp) -> Timer:
        specs = [spec_of(value) for value in Function(lowered).inputs]
        number, *_ = ranks.call(_load_on_rank, step_source(lowered, script=False), specs)
        return lambda: max(ranks.call(_time_on_rank, number))

    (device, memory), *_ = ranks.call(_describe_rank)
    return Stopwatch(device, ranks.count, memory, load)


@contextmanager
def stopwatch(engine: str, devices: int | None = None) -> Iterator[Stopwatch]:
    """By default on every accelerator, or else on 8 virtual devices of XLA or 4 ranks of torch."""
    if engine == "xla":
        yield _on_xla(devices)
    elif engine == "torch":
        from parcomp.engines.torch.ranks import LocalRanks

        with LocalRanks(devices or require("torch").cuda.device_count() or 4) as ranks:
            yield _on_torch(ranks)
    else:
        raise ParcompError(f"the engine {engine!r} has no devices to time; use xla or torch")
