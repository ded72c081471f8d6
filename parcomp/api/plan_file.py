"""Plan files: JSON that a person can edit, and that stands in for a search."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from parcomp.analysis.graph import Graph, normalized
from parcomp.analysis.strategies import placement_of, strategy_of
from parcomp.api.options import Options, given, objectives_of
from parcomp.cost.cluster import from_toml
from parcomp.errors import ParcompError, suggest
from parcomp.ir.attributes import convert
from parcomp.ir.op import Signature, require
from parcomp.sharding.layout import Axes, Layout, as_set, canonical, count, grid, nests
from parcomp.sharding.rule import RESULT, Placement
from parcomp.support.files import read_text

FORMAT, VERSION = "parcomp-plan", 1
MAX_FILE_BYTES = 256 << 20

_TABLES = ("arguments", "strategies", "placements")
_KEYS = ("format", "version", "model", "devices", "cost_model", "cluster", "training", *_TABLES)


def _fingerprint(graph: Graph) -> str:
    """Of the ops' kinds, types and wiring. Values such as the learning rate may change."""
    text = cache(lambda signature: signature.kind.name + signature.type_text)
    wires = ([graph.name(x) for x in graph.operands[node]] for node in graph.computed)
    lines = (f"{text(graph.signatures[n])}{w}" for n, w in zip(graph.computed, wires))
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()[:16]


def _training(options: Options) -> list[str]:
    return [
        type(o.optimizer).__name__.lower() if o.optimizer else "gradients"
        for o in objectives_of(options)
    ]


def _axes_text(dims: tuple[Axes, ...]) -> list[list[str]]:
    return [[str(axis) for axis in axes] for axes in dims]


def _is_default(signature: Signature, placement: Placement, devices: int) -> bool:
    try:
        strategy = strategy_of(signature, signature.rule.layouts(placement))
        return placement_of(signature, strategy, devices) == placement
    except ParcompError:
        return False


def to_text(graph: Graph, options: Options) -> str:
    """`placements` has only the ops whose devices are not in the order that the counts imply."""
    tables: dict[str, dict[str, Any]] = {key: {} for key in _TABLES}
    for node in range(graph.first_op):
        layout = graph.layouts(node)[RESULT]
        entry: dict[str, Any] = {"type": str(graph.spec(node)), "split": layout.counts}
        if layout.dims != grid(layout.counts):
            entry["axes"] = _axes_text(layout.dims)
        tables["arguments"][graph.name(node)] = entry
    is_default = cache(_is_default)
    for node in graph.computed:
        found, placement, name = graph.signatures[node], graph.placements[node], graph.name(node)
        tables["strategies"][name] = strategy_of(found, graph.layouts(node))
        if placement and not is_default(found, placement, graph.devices):
            *factors, pending = _axes_text((*placement.factors, placement.partial))
            tables["placements"][name] = {"factors": factors, "pending": pending}
    head = {
        "format": FORMAT,
        "version": VERSION,
        "model": _fingerprint(graph),
        "devices": graph.devices,
        "cost_model": options.cost_model,
        "cluster": options.cluster and options.cluster.to_toml(),
        "training": _training(options),
    }
    parts = [f'  "{key}": {json.dumps(value)}' for key, value in head.items()]
    for key, table in tables.items():
        rows = ",".join(f"\n    {json.dumps(k)}: {json.dumps(v)}" for k, v in table.items())
        parts.append(f'  "{key}": {{{rows}\n  }}')
    return "{\n" + ",\n".join(parts) + "\n}\n"


@contextmanager
def _blamed_on(path: str, what: str = "") -> Iterator[None]:
    try:
        yield
    except ParcompError as error:
        raise ParcompError(what + error.message, error.place or path) from None


def _read(path: str) -> dict[str, Any]:
    try:
        document = json.loads(read_text(path, MAX_FILE_BYTES))
    except json.JSONDecodeError as error:
        place = f"{path}:{error.lineno}:{error.colno}"
        raise ParcompError(f"this is not valid JSON ({error.msg}); fix it here", place) from None
    except (RecursionError, ValueError):
        raise ParcompError(
            "this JSON is too deep or has too long a number to be a plan", path
        ) from None
    with _blamed_on(path):
        is_plan = isinstance(document, dict) and document.get("format") == FORMAT
        require(is_plan, "this is no plan file; write one with parcomp plan -o")
        version = document.get("version")
        require(
            version == VERSION,
            f"this parcomp reads plans of version 1, not {version!r}; upgrade it",
        )
        for key in document:
            require(key in _KEYS, f"a plan has no key {key!r}; {suggest(key, _KEYS)}")
        for key in _TABLES:
            require(
                isinstance(document.setdefault(key, {}), dict), f"{key} must map names to values"
            )
    return document


