"""What the commands say when nothing fits."""

import json
from pathlib import Path

import pytest

import parcomp
from parcomp.cli import refusal
from tests.commands import MLP, call
from tests.report.test_summary import layers

TINY_LLAMA = Path(MLP).with_name("tiny_llama.json")
TIGHT = f"{MLP} --optimizer adam --memory-limit 8MiB"


def followed(command):
    """The flags that the refusal suggests, each of which is tried."""
    done = call(f"parcomp plan {command} --json")
    assert done.code == 1
    suggested = [each["flags"].partition(" (")[0] for each in json.loads(done.out)["would_fit"]]
    for flags in suggested:
        assert call(f"parcomp plan {command} {flags} --json").json["fits"], flags
    return {flags.split()[0] for flags in suggested}


@pytest.mark.parametrize("machine", ["--devices 4", "--cluster h100:1x4"])
def test_every_output_explains(machine, tmp_path):
    files = f"--report {tmp_path}/plan.html -o {tmp_path}/plan.json"
    text, as_json = (call(f"parcomp plan {TIGHT} {machine} {more}") for more in (files, "--json"))
    assert text.code == as_json.code == 1
    assert text.err.count("\n") == 1 and "no plan fits in 8 MiB" in text.err
    assert not (tmp_path / "plan.json").exists()
    for output in (text.out, (tmp_path / "plan.html").read_text()):
        assert "768x768 f32" in output and "mlp.mlir:9:3" in output and "What would fit" in output
    answer, usual = json.loads(as_json.out), call(f"parcomp plan {MLP} {machine} --json").json
    assert answer["fits"] is False and usual["fits"] is True and set(usual) < set(answer)
    assert sum(answer["memory_by_kind"].values()) == answer["peak_memory"]
    assert f"({answer['peak_memory']} bytes)" in as_json.err
    assert answer["largest_tensors"][0]["shape"] == [768, 768]


def test_other_commands_put_the_advice_in_the_error():
    assert "it should fit with --memory-limit " in call(f"parcomp verify {TIGHT} --devices 4").error


def test_checked_advice_fits():
    assert followed(f"{TIGHT} --devices 4") >= {"--memory-limit", "--devices", "--optimizer"}
    assert "--mode" in followed(f"{MLP} --cluster a100:4 --mode data-parallel --memory-limit 4MiB")


def test_a_model_that_ignores_the_limit_is_no_remedy():
    assert followed(f"{MLP} --devices 2 --train --device-memory-capacity 100") == {
        "--device-memory-capacity"
    }


@pytest.fixture
def estimates_only(monkeypatch):
    """As for a model too large to plan again."""
    monkeypatch.setattr(refusal, "_NODES_TO_CHECK", 0)


def test_estimated_advice_fits(estimates_only, tmp_path):
    (tmp_path / "net.mlir").write_text(parcomp.to_text(layers(8, rows=64)))
    job = f"{tmp_path}/net.mlir --cluster a100:1x2 --train --micro-batches 1 --recompute none"
    assert followed(f"{job} --memory-limit 1MiB") >= {"--micro-batches", "--cluster"}


def test_estimated_sizes_of_a_config_fit(estimates_only):
    pytest.importorskip("transformers")
    job = f"{TINY_LLAMA} --batch 16 --seq 256 --cluster a100:1x2 --micro-batches 1 --recompute none"
    assert followed(f"{job} --memory-limit 8MiB") >= {"--seq", "--batch"}


def test_nothing_is_suggested_without_grounds():
    done = call(
        f"parcomp plan {MLP} --cluster h100:1x1 --optimizer adam --memory-limit 1KiB --json"
    )
    assert [each["flags"].split()[0] for each in json.loads(done.out)["would_fit"]] == [
        "--memory-limit"
    ]


def test_the_error_names_the_tensors_that_lead_the_table():
    Path("deep.mlir").write_text(parcomp.to_text(layers(12, rows=2)))
    done = call("parcomp plan deep.mlir --cluster h100:1x2 --train --memory-limit 20KiB")
    first = done.out.partition("largest at the peak")[2].splitlines()[1].split("  ")[0]
    assert "net.*." in first and f"{first} (" in done.err and "$" not in done.err


@pytest.mark.parametrize(
    "options, words",
    [
        ({}, "; raise the memory limit"),
        ({"micro_batches": 4}, "may fit without micro_batches=4;"),
        ({"micro_batches": 1, "recompute": "none"}, 'without micro_batches=1 and recompute="none"'),
    ],
)
def test_python_is_told_the_users_names_and_what_it_turned_off(options, words):
    with pytest.raises(parcomp.ParcompError) as raised:
        parcomp.parallelize(layers(), cluster="h100:2", train=True, memory_limit=20000, **options)
    message = raised.value.message
    tensors = message.partition("at the peak are")[2].partition(";")[0]
    assert words in message and "net.*.fc." in tensors
    assert "$" not in tensors and "micro_batches" not in tensors
