"""Finds the user's Python line in MLIR's nested locations."""

from __future__ import annotations

import os
import re
from pathlib import Path

from parcomp.importers.stablehlo.scanner import STRING, unquoted

Place = tuple[str, int, int]
"""A file, a line and a column."""

_PART = re.compile(rf"({STRING})(?::(\d{{1,9}})(?::(\d{{1,9}}))?)?|(#[\w.$]+)")
_NAME = re.compile(STRING)
_LIBRARY = re.compile(r"[/\\](?:site|dist)-packages[/\\]")
_PARCOMP = f"{Path(__file__).parents[2]}{os.sep}"
_DEEPEST = 200
_NAMED = re.compile(rf"({STRING})(?:\((.*)\))?")
_JAX_SCOPE = re.compile(
    r"(?:\w+\()*(?:p?jit\(.*|while|body|cond|branch_\d+_fun|\w+_call|checkpoint|remat\d*|.*->.*)?\)*"
)
"""A part of a name stack that holds no name of the user's, such as `transpose(jvp(jit(f)))`.
JAX's `rematted_computation` stays, as MFU does not count the ops in it."""


def show_place(place: Place) -> str:
    return "{}:{}:{}".format(*place)


class Locations:
    """The `#loc = loc(...)` aliases of a text. A location is the text inside `loc(...)`."""

    def __init__(self) -> None:
        self.aliases: dict[str, str] = {}
        self._places: dict[str, Place | None] = {}
        self._stacks: dict[str, tuple[str, str]] = {}

    def place(self, location: str, depth: int = 0) -> Place | None:
        """The innermost frame outside installed libraries, or else the innermost of all."""
        if location not in self._places and depth < _DEEPEST:
            self._places[location] = None
            frames = []
            for file, line, column, alias in _PART.findall(location):
                if line:
                    frames.append((unquoted(file), int(line), int(column or 0) + 1))
                elif frame := alias and self.place(self.aliases.get(alias, ""), depth + 1):
                    frames.append(frame)
            self._places[location] = min(frames, key=_in_library, default=None)
        return self._places.get(location)

    def name_stack(self, location: str) -> tuple[str, str]:
        """The user's `named_scope`s around an op, joined by slashes, and JAX's primitive."""
        if location not in self._stacks:
            named = _NAMED.fullmatch(self.aliases.get(location, location))
            if named and named[1].endswith(':"') and named[2]:  # It only names the kind of op.
                named = _NAMED.fullmatch(self.aliases.get(named[2], named[2]))
            *scopes, primitive = unquoted(named[1]).split("/") if named else [""]
            own = (scope for scope in scopes if not _JAX_SCOPE.fullmatch(scope))
            self._stacks[location] = "/".join(own), primitive
        return self._stacks[location]

    def name(self, location: str) -> str | None:
        """What JAX calls an argument, such as `params['w']`."""
        location = self.aliases.get(location, location)
        return unquoted(location) if _NAME.fullmatch(location) else None


def _in_library(frame: Place) -> bool:
    return frame[0].startswith(_PARCOMP) or bool(_LIBRARY.search(frame[0]))
