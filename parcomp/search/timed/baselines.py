"""The expert recipes as whole plans. They are the baselines, and where the search starts."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from parcomp.analysis.strategies import divisors
from parcomp.analysis.sub_factors import IndexKind
from parcomp.api.recipe import FSDP, Recipe
from parcomp.cost.node_info import Role
from parcomp.cost.step import StepCostModel
from parcomp.search.outcome import Baseline, RecipeCost
from parcomp.search.timed import recipes
from parcomp.search.timed.descent import CandidatePlan, CoordinateDescent
from parcomp.search.timed.knobs import Indices
from parcomp.search.timed.mesh import mesh_of


class Family(NamedTuple):
    """The recipes for which one baseline stands."""

    zero: int
    is_tensor_parallel: bool = False

    def has(self, recipe: Recipe) -> bool:
        if (recipe.zero, recipe.cp, recipe.ep, recipe.fsdp_group) != (self.zero, 1, 1, None):
            return False
        return (recipe.tp > 1) == self.is_tensor_parallel or recipe.tp * recipe.replicas == 1


FAMILIES = {
    "data-parallel": Family(zero=0),
    "zero1": Family(zero=1),
    "fsdp": Family(zero=FSDP),
    "megatron": Family(zero=0, is_tensor_parallel=True),
    "megatron+fsdp": Family(zero=FSDP, is_tensor_parallel=True),
}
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
            yield ExpertPlan("megatron+fsdp", descent.with_recipe(plan, 0, recipes.fsdp))


def cost_of(
    recipe: Recipe, plan: CandidatePlan, seconds: float, fits: bool, between_stages: int = 0
) -> RecipeCost:
    mesh = "x".join(str(axis.size) for axis in plan.mesh) or "1"
    baseline = Baseline(
        step_seconds=seconds,
        bytes_sent=(plan.estimate.time.bytes_sent + between_stages) // recipe.stages,
        peak_memory=plan.peak_bytes,
        fits=fits,
        mesh=f"{recipe.stages} stages of {mesh}" if recipe.stages > 1 else mesh,
    )
    return RecipeCost(recipe, baseline)


def best_of_each_recipe(
    descent: CoordinateDescent, experts: Sequence[ExpertPlan]
) -> dict[str, RecipeCost]:
    table, has_sequence = {}, bool(Indices(descent.model).sequence)
    for name, family in FAMILIES.items():
        plan = min((x.plan for x in experts if x.name == name), key=descent.sort_key)
        tp = plan.mesh[-1].size if family.is_tensor_parallel and plan.mesh else 1
        recipe = Recipe(tp=tp, zero=family.zero, sp=tp > 1 and has_sequence).on(descent.devices)
        table[name] = cost_of(recipe, plan, plan.seconds, descent.fits(plan))
    return table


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
