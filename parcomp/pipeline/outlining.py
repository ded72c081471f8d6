"""Makes each task a function of its own, which any engine can run as an ordinary program."""

from __future__ import annotations

from collections import defaultdict

from xdsl.dialects.builtin import ModuleOp

from parcomp.dialects.control import IndexOp
from parcomp.ir.attributes import Value, spec_of
from parcomp.ir.builder import Builder
from parcomp.ir.function import Argument, Function, Result
from parcomp.ir.op import Op
from parcomp.ir.rewriting import Rewriter
from parcomp.pipeline.bundles import Bundles
from parcomp.pipeline.sections import is_source, position_of
from parcomp.pipeline.tasks import Instance, Task, Tasks
from parcomp.sharding.layout import Layout
from parcomp.sharding.spec import Spec

TRIP = Spec((), "i32")
"""Every task takes the number of its trip before its tensors."""
_INHERITED = ("dist.local", "dist.lowering")


class _Outliner:
    def __init__(self, bundles: Bundles, task: Task) -> None:
        self.tasks, self.task = bundles.tasks, task
        self.loop = self.tasks.sections[task.section].loop
        self.reads, self.writes = bundles.unpacked(task.reads), bundles.unpacked(task.writes)
        self.b = Builder([TRIP, *(spec for _, spec in self.reads)])
        self.trip, *inputs = self.b.block.args
        self.given = {instance: value for (instance, _), value in zip(self.reads, inputs)}
        self.rewriter = Rewriter(self.tasks.function, self.b, ())

    def value(self, old: Value) -> Value:
        if id(old) not in self.rewriter.values:
            self.rewriter.values[id(old)] = self._fetched(old)
        return self.rewriter.values[id(old)]

    def _fetched(self, old: Value) -> Value:
        b, loop, owner = self.b, self.loop, old.owner
        if isinstance(owner, IndexOp):
            return self.trip
        if isinstance(owner, Op) and is_source(owner):
            return self.rewriter.copy(owner).results[position_of(old)]
        if loop and owner is loop.body.block and position_of(old) >= loop.carries:
            outer = self._outside(loop.inputs[position_of(old)])
            if spec_of(outer) == spec_of(old):
                return outer
            row = b.dynamic_slice(outer, self.trip, dims=(0,), sizes=(1,))
            return b.shaped(row, spec_of(old).shape)
        return self._joined(old, self.task.section)

    def _outside(self, old: Value) -> Value:
        return self.value(old) if is_source(old.owner) else self._joined(old, self.task.section - 1)

    def _joined(self, old: Value, section: int) -> Value:
        """The value as it is given, or a stack from the rows that are."""
        parts = [self.given[instance] for instance in self.tasks.instances(old, section)]
        if spec_of(parts[0]) == spec_of(old):
            return parts[0]
        rows = [self.b.shaped(part, (1, *spec_of(part).shape)) for part in parts]
        return self.b.concat(*rows, dim=0)

    def module(self, donors: dict[Value, Instance]) -> ModuleOp:
        for op in self.task.ops:
            self.rewriter.stand_in_for(op)
            for operand in op.inputs:
                self.value(operand)
            self.b.attributes = {}
            self.rewriter.copy(op)
        outputs = [self.value(self.task.writes[instance]) for instance, _ in self.writes]
        positions = {instance: position for position, instance in enumerate(self.given, 1)}
        results = []
        for instance, spec in self.writes:
            donor = donors.get(instance.value, instance._replace(lag=1))
            updates = positions.pop(donor, None)
            results.append(Result(updates, layout=Layout.whole(spec.ndim), whole=spec.shape))
        module = Function.build(self.b, self._arguments(), outputs, results)
        parent = self.tasks.function
        for key in _INHERITED:
            if key in parent.module.attributes:
                module.attributes[key] = parent.module.attributes[key]
        Function(module).set("dist.devices", parent.devices)
        return module

    def _arguments(self) -> list[Argument]:
        """Each is a tensor of its own on each device, so its layout says nothing."""
        named = [(self.tasks.chunks.named_origin(x.value)[0], spec) for x, spec in self.reads]
        arguments: dict[str, Argument] = {}
        for name, spec in (("trip", TRIP), *named):
            name = f"{name}.{len(arguments)}" if name in arguments else name
            arguments[name] = Argument(name, layout=Layout.whole(spec.ndim), whole=spec.shape)
        return list(arguments.values())


def _donors(tasks: Tasks) -> dict[Task, dict[Value, Instance]]:
    """For each task and each result of the step, the argument whose buffer that may take."""
    function = tasks.function
    last_readers: dict[Value, dict[int, Task]] = defaultdict(dict)
    for task in tasks.tasks:
        for read in task.reads:
            last_readers[read.value][task.stage] = task
    donors: dict[Task, dict[Value, Instance]] = defaultdict(dict)
    returned = set(function.outputs)
    for output, result in zip(function.outputs, function.results):
        if result.updates is None or (argument := function.inputs[result.updates]) in returned:
            continue
        for task in last_readers[argument].values():
            if not task.in_loop:
                donors[task][output] = Instance(argument, 0)
    return donors


def outlined(bundles: Bundles) -> list[ModuleOp]:
    """One module a task. A result `updates` the carried sum or the argument that it replaces."""
    donors = _donors(bundles.tasks)
    return [_Outliner(bundles, task).module(donors[task]) for task in bundles.tasks.tasks]
