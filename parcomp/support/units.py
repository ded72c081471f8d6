"""Sizes and times as people write them."""

from __future__ import annotations

import math
import re

from parcomp.errors import ParcompError

_PREFIXES = "kmgtp"
_SIZE = re.compile(r"(\d+(?:\.\d*)?(?:e[+-]?\d{1,2})?|\.\d+)\s*(?:([kmgtp])(i?))?b?", re.ASCII)


def parse_bytes(size: object, what: str = "a size") -> int:
    """Bytes from a number or from text: `80GB` is decimal, and `80 GiB` binary."""
    if isinstance(size, int | float) and not isinstance(size, bool) and 0 < size < 2**62:
        return math.ceil(size)
    if isinstance(size, str) and (match := _SIZE.fullmatch(size.strip().lower())):
        number, prefix, binary = match.groups()
        scale = (1024 if binary else 1000) ** (_PREFIXES.index(prefix) + 1) if prefix else 1
        if 1 <= float(number) * scale < 2**62:
            return round(float(number) * scale)
    raise ParcompError(f"{what} must be a positive size such as 16GiB or 80GB, not {size!r}")


def show_bytes(size: float) -> str:
    power = min(max(int(size).bit_length() - 1, 0) // 10, len(_PREFIXES))
    return f"{size / 1024**power:.4g} {_PREFIXES[power - 1].upper()}iB" if power else f"{size:g} B"


def show_seconds(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{seconds * scale:.4g} {unit}"


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"
