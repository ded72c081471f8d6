"""No plan loses to one that the search finds with less freedom."""

import math
import random

import pytest

import parcomp
from benchmarks import search_rivals
from benchmarks.networks import Perceptron
from parcomp.search.timed.mesh import mesh_of, rearrangements

WHOLE = {"optimizer": "sgd", "micro_batches": 1, "recompute": "none"}


def drawn(seed):
    """Small enough to be quick, on a number of devices that has several meshes."""
    rng = random.Random(seed)
    network = Perceptron(tuple(rng.choices([96, 1000, 1536, 6144, 24576], k=3)))
    cluster = rng.choice(["v100:3x4", "a100:2x6", "h100:5x2", "v100:3x3", "a100:4x4"])
    module = network.build(rng.choice([10, 100, 384, 6144]))
    return search_rivals.Case(str(network), module, {"cluster": cluster, **WHOLE})


@pytest.mark.parametrize("seed", range(4))
def test_no_limit_or_pin_finds_a_faster_plan(seed):
    found = search_rivals.results(drawn(seed), limit_shares=(0.9, 0.6), pins=2)
    ratio, plan, rival = search_rivals.worst_pair(found)
    assert ratio <= search_rivals.TOLERANCE, f"{plan} loses to {rival}"


def test_a_plan_leaves_room_for_its_buckets():
    """Clipping holds all gradients at once, and between hosts each bucket costs much latency."""
    module = Perceptron((256, 64) * 4, dtype="f32").build(64)
    options = WHOLE | {"cluster": "a100:4x1", "optimizer": "adam", "clip_norm": 1.0}
    found = search_rivals.results(search_rivals.Case("", module, options), (0.9, 0.7), pins=0)
    assert search_rivals.worst_pair(found)[0] <= search_rivals.TOLERANCE


def test_a_refusal_loses_to_any_plan_that_fits():
    refused = search_rivals.Result({"memory_limit": 100}, math.inf, 0)
    lean, large = (search_rivals.Result({"pins": {}}, 1.0, peak) for peak in (100, 101))
    free = search_rivals.Result({}, 1.0, 200)
    assert search_rivals.worst_pair([free, refused, lean]) == (math.inf, refused, lean)
    assert search_rivals.worst_pair([free, refused, large])[0] == 1


def test_a_pin_makes_no_product_repeat():
    module = Perceptron((32, 96, 64, 48)).build(24)
    pins = {"layers.1.weight": [2, 4]}
    plan = parcomp.parallelize(module, cluster="a100:2x4", pins=pins, **WHOLE).plan
    for layer in range(3):
        (rows, summed), (_, columns) = plan.strategies[f"layers.{layer}"]
        assert rows * summed * columns == 8


def test_rearrangements_give_each_role_every_size_in_either_place():
    found = {(each.mesh, each.sources) for each in rearrangements(mesh_of(4, 6))}
    meshes = [mesh_of(outer, 24 // outer) for outer in (2, 3, 4, 6, 8, 12)]
    expected = {(mesh, sources) for mesh in meshes for sources in ((0, 1), (1, 0))}
    assert found == expected - {(mesh_of(4, 6), (0, 1))}
