"""The step time, which comes from following the scheduled program on two streams."""

import dataclasses
import random

import pytest

import parcomp
from benchmarks.networks import Transformer
from parcomp.cost.cluster import Cluster, Link
from parcomp.cost.streams import Streams
from parcomp.cost.timeline import COMPUTE, EXPOSED, LINK
from tests.control.programs import layers
from tests.search.test_timed import GPT, LLAMA, slow

TICK = 1e-3


def ticked(program, overlap):
    """The end of a list of (verb, amount), by advancing a clock in small steps."""
    now, queue, issued = 0.0, [], []
    for verb, amount in program:
        if verb == "start":
            issued.append([amount])
            queue.append(issued[-1])
        left = amount if verb == "compute" else 0
        while left > 0 or (verb == "wait" and issued[amount][0] > 0):
            left -= TICK * (overlap if queue else 1)
            now += TICK
            if queue:
                queue[0][0] -= TICK
                queue = [each for each in queue if each[0] > 0]
    return now


@pytest.mark.parametrize("seed", range(20))
def test_the_streams_agree_with_a_ticking_clock(seed):
    rng = random.Random(seed)
    overlap, program, ends = rng.choice([0, 0.3, 0.8, 1]), [], []
    streams = Streams(overlap)
    for _ in range(20):
        verb = rng.choice(["compute", "start", "wait"] if ends else ["compute", "start"])
        amount = rng.randrange(len(ends)) if verb == "wait" else rng.uniform(0.1, 1)
        program.append((verb, amount))
        if verb == "start":
            ends.append(streams.start(amount))
        elif verb == "wait":
            streams.wait(ends[amount])
        else:
            streams.compute(amount)
    assert streams.now == pytest.approx(ticked(program, overlap), abs=20 * TICK)


TWO_LAYERS = """
func.func @main(
    %x: tensor<20x10xf32> {nn.role = "batch"},
    %a: tensor<10x10xf32> {nn.role = "parameter"},
    %b: tensor<10x10xf32> {nn.role = "parameter"}
) -> tensor<20x10xf32> {
  %h = nn.matmul %x, %a : (tensor<20x10xf32>, tensor<10x10xf32>) -> tensor<20x10xf32>
  %y = nn.matmul %h, %b : (tensor<20x10xf32>, tensor<10x10xf32>) -> tensor<20x10xf32>
  func.return %y : tensor<20x10xf32>
}
"""


@pytest.mark.parametrize(("overlap", "seconds"), [(1, 2.1), (0.5, 2.15), (0, 2.2)])
def test_the_first_gather_is_exposed_and_the_second_hides(overlap, seconds):
    """A product takes 1 s, and a gather 0.1 s."""
    link = Link("wire", 2, bandwidth=2000, latency=0)
    cluster = Cluster("hand", (("f32", 2000),), 10**6, 1e15, (link,), launch=0, overlap=overlap)
    pins = {"a": [2, 1], "b": [2, 1], "h": [[2, 1], [1, 1]], "y": [[2, 1], [1, 1]]}
    plan = parcomp.parallelize(parcomp.parse(TWO_LAYERS), cluster=cluster, pins=pins).plan
    assert plan.step_seconds == pytest.approx(seconds)


STEPS = {"gpt": lambda: GPT.build(8), "llama": lambda: LLAMA.build(8), "loop": lambda: layers()[0]}


@pytest.mark.parametrize(("name", "seed"), [(name, seed) for seed, name in enumerate([*STEPS] * 2)])
def test_a_step_lies_between_its_busiest_stream_and_the_sum_of_both(name, seed):
    def planned(overlap):
        cluster = dataclasses.replace(slow(2, 2), overlap=overlap)
        options = {"cluster": cluster, "optimizer": "adam", "random_plan": seed}
        return parcomp.parallelize(STEPS[name](), **options).plan

    serial, hidden = planned(0), planned(1)
    (timeline,) = hidden.rows.timing.stages
    traffic, work = timeline.busy(LINK), timeline.busy(COMPUTE) - timeline.totals[COMPUTE, EXPOSED]
    assert work >= sum(op.cost for op in hidden.rows.ops) * (1 - 1e-9)
    assert max(work, traffic) <= hidden.step_seconds < serial.step_seconds
    assert serial.step_seconds == pytest.approx(work + traffic)


def with_plain_rings(name):
    return dataclasses.replace(Cluster.named(name), protocols=(), overlap=0.8)


@pytest.mark.parametrize(
    ("cluster", "error"),
    [
        ("h100:1x8", 0.03),
        (with_plain_rings("a100:4x8"), 0.03),
        # Wide rings make it gather in two steps, between which the link idles more than estimated.
        ("a100:4x8", 0.05),
    ],
    ids=["one host", "plain rings", "wide rings"],
)
def test_the_estimate_of_the_search_is_near_the_simulation(cluster, error):
    network = Transformer(3, 4096, 32, 11008, 32000, 2048, gated=True)
    plan = parcomp.parallelize(network.build(32), cluster=cluster, optimizer="adam").plan
    assert plan.step_seconds == pytest.approx(plan._outcome.cost, rel=error)
    assert all(plan.step_seconds <= x.step_seconds for x in plan.baselines.values() if x.fits)
