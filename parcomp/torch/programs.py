"""Writes a planned call as the Python functions that each rank runs."""

from __future__ import annotations

import enum
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field, fields

from parcomp.api.plan import Collective, Plan
from parcomp.api.program import Program
from parcomp.dialects.dist import BarrierOp
from parcomp.engines.torch.stage_writer import staged_source
from parcomp.engines.torch.statements import Statement, Variable, needed_for
from parcomp.engines.torch.writer import Writer
from parcomp.ir.function import Function
from parcomp.ir.memory_record import LOSS_PARTS, MICRO_BATCHES
from parcomp.ir.op import Op
from parcomp.passes.lowering.pipeline import Pipeline
from parcomp.sharding.layout import Layout
from parcomp.sharding.spec import Dims
from parcomp.support.files import StrPath, read_text, write_text

_COTANGENT = "cotangent"


@dataclass(frozen=True)
class PlanSummary:
    """The figures of a `parcomp.Plan`, in a form that every rank can be sent."""

    devices: int
    cost: float
    optimal: bool
    step_seconds: float | None
    bytes_sent: int
    peak_memory: int
    micro_batches: int
    stages: int
    schedule: str | None
    recompute: str
    memory_by_kind: dict[str, int] = field(repr=False)
    strategies: dict[str, list[list[int]]] = field(repr=False)
    slices: dict[str, Dims] = field(repr=False)
    collectives: list[Collective] = field(repr=False)
    fusion: dict[str, int] = field(repr=False)
    _text: str = field(repr=False)

    @staticmethod
    def of(plan: Plan, text: str) -> PlanSummary:
        figures = {key.name: getattr(plan, key.name) for key in fields(PlanSummary)[:-1]}
        return PlanSummary(**figures, _text=text)

    def save(self, path: StrPath) -> None:
        """Writes the plan file of the search that it came from, which the option `plan` reads."""
        write_text(path, self._text)


def plan_text(plan: Plan) -> str:
    with tempfile.TemporaryDirectory() as folder:
        plan.save(path := f"{folder}/plan.json")
        return read_text(path)


class Form(enum.Enum):
    """Which functions a program's source defines. Each takes the mesh first."""

    TWO_PASSES = enum.auto()
    """`forward(*arguments) -> outputs + updates, saved`, and
    `backward(saved, *cotangents) -> gradients`."""
    WHOLE_STEP = enum.auto()
    """`step(*arguments, *cotangents) -> outputs + updates + gradients`, as a loop over
    micro-batches or parts of the loss holds both passes."""
    STAGED = enum.auto()
    """The `step` of a pipeline, over all arguments and results of the lowered module."""


@dataclass(frozen=True)
class PlannedModule:
    """All that rank 0 sends to the others. Numbers are positions of arguments and results."""

    source: str
    form: Form
    plan: PlanSummary
    layouts: dict[str, Layout]
    """Of the model's arguments, in their order."""
    outputs: int
    updates: dict[int, int]
    """The result that is the next value of each argument that has one."""
    cotangents: dict[int, int]
    """The argument of each output that has a gradient."""
    gradients: dict[int, int]
    """The result of each argument that has one."""


def written(program: Program, count: int, text: str) -> PlannedModule:
    """`count` arguments are the model's, and `text` is the plan file."""
    function = Function(program.lowered)
    results = list(enumerate(function.results))
    outputs = sum(result.partner is None for _, result in results)
    updates = {r.updates: i for i, r in results if r.updates is not None and r.updates < count}
    cotangents = {
        int(argument.name.removeprefix(_COTANGENT)): n
        for n, argument in enumerate(function.arguments)
        if n >= count and argument.role != "state"
    }
    # As in autograd, what does not reach an output has no gradient, rather than a zero one.
    seeded = _reached_by(function.ops, [function.inputs[n] for n in cotangents.values()])
    gradients = {
        result.gradient: i
        for i, result in results
        if result.gradient is not None and function.outputs[i] in seeded
    }
    first = [*range(outputs), *updates.values()]
    if function.stages > 1:
        form, source = Form.STAGED, staged_source(Pipeline(program.lowered), script=False)
    else:
        writer = Writer(program.lowered)
        inputs, ends = writer.body.inputs, writer.body.outputs
        seeds = [inputs[n] for n in cotangents.values()]
        forward, backward = ([ends[i] for i in each] for each in (first, gradients.values()))
        if max(function.setting(key, 1) for key in (MICRO_BATCHES, LOSS_PARTS)) > 1:
            form = Form.WHOLE_STEP
            writer.define("step", [*inputs[:count], *seeds], [*forward, *backward])
        else:
            form = Form.TWO_PASSES
            saved = _saved(writer.body.statements, inputs[:count], seeds, forward, backward)
            writer.define("forward", inputs[:count], forward, keeps=saved)
            writer.define("backward", seeds, backward, takes=saved)
        source = writer.source()
    layouts = {a.name: a.layout for a in function.arguments[:count] if a.layout is not None}
    summary = PlanSummary.of(program.plan, text)
    return PlannedModule(source, form, summary, layouts, outputs, updates, cotangents, gradients)


def _reached_by(ops: Sequence[Op], sources: Sequence[object]) -> set[object]:
    """A barrier passes each operand on by itself."""
    reached = set(sources)
    for op in ops:
        if isinstance(op, BarrierOp):
            reached.update(y for x, y in zip(op.inputs, op.results) if x in reached)
        elif not reached.isdisjoint(op.inputs):
            reached.update(op.results)
    return reached


def _saved(
    statements: Sequence[Statement],
    inputs: Sequence[Variable],
    seeds: Sequence[Variable],
    forward: Sequence[Variable],
    backward: Sequence[Variable],
) -> list[Variable]:
    """What the backward pass takes from the forward one. It makes constants afresh."""
    seeded = set(seeds)
    for statement in statements:
        if not seeded.isdisjoint(statement.operands):
            seeded.update(statement.results)
    early = needed_for(forward)
    early.update(s for s in statements if s.phase == "forward" and s.results[0] not in seeded)
    known = [*inputs, *(x for s in statements if s in early and s.operands for x in s.results)]
    read = {x for statement in needed_for(backward, known) for x in statement.operands}
    return [x for x in known if x in read]
