"""A pipeline's step time on two gloo ranks: parcomp's 1F1B beside torch.distributed.pipelining's.

Each time is the median of interleaved steps. Exits with 1 if parcomp is the slower.
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.nn.functional as F
from llama_blocks import Model, made
from torch import Tensor

import parcomp
from parcomp.engines.torch.ranks import LocalRanks
from parcomp.engines.torch.writer import loaded

STAGES, LEARNING_RATE, WARM_UP_STEPS = 2, 0.1, 3
OURS, THEIRS = "parcomp", "torch.distributed.pipelining"

Step = Callable[[], Tensor | None]
"""Trains once. It gives the loss on the last stage."""

MODELS = {"batch-heavy": (Model(64, 64, 128, 4), 8), "weight-heavy": (Model(8, 32, 512, 4), 4)}
"""Each with its count of micro-batches."""


def emitted(model: Model, micro_batches: int, cluster: str) -> str:
    stack, x, y = made(model)
    program = parcomp.parallelize(
        parcomp.from_torch(stack, (x, y)),
        cluster=cluster,
        stages=STAGES,
        schedule="1f1b",
        micro_batches=micro_batches,
        optimizer=parcomp.SGD(LEARNING_RATE),
    )
    return program.emit("torch")


def our_step(model: Model, source: str) -> Step:
    code, (stack, x, y) = loaded(source), made(model)
    mesh = code.Mesh(code.DEVICES, code.GROUPS, code.join_job())
    whole, own = stack.state_dict() | {"x": x, "y": y}, code.PIPELINE.arguments_of(mesh.rank)
    pieces = {name: whole[name] if name in own else None for name in code.ARGUMENTS}

    def step() -> Tensor | None:
        donated = list(pieces.values())
        pieces.update(dict.fromkeys(code.UPDATES.values()))
        results = code.donating_step(mesh, donated)
        pieces.update({name: results[i] for i, name in code.UPDATES.items()})
        return results[0]

    return step


def their_step(model: Model, micro_batches: int) -> Step:
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    (stack, x, y), rank, each = made(model), dist.get_rank(), model.layers // STAGES
    blocks = stack.blocks[rank * each : (rank + 1) * each]
    stage = PipelineStage(blocks, rank, STAGES, torch.device("cpu"))
    schedule = Schedule1F1B(stage, micro_batches, F.mse_loss)
    optimizer = torch.optim.SGD(blocks.parameters(), LEARNING_RATE)

    def step() -> Tensor | None:
        losses: list[Tensor] = []
        optimizer.zero_grad()
        if stage.is_first:
            schedule.step(x)
        else:
            schedule.step(target=y, losses=losses, return_outputs=False)
        optimizer.step()
        return torch.stack(losses).mean().detach() if losses else None

    return step


def compare_on_rank(name: str, source: str, count: int) -> dict[str, float]:
    """The median seconds of each. Their losses must agree in every step."""
    model, micro_batches = MODELS[name]
    steps = {OURS: our_step(model, source), THEIRS: their_step(model, micro_batches)}
    seconds: dict[str, list[float]] = {engine: [] for engine in steps}
    for _ in range(WARM_UP_STEPS + count):
        losses = {}
        for engine, step in steps.items():
            dist.barrier()
            start = time.perf_counter()
            losses[engine] = step()
            dist.barrier()
            seconds[engine].append(time.perf_counter() - start)
        torch.testing.assert_close(losses[OURS], losses[THEIRS], rtol=1e-5, atol=0)
    return {engine: statistics.median(times[WARM_UP_STEPS:]) for engine, times in seconds.items()}


def main() -> int:
    from pipeline_time import compare_on_rank  # By a name that the ranks can import.

    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=20, help="how many to time")
    parser.add_argument("--cluster", default=f"cpu:1x{STAGES}", help="what parcomp plans for")
    args = parser.parse_args()
    print(f"| Model | {OURS} ms | `{THEIRS}` ms | Ratio |\n|---|---|---|---|")
    ratios = []
    with LocalRanks(STAGES, preload=["pipeline_time", THEIRS]) as ranks:
        for name, (model, micro_batches) in MODELS.items():
            source = emitted(model, micro_batches, args.cluster)
            by_rank = ranks.call(compare_on_rank, name, source, args.steps)
            ours, theirs = (max(each[engine] for each in by_rank) for engine in (OURS, THEIRS))
            ratios.append(ours / theirs)
            print(
                f"| {name} | {ours * 1e3:.1f} | {theirs * 1e3:.1f} | {ratios[-1]:.2f} |", flush=True
            )
    return int(max(ratios) > 1)


if __name__ == "__main__":
    raise SystemExit(main())
