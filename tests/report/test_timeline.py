"""The trace for Perfetto, and the picture of the same timeline."""

import collections
import functools
import json

import numpy as np
import pytest

import parcomp
from parcomp.cost.timeline import COMPUTE, EXPOSED, LINK, Repeat, Span, Timeline
from parcomp.report import trace
from parcomp.report.timeline_chart import KINDS, shares
from tests.commands import MLP, call
from tests.search.test_timed import LLAMA, slow

OPTIONS = {
    "flat": {"random_plan": 1},
    "loop": {"random_plan": 2, "micro_batches": 4},
    "stages": {"mode": "data-parallel", "micro_batches": 4, "stages": 2, "schedule": "zero-bubble"},
}


@functools.cache
def planned(name):
    options = {"cluster": slow(2, 2), "optimizer": "adam", **OPTIONS[name]}
    return parcomp.parallelize(LLAMA.build(8), **options).plan


def slices_of(plan):
    events = json.loads(trace.plan_trace(plan))["traceEvents"]
    return [event for event in events if event["ph"] == "X"]


def check_nesting(slices):
    open_until = collections.defaultdict(list)
    for each in slices:
        start, end = round(each["ts"] * 1000), round((each["ts"] + each["dur"]) * 1000)
        stack = open_until[each["pid"], each["tid"]]
        while stack and stack[-1] <= start:
            stack.pop()
        assert not stack or end <= stack[-1], each
        stack.append(end)


@pytest.mark.parametrize("name", OPTIONS)
def test_a_trace_has_every_collective_and_lasts_one_step(name):
    plan = planned(name)
    slices = slices_of(plan)
    check_nesting(slices)
    end = max(each["ts"] + each["dur"] for each in slices)
    assert end / 1e6 == pytest.approx(plan.step_seconds, abs=1e-8)
    wanted = collections.Counter()
    for collective in plan.collectives:
        wanted[collective.stage, collective.kind] += collective.runs * (collective.kind != "send")
    assert collections.Counter((x["pid"], x["cat"]) for x in slices if x["tid"] == 1) == +wanted
    assert any(each["cat"] == "send" for each in slices) == (plan.stages > 1)


@pytest.mark.parametrize("name", ["loop", "stages"])
def test_a_long_trace_shows_the_ops_of_only_the_first_runs(name, monkeypatch):
    whole = slices_of(planned(name))
    monkeypatch.setattr(trace, "_MOST_SPANS", len(whole) - 100)
    short = slices_of(planned(name))
    check_nesting(short)
    assert len(short) < len(whole) - 100
    assert max(x["ts"] + x["dur"] for x in short) == max(x["ts"] + x["dur"] for x in whole)


def test_the_command_writes_a_trace_of_any_plan_that_has_times(tmp_path):
    command = f"parcomp plan {MLP} --trace {tmp_path / 'step.json'}"
    assert "no times for --trace; give a cluster" in call(f"{command} --devices 2").error
    seconds = call(f"{command} --cluster a100:1x2 --json").json["step_seconds"]
    last = json.loads((tmp_path / "step.json").read_text())["traceEvents"][-1]
    assert last["ts"] + last["dur"] == pytest.approx(seconds * 1e6, abs=0.01)


def test_a_column_shows_the_shares_of_its_time():
    gather, wait = Span(LINK, "all_gather", "", 0, 1), Span(COMPUTE, EXPOSED, "", 0, 1)
    trip = Timeline(4, [gather, wait, Span(COMPUTE, "forward", "", 1, 4)], [])
    step = Timeline(12, [Span(COMPUTE, "update", "", 11, 12)], [Repeat("", 2, 10, 2, trip)])
    (found,) = shares([step], columns=6)
    wanted = {
        "forward": [0, 0.5, 1, 0.5, 1, 0],
        "update": [0, 0, 0, 0, 0, 0.5],
        EXPOSED: [0, 0.5, 0, 0.5, 0, 0],
        LINK: [0, 0.5, 0, 0.5, 0, 0],
    }
    np.testing.assert_allclose(found, [wanted.get(kind, [0] * 6) for kind in KINDS], atol=1e-12)
