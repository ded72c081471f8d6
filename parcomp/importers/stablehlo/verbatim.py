"""An op's own text as a module that XLA can compile, and what that text holds."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from parcomp.importers.stablehlo.scanner import STRING, Scanner
from parcomp.importers.stablehlo.syntax import Region, Source, Statement
from parcomp.sharding.foreign import TOKEN
from parcomp.sharding.spec import Spec

_LOCATION = re.compile(rf"{STRING}|\s+loc(?=\()")
_VALUE = re.compile(rf"{STRING}|(%[\w.$-]+)(#\d+)?")
_SYMBOL = re.compile(rf"{STRING}|@([\w.$]+)")
_MESH_GROUPS = re.compile(
    r"#stablehlo\.replica_group_mesh_axes<mesh = @([\w.$]+), axes = \[(.*?)\]>"
)
_CALLING_KEYS = ("callee", "decomposition", "called_computations")


def callees(source: Source, statement: Statement) -> list[str]:
    found = [statement.form.attrs.get(key, ()) for key in _CALLING_KEYS]
    names = [name for each in found for name in ((each,) if isinstance(each, str) else each)]
    return [name for name in names if name in source.functions]


def reached(source: Source, statement: Statement) -> Iterator[Statement]:
    """The statement, and all that lie in its regions or in the functions that they call."""
    pending, seen = [statement], set()
    while pending:
        yield (current := pending.pop())
        names = [name for name in callees(source, current) if name not in seen]
        seen.update(names)
        for region in (*current.regions, *(source.functions[name] for name in names)):
            pending += region.statements


def captured(regions: Iterable[Region]) -> list[str]:
    """The values from outside that the regions use."""
    names: list[str] = []
    for region in regions:
        defined, used = set(region.names), []
        for statement in region.statements:
            used += [*statement.operands, *captured(statement.regions)]
            defined.update(statement.results)
        names += [name for name in (*used, *(region.returned or ())) if name not in defined]
    return list(dict.fromkeys(names))


def op_code(
    source: Source, statement: Statement, names: Sequence[str], specs: Sequence[Spec]
) -> str:
    """A `@main` that runs the statement on the values `names`, whose types are `specs`."""
    results = statement.form.results
    end = f"return {', '.join(statement.results)} : {_types(results)}" if results else "return"
    body = [*source.text_of(statement.lines), end]
    return _module(source, statement, names, specs, body, results)


def body_code(source: Source, statement: Statement, results: Sequence[Spec]) -> str:
    """A `@main` that is the statement's one region."""
    (region,) = statement.regions
    *body, end = (line for line in source.text_of(region.lines))
    body = body[1:] if body and body[0].startswith("^") else body
    specs = [port.spec for port in region.arguments]
    body.append(end.replace("sdy.return", "func.return", 1))
    return _module(source, statement, region.names, specs, body, results)


def _module(
    source: Source,
    statement: Statement,
    names: Sequence[str],
    specs: Sequence[Spec],
    body: Sequence[str],
    results: Sequence[Spec],
) -> str:
    """Values are numbered anew, so that equal ops have equal text."""
    arguments = ", ".join(f"%a{k}: {_types([spec])}" for k, spec in enumerate(specs))
    renamed = {name: f"%a{k}" for k, name in enumerate(names)}

    def rename(match: re.Match[str]) -> str:
        if not match[1]:
            return match[0]
        if match[0] in renamed and match[0] in names:
            return renamed[match[0]]
        return renamed.setdefault(match[1], f"%v{len(renamed)}") + (match[2] or "")

    lines = [f"func.func @main({arguments}) -> ({_types(results)}) {{"]
    lines += [*(_VALUE.sub(rename, line) for line in body), "}"]
    called = (name for each in reached(source, statement) for name in callees(source, each))
    for name in dict.fromkeys(called):
        lines += source.text_of(source.functions[name].lines)
    text = "\n".join(map(_without_locations, lines))
    text = _MESH_GROUPS.sub(lambda match: _listed_groups(source.meshes[match[1]], match[2]), text)
    meshes = dict.fromkeys(name for name in _SYMBOL.findall(text) if name in source.meshes)
    return "".join(f"sdy.mesh @{name} = <{source.meshes[name]}>\n" for name in meshes) + text


def _listed_groups(mesh: str, axes: str) -> str:
    """Newer releases of JAX name a collective's groups by a mesh, which XLA will not get."""
    sizes = {name: int(size) for name, size in re.findall(rf"({STRING})\s*=\s*(\d+)", mesh)}
    inner = [list(sizes).index(name) for name in re.findall(STRING, axes)]
    ranks = np.arange(math.prod(sizes.values())).reshape(tuple(sizes.values()))
    grouped = np.moveaxis(ranks, inner, range(-len(inner), 0))
    groups = grouped.reshape(-1, math.prod(ranks.shape[axis] for axis in inner))
    return f"dense<{groups.tolist()}> : {Spec(groups.shape, 'i64')}"


def _types(specs: Iterable[Spec]) -> str:
    return ", ".join(TOKEN if spec.dtype == TOKEN else str(spec) for spec in specs)


def _without_locations(line: str) -> str:
    at = 0
    while match := _LOCATION.search(line, at):
        at = match.end()
        if not match[0].startswith('"'):
            scanner = Scanner(line)
            scanner.at = match.end()
            scanner.bracketed()
            line, at = line[: match.start()] + line[scanner.at :], match.start()
    return line
