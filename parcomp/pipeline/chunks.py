"""Gives every op a chunk, from the `chunk` that the ops of the forward pass carry.

The same rules serve a single-device step and its per-device program:

1. An op that depends on a marked one is *anchored*. In the forward pass it stays with its operands.
   Later, it goes down to the lowest chunk that one of its operands ties it to, so a gradient meets
   the weights and the activations of each chunk where they are.
2. An anchored op moves on to its readers if less then crosses between chunks.
3. Any other op, such as the cast of a weight, and any argument, go to their first reader.

Any choice would give the right results, since any value may be sent between any two stages.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from parcomp.ir.attributes import Value, spec_of
from parcomp.ir.function import Function
from parcomp.ir.op import Op
from parcomp.pipeline.sections import is_source, origins, position_of, sections_of


def _marked_chunk(op: Op) -> int | None:
    """A loop that is not pipelined goes as a whole to the last chunk of its body."""
    ops = op.body.walk() if op.has_body else (op,)
    marks = [each.attribute("chunk") for each in ops]
    chunk = max((mark for mark in marks if mark is not None), default=None)
    if chunk is not None and chunk < 0:
        raise op.error(f"its chunk is {chunk}; number the chunks from 0")
    return chunk


def marked_chunks(function: Function) -> set[int]:
    """Empty unless the step has been cut, by hand or by a pass."""
    return {chunk for chunk in map(_marked_chunk, function.walk()) if chunk is not None}


def _bytes(values: Sequence[Value]) -> int:
    return sum([spec_of(value).nbytes for value in values])


class Chunks:
    """`of_op` has a chunk for each op of `sections`, and `of_argument` one for each argument."""

    def __init__(self, function: Function) -> None:
        self.function, self.sections = function, sections_of(function)
        self._origins = origins(self.sections)
        self._section_of = {op: n for n, section in enumerate(self.sections) for op in section.ops}
        self._ops = list(self._section_of)
        # Each task makes its own constants, so a constant that two ops share ties nothing.
        sources = {x for op in function.walk() if is_source(op) for x in op.results}
        origin = self._origins.get
        self._operands = {
            op: [value for x in op.inputs if (value := origin(x, x)) not in sources]
            for op in self._ops
        }
        self._readers: dict[Value, list[Op]] = defaultdict(list)
        for op in self._ops:
            for operand in self._operands[op]:
                self._readers[operand].append(op)
        marks = ((op, _marked_chunk(op)) for op in self._ops)
        self._marked = {op: chunk for op, chunk in marks if chunk is not None}
        self.of_op: dict[Any, int] = dict(self._marked)
        """It may be asked for the owner of any value, which for an input is a block."""
        self._place_anchored()
        self._place_the_rest()
        self.of_argument = self._argument_chunks()

    def origin(self, value: Value) -> Value:
        return self._origins.get(value, value)

    def named_origin(self, value: Value) -> tuple[str, Op | None]:
        """The argument or the op that the value comes from. Lowering adds ops without a name."""
        maker = self.origin(value).owner
        while isinstance(maker, Op) and maker.inputs and not maker.label:
            value = maker.inputs[0]
            maker = self.origin(value).owner
        if isinstance(maker, Op):
            return maker.label or "constant", maker
        return self.function.arguments[position_of(self.origin(value))].name, None

    def _highest_readers(self) -> dict[Value, int]:
        """For each value that the forward pass reads, the last chunk that has it."""
        highest: dict[Value, int] = {}
        for op in reversed(self._ops):
            chunk = self._marked.get(op)
            if chunk is None and op.phase == "forward":
                chunk = max((highest[x] for x in op.results if x in highest), default=None)
            if chunk is not None:
                for operand in self._operands[op]:
                    highest[operand] = max(highest.get(operand, 0), chunk)
        inputs = self.function.inputs
        for value, argument in zip(inputs, self.function.arguments):
            if argument.like is not None and inputs[argument.like] in highest:
                highest[value] = highest[inputs[argument.like]]
        return highest

    def _place_anchored(self) -> None:
        highest = self._highest_readers()
        for op in self._ops:
            operands = self._operands[op]
            makers = [self.of_op[x.owner] for x in operands if x.owner in self.of_op]
            # A scalar, such as the factor that clips all gradients, is cheap to send anywhere.
            tied = [x for x in operands if x in highest]
            tied = [x for x in tied if spec_of(x).size > 1] or tied
            lowest = min((highest[x] for x in tied), default=None)
            if makers and op not in self._marked:
                assert lowest is not None
                self.of_op[op] = max(makers) if op.phase == "forward" else lowest
            for result in op.results:
                if op in self.of_op:
                    highest[result] = max(highest.get(result, 0), self.of_op[op])
                elif lowest is not None:
                    highest.setdefault(result, lowest)

    def _place_the_rest(self) -> None:
        for op in reversed(self._ops):
            readers = [reader for result in op.results for reader in self._readers[result]]
            if op not in self.of_op:
                self.of_op[op] = self.of_op[readers[0]] if readers else 0
            elif op not in self._marked and self._is_better_with(op, readers):
                self.of_op[op] = self.of_op[readers[0]]

    def _is_better_with(self, op: Op, readers: Sequence[Op]) -> bool:
        chunks = {self.of_op[reader] for reader in readers}
        if len(chunks) != 1 or self.of_op[op] in chunks:
            return False
        if any(self._section_of[reader] != self._section_of[op] for reader in readers):
            return False
        (chunk,) = chunks
        lacking = [
            x
            for x in self._operands[op]
            if chunk not in map(self.of_op.get, (x.owner, *self._readers[x]))
        ]
        return _bytes(lacking) < _bytes(op.results)

    def _argument_chunks(self) -> list[int]:
        """An optimizer's state stays with its parameter."""
        own = [self.first_reader(value) for value in self.function.inputs]
        likes = (argument.like for argument in self.function.arguments)
        return [chunk if like is None else own[like] for chunk, like in zip(own, likes)]

    def first_reader(self, value: Value) -> int:
        """The chunk of the first op that reads the value, or 0."""
        readers = self._readers[self.origin(value)]
        return self.of_op[readers[0]] if readers else 0
