"""Plans a model's whole job once, and derives from that plan the program for each kind of call.

Only rank 0 does this. The search sees the optimizer's update, and a parameter is then stored as
its optimizer state is split, since a torch optimizer makes its state like the parameter.
"""

from __future__ import annotations

import enum
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from xdsl.dialects.builtin import ModuleOp

from parcomp.api.options import AUTO, Objective, Options
from parcomp.api.program import Program
from parcomp.api.recipe import Recipe
from parcomp.dialects.nn.views import ReshapeOp
from parcomp.errors import ParcompError
from parcomp.importers.torch.program import RANDOM_KEY
from parcomp.ir.attributes import Value, spec_of
from parcomp.ir.function import Argument, Function, Result
from parcomp.ir.memory_record import SEEDED_RESULTS
from parcomp.ir.rewriting import Rewriter, cloned
from parcomp.passes import pipelines
from parcomp.passes.base import Pass
from parcomp.passes.manager import PassManager, parallelize
from parcomp.passes.planning.reuse import Decisions, ReusePlanPass
from parcomp.passes.planning.strategies import StrategyPass
from parcomp.passes.settings import resolve
from parcomp.passes.training.set_precision import require_weights_kept
from parcomp.search.outcome import OutOfMemory
from parcomp.sharding.layout import Axis, Layout, grid
from parcomp.sharding.rule import RESULT
from parcomp.sharding.spec import Spec
from parcomp.torch.placements import storable
from parcomp.torch.programs import PlannedModule, plan_text, written
from parcomp.torch.tracing import Trace

Seeded = tuple[int, ...]
"""The results whose gradients the backward pass takes. With none, there is no backward pass."""

_MOST_SEARCHES = 4
"""Storage takes a little more memory than the search counts, so it may have to search again."""
_STAGED_COPIES = ("stored", "stored_gradient")
"""A stage works on a copy of its weights, beside what each rank stores of all of them."""


class Batches(enum.Enum):
    """What a rank passes to the model."""

    OWN = "its own batch, as under DDP"
    WHOLE = "the whole batch"
    JOINED = "its rows of one batch"


def by_rows(spec: Spec, devices: int, what: str) -> Layout:
    """Each rank's own part of a batch."""
    if spec.ndim and spec.shape[0] % devices:
        raise ParcompError(
            f"with local_batch, each rank gets its own rows of {what}, but {spec} does not divide "
            f"among {devices}; return a scalar or a tensor whose dim 0 is the batch"
        )
    return Layout(grid([devices, *[1] * (spec.ndim - 1)][: spec.ndim]))


@dataclass(frozen=True)
class _HoldWeightsPass(Pass):
    """Makes a step take its weights as they are stored, and counts the optimizer's state.

    A weight that the plan holds otherwise, as ZeRO-1 does, is resharded once for both passes.
    """

    name = "hold-weights"

    used_as: Mapping[str, Layout] = field(kw_only=True)
    slots: tuple[str, ...] = field(kw_only=True)

    def transform(self, function: Function) -> None:
        rewriter, arguments = Rewriter(function), list(function.arguments)
        waiting = {x: a.name for x, a in zip(function.inputs, arguments) if a.name in self.used_as}
        for op in function.ops:
            for weight in op.inputs:
                if name := waiting.pop(weight, None):
                    rewriter.values[id(weight)] = self._used(rewriter, weight, name)
            rewriter.copy(op)
        outputs, results = rewriter.outputs, list(function.results)
        trained = (result.gradient for result in function.results if result.gradient is not None)
        for n in (n for n in trained if arguments[n].role == "parameter"):
            spec = function.input_specs[n]
            wide = spec._replace(dtype="f64" if spec.dtype == "f64" else "f32")
            for slot in self.slots:
                outputs.append(rewriter.b.input(spec if slot in _STAGED_COPIES else wide))
                results.append(Result(updates=len(arguments)))
                name, pin = f"{arguments[n].name}.{slot}", arguments[n].pin
                arguments.append(Argument(name, "state", like=n, pin=pin))
        function.replace(rewriter.b, outputs, arguments, results)

    def _used(self, rewriter: Rewriter, weight: Value, name: str) -> Value:
        stored, shape = rewriter.values[id(weight)], spec_of(weight).shape
        used = rewriter.b.op(ReshapeOp, stored, shape=shape, name=f"{name}$used")
        rule, devices = used.owner.signature.rule, rewriter.body.devices  # type: ignore[attr-defined]
        used.owner.placement = rule.adopt(rule.replicated, RESULT, self.used_as[name], devices)
        return used


@dataclass(frozen=True)
class _Search:
    decisions: Decisions
    options: Options
    """As they were resolved for it."""
    text: str
    """Its plan file."""


