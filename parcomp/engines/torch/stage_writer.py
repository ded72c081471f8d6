"""Writes the Python module of a program with stages: a function for each task, and tables."""

from __future__ import annotations

import itertools
import textwrap
from collections import Counter
from collections.abc import Container, Iterable, Sequence

from parcomp.engines.torch import bundle, schedule
from parcomp.engines.torch.signature import layout_tables, script_tables
from parcomp.engines.torch.spelling import carrier, listed, python, torch_dtype
from parcomp.engines.torch.statements import Listing, Variable, starts_sum
from parcomp.engines.torch.table import Code
from parcomp.engines.torch.writer import Writer, check_lowered, runtime_names
from parcomp.passes.lowering.pipeline import Pipeline
from parcomp.pipeline.instructions import Access, Run, Send

_DOCSTRING = '''"""One rank's share of parcomp's plan for {ranks} devices in {stages} stages.

    torchrun --nproc-per-node {ranks} THIS_FILE [--inputs IN.pt] [--outputs OUT.pt] [--steps N]

It uses NCCL and the GPU of the local rank where there are GPUs, and gloo on the CPU otherwise.
Rank `r` is in stage `r // {devices}`, and holds only that stage's arguments and results; the others
are None. As a library, on every rank:

    mesh = Mesh(DEVICES, GROUPS, join_job())
    pieces = [None] * len(ARGUMENTS)
    for name, i in PIPELINE.arguments_of(mesh.rank).items():
        pieces[i] = shard(whole[name], ARGUMENTS[name], mesh.rank).to(mesh.device)
    results = step(mesh, *pieces)
    wholes = [PIPELINE.whole_result(mesh, i, piece) for i, piece in enumerate(results)]

`donating_step(mesh, pieces)` is the same step. It empties the list, and so frees the old weights
and state as it goes, unless you hold them elsewhere. The plan's peak memory assumes that.

A task is one stage's work on one micro-batch (a trip), or before or after them all. It takes and
gives numbered lists of tensors (bundles), and `FLOW` says which, and in what order tasks run.

An axis "4:2" puts a rank at `rank // 2 % 4`. A `Split` names the axes that cut each dim, and
`mesh["4:2"]` is the group of ranks that differ only on that axis.
"""'''
_STEPS = '''def step(mesh, *pieces):
    return PIPELINE.step(mesh, list(pieces))


def donating_step(mesh, pieces):
    """Empties `pieces`, so that an argument that nothing else holds is freed early."""
    return PIPELINE.step(mesh, pieces)'''
_MAIN = "staged_main(PIPELINE, DEVICES, GROUPS, UPDATES, STARTS)"
_ALWAYS_USED = frozenset({"Mesh", "Split", "StagedProgram", "join_job", "shard"})

Slot = tuple[int, int]
"""A bundle, and a position in it."""


class _TaskWriter(Writer):
    """Between tasks, wide unsigned integers stay in the signed types that tasks compute with."""

    def __init__(self, pipeline: Pipeline, number: int, loops: list[Listing]) -> None:
        super().__init__(pipeline.modules[number], loops)
        self._specs = pipeline.bundles.specs
        self._flow, self._name = pipeline.flow.tasks[number], pipeline.tasks.tasks[number].name
        self._give_sums_memory({a.bundle for t in pipeline.flow.tasks for a in t.reads if a.lag})

    def _slots(self, accesses: Sequence[Access]) -> list[Slot]:
        return [(n, i) for n, _, _ in accesses for i in range(len(self._specs[n]))]

    def _give_sums_memory(self, carried: Container[int]) -> None:
        """Each trip can then add to a running sum in place."""
        for (number, _), x in zip(self._slots(self._flow.writes), self.body.outputs):
            if number in carried and starts_sum(x) and x.maker and x.maker.code.shared:
                x.maker.code = Code(f"{x.maker.code.text}.clone()")

    def shared_slots(self) -> set[Slot]:
        """What it writes that is not a new buffer of its own."""
        slots = zip(self._slots(self._flow.writes), schedule.unshared_outputs(self.body))
        return {slot for slot, is_unshared in slots if not is_unshared}

    def define_task(self, borrowed: Container[int], shared: Container[Slot]) -> None:
        """It may overwrite what is neither `shared` nor in a `borrowed` bundle."""
        flow, (trip, *inputs), outputs = self._flow, self.body.inputs, self.body.outputs
        slots = zip(self._slots(flow.reads), inputs)
        writable = [x for slot, x in slots if slot[0] not in borrowed and slot not in shared]
        code = [f'"""On stage {flow.stage}."""']
        # Popping leaves the variables as the only holders, so that each `del` frees.
        code += self._bundles(flow.reads, inputs, "] = saved.pop(0)")
        if trip in outputs or any(trip in each.operands for each in self.body.statements):
            made = "torch.full((), trip, dtype=torch.int32, device=mesh.device)"
            code.append(f"{self._names[trip]} = {made}")
        code += self._lines(self.body, [trip], inputs, outputs, writable)
        code.append(_block("return [", self._bundles(flow.writes, outputs, "],"), "]"))
        self._add_function(self._name, ["trip", "saved"], code)

    def _bundles(
        self, accesses: Sequence[Access], variables: Sequence[Variable], closing: str
    ) -> list[str]:
        names = (self._names[x] for x in variables)
        bundles = ((n, itertools.islice(names, len(self._specs[n]))) for n, _, _ in accesses)
        return [listed("[", own, f"{closing}  # Bundle {n}.", depth=2) for n, own in bundles]


