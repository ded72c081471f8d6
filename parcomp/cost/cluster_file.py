"""What a cluster's TOML file may hold. Keys may be in any case."""

from __future__ import annotations

import re
import reprlib
import tomllib
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from parcomp.errors import ParcompError, suggest
from parcomp.sharding.spec import DTYPES
from parcomp.support.records import checked
from parcomp.support.units import parse_bytes

FORMAT_VERSION = 1
MAX_FILE_BYTES = 1 << 20
MAX_LINKS = 8

# For a file or a preset that does not say; docs/clusters.md has the sources.
DEFAULT_LAUNCH, DEFAULT_OVERLAP = 6.6e-6, 0.8

# The ranges catch a wrong unit, such as a rate in TFLOP/s or a latency in nanoseconds.
_Rate = Annotated[float, Meta(ge=1e3, le=1e21, description="operations a second, 1e3 to 1e21")]
_Bandwidth = Annotated[float, Meta(ge=1e3, le=1e18, description="bytes a second, 1e3 to 1e18")]
_Seconds = Annotated[float, Meta(ge=0, le=10, description="a number of seconds from 0 to 10")]
_Share = Annotated[float, Meta(ge=0, le=1, description="a number from 0 to 1")]
_Count = Annotated[int, Meta(ge=1, description="a whole number from 1")]


class LinkTable(msgspec.Struct, forbid_unknown_fields=True):
    size: _Count
    bandwidth: Any
    """A number or a text with a unit, which `read` turns into a number."""
    latency: _Seconds
    name: Any = None


class ClusterFile(msgspec.Struct, forbid_unknown_fields=True):
    """`read` turns the texts with units into numbers."""

    version: Any
    memory: Any
    memory_bandwidth: Any
    flops: dict[str, Any]
    links: list[LinkTable]
    name: Any = None
    launch: _Seconds = DEFAULT_LAUNCH
    overlap: _Share = DEFAULT_OVERLAP


def _lower_case(table: Any, where: str) -> Any:
    if not isinstance(table, dict):
        return table
    lowered = {key.lower(): value for key, value in table.items()}
    if len(lowered) < len(table):
        raise ParcompError(f"{where} has one key in two spellings; keep one")
    return lowered


def _bandwidth(value: Any, where: str) -> float:
    if isinstance(value, str):
        if re.search(r"[KMGT]b(/s|ps)|bit", value):
            raise ParcompError(f"{where} {value!r} reads as bits; give bytes, as in 50GB/s")
        value = parse_bytes(value.strip().lower().removesuffix("/s"), where)
    return checked(value, _Bandwidth, where)


def _rates(table: dict[str, Any]) -> dict[str, float]:
    rates = {}
    for dtype, rate in _lower_case(table, "flops").items():
        if dtype not in DTYPES:
            raise ParcompError(f"flops has no key {dtype!r}; {suggest(dtype, DTYPES)}")
        rates[dtype] = checked(rate, _Rate, f"flops.{dtype}")
    if "f32" not in rates:
        raise ParcompError("flops lacks 'f32'; add it")
    return rates


def read(text: str) -> ClusterFile:
    try:
        document = _lower_case(tomllib.loads(text), "the cluster")
    except (ValueError, RecursionError) as error:
        raise ParcompError(f"this is not valid TOML ({str(error)[:200]}); fix it") from None
    version = document.get("version")
    if version != FORMAT_VERSION:
        fix = "add version = 1" if version is None else "upgrade parcomp"
        given = reprlib.repr(version)
        raise ParcompError(f"this parcomp reads clusters of version 1, not {given}; {fix}")
    links = document.get("links")
    if not isinstance(links, list) or not 0 < len(links) <= MAX_LINKS:
        raise ParcompError(f"give from 1 to {MAX_LINKS} [[links]] tables, innermost first")
    document["links"] = [_lower_case(link, f"links[{i}]") for i, link in enumerate(links)]
    file: ClusterFile = checked(document, ClusterFile, "the cluster")
    file.memory = parse_bytes(file.memory, "memory")
    file.memory_bandwidth = _bandwidth(file.memory_bandwidth, "memory_bandwidth")
    file.flops = _rates(file.flops)
    for i, link in enumerate(file.links):
        link.bandwidth = _bandwidth(link.bandwidth, f"links[{i}].bandwidth")
    return file
