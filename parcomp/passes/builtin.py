"""The passes that come with parcomp, by name."""

from __future__ import annotations

from parcomp.passes.base import Pass
from parcomp.passes.control_flow import InlinePass, UnrollPass
from parcomp.passes.experts import DispatchExpertsPass
from parcomp.passes.lowering.fuse_collectives import FuseCollectivesPass
from parcomp.passes.lowering.insert_collectives import InsertCollectivesPass
from parcomp.passes.lowering.schedule import SchedulePass
from parcomp.passes.lowering.shard import ShardPass
from parcomp.passes.lowering.specialize import SpecializePass
from parcomp.passes.lowering.verify_lowered import VerifyLoweredPass
from parcomp.passes.memory.recompute import RecomputePass
from parcomp.passes.memory.split_batch import SplitBatchPass
from parcomp.passes.planning.assign_buckets import AssignBucketsPass
from parcomp.passes.planning.defer_reductions import DeferReductionsPass
from parcomp.passes.planning.inference import InferBatchPass, InferPhasesPass
from parcomp.passes.planning.pins import ApplyPinsPass
from parcomp.passes.planning.strategies import (
    DefaultStrategiesPass,
    ElementwiseFollowPass,
    FollowRecipePass,
    LoadPlanPass,
    PropagateStrategiesPass,
    RandomStrategiesPass,
    SearchStrategiesPass,
)
from parcomp.passes.raising.raise_attention import RaiseAttentionPass
from parcomp.passes.simplifying.canonicalize import CanonicalizePass
from parcomp.passes.simplifying.cse import CommonSubexpressionPass
from parcomp.passes.simplifying.dce import DeadCodePass
from parcomp.passes.training.apply_optimizer import ApplyOptimizerPass
from parcomp.passes.training.autodiff import AutodiffPass
from parcomp.passes.training.decompose import DecomposePass
from parcomp.passes.training.set_precision import SetPrecisionPass
from parcomp.passes.training.unfuse_attention import UnfuseAttentionPass
from parcomp.passes.training.widen_sums import WidenSumsPass

AUTO_PARALLEL = "auto-parallel"
"""In a pipeline, this name stands for all the passes of `--auto-parallel`."""

PASSES: dict[str, type[Pass]] = {
    kind.name: kind
    for kind in (
        ApplyPinsPass,
        InferPhasesPass,
        InferBatchPass,
        ElementwiseFollowPass,
        SearchStrategiesPass,
        DefaultStrategiesPass,
        PropagateStrategiesPass,
        RandomStrategiesPass,
        LoadPlanPass,
        FollowRecipePass,
        AssignBucketsPass,
        SetPrecisionPass,
        UnfuseAttentionPass,
        RaiseAttentionPass,
        DecomposePass,
        DispatchExpertsPass,
        AutodiffPass,
        ApplyOptimizerPass,
        WidenSumsPass,
        DeferReductionsPass,
        ShardPass,
        InsertCollectivesPass,
        FuseCollectivesPass,
        SchedulePass,
        SpecializePass,
        VerifyLoweredPass,
        InlinePass,
        UnrollPass,
        SplitBatchPass,
        RecomputePass,
        CanonicalizePass,
        CommonSubexpressionPass,
        DeadCodePass,
    )
}
