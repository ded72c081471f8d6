"""From a model to a parallel one: the job, the plan, and the first values of the shards."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Callable, Container, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from parcomp.api.options import AUTO, Options, given
from parcomp.api.unstaged import without_stages
from parcomp.cost.cluster import Cluster
from parcomp.cost.detection import detected_cluster
from parcomp.engines.torch.runtime.collectives import raw
from parcomp.engines.torch.runtime.mesh import join_job, shard
from parcomp.errors import ParcompError
from parcomp.importers.torch.exporting import call_arguments
from parcomp.support.files import StrPath
from parcomp.torch.checkpoint import load
from parcomp.torch.module import ParallelModule, copy_with, held_by
from parcomp.torch.together import on_all, require_same

_OF_THE_LOOP = ("train", "optimizer", "objectives", "learning_rate", "clip_norm", "rank")
_NOT_ELEMENTWISE = (torch.optim.Adafactor, torch.optim.LBFGS, torch.optim.Muon)
_FOR_STAGES = (
    "plan the whole step with parcomp.parallelize(parcomp.from_torch(model, inputs), stages=N, "
    'optimizer=...), and start its .emit("torch") with torchrun'
)


def parallelize(
    module: nn.Module,
    example_inputs: Any = (),
    example_kwargs: dict[str, Any] | None = None,
    *,
    options: Options | None = None,
    local_batch: bool = False,
    weights: StrPath | None = None,
    init: Callable[[nn.Module], object] | None = None,
    **overrides: Any,
) -> ParallelModule:
    """A copy of `module` that holds only this rank's shards. All ranks must call it.

    Every rank passes the whole batch and gets the whole outputs. With `local_batch`, each passes
    and gets its own rows instead, as under DDP, and the example is one rank's.

    The shards start from the checkpoint `weights`, or else from rank 0's values. Submodules on
    the meta device are filled one at a time by `init`, by default their `reset_parameters`.
    Other keywords are fields of `parcomp.Options`.
    """
    device = join_job()
    settled = on_all(lambda: _checked(module, (options or Options()).replace(**overrides), device))
    require_same(weights is None, "whether they load weights")
    example = call_arguments(example_inputs, example_kwargs)
    model = ParallelModule(module, example, settled, bool(local_batch), device)
    _guard_optimizers()
    shards = held_by(model)
    loaded = {id(shards[name]) for name in model.state_dict() if weights and name in shards}
    pending = {name for name, piece in shards.items() if id(piece) not in loaded}
    values = _first_values(module, pending, init)
    while filled := on_all(lambda: next(values, None)):
        for name, whole in filled.items():
            if id(shards[name]) not in loaded:
                loaded.add(id(shards[name]))
                whole = whole.detach().to(device, copy=True, memory_format=torch.contiguous_format)
                dist.broadcast(raw(whole), 0)
                piece = shard(whole, model._splits[name], dist.get_rank())
                shards[name].detach().copy_(piece)
    if weights:
        load(weights, model)
    return model


def _checked(module: nn.Module, options: Options, device: torch.device) -> Options:
    options = without_stages(options, "parcomp.torch.parallelize", _FOR_STAGES)
    if options.micro_batches not in (AUTO, 1):
        raise ParcompError(
            "micro_batches needs the whole step, and here your own code computes the loss; "
            "call the module once for each micro-batch instead"
        )
    if not isinstance(module, nn.Module) or isinstance(module, ParallelModule):
        raise ParcompError(f"the model is a {type(module).__name__}; pass a plain torch.nn.Module")
    for name in _OF_THE_LOOP:
        if name in given(options):
            raise ParcompError(f"{name} has no meaning here, as your loop trains; leave it out")
    world = dist.get_world_size()
    wanted = options.devices or (options.cluster.devices if options.cluster else world)
    if wanted != world:
        raise ParcompError(
            f"the plan would be for {wanted} devices, but the job has {world} ranks; start it "
            f"with torchrun --nproc-per-node {wanted}, or pass devices={world}"
        )
    if not (options.cluster or options.plan or options.cost_model == "classic"):
        options = options.replace(cluster=_own_cluster(device, world))
    if options.tf32 is None and torch.backends.cuda.matmul.fp32_precision == "tf32":
        options = options.replace(tf32=True)
    return options.replace(devices=world)


def _own_cluster(device: torch.device, world: int) -> Cluster:
    """That of this kind of device, on the hosts that torchrun gave."""
    each = math.gcd(int(os.environ.get("LOCAL_WORLD_SIZE", world)), world)
    if device.type != "cuda":
        return detected_cluster(device.type, world // each, each, memory=None)
    memory = torch.cuda.get_device_properties(device).total_memory
    return detected_cluster(torch.cuda.get_device_name(device), world // each, each, memory)


def _first_values(
    module: nn.Module, wanted: Container[str], init: Callable[[nn.Module], object] | None
) -> Iterator[dict[str, Tensor]]:
    """Whole tensors by name: those that have values, and then one meta submodule's at a time."""
    held = {name: x for name, x in held_by(module).items() if name in wanted}
    if real := {name: x for name, x in held.items() if not x.is_meta}:
        yield real
    if len(real) == len(held):
        return
    for prefix, part in copy_with(module, lambda _, x: x.detach().to("meta")).named_modules():
        own = {**dict(part.named_parameters(recurse=False)), **dict(part.named_buffers("", False))}
        names = {key: f"{prefix}.{key}" if prefix else key for key in own}
        missing = [key for key, name in names.items() if name in held and held[name].is_meta]
        if not missing:
            continue
        part.to_empty(device="cpu", recurse=False)
        with torch.no_grad():
            for key in own:
                getattr(part, key).fill_(math.nan if own[key].is_floating_point() else 0)
            reset = getattr(part, "reset_parameters", getattr(part, "_reset_parameters", None))
            init(part) if init else reset and reset()
        for key in missing:
            if not (init or reset) or getattr(part, key).isnan().any():
                raise ParcompError(
                    f"{names[key]} is on the meta device and nothing fills it; pass weights=PATH, "
                    f"or init=, a function that fills the own tensors of a {type(part).__name__}"
                )
        yield {names[key]: getattr(part, key) for key in missing}
        part.to_empty(device="meta", recurse=False)


@functools.cache
def _guard_optimizers() -> None:
    """Some optimizers look at a tensor as a whole, and would quietly go wrong on a shard."""

    def check(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        parameters = (p for group in optimizer.param_groups for p in group["params"])
        if isinstance(optimizer, _NOT_ELEMENTWISE) and any(
            getattr(p, "parcomp_is_split", False) for p in parameters
        ):
            raise ParcompError(
                f"{type(optimizer).__name__} needs whole tensors, and these are shards; use an "
                'optimizer that treats elements alike, such as AdamW, or mode="data-parallel"'
            )

    register_optimizer_step_pre_hook(check)
