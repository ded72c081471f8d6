"""What an emitted program does when torchrun starts it."""

from __future__ import annotations

import argparse
import os
import time
from collections.abc import Callable, Sequence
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


def made_up(split: Split, zeros: bool) -> Tensor:
    """A stand-in for an argument. Floats are small and positive, which suits most ops."""
    if zeros or not split.dtype.is_floating_point:
        return torch.zeros(split.shape, dtype=split.dtype)
    return (torch.rand(split.shape) / max((1, *split.shape[1:]))).to(split.dtype)


def main(
    step: Callable[..., list[Tensor]],
    devices: int,
    axes: Sequence[str],
    arguments: dict[str, Split],
    results: Sequence[Split],
    updates: dict[int, str],
    zeros: Sequence[str],
) -> None:
    parser = argparse.ArgumentParser(description=f"Runs the program on {devices} ranks.")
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
        given = read_inputs(options.inputs, arguments) if options.inputs else {}
    except Exception as error:
        raise SystemExit(f"error: --inputs: {error}") from None

    mesh = Mesh(devices, axes, join_job())
    torch.manual_seed(0)  # All ranks must make up the same tensors.
    pieces: dict[str, Any] = {}
    for name, split in arguments.items():
        whole = given[name] if name in given else made_up(split, name in zeros)
        pieces[name] = shard(whole, split, mesh.rank).to(mesh.device, copy=True)
    for number in range(1, options.steps + 1):
        start = time.perf_counter()
        # Only `donated` may hold the old state, or the step could not free it.
        outputs, donated = [], list(pieces.values())
        pieces.update(dict.fromkeys(updates.values()))
        outputs = step(mesh, donated)
        pieces.update({name: outputs[i] for i, name in updates.items()})
        scalars = [
            f", result {i} = {x.item():.6g}"
            for i, x in enumerate(outputs)
            if x.ndim == 0 and i not in updates
        ]
        if mesh.rank == 0:
            print(f"step {number}: {time.perf_counter() - start:.3f} s{''.join(scalars)}")
    if options.outputs:
        wholes = [unshard(x, split).cpu().clone() for x, split in zip(outputs, results)]
        if mesh.rank == 0:
            torch.save(wholes, options.outputs + ".part")
            os.replace(options.outputs + ".part", options.outputs)
    dist.destroy_process_group()
