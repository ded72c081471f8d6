"""Running passes from Python."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from parcomp.analysis.graph import Graph
from parcomp.api import plan_format
from parcomp.api.options import AUTO, Options, given
from parcomp.api.program import Program
from parcomp.dialects.nn.base import Composite, Fused
from parcomp.errors import ParcompError
from parcomp.ir import import_forms, verifier
from parcomp.ir.builder import paused_collector
from parcomp.ir.flattening import without_calls
from parcomp.ir.function import Function
from parcomp.ir.op import Signature
from parcomp.ir.rewriting import cloned
from parcomp.passes import pipelines
from parcomp.passes.base import Pass, scheduled, scheduled_up_to
from parcomp.passes.builtin import AUTO_PARALLEL
from parcomp.passes.external import ExternalPass
from parcomp.passes.import_form import needed_import_form
from parcomp.passes.lowering.shard import ShardPass
from parcomp.passes.lowering.verify_lowered import verify_lowered
from parcomp.passes.pipelines import AutoParallel, PassCall, Point
from parcomp.passes.planning.pricing import (
    SUMMARY,
    Pricing,
    forget_statistics,
    price,
    take_recorded,
)
from parcomp.passes.planning.rehearsal import Rehearsed, take_over, take_rehearsed
from parcomp.passes.planning.strategies import FollowRecipePass, SearchStrategiesPass
from parcomp.passes.settings import module_options
from parcomp.support import progress

if TYPE_CHECKING:
    from parcomp.api.plan import Plan

Observer = Callable[[str, ModuleOp], None]


class PassManager:
    """A pipeline: the passes given, or else the whole of `--auto-parallel`.

    A pass is named as for `parcomp-opt -p`, or is an instance of xDSL's `ModulePass`. Keywords are
    fields of `Options`, and win over `options`.
    """

    def __init__(
        self,
        passes: str | Sequence[str | ModulePass] | None = None,
        options: Options | None = None,
        **changes: Any,
    ) -> None:
        self.options = (options or Options()).replace(**changes)
        if passes is None:
            passes = AUTO_PARALLEL
        items = [passes] if isinstance(passes, str | ModulePass | type) else passes
        self._pipeline = pipelines.parse_pipeline(items, self.options)

    def run(self, module: ModuleOp, after_pass: Observer | None = None) -> Program:
        """Leaves `module` as it is. `after_pass(name, module)` sees the IR after each pass."""
        if not isinstance(module, ModuleOp):
            raise ParcompError(
                f"this takes a module, not a {type(module).__name__}; get one from "
                "parcomp.load(path), parse(text), from_torch or from_jax"
            )
        with paused_collector():
            verifier.verify(module)
            source = cloned(module)
            may_edit = after_pass is not None
            return run_in_place(self, cloned(source), after_pass, lambda: source, None, may_edit)


def _steps(manager: PassManager, module: ModuleOp, options: Options) -> Iterator[Pass]:
    """The passes between `start_after` and `stop_after`. Run each before taking the next."""
    function = Function(module)
    calls = pipelines.expanded(manager._pipeline, function)
    start, stop = Point(0), Point(len(calls))
    if options.start_after:
        start = pipelines.point_after(options.start_after, calls, function)
        pipelines.check_skipped(calls[: start.calls], function)
    if options.stop_after:
        stop = pipelines.point_after(options.stop_after, calls, function)
    if stop.calls < start.calls:
        raise ParcompError(
            f"stop_after {options.stop_after} comes before start_after {options.start_after}; "
            "swap them"
        )
    for call in calls[start.calls : stop.calls]:
        yield from scheduled(call.configure(Function(module)), module)
    if stop.prerequisite:
        step = calls[stop.calls].configure(Function(module))
        yield from scheduled_up_to(stop.prerequisite, step, module)


def _decisions(function: Function) -> tuple:
    """All that the price of a plan depends on."""
    graph = Graph(without_calls(function.module))
    return graph.signatures, graph.operands, graph.outputs, graph.phases, graph.placements


class _Run:
    """One run of a pipeline, and what it keeps of the module on the way."""

    def __init__(self, module: ModuleOp, options: Options) -> None:
        self.module, self.given = module, options
        self.options = Options(**module_options(Function(module)) | given(options))
        self.ran: list[Pass] = []
        self.pricing: Pricing | None = None
        """What a strategy pass of this run found out about its plan."""
        self.placed: ModuleOp | None = None
        """Otherwise the placed module, to be priced if someone asks."""
        self.before_shard: ModuleOp | None = None
        self.rehearsed: list[Rehearsed] = []

    def _is_placed(self) -> bool:
        return SUMMARY in self.module.attributes and not Function(self.module).is_local

    def _hold_placed(self) -> None:
        if self.pricing is None and self.placed is None and self._is_placed():
            self.placed = cloned(self.module)

    def apply(self, step: Pass) -> None:
        module, before = self.module, Function(self.module)
        self._hold_placed()
        decided = _decisions(before) if self._is_placed() and not step.keeps_plan else None
        attributes = dict(module.attributes)
        if self.rehearsed and self.rehearsed[0].step == step:
            take_over(Function(module), self.rehearsed.pop(0))
        else:
            self.rehearsed = []
            step.transform(Function(module))
        self.ran.append(step)
        self._check(step)
        if isinstance(step, ShardPass):
            # `shard` builds a new function, and leaves the placed one whole.
            self.before_shard = ModuleOp([before.func], attributes)
        if pricing := take_recorded(module):
            self.pricing, self.placed = pricing, None
            self.rehearsed = take_rehearsed(pricing.graph)
        elif decided and self._is_placed() and decided != _decisions(Function(module)):
            forget_statistics(Function(module))
            self.pricing = self.placed = None

    def _check(self, step: Pass) -> None:
        is_external = isinstance(step, ExternalPass)
        verifies = is_external if self.options.verify_each is None else self.options.verify_each
        try:
            if verifies:
                verifier.verify(self.module)
            if is_external:
                verifier.name_ops(Function(self.module))
        except ParcompError as error:
            message = f"the pass {step.name} left invalid IR: {error.message}"
            raise ParcompError(message, error.place) from None

    def finish(self) -> None:
        self._hold_placed()
        names = [step.name for step in self.ran]
        if "insert-collectives" in names and names[-1] != "verify-lowered":
            verify_lowered(Function(self.module))

    def plan(
        self, composites: Mapping[str, Signature], seconds: float, search: Callable[[], Plan]
    ) -> Plan:
        from parcomp.api.plan import Plan  # Many runs never ask for it, and it is slow to import.

        if self.pricing is None:
            if self.placed is None:
                raise ParcompError("no pass made a plan; add one such as search-strategies")
            self.pricing = price(self.placed, self.given)
        return Plan(self.pricing, Function(self.module), composites, seconds, search)

    def sharded_graph(self) -> Graph | None:
        return None if self.before_shard is None else Graph(Function(self.before_shard))


@plan_format.reading_once()
def run_in_place(
    manager: PassManager,
    module: ModuleOp,
    after_pass: Observer | None,
    source: Callable[[], ModuleOp],
    before_pass: Observer | None = None,
    observers_may_edit: bool = False,
) -> Program:
    """Rewrites a verified module. `source` gives it as it was, should a reference be needed."""
    start = time.perf_counter()
    if form := needed_import_form(Function(module), manager._pipeline):
        import_forms.take(module, form)
    function = Function(module)
    verifier.name_ops(function)
    composites = {op.label: op.signature for op in function.find(Composite | Fused)}
    run = _Run(module, manager.options)
    for step in _steps(manager, module, run.options):
        if before_pass:
            before_pass(step.name, module)
        progress.doing(step.name)
        run.apply(step)
        if after_pass:
            after_pass(step.name, module)
        if observers_may_edit:
            run.rehearsed.clear()
    run.finish()
    seconds, devices = time.perf_counter() - start, Function(module).ranks
    return Program(
        module,
        cache(lambda: run.plan(composites, seconds, partial(_searched, manager, source))),
        lambda: _reference(source(), run.ran, devices),
        run.sharded_graph,
    )


def _searched(manager: PassManager, source: Callable[[], ModuleOp]) -> Plan:
    """The plan that the same passes and options give without their recipe."""
    module = cloned(source())
    stored = Function(module).setting("parcomp.options", {})
    inherited = module_options(Function(module)).get("recipe")
    if inherited:
        del stored["recipe"]
        Function(module).set("parcomp.options", stored)

    def searching(call: PassCall | AutoParallel) -> PassCall | AutoParallel:
        recipe, options = call.options.recipe or inherited, call.options.replace(recipe=None)
        if recipe:
            options = options.replace(cost_model="time")  # The recipe alone may have chosen it.
        # Whoever runs a pipeline may get one.
        if recipe and recipe.stages > 1 and "stages" not in given(options) | stored:
            options = options.replace(stages=AUTO)
        if isinstance(call, PassCall) and call.step is FollowRecipePass:
            return PassCall(SearchStrategiesPass, options)
        return call._replace(options=options)

    stop = manager.options.stop_after
    if stop and stop.startswith(FollowRecipePass.name):
        stop = SearchStrategiesPass.name
    search = PassManager((), manager.options, recipe=None, stop_after=stop)
    search._pipeline = list(map(searching, manager._pipeline))
    return search.run(module).plan


def _reference(source: ModuleOp, ran: Sequence[Pass], devices: int) -> ModuleOp:
    """The single-device module: the source after the passes that changed its meaning."""
    module = cloned(source)
    Function(module).set("dist.devices", devices)
    earlier: dict[type, Pass] = {}
    for step in ran:
        if step.changes_meaning:
            for each in scheduled(step, module):
                # A prerequisite that the pipeline had run on its own keeps the options it had.
                same = each if each is step else earlier.get(type(each), each)
                same.transform(Function(module))
                verifier.name_ops(Function(module))
        earlier.setdefault(type(step), step)
    return module


def parallelize(module: ModuleOp, options: Options | None = None, **changes: Any) -> Program:
    """Plans and lowers a single-device module. Keywords are fields of `Options`."""
    return PassManager(None, options, **changes).run(module)