class Planner:
    def __init__(self, options: Options, batches: Batches) -> None:
        self.options, self.batches = options, batches
        self.devices: int = options.devices or 1
        self._searches: dict[bool, _Search] = {}
        """One for calls with a backward pass, and perhaps an earlier one for calls without."""

    def first_program(
        self, trace: Trace, parameters: Collection[str]
    ) -> tuple[PlannedModule, dict[str, Layout]]:
        """That of the example call, and how the tensors that the model holds are to be stored."""
        if self.batches is Batches.OWN:
            return self._fitting(trace, trace.likely_seeded, None, parameters)
        planned = self._searched_as_is(trace, None, {}, self.options)
        return planned, planned.layouts

    def program(self, trace: Trace, seeded: Seeded, stored: Mapping[str, Layout]) -> PlannedModule:
        search = self._searches.get(True) or (None if seeded else self._searches.get(False))
        if search and search.options.cost_model == "time":
            try:
                return self._derived(trace, seeded, stored, search)
            except OutOfMemory:
                if not self._is_free_to_search:
                    raise
        if self.batches is Batches.OWN:
            return self._fitting(trace, seeded, stored, ())[0]
        # A plan file is for the example's program, and some pins may be too.
        ops = {op.label for op in Function(trace.module).ops}
        pins = {name: pin for name, pin in self.options.pins.items() if name in ops}
        first = next(iter(self._searches.values())).options
        options = self.options.replace(
            plan=None, precision=first.precision, fused_attention=first.fused_attention, pins=pins
        )
        return self._searched_as_is(trace, seeded, stored, options)

    @property
    def _is_free_to_search(self) -> bool:
        options = self.options
        is_given = options.plan or options.recipe or options.random_plan is not None
        return options.mode == "auto" and not is_given

    def _module(
        self, trace: Trace, seeded: Seeded | None, pins: Mapping[str, Layout], pins_outputs: bool
    ) -> ModuleOp:
        """The call of all ranks. An output that is not pinned is moved to its rank afterwards."""
        module, pins = cloned(trace.module), dict(pins)
        function = Function(module)
        if seeded is not None:
            function.set(SEEDED_RESULTS, seeded)
        if self.batches is Batches.JOINED:
            for name, spec in zip(trace.names[: trace.inputs], function.input_specs):
                pins[name] = by_rows(spec, self.devices, name)

        def as_wanted(number: int, result: Result, spec: Spec) -> Result:
            if result.updates is not None or not pins_outputs:
                return result
            if self.batches is Batches.WHOLE:
                return Result(pin=Layout.whole(spec.ndim))
            return Result(pin=by_rows(spec, self.devices, f"output {number}"))

        ends = zip(function.results, function.output_specs)
        function.annotate(
            [replace(argument, pin=pins.get(argument.name)) for argument in function.arguments],
            [as_wanted(number, *end) for number, end in enumerate(ends)],
        )
        return module

    def _search(self, module: ModuleOp, options: Options) -> tuple[Program, _Search]:
        resolved = resolve(Function(module), options)
        require_weights_kept(Function(module), resolved.precision)
        program = parallelize(module, options)
        return program, _Search(
            Decisions.of(program.plan._graph), resolved, plan_text(program.plan)
        )

    def _searched_as_is(
        self, trace: Trace, seeded: Seeded | None, stored: Mapping[str, Layout], options: Options
    ) -> PlannedModule:
        """For `parallelize`, which stores a weight as the plan uses it, and plans no update."""
        wrt = () if seeded == () else trace.wrt
        options = options.replace(objectives=Objective(None, wrt))
        program, search = self._search(self._module(trace, seeded, stored, True), options)
        self._searches.setdefault(bool(wrt), search)
        planned = written(program, len(trace.names), search.text)
        for name, pin in stored.items():
            if planned.layouts[name] != pin:
                found = planned.layouts[name]
                raise ParcompError(f"{name} must stay as {pin}, not {found}; drop its pin")
        return planned

    def _fitting(
        self,
        trace: Trace,
        seeded: Seeded,
        stored: Mapping[str, Layout] | None,
        parameters: Collection[str],
    ) -> tuple[PlannedModule, dict[str, Layout]]:
        """Searches the whole step, until the program that is derived from its plan fits."""
        options = self._job_options(trace, seeded)
        # A pin narrows the search, and a number for each rank is cheap to send anywhere.
        has_rows = any(spec.ndim > 1 for spec in Function(trace.module).output_specs)
        pins_outputs = has_rows and options.stages == 1 and not (options.recipe or options.plan)
        for searches_left in reversed(range(_MOST_SEARCHES)):
            module = self._module(trace, seeded, {}, pins_outputs)
            _, search = self._search(module, options)
            layouts = dict(stored or self._storage(trace, search, parameters))
            try:
                planned = self._derived(trace, seeded, layouts, search)
                break
            except OutOfMemory as shortage:
                if not (searches_left and self._is_free_to_search):
                    raise
                limit = options.memory_limit or shortage.limit
                options = options.replace(memory_limit=limit * shortage.limit // shortage.needed)
        self._searches[bool(seeded)] = search
        return planned, layouts

    def _job_options(self, trace: Trace, seeded: Seeded) -> Options:
        options = self.options.replace(optimizer=None)
        if not seeded:
            plain = {
                "micro_batches": 1,
                "stages": 1,
                "schedule": AUTO,
                "plan": None,
                "recipe": None,
            }
            return options.replace(objectives=Objective(None, ()), **plain)
        if options.recipe:
            options = _with_rows_as_micro_batches(options, options.recipe)
        if seeded != (trace.loss,) and options.micro_batches == AUTO and options.stages == 1:
            # The caller computes the loss, so micro-batches would repeat the forward pass.
            options = options.replace(micro_batches=None if options.plan or options.recipe else 1)
        inputs = trace.names[: trace.inputs]
        weights = tuple(name for name in trace.wrt if name not in inputs)
        optimizer = self.options.optimizer if weights else None
        return options.replace(objectives=Objective(None, weights or trace.wrt, optimizer))

    @property
    def _slots(self) -> tuple[str, ...]:
        optimizer = self.options.optimizer
        return tuple(optimizer.slots) if optimizer else ()

    def _storage(
        self, trace: Trace, search: _Search, parameters: Collection[str]
    ) -> dict[str, Layout]:
        decisions, wanted, shapes = search.decisions, {}, {}
        for name, spec in zip(trace.names, Function(trace.module).input_specs):
            if name in parameters:
                states = (f"{name}.{slot}" for slot in self._slots if name not in self.options.pins)
                wanted[name] = decisions.layout(
                    next((x for x in states if x in decisions.placed), name)
                )
                shapes[name] = spec.shape
        across_stages = Axis(decisions.stages, self.devices // decisions.stages)
        return storable(wanted, shapes, self.devices, across_stages)

    def _derived(
        self, trace: Trace, seeded: Seeded, stored: Mapping[str, Layout], search: _Search
    ) -> PlannedModule:
        decisions = search.decisions if seeded else search.decisions.in_one_pass()
        has_stages, specs = decisions.stages > 1, Function(trace.module).input_specs
        held = list(zip(trace.names, specs))[trace.inputs :]
        pins = {
            name: stored.get(name, Layout.whole(spec.ndim))
            for name, spec in held
            if name != RANDOM_KEY and not has_stages
        }
        module = self._module(trace, seeded, pins, not has_stages)
        limit = self.options.memory_limit or search.options.memory_limit
        if self._is_free_to_search:
            limit = memory_limit_of(self.options.replace(cluster=search.options.cluster))
        options = search.options.replace(
            objectives=Objective(None, trace.wrt if seeded else ()),
            plan=None,
            recipe=None,
            random_plan=None,
            pins={},
            mode="auto",
            memory_limit=limit,
            micro_batches=AUTO,
            stages=decisions.stages,
            schedule=decisions.pipeline.schedule if has_stages else AUTO,
        )
        known = (name for name in pins if name in decisions.placed)
        used_as = {name: x for name in known if (x := decisions.layout(name)) != pins[name]}
        steps: list[str | Pass] = []
        for call in pipelines.auto_parallel(Function(module), options):
            if isinstance(call.step, type) and issubclass(call.step, StrategyPass):
                slots = self._slots + _STAGED_COPIES * has_stages
                steps.append(_HoldWeightsPass(used_as=used_as, slots=slots))
                steps.append(ReusePlanPass(options, decisions=decisions))
            else:
                steps.append(call.step.name)
        return written(PassManager(steps, options).run(module), len(trace.names), search.text)


def _with_rows_as_micro_batches(options: Options, recipe: Recipe) -> Options:
    """A pipeline takes one example at once unless told. Here the least is a row of each rank."""
    stages = recipe.pp or options.stages
    if stages in (1, AUTO) or recipe.micro_batch or options.micro_batches != AUTO:
        return options
    return options.replace(recipe=replace(recipe, micro_batch=int(stages) * recipe.tp * recipe.cp))


def memory_limit_of(options: Options) -> int | None:
    """The bytes that a device may hold, if the options say."""
    return options.memory_limit or (int(options.cluster.capacity) if options.cluster else None)
