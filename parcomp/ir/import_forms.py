"""The way from an imported module to other forms of the same import.

Unrolling while importing folds and merges across trips, so it gives other ops than the pass
`unroll`. Pins of release 1 and the classic cost model are about those ops. Plan files of version 1
are too, and they also name the dense products that release 1 made of experts.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from xdsl.dialects.builtin import ModuleOp

from parcomp.ir.function import Function

OUTSIDE_LOOPS = "main."
"""Starts the name of each op outside the loops, so that no name means an op in both forms."""

UNROLLED = "unrolled"
DENSE = "dense"
"""Unrolled as well, and with no grouped products."""

_KEY = "parcomp_import_forms"


class _Offer(NamedTuple):
    imports: dict[str, Callable[[], ModuleOp]]
    outline: list[Any]
    """That of the module as it was imported, to tell whether someone has changed it since."""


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


def offer(module: ModuleOp, form: str, import_again: Callable[[], ModuleOp]) -> None:
    if _KEY not in module.__dict__:
        module.__dict__[_KEY] = _Offer({}, _outline(Function(module)))
    module.__dict__[_KEY].imports[form] = import_again


def is_offered(module: ModuleOp, form: str) -> bool:
    return _KEY in module.__dict__ and form in module.__dict__[_KEY].imports


def hand_on(module: ModuleOp, copy: ModuleOp) -> None:
    if _KEY in module.__dict__:
        copy.__dict__[_KEY] = module.__dict__[_KEY]


def take(module: ModuleOp, form: str) -> None:
    """Replaces the ops by those of another form, unless they have been edited."""
    function, offered = Function(module), module.__dict__.pop(_KEY)
    if offered.outline == _outline(function):
        other = Function(offered.imports[form]())
        other.annotate(function.arguments, function.results)
        function.take_body(other)
