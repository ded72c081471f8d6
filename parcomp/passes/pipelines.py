"""Pipelines of passes: reading one from text, that of `--auto-parallel`, and a part of one."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from xdsl.passes import ModulePass

from parcomp.api.options import AUTO, FIELDS, Options, objectives_of
from parcomp.errors import ParcompError, suggest
from parcomp.ir.function import Function
from parcomp.ir.memory_record import FUSED_ATTENTION
from parcomp.passes import external
from parcomp.passes.base import Pass, prerequisite_names
from parcomp.passes.builtin import AUTO_PARALLEL, PASSES
from parcomp.passes.experts import DispatchExpertsPass, has_experts
from parcomp.passes.lowering.base import LoweringPass
from parcomp.passes.lowering.fuse_collectives import FuseCollectivesPass
from parcomp.passes.lowering.insert_collectives import InsertCollectivesPass
from parcomp.passes.lowering.schedule import SchedulePass
from parcomp.passes.lowering.shard import ShardPass
from parcomp.passes.lowering.specialize import SpecializePass
from parcomp.passes.lowering.verify_lowered import VerifyLoweredPass
from parcomp.passes.planning.assign_buckets import AssignBucketsPass
from parcomp.passes.planning.cost_models import cost_model_of
from parcomp.passes.planning.defer_reductions import DeferReductionsPass
from parcomp.passes.planning.inference import InferBatchPass, InferPhasesPass
from parcomp.passes.planning.pins import ApplyPinsPass, split_pins
from parcomp.passes.planning.pricing import SUMMARY
from parcomp.passes.planning.strategies import (
    DefaultStrategiesPass,
    ElementwiseFollowPass,
    FollowRecipePass,
    LoadPlanPass,
    PropagateStrategiesPass,
    RandomStrategiesPass,
    SearchStrategiesPass,
    StrategyPass,
)
from parcomp.passes.raising.raise_attention import RaiseAttentionPass
from parcomp.passes.settings import record_lowering, resolve
from parcomp.passes.training.apply_optimizer import ApplyOptimizerPass
from parcomp.passes.training.autodiff import AutodiffPass
from parcomp.passes.training.decompose import DecomposePass
from parcomp.passes.training.set_precision import PRECISION, SetPrecisionPass
from parcomp.passes.training.unfuse_attention import UnfuseAttentionPass
from parcomp.passes.training.widen_sums import WidenSumsPass

_BY_MODE: dict[str, type[Pass]] = {
    "auto": SearchStrategiesPass,
    "semi-auto": DefaultStrategiesPass,
    "data-parallel": DefaultStrategiesPass,
    "propagate": PropagateStrategiesPass,
}
_QUOTED = r'"(?:\\.|[^"\\])*+"'
_ITEM = re.compile(rf"\s*([\w-]+)\s*(?:\{{((?:{_QUOTED}|[^{{}}])*+)\}})?\s*(?:,|$)")
_ARGUMENT = re.compile(rf"(?:{_QUOTED}|\S)+")


class PassCall(NamedTuple):
    """A pass of a pipeline, with the options given for it. The module may add more."""

    step: type[Pass] | Pass
    """A class takes its fields from the options, and an instance stays as it is."""
    options: Options

    def _instance(self, resolved: Options) -> Pass:
        return self.step if isinstance(self.step, Pass) else self.step.from_options(resolved)

    def prerequisite_names(self, function: Function) -> set[str]:
        return prerequisite_names(self._instance(resolve(function, self.options)))

    def configure(self, function: Function) -> Pass:
        """The pass under the settled options, whose device count is written into the module."""
        options = resolve(function, self.options)
        function.set("dist.devices", options.devices)
        if options.stages not in (AUTO, 1):
            function.set("dist.stages", options.stages)  # Pins count the devices of a stage.
        step = self._instance(options)
        if isinstance(step, LoweringPass):
            record_lowering(function, cost_model_of(options).lowering())
        return step


class AutoParallel(NamedTuple):
    """Stands for the passes of `--auto-parallel`, which depend on the module."""

    options: Options


def _key(argument: str) -> str:
    return argument.partition("=")[0].replace("-", "_")


def _with_arguments(options: Options, arguments: Sequence[str]) -> Options:
    values = {_key(text): text.partition("=")[2].strip('"') or True for text in arguments}
    return options.replace(**values)


def _external_call(name: str, arguments: Sequence[str], options: Options) -> PassCall:
    kind = external.find(name)
    if kind is None:
        known = [*PASSES, *external.REGISTERED, *external.entry_points()]
        raise ParcompError(f"there is no pass {name!r}; {suggest(name, known)}")
    declared = external.option_types(kind)
    for key in map(_key, arguments):
        if key not in declared and key not in FIELDS:
            raise ParcompError(f"the pass {name} has no option {key!r}; {suggest(key, declared)}")
    own = [text for text in arguments if _key(text) in declared]
    shared = [text for text in arguments if _key(text) not in declared]
    step = external.ExternalPass(external.instantiate(kind, " ".join(own)))
    return PassCall(step, _with_arguments(options, shared))


def _parse_text(spec: str, options: Options) -> Iterator[PassCall | AutoParallel]:
    # xDSL's parser would refuse bare values such as `h100:8x8`, `1.5GiB` and paths.
    position = 0
    while spec[position:].strip():
        if not (item := _ITEM.match(spec, position)):
            raise ParcompError(f"cannot read the passes at {spec[position:]!r}; write a,b{{key=1}}")
        name, arguments = item[1], _ARGUMENT.findall(item[2] or "")
        if name == AUTO_PARALLEL:
            yield AutoParallel(_with_arguments(options, arguments))
        elif name in PASSES:
            yield PassCall(PASSES[name], _with_arguments(options, arguments))
        else:
            yield _external_call(name, arguments, options)
        position = item.end()


def parse_pipeline(
    passes: Sequence[str | ModulePass], options: Options
) -> list[PassCall | AutoParallel]:
    """From passes, and from text such as `search-strategies{devices=8 beta=400},shard`."""
    calls: list[PassCall | AutoParallel] = []
    for item in passes:
        if isinstance(item, str):
            calls += _parse_text(item, options)
        elif isinstance(item, Pass):
            calls.append(PassCall(item, options))
        elif isinstance(item, ModulePass):
            calls.append(PassCall(external.ExternalPass(item), options))
        else:
            fix = "give its name, or an instance of an xdsl.passes.ModulePass"
            raise ParcompError(f"{item!r} is not a pass; {fix}")
    return calls


def _model_passes(options: Options) -> list[type[Pass]]:
    """Those that change the model itself, before anything is pinned or differentiated."""
    kinds: list[type[Pass]] = [SetPrecisionPass] if options.precision else []
    return kinds if options.fused_attention else [*kinds, UnfuseAttentionPass]


def training_passes(options: Options) -> list[type[Pass]]:
    objectives = objectives_of(options)
    kinds: list[type[Pass]] = [DecomposePass]
    if objectives:
        kinds.append(AutodiffPass)
    if any(objective.optimizer for objective in objectives):
        kinds.append(ApplyOptimizerPass)
    return kinds


def _strategy_pass(options: Options) -> type[Pass]:
    if options.plan:
        return LoadPlanPass
    if options.recipe:
        return FollowRecipePass
    if options.random_plan is not None:
        return RandomStrategiesPass
    return _BY_MODE[options.mode]


def _forward_planning(options: Options) -> list[type[Pass]]:
    """Plans the forward ops as they are written. The backward ops then follow them."""
    kinds: list[type[Pass]] = [ApplyPinsPass]
    if options.elementwise_follow:
        kinds.append(ElementwiseFollowPass)
    kinds.append(_strategy_pass(options))
    if options.fusion_algorithm or options.fusion_bytes:
        kinds.append(AssignBucketsPass)
    kinds += training_passes(options)
    if objectives_of(options):
        kinds.append(DeferReductionsPass)
    return kinds


def _step_planning(options: Options) -> list[type[Pass]]:
    """Plans a whole step that `training_passes` have made."""
    kinds: list[type[Pass]] = [InferPhasesPass, InferBatchPass, _strategy_pass(options)]
    if options.fusion_algorithm in (1, 2):
        kinds.append(AssignBucketsPass)
    return kinds


def _lowering(options: Options) -> list[type[Pass]]:
    kinds: list[type[Pass]] = [ShardPass, InsertCollectivesPass, FuseCollectivesPass, SchedulePass]
    if options.rank is not None:
        kinds.append(SpecializePass)
    return [*kinds, VerifyLoweredPass]


def auto_parallel(function: Function, given: Options) -> list[PassCall]:
    """The whole pipeline for a module."""

    def calls(kinds: Sequence[type[Pass]]) -> list[PassCall]:
        return [PassCall(kind, given) for kind in kinds]

    is_step = any(op.phase == "backward" for op in function.ops)
    if is_step and not objectives_of(given) and given.start_after is None:
        # The module's own options asked for the step that it has become.
        given = given.replace(train=False)
    options = resolve(function, given)
    if not cost_model_of(options).plans_whole_step:
        return calls([*_model_passes(options), *_forward_planning(options), *_lowering(options)])
    resumes = options.start_after is not None
    written, made = split_pins(function, options.pins, resumes)
    training = training_passes(options)
    if options.expert_imbalance is not None or has_experts(function):
        training.insert(training.index(DecomposePass) + 1, DispatchExpertsPass)
    pipeline = [
        *calls(_model_passes(options)),
        PassCall(ApplyPinsPass, given.replace(pins=written)),
        *calls([RaiseAttentionPass, *training]),
    ]
    if made or (resumes and written):
        # An op that a pass makes, such as `fc$grad$0`, can be pinned only once it exists.
        pipeline.append(PassCall(ApplyPinsPass, given.replace(pins=made)))
    if options.f32_sums:
        pipeline.append(PassCall(WidenSumsPass, given))
    return [*pipeline, *calls([*_step_planning(options), *_lowering(options)])]


def expanded(pipeline: Sequence[PassCall | AutoParallel], function: Function) -> list[PassCall]:
    calls = []
    for item in pipeline:
        if isinstance(item, AutoParallel):
            calls += auto_parallel(function, item.options)
        else:
            calls.append(item)
    return calls


class Point(NamedTuple):
    """A place in a pipeline: after some whole calls, and perhaps a prerequisite of the next."""

    calls: int
    prerequisite: str | None = None


def point_after(target: str, calls: Sequence[PassCall], function: Function) -> Point:
    """Where `NAME` or `NAME:N` ends. A pass that is listed wins over a prerequisite."""
    name, _, run = target.partition(":")
    names = [call.step.name for call in calls]
    if not names:
        fix = "add --auto-parallel, or passes with -p"
        raise ParcompError(f"the pipeline is empty, so it has no pass {target!r}; {fix}")
    points = [Point(i + 1) for i, each in enumerate(names) if each == name]
    if not points:
        needs = (call.prerequisite_names(function) for call in calls)
        points = [Point(i, name) for i, needed in enumerate(needs) if name in needed]
    if len(points) < int(run or 1):
        raise ParcompError(f"the pipeline has no pass {target!r}; it runs {', '.join(names)}")
    return points[int(run or 1) - 1]


def check_skipped(calls: Sequence[PassCall], function: Function) -> None:
    """Refuses to skip work that the module plainly lacks, as the rest would run without it."""
    trainable = any(argument.role == "parameter" for argument in function.arguments)
    for step, _ in calls:
        if not isinstance(step, type):
            continue
        if issubclass(step, StrategyPass):
            done = SUMMARY in function.module.attributes
        elif step is SetPrecisionPass:
            done = PRECISION in function.module.attributes
        elif step is UnfuseAttentionPass:
            done = FUSED_ATTENTION in function.module.attributes
        elif step is AutodiffPass and trainable:
            done = any(result.partner is not None for result in function.results)
        elif step is ApplyOptimizerPass and trainable:
            done = any(result.updates is not None for result in function.results)
        else:
            continue
        if not done:
            raise ParcompError(
                f"start_after skips {step.name}, which has not run on this module; "
                "give the output of stop_after, or start at an earlier pass",
                function.place,
            )