def settings(options: Options) -> dict[str, Any]:
    """The options under which the plan was made."""
    path = options.plan or ""
    document = _read(path)
    with _blamed_on(path):
        stored = given(
            Options(devices=document.get("devices"), cost_model=document.get("cost_model"))
        )
        require(len(stored) == 2, "a plan needs the keys devices and cost_model; add them")
        asked = {
            "devices": options.cluster.devices if options.cluster else options.devices,
            "cost_model": options.cost_model,
        }
        for key, value in stored.items():
            require(
                asked[key] in (None, value),
                f"this plan was made with {key} {value}, not {asked[key]}; plan again, or use that",
            )
        if cluster := document.get("cluster"):
            stored["cluster"] = from_toml(str(cluster), path)
            same = stored["cluster"].devices == stored["devices"]
            require(same, "its cluster and its devices give different counts; make them agree")
    return stored


def _axes(lists: Any) -> tuple[Axes, ...]:
    def axis(text: Any) -> Any:
        match = isinstance(text, str) and re.fullmatch(r"(\d{1,18}):(\d{1,18})", text)
        return tuple(map(int, match.groups())) if match else text

    require(
        isinstance(lists, list) and all(isinstance(x, list) for x in lists), "give lists of axes"
    )
    return convert("axes", "DimAxes", [[axis(text) for text in axes] for axes in lists])


def _check_model(graph: Graph, document: dict[str, Any], options: Options) -> None:
    fix = "so it is for another model; plan again"
    trained, asked = document.get("training", []), _training(options)
    if options.cost_model == "time" and trained != asked:
        was = f"training with {trained}" if trained else "no training"
        raise ParcompError(f"this plan is for {was}; give the same --train and --optimizer")
    for key, nodes in (("arguments", range(graph.first_op)), ("strategies", graph.computed)):
        what, names = "argument" if key == "arguments" else "op", list(map(graph.name, nodes))
        for name in names:
            require(name in document[key], f"the plan lacks the {what} {name!r}, {fix}")
        for name in document[key].keys() - set(names):
            raise ParcompError(f"the plan has an {what} {name!r} that the model lacks, {fix}")
        for node, name in zip(range(graph.first_op), names if key == "arguments" else ()):
            entry, spec = document[key][name], graph.spec(node)
            require(isinstance(entry, dict), f"argument {name!r} needs a type and a split")
            kind = entry.get("type")
            require(kind == str(spec), f"the plan has {name!r} as {kind}, not {spec}, {fix}")
    same = document.get("model") == _fingerprint(graph)
    require(same, f"the plan's ops differ from the model's in kind, type or wiring, {fix}")


def _argument(graph: Graph, node: int, entry: dict[str, Any]) -> Placement:
    shape, counts = graph.spec(node).shape, convert("split", "Dims", entry.get("split"))
    require(len(counts) == len(shape) and min(counts, default=1) > 0, "give a count for each dim")
    dims = _axes(entry.get("axes", []))
    layout = Layout(dims if tuple(map(count, dims)) == counts else grid(counts))
    placement = Placement(normalized(layout, shape).dims)
    fitting = nests(layout.axes, graph.devices)
    fitting = fitting and graph.signatures[node].rule.allows(placement, graph.devices)
    require(fitting, f"{graph.devices} devices cannot hold it as {layout}; fix its split")
    return placement


def _op(graph: Graph, node: int, counts: Any, exact: Any) -> Placement:
    """Counts that were edited win over the exact placement."""
    signature, strategy = graph.signatures[node], convert("its strategy", "Strategy", counts)
    if exact is not None:
        require(isinstance(exact, dict), "its placement needs factors and pending")
        factors, (pending,) = _axes(exact.get("factors")), _axes([exact.get("pending", [])])
        placement = Placement(factors, pending)
        require(
            signature.rule.allows(placement, graph.devices), "its placement does not fit; remove it"
        )
        sizes = (factor.size for factor in signature.rule.factors)
        placement = Placement(tuple(map(canonical, sizes, factors)), as_set(pending))
        if strategy_of(signature, signature.rule.layouts(placement)) == strategy:
            return placement
    return placement_of(signature, strategy, graph.devices)


def place(graph: Graph, options: Options) -> None:
    """Pins given as options win over the file."""
    if not (path := options.plan):
        raise ParcompError("load-plan needs a file; give it as load-plan{plan=FILE}")
    document = _read(path)
    with _blamed_on(path):
        _check_model(graph, document, options)
    for node in (*range(graph.first_op), *graph.computed):
        name = graph.name(node)
        with _blamed_on(path, f"{name!r}: "):
            if node >= graph.first_op:
                # The steps of a pinned composite have taken over its placement.
                named = name in options.pins or graph.origin(node) in options.pins
                if not (named and graph.placements[node]):
                    entry = document["strategies"][name], document["placements"].get(name)
                    graph.placements[node] = _op(graph, node, *entry)
            elif not graph.arguments[node].pin:
                graph.placements[node] = _argument(graph, node, document["arguments"][name])
