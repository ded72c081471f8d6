"""Settling the options for a module, and recording in it what the lowering passes need."""

from __future__ import annotations

import warnings
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

from parcomp.api import plan_file
from parcomp.api.options import (
    AUTO,
    DEFAULT_PRESET,
    IMPLY_TRAINING,
    Options,
    asks_for_rewrites,
    given,
    objectives_of,
)
from parcomp.api.recipe import Recipe
from parcomp.cost.cluster import Cluster, from_text, under_torch
from parcomp.dialects.dist import ReshardOp
from parcomp.errors import ParcompError, ParcompWarning, suggest
from parcomp.ir.function import DEFAULT_DEVICES, Function
from parcomp.ir.memory_record import FUSED_ATTENTION
from parcomp.ir.verifier import check_stages
from parcomp.pipeline.record import PIPELINE, PipelineRecord

LOWERING = "dist.lowering"
_OPTIONS_OF_KNOBS = {
    "pp": "stages",
    "schedule": "schedule",
    "recompute": "recompute",
    "flash": "fused_attention",
}


def module_options(function: Function) -> dict[str, Any]:
    """The options that the module's `parcomp.options` sets."""
    try:
        stored = function.setting("parcomp.options", {})
        if not isinstance(stored, dict):
            raise ParcompError("parcomp.options must be a dictionary such as {beta = 400.0}")
        return given(Options(**stored))
    except ParcompError as error:
        raise ParcompError(error.message, error.place or function.place) from None


def _over(upper: dict[str, Any], lower: dict[str, Any]) -> Options:
    """`upper` wins, also on whether to train, which several options decide together."""
    lower = dict(lower)
    if upper.get("train") is False or upper.get("objectives"):
        for name in IMPLY_TRAINING:
            lower.pop(name, None)
    if any(upper.get(name) is not None for name in (*IMPLY_TRAINING, "objectives")):
        lower.pop("train", None)
    merged = Options(**lower | upper)
    if given(merged).get("train") is False:
        asked = [name for name in IMPLY_TRAINING if name in given(merged)]
        asked += ["objectives"] * any(objective.optimizer for objective in merged.objectives)
        if asked:
            raise ParcompError(
                f"train is off (--no-train), but {asked[0]} asks for training; leave one out"
            )
    return merged


def _warn_of_unused_training(options: Options) -> None:
    """Objectives bring their own optimizers, or none."""
    if not options.objectives:
        return
    updates = any(objective.optimizer for objective in options.objectives)
    for name in ("optimizer",) if updates else IMPLY_TRAINING:
        if getattr(options, name) is not None:
            fix = "leave it out, or give an Objective its own optimizer"
            message = f"{name} has no effect with these objectives; {fix}"
            warnings.warn(message, ParcompWarning, stacklevel=1)


def resolve(function: Function, options: Options) -> Options:
    """`options` over the module's own, with the devices, cost model and cluster settled."""
    inherited = module_options(function)
    if options.cluster:
        inherited.pop("devices", None)
    if _rivals_of_recipe(options):
        inherited.pop("recipe", None)
    if options.plan:
        inherited |= plan_file.settings(options)
        trains = bool(objectives_of(_over(given(options), inherited)))
        inherited = given(_over(plan_file.training(options, trains), inherited))
    if not function.setting(FUSED_ATTENTION, True):
        if given(options).get("fused_attention"):
            message = "this module's attention is no longer fused; start from the model itself"
            raise ParcompError(message, function.place)
        inherited["fused_attention"] = False
    merged = _over(given(options), inherited)
    _warn_of_unused_training(merged)
    cluster, devices = merged.cluster, merged.devices
    if cluster and devices not in (None, cluster.devices):
        raise ParcompError(
            f"the cluster {cluster.name} has {cluster.devices} devices, not {devices}; "
            "leave out the device count, or change the cluster"
        )
    devices = cluster.devices if cluster else devices or function.setting("dist.devices")
    devices = devices or DEFAULT_DEVICES
    if function.is_local and devices != function.ranks:
        message = f"this program was lowered for {function.ranks} devices, not {devices}"
        raise ParcompError(f"{message}; start from the single-device one", function.place)
    imported = function.setting("parcomp.source") is not None
    needs_time = asks_for_rewrites(merged) or merged.stages == AUTO or merged.expert_imbalance
    needs_time = needs_time or merged.f32_sums
    model = merged.cost_model or ("time" if cluster or imported or needs_time else "classic")
    if model == "classic" and asks_for_rewrites(merged):
        raise ParcompError(
            "the classic cost model plans neither micro_batches nor recompute nor stages "
            "nor a recipe; "
            "leave those out, or use the cost model time"
        )
    if model == "classic" and merged.f32_sums:
        raise ParcompError("the classic cost model has no f32_sums; use the cost model time")
    if model == "classic" and merged.expert_imbalance:
        raise ParcompError(
            "the classic cost model does not split experts; "
            "leave out expert_imbalance, or use the cost model time"
        )
    if model == "time" and not cluster:
        cluster = Cluster.preset(DEFAULT_PRESET, devices)
    cluster = cluster and _as_run(cluster, function, merged.tf32)
    if merged.recipe:
        merged = _with_recipe(merged, merged.recipe, devices)
    stages = _stages(function, merged, devices)
    return merged.replace(devices=devices, cost_model=model, cluster=cluster, **stages)


