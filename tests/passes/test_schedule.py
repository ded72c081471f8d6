"""Waits and barriers, on whole training steps. lit_tests/passes/schedule has the single cases."""

import numpy as np
import pytest

import parcomp
from benchmarks.estimates import gathers_beside_products
from benchmarks.memory_engines import xla_peak
from benchmarks.networks import Transformer
from parcomp.analysis.liveness import memory_profile
from parcomp.dialects.dist import BarrierOp, WaitOp, is_async, is_collective
from parcomp.ir.function import Function
from parcomp.passes.lowering.schedule import with_schedule
from parcomp.sharding.layout import group as group_of
from tests.control.programs import layers
from tests.search.test_timed import GPT, LLAMA, simulated_peak, slow

STEPS = {
    "gpt": lambda: GPT.build(8),
    "llama": lambda: LLAMA.build(8),
    "loop": lambda: layers()[0],
}


def before_and_after(name, seed, room=None):
    """`room` is the memory limit, over the peak before the schedule."""
    options = {"cluster": slow(2, 2), "optimizer": "adam", "fusion_bytes": 1 << 8 + 2 * seed}
    options |= {"random_plan": seed} if seed else {"mode": "data-parallel"}
    before = parcomp.parallelize(STEPS[name](), stop_after="fuse-collectives", **options)
    limit = room and int(room * memory_profile(Function(before.lowered)).max())
    manager = parcomp.PassManager("schedule,verify-lowered", memory_limit=limit)
    return before, manager.run(before.lowered)


def most_groups_in_flight(function):
    in_flight, most = {}, 0
    for op in function.walk():
        if isinstance(op, WaitOp):
            del in_flight[op.inputs[0]]
        elif is_collective(op):
            attrs = op.signature.attrs
            axes = attrs.get("over") or sum(attrs["source"], ())
            group = frozenset(group_of(0, tuple(axis for axis in axes if axis.stride)))
            most = max(most, len({group, *in_flight.values()}))
            if is_async(op):
                in_flight[op.result] = group
    return most


@pytest.mark.parametrize(("seed", "room"), [(0, 1), (1, 1.01), (2, 1), (3, 1.03), (4, 10)])
@pytest.mark.parametrize("name", STEPS)
def test_a_schedule_keeps_the_results_the_limit_and_one_group_at_a_time(name, seed, room):
    before, after = before_and_after(name, seed, room)
    old, new = Function(before.lowered), Function(after.lowered)
    assert name == "loop" or any(isinstance(op, WaitOp) for op in new.walk())
    assert memory_profile(new).max() <= min(room, 1.3) * memory_profile(old).max()
    assert simulated_peak(after) == pytest.approx(memory_profile(new).max(), rel=0.1)
    assert most_groups_in_flight(new) == 1
    rng = np.random.default_rng(seed)
    arrays = [rng.random(spec.shape).astype(f"{spec.dtype[0]}4") for spec in old.input_specs]
    for result, wanted in zip(after.run(arrays), before.run(arrays), strict=True):
        np.testing.assert_array_equal(result, wanted)
    again = parcomp.PassManager("schedule").run(parcomp.parse(parcomp.to_text(after.lowered)))
    assert parcomp.to_text(again.lowered) == parcomp.to_text(after.lowered)


def test_a_step_that_repeats_nothing_has_no_barrier():
    _, after = before_and_after("llama", 0)
    assert not any(isinstance(op, BarrierOp) for op in Function(after.lowered).walk())


def test_scheduled_gradients_cannot_be_fused_again():
    _, after = before_and_after("llama", 0)
    with pytest.raises(parcomp.ParcompError, match="run fuse-collectives before schedule"):
        parcomp.PassManager("fuse-collectives").run(after.lowered)


