"""Under `jax.distributed`, makes sure that all processes run one program."""

from __future__ import annotations

import hashlib
import zlib

import jax
import numpy as np
from jax.experimental import multihost_utils
from xdsl.dialects.builtin import ModuleOp

from parcomp.errors import ParcompError
from parcomp.ir.function import Function
from parcomp.ir.parser import parse
from parcomp.ir.printer import to_text


def _dissenters(module: ModuleOp) -> list[int]:
    """The processes whose module is not that of process 0. Files and lines do not count."""
    function = Function(module)
    numbers = {x: i for i, x in enumerate((*function.inputs, *(op.result for op in function.ops)))}
    digest = hashlib.sha256(
        repr((function.input_specs, function.arguments, function.results)).encode()
    )
    for op in function.ops:
        step = op.name, op.signature.attrs_text, op.signature.type_text
        digest.update(repr((step, [numbers[x] for x in op.inputs])).encode())
    digest.update(repr([numbers[x] for x in function.outputs]).encode())
    digests = multihost_utils.process_allgather(np.frombuffer(digest.digest(), np.uint8))
    return np.flatnonzero((digests != digests[0]).any(axis=1)).tolist()


def check_same_model(module: ModuleOp) -> None:
    if jax.process_count() > 1 and (others := _dissenters(module)):
        raise ParcompError(
            f"process {others[0]} traced another program than process 0; "
            "give every process the same function, and the same global shapes and dtypes"
        )


def shared_plan(lowered: ModuleOp) -> ModuleOp:
    """Process 0's program: a search that a time limit ends may end elsewhere on each host."""
    if jax.process_count() == 1 or not _dissenters(lowered):
        return lowered
    packed = np.frombuffer(zlib.compress(to_text(lowered).encode()), np.uint8)
    size = multihost_utils.broadcast_one_to_all(np.int32(packed.size))
    first = multihost_utils.broadcast_one_to_all(np.resize(packed, int(size)))
    return parse(zlib.decompress(first.astype(np.uint8).tobytes()).decode())
