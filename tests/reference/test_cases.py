import re
from pathlib import Path

import pytest

import parcomp
from examples import resnet50
from parcomp.ir.function import Function
from parcomp.sharding.spec import FLOATS
from tests.reference.cases import CASES
from tests.training.support import arrays_for, assert_close


def planned(name, **changes):
    return parcomp.parallelize(CASES[name].network(), **CASES[name].options | changes).plan


def listed(priced, rank):
    group = None if priced.kind == "all_to_all" else tuple(priced.group(rank))
    detail = priced.reduce if priced.operand is None else priced.operand
    return priced.kind, priced.op, detail, group


@pytest.mark.parametrize("name", CASES)
def test_plan(name):
    case, plan = CASES[name], planned(name)
    assert {op: tuple(map(tuple, plan.strategies[op])) for op in case.strategies} == case.strategies
    assert tuple(listed(priced, case.rank) for priced in plan.priced) == case.collectives
    assert plan.cost == pytest.approx(case.cost, abs=1e-3, rel=0)
    assert plan.memory == case.memory
    for op, strategy in plan.strategies.items():
        if "conv" in op:
            assert strategy == [[8, 1, 1, 1], [1, 1, 1, 1]]


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if not case.large])
def test_results_and_gradients_are_those_of_one_device(name):
    case = CASES[name]
    module, alone = case.network(), case.network()
    for op in Function(alone).ops:
        op.set_attribute("strategy", None)
    function = Function(module)
    wrt = tuple(
        argument.name
        for argument, spec in zip(function.arguments, function.input_specs)
        if spec.dtype in FLOATS and argument.role != "buffer"
    )
    training = {"objectives": (parcomp.Objective(loss=None, wrt=wrt),)} if case.trains else {}
    program = parcomp.parallelize(module, **case.options, **training)
    arrays = arrays_for(program.reference)
    expected = parcomp.parallelize(alone, devices=1, **training).run(arrays)
    assert len(expected) == len(function.outputs) + len(wrt) * case.trains
    half = any(op.signature.spec.dtype == "f16" for op in function.ops) or "common" in name
    for position, (found, wanted) in enumerate(zip(program.run(arrays), expected, strict=True)):
        mean = case.options.get("gradients_mean") and position >= len(function.outputs)
        assert_close(found, wanted / program.devices if mean else wanted, 1e-2 if half else 1e-4)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.large])
def test_resnet_gradients_under_the_full_size_plan(name):
    """On a twin with no size above 32, and in f64, as rounding alone moves its gradients."""
    text = parcomp.to_text(resnet50.build(batch=16, image=32, classes=32))
    text = re.sub(r"\d+(?=x)", lambda size: str(min(int(size[0]), 32)), text)
    twin = parcomp.parse(re.sub("f16|f32", "f64", text))
    gradients = {"objectives": [parcomp.Objective()]}
    program = parcomp.parallelize(
        twin, mode="semi-auto", pins=planned(name).strategies, **gradients
    )
    arrays = arrays_for(twin)[:2]
    expected = parcomp.parallelize(twin, devices=1, **gradients).run(arrays)
    for found, wanted in zip(program.run(arrays), expected, strict=True):
        assert_close(found, wanted, 1e-8)


def test_training_does_not_change_the_plan():
    module = CASES["resnet50_64k"].network()
    trained = parcomp.parallelize(module, **CASES["resnet50_64k"].options, optimizer="momentum")
    forward = planned("resnet50_64k")
    assert trained.plan.strategies == forward.strategies
    assert trained.plan.cost == forward.cost


def test_the_three_layers_nearest_the_loss_fuse_in_each_tower():
    assert planned("fusion_two_towers").fusion == {
        f"{tower}.{layer}.weight": 2 if layer >= depth - 3 else 1
        for tower, depth in (("short", 4), ("tall", 8))
        for layer in range(depth)
    }


def test_resnet_fusion_by_wave_sum_is_mindspores_record():
    norms = ["bn1", "layer1.1.bn3", "layer2.1.bn3"]
    norms += [f"layer{stage}.0.{norm}" for stage in (1, 2, 3) for norm in ("bn3", "bn_down_sample")]
    last = {f"{norm}.{part}" for norm in norms for part in ("gamma", "beta")}
    fusion = planned("resnet50_32k").fusion
    assert len(fusion) == 161
    assert fusion == {name: 1 if name in last else 2 for name in fusion}


def test_resnet_fusion_by_longest_path_puts_the_first_layers_last():
    fusion = planned("resnet50_32k", fusion_distance="longest_path").fusion
    assert list(fusion.values()).count(1) == 46
    assert (fusion["conv1.weight"], fusion["end_point.weight"]) == (1, 2)


def test_options_read_back_and_leave_the_defaults_alone():
    defaults = {
        "device_memory_capacity": (16 * 2**30, 32.0 * 2**30),
        "alpha": (1, 2.0),
        "beta": (260, 60.0),
        "gamma": (0.001, 0.1),
        "comm_threshold": (2048, 1024.0),
        "comm_const": (3072, 2222.0),
        "comm_bias": (1024, 1111.0),
        "simplify": (True, False),
        "tensor_slice_align": (False, True),
        "tensor_slice_align_size": (16, 32),
        "fully_use_devices": (True, False),
        "elementwise_follow": (False, True),
    }
    changed = parcomp.Options(**{name: other for name, (_, other) in defaults.items()})
    for name, values in defaults.items():
        assert (getattr(parcomp.Options(), name), getattr(changed, name)) == values


def test_the_shipped_resnet_is_the_scripts_and_the_reference_case():
    module = parcomp.load(Path(resnet50.__file__).with_suffix(".mlir"))
    assert parcomp.to_text(module) == parcomp.to_text(resnet50.build())
    assert parcomp.parallelize(module).plan.strategies == planned("resnet50_64k").strategies
