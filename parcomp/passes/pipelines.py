"""The passes by name, and the order in which `--auto-parallel` runs them."""

from __future__ import annotations

import re

from parcomp.api.options import Options, objectives_of
from parcomp.errors import ParcompError, suggest
from parcomp.passes.base import Pass
from parcomp.passes.lowering.fuse_collectives import FuseCollectivesPass
from parcomp.passes.lowering.insert_collectives import InsertCollectivesPass
from parcomp.passes.lowering.shard import ShardPass
from parcomp.passes.lowering.specialize import SpecializePass
from parcomp.passes.lowering.verify_lowered import VerifyLoweredPass
from parcomp.passes.planning.assign_buckets import AssignBucketsPass
from parcomp.passes.planning.defer_reductions import DeferReductionsPass
from parcomp.passes.planning.pins import ApplyPinsPass
from parcomp.passes.planning.strategies import (
    DefaultStrategiesPass,
    ElementwiseFollowPass,
    LoadPlanPass,
    PropagateStrategiesPass,
    RandomStrategiesPass,
    SearchStrategiesPass,
)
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


def parse_pipeline(spec: str, options: Options) -> list[Pass]:
    """Passes from text such as `search-strategies{devices=8 beta=400},shard`."""
    passes, position = [], 0
    while spec[position:].strip():
        if not (item := _ITEM.match(spec, position)):
            raise ParcompError(f"cannot read the passes at {spec[position:]!r}; write a,b{{key=1}}")
        if item[1] not in PASSES:
            raise ParcompError(f"there is no pass {item[1]!r}; {suggest(item[1], PASSES)}")
        pairs = (pair.partition("=") for pair in (item[2] or "").split())
        own = {key.replace("-", "_"): value.strip('"') or True for key, _, value in pairs}
        passes.append(PASSES[item[1]](options.replace(**own)))
        position = item.end()
    return passes


def training_passes(options: Options) -> list[type[Pass]]:
    objectives = objectives_of(options)
    updates = any(objective.optimizer for objective in objectives)
    return [DecomposePass, *[AutodiffPass] * bool(objectives), *[ApplyOptimizerPass] * updates]


def auto_parallel(options: Options) -> list[Pass]:
    """The whole pipeline for resolved options.

    The classic model plans the forward ops as they are written, and the backward ops follow them.
    The time model plans the whole step.
    """
    objectives = objectives_of(options)
    training = training_passes(options)
    planning = [_BY_MODE[options.mode] if options.random_plan is None else RandomStrategiesPass]
    planning = [LoadPlanPass] if options.plan else planning
    fusing = [AssignBucketsPass] * bool(options.fusion_algorithm or options.fusion_bytes)
    kinds: list[type[Pass]]
    first: list[Pass] = [ApplyPinsPass(options)]
    if options.cost_model == "classic":
        follow = [ElementwiseFollowPass] * options.elementwise_follow
        kinds = [*follow, *planning, *fusing, *training, *[DeferReductionsPass] * bool(objectives)]
    else:
        first += [kind(options) for kind in training]
        # An op that a pass makes, such as `fc$grad$0`, can be pinned only once it exists.
        if made := {name: pin for name, pin in options.pins.items() if "$" in name}:
            written = {name: pin for name, pin in options.pins.items() if name not in made}
            first[0] = ApplyPinsPass(options.replace(pins=written))
            first.append(ApplyPinsPass(options.replace(pins=made)))
        kinds = [*planning, *fusing * (options.fusion_algorithm in (1, 2))]
    kinds += [ShardPass, InsertCollectivesPass, FuseCollectivesPass]
    kinds += [*[SpecializePass] * (options.rank is not None), VerifyLoweredPass]
    return [*first, *(kind(options) for kind in kinds)]
