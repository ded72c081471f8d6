import pytest

import parcomp
from parcomp.dialects.dist import ReshardOp
from parcomp.passes.lowering.insert_collectives import InsertCollectivesPass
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
    with pytest.raises(parcomp.ParcompError, match=f"{ReshardOp.name}: has not been carried out"):
        manager.run(parcomp.parse(SMALL))
