"""The plan in words, MFU and the kinds of memory, against figures worked out by hand."""

import dataclasses

import pytest

import parcomp
from parcomp import Argument, Spec
from parcomp.ir.function import Function
from parcomp.report.text import plan_text
from tests.commands import MLP, call

FC1, FC2 = 2 * 48 * 768 * 3072, 2 * 48 * 3072 * 24
STEP_FLOPS = 2 * FC1 + 3 * FC2  # The data needs no gradient.
WEIGHT_BYTES = 4 * (768 * 3072 + 3072 + 3072 * 24)
H100_F32, H100_BF16 = 494e12, 989e12


def planned(module=None, **options):
    return parcomp.parallelize(module or parcomp.load(MLP), **options).plan


def layers(count=4, centred=False, rows=16):
    """Sequences of 32 through dense layers. Centring them needs the mean of the whole batch."""
    b = parcomp.Builder()
    x, arguments = b.input(Spec((rows, 32, 64), "f32")), [Argument("x", batch_dim=0)]
    for n in range(count):
        arguments.append(Argument(f"net.{n}.fc.weight", "parameter"))
        x = b.matmul(x, b.input(Spec((64, 64), "f32")), name=f"net.{n}.fc.matmul")
        x = b.mul(x, b.tanh(x, name=f"net.{n}.act.tanh"), name=f"net.{n}.act.mul")
    if centred:
        x = b.sub(x, b.reduce_sum(x, axes=(0,), keep_dims=True, name="total"))
    return parcomp.build(b, arguments, [b.reduce_mean(b.mul(x, x), axes=(0, 1, 2))])


def flops_behind(plan, peak=H100_F32):
    return plan.mfu * plan.step_seconds * plan.devices * peak


@pytest.mark.parametrize("options", [{}, {"micro_batches": 5}, {"mode": "data-parallel"}])
def test_mfu_is_the_models_arithmetic_over_the_data_sheet(options):
    plan = planned(cluster="h100:1x5", train=True, **options)
    assert flops_behind(plan) == pytest.approx(STEP_FLOPS)


def test_mfu_takes_the_peak_of_the_compute_dtype():
    plan = planned(cluster="h100:1x2", train=True, precision="bf16-mixed")
    assert flops_behind(plan, H100_BF16) == pytest.approx(STEP_FLOPS)
    assert plan.summary.endswith("bf16-mixed precision")


def test_further_loops_are_named_and_are_no_part_of_mfu():
    options = {"micro_batches": 3, "mode": "data-parallel"}
    plan = planned(layers(centred=True), cluster="h100:1x2", train=True, **options)
    assert flops_behind(plan) == pytest.approx((3 * 4 - 1) * 2 * 16 * 32 * 64 * 64)
    assert "3 micro-batches of up to 6, 3 a device" in plan.summary
    assert "further loops, as later ops need all of total" in plan.summary


def test_replays_are_named_by_module_and_are_no_part_of_mfu():
    module = layers()
    for op in Function(module).ops:
        if op.label in ("net.1.fc.matmul", "net.2.fc.matmul"):
            op.set_attribute("recompute", True)
    plan = planned(module, cluster="h100:1x2", train=True, mode="data-parallel")
    assert flops_behind(plan) == pytest.approx((3 * 4 - 1) * 2 * 16 * 32 * 64 * 64)
    assert "; recomputed: fc x2 (18.2% more arithmetic)" in plan.summary


def test_a_module_whose_products_are_kept_is_recomputed_in_part():
    b = parcomp.Builder()
    x, weight = b.input(Spec((8, 64), "f32")), b.input(Spec((64, 64), "f32"))
    y = b.tanh(b.matmul(x, weight, name="net.matmul"), name="net.tanh", recompute=True)
    arguments = [Argument("x", batch_dim=0), Argument("net.weight", "parameter")]
    module = parcomp.build(b, arguments, [b.reduce_mean(b.mul(y, y), axes=(0, 1))])
    assert "; recomputed: part of net" in planned(module, cluster="h100:1x2", train=True).summary


