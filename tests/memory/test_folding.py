"""A search on a folded step against the same plans, priced and lowered with all their layers."""

from random import Random

import numpy as np
import pytest

import parcomp
from parcomp.analysis.equal_layers import equal_layers
from parcomp.analysis.graph import Graph
from parcomp.ir.function import Function
from parcomp.passes.folding import stage_search
from parcomp.passes.folding.fold import MIDDLE, Fold
from parcomp.passes.folding.forecast import Forecast
from parcomp.passes.folding.planner import FoldedPlanner
from parcomp.passes.planning import pricing
from parcomp.passes.recipes.baselines import Baselines
from tests.search.test_timed import slow

ROWS = 16


@pytest.fixture
def placed(monkeypatch):
    """Folds small steps too. It lists the estimates of each plan that is unfolded: the folded
    seconds and peak, and then the seconds of all layers and their peak once lowered."""
    monkeypatch.setattr(stage_search, "_needs_many_trials", lambda *_: True)
    place, found = FoldedPlanner._place, []

    def noting(self, plan, always_measure=False):
        peak = place(self, plan, always_measure=True)
        found.append((self.step_seconds(plan), plan.peak_bytes, self.outcome(plan).cost, peak))
        return peak

    monkeypatch.setattr(FoldedPlanner, "_place", noting)
    return found


def residual_network(hidden_sizes, width=32, seed=0, centred=False):
    """One layer for each hidden size. The seed draws what all layers have beside two products."""
    rng = Random(seed)
    has_bias, has_norm, has_gate = (rng.random() < 0.5 for _ in range(3))
    b = parcomp.Builder()
    arguments = [parcomp.Argument("x", "data", batch_dim=0)]
    x = b.input(parcomp.Spec((ROWS, 8, 12), "f32"))

    def weight(*shape):
        name = f"w{len(arguments)}"
        arguments.append(parcomp.Argument(name, "parameter", "normal(0.0, 0.1)"))
        return b.input(parcomp.Spec(shape, "f32"))

    x = b.matmul(x, weight(12, width))
    for hidden in hidden_sizes:
        normed = b.rms_norm(x, axes=(2,)) if has_norm else x
        if centred:
            normed = b.sub(normed, b.reduce_mean(normed, axes=(0,)))
        inner = b.tanh(b.matmul(normed, weight(width, hidden)))
        if has_gate:
            inner = b.mul(inner, b.matmul(normed, weight(width, hidden)))
        update = b.matmul(inner, weight(hidden, width))
        x = b.add(x, b.add(update, weight(width)) if has_bias else update)
    out = b.matmul(x, weight(width, 20))
    return parcomp.build(b, arguments, [b.reduce_mean(b.mul(out, out), axes=(0, 1, 2))])


def layers_of(module, **options):
    options = {"cluster": slow(2), "optimizer": "adam", "stop_after": "infer-batch"} | options
    return equal_layers(Graph(Function(parcomp.parallelize(module, **options).lowered)))


@pytest.mark.parametrize("seed", range(4))
def test_every_equal_layer_is_found_with_its_weights_and_their_state(seed):
    module = residual_network([128] * 9, seed=seed)
    layers, weights = layers_of(module, clip_norm=1.0), len(Function(module).arguments) - 3
    assert len(layers) == 9
    first_op = 1 + 3 * (weights + 2) + 1
    assert sum(node < first_op for layer in layers for node in layer) == 3 * weights


def test_only_the_longest_run_of_equal_layers_counts():
    assert len(layers_of(residual_network([128] * 3 + [96] * 5 + [128] * 2))) == 5
    assert len(layers_of(residual_network(range(96, 176, 8)))) == 1


def test_a_pin_sets_its_layer_apart():
    assert len(layers_of(residual_network([128] * 9, seed=5), pins={"w6": (2, 1)})) in (5, 6)


def test_unequal_layers_are_searched_whole(placed):
    parcomp.parallelize(residual_network(range(96, 176, 8)), cluster=slow(2), train=True)
    assert not placed


@pytest.mark.parametrize(("micro_batches", "folds"), [(1, True), (2, False)])
def test_layers_that_each_need_the_whole_batch_fold_only_without_loops(micro_batches, folds):
    module = residual_network([128] * 8, centred=True)
    options = {"cluster": slow(2), "train": True, "stop_after": "infer-batch"}
    folded = Fold.of(Function(parcomp.parallelize(module, **options).lowered))
    assert stage_search.hides_loops(folded, parcomp.Options(micro_batches=micro_batches)) != folds


