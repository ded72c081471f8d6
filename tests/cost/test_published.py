"""The scripts that hold the time model against published runs, on a table that is made up."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
HEADER = (
    "id,source,group,family,layers,hidden,ffn,heads,kv_heads,vocab,experts,top_k,seq,global_batch,"
    "micro_batch,dtype,device,nodes,devices_per_node,inter_node_gbps,dp,zero,tp,sp,pp,"
    "virtual_stages,schedule,cp,ep,recompute,flash,step_seconds,peak_gib,oom,notes"
)
LLAMA = "llama,{layers},4096,14336,32,8,32000,,,4096,64"
ROWS = [
    f"fsdp,new,a,{LLAMA.format(layers=32)},1,bf16,h100-80gb,1,8,,8,3,1,0,1,1,,1,1,none,1,,,,",
    f"deeper,new,b,{LLAMA.format(layers=64)},1,bf16,h100-80gb,1,8,,8,3,1,0,1,1,,1,1,none,1,,,,",
    f"whole,new,a,{LLAMA.format(layers=32)},1,bf16,h100-80gb,1,8,,8,0,1,0,1,1,,1,1,none,1,,,1,",
    f"blank,,c,{LLAMA.format(layers=4)},,,a800-80gb,2,8,,2,,1,,8,,,,,,,,,,tied=1",
    "sparse,,d,moe,8,1024,512,8,8,32000,16,2,2048,64,1,fp16,h200,1,8,,8,1,1,0,1,1,,1,8,full,0,,,,",
]


@pytest.fixture
def scripts(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)


def test_each_row_gets_a_prediction_even_without_a_measurement(tmp_path):
    (tmp_path / "runs.csv").write_text("\ufeff" + "\r\n".join([HEADER, *ROWS]), encoding="utf-8")
    command = [sys.executable, BENCHMARKS / "published.py", tmp_path / "runs.csv", "--json"]
    rows = {row["id"]: row for row in json.loads(subprocess.check_output(command))}
    assert list(rows) == [row.partition(",")[0] for row in ROWS]
    assert [rows[name]["fits"] for name in ("fsdp", "whole", "blank")] == [True, False, True]
    # Six operations for each weight and token, at an MFU that H100s are known to reach.
    mfu = 6 * 7.1e9 * 64 * 4096 / (8 * 989e12 * rows["fsdp"]["step_seconds"])
    assert 0.33 < mfu < 0.5
    assert rows["deeper"]["step_seconds"] == pytest.approx(
        2 * rows["fsdp"]["step_seconds"], rel=0.03
    )
    assert rows["whole"]["peak_memory"] > 18 * 7.2e9


@pytest.mark.parametrize(
    ("cells", "knobs"),
    [
        ({"dp": 1, "pp": 11, "recompute": "Full"}, {"pp": 8, "recompute": "full"}),
        ({"dp": 8, "zero": 3, "fsdp_group": 16}, {"fsdp_group": 8}),
        ({"dp": 6, "tp": 2, "ep": 3}, {"ep": 2}),
        ({"dp": 16, "tp": 2, "ep": 32, "zero": 3, "fsdp_group": 4}, {"ep": 32, "fsdp_group": 4}),
        ({"tp": 16}, {"dp": 1}),
    ],
)
def test_an_odd_row_gets_the_nearest_recipe(scripts, cells, knobs):
    from published_runs import Run

    cells = {"layers": 8, "global_batch": 96, "nodes": 1} | cells
    recipe = Run({key: str(value) for key, value in cells.items()}).recipe
    assert {knob: getattr(recipe, knob) for knob in knobs} == knobs


def test_the_fit_finds_a_planted_efficiency(scripts, tmp_path):
    import fit
    from published_runs import read_runs

    sizes = [(32, 1), (16, 2), (8, 4), (24, 8)]
    layout = "bf16,h100-80gb,1,8,,8,3,1,0,1,1,,1,1,full,1,,,0,"
    lines = [f"r{n},s,g{n},{LLAMA.format(layers=n)},{size},{layout}" for n, size in sizes]
    (tmp_path / "runs.csv").write_text("\n".join([HEADER, *lines]))
    runs = read_runs(tmp_path / "runs.csv")
    time_fit = fit.TimeFit(runs)
    rows = [fit.PricedRun(run, time_fit.start) for run in runs]
    for row in rows:
        planted = row.seconds_under(time_fit.start | {"hopper.products": 0.4})
        row.run.cells["step_seconds"] = str(planted)
    constants = time_fit.to(rows)
    assert constants["hopper.products"] == pytest.approx(0.4, rel=0.08)
    assert all(abs(each.time_error) < 0.01 for each in fit.predictions(rows, constants))


def test_a_sweep_is_scored_by_ranks(scripts):
    from published_runs import Run
    from published_scores import Prediction, Sweep

    pairs = [(1.0, 11), (2.0, 10), (3.0, 12), (4.0, 13)]
    sweep = Sweep.of([Prediction(Run({"step_seconds": str(y)}), x, 0, 0, True) for x, y in pairs])
    assert sweep == pytest.approx((0.8, 0.1))
