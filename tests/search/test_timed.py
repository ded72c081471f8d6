import json
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import parcomp
from benchmarks import search_quality
from benchmarks.networks import Transformer, WideResNet
from parcomp import Argument, Cluster, ParcompError, Spec
from parcomp.analysis.graph import Graph
from parcomp.cost.cluster import Link
from parcomp.cost.prices import Prices
from parcomp.cost.step import StepCostModel
from parcomp.engines.simulator import Simulator
from parcomp.ir.function import Function
from parcomp.report.text import plan_text
from parcomp.search.outcome import OutOfMemory
from parcomp.sharding.layout import Axis, is_strided
from parcomp.sharding.shards import cut
from tests.commands import SMALL

GPT = Transformer(1, 32, 4, 64, 51, 8, dtype="f32")
LLAMA = Transformer(1, 32, 4, 64, 48, 8, gated=True, key_heads=2, dtype="f32")
MIXTURE = Transformer(1, 16, 4, 128, 32, 8, experts=4, dtype="f32")


def slow(*sizes, bandwidth=1e8):
    """So slow a machine that even tiny models are worth splitting."""
    links = tuple(Link(f"level{i}", n, bandwidth / 10**i, 1e-9) for i, n in enumerate(sizes))
    return Cluster("slow", (("f32", 1e9),), 1 << 30, 1e9, links, launch=1e-9)


@cache
def step(network, batch, cluster, **options):
    return parcomp.parallelize(network.build(batch), cluster=cluster, optimizer="adam", **options)


def simulated_peak(program):
    function, simulator = Function(program.lowered), Simulator()
    pieces = [
        [
            cut(np.zeros(spec.shape, f"{spec.dtype[0]}4"), a.layout, r)
            for r in range(program.devices)
        ]
        for a, spec in zip(function.arguments, function.input_specs)
    ]
    simulator.run(program.lowered, pieces)
    return simulator.peak_bytes


@pytest.mark.parametrize("network", [GPT, LLAMA, MIXTURE], ids=["gpt", "llama", "mixture"])
@pytest.mark.parametrize(("batch", "sizes"), [(8, (4,)), (2, (4, 2)), (10, (3, 2))])
def test_plan_is_right_and_no_slower_than_a_recipe(network, batch, sizes):
    program = step(network, batch, slow(*sizes))
    plan = program.plan
    assert program.verify().ok
    assert " ".join(plan.baselines) == "data-parallel zero1 fsdp megatron megatron+fsdp best-recipe"
    assert plan.lower_bound <= plan.step_seconds
    assert plan.step_seconds <= min(b.step_seconds for b in plan.baselines.values() if b.fits)
    assert plan.peak_memory == pytest.approx(simulated_peak(program), rel=0.1)


@pytest.mark.parametrize("seed", [1, 3])
@pytest.mark.parametrize("network", [GPT, WideResNet(1, image=32, classes=10, dtype="f32")])
def test_model_counts_the_bytes_of_the_lowered_program(network, seed):
    cluster = slow(3, 2)
    training = "decompose,autodiff,apply-optimizer," if network is GPT else ""
    placed = parcomp.PassManager(f"{training}random-strategies", cluster=cluster, random_plan=seed)
    module = placed.run(network.build(6)).lowered
    graph = Graph(Function(module))
    whole = StepCostModel(graph, Prices(cluster), graph.placements)
    estimate = whole.estimate([k.fixed or k.signature.rule.replicated for k in whole.infos])
    lowering = parcomp.PassManager("search-strategies,shard,insert-collectives", cluster=cluster)
    assert lowering.run(module).plan.bytes_sent == pytest.approx(estimate.time.bytes_sent, abs=1)


def test_data_parallelism_reduces_each_weight_once():
    program = step(GPT, 8, slow(4), mode="data-parallel")
    pairs = zip(Function(program.reference).arguments, Function(program.reference).input_specs)
    weights = sum(spec.nbytes for argument, spec in pairs if argument.role == "parameter")
    assert program.plan.bytes_sent == (weights + 4) * 2 * 3 / 4
    assert program.plan.baselines["data-parallel"].bytes_sent == program.plan.bytes_sent


