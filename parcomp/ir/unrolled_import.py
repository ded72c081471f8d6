"""The way from a module that was imported with rolled loops to the same import, unrolled.

Unrolling while importing folds and merges across trips, so it gives other ops than the pass
`unroll`. Plan files of version 1, their pins and the classic cost model are about those ops.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from xdsl.dialects.builtin import ModuleOp

from parcomp.ir.function import Function

OUTSIDE_LOOPS = "main."
"""Starts the name of each op outside the loops, so that no name means an op in both forms."""

_KEY = "parcomp_unrolled_import"


class _Offer(NamedTuple):
    import_unrolled: Callable[[], ModuleOp]
    outline: list[Any]
    """That of the rolled import, to tell whether someone has changed it since."""


def _outline(function: Function) -> list[Any]:
    numbers: dict[Any, int] = {value: n for n, value in enumerate(function.inputs)}
    outline: list[Any] = []
    ops = list(function.walk())
    for op in ops:
        for value in (*op.results, *(op.body.inputs if op.has_body else ())):
            numbers[value] = len(numbers)
    for op in ops:
        wires = [numbers[x] for x in (*op.inputs, *(op.body.outputs if op.has_body else ()))]
        outline.append((op.name, op.signature.attrs, dict(op.attributes), wires))
    return [function.input_specs, outline, [numbers[x] for x in function.outputs]]


def offer(module: ModuleOp, import_unrolled: Callable[[], ModuleOp]) -> None:
    module.__dict__[_KEY] = _Offer(import_unrolled, _outline(Function(module)))


def is_offered(module: ModuleOp) -> bool:
    return _KEY in module.__dict__


def hand_on(module: ModuleOp, copy: ModuleOp) -> None:
    if is_offered(module):
        copy.__dict__[_KEY] = module.__dict__[_KEY]


def take(module: ModuleOp) -> None:
    """Replaces the ops by those of the unrolled import, unless they have been edited."""
    function, offered = Function(module), module.__dict__.pop(_KEY, None)
    if offered and offered.outline == _outline(function):
        unrolled = Function(offered.import_unrolled())
        unrolled.annotate(function.arguments, function.results)
        function.take_body(unrolled)
