"""MLIR's `expected-error` comments, which `parcomp-opt --verify-diagnostics` checks."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from parcomp.errors import ParcompError

_START = re.compile(r"//.*?\b(?=expected-(?:error|warning|note|remark)\b.*\{\{)")
_DESIGNATOR = re.compile(
    r"expected-(?P<severity>\w+)(?P<regex>-re)?\s*"
    r"(?:@(?P<where>[+-]\d{1,9}|above|below|unknown))?\s*\{\{(?P<text>.*)\}\}\s*"
)
_EMBEDDED_REGEX = re.compile(r"\{\{(.*?)\}\}(?!\})")


class Diagnostic(NamedTuple):
    severity: str
    place: str | None
    message: str

    @staticmethod
    def of_warning(text: str) -> Diagnostic:
        """A warning carries its place, if it has one, at the start of its text."""
        if placed := re.fullmatch(r"(.*?:\d+:\d+): (.*)", text, re.DOTALL):
            return Diagnostic("warning", placed[1], placed[2])
        return Diagnostic("warning", None, text)


class Expectation(NamedTuple):
    severity: str
    line: int | None
    """Where the diagnostic must point; None if to no line of this file."""
    pattern: re.Pattern[str]
    text: str
    comment_line: int


def _pattern(text: str, has_regex: bool) -> re.Pattern[str]:
    """With `-re`, the parts of the text within further `{{` and `}}` are regular expressions."""
    if not has_regex:
        return re.compile(re.escape(text))
    parts = enumerate(_EMBEDDED_REGEX.split(text))
    return re.compile("".join(f"(?:{part})" if i % 2 else re.escape(part) for i, part in parts))


def _target(where: str | None, line: int, designators: set[int]) -> int | None:
    if where == "unknown":
        return None
    if where in ("above", "below"):
        while line in designators:
            line += 1 if where == "below" else -1
        return line
    return line + int(where or 0)


def expectations(text: str, name: str, first_line: int) -> list[Expectation]:
    comments = {}
    for number, line in enumerate(text.split("\n"), first_line):
        if "expected-" in line and (start := _START.search(line)):
            comments[number] = line[start.end() :]
    expected, designators = [], set(comments)
    for number, comment in comments.items():
        place = f"{name}:{number}"
        if not (match := _DESIGNATOR.fullmatch(comment)):
            example = "// expected-error @below {{part of the message}}"
            raise ParcompError(f"cannot read this expectation; write {example}", place)
        try:
            pattern = _pattern(match["text"], bool(match["regex"]))
        except re.error as error:
            raise ParcompError(
                f"this is not a regular expression ({error.msg}); fix it", place
            ) from None
        target = _target(match["where"], number, designators)
        expected.append(Expectation(match["severity"], target, pattern, match["text"], number))
    return expected


def _line_in(name: str, place: str | None) -> int | None:
    match = re.fullmatch(rf"{re.escape(name)}:(\d+)(:\d+)?", place or "")
    return int(match[1]) if match else None


def mismatches(
    expected: Sequence[Expectation], emitted: Sequence[Diagnostic], name: str
) -> list[ParcompError]:
    """Each error that no comment expects, and each expectation that nothing meets."""
    met, problems = set(), []
    for diagnostic in emitted:
        where = diagnostic.severity, _line_in(name, diagnostic.place)
        matching = {
            each
            for each in expected
            if (each.severity, each.line) == where and each.pattern.search(diagnostic.message)
        }
        met |= matching
        if not matching and diagnostic.severity == "error":
            problems.append(
                ParcompError(f"unexpected error: {diagnostic.message}", diagnostic.place)
            )
    for each in expected:
        if each not in met:
            message = f'expected {each.severity} "{each.text}" was not produced'
            problems.append(ParcompError(message, f"{name}:{each.comment_line}"))
    return problems
