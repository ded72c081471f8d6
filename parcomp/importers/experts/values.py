"""What can be told of a value while importing: which others equal it, and its elements."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Hashable, Mapping
from typing import Any

import numpy as np

from parcomp.dialects.nn.elementwise import Elementwise
from parcomp.dialects.nn.sources import ConstantOp, IotaOp
from parcomp.dialects.nn.views import BroadcastOp
from parcomp.dialects.xla import OpaqueOp
from parcomp.engines.interpreter import evaluate
from parcomp.ir.attributes import Value
from parcomp.ir.op import Op, signature_of
from parcomp.sharding.spec import Spec

_STRETCHING = (BroadcastOp, ConstantOp, IotaOp)
"""NumPy gives their results as views, however large."""


def operands_of(value: Value) -> tuple[Value, ...]:
    return value.owner.inputs if isinstance(value.owner, Op) else ()


def in_order(
    value: Value,
    known: Container[Value] = (),
    operands: Callable[[Value], tuple[Value, ...]] = operands_of,
) -> list[Value]:
    """`value` and all that it is made from, operands first, but nothing from `known` on."""
    ordered: dict[Value, None] = {}
    pending = [] if value in known else [value]
    while pending:
        missing = [x for x in operands(pending[-1]) if x not in ordered and x not in known]
        if missing:
            pending += missing
        else:
            ordered[pending.pop()] = None
    return list(ordered)


def compact(array: np.ndarray) -> np.ndarray:
    """With size 1 in the dims along which NumPy only repeats it."""
    return array[(*(slice(None) if stride else slice(1) for stride in array.strides), ...)]


def elementwise_result(op: Any, arrays: Mapping[Value, np.ndarray]) -> np.ndarray:
    """An elementwise op on arrays that stand for its operands, in any shapes that broadcast."""
    operands = [compact(arrays[x]) for x in op.inputs]
    specs = (Spec(x.shape, spec.dtype) for x, spec in zip(operands, op.signature.operands))
    return evaluate(signature_of(type(op), tuple(specs), op.signature.attrs), operands)


class Values:
    """Value numbering, and the evaluation of values that depend on no argument."""

    def __init__(self, largest: int) -> None:
        self._largest = largest
        """In elements. No larger array is computed."""
        self._numbers: dict[Value, int] = {}
        self._by_definition: dict[Hashable, int] = {}
        self._static: set[Value] = set()

    def number(self, value: Value) -> int:
        """Values with one number are equal, as a recomputed one is to the first."""
        for x in in_order(value, self._numbers):
            op, definition = x.owner, x
            if isinstance(op, Op) and not (op.has_body or isinstance(op, OpaqueOp)):
                operands = tuple(self._numbers[operand] for operand in op.inputs)
                attrs = tuple(op.signature.attrs.items())
                definition = op.name, attrs, operands, op.results.index(x)  # type: ignore[assignment]
                is_source = isinstance(op, ConstantOp | IotaOp)
                if is_source or (op.inputs and self._static.issuperset(op.inputs)):
                    self._static.add(x)
            self._numbers[x] = self._by_definition.setdefault(definition, len(self._by_definition))
        return self._numbers[value]

    def is_static(self, value: Value) -> bool:
        self.number(value)
        return value in self._static

    def array(self, value: Value) -> np.ndarray | None:
        """The elements, unless they depend on an argument or are too many."""
        if not self.is_static(value):
            return None
        steps = in_order(value)
        readers = Counter(x for step in steps for x in operands_of(step))
        arrays: dict[Value, np.ndarray] = {}
        for step in steps:
            if (array := self._result(step.owner, arrays)) is None:
                return None
            arrays[step] = array
            for x in operands_of(step):
                readers[x] -= 1
                if not readers[x]:
                    del arrays[x]
        return arrays[value]

    def _result(self, op: Any, arrays: Mapping[Value, np.ndarray]) -> np.ndarray | None:
        shape, operands = op.signature.spec.shape, [arrays[x] for x in op.inputs]
        if isinstance(op, Elementwise):
            if np.broadcast(*map(compact, operands)).size > self._largest:
                return None
            return np.broadcast_to(elementwise_result(op, arrays), shape)
        small = max(spec.size for spec in op.signature.tensors) <= self._largest
        if len(op.results) == 1 and (small or isinstance(op, _STRETCHING)):
            return evaluate(op.signature, operands)
        return None
