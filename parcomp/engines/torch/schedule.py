"""Writes statements as the lines of a function: what to overwrite, and what to free."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

from parcomp.engines.torch.statements import SLOT, WAIT, Listing, Statement, Variable, needed_for

_FEWEST_FREED_BYTES = 1024
_WIDTH = 96


def in_order(
    statements: Sequence[Statement], inputs: Sequence[Variable], outputs: Sequence[Variable]
) -> list[Statement]:
    """What `outputs` need, in the program's order. Only constants are put off until their use."""
    needed = needed_for(outputs, inputs)
    order: list[Statement] = []
    constants: dict[Variable, Statement] = {}
    for statement in filter(needed.__contains__, statements):
        if not statement.operands and len(statement.results) == 1:
            constants[statement.results[0]] = statement
        else:
            order += [constants.pop(x) for x in statement.operands if x in constants]
            order.append(statement)
    return order + [constants.pop(x) for x in outputs if x in constants]


class _Memory:
    """Which variables share a buffer, and which buffers nothing will read again."""

    def __init__(
        self,
        order: Sequence[Statement],
        outputs: Sequence[Variable],
        writable: Collection[Variable],
    ) -> None:
        self.last = {x: i for i, step in enumerate(order) for x in (*step.operands, *step.results)}
        self.last.update(dict.fromkeys(outputs, len(order)))
        self._buffer: dict[Variable, Variable] = {}
        self._busy_until: Counter[Variable] = Counter({x: self.last.get(x, 0) for x in writable})
        self._writable = set(writable)
        self._in_flight: dict[Variable, list[tuple[Statement, int]]] = defaultdict(list)
        """The collectives that read a buffer, each with the time of its wait."""
        for i, step in enumerate(order):
            if step.kind == WAIT:
                started = step.operands[0].maker
                assert started
                self._in_flight[self._buffer_of(started.operands[0])].append((started, i))
            for result in step.results:
                if step.code.view:
                    self._buffer[result] = self._buffer_of(step.operands[0])
                # Writing to a part of a buffer would keep all of it alive.
                whole = not step.code.view or (
                    step.operands[0] in self._writable and _size(step.operands[0]) == _size(result)
                )
                if whole and not step.code.shared:
                    self._writable.add(result)
                buffer = self._buffer_of(result)
                self._busy_until[buffer] = max(self._busy_until[buffer], self.last[result])

    def _buffer_of(self, variable: Variable) -> Variable:
        return self._buffer.get(variable, variable)

    def unshared(self, outputs: Sequence[Variable]) -> list[bool]:
        holders = Counter(map(self._buffer_of, outputs))
        return [x in self._writable and holders[self._buffer_of(x)] == 1 for x in outputs]

    def may_overwrite(self, step: Statement, slot: int, now: int) -> bool:
        x = step.operands[slot]
        buffer = self._buffer_of(x)
        return (
            x in self._writable
            and x.spec == step.results[0].spec
            and self._busy_until[buffer] <= now
            and all(reader is step or done < now for reader, done in self._in_flight[buffer])
            and all(y is x or self._buffer_of(y) is not buffer for y in step.operands)
        )


def unshared_outputs(listing: Listing) -> list[bool]:
    """For each output, whether its buffer is new and its own, so that a reader may overwrite it."""
    order = in_order(listing.statements, listing.inputs, listing.outputs)
    return _Memory(order, listing.outputs, ()).unshared(listing.outputs)


def _size(variable: Variable) -> int:
    return variable.spec.nbytes if variable.spec else _FEWEST_FREED_BYTES


def lines(
    order: Sequence[Statement],
    outputs: Sequence[Variable],
    names: Mapping[Variable, str],
    borrowed: Sequence[Variable],
    writable: Collection[Variable] = (),
) -> Iterator[str]:
    """The code of statements that are `in_order`. The caller holds on to what is `borrowed`.

    Of the inputs, only those that are `writable` may be overwritten.
    """
    memory, kept, phase = _Memory(order, outputs, writable), set(borrowed), ""
    several = len({step.phase for step in order if step.operands}) > 1
    for now, step in enumerate(order):
        if several and step.operands and step.kind != WAIT and step.phase != phase:
            yield from ["", f"# The {(phase := step.phase)} phase."]
        in_place = step.code.in_place
        slots = (i for i in range(len(step.operands)) if f"${i}" in in_place)
        slot = next((i for i in slots if memory.may_overwrite(step, i, now)), None)
        text = step.code.text if slot is None else in_place[f"${slot}"]
        operands = [names[x] for x in step.operands]
        text = SLOT.sub(lambda match, known=operands: known[int(match[1])], text)  # type: ignore[misc]
        spec = None if step.kind == WAIT else step.results[0].spec
        note = f"  # {spec.dtype}{list(spec.shape)}" if spec else ""
        yield _assignment(", ".join(names[x] for x in step.results), text, note)
        touched = dict.fromkeys((*step.operands, *step.results))
        if step.kind == WAIT:
            continue  # Its result took over the name of its operand.
        dead = [x for x in touched if memory.last[x] == now and x not in kept and _holds_memory(x)]
        if dead:
            yield f"del {', '.join(names[x] for x in dead)}"


def _holds_memory(variable: Variable) -> bool:
    """A `del` of every scalar would only clutter the code, but a small view may hide a big base."""
    maker = variable.maker
    return _size(variable) >= _FEWEST_FREED_BYTES or bool(maker and maker.code.view)


def _assignment(targets: str, text: str, note: str) -> str:
    if len(line := f"{targets} = {text}{note}") <= _WIDTH:
        return line
    if called := re.fullmatch(r"([\w.]+)\(((?:[^()]|\([^()]*\))*)\)", text):
        return f"{targets} = {called[1]}(\n    {called[2]}\n){note}"
    return f"{targets} = (\n    {text}\n){note}"
