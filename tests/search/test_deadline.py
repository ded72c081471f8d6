"""A search that ends early gives a right plan that fits, and says that it was cut short."""

import dataclasses
import itertools
import signal
import warnings

import pytest

import parcomp
from benchmarks.networks import Transformer
from parcomp.report.page import plan_page
from parcomp.report.text import plan_text
from parcomp.search import deadline
from parcomp.search.timed.descent import CoordinateDescent
from parcomp.solver import Interrupted, solve
from tests.commands import SMALL
from tests.search.test_timed import slow

MODEL = Transformer(2, 32, 4, 64, 51, 8, dtype="f32")
JOB = {"cluster": slow(2, 2, bandwidth=1e6), "optimizer": "adam"}


@pytest.fixture(autouse=True)
def pythons_own_handler():
    """A test runner in the background hands down an ignored SIGINT."""
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, usual) is signal.default_int_handler


def press_ctrl_c(monkeypatch, method, times=1):
    original, presses = getattr(CoordinateDescent, method), iter(range(times))

    def interrupted(*args, **kwargs):
        for _ in presses:
            signal.raise_signal(signal.SIGINT)
        return original(*args, **kwargs)

    monkeypatch.setattr(CoordinateDescent, method, interrupted)


def test_ctrl_c_gives_the_best_plan_so_far_and_says_so(monkeypatch):
    press_ctrl_c(monkeypatch, "replan")
    with pytest.warns(parcomp.ParcompWarning, match="interrupted and cut short"):
        plan = parcomp.parallelize(MODEL.build(4), **JOB).plan
    assert plan.cost <= min(baseline.step_seconds for baseline in plan.baselines.values())
    assert "best-recipe" not in plan.baselines
    for shown in (plan.to_json()["cut_short"], plan_text(plan), plan_page(plan, "model")):
        assert "cut short" in shown


@pytest.mark.parametrize("method, times", [("follow_recipes", 1), ("replan", 2)])
def test_ctrl_c_before_any_plan_or_twice_ends_it_all(monkeypatch, method, times):
    press_ctrl_c(monkeypatch, method, times)
    with pytest.raises(KeyboardInterrupt):
        parcomp.parallelize(MODEL.build(4), **JOB)


def test_ctrl_c_in_the_classic_search_is_told_too(monkeypatch):
    def interrupted(problem, **limits):
        raise Interrupted(dataclasses.replace(solve(problem), lower_bound=0))

    monkeypatch.setattr("parcomp.search.classic.search.solve", interrupted)
    with pytest.warns(parcomp.ParcompWarning, match="interrupted"):
        assert parcomp.parallelize(parcomp.parse(SMALL)).plan.cut_short


def test_an_ample_limit_changes_nothing():
    with warnings.catch_warnings(action="error"):
        plan = parcomp.parallelize(MODEL.build(4), time_limit=1e4, **JOB).plan
    assert plan.cut_short is None
    assert plan.strategies == parcomp.parallelize(MODEL.build(4), **JOB).plan.strategies


@pytest.mark.parametrize("stages", [1, 2])
def test_without_any_time_the_plan_still_fits_and_is_right(stages):
    limit = 110_000
    with pytest.warns(parcomp.ParcompWarning, match="time limit of 0.001 s cut the search short"):
        program = parcomp.parallelize(
            MODEL.build(8), stages=stages, memory_limit=limit, time_limit=1e-3, **JOB
        )
    assert program.plan.peak_memory <= limit and program.verify().ok


@pytest.mark.parametrize("limit", [1, 3, 7])
def test_at_most_one_more_plan_is_priced_after_the_limit(monkeypatch, limit):
    """On a clock that counts priced plans."""
    priced, now = itertools.count(1), [0]
    monkeypatch.setattr("parcomp.support.progress.count_plan", lambda: now.append(next(priced)))
    monkeypatch.setattr(deadline.Deadline, "_elapsed", property(lambda _: now[-1]))
    with pytest.warns(parcomp.ParcompWarning, match="cut the search short"):
        parcomp.parallelize(MODEL.build(4), time_limit=limit, **JOB)
    assert now[-1] <= limit + 1
