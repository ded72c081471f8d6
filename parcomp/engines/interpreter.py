"""Runs ops on NumPy, as one device would."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from parcomp.ir.attributes import Value
from parcomp.ir.function import Function
from parcomp.ir.op import Op, Signature
from parcomp.sharding.spec import numpy_dtype

Evaluator = Callable[[Signature, Sequence[np.ndarray]], np.ndarray]
"""What computes one op: `evaluate`, or one from `rounding` that rounds in another way."""


def evaluate(signature: Signature, arrays: Sequence[np.ndarray]) -> np.ndarray:
    """One `nn` op. 16-bit floats are computed in f32 and rounded once."""
    if not getattr(signature.kind, "reads_bits", False):
        arrays = [
            array.astype(np.float32) if spec.dtype in ("f16", "bf16") else array
            for array, spec in zip(arrays, signature.operands)
        ]
    with np.errstate(all="ignore"):
        result = np.asarray(signature.kind.evaluate(*arrays, **signature.attrs))
        result = result.astype(numpy_dtype(signature.spec.dtype), copy=False)
    assert result.shape == signature.spec.shape, (
        f"{signature.kind.name} gave the shape {result.shape}"
    )
    return result


def with_last_uses(function: Function) -> Iterator[tuple[Op, list[Value]]]:
    """Each op, with the values that can go once it has run. Only updated arguments ever do."""
    last: dict[Value, Op | None] = {}
    for op in function.ops:
        last.update(dict.fromkeys((*op.inputs, op.result), op))
    donated = {result.updates for result in function.results}
    kept = (value for i, value in enumerate(function.inputs) if i not in donated)
    last.update(dict.fromkeys((*kept, *function.outputs)))
    for op in function.ops:
        yield op, [value for value in dict.fromkeys((*op.inputs, op.result)) if last[value] is op]


def interpret(
    module: ModuleOp, arrays: Sequence[np.ndarray], evaluate: Evaluator = evaluate
) -> list[np.ndarray]:
    """The results of a single-device module, for one array of the right dtype an argument."""
    function = Function(module)
    values = dict(zip(function.inputs, map(np.asarray, arrays), strict=True))
    for op, finished in with_last_uses(function):
        values[op.result] = evaluate(op.signature, [values[operand] for operand in op.inputs])
        for value in finished:
            del values[value]
    return [values[output] for output in function.outputs]
