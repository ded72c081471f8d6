import subprocess
import sysconfig
from pathlib import Path

import pytest

from parcomp.passes.builtin import PASSES

ROOT = Path(__file__).parents[1] / "lit_tests"
FOLDERS = sorted(path.name for path in ROOT.iterdir() if path.is_dir())


@pytest.mark.parametrize("folder", FOLDERS)
def test_lit(folder, tmp_path):
    lit = Path(sysconfig.get_path("scripts"), "lit")
    command = [lit, "--verbose", "--workers=1", f"--param=output={tmp_path}", ROOT / folder]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_every_pass_has_a_folder():
    assert {path.parent.name for path in ROOT.glob("passes/*/*.mlir")} == set(PASSES)
