"""Clusters: what a device computes and holds, and the links between devices."""

from __future__ import annotations

import itertools
import json
import math
import os
import re
import warnings
from dataclasses import KW_ONLY, dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from parcomp.cost import cluster_file
from parcomp.cost.data_sheets import (
    DATA_SHEETS,
    FITTED,
    MEDIAN_ERRORS,
    TORUS,
    Constants,
    DataSheet,
    Fabric,
    constant,
)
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


class Protocols(NamedTuple):
    """The two ways in which a ring can cross a link."""

    bulk_latency: float = 0.0
    """The further seconds for each step at full bandwidth."""
    low_latency_share: float = 1.0
    """The share of the bandwidth that a ring reaches if it avoids those."""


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
    _: KW_ONLY
    protocols: tuple[Protocols, ...] = ()
    """Those of each link. If there are none, rings reach the full bandwidth at no further cost."""
    attention: float = 1.0
    """The share of `flops` that fused attention reaches."""
    exact_f32: float = 0.0
    """The rate of f32 without TF32, or 0 if that is the rate in `flops`."""
    tf32: bool | None = None
    """Whether f32 matrix products may use TF32. None leaves that to the framework."""
    host_launch: float = 0.0
    """Seconds that the host takes to launch a kernel."""
    reserved_memory: int = 0
    """The bytes that the runtime and the communicators take."""
    allocator_share: float = 0.0
    """What the allocator holds beyond the tensors, as a share of them."""

    @property
    def devices(self) -> int:
        return math.prod(link.size for link in self.links)

    @property
    def capacity(self) -> int:
        """The bytes of tensors that a device can hold."""
        return max(int((self.memory - self.reserved_memory) / (1 + self.allocator_share)), 1)

    def memory_taken(self, tensors: int) -> int:
        """The bytes of a device that are in use when its tensors take so many."""
        return int(tensors * (1 + self.allocator_share)) + self.reserved_memory

    def rate(self, dtype: DType) -> float:
        rates = dict(self.flops)
        if dtype == "f32" and self.tf32 is False:
            return min(self.exact_f32 or math.inf, rates["f32"])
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
        for key in _OPTIONAL:
            if (value := getattr(self, key)) != getattr(Cluster, key):
                lines.append(f"{key} = {json.dumps(value)}")
        lines += ["", "[flops]", *(f"{dtype} = {rate!r}" for dtype, rate in self.flops)]
        for link, protocols in itertools.zip_longest(self.links, self.protocols[: len(self.links)]):
            lines += ["", "[[links]]", f"name = {json.dumps(link.name, ensure_ascii=False)}"]
            lines += [f"{key} = {getattr(link, key)!r}" for key in Link._fields[1:]]
            lines += [f"{key} = {x!r}" for key, x in zip(Protocols._fields, protocols or ())]
        return "\n".join([*lines, ""])


def _sized(name: str, nodes: int, each: int) -> Cluster:
    inner, outer = PRESETS[name].links
    links = (inner._replace(size=each), outer._replace(size=nodes))
    return replace(PRESETS[name], name=f"{name}:{nodes}x{each}", links=links)


def _link(name: str, size: int, gb_per_second: float, fabric: Fabric, constants: Constants) -> Link:
    bandwidth = gb_per_second * 1e9 * constant(constants, fabric.name, "bandwidth")
    return Link(name, size, bandwidth, fabric.latency)


def _protocols(fabric: Fabric, constants: Constants) -> Protocols:
    return Protocols(*(constant(constants, fabric.name, key) for key in Protocols._fields))


def from_data_sheet(sheet: DataSheet, constants: Constants = FITTED) -> Cluster:
    """One node. `constants` say what real runs reach of the sheet's figures."""
    kind = "tpu" if sheet.node_fabric is TORUS else "gpu"
    fabrics = sheet.node_fabric, sheet.network_fabric
    efficiency = constant(constants, sheet.architecture, "products")
    narrow, f32, exact_f32, f64 = (tflops * 1e12 * efficiency for tflops in sheet.tflops)
    return Cluster(
        name="",
        flops=(("f16", narrow), ("bf16", narrow), ("f32", f32), ("f64", f64)),
        memory=int(sheet.memory_gib * 2**30),
        memory_bandwidth=sheet.memory_gb_per_second * 1e9 * constants[f"{kind}.memory_bandwidth"],
        links=(
            _link("node", sheet.node_size, sheet.node_gb_per_second, sheet.node_fabric, constants),
            _link("network", 1, sheet.network_gb_per_second, sheet.network_fabric, constants),
        ),
        overlap=constants[f"{kind}.overlap"],
        protocols=tuple(_protocols(x, constants) for x in fabrics if kind == "gpu"),  # NCCL's
        attention=constant(constants, sheet.architecture, "attention"),
        exact_f32=exact_f32,
        reserved_memory=int(constants[f"{kind}.reserved_memory"]),
        allocator_share=constants[f"{kind}.allocator_share"],
    )


