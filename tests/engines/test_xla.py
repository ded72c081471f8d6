"""Whole programs on XLA, and the text that it is given."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import parcomp
from parcomp.engines import xla
from parcomp.sharding.layout import Axis
from tests.engines.test_xla_ops import Batch

MLP = Path(__file__).parents[2] / "examples" / "mlp.mlir"


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"random_plan": 0},
        {"random_plan": 1, "devices": 6, "optimizer": "adam"},
        {"devices": 12},
    ],
)
def test_a_training_step_agrees_with_one_device(options):
    verdict = parcomp.parallelize(parcomp.load(MLP), train=True, **options).verify(engine="xla")
    assert verdict.ok, verdict.message


def regathering():
    batch, over = Batch(4), (Axis(4, 1),)
    b, w, x = batch.b, *(batch.input(*np.ones((4, n, 16), np.float32)) for n in (4, 8))
    y = b.matmul(x, b.dist_all_gather(w, over=over, dim=0))
    g = b.mul(y, y, phase="backward")
    again = b.dist_all_gather(w, over=over, dim=0, phase="backward")
    return batch.module([b.dist_slice(b.matmul(g, again, phase="backward"), over=over, dim=0)])


def test_main_is_the_program_of_one_replica():
    text = xla.emit(regathering())
    assert (
        "public @main(%arg0: tensor<4x16xf32>, %arg1: tensor<8x16xf32>) -> tensor<2x16xf32>" in text
    )
    assert "mhlo.num_replicas = 4" in text and "stablehlo.replica_id" in text
    assert not re.search("sdy|channel_handle|partition_id", text)


def test_a_gather_for_the_backward_pass_is_not_merged_with_the_forward_one():
    (compiled,) = xla.Executable(regathering())._loaded.hlo_modules()
    assert compiled.to_string().count(" all-gather(") == 2


def test_too_many_virtual_devices_are_refused():
    batch = Batch(4096)
    with pytest.raises(parcomp.ParcompError, match="use fewer devices or the numpy engine"):
        xla.run(batch.module([batch.b.scalar(1, "f32")]), [])


@pytest.mark.parametrize("module", ["parcomp.jax", "parcomp.engines.xla"])
def test_a_missing_jax_names_its_extra(module):
    code = f"import sys; sys.modules['jax'] = None; import {module}"
    failure = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert 'pip install ".[jax]"' in failure.stderr
