"""Plans a model's forward and backward pass as one program, and writes the two as functions."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import zip_longest

from xdsl.dialects.builtin import ModuleOp

from parcomp.api.options import Objective, Options
from parcomp.api.plan import Collective, Plan
from parcomp.engines.torch.statements import Statement, Variable, needed_for
from parcomp.engines.torch.writer import Writer
from parcomp.errors import ParcompError
from parcomp.ir.function import Function
from parcomp.passes.manager import parallelize
from parcomp.passes.settings import resolve
from parcomp.passes.training.set_precision import require_weights_kept
from parcomp.sharding.layout import Layout, grid
from parcomp.sharding.spec import Dims, Spec
from parcomp.support.files import StrPath, read_text, write_text


@dataclass(frozen=True)
class PlanSummary:
    """The figures of a `parcomp.Plan`, in a form that every rank can be sent."""

    devices: int
    cost: float
    optimal: bool
    step_seconds: float | None
    bytes_sent: int
    peak_memory: int
    strategies: dict[str, list[list[int]]] = field(repr=False)
    slices: dict[str, Dims] = field(repr=False)
    collectives: list[Collective] = field(repr=False)
    fusion: dict[str, int] = field(repr=False)
    _text: str = field(repr=False)

    @staticmethod
    def of(plan: Plan) -> PlanSummary:
        with tempfile.TemporaryDirectory() as folder:
            plan.save(path := f"{folder}/plan.json")
            figures = {key.name: getattr(plan, key.name) for key in fields(PlanSummary)[:-1]}
            return PlanSummary(**figures, _text=read_text(path))

    def save(self, path: StrPath) -> None:
        """Writes a plan file, which the option `plan` reads."""
        write_text(path, self._text)


@dataclass(frozen=True)
class PlannedModule:
    """All that rank 0 sends to the others. Numbers are positions of arguments and results.

    `source` defines `forward(mesh, *arguments) -> outputs + updates, saved`, the same without
    `saved` as `infer`, and `backward(mesh, saved, *cotangents) -> gradients`.
    """

    source: str
    plan: PlanSummary
    layouts: dict[str, Layout]
    """Of the model's arguments, in their order."""
    outputs: int
    updates: tuple[int, ...]
    cotangents: dict[int, str]
    """The argument of each output that has a gradient."""
    gradients: dict[int, int]
    """The result of each argument that has one."""


def by_rows(spec: Spec, devices: int, what: str) -> Layout:
    """Each rank's own part of a batch."""
    if spec.ndim and spec.shape[0] % devices:
        raise ParcompError(
            f"with local_batch, each rank gets its own rows of {what}, but {spec} does not divide "
            f"among {devices}; return a scalar or a tensor whose dim 0 is the batch"
        )
    return Layout(grid([devices, *[1] * (spec.ndim - 1)][: spec.ndim]))


def plan(
    module: ModuleOp,
    options: Options,
    wrt: Sequence[str],
    pins: Mapping[str, Layout],
    output_pins: Sequence[Layout],
) -> PlannedModule:
    function = Function(module)
    require_weights_kept(function, resolve(function, options).precision)
    count, outputs = len(function.arguments), len(output_pins)
    function.annotate(
        [replace(argument, pin=pins.get(argument.name)) for argument in function.arguments],
        [replace(result, pin=pin) for result, pin in zip_longest(function.results, output_pins)],
    )
    program = parallelize(module, options, objectives=Objective(loss=None, wrt=tuple(wrt)))

    writer = Writer(program.lowered)
    lowered, body = writer.function, writer.body
    layouts = {a.name: a.layout for a in lowered.arguments[:count] if a.layout is not None}
    for name, pin in pins.items():
        if layouts[name] != pin:
            raise ParcompError(f"{name} must stay as {pin}, not {layouts[name]}; drop its pin")
    seeds = body.inputs[count:]
    seeded = _downstream(body.statements, seeds)
    results = list(enumerate(lowered.results))
    updates = {i: result.updates for i, result in results if result.updates is not None}
    # As in autograd, what does not reach an output has no gradient, rather than a zero one.
    gradients = {
        result.gradient: i
        for i, result in results
        if result.gradient is not None and body.outputs[i] in seeded
    }
    forward = [body.outputs[i] for i in (*range(outputs), *updates)]
    backward = [body.outputs[i] for i in gradients.values()]
    saved = _saved(body.statements, body.inputs[:count], forward, backward, seeded)
    read = {*backward, *(x for step in needed_for(backward, saved) for x in step.operands)}
    names = {x.hint: x for x in seeds if x in read}
    cotangents = {i: f"cotangent{i}" for i in range(outputs) if f"cotangent{i}" in names}

    writer.define("infer", body.inputs[:count], forward)
    writer.define("forward", body.inputs[:count], forward, keeps=saved)
    writer.define("backward", [names[name] for name in cotangents.values()], backward, takes=saved)
    advanced = tuple(updates.values())
    return PlannedModule(
        writer.source(),
        PlanSummary.of(program.plan),
        layouts,
        outputs,
        advanced,
        cotangents,
        gradients,
    )


def _downstream(statements: Sequence[Statement], sources: Sequence[Variable]) -> set[Variable]:
    reached = set(sources)
    for statement in statements:
        if not reached.isdisjoint(statement.operands):
            reached.update(statement.results)
    return reached


def _saved(
    statements: Sequence[Statement],
    inputs: Sequence[Variable],
    forward: Sequence[Variable],
    backward: Sequence[Variable],
    seeded: set[Variable],
) -> list[Variable]:
    """What the backward pass takes from the forward one. It makes constants afresh."""
    early = needed_for(forward)
    early.update(s for s in statements if s.phase == "forward" and s.results[0] not in seeded)
    known = [*inputs, *(x for s in statements if s in early and s.operands for x in s.results)]
    read = {x for statement in needed_for(backward, known) for x in statement.operands}
    return [x for x in known if x in read]
