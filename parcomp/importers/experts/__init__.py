"""Gives the expert layers of any imported model the form that plans can split.

`masked` finds ragged products that are written out densely. `sorting` then cancels the model's own
sort of its tokens, for which `counting` proves what the sizes of the groups are, with the help of
`values`. docs/experts.md says what is recognised.
"""

from __future__ import annotations

import warnings
from typing import NamedTuple

from parcomp.dialects.nn.experts import Grouped
from parcomp.errors import ParcompWarning
from parcomp.importers.experts.masked import Unmasker, group_masks
from parcomp.importers.experts.sorting import Unsorter, sorts_for_experts
from parcomp.ir.function import Function
from parcomp.ir.op import Op, place_of

_DENSE = (
    "this ragged product stays dense, so it costs as much as every group on every row; only a "
    "product of floats with one precision for both sides is sparse"
)
_SORTED = (
    "these rows stay sorted by expert over the whole batch, so a plan that splits the batch must "
    "gather them; between the sort and its inverse, use only ops that treat each row by itself"
)


class Shortfall(NamedTuple):
    """What is right, but costs more than the user will expect."""

    op: Op
    message: str

    def warn(self) -> None:
        place = place_of(self.op.location)
        message = f"{place}: {self.message}" if place else self.message
        warnings.warn(message, ParcompWarning, stacklevel=1)


def has_experts(function: Function) -> bool:
    return bool(function.find(Grouped)) or any(group_masks(function))


def route_experts(function: Function) -> list[Shortfall]:
    """Rewrites the module, so `function` goes out of date. Gives one shortfall of each kind."""
    module = function.module
    if any(group_masks(function)):
        unmasked = Unmasker(function)
        function.replace(unmasked.b, unmasked.outputs)
        function = Function(module)
    shortfalls = [Shortfall(op, _DENSE) for op in group_masks(function)][:1]
    if sorts_for_experts(function):
        unsorted = Unsorter(function)
        function.replace(unsorted.b, unsorted.outputs)
        shortfalls += [Shortfall(op, _SORTED) for op in unsorted.moves[:1]]
    return shortfalls
