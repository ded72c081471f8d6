"""Turns the ops of a lowered function into torch statements, in the same order."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from parcomp.dialects.control import ScanOp
from parcomp.dialects.dist import BarrierOp, OffsetOp, WaitOp, is_async
from parcomp.dialects.xla import OpaqueOp, only_on_xla
from parcomp.engines.torch.spelling import call, offset_text, python, splat
from parcomp.engines.torch.table import TABLE, Code, has_kernel, takes_literal, without_work
from parcomp.ir.attributes import Value, spec_of
from parcomp.ir.op import Body, Signature
from parcomp.ir.template import replay_decomposed
from parcomp.sharding.spec import Spec

SLOT = re.compile(r"\$(\d+)")
"""Stands for an operand in a statement's code."""
WAIT = WaitOp.name


@dataclass(eq=False)
class Variable:
    hint: str
    spec: Spec | None
    """None if it is no tensor."""
    maker: Statement | None = None
    number: Any = None
    """The number that all its elements are."""


@dataclass(eq=False)
class Statement:
    code: Code
    operands: tuple[Variable, ...]
    results: tuple[Variable, ...]
    kind: str
    phase: str
    op: Signature | None = None
    number: Any = None
    """The operand that its code has as a literal."""
    loop: Listing | None = None
    """The body that it runs."""


class Listing:
    """The statements of a function or a loop's body, and variables for its inputs and outputs."""

    def __init__(self, body: Body, input_names: Sequence[str], loops: list[Listing]) -> None:
        """The listing of each loop, nested ones too, joins `loops`."""
        self.statements: list[Statement] = []
        self.inputs = [Variable(name, spec_of(x)) for name, x in zip(input_names, body.inputs)]
        self.carries = 0
        self.fresh_carries: list[int] = []
        """The carries that start as buffers of their own."""
        self._loops = loops
        self._variables: dict[Value, Variable] = dict(zip(body.inputs, self.inputs))
        for op in body.ops:
            self._op = op
            operands = self.variables(op.inputs)
            if isinstance(op, ScanOp):
                results = self._loop(op, operands)
            elif isinstance(op, BarrierOp):
                results = operands  # Eager torch neither merges nor moves ops.
            elif isinstance(op, WaitOp):
                results = [self._awaited(*operands)]
            else:
                made = self._translated(op.signature, operands)
                if op.name.startswith("dist.") and not is_async(op):
                    made = self._awaited(made)
                results = op.signature.results_of(made)
            self._variables.update(zip(op.results, results))
        self.outputs = self.variables(body.outputs)

    def _awaited(self, started: Variable) -> Variable:
        """What a collective brings. One that needs no other rank has brought it already."""
        if not started.maker or started.maker.code.over is None:
            return started
        arrived = Variable(started.hint, started.spec)
        self.add(WAIT, Code("$0.wait()"), [started], arrived)
        return arrived

    def _loop(self, loop: ScanOp, operands: Sequence[Variable]) -> Sequence[Variable]:
        """A call of the runtime's `scan`, with the body as a function of its own."""
        inner = Listing(loop.body, [operand.hint for operand in operands], self._loops)
        inner.carries, inner._op = loop.carries, loop
        for k, carry in enumerate(inner.outputs[: loop.carries]):
            if _base(carry) in inner.inputs:
                # It could leave the loop as a view of an operand that is overwritten later.
                inner.outputs[k] = Variable(carry.hint, carry.spec)
                inner.add("copy", Code("$0.clone()"), [carry], inner.outputs[k])
        self._loops.append(inner)
        texts = [f"${slot}" for slot in range(len(operands))]
        for k, first in enumerate(operands[: loop.carries]):
            if starts_sum(first):
                inner.fresh_carries.append(k)
                texts[k] += ".clone()"
        slots = loop.roles(texts)
        lists = [f"[{', '.join(group)}]" for group in slots]
        trips = f"range({loop.trips})" + ("[::-1]" if loop.reverse else "")
        text = call("scan", "mesh", loop_name(len(self._loops) - 1), trips, *lists)
        if loop.conditional:
            text = call("while_loop", "mesh", loop_name(len(self._loops) - 1), lists[0], lists[2])
        results = [Variable(loop.label or "loop", spec) for spec in loop.signature.specs]
        code = Code(text if len(results) > 1 else f"{text}[0]", shared=True)
        self.add(loop.name, code, operands, *results).loop = inner
        return results

    def variables(self, values: Sequence[Value]) -> list[Variable]:
        return [self._variables[value] for value in values]

    def add(
        self, kind: str, code: Code, operands: Sequence[Variable], *results: Variable
    ) -> Statement:
        statement = Statement(code, tuple(operands), results, kind, self._op.phase)
        for result in results:
            result.maker = statement
        self.statements.append(statement)
        return statement

    def _translated(self, op: Signature, operands: Sequence[Variable]) -> Any:
        """A variable for the op's result, or a tuple if it has several."""
        name = op.kind.name
        if op.kind is OpaqueOp:
            raise only_on_xla(op.attrs["what"])
        if " " in op.attrs.get("precision", ""):
            raise only_on_xla(f"the dot algorithm {op.attrs['precision']!r}")
        if not has_kernel(op):
            return self._decomposed(op, operands)
        hint = self._op.label or name.partition(".")[2]
        result, *more = (Variable(hint, spec) for spec in op.specs)
        if code := without_work(op):
            self.add("nn.constant", code, (), result)
            return result
        texts, tensors, literal = _with_literal(op, operands)
        if op.attrs.get("shards", 1) > 1:
            _read_shard_on_host(texts, tensors)
        spelled = TABLE[name](op, *texts, **op.attrs)
        code = Code(spelled) if isinstance(spelled, str) else spelled
        if name == "dist.slice" and operands[0].maker:
            # A view would keep the whole buffer alive.
            code = Code(f"{code.text}.clone()")
        statement = self.add(name, code, tensors, result, *more)
        statement.op, statement.number = op, literal
        if (number := splat(op)) is not None:
            result.number = number if number == number else None
        return (result, *more) if more else result

    def _decomposed(self, op: Signature, operands: Any) -> Any:
        if op.kind.name.startswith("dist."):
            raise self._op.error("the torch engine cannot run this op; lower the module first")
        return replay_decomposed(op, operands, self._translated)


