"""What an emitted program with stages does when torchrun starts it."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch.distributed as dist

from parcomp.engines.torch.runtime.mesh import Mesh, join_job
from parcomp.engines.torch.runtime.script import command_line, first_pieces, run_steps
from parcomp.engines.torch.runtime.stages import StagedProgram


def staged_main(
    program: StagedProgram,
    devices: int,
    axes: Sequence[str],
    updates: dict[int, str],
    starts: dict[str, float],
) -> None:
    options, given = command_line(devices, program.arguments)
    mesh = Mesh(devices, axes, join_job())
    pieces = first_pieces(mesh, program.arguments, program.arguments_of(mesh.rank), given, starts)
    whole_result = functools.partial(program.whole_result, mesh)
    run_steps(options, mesh, program.step, pieces, program.results, updates, whole_result)
    dist.barrier()  # A stage that is done must not leave while others still need it.
    dist.destroy_process_group()
