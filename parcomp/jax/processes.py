"""Under `jax.distributed`, makes sure that all processes run one program, and fail together."""

from __future__ import annotations

import hashlib
import zlib
from collections.abc import Callable
from typing import TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from xdsl.dialects.builtin import ModuleOp

from parcomp.dialects.xla import OWN_PRECISION
from parcomp.errors import ParcompError
from parcomp.ir.function import Function
from parcomp.ir.op import Body
from parcomp.ir.parser import parse
from parcomp.ir.printer import to_text

T = TypeVar("T")


def _wiring(body: Body) -> list[object]:
    """The ops of a body and of its loops, with values as numbers."""
    values = (*body.inputs, *(result for op in body.ops for result in op.results))
    numbers = {value: number for number, value in enumerate(values)}
    steps: list[object] = []
    for op in body.ops:
        operands = [numbers[x] for x in op.inputs]
        asked = op.placement, op.attribute(OWN_PRECISION)
        steps.append((op.name, op.signature.attrs_text, op.signature.type_text, asked, operands))
        if op.has_body:
            steps.append(_wiring(op.body))
    return [*steps, [numbers[x] for x in body.outputs]]


def digest_of(module: ModuleOp) -> bytes:
    """Equal for equal programs. Files and lines do not count."""
    function = Function(module)
    program = function.input_specs, function.arguments, function.results, _wiring(function)
    return hashlib.sha256(repr(program).encode()).digest()


def _dissenters(module: ModuleOp) -> list[int]:
    """The processes whose module is not that of process 0."""
    digests = multihost_utils.process_allgather(np.frombuffer(digest_of(module), np.uint8))
    return np.flatnonzero((digests != digests[0]).any(axis=1)).tolist()


def check_same_model(module: ModuleOp) -> None:
    if jax.process_count() > 1 and (others := _dissenters(module)):
        raise ParcompError(
            f"process {others[0]} traced another program than process 0; "
            "give every process the same function, and the same global shapes and dtypes"
        )


def agreed(text: str) -> str:
    """Process 0's text."""
    return text if jax.process_count() == 1 else _broadcast(text, source=0)


def shared_plan(lowered: ModuleOp) -> ModuleOp:
    """Process 0's program: a search that a time limit ends may end elsewhere on each host."""
    if jax.process_count() == 1 or not _dissenters(lowered):
        return lowered
    return parse(_broadcast(to_text(lowered), source=0))


def _broadcast(text: str, source: int) -> str:
    is_source = jax.process_index() == source
    packed = np.frombuffer(zlib.compress(text.encode(errors="backslashreplace")), np.uint8)
    size = multihost_utils.broadcast_one_to_all(np.int32(packed.size), is_source)
    received = multihost_utils.broadcast_one_to_all(np.resize(packed, int(size)), is_source)
    return zlib.decompress(received.astype(np.uint8).tobytes()).decode()


def _first_failure(failure: str) -> str:
    """Waits for all processes. An empty text stands for success."""
    failed = np.flatnonzero(multihost_utils.process_allgather(np.int32(bool(failure))))
    if not failed.size:
        return ""
    return f"{_broadcast(failure, int(failed[0]))} (in process {failed[0]})"


def on_all(work: Callable[[], T], place: str) -> T:
    """Each process's own result, once all have theirs. If it fails in any, all raise."""
    if jax.process_count() == 1:
        return work()
    try:
        result = work()
    except Exception as error:
        _first_failure(error.message if isinstance(error, ParcompError) else repr(error))
        raise
    if failure := _first_failure(""):
        raise ParcompError(failure, place)
    return result
