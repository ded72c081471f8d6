"""Every option of the compiler, in one immutable object.

An option's field is also its flag, its key in a module's `parcomp.options`, and its argument to
a pass. Those that the caller gives win over the module's, which win over the defaults.
"""

from __future__ import annotations

import dataclasses
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from types import MappingProxyType
from typing import Any

from parcomp.api.checks import Check, number, switch, word
from parcomp.api.recipe import Recipe
from parcomp.cost.cluster import Cluster
from parcomp.dialects.optimizers import OPTIMIZERS, SGD, Optimizer
from parcomp.errors import ParcompError, suggest_option
from parcomp.ir.memory_record import FIXED_REPLAYS
from parcomp.pipeline.record import SCHEDULES
from parcomp.sharding.layout import MAX_DEVICES
from parcomp.support.units import parse_bytes

MODES = ("auto", "semi-auto", "propagate", "data-parallel")
PRECISIONS = ("f32", "bf16-mixed", "bf16", "f16-mixed")
DEFAULT_PRESET = "a100"
AUTO = "auto"
IMPLY_TRAINING = ("optimizer", "learning_rate", "clip_norm")


@dataclass(frozen=True)
class Objective:
    """One loss of a training step, and what is done about it.

    `loss` is the position of a scalar result. With None, the step instead takes an argument
    `cotangent<i>` for each float result `i`. `wrt` names arguments, by default all parameters.
    Without an `optimizer` the step returns their gradients.
    """

    loss: int | None = 0
    wrt: tuple[str, ...] | None = None
    optimizer: Optimizer | None = None

    def __post_init__(self) -> None:
        if self.wrt is not None:
            names = (self.wrt,) if isinstance(self.wrt, str) else tuple(dict.fromkeys(self.wrt))
            object.__setattr__(self, "wrt", names)
        if self.optimizer is not None:
            object.__setattr__(self, "optimizer", _optimizer("optimizer", self.optimizer))


def _precision(name: str, value: Any) -> str:
    typed = str(value).strip().lower().replace("_", "-")
    if typed in ("f16", "fp16", "float16", "16", "half"):
        raise ParcompError(
            f"{name} cannot be {value!r}, as weights in f16 do not train; use f16-mixed"
        )
    return "f16-mixed" if typed in ("fp16-mixed", "16-mixed") else word(*PRECISIONS)(name, value)


def _count_or_auto(name: str, value: Any) -> int | str:
    if str(value).strip().lower() == AUTO:
        return AUTO
    try:
        return number(1, 1 << 20, int)(name, value)
    except ParcompError:
        message = f"{name} must be auto or a whole number from 1 to 1,048,576, not {value!r}"
        raise ParcompError(message) from None


def _size(name: str, value: Any) -> int:
    return parse_bytes(value, name)


def _path(name: str, value: Any) -> str:
    if not isinstance(value, str | os.PathLike):
        raise ParcompError(f"{name} must be a name or a path, not {value!r}")
    return os.fspath(value)


def _pass_name(name: str, value: Any) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"[\w-]+(:[1-9]\d{0,5})?", value):
        raise ParcompError(f"{name} must name a pass, as in shard or apply-pins:2, not {value!r}")
    return value


def _cluster(name: str, value: Any) -> Cluster:
    return value if isinstance(value, Cluster) else Cluster.named(_path(name, value))


def _recipe(name: str, value: Any) -> Recipe:
    return Recipe.read(value)


def _optimizer(name: str, value: Any) -> Optimizer:
    return value if isinstance(value, Optimizer) else OPTIMIZERS[word(*OPTIMIZERS)(name, value)]()


def _objectives(name: str, value: Any) -> tuple[Objective, ...]:
    objectives = tuple(value) if isinstance(value, list | tuple) else (value,)
    if not all(isinstance(objective, Objective) for objective in objectives):
        raise ParcompError(f"{name} must be parcomp.Objective objects")
    return objectives


def _pins(name: str, value: Any) -> Mapping[str, Any]:
    def frozen(counts: Any, depth: int = 0) -> Any:
        if not isinstance(counts, list | tuple):
            return counts
        if depth == 2:
            raise ParcompError("a pin nests too deep; write it as [4, 2] or [[8, 1], [1, 1]]")
        return tuple(frozen(item, depth + 1) for item in counts)

    if not isinstance(value, Mapping):
        raise ParcompError(f"{name} must map names of arguments and ops to split counts")
    return MappingProxyType({str(key): frozen(counts) for key, counts in value.items()})