@pytest.mark.parametrize("seed", range(6))
def test_a_folded_plan_costs_what_it_does_with_all_layers(seed, placed):
    rng = Random(seed)
    module = residual_network([rng.choice([96, 128])] * rng.randint(8, 14), seed=seed)
    parcomp.parallelize(
        module,
        cluster=slow(2, 2),
        optimizer=rng.choice(["sgd", "adam"]),
        clip_norm=rng.choice([None, 1.0]),
        micro_batches=(1, 2)[seed % 2],
        recompute=("none", "full", "auto")[seed % 3],
    )
    ((folded_seconds, folded_peak, seconds, peak),) = placed
    assert folded_seconds == pytest.approx(seconds, rel=0.03)
    assert folded_peak == pytest.approx(peak, rel=0.03)


@pytest.mark.parametrize("schedule", ["1f1b", "interleaved", "zero-bubble"])
def test_a_folded_pipeline_costs_what_its_tasks_do(schedule, placed):
    options = {"stages": 2, "schedule": schedule, "micro_batches": 4, "optimizer": "adam"}
    parcomp.parallelize(residual_network([128] * 12), cluster=slow(2, 2), **options)
    assert placed  # The searched plan, and the best recipe if that promises more.
    for folded_seconds, folded_peak, seconds, peak in placed:
        assert folded_seconds == pytest.approx(seconds, rel=0.05)
        assert folded_peak == pytest.approx(peak, rel=0.25 if schedule == "zero-bubble" else 0.1)


def test_stages_are_chosen_where_the_traffic_of_weights_outweighs_the_work(placed):
    module, options = residual_network([128] * 8), {"train": True, "stages": "auto"}
    assert (
        parcomp.parallelize(module, cluster=slow(1, 2, bandwidth=3e7), **options).plan.stages == 2
    )
    assert (
        parcomp.parallelize(module, cluster=slow(1, 2, bandwidth=1e11), **options).plan.stages == 1
    )
    assert len(placed) == 2


def test_more_chunks_a_stage_verify_and_survive_a_plan_file(placed, tmp_path):
    module = residual_network([128] * 8, seed=1)
    options = {"cluster": slow(2), "optimizer": "sgd", "clip_norm": 0.1}
    program = parcomp.parallelize(
        module, **options, stages=2, schedule="interleaved", micro_batches=2
    )
    chunks = {task.chunk for task in program.plan.rows.pipeline.tasks.tasks}
    assert placed and len(chunks) > 4
    assert program.verify()
    program.plan.save(tmp_path / "plan.json")
    loaded = parcomp.parallelize(module, **options, plan=tmp_path / "plan.json").plan
    assert loaded.rows.pipeline.instructions == program.plan.rows.pipeline.instructions
    assert loaded.step_seconds == pytest.approx(program.plan.step_seconds)


