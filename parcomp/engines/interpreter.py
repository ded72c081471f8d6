"""Runs ops on NumPy, as one device would."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from parcomp.dialects.control import IndexOp, ScanOp
from parcomp.ir.attributes import Value
from parcomp.ir.flattening import without_calls
from parcomp.ir.function import Function
from parcomp.ir.op import Body, Op, Signature
from parcomp.sharding.spec import numpy_dtype

Evaluator = Callable[[Signature, Sequence[np.ndarray]], Any]
"""What computes one op: `evaluate`, or one from `rounding` that rounds in another way."""


def evaluate(signature: Signature, arrays: Sequence[np.ndarray]) -> Any:
    """The result of one `nn` op, or a tuple of them.

    16-bit floats are computed in f32 and rounded once.
    """
    if not getattr(signature.kind, "reads_bits", False):
        arrays = [
            array.astype(np.float32) if spec.dtype in ("f16", "bf16") else array
            for array, spec in zip(arrays, signature.operands)
        ]
    with np.errstate(all="ignore"):
        made = signature.results_of(signature.kind.evaluate(*arrays, **signature.attrs))
        results = tuple(
            np.asarray(result).astype(numpy_dtype(spec.dtype), copy=False)
            for result, spec in zip(made, signature.specs, strict=True)
        )
    for result, spec in zip(results, signature.specs):
        assert result.shape == spec.shape, f"{signature.kind.name} gave the shape {result.shape}"
    return results if len(results) > 1 else results[0]


def with_last_uses(body: Body) -> Iterator[tuple[Op, list[Value]]]:
    """Each op, with the values that can go once it has run.

    Of a function's arguments only updated ones ever go, and of a loop's no invariant does.
    """
    last: dict[Value, Op | None] = {}
    for op in body.ops:
        last.update(dict.fromkeys((*op.inputs, *op.results), op))
    last.update(dict.fromkeys((*_borrowed(body), *body.outputs)))
    for op in body.ops:
        yield op, [value for value in dict.fromkeys((*op.inputs, *op.results)) if last[value] is op]


def _borrowed(body: Body) -> Sequence[Value]:
    if isinstance(body, Function):
        donated = {result.updates for result in body.results}
        return [value for i, value in enumerate(body.inputs) if i not in donated]
    loop = body.block.parent_op()
    assert isinstance(loop, ScanOp)
    return loop.roles(body.inputs).invariant


def interpret(
    module: ModuleOp, arrays: Sequence[np.ndarray], evaluate: Evaluator = evaluate
) -> list[np.ndarray]:
    """The results of a single-device module, for one array of the right dtype an argument."""
    return _run_body(without_calls(module), list(map(np.asarray, arrays)), evaluate, trip=0)


def _run_body(
    body: Body, arrays: Sequence[np.ndarray], evaluate: Evaluator, trip: int
) -> list[np.ndarray]:
    values = dict(zip(body.inputs, arrays, strict=True))
    for op, finished in with_last_uses(body):
        operands = [values[operand] for operand in op.inputs]
        results: Sequence[np.ndarray]
        if isinstance(op, ScanOp):
            results = _run_loop(op, operands, evaluate)
        elif isinstance(op, IndexOp):
            results = [np.array(trip, np.int32)]
        else:
            results = op.signature.results_of(evaluate(op.signature, operands))
        values.update(zip(op.results, results))
        for value in finished:
            del values[value]
    return [values[output] for output in body.outputs]


def _run_loop(
    loop: ScanOp, operands: Sequence[np.ndarray], evaluate: Evaluator
) -> list[np.ndarray]:
    (carried, sliced, invariant), body, rows = loop.roles(operands), loop.body, {}
    for trip in loop.indices:
        if loop.conditional and not carried[0]:
            return list(carried)
        elements = [stack[trip, ...] for stack in sliced]
        yielded = _run_body(body, [*carried, *elements, *invariant], evaluate, trip)
        carried, rows[trip] = yielded[: loop.carries], yielded[loop.carries :]
    return [*carried, *map(np.stack, zip(*(rows[trip] for trip in range(loop.trips))))]
