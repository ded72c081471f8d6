"""Tidies the IR of an exported model: starting values go in, and written-out norms become ops."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from parcomp.dialects.nn.binary import AddOp, MulOp
from parcomp.dialects.nn.reductions import ReduceMeanOp
from parcomp.dialects.nn.sources import ConstantOp
from parcomp.dialects.nn.unary import RsqrtOp
from parcomp.importers.torch.graph import name_by_module
from parcomp.importers.transformers.starting_values import StartingValue
from parcomp.initializers import Initializer
from parcomp.ir import weights
from parcomp.ir.attributes import Value, spec_of
from parcomp.ir.builder import Builder
from parcomp.ir.function import Function, erase_unused
from parcomp.ir.op import Op
from parcomp.ir.verifier import name_ops

_LARGEST_CONSTANT = 1 << 16
"""In elements. A buffer up to this size becomes a constant, so that printed IR keeps its value."""


def _either_order(op: Any, kind: type[Op]) -> Iterator[tuple[Any, Any]]:
    if isinstance(op, kind):
        left, right = op.inputs
        yield left, right
        yield right, left


def _rms_norm(op: Op) -> tuple[Value, dict[str, Any]] | None:
    """The operand and the attributes, if `op` gives `x * rsqrt(mean(x * x) + epsilon)`."""
    for x, scale in _either_order(op, MulOp):
        if not isinstance(scale.owner, RsqrtOp):
            continue
        for mean, epsilon in _either_order(scale.owner.inputs[0].owner, AddOp):
            if not (isinstance(mean.owner, ReduceMeanOp) and isinstance(epsilon.owner, ConstantOp)):
                continue
            square, attrs = mean.owner.inputs[0].owner, mean.owner.signature.attrs
            squares_x = isinstance(square, MulOp) and square.inputs == (x, x)
            if squares_x and attrs["keep_dims"] and not spec_of(epsilon).shape:
                number = ConstantOp.evaluate(**epsilon.owner.signature.attrs)
                # The shortest decimal of the f32, which is what the config says.
                return x, {"axes": attrs["axes"], "epsilon": float(str(number))}
    return None


def _as_array(value: StartingValue, input_: Value) -> np.ndarray:
    return value.whole(spec_of(input_)) if isinstance(value, Initializer) else value


def finish(module: ModuleOp, starts: Mapping[str, StartingValue]) -> None:
    function = Function(module)
    updated = {result.updates for result in function.results}
    kept, constants = {}, []
    for position, (argument, value) in enumerate(zip(function.arguments, function.inputs)):
        fixed = argument.role == "buffer" and position not in updated
        if fixed and value.first_use is None:
            continue
        if fixed and argument.name in starts and spec_of(value).size <= _LARGEST_CONSTANT:
            constants.append((value, _as_array(starts[argument.name], value)))
        else:
            kept[position] = argument

    b = Builder(spec_of(function.inputs[position]) for position in kept)
    values: dict[Value, Value] = {
        function.inputs[position]: new for position, new in zip(kept, b.block.args)
    }
    for value, array in constants:
        values[value] = b.full(array.shape, array, spec_of(value).dtype)
    for op in function.ops:
        b.location = op.location
        # The ops are named anew below, so each goes back to its module's path.
        op.set_attribute("name", op.label.rpartition(".")[0] or None)
        if norm := _rms_norm(op):
            x, attrs = norm
            values[op.result] = b.rms_norm(
                values[x], **attrs, name=op.label or None, recompute=op.attribute("recompute")
            )
        else:
            values[op.result] = b.emit(op.signature, [values[x] for x in op.inputs], op.attributes)
    outputs = [values[output] for output in function.outputs]
    erase_unused(b, outputs)

    arguments, arrays = [], dict(weights.attached(module))
    for argument in kept.values():
        start = starts.get(argument.name)
        if isinstance(start, Initializer):
            argument = dataclasses.replace(argument, init=str(start))
        elif start is not None:
            arrays[argument.name] = start.copy
        arguments.append(argument)
    moved = {old: new for new, old in enumerate(kept)}
    results = [
        result
        if result.updates is None
        else dataclasses.replace(result, updates=moved[result.updates])
        for result in function.results
    ]
    function.replace(b, outputs, arguments, results)
    weights.attach(module, arrays)
    function = Function(module)
    name_by_module(function.ops, {argument.name for argument in arguments})
    name_ops(function)
