import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import parcomp
from examples import resnet50
from parcomp.api.options import MODES
from parcomp.dialects.dist import AllGatherOp
from tests.commands import MLP, SMALL, call


def arrays():
    rng = np.random.default_rng(0)
    return rng.standard_normal((8, 16), np.float32), rng.standard_normal((16, 32), np.float32)


def test_plan_as_json():
    plan = call("parcomp plan net.mlir --devices 4 --pin fc=[[1,1],[1,4]] --json").json
    assert plan["strategies"]["fc"] == [[1, 1], [1, 4]]
    assert list(plan["strategies"]) == ["fc", "act", "loss"]
    gather = plan["collectives"][0]
    assert (gather["kind"], gather["bytes"], gather["group_size"]) == ("all_gather", 512, 4)
    assert plan["optimal"] and plan["cost"] == plan["lower_bound"] and plan["seconds"] > 0


def test_each_mode_treats_a_pin_in_its_own_way():
    plans = {
        mode: call(f"parcomp plan net.mlir --pin act=[[1,8]] --mode {mode} --json").json
        for mode in MODES
    }
    found = {mode: (p["strategies"]["fc"], p["strategies"]["act"]) for mode, p in plans.items()}
    assert found["semi-auto"] == ([[8, 1], [1, 1]], [[1, 8]])
    assert found["propagate"] == ([[1, 1], [1, 8]], [[1, 8]])
    assert found["data-parallel"] == ([[8, 1], [1, 1]], [[8, 1]])
    assert found["auto"][1] == [[1, 8]]
    assert plans["auto"]["cost"] <= min(plans[m]["cost"] for m in ("semi-auto", "propagate"))


def test_explain_gives_the_cost_that_a_pin_would_have():
    plan = call("parcomp plan net.mlir --json").json
    chosen, *others = call("parcomp explain net.mlir fc --json").json["alternatives"]
    assert chosen["chosen"] and chosen["cost"] == plan["cost"]
    assert [other["cost"] for other in others] == sorted(other["cost"] for other in others)
    assert len(others) == 9
    for other in others:
        pins = plan["strategies"] | {"fc": other["strategy"]}
        pinned = parcomp.parallelize(parcomp.parse(SMALL), pins=pins).plan
        assert pinned.cost == pytest.approx(other["cost"])


@pytest.mark.parametrize("keys", [("x", "w"), ("arg0", "arg1")])
def test_run_writes_whole_results_and_reports_what_ran(keys):
    x, w = arrays()
    np.savez("in.npz", **dict(zip(keys, (x, w))))
    flags = "--devices 8 --pin arg0=2,2 --pin fc=[[2,1],[1,4]] --json"
    report = call(f"parcomp run net.mlir --inputs in.npz --outputs out.npz {flags}").json
    assert (report["engine"], report["devices"]) == ("numpy", 8)
    assert report["local_shapes"] == [[4, 8], [16, 8]] and report["collectives"]
    with np.load("out.npz") as results:
        assert results.files == ["out0"]
        np.testing.assert_allclose(results["out0"], np.maximum(x @ w, 0).mean(), rtol=1e-5)


@pytest.mark.filterwarnings("ignore::parcomp.ParcompWarning")
@pytest.mark.parametrize("devices", [1, 6, 12, 24])
@pytest.mark.parametrize("flags", [*(f"--mode {mode}" for mode in MODES), "--random-plan 5"])
def test_any_device_count_verifies(devices, flags):
    verdict = call(f"parcomp verify net.mlir --devices {devices} {flags} --train --json").json
    assert verdict["ok"] and verdict["max_error"] < 1e-4


def test_the_examples_verify():
    assert call(f"parcomp verify {MLP} --devices 24 --json").json["ok"]
    Path("resnet.mlir").write_text(parcomp.to_text(resnet50.build(8, 32, 64)))
    assert call("parcomp verify resnet.mlir --devices 8 --json").json["ok"]


def test_resnet50_splits_its_classifier_and_its_output_reads_back():
    assert call(f"parcomp-opt --auto-parallel {MLP.with_name('resnet50.mlir')} -o out").code == 0
    lowered = Path("out").read_text()
    assert "tensor<8192x2048xf16>" in lowered
    assert call("parcomp-opt out -p verify-lowered").out == lowered


