import copy
import dataclasses
import pickle

import pytest

import parcomp
from parcomp import Options, ParcompError
from tests.commands import SMALL, call

CLASSIC_DEFAULTS = {
    "alpha": 1,
    "beta": 260,
    "gamma": 0.001,
    "comm_threshold": 2048,
    "comm_const": 3072,
    "comm_bias": 1024,
    "device_memory_capacity": 16 * 2**30,
    "fully_use_devices": True,
    "tensor_slice_align": False,
    "tensor_slice_align_size": 16,
    "elementwise_follow": False,
    "multi_subgraphs": False,
    "simplify": True,
    "gradients_mean": False,
    "fusion_algorithm": 0,
    "fusion_times": 0,
    "fusion_tail_percent": 0.1,
    "fusion_tail_time": 0.1,
    "fusion_inherent_time": 0.1,
    "fusion_bandwidth": 0.1,
    "fusion_computation_time": 0.1,
    "fusion_distance": "longest_path",
}


def holding(options):
    return f"builtin.module attributes {{parcomp.options = {{{options}}}}} {{\n{SMALL}}}"


def cost(text, **options):
    return parcomp.parallelize(parcomp.parse(text), **options).plan.cost


def test_defaults():
    assert {name: getattr(Options(), name) for name in CLASSIC_DEFAULTS} == CLASSIC_DEFAULTS


def test_options_are_immutable():
    pins = {"x": [2, 1]}
    options = Options(beta=400, pins=pins)
    pins["x"][0] = 4
    with pytest.raises(dataclasses.FrozenInstanceError):
        options.beta = 1
    with pytest.raises(TypeError):
        options.pins["w"] = (1, 1)
    assert options.replace(alpha=2) == Options(alpha=2, beta=400, pins={"x": (2, 1)})
    assert options.alpha == 1


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_copy_is_equal_and_still_wins_over_the_module(clone):
    options = Options(beta=260, pins={"x": [8, 1]})
    assert clone(options) == options and hash(clone(options)) == hash(options)
    assert cost(holding("beta = 1.0"), options=clone(options)) == cost(SMALL)


def test_text_is_converted():
    options = Options(devices="4", mode="Semi_Auto", memory_limit="80 GiB", simplify="false")
    assert options == Options(devices=4, mode="semi-auto", memory_limit=80 << 30, simplify=False)
    assert Options(memory_limit="80GB").memory_limit == 80 * 10**9


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("devices", True),
        ("devices", 4.0),
        ("devices", 1 << 20),
        ("beta", -1),
        ("beta", float("nan")),
        ("gamma", 2),
        ("mode", "best"),
        ("simplify", "perhaps"),
        ("memory_limit", "lots"),
        ("time_limit", 0),
        ("pins", [1]),
        ("optimizer", "lion"),
        ("betta", 1),
    ],
)
def test_a_bad_option_is_refused_by_name(name, value):
    with pytest.raises(ParcompError, match=name):
        Options(**{name: value})


def test_python_the_flags_and_the_module_set_the_same_option(tmp_path):
    (tmp_path / "net.mlir").write_text(SMALL)
    flagged = call(f"parcomp plan {tmp_path}/net.mlir --beta 10 --json").json["cost"]
    assert flagged == cost(SMALL, beta=10) == cost(holding("beta = 10.0")) != cost(SMALL)


def test_the_caller_wins_over_the_module_even_with_a_default():
    assert cost(holding("beta = 10.0"), beta=260) == cost(SMALL)
    assert parcomp.parallelize(parcomp.parse(holding("devices = 2"))).devices == 2
    assert parcomp.parallelize(parcomp.parse(holding("devices = 2")), devices=8).devices == 8
