"""The cluster that describes JAX's devices."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from parcomp.cost.cluster import Cluster
from parcomp.cost.detection import detected_cluster


def _slice_of(device: Any) -> int:
    """JAX calls the devices that fast links join a slice: a node of GPUs, or many hosts of TPUs.

    Those of a lone TPU slice have no index.
    """
    index = getattr(device, "slice_index", None)
    if index is not None:
        return index
    return 0 if "tpu" in device.device_kind.lower() else device.process_index


def cluster_of(devices: Sequence[Any]) -> Cluster:
    each = math.gcd(*Counter(map(_slice_of, devices)).values())
    own = [device for device in devices if device.process_index == device.client.process_index()]
    limit = (own[0].memory_stats() or {}).get("bytes_limit") if own else None
    cluster = detected_cluster(devices[0].device_kind, len(devices) // each, each, limit)
    # The limit is that of XLA's own pool, outside of which the runtime keeps its share.
    return replace(cluster, reserved_memory=0) if limit else cluster
