"""The torch.distributed engine: a lowered program as a Python module that needs only torch."""

from __future__ import annotations

import importlib.util
from collections.abc import Sequence

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from parcomp.engines.torch.ranks import LocalRanks
from parcomp.engines.torch.writer import step_source
from parcomp.errors import ParcompError
from parcomp.ir.attributes import spec_of
from parcomp.ir.function import Function
from parcomp.sharding.spec import numpy_dtype
from parcomp.support.extras import require

__all__ = ["emit", "run"]

Pieces = Sequence[Sequence[np.ndarray]]


def emit(lowered: ModuleOp) -> str:
    """A standalone module to import, or to start with torchrun. Writing it needs no torch."""
    return step_source(lowered, script=True)


def run(
    lowered: ModuleOp, pieces: Pieces, ranks: LocalRanks | None = None
) -> list[list[np.ndarray]]:
    """Runs the program with a process for each device. Both lists are [tensor][rank].

    `ranks` that are already up save the seconds that starting them takes.
    """
    function = Function(lowered)
    _check(function, pieces, ranks.count if ranks else function.devices)
    source = step_source(lowered, script=False)
    work = [(source, [each[rank] for each in pieces]) for rank in range(function.devices)]
    if ranks:
        return list(map(list, zip(*ranks.map(_run_rank, work))))
    if not _has_torch():
        require("torch")
    with LocalRanks(function.devices, preload=[__name__]) as started:
        return list(map(list, zip(*started.map(_run_rank, work))))


def _has_torch() -> bool:
    """Only the ranks need to spend seconds on importing it."""
    try:
        return importlib.util.find_spec("torch") is not None
    except ImportError:
        return False


def _check(function: Function, pieces: Pieces, ranks: int) -> None:
    if ranks != function.devices:
        raise ParcompError(f"the program is for {function.devices} ranks, not {ranks}; replan it")
    if len(pieces) != len(function.inputs):
        raise ParcompError(f"the program takes {len(function.inputs)} arguments, not {len(pieces)}")
    for argument, value, each in zip(function.arguments, function.inputs, pieces):
        spec = spec_of(value)
        wanted = spec.shape, numpy_dtype(spec.dtype)
        if len(each) != ranks or any((piece.shape, piece.dtype) != wanted for piece in each):
            raise ParcompError(f"{argument.name!r} needs a {spec} for each of {ranks} ranks")


def _run_rank(source: str, pieces: Sequence[np.ndarray]) -> list[np.ndarray]:
    from parcomp.engines.torch.arrays import to_array, to_tensor
    from parcomp.engines.torch.runtime.mesh import Mesh, join_job
    from parcomp.engines.torch.writer import loaded

    program = loaded(source)
    mesh = Mesh(program.DEVICES, program.GROUPS, join_job())
    results = program.step(mesh, *(to_tensor(piece).to(mesh.device) for piece in pieces))
    return list(map(to_array, results))
