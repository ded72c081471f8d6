"""Loops, calls and several results through every pass and engine, against JAX's own gradients."""

from functools import cache, partial

import numpy as np
import pytest

import parcomp
from parcomp.analysis.liveness import memory_profile
from parcomp.engines.interpreter import interpret
from parcomp.engines.simulator import Simulator
from parcomp.ir.function import Function
from parcomp.sharding.shards import cut
from tests.control import programs
from tests.control.programs import PROGRAMS, arrays
from tests.search.test_timed import slow
from tests.torch.ranks import run_on_ranks

jax = pytest.importorskip("jax")

GRADIENTS = parcomp.Objective()
each_program = pytest.mark.parametrize("name", PROGRAMS)
custom_op = pytest.fixture(autouse=True, scope="module")(programs.with_op_of_two_results)


@cache
def expected(name):
    twin = partial(PROGRAMS[name]()[1], jax.numpy)
    loss, grads = jax.value_and_grad(twin, (1, 2))(*arrays())
    return [loss, *grads]


def planned(name, **options):
    return parcomp.parallelize(PROGRAMS[name]()[0], objectives=GRADIENTS, **options)


def assert_right(name, results):
    for result, wanted in zip(results, expected(name), strict=True):
        np.testing.assert_allclose(result, wanted, atol=1e-4 * np.abs(wanted).max())


def loops_in(module):
    return sum(op.has_body for op in Function(module).walk())


@each_program
@pytest.mark.parametrize("generic", [False, True])
def test_printed_text_reads_back(name, generic):
    for module in PROGRAMS[name]()[0], planned(name, cluster=slow(4), random_plan=1).lowered:
        text = parcomp.to_text(module, generic=generic, locations=True)
        assert parcomp.to_text(parcomp.parse(text)) == parcomp.to_text(module)


@each_program
@pytest.mark.parametrize("passes", ["", "inline,", "unroll,"])
def test_gradients_on_one_device(name, passes):
    manager = parcomp.PassManager(f"{passes}autodiff", objectives=GRADIENTS)
    assert_right(name, interpret(manager.run(PROGRAMS[name]()[0]).lowered, arrays()))


@each_program
@pytest.mark.parametrize("devices", [4, 6])
def test_random_plans_are_right_and_hold_their_memory(name, devices):
    for seed in range(8):
        program = planned(name, cluster=slow(devices), random_plan=seed)
        assert_right(name, program.run(arrays()))
        function, simulator = Function(program.lowered), Simulator()
        arriving = zip(arrays(), function.arguments)
        shards = [[cut(x, a.layout, rank) for rank in range(devices)] for x, a in arriving]
        simulator.run(program.lowered, shards)
        assert simulator.peak_bytes == pytest.approx(memory_profile(function).max(), rel=0.1)


@each_program
@pytest.mark.parametrize("mode", ["auto", "data-parallel", "propagate"])
@pytest.mark.parametrize("machine", [{"devices": 4}, {"cluster": slow(2, 2)}])
def test_every_mode_and_cost_model(name, mode, machine):
    program = planned(name, mode=mode, **machine)
    assert_right(name, program.run(arrays()))
    assert program.verify().ok


@each_program
def test_the_time_model_prices_what_the_loops_send(name):
    plan = planned(name, cluster=slow(2), mode="data-parallel").plan
    assert plan.bytes_sent == pytest.approx(plan.baselines["data-parallel"].bytes_sent, abs=2)


def test_a_loop_is_planned_as_well_as_its_unrolled_form():
    unrolled = parcomp.PassManager("unroll").run(programs.layers()[0]).lowered
    flat = parcomp.parallelize(unrolled, cluster=slow(2), objectives=GRADIENTS)
    rolled = planned("layers", cluster=slow(2))
    assert (loops_in(rolled.lowered), loops_in(flat.lowered)) == (2, 0)
    assert rolled.plan.step_seconds == pytest.approx(flat.plan.step_seconds, rel=0.25)


def test_an_op_in_a_loop_costs_as_much_as_all_its_unrolled_copies():
    def seconds_in_products(module):
        rows = parcomp.parallelize(module, cluster=slow(2), mode="data-parallel").plan.rows.ops
        return sum(row.cost for row in rows if row.kind == "nn.matmul")

    rolled = programs.nested()[0]
    flat = parcomp.PassManager("unroll").run(rolled).lowered
    assert seconds_in_products(rolled) == pytest.approx(seconds_in_products(flat))


def through_a_second_result():
    b = parcomp.Builder()
    x, first, last = (b.input(parcomp.Spec((8, 8), "f32")) for _ in range(3))
    _, sums = b.square_and_sum(b.matmul(x, first), name="both")
    loss = b.reduce_sum(b.matmul(b.mul(x, sums), last), axes=(0, 1))
    weights = [parcomp.Argument(name, "parameter") for name in ("first", "last")]
    return parcomp.build(b, [parcomp.Argument("x", "batch"), *weights], [loss])


def test_the_classic_model_prices_the_reduction_of_a_second_result():
    options = {"devices": 2, "mode": "data-parallel", "alpha": 1, "beta": 0}
    plan = parcomp.parallelize(through_a_second_result(), **options).plan
    assert ("all_reduce", "both") in [(priced.kind, priced.op) for priced in plan.priced]
    (row,) = (row for row in plan.rows.ops if row.name == "both")
    assert row.cost == 4 * 8 * 4 + 8 * 4


@pytest.mark.parametrize("distance", ["longest_path", "wave_sum"])
def test_the_way_to_a_gradient_leads_through_a_second_result(distance):
    options = {"devices": 2, "mode": "data-parallel", "fusion_bytes": 1}
    module = through_a_second_result()
    program = parcomp.parallelize(module, objectives=GRADIENTS, fusion_distance=distance, **options)
    assert program.plan.fusion == {"first": 1, "last": 2}


def test_a_pin_reaches_into_a_loop_and_a_plan_file_keeps_it(tmp_path):
    pinned = planned("layers", cluster=slow(4), pins={"up": [[1, 2], [2, 2]]})
    pinned.plan.save(tmp_path / "plan.json")
    again = planned("layers", plan=tmp_path / "plan.json")
    assert again.plan.strategies["up"] == [[1, 2], [2, 2]]
    assert parcomp.to_text(again.lowered).count("dist.") == parcomp.to_text(pinned.lowered).count(
        "dist."
    )


@each_program
@pytest.mark.parametrize("engine", ["xla", "torch"])
def test_engines_keep_loops_rolled(name, engine):
    program = planned(name, cluster=slow(2), random_plan=3)
    if engine == "xla":
        assert program.emit("stablehlo").count("stablehlo.while") == loops_in(program.lowered)
        assert_right(name, program.run(arrays(), engine))
    else:
        assert program.emit("torch").count("def loop_body") == loops_in(program.lowered)
        assert_right(name, run_on_ranks(program, arrays()))
