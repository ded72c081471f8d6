"""The peak memory of one device on each engine, for memory.py."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import parcomp

RANK = 1
"""Of each stage."""
_DELIVERING = (
    "all_reduce",
    "all_gather_single",
    "all_to_all_single",
    "reduce_scatter_single",
    "irecv",
)


def compiled_bytes(analysis: Any) -> int:
    """What XLA's memory analysis gives a device: an output that replaces an argument is free."""
    held = analysis.argument_size_in_bytes + analysis.output_size_in_bytes
    return held - analysis.alias_size_in_bytes + analysis.temp_size_in_bytes


def xla_peak(program: parcomp.Program) -> int | None:
    """None for a pipeline, which is no single executable that XLA could analyse."""
    from parcomp.engines.xla import Executable

    if program.plan.stages > 1:
        return None
    return compiled_bytes(Executable(program.lowered, donate=True).memory_analysis())


class _Work(NamedTuple):
    """Like a real backend's, and unlike the fake one's, it holds its buffers until it is gone."""

    buffers: tuple[Any, ...]

    def wait(self) -> None:
        pass


@contextlib.contextmanager
def one_rank_of(devices: int, rank: int = RANK) -> Iterator[None]:
    """Makes this process a rank of a job whose messages move nothing, and deliver zeros."""
    import torch.distributed as dist
    from torch.testing._internal.distributed.fake_pg import FakeStore

    def collective(output: Any, *others: Any, **options: Any) -> _Work:
        output.zero_()
        return _Work((output, *others))

    def send(*buffers: Any) -> _Work:
        return _Work(buffers)

    dist.init_process_group(
        "fake", store=FakeStore(), rank=min(rank, devices - 1), world_size=devices
    )
    try:
        with mock.patch.multiple(dist, isend=send, **dict.fromkeys(_DELIVERING, collective)):
            yield
    finally:
        dist.destroy_process_group()


def torch_step(program: parcomp.Program) -> Callable[[], None]:
    """Runs one step on made-up arguments, as the emitted script does, in `one_rank_of`."""
    import torch

    from parcomp.engines.torch.runtime.mesh import Mesh, piece_shape
    from parcomp.engines.torch.writer import loaded

    code = loaded(program.emit("torch"))
    mesh = Mesh(code.DEVICES, code.GROUPS, torch.device("cpu"))
    own = code.PIPELINE.arguments_of(mesh.rank) if program.plan.stages > 1 else code.ARGUMENTS

    def step() -> None:
        shards = {
            name: torch.zeros(piece_shape(split), dtype=split.dtype) if name in own else None
            for name, split in code.ARGUMENTS.items()
        }
        donated = list(shards.values())
        for name in code.UPDATES.values():
            del shards[name]
        code.donating_step(mesh, donated)

    return step


def torch_peak(program: parcomp.Program) -> int:
    """The most that torch's allocator has handed out at once, in the fullest stage."""
    each = program.devices // program.plan.stages
    firsts = range(0, program.devices, each)
    return max(_peak_of_rank(program, first + min(RANK, each - 1)) for first in firsts)


def _peak_of_rank(program: parcomp.Program, rank: int) -> int:
    """Inside kernels too."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # It would log each start and stop.
    from torch.profiler import ProfilerActivity, profile

    with one_rank_of(program.devices, rank):
        step = torch_step(program)
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
            step()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events))
