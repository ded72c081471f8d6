"""Clusters: what a device computes and holds, and the links between devices."""

from __future__ import annotations

import json
import math
import os
import re
import warnings
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from parcomp.cost import cluster_file
from parcomp.errors import ParcompError, ParcompWarning, suggest
from parcomp.sharding.layout import MAX_DEVICES
from parcomp.sharding.spec import DType
from parcomp.support.files import StrPath, read_text


class Link(NamedTuple):
    """One level of the network. It joins `size` groups of the level below, or `size` devices."""

    name: str
    size: int
    bandwidth: float
    """Bytes a second that one device can send."""
    latency: float
    """Seconds for each hop of a collective."""


@dataclass(frozen=True)
class Cluster:
    """Rates are those reached in practice, not a data sheet's peaks."""

    name: str
    flops: tuple[tuple[DType, float], ...]
    """Operations a second in matrix products, by dtype. A dtype left out runs as f32."""
    memory: int
    memory_bandwidth: float
    links: tuple[Link, ...]
    """Innermost first. Neighbouring ranks share the innermost link."""
    launch: float = cluster_file.DEFAULT_LAUNCH
    """Seconds that any collective takes to start."""
    overlap: float = cluster_file.DEFAULT_OVERLAP
    """The share of its speed that computation keeps while a collective runs beside it."""

    @property
    def devices(self) -> int:
        return math.prod(link.size for link in self.links)

    def rate(self, dtype: DType) -> float:
        rates = dict(self.flops)
        return rates.get(dtype) or rates["f32"]

    @staticmethod
    def named(description: StrPath) -> Cluster:
        """From a preset with nodes and devices in each, such as `h100:8x8`, or a TOML file."""
        text = os.fspath(description).strip()
        match = re.fullmatch(
            r"([\w-]+)(?::\s*(?:(\d{1,9})\s*[x\u00d7]\s*)?(\d{1,9}))?", text.lower()
        )
        if os.path.isfile(text) or not (match or ":" in text) or "/" in text:
            return from_toml(read_text(text, cluster_file.MAX_FILE_BYTES), text, is_typed=True)
        if not match:
            raise ParcompError(
                f"cannot read the cluster {text!r}; write nodes x devices, as h100:8x8"
            )
        name = _ALIASES.get(match[1].replace("_", "-"), match[1].replace("_", "-"))
        if name not in PRESETS:
            fix = f"the form is h100:1x8, for 1 node of 8; {suggest(name, PRESETS)}"
            raise ParcompError(f"there is no cluster preset {name!r}; {fix}")
        nodes, each = int(match[2] or 1), int(match[3] or PRESETS[name].links[0].size)
        if not 1 <= nodes * each <= MAX_DEVICES:
            raise ParcompError(f"a cluster has from 1 to {MAX_DEVICES:,} devices; fix {text!r}")
        return _sized(name, nodes, each) if match[2] else Cluster.preset(name, each)

    @staticmethod
    def preset(name: str, devices: int) -> Cluster:
        """The fewest equal nodes of a preset that give `devices`."""
        most = min(PRESETS[name].links[0].size, devices)
        each = next(size for size in range(most, 0, -1) if devices % size == 0)
        return _sized(name, devices // each, each)

    def to_toml(self) -> str:
        lines = [
            f"version = {cluster_file.FORMAT_VERSION}",
            f"name = {json.dumps(self.name, ensure_ascii=False)}",
        ]
        lines += [f"{key} = {getattr(self, key)!r}" for key in _SCALARS]
        lines += ["", "[flops]", *(f"{dtype} = {rate!r}" for dtype, rate in self.flops)]
        for link in self.links:
            lines += ["", "[[links]]", f"name = {json.dumps(link.name, ensure_ascii=False)}"]
            lines += [f"{key} = {getattr(link, key)!r}" for key in Link._fields[1:]]
        return "\n".join([*lines, ""])


def _sized(name: str, nodes: int, each: int) -> Cluster:
    inner, outer = PRESETS[name].links
    links = (inner._replace(size=each), outer._replace(size=nodes))
    return replace(PRESETS[name], name=f"{name}:{nodes}x{each}", links=links)


# What kernels and collectives reach of a data sheet's figure; docs/clusters.md has the sources.
_COMPUTE_YIELD, _MEMORY_YIELD, _LINK_YIELD = 0.6, 0.7, 0.75
# Seconds for a hop: within a node of up to 8 devices, within a TPU slice, and between nodes.
_NODE_LATENCY, _SLICE_LATENCY, _NETWORK_LATENCY = 0.6e-6, 1e-6, 2.7e-6


def _assumed_tflops(tflops_16: float) -> tuple[float, float, float]:
    """Where only the 16-bit rate is published, f32 is taken as a sixth and f64 as a sixtieth."""
    return tflops_16, tflops_16 / 6, tflops_16 / 60


def _preset(
    tflops: tuple[float, float, float], memory: float, speed: float, node: int, *links: float
) -> Cluster:
    """From a data sheet: TFLOP/s for 16, 32 and 64 bits, the memory's GB and GB/s, the devices of
    a `node`, and the GB/s of the links within and between nodes."""
    rates = zip(("f16", "bf16", "f32", "f64"), (tflops[0], *tflops))
    inner, outer = (bandwidth * 1e9 * _LINK_YIELD for bandwidth in links)
    return Cluster(
        "",
        tuple((dtype, rate * 1e12 * _COMPUTE_YIELD) for dtype, rate in rates),
        int(memory * 1e9),
        speed * 1e9 * _MEMORY_YIELD,
        (
            Link("node", node, inner, _SLICE_LATENCY if node > 8 else _NODE_LATENCY),
            Link("network", 1, outer, _NETWORK_LATENCY),
        ),
    )


PRESETS = {
    "v100": _preset((125, 15.7, 7.8), 32, 900, 8, 150, 6.25),
    "v100-16gb": _preset((125, 15.7, 7.8), 16, 900, 8, 150, 6.25),
    "a100": _preset((312, 156, 19.5), 80, 2000, 8, 300, 25),
    "h100": _preset((989, 494, 67), 80, 3350, 8, 450, 50),
    "b200": _preset((2250, 1100, 37), 180, 7700, 8, 900, 50),
    "tpu-v4": _preset(_assumed_tflops(275), 32, 1200, 4096, 90, 6.25),
    "tpu-v5e": _preset(_assumed_tflops(197), 16, 810, 256, 45, 3.125),
    "tpu-v5p": _preset(_assumed_tflops(459), 96, 2800, 8960, 180, 6.25),
    "ascend-910": _preset(_assumed_tflops(256), 32, 1200, 8, 90, 3.125),
    # Virtual devices or ranks on one small host, rounded from `parcomp calibrate`.
    "cpu": Cluster(
        "",
        (("f32", 1.5e10), ("f64", 7.5e9)),
        64 << 30,
        3.5e9,
        (Link("node", 4096, 1e9, 6e-6), Link("network", 1, 5e8, 5e-5)),
        launch=5e-5,
        overlap=0.0,
    ),
}
_ALIASES = {name.replace("-", ""): name for name in PRESETS} | {
    name.removeprefix("tpu-"): name for name in PRESETS
}
_ALIASES |= {"a100-80gb": "a100", "h100-80gb": "h100", "v100-32gb": "v100"}
_SCALARS = ("memory", "memory_bandwidth", "launch", "overlap")


def data_sheet_rate(cluster: Cluster, dtype: DType) -> float | None:
    """The peak behind the rates of an accelerator's preset, also in a file that has kept them."""
    presets = (dict(preset.flops) for name, preset in PRESETS.items() if name != "cpu")
    return cluster.rate(dtype) / _COMPUTE_YIELD if dict(cluster.flops) in presets else None


def from_toml(text: str, path: str, is_typed: bool = False) -> Cluster:
    """Only a text that `is_typed` by a user gets warnings. One that parcomp stored has had them."""
    doubts: list[str] = []
    try:
        file = cluster_file.read(text, doubts.append)
    except ParcompError as error:
        raise ParcompError(error.message, path) from None
    links = []
    for number, link in enumerate(file.links, 1):
        link_name = f"link {number}" if link.name is None else str(link.name)
        links.append(Link(link_name, link.size, link.bandwidth, link.latency))
    cluster = Cluster(
        os.path.basename(path) if file.name is None else str(file.name),
        tuple(file.flops.items()),
        file.memory,
        file.memory_bandwidth,
        tuple(links),
        file.launch,
        file.overlap,
    )
    if cluster.devices > MAX_DEVICES:
        raise ParcompError(f"the links join over {MAX_DEVICES:,} devices; make them smaller", path)
    for doubt in doubts if is_typed else ():
        warnings.warn(f"{path}: {doubt}", ParcompWarning, stacklevel=1)
    return cluster


def _preset_named(name: str) -> Cluster | None:
    match = re.fullmatch(r"([\w-]+):([1-9]\d{0,8})x([1-9]\d{0,8})", name)
    if not match or match[1] not in PRESETS:
        return None
    return _sized(match[1], int(match[2]), int(match[3]))


def as_text(cluster: Cluster) -> str:
    """The cluster in a form that needs no file: a preset's name, or else TOML.

    It is empty for one that was built in Python with figures that no file may have.
    """
    text = cluster.name if _preset_named(cluster.name) == cluster else cluster.to_toml()
    try:
        from_text(text)
    except ParcompError:
        return ""
    return text


@lru_cache(maxsize=16)
def from_text(text: str) -> Cluster:
    return _preset_named(text) or from_toml(text, "cluster")
