"""An op's own text as a module that XLA can compile, and what that text holds."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

from parcomp.importers.stablehlo.manual import Border, Side, Value, dense, groups_of
from parcomp.importers.stablehlo.scanner import STRING, Scanner
from parcomp.importers.stablehlo.shardings import Shardings
from parcomp.importers.stablehlo.syntax import Region, Source, Statement
from parcomp.sharding.foreign import TOKEN
from parcomp.sharding.spec import Dims, Spec

SHARD_MAP = "sdy.manual_computation"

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
    return _module(source, statement, names, specs, body, results, source.text_of)


class MappedBody:
    """The code of a `shard_map` for one device."""

    def __init__(self, source: Source, statement: Statement, shardings: Shardings) -> None:
        self._source, self._statement, self._shardings = source, statement, shardings
        inner = (each for each in reached(source, statement) if each is not statement)
        self._nested = {each.lines.start: each for each in inner if each.form.name == SHARD_MAP}

    def code(self, mesh: Dims, sides: Sequence[Side]) -> str:
        """A `@main` on the pieces `sides`, which the plan has cut already."""
        statement, count = self._statement, len(self._statement.operands)
        operands = [(f"%piece{k}", side.spec) for k, side in enumerate(sides[:count])]
        uncut = [side._replace(cuts=()) for side in sides]
        body = self._body(statement, mesh, uncut, operands, "func.return")
        names, specs = [name for name, _ in operands], [side.spec for side in sides]
        return _module(
            self._source, statement, names, specs[:count], body, specs[count:], self._text
        )

    def _body(
        self,
        statement: Statement,
        mesh: Dims,
        sides: Sequence[Side],
        operands: Sequence[Value],
        ending: str,
    ) -> list[str]:
        (region,) = statement.regions
        before, after = (Border(mesh, f"%{word}{statement.line}") for word in ("in", "out"))
        for x, side, name in zip(operands, sides, region.names):
            before.enter(x, side, name)
        *own, _ = self._text(region.lines)
        own = own[1:] if own and own[0].startswith("^") else own
        results = list(map(after.leave, region.returned or (), sides[len(operands) :]))
        names, types = ", ".join(name for name, _ in results), _types(spec for _, spec in results)
        return [*before.lines, *own, *after.lines, ending + f" {names} : {types}" * bool(results)]

    def _text(self, lines: range) -> list[str]:
        text, at = [], lines.start
        for start in sorted(self._nested):
            if at <= start < lines.stop:
                text += self._source.text_of(range(at, start)) + self._inner(self._nested[start])
                at = self._nested[start].lines.stop
        return text + self._source.text_of(range(at, lines.stop))

    def _inner(self, statement: Statement) -> list[str]:
        """A `case` of one branch, whose region keeps the names in the body apart from the rest."""
        op, zero = statement.form, f"%branch{statement.line}"
        operands = list(zip(statement.operands, op.operands or ()))
        mesh, sides = self._shardings.manual(op.attrs, (*(op.operands or ()), *op.results))
        groups = Counter(name.partition("#")[0] for name in statement.results)
        names = ", ".join(f"{name}:{size}" for name, size in groups.items())
        return [
            f"{zero} = stablehlo.constant dense<0> : tensor<i32>",
            f"{names} = " * bool(names) + f'"stablehlo.case"({zero}) ({{',
            *self._body(statement, mesh, sides, operands, "stablehlo.return"),
            f"}}) : (tensor<i32>) -> ({_types(op.results)})",
        ]


def _module(
    source: Source,
    statement: Statement,
    names: Sequence[str],
    specs: Sequence[Spec],
    body: Sequence[str],
    results: Sequence[Spec],
    text_of: Callable[[range], list[str]],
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
        lines += text_of(source.functions[name].lines)
    text = "\n".join(map(_without_locations, lines))
    text = _MESH_GROUPS.sub(lambda match: _listed_groups(source.meshes[match[1]], match[2]), text)
    meshes = dict.fromkeys(name for name in _SYMBOL.findall(text) if name in source.meshes)
    return "".join(f"sdy.mesh @{name} = <{source.meshes[name]}>\n" for name in meshes) + text


def _listed_groups(mesh: str, axes: str) -> str:
    """Newer releases of JAX name a collective's groups by a mesh, which XLA will not get."""
    sizes = {name: int(size) for name, size in re.findall(rf"({STRING})\s*=\s*(\d+)", mesh)}
    inner = [list(sizes).index(name) for name in re.findall(STRING, axes)]
    return dense(groups_of(tuple(sizes.values()), inner))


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
