"""Plans that split experts give what eager PyTorch does, on every engine and for any routing."""

from functools import cache, partial
from importlib import import_module

import numpy as np
import pytest

import parcomp
from parcomp.engines.inputs import shards_of
from parcomp.ir.function import Function
from parcomp.sharding.shards import assemble
from tests.experts import layer

pytest.importorskip("torch")

DEVICES = 4
PLANS = {
    "experts": {"pins": layer.split_products(experts=4)},
    "with data": {"pins": layer.split_products(groups=2, experts=2)},
    "with tensor": {"pins": layer.split_products(experts=2, hidden=2)},
    "micro-batches": {"pins": layer.split_products(experts=4), "micro_batches": 3},
    "recomputed": {"pins": layer.split_products(experts=4), "recompute": "full"},
    "pipeline": {"pins": layer.split_products(experts=2), "stages": 2, "micro_batches": 2},
}


@cache
def planned(name):
    options = {"devices": DEVICES, "cost_model": "time", "objectives": layer.GRADIENTS}
    return parcomp.parallelize(layer.module(), **options, **PLANS[name])


@pytest.fixture(scope="module")
def ranks():
    from parcomp.engines.torch.ranks import LocalRanks

    with LocalRanks(DEVICES) as started:
        yield started


def check(run, program, routing):
    arrays, function = layer.arguments(routing), Function(program.lowered)
    results = run(program.lowered, shards_of(function, list(arrays.values())))
    for record, shards, right in zip(function.results, results, layer.eager(arrays), strict=True):
        found = assemble(shards, record.layout, np.shape(right))
        np.testing.assert_allclose(found, right, rtol=1e-4, atol=1e-6, err_msg=routing)


@pytest.mark.parametrize("name", PLANS)
def test_simulator(name):
    program = planned(name)
    assert "expert parallel" in program.plan.summary
    for routing in layer.ROUTINGS:
        check(import_module("parcomp.engines.simulator").run, program, routing)


@pytest.mark.parametrize("name", PLANS)
def test_torch(name, ranks):
    run = partial(import_module("parcomp.engines.torch").run, ranks=ranks)
    for routing in layer.ROUTINGS if name == "experts" else ["empty experts"]:
        check(run, planned(name), routing)


@pytest.mark.parametrize("name", ["experts", "with data"])
def test_xla(name):
    pytest.importorskip("jax")
    from parcomp.engines.xla.replicas import Executable

    compiled = Executable(planned(name).lowered, once=True)

    def run(_, shards):
        return [list(map(np.asarray, result)) for result in compiled(compiled.place(shards))]

    for routing in layer.ROUTINGS:
        check(run, planned(name), routing)


def test_pipeline_on_xla():
    pytest.importorskip("jax")
    check(import_module("parcomp.engines.xla").run, planned("pipeline"), "all on one")


@pytest.mark.parametrize("dtype", ["bf16", "f16"])
def test_sixteen_bit_floats(dtype):
    pins = layer.split_products(groups=2, experts=2)
    program = parcomp.parallelize(
        layer.module(dtype), devices=DEVICES, cost_model="time", train=True, pins=pins
    )
    assert program.verify().ok