def _rivals_of_recipe(options: Options) -> list[str]:
    """The options that decide the plan in another way."""
    decides = {
        "plan": options.plan,
        "random_plan": options.random_plan is not None,
        "pins": options.pins,
        "mode": options.mode != "auto",
    }
    return [name for name, value in decides.items() if value]


def _with_recipe(options: Options, recipe: Recipe, devices: int) -> Options:
    """The recipe and the options that say the same fill each other in, and must agree."""
    if rivals := _rivals_of_recipe(options):
        raise ParcompError(f"recipe and {rivals[0]} both decide the plan; leave one out")
    knobs = {}
    for knob, name in _OPTIONS_OF_KNOBS.items():
        own, asked = getattr(recipe, knob), given(options).get(name, AUTO)
        if own is not None and asked not in (AUTO, own):
            raise ParcompError(f"the recipe has {knob}={own}, but {name} is {asked}; leave one out")
        knobs[knob] = asked if own is None and asked != AUTO else own
    recipe = replace(recipe, **knobs).on(devices)
    settled = {name: getattr(recipe, knob) for knob, name in _OPTIONS_OF_KNOBS.items()}
    return options.replace(recipe=recipe, **settled)


def _as_run(cluster: Cluster, function: Function, tf32: bool | None) -> Cluster:
    """A model is priced as the framework that it came from would run it."""
    if function.setting("parcomp.source") in ("torch", "transformers"):
        cluster = under_torch(cluster)
    return cluster if tf32 is None else replace(cluster, tf32=tf32)


def _stages(function: Function, options: Options, devices: int) -> dict[str, Any]:
    """A module that has stages keeps them, and its schedule."""
    settled: dict[str, Any] = {}
    if function.stages > 1:
        settled["stages"] = function.stages
    if PIPELINE in function.module.attributes:
        settled["schedule"] = PipelineRecord.of(function).schedule
    if function.is_local:
        settled.setdefault("stages", 1)
    for key, value in settled.items():
        if (asked := given(options).get(key, AUTO)) not in (AUTO, value):
            message = f"this module was planned with {key} {value}, not {asked}"
            raise ParcompError(f"{message}; start from the model itself", function.place)
    stages = settled.get("stages", options.stages)
    if stages != AUTO:
        check_stages(stages, devices)
    if stages == 1 and options.schedule != AUTO and not (options.plan or function.is_local):
        raise ParcompError(f"the schedule {options.schedule} needs stages; give stages too")
    return settled


@dataclass(frozen=True)
class Lowering:
    """What a plan assumes of its lowering: the module attribute `dist.lowering`."""

    regather: bool = False
    """Whether a gathered copy is freed after its phase, and gathered again for the next."""
    plain_boundaries: bool = False
    """Whether the shards of results must be even and contiguous."""
    bucket_bytes: int | None = None
    """The size up to which the reductions of gradients are merged."""
    memory_limit: int | None = None
    """The peak memory that merging and scheduling them must not exceed."""
    cluster: str = ""
    """The hardware that they are scheduled for, as `cluster.as_text` gives it."""

    @staticmethod
    def of(function: Function) -> Lowering:
        stored = function.setting(LOWERING, {})
        if not isinstance(stored, dict):
            message = f"{LOWERING} must be a dictionary such as {{regather = true}}"
            raise ParcompError(message, function.place)
        defaults = {field.name: field.default for field in fields(Lowering)}
        for key, value in stored.items():
            if key not in defaults:
                message = f"{LOWERING} has no key {key!r}; {suggest(key, defaults)}"
                raise ParcompError(message, function.place)
            if defaults[key] is None:
                valid, wanted = type(value) is int and value > 0, "a number of bytes"
            elif key == "cluster":
                valid, wanted = type(value) is str, 'a cluster such as "h100:8x8"'
            else:
                valid, wanted = type(value) is bool, "true or false"
            if not valid:
                raise ParcompError(f"{key} in {LOWERING} must be {wanted}", function.place)
        return Lowering(**stored)

    def cluster_for(self, function: Function) -> Cluster:
        """A schedule is right on any hardware, so without a record the default will do."""
        if not self.cluster:
            return Cluster.preset(DEFAULT_PRESET, function.devices)
        try:
            return from_text(self.cluster)
        except ParcompError as error:
            message = f"the cluster in {LOWERING} is damaged ({error.message}); plan again"
            raise ParcompError(message, function.place) from None

    def store(self, function: Function) -> None:
        function.set(LOWERING, {key: value for key, value in asdict(self).items() if value})


def record_lowering(function: Function, lowering: Lowering) -> None:
    """Lets the options decide the lowering of a module that no strategy pass has seen."""
    if LOWERING in function.module.attributes:
        return
    if lowering != Lowering():
        lowering.store(function)
    if lowering.regather:
        for op in function.walk():
            if isinstance(op, ReshardOp) and op.attribute("scope") is None:
                op.set_attribute("scope", op.phase)
