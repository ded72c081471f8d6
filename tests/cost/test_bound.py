"""The lower bound beside all plans of tiny steps, and beside the plans of larger ones."""

import itertools
import random
from dataclasses import replace

import pytest

import parcomp
from benchmarks.networks import Transformer
from parcomp.analysis.graph import Graph
from parcomp.cost.bound import LeastWork
from parcomp.cost.cluster import Cluster, Link
from parcomp.cost.prices import Prices
from parcomp.cost.step import StepCostModel
from parcomp.ir.function import Function
from parcomp.ir.rewriting import cloned
from parcomp.passes.memory.rewrites import replay
from parcomp.report.page import plan_page
from parcomp.report.text import plan_text
from tests.cost.every_plan import Step, every_plan, text

RATE = 1e9
LLAMA = Transformer(2, 32, 4, 64, 48, 8, gated=True, dtype="f32")


def cluster(*links, launch=0.0, overlap=0.8, memory_bandwidth=2e10):
    """Each link is a size and a bandwidth."""
    levels = tuple(Link(f"level{i}", *link, 0.0) for i, link in enumerate(links))
    return Cluster("toy", (("f32", RATE),), 1 << 30, memory_bandwidth, levels, launch, overlap)


def searched(step, on, **options):
    return parcomp.parallelize(parcomp.parse(text(step)), cluster=on, **options).plan


def layer(rows, width):
    """Like training: a product reads the weight, and one that sums over the batch replaces it."""
    ops = [
        ("h", "matmul", ("x", "w"), (rows, width)),
        ("g", "matmul transpose_a true", ("h", "h"), (width, width)),
    ]
    return Step({"x": (rows, width), "w": (width, width)}, ops, {"g": "w"})


def squared(width):
    shape = width, width
    return Step({"w": shape}, [("g", "matmul", ("w", "w"), shape)], {"g": "w"})


def squared_and_added(width):
    shape = width, width
    ops = [("p", "matmul", ("w", "w"), shape), ("g", "add", ("p", "p"), shape)]
    return Step({"w": shape}, ops, {"g": "w"})


