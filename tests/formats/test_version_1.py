"""Files of version 1 must read for ever, so the samples are never written again."""

from pathlib import Path

import numpy as np
import pytest

import parcomp

SAMPLES = Path(__file__).with_name("v1")
RNG = np.random.default_rng(0)
X, W, SCALE = (RNG.standard_normal(shape, np.float32) for shape in [(6, 8), (12, 8), (12,)])
LOSS = pytest.approx(np.maximum(X @ W.T * SCALE, 0.5).mean(), rel=1e-5)


def test_single_device_ir():
    program = parcomp.parallelize(parcomp.load(SAMPLES / "model.mlir"))
    assert program.devices == 4 and program.plan.slices["scale"] == (6,)
    assert program.plan.strategies["fc"] == [[1, 2], [2, 2]]
    assert program.run([X, W, SCALE])[0] == LOSS


def test_lowered_ir():
    program = parcomp.PassManager("verify-lowered").run(parcomp.load(SAMPLES / "lowered.mlir"))
    loss, stepped = program.run([X, W, SCALE])
    gradient = ((X @ W.T * SCALE > 0.5) * SCALE / 72).T @ X
    assert loss == LOSS
    np.testing.assert_allclose(stepped, W - 0.01 * gradient, atol=1e-6)


def test_plan():
    module = parcomp.load(SAMPLES / "model.mlir")
    program = parcomp.parallelize(module, plan=SAMPLES / "plan.json")
    assert program.plan.strategies["scaled by/column"] == [[2, 2], [2]]
    assert program.run([X, W, SCALE])[0] == LOSS


def test_cluster():
    cluster = parcomp.Options(cluster=SAMPLES / "cluster.toml").cluster
    assert (cluster.name, cluster.devices, cluster.memory) == ("two pairs", 4, 16 << 30)
    assert (cluster.memory_bandwidth, cluster.launch, cluster.overlap) == (6e11, 5e-6, 0.5)
    assert (cluster.rate("bf16"), cluster.rate("f64")) == (8e13, 1e13)
    assert cluster.links == (("board", 2, 1e11, 1e-6), ("network", 2, 1e10, 3e-6))
