"""Stopping after any pass, and going on from the printed text, gives the same program."""

from collections import Counter
from pathlib import Path

import pytest

import parcomp
from fuzz.programs import random_case
from parcomp import Objective, ParcompError
from parcomp.ir.builder import KINDS
from parcomp.ir.op import signature_of
from tests.commands import MLP, SMALL, call, chain
from tests.control import programs

SAMPLES = Path(__file__).parents[1] / "formats" / "v1"
LOWERING = ["shard", "insert-collectives", "fuse-collectives", "schedule", "verify-lowered"]
TIME = {"cluster": "a100:2x2"}

custom_op = pytest.fixture(autouse=True, scope="module")(programs.with_op_of_two_results)

NORMED = """\
func.func @main(%x: tensor<8x16xf32> {nn.role = "batch"}, \
%w: tensor<16x16xf32> {nn.role = "parameter"}) -> tensor<f32> {
  %fc = nn.matmul %x, %w : (tensor<8x16xf32>, tensor<16x16xf32>) -> tensor<8x16xf32>
  %soft = nn.softmax %fc dim 1 : (tensor<8x16xf32>) -> tensor<8x16xf32>
  %again = nn.matmul %soft, %w : (tensor<8x16xf32>, tensor<16x16xf32>) -> tensor<8x16xf32>
  %loss = nn.reduce_mean %again axes [0, 1] : (tensor<8x16xf32>) -> tensor<f32>
  func.return %loss : tensor<f32>
}
"""


def normed():
    return parcomp.parse(NORMED)


def stored(name):
    return lambda: parcomp.load(SAMPLES / name)


def deep():
    return chain("abcd", rows=64, width=256)


CASES = {
    "classic": (normed, {"optimizer": "adam", "fusion_bytes": "1KiB", "elementwise_follow": True}),
    "classic pins": (normed, {"train": True, "rank": 3, "pins": {"soft": [[2, 2]], "w": [2, 1]}}),
    "plain boundaries": (
        lambda: chain("a", rows=8, width=6),
        {"devices": 4, "plain_boundaries": True, "pins": {"a": [[1, 1], [1, 4]]}},
    ),
    "time": (normed, {**TIME, "optimizer": "adam", "clip_norm": 1.0, "plain_boundaries": True}),
    "time pins": (
        normed,
        {
            **TIME,
            "optimizer": "momentum",
            "pins": {
                "soft": [[2, 1]],
                "arg1": [4, 1],
                "w.velocity": [1, 2],
                "again$grad$0": [[1, 2], [1, 2]],
            },
        },
    ),
    "data-parallel": (normed, {**TIME, "train": True, "mode": "data-parallel", "rank": 1}),
    "memory limit": (
        deep,
        {
            **TIME,
            "objectives": [Objective(loss=None)],
            "mode": "semi-auto",
            "pins": {f"w{i}": [4, 1] for i in range(4)} | {"cotangent0": [4, 1]},
            "memory_limit": "1400KiB",
        },
    ),
    "imported": (stored("jax-step.mlir"), {"devices": 2, "memory_limit": "20KiB"}),
    "plan file": (stored("jax-step.mlir"), {"plan": SAMPLES / "jax-step-plan.json"}),
    "classic plan file": (stored("model.mlir"), {"plan": SAMPLES / "plan.json"}),
}


def printed_after_each_pass(module, options):
    seen, texts = Counter(), {}

    def keep(name, current):
        seen[name] += 1
        texts[name if seen[name] == 1 else f"{name}:{seen[name]}"] = parcomp.to_text(current)

    return parcomp.PassManager(**options).run(module, keep), texts


def check_resuming(module, options, stopping=True):
    program, texts = printed_after_each_pass(module, options)
    wanted, names = parcomp.to_text(program.lowered), list(texts)
    for position, (name, text) in enumerate(texts.items()):
        if stopping:
            stopped = parcomp.parallelize(module, stop_after=name, **options)
            assert parcomp.to_text(stopped.lowered) == text, name
        resumed = parcomp.parallelize(parcomp.parse(text), start_after=name, **options)
        assert parcomp.to_text(resumed.lowered) == wanted, name
        rest = names[position + 1 :]
        if set(rest) <= {*LOWERING, "specialize-rank"}:
            passes = [f"{n}{{rank={options['rank']}}}" if "rank" in n else n for n in rest]
            bare = parcomp.PassManager(passes).run(parcomp.parse(text))
            assert parcomp.to_text(bare.lowered) == wanted, f"{name}, without options"


@pytest.mark.parametrize("case", CASES)
def test_resuming_after_any_pass_gives_the_same_program(case):
    make, options = CASES[case]
    check_resuming(make(), options)


