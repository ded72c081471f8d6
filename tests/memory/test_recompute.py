"""Recomputation, and the search that trades it against micro-batches and sharding."""

import itertools
import json
from functools import cache

import numpy as np
import pytest

import parcomp
from benchmarks.networks import Transformer
from parcomp.analysis.graph import Graph
from parcomp.cost.prices import Prices
from parcomp.cost.step import StepCostModel
from parcomp.ir.function import Function
from parcomp.ir.memory_record import Rewrites
from parcomp.passes.memory.recompute import find_activations
from parcomp.search.recompute import RecomputeSearch
from tests.search.test_timed import simulated_peak, slow

DEEP = Transformer(4, 32, 4, 128, 16, 32, gated=True, dtype="f32")
WORDY = Transformer(1, 16, 2, 32, 2048, 32, dtype="f32")


@cache
def planned(network=DEEP, **options):
    return parcomp.parallelize(network.build(16), cluster=slow(2), optimizer="adam", **options)


def rewrites(program):
    return Rewrites.of(program.plan._graph.function)


def test_full_keeps_only_what_passes_between_layers():
    graph = planned(recompute="full").plan._graph
    replays = [node for node in graph.computed if graph.op(node).attribute("replays")]
    kept = {
        operand
        for node in replays
        for operand in graph.operands[node]
        if graph.phases[operand] == "forward" and graph.operands[operand]
    }
    assert [graph.spec(node).size for node in kept] == [16 * 32 * 32] * 3
    assert planned(recompute="full").plan.peak_memory < 0.5 * planned().plan.peak_memory
    assert planned(recompute="full").verify().ok


def test_nothing_is_rewritten_where_memory_is_ample():
    assert rewrites(planned()) == Rewrites(1, 1, "auto", ())


@pytest.mark.parametrize("slack", [1.0, 1.4])
def test_searched_replays_are_cheaper_than_whole_layers_at_equal_memory(slack):
    full = planned(recompute="full")
    limit = int(full.plan.peak_memory * slack)
    searched = planned(micro_batches=1, memory_limit=limit)
    assert simulated_peak(searched) == searched.plan.peak_memory <= limit
    assert searched.plan.step_seconds <= full.plan.step_seconds * (1 if slack == 1 else 0.95)
    assert searched.verify().ok


@pytest.mark.parametrize("share", [0.6, 0.25])
def test_auto_is_no_slower_than_any_setting_that_fits(share):
    limit = int(planned().plan.peak_memory * share)
    auto = planned(memory_limit=limit)
    assert auto.plan.peak_memory <= limit and auto.verify().ok
    for count, recompute in itertools.product((1, 4, 8), ("none", "full")):
        plan = planned(micro_batches=count, recompute=recompute).plan
        assert plan.peak_memory > limit or auto.plan.step_seconds <= 1.02 * plan.step_seconds


def test_none_and_one_micro_batch_are_kept_even_if_nothing_then_fits():
    limit = planned().plan.peak_memory // 3
    assert not rewrites(planned(recompute="none", memory_limit=limit)).recomputed
    with pytest.raises(parcomp.ParcompError, match="no plan"):
        planned(recompute="none", micro_batches=1, memory_limit=limit)


