from dataclasses import dataclass, fields

import pytest

import parcomp
from parcomp.api.options import FIELDS
from parcomp.dialects.dist import ReshardOp
from parcomp.ir.function import Function
from parcomp.ir.rewriting import cloned
from parcomp.passes.builtin import PASSES
from parcomp.passes.lowering.insert_collectives import InsertCollectivesPass
from parcomp.passes.planning.strategies import SearchStrategiesPass, StrategyPass
from parcomp.passes.settings import resolve
from parcomp.search.timed import search as timed
from tests.commands import SMALL


def stages(**options):
    seen = {}
    manager = parcomp.PassManager(**options)
    manager.run(parcomp.parse(SMALL), lambda name, ir: seen.update({name: parcomp.to_text(ir)}))
    return seen


def test_the_module_is_left_unchanged():
    module = parcomp.parse(SMALL)
    before = parcomp.to_text(module)
    parcomp.parallelize(module, devices=4, optimizer="adam", pins={"x": [2, 2]})
    assert parcomp.to_text(module) == before


@pytest.mark.parametrize("options", [{}, {"optimizer": "adam", "fusion_bytes": "1MiB", "rank": 2}])
def test_the_pipeline_survives_being_printed_between_its_passes(options):
    options = {"devices": 4, "pins": {"fc": [[2, 2], [2, 1]]}, **options}
    text = SMALL
    for name, expected in stages(**options).items():
        text = parcomp.to_text(
            parcomp.PassManager(name, **options).run(parcomp.parse(text)).lowered
        )
        assert text == expected, name


def test_named_passes_give_a_plan_and_a_program_that_runs():
    passes = ["default-strategies{devices=2}", "shard", "insert-collectives"]
    program = parcomp.PassManager(passes).run(parcomp.parse(SMALL))
    assert program.plan.strategies["fc"] == [[2, 1], [1, 1]] and program.verify().ok


def test_what_no_pass_made_is_refused():
    program = parcomp.PassManager("decompose").run(parcomp.parse(SMALL))
    with pytest.raises(parcomp.ParcompError, match="no pass made a plan"):
        _ = program.plan
    with pytest.raises(parcomp.ParcompError, match="not lowered"):
        program.run({})


def test_a_lowered_program_is_not_planned_again():
    lowered = parcomp.parallelize(parcomp.parse(SMALL)).lowered
    with pytest.raises(parcomp.ParcompError, match="already a per-device program"):
        parcomp.parallelize(lowered)


def test_the_verifier_follows_any_pipeline_that_lowers(monkeypatch):
    monkeypatch.setattr(InsertCollectivesPass, "transform", lambda *_: None)
    manager = parcomp.PassManager("default-strategies,shard,insert-collectives")
    with pytest.raises(parcomp.ParcompError, match=f"{ReshardOp.name}: has not been lowered"):
        manager.run(parcomp.parse(SMALL))


@pytest.mark.parametrize("kind", PASSES.values())
def test_the_fields_of_a_pass_are_options_with_their_defaults(kind):
    if not issubclass(kind, StrategyPass):
        from_the_plan_file = {"version_1_plan", "opened_plan"}
        assert {field.name for field in fields(kind)} <= set(FIELDS) | from_the_plan_file
        assert kind() == kind.from_options(parcomp.Options())


def names_of(passes, **options):
    seen = []
    manager = parcomp.PassManager(passes, **options)
    manager.run(parcomp.parse(SMALL), lambda name, _: seen.append(name))
    return seen


def test_a_prerequisite_runs_visibly_and_only_if_needed():
    assert names_of("autodiff,shard") == ["decompose", "autodiff", "shard"]
    assert names_of("search-strategies") == ["search-strategies"]
    assert names_of("search-strategies", cost_model="time") == ["decompose", "search-strategies"]


def test_any_pass_takes_any_option_in_any_spelling():
    passes = (
        ' decompose {beta=4e2 cluster=h100:1x4 memory-limit=1.5GiB} , shard{mode="auto" train},'
    )
    assert names_of(passes) == ["decompose", "shard"]


def test_made_ops_know_their_origin():
    step = parcomp.PassManager("autodiff,apply-optimizer", optimizer="adam")
    ops = [op for op in Function(step.run(parcomp.parse(SMALL)).lowered).ops if op.inputs]
    assert {op.origin for op in ops if op.phase == "backward"} == {"fc", "act", "loss"}
    assert {op.origin for op in ops if op.phase == "update"} == {"w", "optimizer"}


def test_a_dollar_in_a_name_of_the_user_means_nothing():
    module = parcomp.parse(SMALL.replace("%loss", "%fc$loss"))
    plan = parcomp.parallelize(module, cluster="a100:1x4", pins={"fc$loss": [[2, 2]]}).plan
    assert plan.strategies["fc$loss"] == [[2, 2]]
    assert plan.explain("fc$loss")[0].strategy == ((2, 2),)


def test_a_plan_is_priced_once(monkeypatch):
    calls, outcome = [], timed.Planner.outcome
    monkeypatch.setattr(
        timed.Planner, "outcome", lambda *args: calls.append(args) or outcome(*args)
    )
    parcomp.parallelize(parcomp.parse(SMALL), cluster="a100:1x4").plan.to_json()
    assert len(calls) == 1


def test_a_strategy_pass_may_keep_the_plan_of_a_rewritten_clone():
    @dataclass(frozen=True)
    class TryBoth(SearchStrategiesPass):
        def transform(self, function):
            clone = cloned(function.module)
            fc, act = Function(clone).ops[:2]
            parcomp.replace_op(act, lambda b: b.maximum(fc.result, 0))
            self.plan(function)
            self.keep(function, self.plan(Function(clone)))

    module = parcomp.parse(SMALL)
    options = resolve(Function(module), parcomp.Options(cluster="a100:1x4"))
    passes = [TryBoth(options), "shard,insert-collectives"]
    program = parcomp.PassManager(passes, options).run(module)
    assert "nn.maximum" in parcomp.to_text(program.lowered) and program.verify().ok
    assert len(program.plan.strategies["act"]) == 2 and program.plan.explain("act")[0].chosen


def test_a_damaged_record_of_the_lowering_is_refused():
    for entry, message in [("regather = 3", "true or false"), ("bucket = 3", "'bucket_bytes'")]:
        text = f"builtin.module attributes {{dist.lowering = {{{entry}}}}} {{\n{SMALL}}}"
        with pytest.raises(parcomp.ParcompError, match=message):
            parcomp.PassManager("shard").run(parcomp.parse(text))
