"""The expert recipes as whole plans. They are the baselines, and where the search starts."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from parcomp.analysis.strategies import divisors
from parcomp.analysis.sub_factors import IndexKind
from parcomp.cost.node_info import Role
from parcomp.cost.pipeline_time import PipelineCostModel
from parcomp.cost.step import StepCostModel
from parcomp.search.outcome import Baseline
from parcomp.search.timed import recipes
from parcomp.search.timed.descent import CandidatePlan, CoordinateDescent
from parcomp.search.timed.mesh import mesh_of

_NAMES = ("data-parallel", "zero1", "fsdp", "megatron", "megatron+fsdp")
"""In the order in which they are reported."""
_MAX_USUAL_DEGREE = 16
"""Tensor parallelism stays within a host, and within this where a host is a large TPU slice."""
_LARGE_DEGREES_TRIED = 3
"""Each degree takes three solves, so only the smallest and this many of the largest are tried."""


class ExpertPlan(NamedTuple):
    name: str
    plan: CandidatePlan


def expert_plans(descent: CoordinateDescent) -> Iterator[ExpertPlan]:
    """Each recipe at each degree worth trying. The leanest come first, in case time runs out."""
    devices = descent.devices
    flat = mesh_of(devices)
    yield ExpertPlan("fsdp", descent.follow_recipes(flat, [recipes.fsdp]))
    yield ExpertPlan("zero1", descent.follow_recipes(flat, [recipes.zero1]))
    yield ExpertPlan("data-parallel", descent.follow_recipes(flat, [recipes.data_parallel]))
    for degree in reversed(_tensor_parallel_degrees(descent.model, devices)):
        mesh = mesh_of(devices // degree, degree)
        if len(mesh) < 2:
            # No axis is left over for FSDP, so the two recipes are one plan.
            plan = descent.follow_recipes(mesh, [recipes.megatron])
            yield ExpertPlan("megatron", plan)
            yield ExpertPlan("megatron+fsdp", plan)
        else:
            plan = descent.follow_recipes(mesh, [recipes.data_parallel, recipes.megatron])
            yield ExpertPlan("megatron", plan)
            yield ExpertPlan("megatron+fsdp", descent.with_outer_recipe(plan, recipes.fsdp))


def best_of_each_recipe(
    descent: CoordinateDescent,
    experts: Sequence[ExpertPlan],
    unevenness: float = 1,
    pipeline: PipelineCostModel | None = None,
) -> dict[str, Baseline]:
    """`unevenness` is what the fullest stage of a pipeline holds, over its estimate."""
    baselines, model = {}, descent.model
    stages = model.graph.function.stages
    if stages > 1:
        pipeline = pipeline or PipelineCostModel(model)

    def peak(plan: CandidatePlan) -> int:
        return round(plan.peak_bytes * unevenness)

    def sort_key(plan: CandidatePlan) -> tuple[int, float]:
        return max(peak(plan) - descent.memory_limit, 0), plan.seconds

    for name in _NAMES:
        plan = min((expert.plan for expert in experts if expert.name == name), key=sort_key)
        mesh = "x".join(str(axis.size) for axis in plan.mesh) or "1"
        baselines[name] = Baseline(
            step_seconds=pipeline.time(plan.placements).seconds if pipeline else plan.seconds,
            bytes_sent=plan.estimate.time.bytes_sent // stages,
            peak_memory=peak(plan),
            fits=peak(plan) <= descent.memory_limit,
            mesh=f"{stages} stages of {mesh}" if pipeline else mesh,
        )
    return baselines


def batch_size(model: StepCostModel) -> int:
    data = (info for info in model.infos if info.role is Role.DATA)
    sub_factors = (sub for info in data for of_factor in info.sub_factors for sub in of_factor)
    return next((sub.size for sub in sub_factors if sub.kind == IndexKind.BATCH), 1)


def _tensor_parallel_degrees(model: StepCostModel, devices: int) -> list[int]:
    """The degrees that an expert would try: within a host, or as needed to occupy all devices."""
    cluster, rows = model.prices.cluster, batch_size(model)
    if devices == 1:
        return [1]
    # Each data-parallel replica needs at least one example.
    degrees = [degree for degree in divisors(devices)[1:] if devices // degree <= rows]
    usual = min(cluster.links[0].size, _MAX_USUAL_DEGREE)
    # If a small batch forces a degree beyond the usual, one up to twice as large is tried too.
    highest = max(usual, 2 * degrees[0])
    smallest, *larger = (degree for degree in degrees if degree <= highest)
    return [smallest, *larger[-_LARGE_DEGREES_TRIED:]]
