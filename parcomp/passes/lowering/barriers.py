"""Keeps a compiler from undoing what a program repeats to save memory.

An op *repeats* an earlier equal op on equal operands, or, in a loop, itself in the trip before.
A *replay* is a repeat that stands behind a barrier, with the repeats that follow from it.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence

from parcomp.analysis.liveness import is_view
from parcomp.dialects.control import IndexOp, ScanOp
from parcomp.dialects.dist import BarrierOp, WaitOp, is_async
from parcomp.ir.attributes import Value, spec_of
from parcomp.ir.op import Body, Op

_NEARBY_OPS = 8
"""A repeat this soon after the last use of its original, in the same phase, is an accident."""


def _is_small(op: Op) -> bool:
    return all([spec.size <= 1 for spec in op.signature.specs])


def _made_by_view(value: Value) -> bool:
    return isinstance(value.owner, Op) and is_view(value.owner)


def _phase_of(value: Value) -> str | None:
    return value.owner.phase if isinstance(value.owner, Op) else None


class _Guard:
    """Finds the repeats of one body in order, and puts a barrier before each that needs one."""

    def __init__(self, body: Body, invariants: Sequence[Value] = ()) -> None:
        self.body = body
        self.last_read = {id(x): time for time, op in enumerate(body.ops) for x in op.inputs}
        self.last_read.update(dict.fromkeys(map(id, body.outputs), len(body.ops)))
        self.first_equal: dict[int, int] = {}
        """For a value that equals an earlier one, the `id` of the first."""
        self.latest: dict[Hashable, Op] = {}
        """The last op that did each computation."""
        self.constants: set[int] = set()
        self.invariants = set(map(id, invariants))
        self.replay_of: dict[int, int] = {}
        """For each value of a replay, the time at which that replay began."""
        self.replayed: set[tuple[Hashable, int]] = set()
        self.recent: dict[int, Value] = {}
        """What was computed since the last barrier, apart from replays."""
        self.barriers: list[tuple[Op, list[Value]]] = []

    def find_barriers(self) -> list[tuple[Op, list[Value]]]:
        """Each op that needs a barrier before it, with the values that pass through that."""
        for time, op in enumerate(self.body.ops):
            operands = list(map(id, op.inputs))
            if isinstance(op, WaitOp):
                self._rename(op.result, operands[0])
            elif self.constants.issuperset(operands) and not isinstance(op, IndexOp | ScanOp):
                self._note_constant(op, operands)
            else:
                self._visit(op, operands, time)
        return self.barriers

    def _note_constant(self, op: Op, operands: list[int]) -> None:
        """Compilers fold these, so they need no guard, but equal ones make their readers equal."""
        computation = op.signature, *map(self.first_equal.get, operands, operands)
        first = self.latest.setdefault(computation, op)
        self.first_equal.update(zip(map(id, op.results), map(id, first.results)))
        self.constants.update(map(id, op.results))

    def _rename(self, value: Value, original: int) -> None:
        self.first_equal[id(value)] = self.first_equal.get(original, original)
        if original in self.replay_of:
            self.replay_of[id(value)] = self.replay_of[original]
        elif original in self.constants:
            self.constants.add(id(value))
        elif original in self.invariants:
            self.invariants.add(id(value))
        else:
            self.recent[id(value)] = value

    def _visit(self, op: Op, operands: list[int], time: int) -> None:
        computation = op.signature, *map(self.first_equal.get, operands, operands)
        original = self.latest.get(computation)
        self.latest[computation] = op
        invariant = bool(self.invariants) and self._is_invariant(op, operands)
        if original is None and not invariant:
            self._note_work(op)
            return
        if original is not None:
            for old, new in zip(map(id, original.results), op.results):
                self.first_equal[id(new)] = self.first_equal.get(old, old)
        replay = max([self.replay_of.get(x, -1) for x in operands], default=-1)
        if replay < 0 or (computation, replay) in self.replayed:
            if not self._saves_memory(op, None if invariant else original, time):
                if invariant:
                    self.invariants.update(map(id, op.results))
                return
            self._guard(op, time)
            replay = time
        self.replayed.add((computation, replay))
        self.replay_of.update(dict.fromkeys(map(id, op.results), replay))

    def _is_invariant(self, op: Op, operands: list[int]) -> bool:
        return bool(operands) and all(x in self.invariants or x in self.constants for x in operands)

    def _note_work(self, op: Op) -> None:
        if is_async(op) or isinstance(op, BarrierOp):
            return
        if is_view(op):
            # A view stands for the work that it shows. A broadcast would have to be written out.
            (viewed,) = op.inputs
            if id(viewed) not in self.recent or spec_of(viewed).size != op.signature.spec.size:
                return
        for result in op.results:
            self.recent[id(result)] = result

    def _saves_memory(self, op: Op, original: Op | None, time: int) -> bool:
        """Whether more would be held if the op's result were kept from the time before."""
        if is_view(op) or _is_small(op) or isinstance(op, BarrierOp):
            return False
        if self.constants.issuperset(map(id, op.inputs)):
            return False
        if original is None:
            return True
        results: Sequence[Value] = original.results
        if is_async(original):
            results = [use.operation.results[0] for use in original.result.uses]
        freed = min([self.last_read.get(id(result), 0) for result in results], default=0)
        return freed < time and (original.phase != op.phase or time - freed > _NEARBY_OPS)

    def _guard(self, op: Op, time: int) -> None:
        """The op's operands pass a barrier together with the work that precedes it."""
        varying = [x for x in op.inputs if id(x) not in self.constants]
        frontier = [x for x in varying if not _made_by_view(x)] or varying[:1]
        anchors = self._still_needed(self.recent.values(), time)
        anchors = [x for x in anchors if _phase_of(x) == op.phase] or anchors[-1:]
        if not anchors and self.barriers:
            anchors = self._still_needed(self.barriers[-1][1], time)
        if self.invariants and self.invariants.issuperset(map(id, anchors)):
            inputs = [x for x in self.body.inputs if id(x) not in self.invariants]
            anchors = self._still_needed(inputs, time)[:1]
        self.recent = {}
        self.barriers.append((op, list(dict.fromkeys([*frontier, *anchors]))))

    def _still_needed(self, values: Iterable[Value], time: int) -> list[Value]:
        """XLA drops an operand from a barrier if nothing reads its result."""
        return [x for x in values if self.last_read.get(id(x), -1) >= time]


def _insert(body: Body, barriers: Sequence[tuple[Op, list[Value]]]) -> None:
    """All later uses of a value that passes a barrier read the barrier's result."""
    passing = dict(barriers)
    renamed: dict[int, Value] = {}
    for op in body.ops:
        if values := passing.get(op):
            barrier = BarrierOp.serving(op, [renamed.get(id(x), x) for x in values])
            body.block.insert_op_before(barrier, op)
            renamed.update(zip(map(id, values), barrier.results))
        if not renamed.keys().isdisjoint(map(id, op.inputs)):
            op.operands = [renamed.get(id(x), x) for x in op.inputs]
    assert body.block.last_op is not None
    body.block.last_op.operands = [renamed.get(id(x), x) for x in body.outputs]


def place_barriers(body: Body, invariants: Sequence[Value] = ()) -> None:
    """Guards the repeats of a body and of the loops in it."""
    for op in body.ops:
        if isinstance(op, ScanOp):
            inner = op.body
            place_barriers(inner, op.roles(inner.inputs).invariant)
    if barriers := _Guard(body, invariants).find_barriers():
        _insert(body, barriers)
