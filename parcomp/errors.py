"""The errors and warnings that parcomp shows to its users."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable

_LONG_TOKEN = re.compile(r"(?<!\S)(\S{200})\S+")
"""A message may quote a damaged file, whose tokens can be of any length."""


class ParcompError(Exception):
    """Bad input. The text gives the cause and the fix; `place` is `file:line:column` or less."""

    def __init__(self, message: str, place: str | None = None) -> None:
        super().__init__(message, place)
        self.message = _LONG_TOKEN.sub(r"\1...", message)
        self.place = place

    def __str__(self) -> str:
        return f"{self.place}: error: {self.message}" if self.place else f"error: {self.message}"


class ParcompWarning(UserWarning):
    """The result is right, but probably slower than the user expects."""


def printable(text: str) -> str:
    """`text` with each control character escaped, so that a name cannot steer a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def suggest(word: str, known: Iterable[str]) -> str:
    """The fix for an unknown name: the nearest known one, or else a few of them."""
    names = list(known)
    if close := difflib.get_close_matches(word, names, n=1):
        return f"did you mean {close[0]!r}?"
    if not names:
        return "remove it"
    return "use one of " + ", ".join(names[:12]) + (", ..." if len(names) > 12 else "")


def suggest_option(word: str, known: Iterable[str]) -> str:
    """The same for an option or a flag. Other tools ask for the size of a micro-batch."""
    fix = suggest(word, known)
    if re.fullmatch(r"did you mean '-*micro.batches'\?", fix):
        return f"{fix} That is the number of micro-batches in a step, not their size"
    return fix
