import json
from unittest import mock

import pytest

import parcomp
from parcomp import ParcompError
from parcomp.api import plan_format
from tests.commands import SMALL, call


@pytest.fixture
def path(tmp_path):
    parcomp.parallelize(parcomp.parse(SMALL), devices=4).plan.save(tmp_path / "plan.json")
    return tmp_path / "plan.json"


def edit(path, **changes):
    plan = json.loads(path.read_text())
    for key, change in changes.items():
        plan[key] = plan[key] | change if isinstance(change, dict) else change
    path.write_text(json.dumps(plan))


def reuse(path, text=SMALL, **options):
    return parcomp.parallelize(parcomp.parse(text), plan=path, **options)


@pytest.mark.parametrize("seed", range(12))
def test_any_plan_comes_back_exactly(path, seed):
    first = parcomp.parallelize(parcomp.parse(SMALL), devices=12, random_plan=seed, train=True)
    first.plan.save(path)
    assert parcomp.to_text(reuse(path, train=True).lowered) == parcomp.to_text(first.lowered)


def test_an_edit_takes_effect(path):
    edit(path, strategies={"fc": [[1, 2], [2, 2]]})
    program = reuse(path)
    assert program.plan.strategies["fc"] == [[1, 2], [2, 2]]
    assert not program.plan.optimal and program.verify().ok


def test_a_pin_wins_over_the_file(path):
    assert reuse(path, pins={"act": [[2, 2]]}).plan.strategies["act"] == [[2, 2]]


def test_a_pin_on_a_composite_wins_over_the_file(path):
    text = SMALL.replace("nn.relu %fc", "nn.softmax %fc dim 1")
    parcomp.parallelize(parcomp.parse(text), cluster="a100:1x4").plan.save(path)
    assert reuse(path, text, pins={"act": [[2, 2]]}).plan.strategies["act"] == [[2, 2]]


def test_every_command_takes_a_plan(path, tmp_path):
    (model := tmp_path / "net.mlir").write_text(SMALL)
    assert call(f"parcomp plan {model} --devices 2 --pin fc=[[1,1],[1,2]] -o {path}").code == 0
    assert call(f"parcomp plan {model} --plan {path} --json").json["slices"]["w"] == [16, 16]
    assert call(f"parcomp verify {model} --plan {path} --json").json["devices"] == 2
    assert "tensor<16x16xf32>" in call(f"parcomp-opt --auto-parallel {model} --plan {path}").out


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("%act", "%gate", "lacks the op 'gate'"),
        ("%w", "%weight", "lacks the argument 'weight'"),
        ("8x", "24x", "has 'x' as tensor<8x16xf32>, not tensor<24x16xf32>"),
        ("nn.relu", "nn.exp", "differ from the model's in kind, type or wiring"),
    ],
)
def test_a_plan_for_another_model_is_refused_by_cause(path, old, new, cause):
    with pytest.raises(ParcompError, match=rf"plan.json: error: .*{cause}.*another model"):
        reuse(path, SMALL.replace(old, new))


def test_a_plan_for_other_devices_is_refused(path):
    with pytest.raises(ParcompError, match="made with devices 4, not 8"):
        reuse(path, devices=8)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"version": 3}, "version 1 or 2, not 3"),
        ({"format": "other"}, "not a plan file"),
        ({"strategys": 1}, "did you mean 'strategies'"),
        ({"devices": "many"}, "devices must be a whole number"),
        ({"strategies": {"extra": [[1]]}}, "an op 'extra' that the model lacks"),
        ({"strategies": {"fc": [[8, 1], [1, 1]]}}, "'fc': the pin makes 8 pieces"),
        ({"strategies": {"fc": "rows"}}, "'fc': its strategy must be one list .* not 'rows'"),
        ({"strategies": []}, "strategies must be a table"),
        ({"arguments": {"w": {"split": [1, 1]}}}, "'w': the argument lacks 'type'"),
        ({"placements": {"fc": {"factors": [["2x1"]]}}}, "'fc': factors must be lists of axes"),
        ({"arguments": {"w": {"type": "tensor<16x32xf32>", "split": [3, 1]}}}, "cannot hold it"),
    ],
)
def test_a_bad_edit_is_refused_by_cause(path, changes, cause):
    edit(path, **changes)
    with pytest.raises(ParcompError, match=f"plan.json: error: .*{cause}"):
        reuse(path)


@pytest.mark.parametrize("passes", [None, "load-plan,shard,insert-collectives"])
def test_each_run_reads_the_file_once_and_afresh(path, passes):
    manager = parcomp.PassManager(passes, plan=path)
    for strategy in ([[1, 2], [2, 2]], [[4, 1], [1, 1]]):
        edit(path, strategies={"fc": strategy})
        with mock.patch.object(plan_format, "read_text", wraps=plan_format.read_text) as read_text:
            program = manager.run(parcomp.parse(SMALL))
        assert program.plan.strategies["fc"] == strategy and read_text.call_count == 1


def test_broken_json_is_located(path):
    path.write_text(path.read_text().replace('"version": 2,', '"version": 2'))
    with pytest.raises(ParcompError, match=r"plan.json:4:3: error: this is not valid JSON"):
        reuse(path)