def test_nine_gathers_of_weights_in_ten_travel_beside_a_product():
    network = Transformer(4, 1024, 8, 2816, 8000, 1024, gated=True)
    options = {"cluster": "h100:1x8", "optimizer": "adam", "micro_batches": 1, "recompute": "none"}
    ample = parcomp.parallelize(network.build(8), **options).plan
    program = parcomp.parallelize(
        network.build(8), memory_limit=ample.baselines["fsdp"].peak_memory, **options
    )
    hidden, gathers = gathers_beside_products(Function(program.lowered))
    assert gathers > 40 and hidden >= 0.9 * gathers


def test_a_loop_adds_a_gradient_to_its_sum_only_after_other_products():
    network = Transformer(4, 1024, 8, 2816, 8000, 1024, gated=True)
    options = {"cluster": "h100:1x8", "optimizer": "adam", "micro_batches": 2, "recompute": "none"}
    ample = parcomp.parallelize(network.build(32), **options).plan
    limit = ample.baselines["fsdp"].peak_memory
    program = parcomp.parallelize(network.build(32), memory_limit=limit, **options)
    in_loop = [op for op in Function(program.lowered).walk() if op.runs > 1]
    reductions = [op for op in in_loop if op.name == "dist.reduce_scatter"]
    assert len(reductions) > 3 and sum(map(is_async, reductions)) >= len(reductions) - 2


@pytest.mark.parametrize("cluster", ["h100:9x", 7, "version = 1"])
def test_a_damaged_record_of_the_cluster_is_refused(cluster):
    before, _ = before_and_after("loop", 0)
    function = Function(before.lowered)
    function.set("dist.lowering", function.setting("dist.lowering") | {"cluster": cluster})
    with pytest.raises(parcomp.ParcompError, match=r"cluster in dist\.lowering"):
        parcomp.PassManager("schedule").run(before.lowered)


def test_an_engine_schedules_a_program_without_raising_its_peak():
    before, _ = before_and_after("llama", 1)
    followed = with_schedule(before.lowered)
    assert any(map(is_async, followed.walk()))
    assert memory_profile(followed).max() <= before.plan.peak_memory


def test_a_collective_that_nothing_reads_holds_no_memory_beyond_the_limit():
    whole = "{dist.layout = #dist.layout<[[]]>, dist.whole = [%d]}"
    module = parcomp.parse(f"""
    builtin.module attributes {{dist.devices = 4, dist.local = true}} {{
      func.func @main(%a: tensor<64xf32> {whole % 64}, %b: tensor<8xf32> {whole % 8})
          -> (tensor<64xf32> {whole % 64}) {{
        %g = dist.all_gather %b over [4:1] dim 0 : (tensor<8xf32>) -> tensor<32xf32>
        %y = nn.tanh %a : (tensor<64xf32>) -> tensor<64xf32>
        func.return %y : tensor<64xf32>
      }}
    }}""")
    limit = int(memory_profile(Function(module)).max())
    scheduled = parcomp.PassManager("schedule", memory_limit=limit).run(module).lowered
    assert memory_profile(Function(scheduled)).max() == limit


def test_a_plan_that_stops_after_shard_has_the_collectives_and_the_time_of_the_whole():
    options = {"cluster": slow(4), "optimizer": "adam", "random_plan": 3}
    whole = parcomp.parallelize(STEPS["loop"](), **options).plan
    stopped = parcomp.parallelize(STEPS["loop"](), stop_after="shard", **options).plan
    assert (stopped.bytes_sent, stopped.step_seconds) == (whole.bytes_sent, whole.step_seconds)


def test_xla_does_not_put_off_the_gradients_whose_reductions_are_under_way():
    pytest.importorskip("jax")
    network = Transformer(4, 256, 4, 768, 2048, 128, gated=True, key_heads=2, dtype="f32")
    options = {"cluster": "a100:1x8", "optimizer": "adam", "recompute": "full"}
    program = parcomp.parallelize(network.build(64), **options)
    assert xla_peak(program) <= 1.25 * program.plan.peak_memory