def test_a_large_vocabulary_runs_in_parts_when_memory_is_short():
    whole = planned(WORDY)
    parted = planned(WORDY, micro_batches=1, memory_limit=whole.plan.peak_memory // 3)
    assert rewrites(whole).loss_parts == 1 < rewrites(parted).loss_parts
    assert parted.verify().ok


@pytest.mark.parametrize(
    ("network", "options"),
    [(DEEP, {"micro_batches": 3, "recompute": "full"}), (DEEP, {"micro_batches": 2}), (WORDY, {})],
)
def test_a_plan_file_keeps_the_rewrites(tmp_path, network, options):
    limit = planned(network).plan.peak_memory * 2 // 5
    first = planned(network, memory_limit=limit, **options)
    first.plan.save(path := tmp_path / "plan.json")
    again = parcomp.parallelize(network.build(16), optimizer="adam", plan=path)
    assert (again.plan.rows.memory_limit, again.plan.peak_memory) == (limit, first.plan.peak_memory)
    assert json.loads(path.read_text())["micro_batches"] == again.plan.micro_batches
    assert rewrites(again) == rewrites(first) != Rewrites(1, 1, "auto", ())
    assert again.plan.strategies == first.plan.strategies
    with pytest.raises(parcomp.ParcompError, match=r"made with micro_batches \d+, not 5"):
        parcomp.parallelize(network.build(16), optimizer="adam", plan=path, micro_batches=5)


def test_the_solver_finds_the_cheapest_replays_that_fit():
    """Against all sets of kept values, each with the replays that follow from it."""
    network = Transformer(1, 8, 2, 32, 64, 4, dtype="f32")
    manager = parcomp.PassManager("autodiff,apply-optimizer", optimizer="sgd", devices=1)
    graph = Graph(Function(manager.run(network.build(4)).lowered))
    model = StepCostModel(graph, Prices(slow(1)), graph.placements)
    found = find_activations(graph)
    activations = [each for each in found if each.idle == found[-1].idle][-11:]
    search, nodes = RecomputeSearch(model, activations), [each.node for each in activations]
    held = model.memory.least_profile(1)
    start, end = activations[0].idle
    options = []
    for flags in itertools.product((False, True), repeat=len(nodes)):
        kept = set(itertools.compress(nodes, flags))
        wanted = {each.node for each in activations if each.is_needed}
        for node in reversed(nodes):
            if node in wanted - kept:
                wanted.update(graph.operands[node])
        change = sum(
            each.kept_bytes * ((each.node in kept) - each.is_needed) for each in activations
        )
        peak = max(held[:start].max(), held[end:].max(), held[start:end].max() + change)
        seconds = sum(search._seconds[i] for i, n in enumerate(nodes) if n in wanted - kept)
        options.append((peak, seconds))
    limits = sorted({peak for peak, _ in options if peak <= search.nothing().peak})
    assert len(limits) > 3
    for limit in limits:
        best = min(seconds for peak, seconds in options if peak <= limit)
        chosen = search.within(limit)
        assert chosen.peak <= limit and chosen.seconds == pytest.approx(best, rel=0.011, abs=1e-10)


@pytest.mark.parametrize("donate", [True, False])
@pytest.mark.parametrize("name", ["masked_mean", "scan"])
def test_an_imported_step_is_recomputed(name, donate):
    pytest.importorskip("jax")
    from tests.memory.steps import assert_right, imported

    module, expected = imported(name, donate)
    plain, full = (
        parcomp.parallelize(module, cluster=slow(1), recompute=setting)
        for setting in ("none", "full")
    )
    assert rewrites(full).recomputed
    assert full.plan.step_seconds > plain.plan.step_seconds
    assert_right(full, expected)


def test_a_maximum_is_replayed_with_the_value_that_it_is_compared_with():
    """The replay is split along the summed dim, so it rounds differently."""
    b = parcomp.Builder()
    x, w = b.input(parcomp.Spec((8, 64), "f32")), b.input(parcomp.Spec((64, 16), "f32"))
    scores = b.matmul(x, w, name="scores", recompute=True)
    loss = b.reduce_sum(b.reduce_max(scores, axes=(1,)), axes=(0,))
    module = parcomp.build(b, [parcomp.Argument("x"), parcomp.Argument("w", "parameter")], [loss])
    step = parcomp.PassManager("autodiff,recompute", objectives=parcomp.Objective()).run(module)
    pins = {"scores": [[1, 1], [1, 1]], "scores$replay": [[1, 4], [4, 1]]}
    program = parcomp.parallelize(step.lowered, cluster=slow(4), pins=pins)
    xs, ws = (np.random.default_rng(0).standard_normal(s, np.float32) for s in ((8, 64), (64, 16)))
    np.testing.assert_allclose(
        program.run([xs, ws])[1], xs.T @ np.eye(16)[(xs @ ws).argmax(1)], atol=1e-5
    )
