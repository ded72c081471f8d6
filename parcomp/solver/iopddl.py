"""The JSON format of the ASPLOS 2025 contest on intra-operator parallelism (IOPDDL)."""

from __future__ import annotations

import gzip
import io
import re
import zlib
from array import array
from itertools import chain, pairwise
from typing import Annotated

import msgspec
import numpy as np

from parcomp.errors import ParcompError
from parcomp.solver.problem import Ints, Problem
from parcomp.support.files import MAX_FILE_BYTES, StrPath, atomic_writer, decode_text, read_bytes

_Natural = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
_SEE_FORMAT = "see the instance format in docs/solver.md"


class _Nodes(msgspec.Struct):
    intervals: list[tuple[_Natural, _Natural]]
    costs: list[list[_Natural]]
    usages: list[list[_Natural]]


class _Edges(msgspec.Struct):
    nodes: list[tuple[_Natural, _Natural]]
    # Most tables are repeats, so they stay text until the distinct ones are known.
    costs: list[msgspec.Raw]


class _Problem(msgspec.Struct, kw_only=True, omit_defaults=True):
    name: object = None
    nodes: _Nodes
    edges: _Edges
    usage_limit: Annotated[int, msgspec.Meta(ge=0)] | None = None


class _Instance(msgspec.Struct):
    problem: _Problem


def read_problem(path: StrPath) -> Problem:
    """Reads an instance, plain or gzipped, of at most 2 GiB unpacked."""
    place = str(path)
    data = _unpack(read_bytes(path), place)
    if not re.match(rb"\s*\{[^\0]", data):
        data = decode_text(data, place).encode()
    try:
        return _convert(msgspec.json.decode(data, type=_Instance).problem)
    except ParcompError as error:
        raise ParcompError(error.message, place) from None
    except msgspec.ValidationError as error:
        raise ParcompError(_explain(error), place) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise _syntax_error(str(error), data, place) from None
    except RecursionError:
        raise ParcompError(f"the JSON is nested too deeply; {_SEE_FORMAT}", place) from None


def write_problem(problem: Problem, path: StrPath, name: str) -> None:
    """Writes an instance, gzipped if the path ends in `.gz`."""
    usages = 0 * problem.node_costs if problem.usages is None else problem.usages
    intervals = [(0, 1)] * len(problem) if problem.intervals is None else problem.intervals.tolist()
    tables = [
        msgspec.Raw(msgspec.json.encode(table))
        for table in _split(problem.table_costs, problem.table_start)
    ]
    content = _Problem(
        name=name.encode(errors="replace").decode(),
        nodes=_Nodes(
            intervals,
            _split(problem.node_costs, problem.node_start),
            _split(usages, problem.node_start),
        ),
        edges=_Edges(problem.edges[:, :2].tolist(), [tables[i] for i in problem.edges[:, 2]]),
        usage_limit=problem.usage_limit,
    )
    data = msgspec.json.encode(_Instance(content)) + b"\n"
    with atomic_writer(path) as file:
        file.write(gzip.compress(data, 6, mtime=0) if str(path).endswith(".gz") else data)


def _unpack(data: bytes, place: str) -> bytes:
    if not data.startswith(b"\x1f\x8b"):
        return data
    unpacked = io.BytesIO()
    try:
        with gzip.open(io.BytesIO(data)) as file:
            while unpacked.write(file.read(1 << 20)):
                if unpacked.tell() > MAX_FILE_BYTES:
                    limit = MAX_FILE_BYTES >> 20
                    raise ParcompError(f"it unpacks to over the limit of {limit} MiB", place)
    except (OSError, EOFError, zlib.error):
        raise ParcompError("the gzip data is cut short or damaged; fetch it again", place) from None
    return unpacked.getvalue()


def _convert(content: _Problem) -> Problem:
    nodes, edges = content.nodes, content.edges
    for name, given, count, owners in (
        ("nodes.usages", nodes.usages, len(nodes.costs), "nodes"),
        ("edges.costs", edges.costs, len(edges.nodes), "edges"),
    ):
        if len(given) != count:
            raise ParcompError(f"{name} has {len(given)} lists for {count} {owners}; give one each")
    node_start = [0]
    for node, (costs, usages) in enumerate(zip(nodes.costs, nodes.usages)):
        if len(costs) != len(usages):
            raise ParcompError(
                f"node {node} has {len(costs)} costs but {len(usages)} usages; give one of each"
                " for every choice"
            )
        node_start.append(node_start[-1] + len(costs))
    table_of_edge, table_start, table_costs = _distinct_tables(edges.costs)
    return Problem(
        np.array(node_start),
        _flat(nodes.costs),
        np.column_stack([_flat(edges.nodes).reshape(-1, 2), table_of_edge]),
        table_start,
        table_costs,
        _flat(nodes.usages),
        _flat(nodes.intervals).reshape(-1, 2),
        content.usage_limit,
    )


def _distinct_tables(texts: list[msgspec.Raw]) -> tuple[Ints, Ints, Ints]:
    decoder = msgspec.json.Decoder(list[_Natural])
    known: dict[bytes, int] = {}
    table_of_edge, starts, costs = [], [0], array("q")
    for edge, text in enumerate(texts):
        table_of_edge.append(known.setdefault(bytes(text), len(known)))
        if len(known) == len(starts):
            try:
                costs.fromlist(decoder.decode(text))
            except msgspec.ValidationError as error:
                raise ParcompError(_explain(error, f".problem.edges.costs[{edge}]")) from None
            starts.append(len(costs))
    return np.array(table_of_edge, np.int64), np.array(starts), np.asarray(costs)


def _explain(error: msgspec.ValidationError, within: str = "") -> str:
    cause, _, where = str(error).partition(" - at `$")
    where = (within + where.rstrip("`")).lstrip(".") or "the top level"
    fix = (
        "use a whole number from 0 to 2**63 - 1"
        if cause.startswith("Expected `int")
        else _SEE_FORMAT
    )
    return f"{where}: {cause[0].lower()}{cause[1:]}; {fix}"


def _syntax_error(cause: str, data: bytes, place: str) -> ParcompError:
    if "truncated" in cause:
        offset, message = len(data), "the JSON ends too early; fetch or write the file again"
    elif malformed := re.fullmatch(r"JSON is malformed: (.*) \(byte (\d+)\)", cause):
        offset, message = int(malformed[2]), f"this is not JSON ({malformed[1]}); fix it here"
    else:
        return ParcompError(f"this is not JSON in UTF-8; {_SEE_FORMAT}", place)
    line, column = data.count(b"\n", 0, offset) + 1, offset - data.rfind(b"\n", 0, offset)
    return ParcompError(message, f"{place}:{line}:{column}")


def _flat(rows: list[list[int]] | list[tuple[int, int]]) -> Ints:
    return np.fromiter(chain.from_iterable(rows), np.int64)


def _split(flat: Ints, starts: Ints) -> list[list[int]]:
    values = flat.tolist()
    return [values[begin:end] for begin, end in pairwise(starts.tolist())]
