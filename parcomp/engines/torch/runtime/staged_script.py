"""What an emitted program with stages does when torchrun starts it."""

from __future__ import annotations

import argparse
import os
import time
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from parcomp.engines.torch.runtime.mesh import Mesh, Split, join_job, shard
from parcomp.engines.torch.runtime.script import made_up, read_inputs
from parcomp.engines.torch.runtime.stages import StagedProgram


def command_line(
    devices: int, arguments: dict[str, Split]
) -> tuple[argparse.Namespace, dict[str, Tensor]]:
    """The options, and the whole tensors of `--inputs`."""
    parser = argparse.ArgumentParser(description=f"Runs the pipeline on {devices} ranks.")
    parser.add_argument(
        "--inputs",
        help="whole tensors by argument name, from torch.save; others are random or zero",
    )
    parser.add_argument("--outputs", help="where torch.save puts the list of whole results")
    parser.add_argument("--steps", type=int, default=1, help="each takes the state of the last")
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    if (world := int(os.environ.get("WORLD_SIZE", 1))) != devices:
        raise SystemExit(
            f"error: the program is for {devices} ranks, not {world}; "
            f"run: torchrun --nproc-per-node {devices} {parser.prog}"
        )
    try:
        return options, read_inputs(options.inputs, arguments) if options.inputs else {}
    except Exception as error:
        raise SystemExit(f"error: --inputs: {error}") from None


def first_pieces(
    program: StagedProgram, mesh: Mesh, given: dict[str, Tensor], zeros: Sequence[str]
) -> dict[str, Any]:
    """Each rank makes up every missing tensor, so that all plans start from the same ones."""
    torch.manual_seed(0)
    own, pieces = program.arguments_of(mesh.rank), dict.fromkeys(program.arguments)
    for name, split in program.arguments.items():
        whole = given[name] if name in given else made_up(split, name in zeros)
        if name in own:
            pieces[name] = shard(whole, split, mesh.rank).to(mesh.device, copy=True)
    return pieces


def save_results(program: StagedProgram, mesh: Mesh, outputs: Sequence[Any], path: str) -> None:
    wholes = []
    for i, piece in enumerate(outputs):
        whole = program.whole_result(mesh, i, piece)
        if mesh.rank == 0:
            wholes.append(whole.cpu())
    if mesh.rank == 0:
        torch.save(wholes, path + ".part")
        os.replace(path + ".part", path)


def staged_main(
    program: StagedProgram,
    devices: int,
    axes: Sequence[str],
    updates: dict[int, str],
    zeros: Sequence[str],
) -> None:
    options, given = command_line(devices, program.arguments)
    mesh = Mesh(devices, axes, join_job())
    pieces = first_pieces(program, mesh, given, zeros)
    for number in range(1, options.steps + 1):
        start = time.perf_counter()
        # Only `donated` may hold the old state, or the step could not free it.
        outputs, donated = [], list(pieces.values())
        pieces.update(dict.fromkeys(updates.values()))
        outputs = program.step(mesh, donated)
        pieces.update({name: outputs[i] for i, name in updates.items()})
        scalars = [
            f", result {i} = {program.whole_result(mesh, i, outputs[i]).item():.6g}"
            for i, split in enumerate(program.results)
            if not split.shape and i not in updates
        ]
        if mesh.rank == 0:
            print(f"step {number}: {time.perf_counter() - start:.3f} s{''.join(scalars)}")
    if options.outputs:
        save_results(program, mesh, outputs, options.outputs)
    dist.barrier()  # A stage that is done must not leave while others still need it.
    dist.destroy_process_group()