def test_recipes_hold_less_in_turn():
    baselines = step(LLAMA, 4, slow(4)).plan.baselines
    peaks = [baselines[name].peak_memory for name in ("data-parallel", "zero1", "fsdp")]
    assert peaks[0] > peaks[1] > peaks[2]


def test_fused_qkv_splits_by_heads():
    wide = Transformer(1, 256, 4, 1024, 51, 4, dtype="f32")
    program = step(wide, 1, slow(4))
    layouts = {argument.name: argument.layout for argument in Function(program.lowered).arguments}
    assert is_strided(layouts["layers.0.qkv.weight"].dims[1])
    assert program.plan.strategies["layers.0.attention"][0] == [1, 4, 1, 1]
    assert program.verify().ok


def test_experts_are_split_over_devices():
    large = Transformer(1, 64, 4, 2048, 32, 8, experts=4, dtype="f32")
    plan = step(large, 4, slow(4, bandwidth=1e6)).plan
    assert plan.slices["layers.0.up.weight"] == (1, 64, 2048)


def test_memory_limit_is_kept_and_weights_are_gathered_again():
    free = step(LLAMA, 64, slow(4), fusion_bytes=1).plan
    limit = (free.baselines["fsdp"].peak_memory + free.baselines["zero1"].peak_memory) // 2
    program = step(LLAMA, 64, slow(4), memory_limit=limit, micro_batches=1, recompute="none")
    assert simulated_peak(program) <= program.plan.peak_memory <= limit
    assert not program.plan.baselines["data-parallel"].fits
    gathers = {c.phase for c in program.plan.collectives if c.kind == "all_gather"}
    assert {"forward", "backward"} <= gathers
    assert program.verify().ok


@pytest.mark.parametrize("seed", range(4))
def test_the_size_that_a_refusal_names_is_accepted_as_a_limit(seed):
    rng = np.random.default_rng(seed)
    width, hidden, vocabulary = (int(n) for n in 8 * rng.integers(1, 9, 3))
    module = Transformer(1, width, 2, hidden, vocabulary, 4, dtype="f32").build(4)
    options = {"cluster": slow(2), "train": True}
    options |= {"micro_batches": 1, "recompute": "none"} if seed else {}
    with pytest.raises(OutOfMemory) as refusal:
        parcomp.parallelize(module, memory_limit=100, **options)
    limit = refusal.value.needed
    assert parcomp.parallelize(module, memory_limit=limit, **options).plan.peak_memory <= limit


@pytest.mark.parametrize(("seed", "many"), [(1, 4), (2, 3)])
def test_spare_devices_never_make_a_plan_slower_than_a_smaller_cluster(seed, many):
    width, hidden = (int(n) for n in 16 * np.random.default_rng(seed).integers(1, 5, 2))
    module = Transformer(1, width, 2, hidden, 32, 4, dtype="f32").build(4)
    options = {"train": True, "fully_use_devices": False}
    large, small = (
        parcomp.parallelize(module, cluster=slow(2, hosts, bandwidth=3e7), **options)
        for hosts in (many, 1)
    )
    assert large.plan.step_seconds <= small.plan.step_seconds
    assert large.verify().ok


def test_a_plan_says_when_fewer_devices_would_be_faster():
    assert "1 device would be faster" in plan_text(step(GPT, 4, slow(4, bandwidth=1e3)).plan)
    assert "would be faster" not in plan_text(step(GPT, 4, slow(4)).plan)


def test_nothing_fits():
    with pytest.raises(ParcompError, match=r"no plan fits.*at least.*largest tensors.*weight"):
        step(LLAMA, 4, slow(4), memory_limit=1000)


def test_the_batch_lies_across_the_slow_links():
    program = step(Transformer(1, 2048, 16, 8192, 512, 8192), 4, "v100:4x8")
    tokens = Function(program.lowered).arguments[0]
    assert tokens.layout.dims[0] == (Axis(4, 8),)


