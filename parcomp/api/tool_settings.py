"""A recipe as the settings of Megatron-LM and of torchtitan."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from parcomp.api.recipe import FSDP, Recipe
from parcomp.pipeline.record import INTERLEAVED, ONE_F_ONE_B, SPLIT_BACKWARD
from parcomp.sharding.spec import DType

_SHARDING_STRATEGIES = {2: "optim_grads", FSDP: "optim_grads_params"}
_MEGATRON_DTYPES = {"bf16": "--bf16", "f16": "--fp16"}
_TORCHTITAN_SCHEDULES = {ONE_F_ONE_B: "1F1B", INTERLEAVED: "Interleaved1F1B"}


class Settings(NamedTuple):
    flags: str
    differences: tuple[str, ...]
    """What the tool cannot do as the recipe says, and what the flags do instead."""

    def __str__(self) -> str:
        return self.flags + "".join(f"  # {text}" for text in self.differences)


def _layout(layers: Sequence[int]) -> str:
    """E is the embedding, t a layer and L the loss, and a bar ends a chunk."""
    chunks = ["" if not n else "t" if n == 1 else f"t*{n}" for n in layers]
    parts = [f"E{chunks[0]}|"]
    for chunk, equal in itertools.groupby(chunks[1:-1]):
        times = len(list(equal))
        parts.append(f"{chunk}|" if times == 1 else f"({chunk}|)*{times}")
    return f"{''.join(parts)}{chunks[-1]}L"


def _megatron_pipeline(recipe: Recipe, layers: Sequence[int]) -> Iterator[str]:
    yield f"--pipeline-model-parallel-size {recipe.stages}"
    if len(set(layers)) > 1:
        yield f"--pipeline-model-parallel-layout '{_layout(layers)}'"
    elif recipe.chunks > 1:
        yield f"--num-virtual-stages-per-pipeline-rank {recipe.chunks}"


def _megatron_flags(recipe: Recipe, batch: int | None, layers: Sequence[int]) -> Iterator[str]:
    yield f"--tensor-model-parallel-size {recipe.tp}"
    if recipe.sp:
        yield "--sequence-parallel"
    yield from _megatron_pipeline(recipe, layers)
    if recipe.cp > 1:
        yield f"--context-parallel-size {recipe.cp}"
    if recipe.ep > 1:
        yield f"--expert-model-parallel-size {recipe.ep} --expert-tensor-parallel-size 1"
        yield "--moe-grouped-gemm"
    if batch:
        size = recipe.micro_batch or -(-batch // recipe.replicas)
        yield f"--micro-batch-size {size} --global-batch-size {batch}"
    if recipe.zero:
        yield "--use-distributed-optimizer"
    if strategy := _SHARDING_STRATEGIES.get(recipe.zero):
        yield f"--use-megatron-fsdp --data-parallel-sharding-strategy {strategy}"
        yield "--ckpt-format fsdp_dtensor"  # Its FSDP refuses to start with any other.
    if recipe.fsdp_group:
        groups = recipe.replicas * recipe.cp // recipe.shards
        yield f"--num-distributed-optimizer-instances {groups}"
    if recipe.recompute == "full":
        yield "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
    elif recipe.recompute == "selective":
        yield "--recompute-granularity selective --recompute-modules layernorm"
        if recipe.flash is False:
            yield "core_attn"
        if recipe.ep > 1:
            yield "moe_act"
    if recipe.flash is False:
        yield "--attention-backend unfused"


def megatron(recipe: Recipe, batch: int | None, layers: Sequence[int]) -> Settings:
    differences = []
    if recipe.schedule in SPLIT_BACKWARD:
        differences.append(f"it has no {recipe.schedule} schedule, so this runs 1F1B")
    if recipe.zero > 1 and recipe.stages > 1:
        differences.append("its FSDP may not run with a pipeline")
    if recipe.recompute == "selective":
        differences.append("it keeps a dense MLP's activation, so it needs more memory")
    return Settings(" ".join(_megatron_flags(recipe, batch, layers)), tuple(differences))


def _torchtitan_shards(recipe: Recipe) -> int:
    """The replicas in a group of its FSDP. The devices of `cp` always shard too."""
    if not recipe.zero and recipe.tp * recipe.stages * recipe.cp * recipe.ep > 1:
        return recipe.replicas  # Its DDP mixes with no other parallelism.
    # Its experts are spread over the devices of one such group.
    return max(recipe.shards // recipe.cp, recipe.ep // (recipe.tp * recipe.cp), 1)


def _torchtitan_can_deal(recipe: Recipe, layers: Sequence[int]) -> bool:
    """Its flags give fewer layers only to the first chunk and the last."""
    return recipe.schedule not in SPLIT_BACKWARD and set(layers[1:-1]) <= {max(layers, default=0)}


def _torchtitan_values(
    recipe: Recipe, batch: int | None, layers: Sequence[int]
) -> Iterator[tuple[str, object]]:
    sharded = _torchtitan_shards(recipe)
    yield "parallelism.data_parallel_replicate_degree", recipe.replicas // sharded
    yield "parallelism.data_parallel_shard_degree", sharded
    if recipe.zero < FSDP and sharded * recipe.cp > 1:
        yield "parallelism.fsdp_reshard_after_forward", "never"
    elif recipe.zero == FSDP and recipe.stages > 1:  # By default a pipeline keeps its weights.
        yield "parallelism.fsdp_reshard_after_forward", "always"
    degrees = {"tensor": recipe.tp, "context": recipe.cp, "expert": recipe.ep}
    for kind, degree in (degrees | {"pipeline": recipe.stages}).items():
        if degree > 1:
            yield f"parallelism.{kind}_parallel_degree", degree
    if recipe.schedule:
        schedule = _TORCHTITAN_SCHEDULES.get(recipe.schedule, "InterleavedZeroBubble")
        yield "parallelism.pipeline_parallel_schedule", schedule
        yield "parallelism.pipeline_parallel_microbatch_size", recipe.micro_batch or 1
    if layers and _torchtitan_can_deal(recipe, layers):
        if recipe.chunks > 1:
            yield "parallelism.pipeline_parallel_layers_per_stage", max(layers)
        yield "parallelism.pipeline_parallel_first_stage_less_layers", max(layers) - layers[0]
        yield "parallelism.pipeline_parallel_last_stage_less_layers", max(layers) - layers[-1]
    if batch:
        # Its local batch is what one run of the schedule takes. It accumulates over such runs.
        own = -(-batch // recipe.replicas)
        yield "training.local_batch_size", own if recipe.schedule else recipe.micro_batch or own
        yield "training.global_batch_size", batch
    yield "activation_checkpoint.mode", recipe.recompute
    if recipe.recompute == "selective":
        yield "activation_checkpoint.selective_ac_option", "op"


def torchtitan(recipe: Recipe, batch: int | None, layers: Sequence[int]) -> Settings:
    differences = []
    if not recipe.zero and _torchtitan_shards(recipe) * recipe.cp > 1:
        differences.append("its DDP mixes with no other parallelism, so this shards the state")
    if recipe.fsdp_group and _torchtitan_shards(recipe) * recipe.cp > recipe.fsdp_group:
        differences.append("its groups of FSDP span those of cp and ep, so they are wider")
    if recipe.zero == 1 and recipe.stages == 1:
        differences.append("it has no ZeRO-1, so this also shards the gradients")
    if recipe.tp > 1 and not recipe.sp:
        differences.append("its tensor parallelism always splits the sequence too")
    if recipe.schedule in SPLIT_BACKWARD:
        differences.append("its zero-bubble schedule has two chunks a stage")
    elif not _torchtitan_can_deal(recipe, layers):
        counts = ",".join(map(str, layers))
        differences.append(f"chunks of {counts} layers need parallelism.module_fqns_per_model_part")
    if recipe.flash is False:
        differences.append("its attention is always fused")
    flags = (f"--{key} {value}" for key, value in _torchtitan_values(recipe, batch, layers))
    return Settings(" ".join(flags), tuple(differences))


def of_both_tools(
    recipe: Recipe, batch: int | None, layers: Sequence[int], dtype: DType
) -> dict[str, Settings]:
    """`dtype` is that of the products. Left alone, Megatron-LM takes f32 and torchtitan bf16."""
    first, second = megatron(recipe, batch, layers), torchtitan(recipe, batch, layers)
    if dtype in _MEGATRON_DTYPES:
        first = first._replace(flags=f"{first.flags} {_MEGATRON_DTYPES[dtype]}")
    if dtype == "f32":
        second = second._replace(flags=f"{second.flags} --training.mixed_precision_param float32")
    elif dtype != "bf16":
        second = second._replace(differences=(*second.differences, f"it has bf16 for {dtype}"))
    return {"megatron": first, "torchtitan": second}
