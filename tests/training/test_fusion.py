"""Buckets get the documented groups, really merge, and go as soon as they can."""

import pytest

import parcomp
from parcomp import nn
from parcomp.analysis.liveness import memory_profile
from parcomp.ir.function import Function
from tests.training.support import ops_named

DEPTH, WEIGHT_BYTES = 6, 8 * 8 * 4
TIMING = {"fusion_algorithm": 2, "fusion_inherent_time": 1, "fusion_bandwidth": 1}

# Each matmul's work is 32 + 256 and the loss's is 36, so the positions are 1764, 1476, ..., 324.
GROUPS = {
    # H = 1323; the spans below it end at 661.5 and 1323.
    "shares": ({"fusion_algorithm": 1, "fusion_times": 3, "fusion_tail_percent": 0.25}, "112233"),
    "no tail": ({"fusion_algorithm": 1, "fusion_times": 2, "fusion_tail_percent": 0}, "222222"),
    # A budget of 100 elements takes two weights; they span 288 of work, which hides 143 elements.
    "timing": (TIMING | {"fusion_tail_time": 101, "fusion_computation_time": 0.5}, "112223"),
    "nothing to hide behind": (TIMING | {"fusion_tail_time": 2}, "122222"),
    "size": ({"fusion_bytes": 3 * WEIGHT_BYTES - 1}, "112233"),
    "one bucket": ({"fusion_bytes": "1MiB"}, "111111"),
}


def chain(**options):
    net = nn.Sequential(*(nn.Dense(8, 8, bias=False) for _ in range(DEPTH)), nn.l2_loss)
    module = nn.trace(net, nn.Batch((8, 8)))
    return parcomp.parallelize(module, **{"mode": "semi-auto", "optimizer": "momentum"} | options)


def gradient_all_reduces(program):
    return [op for op in ops_named(program.lowered, "dist.all_reduce") if op.phase != "forward"]


@pytest.mark.parametrize("name", GROUPS)
def test_a_bucket_is_one_all_reduce_of_one_buffer(name):
    options, groups = GROUPS[name]
    program = chain(**options)
    assert program.plan.fusion == {f"{i}.weight": int(group) for i, group in enumerate(groups)}
    sizes = [groups.count(group) * WEIGHT_BYTES for group in sorted(set(groups), reverse=True)]
    assert [op.signature.spec.nbytes for op in gradient_all_reduces(program)] == sizes
    assert program.verify().ok


@pytest.mark.parametrize("clip_norm", [None, 0.1])
@pytest.mark.parametrize("name", GROUPS)
def test_a_bucket_goes_right_after_its_last_gradient(name, clip_norm):
    options, groups = GROUPS[name]
    program = chain(**options, clip_norm=clip_norm)
    ops = Function(program.lowered).ops
    reductions, done = gradient_all_reduces(program), 0
    assert len(reductions) == len(set(groups))
    for reduction in reductions:
        done += reduction.signature.spec.nbytes // WEIGHT_BYTES
        before = ops[: ops.index(reduction)]
        products = [op for op in before if op.name == "nn.dot" and op.phase == "backward"]
        # Only weight gradients have a weight's shape, as a device holds one row of the batch.
        assert sum(op.signature.spec.shape == (8, 8) for op in products) == done
        assert products[-1].signature.spec.shape == (8, 8)


@pytest.mark.parametrize(
    "options",
    [{}, {"fusion_algorithm": 3}, {"fusion_algorithm": 1, "fusion_times": 1}],
    ids=str,
)
def test_fusion_off(options):
    program = chain(**options)
    assert program.plan.fusion == {}
    assert len(gradient_all_reduces(program)) == DEPTH


def test_a_bucket_has_an_all_reduce_for_each_set_of_devices():
    pins = {"0": [[1, 1], [8, 1]], "1": [[2, 1], [4, 1]], "2": [[2, 1], [4, 1]]}
    program = chain(pins=pins, fusion_bytes="1MiB")
    assert program.plan.fusion == {f"{i}.weight": 1 for i in range(1, DEPTH)}
    fused = [c for c in program.plan.collectives if "gradients" in c.reason]
    sizes = [(c.group_size, c.bytes) for c in fused]
    assert sizes == [(8, 3 * WEIGHT_BYTES), (2, WEIGHT_BYTES // 2)]
    assert program.verify().ok


@pytest.mark.parametrize("seed", range(8))
def test_buckets_under_random_plans(seed):
    options, _ = list(GROUPS.values())[seed % len(GROUPS)]
    assert chain(random_plan=seed, devices=(8, 6, 4)[seed % 3], **options).verify().ok


@pytest.mark.parametrize("cost_model", ["classic", "time"])
def test_groups_are_cut_to_keep_the_memory_limit(cost_model):
    options = {"cost_model": cost_model, "mode": "data-parallel", "optimizer": "sgd"}
    groups = {"fusion_algorithm": 1, "fusion_times": 2, "fusion_tail_percent": 0}

    def peak(program):
        return memory_profile(Function(program.lowered)).max()

    limit = int(peak(chain(**groups, **options, stop_after="fuse-collectives"))) - 1
    with pytest.warns(parcomp.ParcompWarning, match="fusion groups do not fit"):
        program = chain(memory_limit=limit, **groups, **options)
    assert peak(program) <= limit and program.plan.fits and program.verify().ok
