"""What vendors state of their devices, and what real runs reach of it.

docs/clusters.md has the source of each figure. `benchmarks/fit.py` writes `fitted.json`.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from importlib.resources import files
from typing import NamedTuple

Constants = Mapping[str, float]
"""By names such as `hopper.products`: the device or link that each belongs to, and its meaning."""

_FIT = json.loads(files(__package__).joinpath("fitted.json").read_text("utf-8"))
FITTED: Constants = _FIT["constants"]
MEDIAN_ERRORS: Mapping[str, float] = _FIT["median_errors"]
"""Of the step time, on published runs of each architecture that the fit had not seen."""


class Fabric(NamedTuple):
    """A kind of link."""

    name: str
    latency: float
    """Seconds for a hop of a small message."""


# The latencies of GPUs are NCCL's tuning constants.
NVLINK, PCIE, NETWORK = Fabric("nvlink", 0.6e-6), Fabric("pcie", 1e-6), Fabric("network", 2.7e-6)
TORUS, TPU_NETWORK = Fabric("torus", 1e-6), Fabric("tpu-network", 2.7e-6)


class DataSheet(NamedTuple):
    architecture: str
    """Devices of one architecture reach the same shares of their peaks."""
    tflops: tuple[float, float, float, float]
    """Dense peaks for 16 bits, for f32 with TF32, for exact f32, and for f64."""
    memory_gib: float
    memory_gb_per_second: float
    node_size: int
    node_gb_per_second: float
    """What one device can send inside a node or a slice."""
    network_gb_per_second: float
    node_fabric: Fabric = NVLINK
    network_fabric: Fabric = NETWORK


def _tpu(architecture: str, tflops: float, *figures: float, size: int) -> DataSheet:
    """By default an f32 product is one bf16 pass, and an exact one six. That of f64 is assumed."""
    memory, speed, torus, network = figures
    rates = tflops, tflops, tflops / 6, tflops / 60
    return DataSheet(architecture, rates, memory, speed, size, torus, network, TORUS, TPU_NETWORK)


_V100, _A100, _H100 = (125, 15.7, 15.7, 7.8), (312, 156, 19.5, 19.5), (989, 494, 67, 67)

DATA_SHEETS = {
    "v100": DataSheet("volta", _V100, 32, 900, 8, 150, 6.25),
    "v100-16gb": DataSheet("volta", _V100, 16, 900, 8, 150, 6.25),
    "a100": DataSheet("ampere", _A100, 80, 2000, 8, 300, 25),
    "a100-40gb": DataSheet("ampere", _A100, 40, 1555, 8, 300, 25),
    "a100-pcie": DataSheet("ampere", _A100, 80, 1935, 8, 32, 12.5, PCIE),
    "a100-pcie-40gb": DataSheet("ampere", _A100, 40, 1555, 8, 32, 12.5, PCIE),
    "l40s": DataSheet("ada", (362, 183, 91.6, 1.4), 45, 864, 8, 32, 12.5, PCIE),
    "h100": DataSheet("hopper", _H100, 80, 3350, 8, 450, 50),
    "h100-pcie": DataSheet("hopper", (756, 378, 51, 51), 80, 2000, 8, 64, 12.5, PCIE),
    "h200": DataSheet("hopper", _H100, 141, 4800, 8, 450, 50),
    "b200": DataSheet("blackwell", (2250, 1100, 80, 37), 180, 7700, 8, 900, 50),
    "gb200": DataSheet("blackwell", (2500, 1250, 80, 40), 186, 8000, 72, 900, 50),
    "mi300x": DataSheet("cdna3", (1307, 654, 163, 163), 192, 5300, 8, 448, 50),
    "tpu-v4": _tpu("tpu-v4", 275, 32, 1200, 270, 6.25, size=4096),
    "tpu-v5e": _tpu("tpu-v5e", 197, 16, 810, 200, 3.125, size=256),
    "tpu-v5p": _tpu("tpu-v5p", 459, 95, 2765, 600, 6.25, size=8960),
    "tpu-v6e": _tpu("tpu-v6e", 918, 32, 1638, 400, 12.5, size=256),
    # A chip is two devices, and each has half of its figures.
    "tpu-7x": _tpu("tpu-7x", 1155, 96, 3700, 300, 6.25, size=18432),
    "ascend-910": DataSheet("ascend", (256, 256 / 6, 256 / 6, 256 / 60), 32, 1200, 8, 90, 3.125),
}

STAND_INS = {
    "ada": "hopper",
    "cdna3": "blackwell",
    "ascend": "hopper",
    "tpu-v4": "tpu-v5p",
    "tpu-v6e": "hopper",
    "tpu-7x": "hopper",
    "pcie": "nvlink",
}
"""No published run used these, so each borrows the constants of another."""


def constant(constants: Constants, owner: str, meaning: str) -> float:
    return constants[f"{STAND_INS.get(owner, owner)}.{meaning}"]