@pytest.mark.parametrize(
    ("step", "on", "digits", "least_share"),
    [
        (layer(32, 32), cluster((2, 1e8)), ["2:1"], 0.7),
        (squared(32), cluster((2, 1e8), overlap=0), ["2:1"], 0.7),
        (squared(32), cluster((2, 3e7), overlap=1), ["2:1"], 0.5),
        (squared(31), cluster((3, 2e8), overlap=0), ["3:1"], 0.6),
        (squared_and_added(32), cluster((2, 1e8), overlap=0, memory_bandwidth=1e9), ["2:1"], 0.6),
        (squared(32), cluster((2, 1e12), (2, 1e8), overlap=0), ["2:1", "2:2"], 0.6),
    ],
)
def test_no_plan_beats_the_bound_under_any_memory_limit(step, on, digits, least_share):
    plans = list(every_plan(step, on, digits))
    peaks = sorted({plan.peak_memory for plan in plans})
    for limit in {peaks[-1], peaks[len(peaks) // 2], peaks[len(peaks) // 4]}:
        best = min(plan.cost for plan in plans if plan.peak_memory <= limit)
        assert searched(step, on, memory_limit=limit).lower_bound <= best * (1 + 1e-9)
    best = min(plan.cost for plan in plans)
    assert max(plan.lower_bound for plan in plans) <= best * (1 + 1e-9)
    assert searched(step, on).lower_bound >= least_share * best


def test_the_bound_counts_the_traffic_that_no_split_avoids():
    """Any split of `w @ w` in two gathers half of `w`, or reduces half of the result."""
    arithmetic, half = 2 * 32**3 / RATE / 2, 32 * 32 * 4 / 2 / 1e8
    bound = searched(squared(32), cluster((2, 1e8), overlap=0)).lower_bound
    assert arithmetic + half / 2 <= bound * (1 + 1e-9) <= arithmetic + half


def test_a_step_that_is_shorter_than_any_collective_is_best_repeated_on_all_devices():
    on = cluster((2, 1e9), launch=1.0)
    options = {"optimizer": "sgd", "fully_use_devices": False}
    plan = parcomp.parallelize(LLAMA.build(2), cluster=on, **options).plan
    assert plan.optimal and not plan.collectives


def chain(layers):
    b, spec = parcomp.Builder(), parcomp.Spec((24, 24), "f32")
    x, *weights = (b.input(spec) for _ in range(layers + 1))
    for weight in weights:
        x = b.matmul(x, weight)
    arguments = [parcomp.Argument(f"w{n}", "parameter") for n in range(layers)]
    loss = b.reduce_sum(b.mul(x, x), axes=(0, 1))
    return parcomp.build(b, [parcomp.Argument("x", "batch"), *arguments], [loss])


def test_no_schedule_or_count_of_micro_batches_beats_the_bound_of_a_pipeline():
    def planned(**options):
        options |= {"cluster": cluster((3, 1e10)), "stages": 3, "optimizer": "sgd"}
        return parcomp.parallelize(chain(6), **options).plan

    schedules, counts = ("1f1b", "interleaved", "zero-bubble"), (1, 2, 3, 4, 6, 8, 12, 24)
    seconds = {
        (schedule, count): planned(
            mode="data-parallel", schedule=schedule, micro_batches=count
        ).cost
        for schedule, count in itertools.product(schedules, counts)
    }
    assert planned().lower_bound <= min(seconds.values())
    work = 17 * 2 * 24**3 / RATE / 3  # The first layer needs no gradient for its input.
    for count in (1, 3):
        bound = planned(micro_batches=count).lower_bound
        assert 1.05 * work < bound <= min(seconds[schedule, count] for schedule in schedules)
    # The stages wait for none, two and four products of a third of the batch.
    bound = planned(micro_batches=3, schedule="zero-bubble").lower_bound
    assert work + 2 * (2 * 24**3 / RATE / 3) <= bound <= seconds["zero-bubble", 3]


@pytest.mark.parametrize("seed", [1, 3])
def test_no_searched_plan_beats_the_bound_of_another(seed):
    rng = random.Random(seed)
    links = [(rng.choice([2, 4]), 10 ** rng.uniform(7, 9)), (2, 10 ** rng.uniform(6, 8))]
    on = cluster(*links, launch=rng.choice([0, 1e-5]), overlap=rng.choice([0, 0.8, 1]))
    module = replace(LLAMA, layers=1).build(rng.choice([2, 16]))
    free, in_parts = (
        parcomp.parallelize(module, cluster=on, optimizer="sgd", **options).plan
        for options in ({}, {"micro_batches": 2})
    )
    assert 0 < free.lower_bound <= min(free.cost, in_parts.cost)
    assert in_parts.lower_bound <= in_parts.cost


def elementwise_step(rng):
    """The training step of a product and some random ops on each element."""
    b = parcomp.Builder()
    x, w = (b.input(parcomp.Spec((16, 16), "f32")) for _ in range(2))
    values = [b.matmul(x, w)]
    moves = [b.mul, b.add, b.maximum, lambda x, _: b.exp(x), lambda x, _: b.sin(x)]
    moves.append(lambda x, _: b.transpose(x, perm=(1, 0)))
    for _ in range(5):
        values.append(rng.choice(moves)(values[-1], rng.choice(values)))
    loss = b.reduce_sum(b.matmul(values[-1], w), axes=(0, 1))
    arguments = [parcomp.Argument("x", "batch"), parcomp.Argument("w", "parameter")]
    module = parcomp.build(b, arguments, [loss])
    return parcomp.parallelize(module, devices=1, optimizer="sgd").reference


def test_no_choice_of_replays_takes_less_than_the_least_work():
    prices, gains = Prices(cluster((1, 1e9), memory_bandwidth=1e8)), 0

    def seconds(module, names):
        graph = Graph(replay(Function(cloned(module)), names))
        return StepCostModel(graph, prices, graph.placements).least_seconds()

    for seed in range(5):
        graph = Graph(Function(module := elementwise_step(random.Random(seed))))
        forward = [n for n in graph.computed if graph.phases[n] == "forward"]
        names = [graph.name(n) for n in forward if not graph.signatures[n].rule.reduced]
        subsets = (itertools.combinations(names, size) for size in range(len(names) + 1))
        plain, *others = (seconds(module, subset) for subset in itertools.chain(*subsets))
        assert LeastWork(graph, prices, may_replay=False).total == pytest.approx(plain)
        least = LeastWork(graph, prices, may_replay=True).total
        assert 0.7 * plain < least <= min(plain, *others) * (1 + 1e-9)
        gains += min(others) < plain
    assert gains, "no replay saves time, so the even split would pass too"


def test_the_bound_covers_replays_once_memory_calls_for_them():
    def planned(**options):
        options |= {"cluster": cluster((2, 1e9)), "optimizer": "sgd", "micro_batches": 1}
        return parcomp.parallelize(LLAMA.build(64), **options).plan

    roomy = planned()
    tight = planned(memory_limit=roomy.peak_memory * 3 // 4)
    assert roomy.space == "all placements of this program"
    assert tight.space == "all placements and recomputation of this program"
    assert tight.lower_bound <= min(roomy.lower_bound, tight.cost)


@pytest.mark.parametrize(("ratio", "shown"), [(1.0001, "0.1"), (1.0412, "4.2"), (1.252, "26")])
def test_the_reports_round_the_gap_up(ratio, shown):
    plan = searched(layer(32, 32), cluster((2, 1e8)))
    plan.lower_bound = plan.cost / ratio
    for report in (plan_text(plan), plan_page(plan, "layer")):
        assert f"no plan is more than {shown}% faster" in report


def test_an_empty_product_does_not_beat_the_bound():
    b = parcomp.Builder([parcomp.Spec((0, 4096), "f32"), parcomp.Spec((4096, 4096), "f32")])
    arguments = [parcomp.Argument("x"), parcomp.Argument("w", "parameter")]
    module = parcomp.build(b, arguments, [b.matmul(*b.block.args)])
    plan = parcomp.parallelize(module, cluster="h100:1x4").plan
    assert plan.lower_bound <= plan.step_seconds
