"""Whole planned programs on four gloo ranks, and the emitted script under torchrun."""

import functools
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import parcomp
from parcomp.engines import torch as engine
from parcomp.engines.torch.ranks import LocalRanks
from parcomp.ir.function import Function
from tests.op_examples import EXAMPLES
from tests.torch.ranks import torchrun

torch = pytest.importorskip("torch")

MLP = Path(__file__).parents[2] / "examples" / "mlp.mlir"
ONE_OF_EACH_KIND = list({example.kind: example for example in reversed(EXAMPLES)}.values())


@pytest.fixture(scope="module")
def on_shared_ranks():
    with LocalRanks(4, preload=[engine.__name__]) as ranks, pytest.MonkeyPatch.context() as patch:
        patch.setattr(engine, "run", functools.partial(engine.run, ranks=ranks))
        yield


@pytest.mark.parametrize("example", ONE_OF_EACH_KIND, ids=repr)
def test_every_op_under_a_random_plan(on_shared_ranks, example):
    program = parcomp.parallelize(example.module(), devices=4, cost_model="time", random_plan=1)
    verdict = program.verify(example.inputs(), engine="torch")
    assert verdict.ok, verdict.message


@pytest.mark.parametrize("options", [{}, {"random_plan": 2}, {"cost_model": "time"}], ids=str)
def test_a_training_step(on_shared_ranks, options):
    program = parcomp.parallelize(parcomp.load(MLP), devices=4, optimizer="adam", **options)
    verdict = program.verify(engine="torch")
    assert verdict.ok, verdict.message


def test_the_emitted_script_trains_under_torchrun(tmp_path):
    program = parcomp.parallelize(parcomp.load(MLP), devices=2, optimizer="momentum", random_plan=0)
    script = tmp_path / "program.py"
    script.write_text(program.emit("torch"))
    function, rng = Function(program.lowered), np.random.default_rng(0)
    names = [argument.name for argument in function.arguments]
    arrays = [rng.normal(0, 0.1, s.shape).astype(np.float32) for s in function.input_specs]
    torch.save(dict(zip(names, map(torch.from_numpy, arrays))), tmp_path / "in.pt")

    torchrun(
        2, script, "--inputs", tmp_path / "in.pt", "--outputs", tmp_path / "out.pt", "--steps", 2
    )
    for _ in range(2):
        expected = program.run(arrays)
        for result, array in zip(function.results, expected):
            if result.updates is not None:
                arrays[result.updates] = array
    for found, wanted in zip(torch.load(tmp_path / "out.pt"), expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-6)

    alone = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert alone.returncode == 1 and "the program is for 2 ranks, not 1" in alone.stderr


WATCHER = """
import pathlib, runpy, sys

def gloo_threads():
    names = [path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm")]
    return sum("gloo_runloop" in name for name in names)

import torch.distributed as dist
destroy, counts = dist.destroy_process_group, []
dist.destroy_process_group = lambda: counts.extend([gloo_threads(), destroy(), gloo_threads()])
runpy.run_path(sys.argv.pop(1), run_name="__main__")
assert counts[0] > 0 and counts[-1] == 0, counts
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the threads from /proc")
@pytest.mark.parametrize("options", [{"random_plan": 0}, {"stages": 2}], ids=str)
def test_the_emitted_script_leaves_no_thread_to_abort_it_at_exit(tmp_path, options):
    program = parcomp.parallelize(parcomp.load(MLP), devices=4, optimizer="sgd", **options)
    (tmp_path / "program.py").write_text(program.emit("torch"))
    (tmp_path / "watcher.py").write_text(WATCHER)
    assert "step 1" in torchrun(4, tmp_path / "watcher.py", tmp_path / "program.py")
