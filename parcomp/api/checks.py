"""Checks of an option's value. Each takes the option's name and its value, also as text."""

from __future__ import annotations

import math
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any

from parcomp.errors import ParcompError

Check = Callable[[str, Any], Any]


def number(low: float, high: float = math.inf, kind: type = float) -> Check:
    def check(name: str, value: Any) -> Any:
        try:
            found = kind(value) if isinstance(value, str) else value
            wanted = Integral if kind is int else Real
            typed = isinstance(found, wanted) and not isinstance(found, bool)
            if typed and low <= kind(found) <= high and math.isfinite(found):
                return kind(found)
        except (ValueError, OverflowError):
            pass
        what = "a whole number" if kind is int else "a number"
        span = f" from {low:g}" * math.isfinite(low) + f" to {high:g}" * math.isfinite(high)
        raise ParcompError(f"{name} must be {what}{span}, not {value!r}")

    return check


def word(*choices: str) -> Check:
    spellings = {choice.replace("_", "-"): choice for choice in choices}

    def check(name: str, value: Any) -> str:
        if found := spellings.get(str(value).strip().lower().replace("_", "-")):
            return found
        raise ParcompError(f"{name} cannot be {value!r}; use one of {', '.join(choices)}")

    return check


def switch(name: str, value: Any) -> bool:
    if str(value).lower() in ("true", "false", "1", "0"):
        return str(value).lower() in ("true", "1")
    raise ParcompError(f"{name} must be true or false, not {value!r}")
