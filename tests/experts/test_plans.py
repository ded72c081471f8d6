"""What the search makes of expert layers, and what the plan says about them."""

import json
from functools import cache

import pytest

import parcomp
from parcomp import nn
from parcomp.engines.inputs import shards_of
from parcomp.engines.simulator import Simulator
from parcomp.errors import ParcompError, ParcompWarning
from parcomp.ir.function import Function
from parcomp.passes.folding import stage_search
from parcomp.passes.folding.planner import FoldedPlanner
from parcomp.report.facts import figures
from tests.experts import layer

SIZES = {"batch": 8, "length": 2048, "width": 1024, "hidden": 2048, "experts": 32, "k": 2}
LARGE = {"cluster": "h100:1x8", "objectives": layer.GRADIENTS}
SMALL = {"devices": 4, "cost_model": "time", "objectives": layer.GRADIENTS}


@cache
def large_plan(**options):
    return parcomp.parallelize(layer.module("bf16", **SIZES), **LARGE, **options).plan


def test_the_search_splits_experts_and_sends_rows_there_and_back_once_in_each_pass():
    plan = large_plan()
    assert "expert parallel 8 ways" in plan.summary
    assert plan.slices["up"] == (4, 4096, 1024)
    own_rows = 2048 * 2 * 1024 * 2
    large = [c for c in plan.collectives if c.bytes >= own_rows]
    assert [(c.kind, c.bytes) for c in large] == [("all_to_all", own_rows)] * 4


def test_a_micro_batch_is_counted_where_the_examples_are():
    module, pins = layer.module("bf16", **SIZES | {"batch": 16}), layer.split_products(experts=8)
    plan = parcomp.parallelize(module, **LARGE, pins=pins, micro_batches=2).plan
    assert "2 micro-batches of 8, 1 a device" in plan.summary


def test_only_routed_arithmetic_counts():
    plan, tokens = large_plan(), 8 * 2048
    first, others = 1024 * 1024, 1024 * 2 + 2 * 3 * 1024 * 2048 + 1024 * 1024
    # The input needs no gradient, so the first product has one transpose and the others two.
    assert plan.rows.arithmetic.flops == 2 * tokens * (2 * first + 3 * others)
    assert 0.5 * plan.step_seconds < plan.lower_bound <= plan.step_seconds


def test_imbalance_slows_split_experts_until_the_search_gives_them_up():
    pins = tuple(layer.split_products(experts=8).items())
    module = layer.module("bf16", **SIZES)
    even, uneven = (
        parcomp.parallelize(module, **LARGE, pins=dict(pins), expert_imbalance=imbalance).plan
        for imbalance in (1, 2)
    )
    assert uneven.step_seconds > 1.6 * even.step_seconds
    assert uneven.bytes_sent > 2 * even.bytes_sent
    assert "expert parallel" not in large_plan(expert_imbalance=8).summary


def test_the_plan_states_its_imbalance_and_a_plan_file_keeps_it(tmp_path):
    assert large_plan().expert_imbalance == 1.1
    pins, path = layer.split_products(experts=4), tmp_path / "plan.json"
    plan = parcomp.parallelize(layer.module(), **SMALL, pins=pins, expert_imbalance=1.5).plan
    assert plan.to_json()["expert_imbalance"] == 1.5
    assert "1.5 times the mean load" in figures(plan)["experts"]
    plan.save(path)
    assert json.loads(path.read_text())["expert_imbalance"] == 1.5
    again = parcomp.parallelize(layer.module(), **SMALL, plan=path).plan
    assert (again.expert_imbalance, again.step_seconds) == (1.5, plan.step_seconds)
    worse = parcomp.parallelize(layer.module(), **SMALL, plan=path, expert_imbalance=3).plan
    assert worse.strategies == plan.strategies and worse.step_seconds > plan.step_seconds


def test_an_imbalance_that_cannot_apply_is_not_dropped_in_silence():
    dense = nn.trace(lambda x: nn.relu(x), nn.Batch((8, 4)))
    with pytest.warns(ParcompWarning, match="expert_imbalance has no effect"):
        assert parcomp.parallelize(dense, expert_imbalance=2).plan.expert_imbalance is None
    with pytest.raises(ParcompError, match="classic cost model does not split experts"):
        parcomp.parallelize(layer.module(), cost_model="classic", expert_imbalance=2)
    with pytest.raises(ParcompError, match="expert_imbalance must be a number from 1"):
        parcomp.parallelize(layer.module(), expert_imbalance=0.5)


def test_a_pin_on_a_product_keeps_its_layer_in_the_order_of_the_tokens():
    pins = {"expand": [[4, 1, 1, 1], [1, 1, 1], [4, 1, 1]]}
    program = parcomp.parallelize(layer.module(), **SMALL, pins=pins)
    assert program.plan.strategies["expand"] == pins["expand"]
    assert not any("$routed" in name for name in program.plan.strategies)


def test_the_peak_does_not_depend_on_the_routing():
    program = parcomp.parallelize(layer.module(), **SMALL, pins=layer.split_products(experts=4))
    simulator, arrays = Simulator(), list(layer.arguments("all on one").values())
    simulator.run(program.lowered, shards_of(Function(program.lowered), arrays))
    assert simulator.peak_bytes == program.plan.peak_memory


class Stack(nn.Layer):
    def __init__(self, layers, width):
        self.blocks = [nn.Experts(width, width, 64, 2) for _ in range(layers)]

    def forward(self, x):
        for block in self.blocks:
            x = x + block(x)
        return (x * x).mean()


def test_a_folded_search_splits_the_experts_of_every_layer(monkeypatch):
    monkeypatch.setattr(stage_search, "_needs_many_trials", lambda *_: True)
    place, folded = FoldedPlanner._place, []
    monkeypatch.setattr(FoldedPlanner, "_place", lambda *a, **k: folded.append(1) or place(*a, **k))
    module = nn.trace(Stack(10, 2048), nn.Batch((8, 1024, 2048)))
    plan = parcomp.parallelize(module, cluster="h100:1x8", train=True, precision="bf16-mixed").plan
    assert folded and {plan.slices[f"blocks.{n}.up"] for n in range(10)} == {(8, 2048, 2048)}