def _borrowed_bundles(pipeline: Pipeline) -> list[set[int]]:
    """For each task, those that it reads and that the caller or another instruction has too."""
    arguments = {number for _, number, _ in pipeline.flow.arguments}
    borrowed = [set(arguments) for _ in pipeline.flow.tasks]
    for instructions in pipeline.instructions:
        runs = [x for x in instructions if isinstance(x, Run)]
        holders = Counter(key for run in runs for key in run.reads)
        holders.update(x.key for x in instructions if isinstance(x, Send))
        for run in runs:
            held = (key for key in run.reads if holders[key] > 1 or key not in run.spent)
            borrowed[run.task].update(number for number, _ in held)
    return borrowed


def _block(opening: str, rows: Iterable[str], closing: str) -> str:
    return "\n".join([opening, *(textwrap.indent(row, "    ") for row in rows), closing])


def _access(access: Access) -> str:
    trip = "" if access.trip is None else f", {access.trip}"
    return f"Access({access.bundle}{trip}{f', lag={access.lag}' if access.lag else ''})"


def _messages(pipeline: Pipeline) -> str:
    sent = {x.key[0] for own in pipeline.instructions for x in own if isinstance(x, Send)}
    rows = []
    for number in sorted(sent):
        specs = pipeline.bundles.specs[number]
        types = (f"({spec.shape}, {torch_dtype(carrier(spec.dtype))})" for spec in specs)
        rows.append(listed(f"{number}: [", types, "],"))
    return _block("MESSAGES = {", rows, "}")


def _flow(pipeline: Pipeline) -> str:
    flow, tasks = pipeline.flow, []
    for task, (stage, reads, writes) in zip(pipeline.tasks.tasks, flow.tasks):
        fields = [
            listed("reads=[", map(_access, reads), "],", depth=3),
            listed("writes=[", map(_access, writes), "],", depth=3),
        ]
        tasks.append(_block(f"TaskFlow(  # {task.name}", [f"stage={stage},", *fields], "),"))
    arguments = (
        listed(f"({s}, {n}, [", map(str, own), "]),", depth=2) for s, n, own in flow.arguments
    )
    fields = [
        f"stages={flow.stages},",
        _block("tasks=[", tasks, "],"),
        _block("arguments=[", arguments, "],"),
        listed("results=[", map(python, flow.results), "],"),
        listed("order=[", map(python, flow.order), "],"),
    ]
    return _block("FLOW = Dataflow(", fields, ")")


def staged_source(pipeline: Pipeline, script: bool) -> str:
    """The tasks come first, and then the helpers and the tables that need them."""
    function = pipeline.function
    check_lowered(function)
    loops: list[Listing] = []
    writers = [_TaskWriter(pipeline, number, loops) for number in range(len(pipeline.modules))]
    shared = {slot for writer in writers for slot in writer.shared_slots()}
    for writer, borrowed in zip(writers, _borrowed_bundles(pipeline)):
        writer.define_task(borrowed, shared)
    code = "\n\n\n".join([*(text for writer in writers for text in writer.functions), _STEPS])
    used = runtime_names(code) | _ALWAYS_USED
    imports, helpers = bundle.bundled(used | {"staged_main"} if script else used, staged=True)
    docstring = _DOCSTRING.format(
        ranks=function.ranks, stages=function.stages, devices=function.devices
    )
    tables = [
        *layout_tables(function, {over: None for writer in writers for over in writer.groups}),
        listed("TASKS = [", (task.name for task in pipeline.tasks.tasks), "]", each_a_line=True),
        "# What one rank has of each bundle that passes between stages.",
        _messages(pipeline),
        _flow(pipeline),
        "PIPELINE = StagedProgram(ARGUMENTS, RESULTS, TASKS, MESSAGES, FLOW)",
        *(script_tables(function, _MAIN) if script else ()),
    ]
    return "\n\n\n".join([f"{docstring}\n\n{imports}", code, helpers, "\n".join(tables)]) + "\n"
