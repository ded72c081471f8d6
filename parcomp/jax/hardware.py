"""The cluster preset that describes JAX's devices."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from parcomp.cost.cluster import PRESETS, Cluster

_TPU_NAMES = {"tpu-v5-lite": "tpu-v5e", "tpu-v5": "tpu-v5p"}


def cluster_of(devices: Sequence[Any]) -> Cluster | None:
    """None for a kind of device that no preset knows."""
    kind = devices[0].device_kind.lower().replace(" ", "-")
    name = max((n for n in PRESETS if n in _TPU_NAMES.get(kind, kind)), key=len, default=None)
    if name is None:
        return None
    # JAX calls the devices that fast links join a slice: a node of GPUs, or many hosts of TPUs.
    hosts = Counter(getattr(device, "slice_index", device.process_index) for device in devices)
    if len(hosts) > 1 and len(sizes := set(hosts.values())) == 1:
        cluster = Cluster.named(f"{name}:{len(hosts)}x{sizes.pop()}")
    else:
        cluster = Cluster.preset(name, len(devices))
    own = [device for device in devices if device.process_index == device.client.process_index()]
    limit = own and (own[0].memory_stats() or {}).get("bytes_limit")
    return replace(cluster, memory=limit) if limit else cluster
