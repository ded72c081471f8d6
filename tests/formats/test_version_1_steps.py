"""Training plans and programs that release 1 stored.

A plan names and hashes the ops that the importers and autodiff made then, so these tests fail if
there is no longer a way to that very graph.
"""

import json
from pathlib import Path

import numpy as np
import pytest

import parcomp
from tests.formats import models

SAMPLES = Path(__file__).with_name("v1")


def assert_follows(program, name):
    stored = json.loads((SAMPLES / name).read_text())["strategies"]
    assert {op: program.plan.strategies[op] for op in stored} == stored


@pytest.mark.parametrize("source", ["traced", "stored"])
@pytest.mark.parametrize("name", ["block-plan", "block-random-plan", "block-classic-plan"])
def test_training_plan_of_a_traced_model(source, name):
    module = models.traced_block() if source == "traced" else parcomp.load(SAMPLES / "block.mlir")
    clipping = {} if "classic" in name else {"clip_norm": 1.0}
    program = parcomp.parallelize(
        module, plan=SAMPLES / f"{name}.json", optimizer="adam", **clipping
    )
    assert_follows(program, f"{name}.json")
    assert program.verify().ok


@pytest.mark.parametrize("engine", ["numpy", "xla", "torch"])
def test_lowered_training_step(engine):
    tokens = np.random.default_rng(0).integers(0, models.VOCABULARY, (2, 8, 6), np.int32)
    stored = parcomp.PassManager("verify-lowered").run(parcomp.load(SAMPLES / "block-lowered.mlir"))
    single = parcomp.parallelize(models.traced_block(), devices=1, optimizer="sgd")
    for result, wanted in zip(stored.run(tokens, engine), single.run(tokens), strict=True):
        np.testing.assert_allclose(result, wanted, atol=1e-5)


@pytest.mark.parametrize("source", ["step", "traced"])
@pytest.mark.parametrize("name", ["jax", "scan"])
def test_plan_of_an_imported_jax_step(name, source):
    jax = pytest.importorskip("jax")
    step, arguments = models.jax_step(scanned=name == "scan")
    if source == "step":
        module = parcomp.load(SAMPLES / f"{name}-step.mlir")
    else:
        module = parcomp.from_jax(step, *arguments, donate_argnums=0)
    program = parcomp.parallelize(module, plan=SAMPLES / f"{name}-{source}-plan.json")
    assert_follows(program, f"{name}-{source}-plan.json")
    expected = jax.tree.leaves(jax.jit(step)(*arguments))
    for result, wanted in zip(program.run(jax.tree.leaves(arguments)), expected, strict=True):
        np.testing.assert_allclose(result, wanted, atol=1e-5)


def test_training_plan_of_a_torch_model():
    pytest.importorskip("torch")
    model, x = models.torch_model()
    module = parcomp.from_torch(model, x)
    program = parcomp.parallelize(module, plan=SAMPLES / "torch-plan.json", optimizer="sgd")
    assert_follows(program, "torch-plan.json")
    loss, *stepped = program.run([x.numpy()])
    expected = model(x)
    expected.backward()
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    for result, parameter in zip(stepped, model.parameters(), strict=True):
        np.testing.assert_allclose(result, (parameter - 0.01 * parameter.grad).detach(), atol=1e-6)


def test_plan_of_a_ragged_product_that_was_dense():
    pytest.importorskip("jax")
    step, arguments = models.ragged_step()
    program = parcomp.parallelize(
        parcomp.from_jax(step, *arguments), plan=SAMPLES / "ragged-plan.json"
    )
    assert_follows(program, "ragged-plan.json")
    for result, wanted in zip(program.run(arguments), step(*arguments), strict=True):
        np.testing.assert_allclose(result, wanted, atol=1e-6)


def test_plan_of_an_expert_layer_that_was_dense():
    pytest.importorskip("transformers")
    model, x = models.mixtral_block()
    module = parcomp.from_torch(model, x)
    program = parcomp.parallelize(module, plan=SAMPLES / "mixtral-plan.json", optimizer="sgd")
    assert_follows(program, "mixtral-plan.json")
    assert program.run([x.float().numpy()])[0] == pytest.approx(model(x).item(), rel=0.02)


def test_a_plan_of_version_1_is_saved_as_one_and_a_new_plan_as_version_2(tmp_path):
    step, path = {"optimizer": "adam", "clip_norm": 1.0}, tmp_path / "plan.json"
    for version, choice in ((1, {"plan": SAMPLES / "block-plan.json"}), (2, {"random_plan": 0})):
        saved = parcomp.parallelize(models.traced_block(), cost_model="time", **choice, **step).plan
        saved.save(path)
        assert json.loads(path.read_text())["version"] == version
        loaded = parcomp.parallelize(models.traced_block(), plan=path, **step).plan
        assert loaded.strategies == saved.strategies