def test_a_loop_that_only_counts_labels_is_not_named():
    b = parcomp.Builder()
    x, mask, weight = (b.input(Spec((64, 64), "f32")) for _ in range(3))
    total, count = (b.reduce_sum(t, axes=(0, 1)) for t in (b.mul(b.matmul(x, weight), mask), mask))
    arguments = [Argument("x", batch_dim=0), Argument("mask"), Argument("weight", "parameter")]
    module = parcomp.build(b, arguments, [b.div(total, count)])
    program = parcomp.parallelize(module, cluster="h100:1x2", train=True, micro_batches=2)
    assert sum(op.name == "control.scan" for op in Function(program.lowered).ops) == 2
    assert "further" not in program.plan.summary


def test_a_plan_file_gives_the_same_mfu(tmp_path):
    first = call(f"parcomp plan {MLP} --cluster h100:1x2 --train --json -o {tmp_path}/p.json").json
    again = call(f"parcomp plan {MLP} --train --json --plan {tmp_path}/p.json").json
    assert again["mfu"] == pytest.approx(first["mfu"]) and again["summary"] == first["summary"]


def test_other_rates_are_not_called_a_data_sheet():
    cluster = dataclasses.replace(parcomp.Cluster.named("h100:1x2"), flops=(("f32", 1e12),))
    plan = planned(cluster=cluster, train=True)
    assert flops_behind(plan, 1e12) == pytest.approx(STEP_FLOPS)
    assert "reached rate of 1 TFLOP/s in f32" in plan_text(plan)


@pytest.mark.parametrize("cost_model", ["classic", "time"])
@pytest.mark.parametrize(
    ("strategy", "words"),
    [
        ([[8, 1, 1], [1, 1]], "data parallel 8 ways;"),
        ([[1, 8, 1], [1, 1]], "sequence split 8 ways;"),
        ([[2, 1, 1], [1, 4]], "data parallel 2 ways x tensor parallel 4 ways;"),
        ([[1, 1, 2], [2, 1]], "tensor parallel 2 ways x repeated on 4 devices;"),
    ],
)
def test_the_words_follow_the_placements(cost_model, strategy, words):
    plan = planned(layers(1), cost_model=cost_model, pins={"net.0.fc.matmul": strategy})
    assert plan.summary.startswith(words)


def test_a_mixture_gives_its_shares():
    pins = {f"net.{n}.fc.matmul": [[8, 1, 1], [1, 1]] for n in range(3)}
    plan = planned(layers(), pins=pins | {"net.3.fc.matmul": [[1, 1, 1], [1, 8]]})
    assert plan.rows.clauses[:2] == [
        "data parallel 8 ways for 75% of the arithmetic",
        "tensor parallel 8 ways for 25% of the arithmetic",
    ]


def test_sharded_weights_that_are_used_whole_are_fsdp():
    pins = {"net.0.fc.matmul": [[8, 1, 1], [1, 1]], "net.0.fc.weight": [8, 1]}
    summary = planned(layers(1), cost_model="time", pins=pins).summary
    assert "weights sharded 8 ways; weights gathered for each use (FSDP)" in summary


@pytest.mark.parametrize("cost_model", ["classic", "time"])
def test_memory_by_kind_sums_to_the_peak(cost_model):
    options = {"mode": "data-parallel", "optimizer": "adam", "devices": 2}
    plan = planned(layers(rows=512), cost_model=cost_model, **options)
    sizes, weights = plan.memory_by_kind, 4 * 4 * 64 * 64
    assert sum(sizes.values()) == sum(held.bytes for held in plan.rows.held) == plan.peak_memory
    assert sizes["weights"] == weights
    assert sizes["optimizer_state"] == pytest.approx(2 * weights, abs=4)
    assert sizes["gradients"] <= weights
    assert sizes["activations"] >= 5 * 4 * 256 * 32 * 64


def test_running_sums_are_gradients():
    options = {"mode": "data-parallel", "micro_batches": 2, "train": True}
    sizes = planned(layers(rows=512), cluster="a100:1x2", **options).memory_by_kind
    assert sizes["gradients"] == pytest.approx(4 * 4 * 64 * 64, rel=0.3)


