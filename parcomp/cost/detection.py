"""The cluster that describes the devices at hand, from what they report of themselves."""

from __future__ import annotations

import re
import warnings
from dataclasses import replace

from parcomp.cost.cluster import PRESETS, Cluster
from parcomp.errors import ParcompWarning

_STAND_IN_GPU, _STAND_IN_TPU = "a100", "tpu-v5p"
_TPU_KINDS = {
    "tpuv5lite": "tpu-v5e",
    "tpuv5": "tpu-v5p",
    "tpuv6lite": "tpu-v6e",
    "tpuv7x": "tpu-7x",
}
"""JAX's names, where they differ from ours by more than spaces."""


def _words(text: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", text.lower())


def preset_of(kind: str) -> str | None:
    """From a name such as `NVIDIA A100-PCIE-40GB`: the preset with the most words, all in it."""
    words = _words(kind)
    joined = "".join(words)
    exact = _TPU_KINDS | {name.replace("-", ""): name for name in PRESETS}
    matches = (name for name in PRESETS if set(_words(name)) <= set(words))
    return exact.get(joined) or max(matches, key=lambda name: len(_words(name)), default=None)


def detected_cluster(kind: str, nodes: int, each: int, memory: int | None) -> Cluster:
    """`nodes` times `each` devices, which report this name and these bytes."""
    name = preset_of(kind)
    if name is None:
        name = _STAND_IN_TPU if "tpu" in kind.lower() else _STAND_IN_GPU
        guessed = "rates and links" if memory else "rates, links and memory"
        warnings.warn(
            f"no preset describes the device {kind!r}, so its {guessed} are guessed to be those "
            f"of {name}; give cluster a preset, or a file from parcomp calibrate",
            ParcompWarning,
            stacklevel=1,
        )
    cluster = Cluster.named(f"{name}:{nodes}x{each}")
    return replace(cluster, memory=memory) if memory else cluster
