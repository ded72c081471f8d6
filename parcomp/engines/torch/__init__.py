"""The torch.distributed engine: a lowered program as a Python module that needs only torch."""

from __future__ import annotations

import importlib.util
from collections.abc import Sequence
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from parcomp.engines.torch.ranks import LocalRanks
from parcomp.engines.torch.stage_writer import staged_source
from parcomp.engines.torch.writer import step_source
from parcomp.errors import ParcompError
from parcomp.ir.attributes import spec_of
from parcomp.ir.function import Function
from parcomp.passes.lowering.pipeline import Pipeline
from parcomp.sharding.spec import numpy_dtype
from parcomp.support.extras import require

__all__ = ["emit", "run"]

Pieces = Sequence[Sequence[np.ndarray]]


def emit(lowered: ModuleOp) -> str:
    """A standalone module to import, or to start with torchrun. Writing it needs no torch."""
    if Function(lowered).stages > 1:
        return staged_source(Pipeline(lowered), script=True)
    return step_source(lowered, script=True)


def run(
    lowered: ModuleOp, pieces: Pieces, ranks: LocalRanks | None = None
) -> list[list[np.ndarray]]:
    """Runs the program with a process for each device. Both lists are [tensor][rank].

    With stages, a tensor has the pieces of just the stage that holds it.
    `ranks` that are already up save the seconds that starting them takes.
    """
    function = Function(lowered)
    _check(function, pieces, ranks.count if ranks else function.ranks)
    if function.stages == 1:
        source = step_source(lowered, script=False)
        arguments, results = [0] * len(function.inputs), [0] * len(function.outputs)
    else:
        pipeline = Pipeline(lowered)
        source = staged_source(pipeline, script=False)
        arguments = pipeline.tasks.argument_stages
        results = [stage for stage, _, _ in pipeline.flow.results]
    devices = function.devices
    work = [
        (source, [each[rank] if home == stage else None for each, home in zip(pieces, arguments)])
        for stage in range(function.stages)
        for rank in range(devices)
    ]
    by_result = zip(*_on_ranks(work, ranks))
    return [list(each[stage * devices :][:devices]) for each, stage in zip(by_result, results)]


def _on_ranks(work: Sequence[Sequence[Any]], ranks: LocalRanks | None) -> list[Any]:
    if ranks:
        return ranks.map(_run_rank, work)
    if not _has_torch():
        require("torch")
    with LocalRanks(len(work), preload=[__name__]) as started:
        return started.map(_run_rank, work)


def _has_torch() -> bool:
    """Only the ranks need to spend seconds on importing it."""
    try:
        return importlib.util.find_spec("torch") is not None
    except ImportError:
        return False


def _check(function: Function, pieces: Pieces, ranks: int) -> None:
    if ranks != function.ranks:
        raise ParcompError(f"the program is for {function.ranks} ranks, not {ranks}; replan it")
    if len(pieces) != len(function.inputs):
        raise ParcompError(f"the program takes {len(function.inputs)} arguments, not {len(pieces)}")
    devices = function.devices
    for argument, value, each in zip(function.arguments, function.inputs, pieces):
        spec = spec_of(value)
        wanted = spec.shape, numpy_dtype(spec.dtype)
        if len(each) != devices or any((piece.shape, piece.dtype) != wanted for piece in each):
            raise ParcompError(f"{argument.name!r} needs a {spec} for each of {devices} ranks")


def _run_rank(source: str, pieces: Sequence[np.ndarray | None]) -> list[np.ndarray | None]:
    from parcomp.engines.torch.arrays import to_array, to_tensor
    from parcomp.engines.torch.runtime.mesh import Mesh, join_job
    from parcomp.engines.torch.writer import loaded

    program = loaded(source)
    mesh = Mesh(program.DEVICES, program.GROUPS, join_job())
    tensors = [None if piece is None else to_tensor(piece).to(mesh.device) for piece in pieces]
    return [None if x is None else to_array(x) for x in program.step(mesh, *tensors)]
