"""Which of the flags, the plan file and the module decides how a step trains."""

import json
from pathlib import Path

import pytest

import parcomp
from parcomp.ir.function import Function
from tests.commands import SMALL, call

TIME = "--cluster h100:1x2"


def with_options(**options):
    module = parcomp.parse(SMALL)
    Function(module).set("parcomp.options", options)
    return module


def lowered(module, **options):
    return parcomp.to_text(parcomp.parallelize(module, **options).lowered)


def body(text):
    return text[text.index("func.func") :]


def saved(module, **options):
    program = parcomp.parallelize(module, **{"cluster": "h100:1x2"} | options)
    program.plan.save("p.json")
    return body(parcomp.to_text(program.lowered))


@pytest.mark.parametrize("own", [{}, {"optimizer": "adamw", "clip_norm": 2.0}])
@pytest.mark.parametrize(
    "options",
    [
        {"learning_rate": 0.5},
        {"clip_norm": 1},
        {"optimizer": "sgd"},
        {"optimizer": parcomp.Adam(beta2=0.95, weight_decay=0.1)},
        {"train": False},
    ],
)
def test_a_plan_file_restores_the_training(own, options):
    made = saved(with_options(**own), **options)
    assert body(lowered(with_options(**own), plan="p.json")) == made


def test_a_flag_wins_over_the_plans_setting():
    saved(parcomp.parse(SMALL), learning_rate=0.5, clip_norm=3)
    text = lowered(parcomp.parse(SMALL), plan="p.json", learning_rate=0.25)
    assert "0.25" in text and "$clip" in text


@pytest.mark.parametrize("flags", ["--optimizer adam", "--optimizer sgd", "--no-train"])
def test_training_that_makes_other_ops_is_told_the_plans_flags(flags):
    made = "--optimizer adam --learning-rate 0.5 --clip-norm 2.0"
    call(f"parcomp plan net.mlir {TIME} {made} -o p.json")
    assert f"made with {made}," in call(f"parcomp plan net.mlir --plan p.json {flags}").error


def test_objectives_must_be_given_again():
    made = saved(parcomp.parse(SMALL), objectives=parcomp.Objective())
    assert "same objectives" in call("parcomp plan net.mlir --plan p.json").error
    again = lowered(parcomp.parse(SMALL), plan="p.json", objectives=parcomp.Objective())
    assert body(again) == made


def test_a_classic_plan_trains_only_if_asked():
    made = saved(parcomp.parse(SMALL), cluster=None, optimizer="adam")
    assert "w.m" not in lowered(parcomp.parse(SMALL), plan="p.json")
    assert body(lowered(parcomp.parse(SMALL), plan="p.json", train=True)) == made


@pytest.mark.parametrize(
    "changes, words",
    [
        ({"optimizer": 3}, "optimizer must be a table"),
        ({"optimizer": {"learning_rat": 1}}, "did you mean 'learning_rate'"),
        ({"optimizer": {"learning_rate": "x"}}, "learning_rate must be a number"),
        ({"training": ["lion"]}, "training must be"),
    ],
)
def test_a_damaged_optimizer_is_refused(changes, words):
    saved(parcomp.parse(SMALL), train=True)
    Path("p.json").write_text(json.dumps(json.loads(Path("p.json").read_text()) | changes))
    error = call("parcomp plan net.mlir --plan p.json").error
    assert error.startswith("p.json") and words in error


@pytest.mark.parametrize("flag", ["optimizer adam", "learning-rate 0", "clip-norm 1"])
def test_no_train_contradicts_what_implies_training(flag):
    name = flag.split()[0].replace("-", "_")
    assert f"but {name} asks" in call(f"parcomp plan net.mlir --no-train --{flag}").error


def test_no_train_contradicts_an_objective_with_an_optimizer():
    with pytest.raises(parcomp.ParcompError, match="but objectives asks"):
        lowered(parcomp.parse(SMALL), train=False, objectives=parcomp.Objective(optimizer="sgd"))


def test_the_caller_wins_over_the_module_on_whether_to_train():
    assert "w.m" in body(lowered(with_options(train=False), optimizer="adam"))
    assert "w.m" not in body(lowered(with_options(optimizer="adam"), train=False))


@pytest.mark.parametrize("setting", [{"learning_rate": 0.5}, {"clip_norm": 0.25}])
def test_settings_reach_the_optimizers_of_objectives(setting):
    def step(optimizer, **options):
        objective = parcomp.Objective(optimizer=optimizer)
        return body(lowered(parcomp.parse(SMALL), objectives=objective, **options))

    assert step(parcomp.Adam(), **setting) == step(parcomp.Adam(**setting)) != step(parcomp.Adam())


@pytest.mark.filterwarnings("error::parcomp.ParcompWarning")
def test_the_callers_objectives_win_over_the_modules_optimizer():
    objective = parcomp.Objective(optimizer=parcomp.SGD(0.25))
    module = with_options(optimizer="adamw", learning_rate=0.5, clip_norm=2.0)
    expected = lowered(parcomp.parse(SMALL), objectives=objective)
    assert body(lowered(module, objectives=objective)) == body(expected)


@pytest.mark.parametrize(
    ("own", "name", "value"),
    [("sgd", "optimizer", "adam"), (None, "learning_rate", 0.5), (None, "clip_norm", 1)],
)
def test_a_setting_that_no_objective_takes_is_named(own, name, value):
    with pytest.warns(parcomp.ParcompWarning, match=f"{name} has no effect"):
        lowered(parcomp.parse(SMALL), objectives=parcomp.Objective(optimizer=own), **{name: value})


def test_an_unused_setting_is_named_even_if_the_module_has_it_too():
    module, objective = with_options(learning_rate=0.5), parcomp.Objective()
    with pytest.warns(parcomp.ParcompWarning, match="learning_rate has no effect"):
        lowered(module, objectives=objective, learning_rate=0.5)
