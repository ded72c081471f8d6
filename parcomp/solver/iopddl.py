"""The JSON format of the ASPLOS 2025 contest on intra-operator parallelism."""

from __future__ import annotations

import gzip
import json
from itertools import pairwise

from parcomp.files import StrPath, atomic_writer, read_bytes
from parcomp.solver.problem import Ints, Problem


def read_problem(path: StrPath) -> Problem:
    data = read_bytes(path)
    problem = json.loads(gzip.decompress(data) if data[:2] == b"\x1f\x8b" else data)["problem"]
    nodes, edges = problem["nodes"], problem["edges"]
    return Problem.build(
        nodes["costs"],
        [(u, v, table) for table, (u, v) in enumerate(edges["nodes"])],
        edges["costs"],
        nodes["usages"],
        nodes["intervals"],
        problem.get("usage_limit"),
    )


def write_problem(problem: Problem, path: StrPath, name: str) -> None:
    """Writes a problem, compressed if the path ends in `.gz`."""
    usages = 0 * problem.node_costs if problem.usages is None else problem.usages
    intervals = [[0, 1]] * len(problem) if problem.intervals is None else problem.intervals.tolist()
    tables = _split(problem.table_costs, problem.table_start)
    content: dict[str, object] = {
        "name": name,
        "nodes": {
            "intervals": intervals,
            "costs": _split(problem.node_costs, problem.node_start),
            "usages": _split(usages, problem.node_start),
        },
        "edges": {
            "nodes": problem.edges[:, :2].tolist(),
            "costs": [tables[table] for table in problem.edges[:, 2]],
        },
    }
    if problem.usage_limit is not None:
        content["usage_limit"] = problem.usage_limit
    data = json.dumps({"problem": content}, separators=(",", ":")).encode() + b"\n"
    with atomic_writer(path) as file:
        file.write(gzip.compress(data, 6, mtime=0) if str(path).endswith(".gz") else data)


def _split(flat: Ints, starts: Ints) -> list[list[int]]:
    values = flat.tolist()
    return [values[begin:end] for begin, end in pairwise(starts.tolist())]
