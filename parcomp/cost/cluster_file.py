"""What a cluster's TOML file may hold. Keys may be in any case."""

from __future__ import annotations

import reprlib
import tomllib
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta

from parcomp.errors import ParcompError, suggest
from parcomp.sharding.spec import DTYPES
from parcomp.support.rates import parse_bandwidth, parse_operations, parse_seconds
from parcomp.support.records import checked
from parcomp.support.units import parse_bytes

FORMAT_VERSION = 1
MAX_FILE_BYTES = 1 << 20
MAX_LINKS = 8

# For a file or a preset that does not say; docs/clusters.md has the sources.
DEFAULT_LAUNCH, DEFAULT_OVERLAP = 6.6e-6, 0.8

# A figure outside these ranges is refused.
_Rate = Annotated[
    float,
    Meta(ge=1e3, le=1e21, description='operations a second from 1e3 to 1e21, as in "989 TFLOPS"'),
]
_Bandwidth = Annotated[
    float, Meta(ge=1e3, le=1e18, description='bytes a second from 1e3 to 1e18, as in "50GB/s"')
]
_Seconds = Annotated[float, Meta(ge=0, le=10, description='seconds from 0 to 10, as in "2.7us"')]
_Share = Annotated[float, Meta(ge=0, le=1, description="a number from 0 to 1")]
_Fraction = Annotated[float, Meta(ge=1e-3, le=1, description="a number from 0.001 to 1")]
_Count = Annotated[int, Meta(ge=1, description="a whole number from 1")]


class _Usual(NamedTuple):
    """The range of real hardware, with a wide margin. Outside it, a unit was probably left out."""

    least: float
    most: float
    unit: str
    example: str


_USUAL_MEMORY = _Usual(1e6, 1e14, "bytes", "80GB")
_USUAL_MEMORY_BANDWIDTH = _Usual(1e8, 1e15, "bytes a second", "3350GB/s")
_USUAL_LINK_BANDWIDTH = _Usual(1e6, 1e14, "bytes a second", "50GB/s")
_USUAL_RATE = _Usual(1e8, 1e18, "operations a second", "989 TFLOPS")
_USUAL_SECONDS = _Usual(0, 0.2, "seconds", "2.7us")


class LinkTable(msgspec.Struct, forbid_unknown_fields=True):
    size: _Count
    bandwidth: Any
    latency: Any
    name: Any = None
    bulk_latency: Any = 0.0
    low_latency_share: _Fraction = 1.0


class ClusterFile(msgspec.Struct, forbid_unknown_fields=True):
    """`read` turns the texts with units into numbers."""

    version: Any
    memory: Any
    memory_bandwidth: Any
    flops: dict[str, Any]
    links: list[LinkTable]
    name: Any = None
    launch: Any = DEFAULT_LAUNCH
    overlap: _Share = DEFAULT_OVERLAP
    attention: _Fraction = 1.0
    exact_f32: Any = 0.0
    tf32: bool | None = None
    host_launch: Any = 0.0
    reserved_memory: Any = 0
    allocator_share: _Share = 0.0


def _lower_case(table: Any, where: str) -> Any:
    if not isinstance(table, dict):
        return table
    lowered = {key.lower(): value for key, value in table.items()}
    if len(lowered) < len(table):
        raise ParcompError(f"{where} has one key in two spellings; keep one")
    return lowered


class _Figures:
    """Turns numbers, and texts with units, into numbers. It reports doubtful ones to `warn`."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self.warn = warn

    def usual(self, number: Any, usual: _Usual, where: str) -> Any:
        if not usual.least <= number <= usual.most:
            self.warn(
                f"{where} is {number:g} {usual.unit}, which no real hardware has; "
                f'if its unit is missing, write it as in "{usual.example}"'
            )
        return number

    def bandwidth(self, value: Any, usual: _Usual, where: str) -> float:
        if isinstance(text := value, str):
            value, is_ambiguous = parse_bandwidth(text, where)
            if is_ambiguous:
                self.warn(f"{where} {text!r} is read as bytes; write GB/s for bytes, Gb/s for bits")
        return self.usual(checked(value, _Bandwidth, where), usual, where)

    def seconds(self, value: Any, where: str) -> float:
        value = parse_seconds(value, where) if isinstance(value, str) else value
        return self.usual(checked(value, _Seconds, where), _USUAL_SECONDS, where)

    def rate(self, value: Any, where: str) -> float:
        value = parse_operations(value, where) if isinstance(value, str) else value
        return self.usual(checked(value, _Rate, where), _USUAL_RATE, where)

    def rates(self, table: dict[str, Any]) -> dict[str, float]:
        rates = {}
        for dtype, rate in _lower_case(table, "flops").items():
            if dtype not in DTYPES:
                raise ParcompError(f"flops has no key {dtype!r}; {suggest(dtype, DTYPES)}")
            rates[dtype] = self.rate(rate, f"flops.{dtype}")
        if "f32" not in rates:
            raise ParcompError("flops lacks 'f32'; add it")
        return rates


def read(text: str, warn: Callable[[str], None]) -> ClusterFile:
    try:
        document = _lower_case(tomllib.loads(text), "the cluster")
    except (ValueError, RecursionError) as error:
        raise ParcompError(f"this is not valid TOML ({str(error)[:200]}); fix it") from None
    version = document.get("version")
    if not isinstance(version, int | float | None):
        given = reprlib.repr(version)
        raise ParcompError(f"version must be a number, not {given}; write version = 1")
    if version != FORMAT_VERSION:
        if version is None:
            raise ParcompError("the cluster has no version; add version = 1")
        given = reprlib.repr(version)
        raise ParcompError(
            f"this parcomp reads clusters of version 1, not {given}; upgrade parcomp"
        )
    links = document.get("links")
    if not isinstance(links, list) or not 0 < len(links) <= MAX_LINKS:
        raise ParcompError(f"give from 1 to {MAX_LINKS} [[links]] tables, innermost first")
    document["links"] = [_lower_case(link, f"links[{i}]") for i, link in enumerate(links)]
    file: ClusterFile = checked(document, ClusterFile, "the cluster")
    figures = _Figures(warn)
    file.memory = figures.usual(parse_bytes(file.memory, "memory"), _USUAL_MEMORY, "memory")
    file.memory_bandwidth = figures.bandwidth(
        file.memory_bandwidth, _USUAL_MEMORY_BANDWIDTH, "memory_bandwidth"
    )
    file.launch = figures.seconds(file.launch, "launch")
    file.host_launch = figures.seconds(file.host_launch, "host_launch")
    if file.exact_f32 != 0:
        file.exact_f32 = figures.rate(file.exact_f32, "exact_f32")
    if file.reserved_memory != 0:
        file.reserved_memory = parse_bytes(file.reserved_memory, "reserved_memory")
    if file.reserved_memory >= file.memory:
        raise ParcompError("reserved_memory takes all of the device's memory; make it smaller")
    file.flops = figures.rates(file.flops)
    for i, link in enumerate(file.links):
        where = f"links[{i}]"
        link.bandwidth = figures.bandwidth(
            link.bandwidth, _USUAL_LINK_BANDWIDTH, f"{where}.bandwidth"
        )
        link.latency = figures.seconds(link.latency, f"{where}.latency")
        link.bulk_latency = figures.seconds(link.bulk_latency, f"{where}.bulk_latency")
    return file
