"""The options of a model's plan, settled for the job that is running."""

from __future__ import annotations

import math
import os
from collections.abc import Container

import torch
import torch.distributed as dist

from parcomp.api.options import Options, given
from parcomp.cost.cluster import Cluster
from parcomp.cost.detection import detected_cluster
from parcomp.errors import ParcompError
from parcomp.torch.together import on_all, on_first

_OF_THE_LOOP = ("train", "optimizer", "objectives", "learning_rate", "clip_norm", "rank")


def settled_options(
    options: Options, device: torch.device, allowed: Container[str] = ()
) -> Options:
    """Those of rank 0, since it plans for all. `allowed` names options of the loop that count."""
    own = on_all(lambda: _checked(options, device, allowed))
    return on_first(lambda: own)


def _checked(options: Options, device: torch.device, allowed: Container[str]) -> Options:
    for name in _OF_THE_LOOP:
        if name in given(options) and name not in allowed:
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