def test_a_mismatch_names_the_first_op_that_differs(monkeypatch):
    collect = AllGatherOp.collect
    doubling = staticmethod(lambda xs, **attrs: collect([2 * x for x in xs], **attrs))
    monkeypatch.setattr(AllGatherOp, "collect", doubling)
    done = call("parcomp verify net.mlir --pin fc=[[8,1],[1,1]] --pin act=[[1,1]] --json")
    verdict = json.loads(done.out)
    assert done.code == 1 and not verdict["ok"] and verdict["max_error"] == pytest.approx(1)
    assert 'the first op that differs is nn.relu "act" at net.mlir:3:3' in done.err


def test_a_wrong_copy_is_a_mismatch(monkeypatch):
    collect = AllGatherOp.collect
    last_is_off = staticmethod(lambda xs, **attrs: [*(ys := collect(xs, **attrs))[:-1], ys[0] + 1])
    monkeypatch.setattr(AllGatherOp, "collect", last_is_off)
    assert "mismatch" in call("parcomp verify net.mlir --pin act=[[1,1]] --pin loss=[[1,1]]").error


def test_nothing_but_nan_is_no_pass():
    np.savez("in.npz", x=np.full((8, 16), np.nan))
    assert "every result is NaN" in call("parcomp verify net.mlir --inputs in.npz").error


@pytest.mark.parametrize("flags", ["", "--memory-limit 3MiB"])
def test_an_exported_problem_solves_to_the_same_cost(flags):
    plan = call(f"parcomp plan {MLP} {flags} --export-problem problem.json --json").json
    solution = call("parcomp solve problem.json --json").json
    assert solution["optimal"] and solution["cost"] == round(plan["cost"] * 1000)


def test_a_step_count_does_not_make_nan_a_pass():
    Path("exp.mlir").write_text(SMALL.replace("nn.relu", "nn.exp"))
    np.savez("in.npz", x=np.full((8, 16), np.nan))
    assert "is NaN" in call("parcomp verify exp.mlir --inputs in.npz --optimizer adam").error


def test_train_alone_writes_the_single_device_step():
    step = call("parcomp-opt net.mlir --optimizer momentum").out
    passes = "decompose,autodiff,apply-optimizer"
    assert "nn.updates" in step
    assert step == call(f"parcomp-opt net.mlir --optimizer momentum -p {passes}").out


def test_a_plan_file_can_go_to_standard_output():
    assert call("parcomp plan net.mlir -o -").json["format"] == "parcomp-plan"


def test_a_deeply_nested_pin_is_refused():
    assert "too deep" in call(f"parcomp plan net.mlir --pin x={'[' * 700}{']' * 700}").error


def test_import_writes_ir_that_reads_back():
    assert call("parcomp import net.mlir -o copy.mlir").code == 0
    assert call("parcomp-opt copy.mlir").out == Path("copy.mlir").read_text()


def test_planning_loads_no_framework():
    check = "assert not {'torch', 'jax', 'scipy'} & set(sys.modules)"
    code = f"import sys; from parcomp.cli import opt; opt.main(sys.argv[1:]); {check}"
    command = [sys.executable, "-c", code, "--auto-parallel"]
    done = subprocess.run(command, input=SMALL, capture_output=True, text=True)
    assert done.returncode == 0 and "dist.all_reduce" in done.stdout, done.stderr


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("plan net.mlir -o net.mlir", "-o would overwrite an input"),
        ("plan net.mlir --cluster a100:1x2 --trace ./net.mlir", "--trace would overwrite an input"),
        ("plan net.mlir -o out --report out", "--report would overwrite the file of -o"),
        ("run net.mlir --outputs net.mlir", "--outputs would overwrite an input"),
    ],
)
def test_no_output_overwrites_an_input_or_another_output(line, message):
    before = Path("net.mlir").read_bytes()
    assert message in call(f"parcomp {line}").error
    assert Path("net.mlir").read_bytes() == before and not Path("out").exists()
