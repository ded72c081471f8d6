"""Reading and writing the contest's format."""

import gzip
import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from parcomp.errors import ParcompError
from parcomp.solver import iopddl, solve
from parcomp.solver.iopddl import read_problem, write_problem
from tests.solver.reference import cases

TEXT = Path(__file__).with_name("sample.json").read_text()


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("iopddl") / "in.json"

    def read(content):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_problem(path)

    return read


@pytest.mark.parametrize(
    "content",
    [
        TEXT,
        TEXT.replace("\n", "\r\n"),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        gzip.compress(TEXT.encode("utf-16")),
        json.dumps(json.loads(TEXT) | {"comment": [1.5]}, sort_keys=True),
    ],
    ids=["plain", "crlf", "bom", "utf-16", "gzip", "other keys"],
)
def test_sample_reads_however_it_is_saved(read, content):
    solution = solve(read(content))
    assert (solution.choices.tolist(), solution.cost, solution.peak) == ([1, 0, 0], 61, 8)


@given(cases(), st.sampled_from(["out.json", "out.json.gz"]))
@settings(max_examples=40, derandomize=True, deadline=None)
def test_written_problem_reads_back(tmp_path_factory, case, name):
    path = tmp_path_factory.getbasetemp() / name
    write_problem(case.problem(), path, 'a "name"')
    problem = read_problem(path)
    assert problem.usage_limit == case.limit
    for plan in list(case.plans())[::7]:
        assert (problem.cost(plan), problem.peak(plan)) == (case.cost(plan), case.peak(plan))


def test_equal_tables_are_stored_once(read):
    problem = read(TEXT.replace("0, 9, 1000000000000000000, 9, 0, 9", "0, 6, 6, 0, 3, 3"))
    assert problem.table_costs.tolist() == [0, 6, 6, 0, 3, 3]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[10, 40]", "[10, -40]", r"nodes.costs\[0\]\[1\].*whole number from 0"),
        ("[10, 40]", "[10, 9223372036854775808]", r"nodes.costs\[0\]\[1\]"),
        ("[0, 6, 6,", "[0, 6.5, 6,", r"edges.costs\[1\]\[1\].*whole number from 0"),
        ("[0, 6, 6,", "[0, 6,", "edge 1 has 5 costs.*give it 6"),
        ("[0, 6, 6,", "[0, 6 6,", r"in.json:11:\d+: error: this is not JSON"),
        ("[1, 2]]", "[1, 3]]", "edge 1 names node 3, but there are 3"),
        ("[1, 2]]", "[1, 2, 0]]", r"edges.nodes\[1\]"),
        (", [1, 2]]", "]", "edges.costs has 2 lists for 1 edges"),
        ("[8, 2]", "[8]", "node 0 has 2 costs but 1 usages"),
        (", [3, 5]", "", "2 intervals for 3 nodes"),
        ('"usages"', '"usage"', "missing required field `usages`"),
        ('"usage_limit": 10', '"usage_limit": "10"', "usage_limit"),
        ('"two layers"', "[" * 100_000, "nested too deeply"),
        ("[0, 6, 6,", "[" * 100_000, "nested too deeply"),
        (TEXT[200:], "", "ends too early"),
        (TEXT, "", "empty"),
        (TEXT, "[]", "the top level"),
        (TEXT, "\0\1\2", "not text"),
    ],
    ids=lambda text: repr(text[:20]),
)
def test_bad_file_names_place_and_cause(read, old, new, message):
    assert old in TEXT
    with pytest.raises(ParcompError, match=message) as caught:
        read(TEXT.replace(old, new))
    assert "in.json" in caught.value.place


def test_truncated_gzip(read):
    with pytest.raises(ParcompError, match="cut short"):
        read(gzip.compress(TEXT.encode())[:-20])


def test_unpacked_size_is_limited(read, monkeypatch):
    monkeypatch.setattr(iopddl, "MAX_FILE_BYTES", 1 << 20)
    with pytest.raises(ParcompError, match="over the limit of 1 MiB"):
        read(gzip.compress(b" " * (2 << 20)))


EDITS = st.tuples(
    st.integers(0, len(TEXT)),
    st.integers(0, 3),
    st.binary(max_size=2)
    | st.sampled_from(b'0 7 - . e , [ ] [] {} " null 99999999999999999999'.split()),
)


@given(st.lists(EDITS, min_size=1, max_size=3), st.booleans())
@settings(max_examples=1000, derandomize=True, deadline=None)
def test_damaged_file_is_refused_or_read_as_the_json_module_reads_it(read, edits, packed):
    data = gzip.compress(TEXT.encode(), mtime=0) if packed else TEXT.encode()
    for at, length, inserted in edits:
        data = data[:at] + inserted + data[at + length :]
    try:
        problem = read(data)
        solution = solve(problem)
    except ParcompError:
        return
    text = (gzip.decompress(data) if packed else data).decode(errors="replace")
    content, plan = json.loads(text)["problem"], solution.choices
    costs, edges = content["nodes"]["costs"], content["edges"]
    assert solution.cost == sum(row[choice] for row, choice in zip(costs, plan)) + sum(
        table[plan[u] * len(costs[v]) + plan[v]]
        for (u, v), table in zip(edges["nodes"], edges["costs"])
    )
