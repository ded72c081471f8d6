import itertools
import re

import pytest

import parcomp
from parcomp import Argument, ParcompError, ParcompWarning, Spec
from tests.commands import SMALL, chain

MATMUL_SPLITS = [[[2, 1], [1, 1]], [[1, 2], [2, 1]], [[1, 1], [1, 2]]]


def planned(module, **options):
    return parcomp.parallelize(module, **options).plan


@pytest.fixture(scope="module")
def every_plan():
    module = chain("abc", rows=64, width=128)
    choices = itertools.product(MATMUL_SPLITS, repeat=3)
    return module, [planned(module, devices=2, pins=dict(zip("abc", pins))) for pins in choices]


@pytest.mark.parametrize(
    ("option", "figure"), [("memory_limit", "peak_memory"), ("device_memory_capacity", "memory")]
)
def test_the_search_equals_brute_force_under_every_limit(every_plan, option, figure):
    module, plans = every_plan
    limits = sorted({getattr(plan, figure) for plan in plans})
    best = [min(p.cost for p in plans if getattr(p, figure) <= limit) for limit in limits]
    assert len(set(best)) > 2
    for limit, cost in zip(limits, best):
        plan = planned(module, devices=2, **{option: limit})
        assert plan.optimal and plan.cost == cost and getattr(plan, figure) <= limit
    with pytest.raises(ParcompError, match=r"no plan fits.*largest tensors.* w0") as refusal:
        planned(module, devices=2, **{option: limits[0] - 1})
    assert int(re.search(r"\((\d+) bytes\)", str(refusal.value))[1]) == limits[0]


def test_an_alternative_pays_for_the_way_to_a_pinned_result():
    module = parcomp.parse("""
    func.func @main(%x: tensor<8x8xf32>)
        -> (tensor<8x8xf32> {dist.pin = #dist.layout<[[2:1], []]>}) {
      %act = nn.relu %x : (tensor<8x8xf32>) -> tensor<8x8xf32>
      func.return %act : tensor<8x8xf32>
    }""")
    alternatives = planned(module, devices=2).explain("act")
    assert len(alternatives) == 3
    for alternative in alternatives:
        pinned = planned(module, devices=2, pins={"act": alternative.strategy})
        assert alternative.cost == pinned.cost


def test_training_counts_gradients_and_optimizer_state():
    module, weight = parcomp.parse(SMALL), 16 * 32 * 4
    sgd, adam = (planned(module, optimizer=name).peak_memory for name in ("sgd", "adam"))
    assert sgd >= planned(module).peak_memory + weight and adam == sgd + 2 * weight


def test_a_wide_graph_gets_a_sound_plan_within_a_time_limit():
    b = parcomp.Builder()
    inputs = [b.relu(b.input(Spec((64, 64), "f32"))) for _ in range(12)]
    outputs = [b.matmul(x, y) for x, y in itertools.combinations(inputs, 2)]
    module = parcomp.build(b, [Argument(f"x{i}") for i in range(12)], outputs)
    program = parcomp.parallelize(module, devices=16, time_limit=0.05, fully_use_devices=False)
    plan = program.plan
    assert 0 <= plan.lower_bound <= plan.cost and plan.optimal == (plan.lower_bound == plan.cost)
    assert program.verify().ok


def test_an_op_that_no_split_suits_is_named_and_still_planned():
    with pytest.warns(ParcompWarning, match="no split passes the filters for a"):
        program = parcomp.parallelize(chain("a", rows=3, width=5), devices=2)
    assert program.verify().ok


def test_the_filters_bind_the_search_and_not_a_pin():
    module, whole = chain("a", rows=64, width=64), [[1, 1], [1, 1]]
    assert planned(module, pins={"a": whole}).strategies["a"] == whole
    (rows, inner), (_, columns) = planned(module, tensor_slice_align=True).strategies["a"]
    assert rows * inner * columns == 8 and max(rows, inner, columns) <= 4
