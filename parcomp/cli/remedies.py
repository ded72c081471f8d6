"""Changes to a job that may make it fit, each with the memory that it should then need.

The estimates start from the leanest plan. They keep its splits, and change only the kind of memory
that a remedy acts on.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from parcomp.analysis.arithmetic import parallelism
from parcomp.analysis.tensor_kinds import ACTIVATIONS, BUFFERS, GRADIENTS, OPTIMIZER_STATE, WEIGHTS
from parcomp.api.options import AUTO, Options, objectives_of
from parcomp.api.plan import Plan
from parcomp.cli.job import Job
from parcomp.cost.cluster import PRESETS, Cluster
from parcomp.cost.prices import Prices
from parcomp.cost.step import StepCostModel
from parcomp.dialects.optimizers import OPTIMIZERS
from parcomp.passes.memory.recompute import find_activations
from parcomp.search.recompute import RecomputeSearch
from parcomp.sharding.layout import MAX_DEVICES, shard_bytes
from parcomp.sharding.spec import ITEMSIZE

_MARGIN = 1.05
"""A search may end a little above an estimate."""
_LIMIT_MARGIN = 1.02
"""The same above a plan that it has found before."""
_GATHERED_COPIES = 2
"""Sharding a weight further means holding it gathered at times, and its unreduced gradient."""
_MOST_HOPED_GROWTH = 8
"""Still more devices are tried only on a cautious estimate. A small model seldom splits so far."""
_DOUBLINGS = [2**power for power in range(1, 17)]
_SHORTEST_SEQ = 2
_UNITS = "B", "KiB", "MiB", "GiB", "TiB"


class Remedy(NamedTuple):
    flags: str
    changes: dict[str, Any]
    """The same as `Job.compiled_with` takes it."""
    may_fit: bool
    """Whether it is worth planning for."""
    should_fit: bool
    """Whether a cautious estimate fits."""


def _size_flag(size: float) -> str:
    """Rounded up to three digits."""
    power = min(max(int(size).bit_length() - 1, 0) // 10, len(_UNITS) - 1)
    number = size / 1024**power
    digits = max(2 - int(math.log10(number)), 0) if power else 0
    return f"{math.ceil(number * 10**digits) / 10**digits:g}{_UNITS[power]}"


class Remedies:
    """`needed` is what the leanest plan takes of the `limit`."""

    def __init__(self, job: Job, leanest: Plan, limit: int, needed: int) -> None:
        self._job, self._plan, self._limit, self._needed = job, leanest, limit, needed
        self._options: Options = leanest._options
        kinds, sizes = leanest.rows.kinds, leanest.memory_by_kind
        self._graph = graph = kinds.graph
        weights = [(graph.spec(n), graph.layout(n)) for n in kinds.arguments(WEIGHTS)]
        self._largest_weight = max((shard_bytes(*weight) for weight in weights), default=0)
        self._f32_weights = sum(shard_bytes(*w) for w in weights if w[0].dtype == "f32")
        # The peak may come before the gradients do, and then moves once it shrinks.
        gradients = sizes[GRADIENTS]
        if "backward" in graph.phases:
            summed = (shard_bytes(x, held) * max(4 / ITEMSIZE[x.dtype], 1) for x, held in weights)
            gradients = max(gradients, round(sum(summed)))
        self._state = sizes[WEIGHTS] + gradients + sizes[OPTIMIZER_STATE]
        self._optimizer_state = sizes[OPTIMIZER_STATE]
        self._activations, self._buffers = sizes[ACTIVATIONS], sizes[BUFFERS]
        self._least_state = sizes[WEIGHTS] + sizes[OPTIMIZER_STATE]
        splits = parallelism(kinds).most_common(1)
        pieces = leanest.micro_batches * (splits[0][0].data if splits else 1)
        self._rows = max((kinds.examples or 1) // pieces, 1)
        """The examples that a device works on at a time."""
        self._is_searched = self._options.mode == "auto" and self._options.random_plan is None
        self._can_estimate = self._is_searched and leanest.cluster is not None

    def ladders(self) -> Iterator[list[Remedy]]:
        """For each kind of change, its steps from the mildest. The least drastic kinds lead."""
        yield list(self._higher_limit())
        if self._options.plan:
            return
        yield list(self._wider_search())
        yield list(self._rewrites())
        yield list(self._more_devices())
        if objectives_of(self._options):
            yield list(self._lower_precision())
            yield list(self._smaller_optimizer())
        if self._job.is_config:
            yield list(self._shorter_sequences())
            yield list(self._smaller_batch())

    def _remedy(
        self, flags: str, changes: dict[str, Any], least: float, state: float, activations: float
    ) -> Remedy:
        cautious = (state + activations + self._buffers) * _MARGIN
        should_fit = self._can_estimate and cautious <= self._limit
        return Remedy(flags, changes, should_fit or least <= self._limit, should_fit)

    def _higher_limit(self) -> Iterator[Remedy]:
        name = "memory_limit"
        if self._options.memory_limit is None:
            if self._plan.cluster:
                return
            name = "device_memory_capacity"
        cluster = self._job.options.cluster
        for margin in (_LIMIT_MARGIN, _MARGIN**2):
            if cluster is None or self._needed * margin <= cluster.capacity:
                size = _size_flag(self._needed * margin)
                yield Remedy(f"--{name.replace('_', '-')} {size}", {name: size}, True, True)

    def _wider_search(self) -> Iterator[Remedy]:
        if self._options.mode != "auto":
            yield Remedy("--mode auto", {"mode": "auto"}, True, False)
        if self._job.options.stages not in (AUTO, 1):
            # Cuts even out time, so one stage may hold most of the weights.
            yield Remedy("--stages auto", {"stages": AUTO}, True, False)
        # The time model ignores the classic capacity, so a plan of its own would prove nothing.
        if self._plan.cluster is None and self._options.memory_limit is not None:
            yield Remedy("--cost-model time", {"cost_model": "time"}, True, False)

    def _spared_by_replays(self) -> float:
        graph = self._graph
        assert self._plan.cluster is not None
        model = StepCostModel(graph, Prices(self._plan.cluster), graph.placements)
        leanest = RecomputeSearch(model, find_activations(graph)).everything()
        return model.memory.least_profile(graph.devices).max() - leanest.peak

    def _rewrites(self) -> Iterator[Remedy]:
        if not self._can_estimate:
            return
        can_split = self._options.micro_batches != AUTO
        can_replay = self._options.recompute == "none" and "backward" in self._graph.phases
        split, replay = {"micro_batches": AUTO}, {"recompute": AUTO}
        least, state, kept = self._least_state, self._state, float(self._activations)
        if can_split:
            yield self._remedy("--micro-batches auto", split, least, state, kept / self._rows)
        if can_replay:
            kept = max(kept - self._spared_by_replays(), 0)
            yield self._remedy("--recompute auto", replay, least, state, kept)
        if can_split and can_replay:
            flags = "--micro-batches auto --recompute auto"
            yield self._remedy(flags, split | replay, least, state, kept / self._rows)

    def _larger_cluster(self, times: int) -> tuple[str, dict[str, Any]]:
        cluster, devices = self._job.options.cluster, self._plan.devices * times
        if cluster is None:
            return f"--devices {devices}", {"devices": devices}
        preset = cluster.name.partition(":")[0]
        if preset in PRESETS and cluster.flops == PRESETS[preset].flops:
            larger = Cluster.preset(preset, devices)
            flags = f"--cluster {larger.name} ({devices:,} devices)"
        else:
            *inner, outer = cluster.links
            larger = replace(cluster, links=(*inner, outer._replace(size=outer.size * times)))
            flags = f"{devices:,} devices (size = {outer.size * times} in the cluster's last link)"
        return flags, {"cluster": larger, "devices": devices}

    def _more_devices(self) -> Iterator[Remedy]:
        gathered = _GATHERED_COPIES * self._largest_weight
        for times in _DOUBLINGS:
            if self._plan.devices * times <= MAX_DEVICES:
                state = self._state / times + gathered
                kept = self._activations / min(times, self._rows)
                least = self._needed / times if times <= _MOST_HOPED_GROWTH else math.inf
                yield self._remedy(*self._larger_cluster(times), least, state, kept)

    def _lower_precision(self) -> Iterator[Remedy]:
        precision, kept = self._options.precision, self._activations
        if precision in (None, "f32"):
            least = self._needed - (kept + self._buffers) / 2
            yield Remedy(
                "--precision bf16-mixed", {"precision": "bf16-mixed"}, least <= self._limit, False
            )
        if precision != "bf16":
            least = (self._needed + self._optimizer_state) / 2
            state = self._state - self._f32_weights / 2
            yield self._remedy("--precision bf16", {"precision": "bf16"}, least, state, kept)

    def _smaller_optimizer(self) -> Iterator[Remedy]:
        if self._options.optimizer is None or self._options.objectives:
            return
        slots = len(self._options.optimizer.slots)
        for name, kind in sorted(OPTIMIZERS.items(), key=lambda pair: -len(pair[1].slots)):
            if len(kind.slots) < slots:
                spared = self._optimizer_state * (1 - len(kind.slots) / slots)
                sizes = self._needed - spared, self._state - spared, self._activations
                yield self._remedy(f"--optimizer {name}", {"optimizer": name}, *sizes)

    def _smaller(self, name: str, size: int, times: int) -> Remedy:
        kept = self._activations / times
        least = self._least_state + kept
        return self._remedy(f"--{name} {size}", {name: size}, least, self._state, kept)

    def _shorter_sequences(self) -> Iterator[Remedy]:
        seq = self._graph.function.setting("parcomp.seq")
        for times in _DOUBLINGS:
            if seq // times >= _SHORTEST_SEQ:
                yield self._smaller("seq", seq // times, times)

    def _smaller_batch(self) -> Iterator[Remedy]:
        batch = self._graph.function.setting("parcomp.batch")
        for times in _DOUBLINGS:
            if times <= self._rows:
                yield self._smaller("batch", batch // times, times)
