"""The GPT example, which itself fails if a loss strays from the single-device one."""

import contextlib
import io
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest

from tests.torch.ranks import call

pytest.importorskip("torch")

EXAMPLE = Path(__file__).parents[2] / "examples" / "train_gpt_torch.py"


def run_example(*arguments):
    with (
        mock.patch.object(sys, "argv", ["example", "--compare", *map(str, arguments)]),
        mock.patch("torch.distributed.destroy_process_group"),
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        runpy.run_path(str(EXAMPLE), run_name="__main__")
    return [line.split() for line in printed.getvalue().splitlines()]


def test_it_learns_as_one_device_does_and_resumes_on_fewer_ranks(tmp_path):
    rows = call(4, run_example, "--steps", 6, "--checkpoint", tmp_path)[0]
    rows += call(2, run_example, "--steps", 10, "--checkpoint", tmp_path)[0]
    assert [int(row[1]) for row in rows] == list(range(1, 11))
    losses, alone = ([float(row[column]) for row in rows] for column in (3, 6))
    assert losses == pytest.approx(alone, abs=1e-3) and losses[-1] < 0.8 * losses[0]
