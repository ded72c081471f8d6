"""Reads StableHLO text a line at a time.

A large model repeats a few hundred kinds of line, which differ only in the names of their values.
So each kind is parsed once, and a line costs one scan for names and one look-up.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from parcomp._native.statements import read_repeats
from parcomp.errors import ParcompError
from parcomp.importers.stablehlo.forms import Form, read_form
from parcomp.importers.stablehlo.places import Locations
from parcomp.importers.stablehlo.scanner import STRING, CutShort, Scanner
from parcomp.ir.attributes import MAX_NESTING
from parcomp.ir.op import require
from parcomp.sharding.spec import Spec

MALFORMED = (LookupError, ValueError, TypeError, AttributeError, ArithmeticError)
"""What Python raises when attributes that the text controls are missing or of another kind."""

_VALUE = re.compile(r"(%[\w.$-]+(?:#\d+)?)")
_VALUE_OR_STRING = re.compile(rf"{STRING}|{_VALUE.pattern}")
_COMMENT = re.compile(rf"({STRING})|\s*//.*")
_MESH = re.compile(r"sdy\.mesh @(\S+) = <(.*?)>")
_MANUAL = re.compile(
    r"(.*?\)) in_shardings=(\[.*\]) out_shardings=(\[.*\]) manual_axes=(\{.*?\}) (\(.*\)) \{"
)
_PRECISION = re.compile(r"HIGH(?<!\wHIGH)(?:EST)?(?=[,\]>])")
"""It starts with its letters and not with `\\b`, which makes a search many times quicker."""
_VISIBILITY = re.compile(r"public|private|nested")
_REGION_WORD = re.compile(r"(?:cond|reducer)\b")
_RETURNS = ("func.return", "stablehlo.return", "sdy.return")
_ISOLATED = "sdy.manual_computation"
_MOST_CONTINUED = 200


class Statement(NamedTuple):
    form: Form
    results: list[str]
    operands: list[str]
    regions: tuple[Region, ...]
    line: int
    location: str
    lines: range = range(0)
    """Where it stands in the text, with its regions, counted from 0."""


class Port(NamedTuple):
    """An argument or a result of a function."""

    spec: Spec
    attrs: dict[str, Any]
    location: str = ""


@dataclass
class Region:
    line: int
    names: list[str] = field(default_factory=list)
    arguments: list[Port] = field(default_factory=list)
    statements: list[Statement] = field(default_factory=list)
    returned: list[str] | None = None
    results: list[Port] = field(default_factory=list)
    lines: range = range(0)
    """Where its statements stand, or for a function all its text."""


class Source:
    """The functions, meshes and locations of one module."""

    def __init__(self, text: str, name: str) -> None:
        self.name = name
        self.functions: dict[str, Region] = {}
        self.meshes: dict[str, str] = {}
        self.locations = Locations()
        self.partitioned = '"{devices=' in text
        """Whether GSPMD annotations split anything."""
        self.has_one_device = "mhlo.num_partitions = 1 : i32, mhlo.num_replicas = 1 :" in text
        self.offloads = "@annotate_device_placement" in text
        asked = set(_PRECISION.findall(text))
        is_highest = "HIGHEST" in asked or "lhs_precision_type" in text
        self.precision = "highest" if is_highest else "high" if asked else None
        """The most that any product asks for."""
        self._lines = text.split("\n")
        self._at = self._first = 0
        self._forms: dict[str, Form] = {}
        self._plain_forms: dict[str, Form] = {}
        """Those that have one result, and whose statements end with their line."""
        try:
            if self._block(Region(1), 0):
                raise ParcompError("this '}' closes nothing; remove it")
        except ParcompError as error:
            raise ParcompError(error.message, f"{name}:{self._at}:1") from None
        except MALFORMED:
            message = "cannot read this line; give the text as JAX prints it"
            raise ParcompError(message, f"{name}:{self._at}:1") from None
        for function in self.functions.values():
            self._check_names(function, [])

    def _check_names(self, region: Region, outer: list[set[str]]) -> None:
        """A function's regions share one table of values, so none may reuse a name that it sees."""
        own = set(region.names)
        for statement in region.statements:
            if statement.regions and statement.form.name != _ISOLATED:
                for inner in statement.regions:
                    self._check_names(inner, [*outer, own])
            own.update(statement.results)
        if reused := [name for names in outer for name in names & own]:
            message = f"this region defines {min(reused)}, which is defined around it; rename one"
            raise ParcompError(message, f"{self.name}:{region.line}:1")

    def text_of(self, lines: range) -> list[str]:
        stripped = (_without_comment(self._lines[number].strip()) for number in lines)
        return [line for line in stripped if line]

    def _next(self) -> str:
        """The next line that says something; empty at the end."""
        while self._at < len(self._lines):
            line = _without_comment(self._lines[self._at].strip())
            self._at += 1
            if line:
                return line
        return ""

    def _block(self, region: Region, depth: int) -> str:
        """Reads statements into `region`, and returns the line that closes it."""
        require(depth <= MAX_NESTING, f"regions nest more than {MAX_NESTING} deep; flatten them")
        first = self._at
        while (line := self._next()) and line[0] != "}":
            self._first = self._at - 1
            for _ in range(_MOST_CONTINUED):
                start = self._at
                try:
                    self._line(region, line, depth)
                    break
                except CutShort:
                    if self._at != start or not (more := self._next()):
                        raise
                    line += " " + more
            else:
                raise ParcompError("an op above is left open; close its brackets")
            known = self._plain_forms
            self._at = read_repeats(self._lines, self._at, known, region.statements, Statement)
        require(line or not depth, "the text ends inside a region; is the file cut short?")
        region.lines = range(first, self._at - 1)
        return line

    def _line(self, region: Region, line: str, depth: int) -> None:
        if line[0] == "%":
            self._statement(region, line, depth)
        elif line[0] == "#":
            alias, _, value = line.partition(" = loc(")
            self.locations.aliases[alias] = value[:-1]
        elif line[0] == "^":
            if "(" in line:
                _read_arguments(Scanner(line[line.index("(") :]), region)
        elif line.startswith("func.func"):
            self._function(line, depth)
        elif line.startswith(("module", "builtin.module")):
            if not line.endswith("{"):
                raise CutShort("the module's line must end in '{'; put each op on its own line")
            self._block(Region(self._at), depth + 1)
        elif mesh := _MESH.match(line):
            self.meshes[mesh[1].strip('"')] = mesh[2]
        elif line.startswith("{-#"):
            self._at = len(self._lines)
        else:
            self._statement(region, line, depth)

    def _function(self, line: str, depth: int) -> None:
        s, region = Scanner(line.removeprefix("func.func")), Region(self._at)
        s.match(_VISIBILITY)
        s.expect("@")
        name = s.name()
        _read_arguments(s, region)
        if s.take("->"):
            listed = s.take("(")
            region.results = s.listed(lambda: _port(s), ")") if listed else [Port(s.type(), {})]
        if s.take("attributes"):
            s.dictionary()
        s.expect("{")
        require(not s.peek(), "the function's line must end in '{'; put each op on its own line")
        first = self._first
        self._block(region, depth + 1)
        region.lines = range(first, self._at)
        self.functions[name] = region

    def _statement(self, region: Region, line: str, depth: int) -> None:
        first, number, regions = self._first, self._at, []
        if line.endswith("({"):
            closer = "}, {"
            while closer.replace(" ", "") == "},{":
                regions.append(Region(self._at))
                closer = self._block(regions[-1], depth + 1)
            line = line[:-2] + closer.removeprefix("})")
        elif line[-1] == "{" and "sdy.manual_computation" in line:
            head, arguments = _MANUAL.fullmatch(line).group(1, 5)  # type: ignore[union-attr]
            regions.append(Region(self._at))
            _read_arguments(Scanner(arguments), regions[0])
            attributes = _MANUAL.sub(
                r"{in_shardings = <\2>, out_shardings = <\3>, manual_axes = <\4>}", line
            )
            line = f"{head} {attributes}{self._block(regions[0], depth + 1)[1:]}"
        elif line[-1] == "{" and "chlo.scan" in line:
            regions.append(Region(self._at))
            line = line[:-1] + self._block(regions[0], depth + 1)[1:]
        line, location = _located(line)
        if '"' in line:
            names = [name for name in _VALUE_OR_STRING.findall(line) if name]
            text = _VALUE_OR_STRING.sub(lambda match: "%" if match[1] else match[0], line)
        else:
            parts = _VALUE.split(line)
            names, text = parts[1::2], "%".join(parts[::2])
        if not (form := self._forms.get(text)):
            form = self._forms[text] = read_form(text)
        results, operands = names[: len(form.groups)], names[len(form.groups) :]
        if len(results) != len(form.results):
            require(sum(form.groups) == len(form.results), f"{form.name}: name each result once")
            results = [
                f"{name}#{i}" if size > 1 else name
                for name, size in zip(results, form.groups)
                for i in range(size)
            ]
        if form.name in _RETURNS:
            region.returned = operands
        elif form.name in ("func.func", "sdy.mesh"):
            self._declare(form, regions, range(first, self._at))
        else:
            if form.name in ("stablehlo.while", "stablehlo.reduce") and not regions:
                operands, regions, closer = self._pretty_regions(form, operands, depth)
                location = _located(closer)[1] or location
            elif not regions and text[0] == "%" and len(form.groups) == len(form.results) == 1:
                self._plain_forms[text] = form
            lines = range(first, self._at)
            statement = Statement(form, results, operands, tuple(regions), number, location, lines)
            region.statements.append(statement)

    def _pretty_regions(
        self, form: Form, names: list[str], depth: int
    ) -> tuple[list[str], list[Region], str]:
        """The operands in generic order, the regions, and the line that ends the op."""
        if form.attrs.get("keyword") == "applies":
            scalar = Spec((), form.spec.dtype)
            inner = Form(form.attrs["applies"], {}, None, (scalar,), (1,), None)
            body = Statement(inner, ["%"], ["%%", "%%%"], (), self._at, "")
            return names, [Region(self._at, body.operands, [], [body], body.results)], ""
        s = Scanner(self._next())
        if not s.match(_REGION_WORD):
            raise s.expected(f"the region of {form.name}")
        if form.name == "stablehlo.while":
            regions = [Region(self._at, names[::2]) for _ in range(2)]
            closers = [self._block(region, depth + 1) for region in regions]
            return names[1::2], regions, closers[-1]
        reducer = Region(self._at)
        while s.peek() == "(":
            _read_arguments(s, reducer)
        reducer.names = reducer.names[::2] + reducer.names[1::2]
        return names[::2] + names[1::2], [reducer], self._block(reducer, depth + 1)

    def _declare(self, form: Form, regions: list[Region], lines: range) -> None:
        """A mesh or a function in generic syntax."""
        attrs = form.attrs
        if form.name == "sdy.mesh":
            self.meshes[attrs["sym_name"]] = attrs["mesh"]
            return
        (region,) = regions
        region.lines = lines
        for i, port_attrs in enumerate(attrs.get("arg_attrs", ())):
            region.arguments[i].attrs.update(port_attrs)
        region.results = [Port(spec, {}) for spec in attrs["function_type"][1]]
        for i, port_attrs in enumerate(attrs.get("res_attrs", ())):
            region.results[i].attrs.update(port_attrs)
        self.functions[attrs["sym_name"]] = region


def _located(line: str) -> tuple[str, str]:
    """The line without its trailing location, and that location."""
    if line.endswith(")") and (at := line.rfind(" loc(")) >= 0:
        return line[:at], line[at + 5 : -1]
    return line, ""


def _without_comment(line: str) -> str:
    return _COMMENT.sub(lambda match: match[1] or "", line) if "//" in line else line


def _port(s: Scanner) -> Port:
    return Port(s.type(), s.dictionary(), s.bracketed() if s.take("loc") else "")


def _read_arguments(s: Scanner, region: Region) -> None:
    def argument() -> Port:
        if not (name := s.match(_VALUE)):
            raise s.expected("an argument")
        region.names.append(name)
        s.expect(":")
        return _port(s)

    s.expect("(")
    region.arguments += s.listed(argument, ")")
