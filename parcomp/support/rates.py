"""Bandwidths, rates of arithmetic and short times, with their units as people write them."""

from __future__ import annotations

import re
from typing import NamedTuple

from parcomp.errors import ParcompError

_PREFIXES = "kmgtp"
_BITS_A_BYTE = 8
_NUMBER = r"(?P<number>(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:e[+-]?[0-9]{1,3})?)\s*"
_PREFIX = rf"(?:(?P<prefix>[{_PREFIXES}])(?P<binary>i?))?"
_A_SECOND = r"(?:\s*/\s*s(?:ec|econd)?|ps)?"
_BANDWIDTH = re.compile(rf"{_NUMBER}{_PREFIX}(?P<unit>bytes?|bits?|b|){_A_SECOND}", re.IGNORECASE)
_OPERATIONS = re.compile(rf"{_NUMBER}{_PREFIX}(?:(?:fl)?ops?{_A_SECOND})?", re.IGNORECASE)
_SECONDS = re.compile(rf"{_NUMBER}(?P<prefix>[mun\u00b5\u03bc]?)s(?:ecs?|econds?)?", re.IGNORECASE)
_FRACTIONS = {"": 0, "m": 3, "u": 6, "\u03bc": 6, "n": 9}
"""The power of ten that each prefix divides by."""


class Bandwidth(NamedTuple):
    bytes_a_second: float
    is_ambiguous: bool
    """Whether the text may have meant bits, as `400G` and `400gb/s` may."""


def _scaled(match: re.Match[str]) -> float:
    base, prefix = 1024 if match["binary"] else 1000, match["prefix"]
    power = _PREFIXES.index(prefix.casefold()) + 1 if prefix else 0
    return float(match["number"]) * base**power


def parse_bandwidth(text: str, what: str) -> Bandwidth:
    """A small `b` after a capital prefix means bits, and so do `bit` and `bps`."""
    if not (match := _BANDWIDTH.fullmatch(text.strip())):
        raise ParcompError(
            f'{what} must be a bandwidth such as "50GB/s" or "400Gb/s", not {text!r}'
        )
    unit, prefix = match["unit"], match["prefix"] or ""
    is_small_b = unit == "b" and (prefix.isupper() or match.string.endswith("bps"))
    if is_small_b or unit.lower().startswith("bit"):
        return Bandwidth(_scaled(match) / _BITS_A_BYTE, is_ambiguous=False)
    return Bandwidth(_scaled(match), is_ambiguous=unit == "b" or bool(prefix and not unit))


def parse_operations(text: str, what: str) -> float:
    """Operations a second."""
    if not (match := _OPERATIONS.fullmatch(text.strip())):
        raise ParcompError(f'{what} must be a rate such as "989 TFLOPS" or 9.89e14, not {text!r}')
    return _scaled(match)


def parse_seconds(text: str, what: str) -> float:
    if not (match := _SECONDS.fullmatch(text.strip())):
        raise ParcompError(f'{what} must be a time such as "2.7us" or 2.7e-6, not {text!r}')
    return float(match["number"]) / 10 ** _FRACTIONS[match["prefix"].casefold()]
