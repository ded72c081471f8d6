"""`parcomp solve`."""

import json
import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from parcomp.solver import FORBIDDEN, Problem
from parcomp.solver.iopddl import write_problem
from tests.solver.reference import random_case

SAMPLE = Path(__file__).with_name("sample.json")
COMMAND = [Path(sys.executable).with_name("parcomp"), "solve"]


def run(*arguments):
    return subprocess.run([*COMMAND, *arguments], capture_output=True, text=True)


def test_json():
    result = run(SAMPLE, "--time-limit", "60", "--json")
    report = json.loads(result.stdout)
    assert report.pop("seconds") > 0
    assert report == {
        "solution": [1, 0, 0],
        "cost": 61,
        "lower_bound": 61,
        "optimal": True,
        "peak_memory": 8,
    }
    assert (result.returncode, result.stderr) == (0, "")


def test_plan_is_the_last_line():
    summary, plan = run(SAMPLE).stdout.splitlines()
    assert summary.startswith("cost 61 (optimal), peak memory 8 of 10")
    assert plan == "[1, 0, 0]"


def test_infeasible_instance(tmp_path):
    path = tmp_path / "tight.json"
    path.write_text(SAMPLE.read_text().replace('limit": 10', 'limit": 2'))
    result = run(path)
    assert result.returncode != 0
    assert result.stderr.startswith(f"{path}: error: no plan fits: at time 1")


def test_forbidden_plan_comes_with_a_warning(tmp_path):
    write_problem(Problem.build([[FORBIDDEN]], [], []), tmp_path / "in.json", "ruinous")
    assert "there is no plan below" in run(tmp_path / "in.json").stderr


@pytest.mark.parametrize("value", ["-1", "nan", "soon"])
def test_bad_time_limit(value):
    result = run(SAMPLE, "--time-limit", value)
    assert result.returncode != 0
    assert "use a number that is 0 or more" in result.stderr


def test_terminal_shows_progress_and_ctrl_c_gives_the_best_plan(tmp_path):
    case = random_case(0, 150, 5, 900, room=0.2)
    write_problem(case.problem(), tmp_path / "wide.json", "wide")
    screen, terminal = pty.openpty()
    with subprocess.Popen(
        [*COMMAND, tmp_path / "wide.json", "--time-limit", "120", "--json"],
        stdout=subprocess.PIPE,
        stderr=terminal,
        # A test runner in the background hands down an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        os.close(terminal)
        shown = b""
        while shown.count(b"lower bound") < 3:
            shown += os.read(screen, 4096)
        process.send_signal(signal.SIGINT)
        report = json.loads(process.communicate()[0])
    os.close(screen)
    assert process.returncode == 0
    assert case.fits(report["solution"])
    assert report["lower_bound"] < report["cost"] == case.cost(report["solution"])