@pytest.mark.filterwarnings("ignore::parcomp.ParcompWarning")
@pytest.mark.parametrize("seed", range(16))
def test_random_programs_resume(seed):
    case = random_case(seed, searched=0)
    options = dict(case.options)
    if options.pop("gradients", False):
        options["objectives"] = [Objective(loss=None)]
    check_resuming(case.module, options, stopping=False)


@pytest.mark.parametrize(("name", "options"), [("calls", {"devices": 4}), ("nested", TIME)])
def test_programs_with_loops_and_calls_resume(name, options):
    options = {**options, "train": True, "random_plan": 1}
    check_resuming(programs.PROGRAMS[name]()[0], options, stopping=False)


def gathers(program):
    return parcomp.to_text(program.lowered).count("dist.all_gather")


def test_a_sharded_weight_is_gathered_again_after_resuming():
    options = CASES["memory limit"][1]
    sharded = parcomp.to_text(parcomp.parallelize(deep(), stop_after="shard", **options).lowered)
    lowering = parcomp.PassManager("insert-collectives")
    assert gathers(lowering.run(parcomp.parse(sharded))) == 7
    unscoped = sharded.replace(" scope forward", "").replace(" scope backward", "")
    assert gathers(lowering.run(parcomp.parse(unscoped))) == 4


def test_a_module_without_scopes_or_a_plan_follows_the_options():
    """Release 1 printed neither `scope` nor `dist.lowering`."""
    options = CASES["memory limit"][1]
    module = parcomp.parallelize(deep(), stop_after="shard", **options).lowered
    del module.attributes["dist.lowering"]
    for op in module.walk():
        op.attributes.pop("scope", None)
    assert gathers(parcomp.PassManager("insert-collectives", **TIME).run(module)) == 7
    assert gathers(parcomp.PassManager("insert-collectives").run(module)) == 4


@pytest.mark.parametrize("options", [{"devices": 4}, TIME])
def test_the_plan_is_built_from_the_placed_module(options, tmp_path):
    options = {**options, "optimizer": "adam"}
    whole = parcomp.parallelize(normed(), **options).plan
    placed = parcomp.parallelize(normed(), stop_after="search-strategies", **options).lowered
    module = parcomp.parse(parcomp.to_text(placed))
    plan = parcomp.parallelize(module, start_after="search-strategies", **options).plan
    assert (plan.cost, plan.lower_bound) == pytest.approx((whole.cost, whole.lower_bound))
    for key in ("optimal", "space", "slices", "peak_memory", "bytes_sent", "fusion"):
        assert getattr(plan, key) == getattr(whole, key), key
    assert plan.explain("fc")[0].cost == pytest.approx(whole.explain("fc")[0].cost)
    whole.save(tmp_path / "whole.json")
    plan.save(tmp_path / "resumed.json")
    assert (tmp_path / "resumed.json").read_text() == (tmp_path / "whole.json").read_text()


def test_a_plan_is_not_priced_for_another_cluster():
    placed = parcomp.parallelize(normed(), stop_after="search-strategies", cluster="h100:1x4")
    program = parcomp.PassManager("shard,insert-collectives").run(placed.lowered)
    assert program.verify().ok
    with pytest.raises(ParcompError, match="planned for the cluster h100:1x4"):
        _ = program.plan


def test_a_prerequisite_is_a_place_to_stop_and_to_start():
    passes, module = "default-strategies,shard", parcomp.parse(SMALL)
    stopped = parcomp.PassManager(passes, stop_after="decompose").run(module).lowered
    assert "reduce_mean" not in parcomp.to_text(stopped) and "dist.local" not in stopped.attributes
    resumed = parcomp.PassManager(passes, start_after="decompose").run(stopped).lowered
    whole = parcomp.PassManager(passes).run(module).lowered
    assert parcomp.to_text(resumed) == parcomp.to_text(whole)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--stop-after shrad", "has no pass 'shrad'; it runs apply-pins, search-strategies"),
        ("--stop-after shard:2", "has no pass 'shard:2'"),
        ("--stop-after shard:0", "stop_after must name a pass"),
        ("--start-after search-strategies", "skips search-strategies, which has not run"),
        ("--start-after autodiff --train --cost-model time", "skips autodiff, which has not run"),
        ("--start-after decompose --stop-after apply-pins --cost-model time", "comes before"),
    ],
)
def test_a_wrong_place_is_refused(flags, message):
    assert message in call(f"parcomp-opt --auto-parallel {MLP} {flags}").error


def test_stopping_needs_a_pipeline():
    assert "add --auto-parallel" in call(f"parcomp-opt {MLP} --stop-after shard").error


def test_equal_ops_share_a_signature_however_many_others_come_between():
    def relu(size):
        return signature_of(KINDS["nn.relu"], (parcomp.Spec((size,), "f32"),), {})

    first = relu(1)
    for size in range(2, 20_000):
        relu(size)
    assert relu(1) is first
