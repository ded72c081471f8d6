"""Which values are equal, also across loops, and how to get one to where it is needed.

A backward pass reads what the forward pass made as a copy that it recomputes, or as a slice of what
an earlier loop has stacked.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from xdsl.ir import BlockArgument

from parcomp._native.ops import map_alike
from parcomp.dialects.control import IndexOp, ScanOp
from parcomp.dialects.nn.base import TensorOp, inverse
from parcomp.dialects.nn.elementwise import CastOp
from parcomp.dialects.nn.sources import ConstantOp
from parcomp.dialects.nn.views import BroadcastOp, Reshaping, TransposeOp
from parcomp.dialects.xla import OpaqueOp
from parcomp.engines.interpreter import evaluate
from parcomp.ir.attributes import Value, spec_of
from parcomp.ir.function import Function
from parcomp.ir.op import Body, Op
from parcomp.passes.raising.indices import Mismatch, View, transposed, unstretched
from parcomp.sharding.spec import FLOATS, ITEMSIZE

LARGEST_EVALUATED = 1 << 24
"""In elements. A larger tensor is understood from the ops that make it, or not at all."""


def is_float_cast(op: object) -> bool:
    if not isinstance(op, CastOp):
        return False
    return op.signature.operands[0].dtype in FLOATS and op.signature.spec.dtype in FLOATS


def _is_widening(cast: Op) -> bool:
    old, new = cast.signature.operands[0].dtype, cast.signature.spec.dtype
    return old == new or ITEMSIZE[old] < ITEMSIZE[new]


def _loop_of(value: Value) -> Any:
    """The loop in whose body the value is defined, or else the function."""
    owner: Any = value.owner
    return owner.parent_op()


def _depth(parent: Any) -> int:
    return 1 + _depth(parent.parent_op()) if isinstance(parent, ScanOp) else 0


def _can_evaluate(op: Op) -> bool:
    if not isinstance(op, TensorOp) or isinstance(op, OpaqueOp) or len(op.results) != 1:
        return False
    return isinstance(op, ConstantOp) or op.signature.spec.size <= LARGEST_EVALUATED


class Values:
    """Numbers a function's values so that those with one number are equal.

    Inside loops that means in trips with equal indices, counting the loops from the outside in.
    """

    def __init__(self, function: Function, is_pinned: Callable[[Op], bool]) -> None:
        self.is_pinned = is_pinned
        self.bands: dict[Hashable, Any] = {}
        """What is known of constant masks, which all layers share."""
        self.position: dict[Any, int] = {op: n for n, op in enumerate(function.walk())}
        self._numbers: dict[Value, int] = {}
        self._by_recipe: dict[Hashable, int] = {}
        self._copies: dict[tuple[int, Any], list[Value]] = defaultdict(list)
        self._origins: dict[Value, Value] = {}
        self._static: set[Value] = set()
        self._arrays: dict[int, np.ndarray] = {}
        for value in function.inputs:
            self._define(value, value)
        self._number_ops(function, depth=0)

    def _define(self, value: Value, recipe: Hashable, loop: Any = None) -> None:
        self._numbers[value] = number = self._by_recipe.setdefault(recipe, len(self._by_recipe))
        self._copies[number, loop or _loop_of(value)].append(value)

    def _alias(self, value: Value, source: Value) -> None:
        self._origins[value] = self.origin(source)
        self._numbers[value] = self._numbers[source]
        self._copies[self._numbers[source], _loop_of(value)].append(value)

    def _number_ops(self, body: Body, depth: int) -> None:
        loop = body.block.parent_op()
        for op, can_evaluate in zip(body.ops, map_alike(_can_evaluate, body.ops)):
            if isinstance(op, ScanOp):
                self._number_loop(op, depth + 1)
                continue
            operands = tuple(map(self._numbers.__getitem__, op.inputs))
            for k, result in enumerate(op.results):
                recipe = op.signature, operands, k, depth and depth * isinstance(op, IndexOp)
                self._define(result, recipe, loop)
            if can_evaluate and self._static.issuperset(map(self.origin, op.inputs)):
                self._static.add(op.result)

    def _number_loop(self, loop: ScanOp, depth: int) -> None:
        body = loop.body
        carried, sliced, invariant = loop.roles(list(zip(body.inputs, loop.inputs)))
        for value, _ in carried:
            self._define(value, value)
        for value, operand in sliced:
            stack: Any = self.origin(operand)
            maker = stack.owner
            if (
                isinstance(maker, ScanOp)
                and stack.index >= maker.carries
                and _depth(maker) == depth
            ):
                self._alias(value, maker.body.outputs[stack.index])
            else:
                self._define(value, ("slice", self._numbers[operand], depth))
        for value, operand in invariant:
            self._alias(value, operand)
        self._number_ops(body, depth)
        for result in loop.results:
            self._define(result, result)

    def origin(self, value: Value) -> Value:
        """Where an input of a loop's body was made, if that is known."""
        return self._origins.get(value, value)

    def maker(self, value: Value) -> Op | None:
        """The op that gives the value, unless it must stay as it is."""
        op = value.owner
        return op if isinstance(op, Op) and not self.is_pinned(op) else None

    def source(self, view: View, rounded: bool = False) -> View:
        """The same elements before any views and widening casts, or with `rounded` any casts."""
        while True:
            view = View(self.origin(view.value), view.order)
            op = self.maker(view.value)
            if isinstance(op, Reshaping):
                view = View(op.inputs[0], view.order)
            elif isinstance(op, TransposeOp):
                perm = inverse(op.signature.attrs["perm"])
                view = View(op.inputs[0], transposed(view.order, op.signature.spec.shape, perm))
            elif isinstance(op, BroadcastOp):
                view = unstretched(view, op.inputs[0], op.signature.attrs["dims"])
            elif isinstance(op, Op) and is_float_cast(op) and (rounded or _is_widening(op)):
                view = View(op.inputs[0], view.order)
            else:
                return view

    def key(self, view: View) -> Hashable:
        return self._numbers[view.value], view.order

    def same(self, view: View, other: View) -> bool:
        """Whether they have the same elements, but for rounding."""
        return self.key(self.source(view, True)) == self.key(self.source(other, True))

    def array(self, value: Value) -> np.ndarray | None:
        """The elements, if they depend on no argument and are not too many."""
        if (value := self.origin(value)) not in self._static:
            return None
        arrays, pending = {}, [value]
        while pending:
            x: Any = pending[-1]
            if (known := self._arrays.get(self._numbers[x])) is not None:
                arrays[pending.pop()] = known
                continue
            operands = [self.origin(operand) for operand in x.owner.inputs]
            if missing := [operand for operand in operands if operand not in arrays]:
                pending.append(missing[0])
            else:
                arrays[pending.pop()] = evaluate(x.owner.signature, [arrays[y] for y in operands])
        self._arrays[self._numbers[value]] = arrays[value]
        return arrays[value]

    def _precedes(self, value: Value, reader: Op) -> bool:
        """For a value of the reader's block. A new op has the position of the one it precedes."""
        if isinstance(value, BlockArgument):
            return True
        return value.owner is not reader and self.position[value.owner] <= self.position[reader]

    def fetch(self, value: Value, reader: Op) -> Value:
        """An equal value that may be used just before `reader`. Loops may gain ports for it.

        Of several, it takes the latest, so that what the user recomputes is not kept instead.
        """
        there: Any = reader.parent_op()
        copies = [value] if _loop_of(value) is there else []
        copies += self._copies.get((self._numbers.get(value, -1), there), ())
        if usable := [copy for copy in copies if self._precedes(copy, reader)]:
            return usable[-1]
        here = _loop_of(value)
        if _depth(here) < _depth(there):
            return there.input_for(self.fetch(value, there), sliced=False)
        if here is there or _depth(here) > _depth(there) or here.trips != there.trips:
            raise Mismatch("its gradient is computed where its operands are not known")
        slices = dict(here.roles(list(zip(here.body.inputs, here.inputs))).sliced)
        stack = slices[value] if value in slices else here.stack_of(value)
        element = there.input_for(self.fetch(stack, there), sliced=True)
        assert spec_of(element) == spec_of(value)
        return element
