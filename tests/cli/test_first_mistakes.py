"""What people try before they have read the docs."""

from pathlib import Path

import pytest

import parcomp
from tests.commands import call


@pytest.mark.parametrize(
    "flags, code, words",
    [
        ("--micro-batch-size 2", 2, "number of micro-batches in a step, not their size"),
        ("--cluster H100x8", 1, "h100:1x8"),
        ("--devices many", 1, "devices must be"),
        ("--batch many", 2, "whole number"),
    ],
)
def test_a_wrong_flag_gets_its_fix_and_its_exit_code(flags, code, words):
    done = call(f"parcomp plan net.mlir {flags}")
    assert words in done.error and done.code == code


def test_a_folder_needs_a_config():
    Path("model").mkdir()
    assert "directory without a config.json" in call("parcomp plan model").error


@pytest.mark.parametrize("flag", ["device-memory-capacity 1GiB", "beta 400"])
def test_the_time_model_names_the_options_that_it_ignores(flag):
    done = call(f"parcomp plan net.mlir --cluster h100:1x2 --{flag}")
    assert done.code == 0 and f"ignores {flag.split()[0].replace('-', '_')};" in done.err
    assert not call(f"parcomp plan net.mlir --{flag}").err


@pytest.mark.parametrize(
    "mistake, words",
    [
        (lambda: parcomp.parallelize("net.mlir"), "not a str; get one from parcomp.load"),
        (lambda: parcomp.load({"model_type": "llama"}), "not a dict; write a config to a file"),
        (lambda: parcomp.Options(micro_batch_size=2), "not their size"),
    ],
)
def test_python_says_what_it_takes(mistake, words):
    with pytest.raises(parcomp.ParcompError, match=words):
        mistake()