def test_one_large_image_is_split_by_halos():
    b = parcomp.Builder()
    x, w = b.input(Spec((1, 3, 64, 50), "f32")), b.input(Spec((3, 3, 3, 3), "f32"))
    y = b.conv2d(b.relu(b.conv2d(x, w, padding="same")), w, padding="same", name="second")
    module = parcomp.build(b, [Argument("x"), Argument("w", "parameter")], [y])
    program = parcomp.parallelize(module, cluster=slow(4))
    assert np.prod(program.plan.strategies["second"][0][2:]) == 4
    assert {collective.kind for collective in program.plan.collectives} == {"permute"}
    assert program.verify().ok


def test_repeated_layers_are_planned_once():
    def classes(layers):
        module = Transformer(layers, 64, 4, 256, 51, 8, gated=True).build(8)
        trained = parcomp.PassManager("autodiff,apply-optimizer", optimizer="adam").run(module)
        graph = Graph(Function(trained.lowered))
        return len(StepCostModel(graph, Prices(slow(8)), graph.placements).infos)

    assert classes(12) == classes(16)


def test_thousands_of_devices():
    plan = step(Transformer(1, 4096, 32, 16384, 50257, 2048), 1024, "h100:512x8").plan
    assert plan.lower_bound < plan.step_seconds <= plan.baselines["megatron+fsdp"].step_seconds
    assert json.loads(json.dumps(plan.to_json()))["cluster"] == "h100:512x8"


def test_one_device_is_optimal():
    plan = step(GPT, 2, slow(1)).plan
    assert plan.optimal and not plan.collectives and plan.lower_bound == plan.cost


def test_explain_starts_with_the_plan():
    plan = step(GPT, 8, slow(4)).plan
    chosen, *others = plan.explain("layers.0.up")
    assert chosen.chosen and chosen.cost == pytest.approx(plan.cost)
    assert others and all(other.cost >= plan.cost for other in others)


@pytest.mark.parametrize("mode", ["auto", "semi-auto", "propagate"])
def test_pins_are_kept(mode):
    pins = {"layers.0.up": [[2, 1, 1], [1, 3]], "layers.0.norm1": [[1, 1, 2]], "tokens": [3, 2]}
    plan = parcomp.parallelize(GPT.build(4), cluster=slow(6), train=True, pins=pins, mode=mode).plan
    assert plan.strategies["layers.0.up"] == pins["layers.0.up"]
    assert plan.strategies["layers.0.norm1"] == pins["layers.0.norm1"]
    assert plan.slices["tokens"] == (2, 4)


@settings(max_examples=6, derandomize=True, deadline=None)
@given(st.integers(0, 10_000))
def test_search_is_near_the_exact_optimum(seed):
    assert search_quality.ratio(seed) <= 1.02


@pytest.mark.parametrize("choice", [{"mode": "data-parallel"}, {"random_plan": 1}])
def test_a_given_limit_binds_without_a_search(choice):
    peak = step(GPT, 8, slow(4), fusion_bytes=1, **choice).plan.peak_memory
    assert step(GPT, 8, slow(4), memory_limit=peak, **choice).plan.peak_memory <= peak
    with pytest.raises(ParcompError, match=r"this plan needs .* raise the memory limit"):
        step(GPT, 8, slow(4), memory_limit=peak // 2, **choice)


def test_explain_uses_all_devices_on_a_mesh_of_many_axes():
    pins = {"fc": [[2, 2], [2, 2]], "act": [[2, 8]]}
    plan = parcomp.parallelize(parcomp.parse(SMALL), cluster=slow(16), pins=pins).plan
    assert ((1, 1), (1, 16)) in [alternative.strategy for alternative in plan.explain("fc")]


def test_an_op_of_the_backward_pass_can_be_pinned():
    module, options = parcomp.parse(SMALL), {"cluster": slow(4), "train": True}
    strategies = parcomp.parallelize(module, **options).plan.strategies
    pins = {n: [[1] * len(counts) for counts in s] for n, s in strategies.items() if "grad" in n}
    program = parcomp.parallelize(module, pins=pins, **options)
    assert pins and {name: program.plan.strategies[name] for name in pins} == pins
    assert program.verify().ok


def test_a_function_of_nothing():
    module = parcomp.parse("func.func @main() {\n func.return\n}")
    assert parcomp.parallelize(module, cluster=slow(4)).plan.to_json()["step_seconds"] == 0