def _option(default: Any, check: Check, about: str, **extra: Any) -> Any:
    metadata = {"check": check, "about": about, "group": "planning", **extra}
    hashed = not isinstance(default, Mapping)
    metadata["default"] = default
    return field(default_factory=lambda: default, hash=hashed, metadata=metadata)


def _hardware(check: Check, about: str) -> Any:
    return _option(None, check, about, group="hardware")


def _classic(default: Any, check: Check, about: str) -> Any:
    return _option(default, check, about, group="classic cost model")


def _training(default: Any, check: Check, about: str, **extra: Any) -> Any:
    return _option(default, check, about, group="training", **extra)


def _pipeline(check: Check, about: str) -> Any:
    return _option(None, check, about, group="pipeline", flag=False)


_PRICE, _ANY = number(0, 1e9), number(-math.inf)


@dataclass(frozen=True, kw_only=True)
class Options:
    """How to parallelise. docs/reference.md describes each field."""

    devices: int | None = _hardware(
        number(1, MAX_DEVICES, int),
        "the device count; by default the cluster's, the module's, or 8",
    )
    cluster: Cluster | None = _hardware(_cluster, "a preset such as h100:8x8, or a TOML file")
    memory_limit: int | None = _hardware(_size, "the most memory on a device, such as 16GiB")

    cost_model: str | None = _option(
        None,
        word("classic", "time"),
        "classic or time; by default time for a cluster or an imported model",
    )
    tf32: bool | None = _option(
        None, switch, "price f32 products as TF32; on by default, except for a model from PyTorch"
    )
    mode: str = _option("auto", word(*MODES), f"how ops are split: {', '.join(MODES)}")
    pins: Mapping[str, Any] = _option(
        MappingProxyType({}), _pins, "split counts by name of an argument or op", flag=False
    )
    random_plan: int | None = _option(
        None, number(0, kind=int), "a seed for a random legal plan, for testing"
    )
    rank: int | None = _option(
        None, number(0, kind=int), "specialise the program to this device", flag=False
    )
    plan: str | None = _option(None, _path, "a plan file to use instead of a search")
    recipe: Recipe | None = _option(
        None, _recipe, "plan this layout, such as dp=16,tp=4,pp=2,zero=1, and compare with a search"
    )
    micro_batches: int | str = _option(
        AUTO, _count_or_auto, "run the batch in this many parts; auto does if memory is short"
    )
    recompute: str = _option(
        AUTO,
        word(AUTO, "none", *FIXED_REPLAYS),
        "auto, none, selective or full: which activations the backward pass computes again",
    )
    fused_attention: bool = _option(
        True, switch, "run attention as one kernel; if off, as products that store the scores"
    )
    stages: int | str = _option(
        1, _count_or_auto, "run the layers as a pipeline of this many stages; auto for a config"
    )
    schedule: str = _option(
        AUTO, word(AUTO, *SCHEDULES), f"auto, {', '.join(SCHEDULES)}: the order of a pipeline"
    )
    f32_sums: bool = _option(
        False, switch, "sum the parts of a bf16 product over devices in f32, at twice the traffic"
    )
    expert_imbalance: float | None = _option(
        None,
        number(1, 1e6),
        "the load of the busiest device's experts over the mean; by default 1.1",
    )
    time_limit: float | None = _option(
        None, number(1e-3, 1e7), "end the search after this many seconds"
    )
    gap: float = _option(0.0, number(0, 1), "stop a search this close to its lower bound")
    fully_use_devices: bool = _option(
        True, switch, "never repeat a matrix product on several devices"
    )
    plain_boundaries: bool = _option(
        False, switch, "keep the pieces of arguments and results even and contiguous"
    )

    stop_after: str | None = _pipeline(_pass_name, "end after this pass; NAME:2 is its second run")
    start_after: str | None = _pipeline(_pass_name, "skip the passes up to and including this one")
    verify_each: bool | None = _pipeline(
        switch, "verify the IR after every pass; by default only after passes of your own"
    )

    train: bool = _training(
        False, switch, "turn a module that returns a loss into its step; on for a config"
    )
    optimizer: Optimizer | None = _training(
        None,
        _optimizer,
        f"{', '.join(OPTIMIZERS)}; implies train; by default sgd, or adamw for a config",
    )
    precision: str | None = _training(
        None,
        _precision,
        f"{', '.join(PRECISIONS)}; by default the model's, or bf16-mixed for a config",
    )
    learning_rate: float | None = _training(
        None, number(0), "the learning rate, in place of the optimizer's default"
    )
    clip_norm: float | None = _training(None, number(0), "clip the gradients to this global norm")
    objectives: tuple[Objective, ...] = _training(
        (), _objectives, "several losses, or gradients instead of updates", flag=False
    )
    gradients_mean: bool = _training(False, switch, "divide gradients by the device count")
    fusion_bytes: int | None = _training(
        None, _size, "merge gradient reductions into buckets of this size; time model: 32MiB"
    )
    fusion_algorithm: int = _training(
        0, number(-math.inf, kind=int), "1 or 2 to bucket by place in the backward pass"
    )
    fusion_times: int = _training(0, number(0, kind=int), "algorithm 1: the number of buckets")
    fusion_tail_percent: float = _training(0.1, _ANY, "algorithm 1: the last bucket's share")
    fusion_tail_time: float = _training(0.1, _ANY, "algorithm 2: the last bucket's time")
    fusion_inherent_time: float = _training(0.1, _ANY, "algorithm 2: the latency of a reduction")
    fusion_bandwidth: float = _training(0.1, _ANY, "algorithm 2: the time to reduce one element")
    fusion_computation_time: float = _training(0.1, _ANY, "algorithm 2: the time of a unit of work")
    fusion_distance: str = _training(
        "longest_path",
        word("longest_path", "wave_sum"),
        "how a gradient's position is measured: longest_path, or wave_sum for compatibility",
    )

    alpha: float = _classic(1.0, _PRICE, "the price of a byte of work")
    beta: float = _classic(260.0, _PRICE, "the price of a byte of communication")
    gamma: float = _classic(0.001, number(0, 1), "the discount on gradient all-reduces")
    comm_threshold: float = _classic(2048.0, _PRICE, "messages up to this size cost comm_const")
    comm_const: float = _classic(3072.0, _PRICE, "the bytes that a small message counts as")
    comm_bias: float = _classic(1024.0, _PRICE, "the bytes added to a larger message")
    device_memory_capacity: int = _classic(
        16 << 30, _size, "the memory limit for parameters and results"
    )
    tensor_slice_align: bool = _classic(False, switch, "keep a matmul's pieces aligned")
    tensor_slice_align_size: int = _classic(
        16, number(1, kind=int), "the multiple that tensor_slice_align aligns to"
    )
    elementwise_follow: bool = _classic(False, switch, "split a unary op as its uses need it")
    multi_subgraphs: bool = _classic(False, switch, "no effect: one plan covers all losses")
    simplify: bool = _classic(True, switch, "no effect: pruning never changes the optimum")

    def __new__(cls, **given: Any) -> Options:
        for name in given:
            if name not in FIELDS:
                raise ParcompError(f"there is no option {name!r}; {suggest_option(name, FIELDS)}")
        options = super().__new__(cls)
        options.__dict__["_given"] = tuple(name for name in given if given[name] is not None)
        return options

    def __post_init__(self) -> None:
        for name, option in FIELDS.items():
            value = getattr(self, name)
            if value is None:
                self.__dict__[name] = option.metadata["default"]
            elif name in self.__dict__["_given"]:
                self.__dict__[name] = option.metadata["check"](name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        chosen = given(self)
        if "pins" in chosen:
            chosen["pins"] = dict(self.pins)
        return partial(Options, **chosen), ()

    def replace(self, **changes: Any) -> Options:
        """A copy with some options changed."""
        return Options(**given(self) | changes)

    @cached_property
    def _objectives(self) -> tuple[Objective, ...]:
        tuned = {key: getattr(self, key) for key in ("learning_rate", "clip_norm")}
        changes = {key: value for key, value in tuned.items() if value is not None}
        objectives = self.objectives
        if not objectives and (self.train or self.optimizer or changes):
            objectives = (Objective(optimizer=self.optimizer or SGD()),)
        if not changes:
            return objectives
        return tuple(
            Objective(o.loss, o.wrt, dataclasses.replace(o.optimizer, **changes))
            if o.optimizer
            else o
            for o in objectives
        )


FIELDS = {option.name: option for option in dataclasses.fields(Options)}


def default_of(name: str) -> Any:
    """A dataclass field with the default of an option, for a pass that takes the option."""
    return field(default_factory=lambda: FIELDS[name].metadata["default"])


def given(options: Options) -> dict[str, Any]:
    """The options that were set on purpose, even if to their defaults."""
    return {name: getattr(options, name) for name in options.__dict__["_given"]}


def objectives_of(options: Options) -> tuple[Objective, ...]:
    """What the step trains; nothing if it is no training step."""
    return options._objectives


def asks_for_rewrites(options: Options) -> bool:
    """Whether they insist on what only the time model plans."""
    counts = {options.micro_batches, options.stages}
    return not counts <= {AUTO, 1} or options.recompute in FIXED_REPLAYS or bool(options.recipe)