_SCALARS = ("memory", "memory_bandwidth", "launch", "overlap")
_OPTIONAL = (
    "attention",
    "exact_f32",
    "tf32",
    "host_launch",
    "reserved_memory",
    "allocator_share",
)

PRESETS = {name: from_data_sheet(sheet) for name, sheet in DATA_SHEETS.items()} | {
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
_ALIASES |= {"a100-80gb-pcie": "a100-pcie", "a100-pcie-80gb": "a100-pcie"}
_ALIASES |= {"a100-40gb-pcie": "a100-pcie-40gb", "gb200-nvl72": "gb200", "nvl72": "gb200"}
_ALIASES |= {"tpu-v7x": "tpu-7x", "v7x": "tpu-7x"}


def data_sheet_of(cluster: Cluster) -> DataSheet | None:
    """That of the preset whose rates it has, also in a file that has kept them."""
    names = (name for name in DATA_SHEETS if PRESETS[name].flops == cluster.flops)
    return DATA_SHEETS.get(next(names, ""))


def data_sheet_rate(cluster: Cluster, dtype: DType) -> float | None:
    sheet = data_sheet_of(cluster)
    return sheet and cluster.rate(dtype) / constant(FITTED, sheet.architecture, "products")


def has_published_runs(cluster: Cluster) -> bool:
    sheet = data_sheet_of(cluster)
    return sheet is not None and sheet.architecture in MEDIAN_ERRORS


def expected_error(cluster: Cluster) -> float | None:
    """A preset without published runs gets the largest error of any."""
    sheet = data_sheet_of(cluster)
    return MEDIAN_ERRORS.get(sheet.architecture, MEDIAN_ERRORS["unseen"]) if sheet else None


def under_torch(cluster: Cluster) -> Cluster:
    """As eager PyTorch runs it: the host launches each kernel, and TF32 is off unless asked for.

    What a cluster file says of either stays.
    """
    if cluster.tf32 is not None or not cluster.exact_f32:
        return cluster
    is_preset = data_sheet_of(cluster) and not cluster.host_launch
    host_launch = FITTED["torch.host_launch"] if is_preset else cluster.host_launch
    return replace(cluster, tf32=False, host_launch=host_launch)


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
    protocols = tuple(Protocols(x.bulk_latency, x.low_latency_share) for x in file.links)
    cluster = Cluster(
        os.path.basename(path) if file.name is None else str(file.name),
        tuple(file.flops.items()),
        file.memory,
        file.memory_bandwidth,
        tuple(links),
        file.launch,
        file.overlap,
        protocols=() if set(protocols) == {Protocols()} else protocols,
        **{key: getattr(file, key) for key in _OPTIONAL},
    )
    if cluster.devices > MAX_DEVICES:
        raise ParcompError(
            f"the links connect more than {MAX_DEVICES:,} devices; lower their sizes", path
        )
    for doubt in doubts if is_typed else ():
        warnings.warn(f"{path}: {doubt}", ParcompWarning, stacklevel=1)
    return cluster


_UNDER_TORCH = " under torch"


def _preset_named(text: str) -> Cluster | None:
    name = text.removesuffix(_UNDER_TORCH)
    match = re.fullmatch(r"([\w-]+):([1-9]\d{0,8})x([1-9]\d{0,8})", name)
    if not match or match[1] not in PRESETS:
        return None
    cluster = _sized(match[1], int(match[2]), int(match[3]))
    return cluster if name == text else under_torch(cluster)


def as_text(cluster: Cluster) -> str:
    """The cluster in a form that needs no file: a preset's name, or else TOML.

    It is empty for one that was built in Python with figures that no file may have.
    """
    names = cluster.name, cluster.name + _UNDER_TORCH
    text = next((name for name in names if _preset_named(name) == cluster), cluster.to_toml())
    try:
        from_text(text)
    except ParcompError:
        return ""
    return text


@lru_cache(maxsize=16)
def from_text(text: str) -> Cluster:
    return _preset_named(text) or from_toml(text, "cluster")
