"""benchmarks/reference_cases.py on cases that nobody wrote down."""

import json
import math
import random
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from tests.reference.random_cases import random_case
from tests.reference.slow_model import Model

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "reference_cases.py"
outcome = runpy.run_path(str(SCRIPT))["outcome"]


@pytest.mark.filterwarnings("ignore::parcomp.errors.ParcompWarning")
@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.integers(0, 10**9))
@example(21).via("a pooled batch of one, whose channels were split")
def test_plans_costs_and_fusion_equal_brute_force(seed):
    case = random_case(random.Random(seed))
    model = Model(case)
    assume(math.prod(len(model.candidates(op)) for op in case["ops"]) < 2000)
    assume(optima := model.optima())
    assert outcome(case) in optima


SAMPLE = {
    "mode": "semi_auto",
    "devices": 4,
    "rank": 3,
    "options": {"gradients_mean": True},
    "inputs": [
        {"name": "x", "shape": [8, 4], "dtype": "float32", "role": "batch"},
        {"name": "w", "shape": [4, 2], "dtype": "float32", "role": "parameter", "trainable": True},
    ],
    "ops": [
        {"name": "fc", "kind": "matmul", "operands": ["x", "w"], "strategy": [[2, 2], [2, 1]]}
        | {"shape": [8, 2], "dtype": "float32"}
    ],
    "outputs": ["fc"],
    "loss": "outputs",
    "expect": {
        "slices": {"w": [2, 2]},
        "collectives": [{"kind": "all_reduce", "after": "fc", "group": [2, 3]}],
    },
}


def run(*arguments):
    command = [sys.executable, SCRIPT, *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_json_needs_no_answers(tmp_path):
    (path := tmp_path / "case.json").write_text(json.dumps(SAMPLE | {"expect": 0, "derived": 0}))
    assert json.loads(run(path, "--json").stdout) == outcome(SAMPLE)


def test_a_folder_is_compared_and_each_fault_is_named(tmp_path):
    cases = {
        "good": SAMPLE,
        "cost": SAMPLE | {"derived": {"cost": 1.0}},
        "fusion": SAMPLE | {"expect": {"fusion": {"w": 1}}},
        "group": SAMPLE | {"rank": 0},
        "malformed": SAMPLE | {"outputs": ["missing"]},
    }
    for name, case in cases.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(case))
    done = run(tmp_path)
    assert (done.returncode, done.stderr) == (1, "")
    for text in ("derived cost", "fusion w", "no collective", "not a valid case", "1 of 5 cases"):
        assert text in done.stdout
