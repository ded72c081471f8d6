"""The passes by name, and the order in which `--auto-parallel` runs them."""

from __future__ import annotations

import re
from typing import NamedTuple

from parcomp.api.options import Options, objectives_of
from parcomp.errors import ParcompError, suggest
from parcomp.ir.function import Function
from parcomp.passes.base import Pass
from parcomp.passes.lowering.base import LoweringPass
from parcomp.passes.lowering.fuse_collectives import FuseCollectivesPass
from parcomp.passes.lowering.insert_collectives import InsertCollectivesPass
from parcomp.passes.lowering.shard import ShardPass
from parcomp.passes.lowering.specialize import SpecializePass
from parcomp.passes.lowering.verify_lowered import VerifyLoweredPass
from parcomp.passes.planning.assign_buckets import AssignBucketsPass
from parcomp.passes.planning.defer_reductions import DeferReductionsPass
from parcomp.passes.planning.pins import ApplyPinsPass, split_pins
from parcomp.passes.planning.strategies import (
    DefaultStrategiesPass,
    ElementwiseFollowPass,
    LoadPlanPass,
    PropagateStrategiesPass,
    RandomStrategiesPass,
    SearchStrategiesPass,
)
from parcomp.passes.settings import record_lowering, resolve
from parcomp.passes.training.apply_optimizer import ApplyOptimizerPass
from parcomp.passes.training.autodiff import AutodiffPass
from parcomp.passes.training.decompose import DecomposePass

PASSES: dict[str, type[Pass]] = {
    kind.name: kind
    for kind in (
        ApplyPinsPass,
        ElementwiseFollowPass,
        SearchStrategiesPass,
        DefaultStrategiesPass,
        PropagateStrategiesPass,
        RandomStrategiesPass,
        LoadPlanPass,
        AssignBucketsPass,
        DecomposePass,
        AutodiffPass,
        ApplyOptimizerPass,
        DeferReductionsPass,
        ShardPass,
        InsertCollectivesPass,
        FuseCollectivesPass,
        SpecializePass,
        VerifyLoweredPass,
    )
}

_BY_MODE: dict[str, type[Pass]] = {
    "auto": SearchStrategiesPass,
    "semi-auto": DefaultStrategiesPass,
    "data-parallel": DefaultStrategiesPass,
    "propagate": PropagateStrategiesPass,
}
_ITEM = re.compile(r"\s*([\w-]+)\s*(?:\{([^{}]*)\})?\s*(?:,|$)")


class Stage(NamedTuple):
    """A pass of a pipeline, with the options given for it. The module may add more."""

    kind: type[Pass]
    options: Options

    def configure(self, function: Function) -> Pass:
        """The pass under the settled options, whose device count is written into the module."""
        options = resolve(function, self.options)
        function.set("dist.devices", options.devices)
        if issubclass(self.kind, LoweringPass):
            record_lowering(function, options)
        return self.kind.from_options(options)


def parse_pipeline(spec: str, options: Options) -> list[Stage]:
    """Stages from text such as `search-strategies{devices=8 beta=400},shard`.

    xDSL's parser would refuse bare values such as `h100:8x8`, `1e-3` and paths.
    """
    stages, position = [], 0
    while spec[position:].strip():
        if not (item := _ITEM.match(spec, position)):
            raise ParcompError(f"cannot read the passes at {spec[position:]!r}; write a,b{{key=1}}")
        if item[1] not in PASSES:
            raise ParcompError(f"there is no pass {item[1]!r}; {suggest(item[1], PASSES)}")
        pairs = (pair.partition("=") for pair in (item[2] or "").split())
        own = {key.replace("-", "_"): value.strip('"') or True for key, _, value in pairs}
        stages.append(Stage(PASSES[item[1]], options.replace(**own)))
        position = item.end()
    return stages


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
    if options.random_plan is not None:
        return RandomStrategiesPass
    return _BY_MODE[options.mode]


def _classic_planning(options: Options) -> list[Stage]:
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
    return [Stage(kind, options) for kind in kinds]


def _time_planning(options: Options, function: Function) -> list[Stage]:
    """Makes the whole step, and then plans it."""
    written, made = split_pins(function, options.pins)
    stages = [Stage(ApplyPinsPass, options.replace(pins=written))]
    stages += [Stage(kind, options) for kind in training_passes(options)]
    if made:
        # An op that a pass makes, such as `fc$grad$0`, can be pinned only once it exists.
        stages.append(Stage(ApplyPinsPass, options.replace(pins=made)))
    stages.append(Stage(_strategy_pass(options), options))
    if options.fusion_algorithm in (1, 2):
        stages.append(Stage(AssignBucketsPass, options))
    return stages


def auto_parallel(function: Function, options: Options) -> list[Stage]:
    """The whole pipeline for a module."""
    options = resolve(function, options)
    if options.cost_model == "classic":
        planning = _classic_planning(options)
    else:
        planning = _time_planning(options, function)
    lowering: list[type[Pass]] = [ShardPass, InsertCollectivesPass, FuseCollectivesPass]
    if options.rank is not None:
        lowering.append(SpecializePass)
    lowering.append(VerifyLoweredPass)
    return [*planning, *(Stage(kind, options) for kind in lowering)]
