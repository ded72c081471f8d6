"""What an emitted program does when torchrun starts it."""

from __future__ import annotations

import argparse
import os
import time
from collections.abc import Callable, Container, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from parcomp.engines.torch.runtime.mesh import Mesh, Split, join_job, shard, unshard


def read_inputs(path: str, arguments: dict[str, Split]) -> dict[str, Tensor]:
    given = torch.load(path, "cpu", weights_only=True, mmap=True)
    if not isinstance(given, dict) or not all(isinstance(x, Tensor) for x in given.values()):
        raise ValueError(f"{path} must hold a dict of tensors by argument name")
    for name, whole in given.items():
        if name not in arguments:
            raise ValueError(f"{path} has {name}, which is none of {', '.join(arguments)}")
        shape, dtype, _ = arguments[name]
        if (whole.shape, whole.dtype) != (shape, dtype):
            found = f"{whole.dtype} {list(whole.shape)}"
            raise ValueError(f"{name} in {path} is {found}; it must be {dtype} {list(shape)}")
    return given


def made_up(split: Split, start: float | None) -> Tensor:
    """A stand-in for an argument. Floats are small and positive, which suits most ops."""
    if start is not None or not split.dtype.is_floating_point:
        return torch.full(split.shape, start or 0, dtype=split.dtype)
    return (torch.rand(split.shape) / max((1, *split.shape[1:]))).to(split.dtype)


def command_line(
    devices: int, arguments: dict[str, Split]
) -> tuple[argparse.Namespace, dict[str, Tensor]]:
    """The options, and the whole tensors of `--inputs`."""
    parser = argparse.ArgumentParser(description=f"Runs the program on {devices} ranks.")
    parser.add_argument(
        "--inputs",
        help="whole tensors by argument name, from torch.save; others are made up",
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
    mesh: Mesh,
    arguments: dict[str, Split],
    own: Container[str],
    given: dict[str, Tensor],
    starts: dict[str, float],
) -> dict[str, Any]:
    """Each rank makes up every missing tensor, so that all start from the same ones."""
    torch.manual_seed(0)
    pieces = dict.fromkeys(arguments)
    for name, split in arguments.items():
        whole = given[name] if name in given else made_up(split, starts.get(name))
        if name in own:
            pieces[name] = shard(whole, split, mesh.rank).to(mesh.device, copy=True)
    return pieces


def run_steps(
    options: argparse.Namespace,
    mesh: Mesh,
    step: Callable[..., list[Any]],
    pieces: dict[str, Any],
    results: Sequence[Split],
    updates: dict[int, str],
    whole_result: Callable[[int, Any], Tensor],
) -> None:
    """`whole_result` takes a result's number and this rank's piece. All ranks call it."""
    for number in range(1, options.steps + 1):
        start = time.perf_counter()
        # Only `donated` may hold the old state, or the step could not free it.
        outputs, donated = [], list(pieces.values())
        pieces.update(dict.fromkeys(updates.values()))
        outputs = step(mesh, donated)
        pieces.update({name: outputs[i] for i, name in updates.items()})
        scalars = [
            f", result {i} = {whole_result(i, outputs[i]).item():.6g}"
            for i, split in enumerate(results)
            if not split.shape and i not in updates
        ]
        if mesh.rank == 0:
            print(f"step {number}: {time.perf_counter() - start:.3f} s{''.join(scalars)}")
    if options.outputs:
        wholes = []
        for i, piece in enumerate(outputs):
            whole = whole_result(i, piece)
            if mesh.rank == 0:
                wholes.append(whole.cpu().clone())
        if mesh.rank == 0:
            torch.save(wholes, options.outputs + ".part")
            os.replace(options.outputs + ".part", options.outputs)


def main(
    step: Callable[..., list[Tensor]],
    devices: int,
    axes: Sequence[str],
    arguments: dict[str, Split],
    results: Sequence[Split],
    updates: dict[int, str],
    starts: dict[str, float],
) -> None:
    def whole_result(number: int, piece: Tensor) -> Tensor:
        return unshard(piece, results[number])

    options, given = command_line(devices, arguments)
    mesh = Mesh(devices, axes, join_job())
    pieces = first_pieces(mesh, arguments, arguments, given, starts)
    run_steps(options, mesh, step, pieces, results, updates, whole_result)
    dist.destroy_process_group()