def test_inference_has_no_gradients():
    plan = planned(cluster="a100:1x2", mode="data-parallel")
    assert plan.memory_by_kind["weights"] == WEIGHT_BYTES
    assert plan.memory_by_kind["gradients"] == plan.memory_by_kind["optimizer_state"] == 0
    assert f"{48 / plan.step_seconds:,.0f} examples a second" in plan_text(plan)


@pytest.mark.parametrize("donated", [(0, 1), ()])
def test_an_imported_step_needs_no_roles(donated):
    jax = pytest.importorskip("jax")

    def step(w, velocity, x):
        loss, grad = jax.value_and_grad(lambda w: jax.numpy.tanh(x @ w).mean())(w)
        velocity = 0.9 * velocity + grad
        return w - velocity, velocity, loss

    shapes = [jax.ShapeDtypeStruct(shape, "float32") for shape in ((8, 24), (8, 24), (4096, 8))]
    text = jax.jit(step, donate_argnums=donated).lower(*shapes).as_text()
    sizes = planned(parcomp.from_stablehlo(text), devices=2, mode="data-parallel").memory_by_kind
    assert sizes["weights"] == sizes["optimizer_state"] == 4 * 8 * 24


def test_rows_are_modules_folded_by_layer():
    plan = planned(
        layers(12), cluster="a100:1x2", mode="data-parallel", train=True, micro_batches=2
    )
    text, everything = plan_text(plan), plan_text(plan, fold=False)
    assert "net.*.fc x12 " in text and "net.3.fc.matmul " not in text
    assert "net.3.fc.matmul " in everything and "micro_batches$operand" not in everything
    assert sum(row.cost for row in plan.rows.modules) <= plan.cost


@pytest.mark.parametrize(("rows", "words"), [(24, "of 8, 4 a device"), (9, "of 3, up to 2 a")])
def test_micro_batches_give_their_size_first(rows, words):
    options = {"micro_batches": 3, "mode": "data-parallel", "train": True}
    assert f"3 micro-batches {words}" in planned(layers(rows=rows), devices=2, **options).summary


def test_full_recomputation_is_of_whole_layers():
    assert "; whole layers recomputed" in planned(layers(), train=True, recompute="full").summary


def test_shares_account_for_the_rest():
    pins = {f"net.{n}.fc.matmul": [[8, 1, 1], [1, 1]] for n in range(2)}
    pins |= {"net.0.fc.weight": [8, 1], "net.1.fc.weight": [1, 1]}
    summary = planned(layers(2), cost_model="time", pins=pins).summary
    assert "50% of the weights gathered for each use (FSDP) and the rest used as stored" in summary


def test_traffic_counts_the_runs_of_collectives_in_loops():
    pins = {"net.0.fc.matmul": [[1, 1, 2], [2, 1]]}
    plan = planned(layers(1), devices=2, train=True, micro_batches=4, pins=pins)
    runs = sum(collective.runs for collective in plan.collectives)
    assert runs > len(plan.collectives) and f"in {runs} collective calls" in plan_text(plan)


def test_a_reduction_after_the_micro_batches_belongs_to_the_backward_pass():
    plan = planned(layers(2), devices=2, train=True, micro_batches=2, mode="data-parallel")
    gradients = [collective for collective in plan.collectives if "$update" in collective.reason]
    assert [collective.phase for collective in gradients] == ["backward"] * 2


def test_a_module_that_is_only_a_number_is_not_named():
    module = layers()
    for n, op in enumerate(op for op in Function(module).ops if op.name == "nn.matmul"):
        op.set_attribute("name", f"{n}.0.matmul")
        op.set_attribute("recompute", True)
    assert "; recomputed: matmul x4" in planned(module, cluster="h100:1x2", train=True).summary


def test_a_plan_prints_its_words():
    plan = planned(cluster="h100:1x2")
    assert str(plan).startswith(f"Plan for h100:1x2: {plan.summary}; ") and str(plan) in repr(plan)