def loop_name(number: int) -> str:
    return f"loop_body_{number}"


def _base(variable: Variable) -> Variable:
    """The variable whose memory this one may view."""
    while variable.maker and variable.maker.code.view:
        variable = variable.maker.operands[0]
    return variable


def starts_sum(x: Variable) -> bool:
    """Whether it is a tensor of zeros, which needs memory once something is to be added to it."""
    return x.number == 0 and bool(x.spec and x.spec.ndim)


def _with_literal(
    op: Signature, operands: Sequence[Variable]
) -> tuple[list[str], list[Variable], Any]:
    """The operands' texts, the operands that stay tensors, and the one that is a number if any."""
    texts = [f"${slot}" for slot in range(len(operands))]
    for slot in reversed(range(len(operands))):
        if (number := operands[slot].number) is not None and takes_literal(op, slot):
            others = [spec.shape for i, spec in enumerate(op.operands) if i != slot]
            if not op.operands[slot].ndim or np.broadcast_shapes(*others) == op.spec.shape:
                tensors = [*operands[:slot], *operands[slot + 1 :]]
                return [*texts[:slot], python(number), *texts[slot:-1]], tensors, number
    return texts, list(operands), None


def _read_shard_on_host(texts: list[str], tensors: list[Variable]) -> None:
    """Attention's last operand picks its tiles. Reading it from a GPU would stall the host."""
    maker = tensors[-1].maker
    if maker and maker.op and maker.kind == OffsetOp.name:
        texts[-1] = offset_text(maker.op.attrs["over"], maker.op.attrs["step"])
        tensors.pop()


def needed_for(outputs: Sequence[Variable], given: Sequence[Variable] = ()) -> set[Statement]:
    """The statements that compute `outputs` from the inputs and from what is `given`."""
    needed, known, pending = set(), set(given), list(outputs)
    while pending:
        variable = pending.pop()
        if variable not in known and variable.maker and variable.maker not in needed:
            needed.add(variable.maker)
            pending += variable.maker.operands
    return needed