def test_a_tight_limit_is_kept_and_a_refusal_names_one_that_works(placed):
    module = residual_network([128] * 8)
    options = {"cluster": slow(2), "optimizer": "sgd", "micro_batches": 1}
    with pytest.raises(parcomp.ParcompError, match="no plan fits") as refusal:
        parcomp.parallelize(module, **options, memory_limit=1000)
    limit = refusal.value.needed
    assert parcomp.parallelize(module, **options, memory_limit=limit).plan.peak_memory <= limit
    program = parcomp.parallelize(module, **options, memory_limit=limit * 5 // 4)
    assert placed and "recomputed" in program.plan.summary
    assert program.plan.peak_memory <= limit * 5 // 4
    assert program.verify()


def chain(layers, shares_weights=False):
    b = parcomp.Builder()
    arguments = [parcomp.Argument("x", "data", batch_dim=0)]
    x = b.input(parcomp.Spec((ROWS, 8, 12), "f32"))

    def weight(*shape):
        arguments.append(parcomp.Argument(f"w{len(arguments)}", "parameter", "normal(0.0, 0.1)"))
        return b.input(parcomp.Spec(shape, "f32"))

    x = b.matmul(x, weight(12, 32))
    for layer in range(layers):
        if not (shares_weights and layer):
            up, down = weight(32, 128), weight(128, 32)
        x = b.add(x, b.matmul(b.tanh(b.matmul(x, up)), down))
    out = b.matmul(x, weight(32, 20))
    return parcomp.build(b, arguments, [b.reduce_mean(b.mul(out, out), axes=(0, 1, 2))])


def test_a_pipeline_accepts_the_size_that_its_refusal_names(placed):
    options = {"cluster": slow(1, 2), "optimizer": "sgd", "stages": 2, "micro_batches": 2}
    with pytest.raises(parcomp.ParcompError, match="no plan fits") as refusal:
        parcomp.parallelize(chain(11), **options, memory_limit=1000)
    limit = refusal.value.needed
    assert parcomp.parallelize(chain(11), **options, memory_limit=limit).plan.peak_memory <= limit


def test_stages_are_tried_though_the_forecast_says_that_none_fits(placed):
    options = {"optimizer": "sgd", "stages": "auto", "micro_batches": 2, "memory_limit": 700_000}
    program = parcomp.parallelize(chain(11), cluster=slow(1, 2, bandwidth=1e6), **options)
    assert program.plan.stages == 2


def test_a_shape_that_is_slower_than_its_forecast_hides_no_other_schedule(placed, monkeypatch):
    forecast = Forecast.of

    def flattering(self, shape, unevenness=1):
        guess = forecast(self, shape, unevenness)
        return guess._replace(seconds=guess.seconds / (2 if shape.schedule == "1f1b" else 1))

    options = {"cluster": slow(1, 2), "optimizer": "sgd", "stages": 2, "micro_batches": 2}
    honest = parcomp.parallelize(chain(12), **options).plan.step_seconds
    monkeypatch.setattr(Forecast, "of", flattering)
    assert parcomp.parallelize(chain(12), **options).plan.step_seconds <= 1.05 * honest


def test_an_unusable_shape_is_passed_over_unless_stages_were_asked_for(placed, monkeypatch):
    def refuse(self, shape):
        raise parcomp.ParcompError("this shape is unusable")

    monkeypatch.setattr(stage_search.FoldedStageSearch, "_explore_shape", refuse)
    monkeypatch.setattr(Baselines, "faster_than", lambda *_: None)  # A recipe may have stages too.
    options = {"cluster": slow(1, 2, bandwidth=1e6), "optimizer": "sgd"}
    assert parcomp.parallelize(chain(8), **options, stages="auto").plan.stages == 1
    with pytest.raises(parcomp.ParcompError, match="unusable"):
        parcomp.parallelize(chain(8), **options, stages=2)


def test_shared_weights_get_as_fast_a_pipeline_as_without_folding(placed, monkeypatch):
    module = chain(16, shares_weights=True)
    options = {"cluster": slow(2, 2), "optimizer": "sgd", "stages": 2, "micro_batches": 4}
    folded = parcomp.parallelize(module, **options).plan.step_seconds
    monkeypatch.setattr(stage_search, "_needs_many_trials", lambda *_: False)
    assert placed and folded <= 1.05 * parcomp.parallelize(module, **options).plan.step_seconds


def test_an_op_that_adds_a_layer_to_a_total_has_a_counterpart_in_each_layer():
    options = {"cluster": slow(2), "optimizer": "sgd", "clip_norm": 1.0}
    step = parcomp.parallelize(chain(9), **options, stop_after="infer-batch").lowered
    fold = Fold.of(Function(step))
    inside = {node for layer in fold.layers for node in layer}
    joins = [x for x in fold.whole.computed if fold.stand_in(x) == MIDDLE and x not in inside]
    assert joins
    for join in joins:
        twin = fold.in_layer(join, 4)
        assert twin not in inside and set(fold.whole.operands[twin]) & set(fold.layers[4])


def test_a_jax_step_is_folded_though_its_layers_come_in_the_order_of_their_names(placed):
    jax = pytest.importorskip("jax")
    jnp, rng = jax.numpy, np.random.default_rng(0)

    def loss(params, x):
        for i in range(12):
            up, down, bias = params[f"layer{i}"]
            x = x + jnp.tanh(x @ up) @ down + bias
        return (x**2).mean()

    def step(params, x):
        value, grads = jax.value_and_grad(loss)(params, x)
        norm = jnp.sqrt(sum((grad**2).sum() for grad in jax.tree.leaves(grads)))
        return jax.tree.map(lambda p, g: p - g / (1 + norm), params, grads), value

    shapes = (16, 64), (64, 16), (16,)
    params = {f"layer{i}": [np.float32(rng.normal(size=s) / 9) for s in shapes] for i in range(12)}
    module = parcomp.from_jax(jax.jit(step, donate_argnums=0), params, np.ones((32, 16), "f"))
    program = parcomp.parallelize(module, cluster=slow(2))
    ((folded_seconds, folded_peak, seconds, peak),) = placed
    assert folded_seconds == pytest.approx(seconds, rel=0.03)
    assert folded_peak == pytest.approx(peak, rel=0.05)
    assert program.verify()


def test_passes_that_take_over_a_measured_lowering_give_the_same_program(monkeypatch):
    module, options = residual_network([128] * 2), {"cluster": slow(2), "optimizer": "sgd"}
    limit = parcomp.parallelize(module, **options).plan.peak_memory
    rehearse, rehearsed = pricing.rehearse, []
    monkeypatch.setattr(
        pricing, "rehearse", lambda x: rehearsed.append(rehearse(x)) or rehearsed[-1]
    )
    passes = {"memory_limit": limit, "micro_batches": 2, "stop_after": "insert-collectives"}
    taken = parcomp.parallelize(module, **options | passes).lowered
    assert Function(taken).func is rehearsed[-1].func
    monkeypatch.setattr("parcomp.passes.manager.take_rehearsed", lambda graph: [])
    assert str(parcomp.parallelize(module, **options | passes).lowered) == str(taken)
