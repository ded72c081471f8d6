"""Cuts, times, memory, plan files and refusals of pipelines."""

import itertools
import re
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

import parcomp
from benchmarks.networks import Transformer
from parcomp import nn
from parcomp.ir.function import Function
from parcomp.passes.lowering.pipeline import Pipeline
from parcomp.pipeline.chunks import Chunks
from parcomp.pipeline.cuts import even_borders
from parcomp.pipeline.scheduler import makespan
from parcomp.report.page import plan_page
from parcomp.report.text import plan_text
from parcomp.sharding.layout import Layout, grid
from tests.commands import MLP, SMALL, call, chain
from tests.search.test_timed import slow

DEEP = Transformer(4, 32, 4, 64, 48, 8, gated=True, dtype="f32")
OPTIONS = {"cluster": slow(2, 2), "optimizer": "adam", "stages": 2}


@cache
def planned(**options):
    return parcomp.parallelize(DEEP.build(16), **OPTIONS | options)


@pytest.mark.parametrize("seed", range(10))
def test_the_slowest_chunk_is_nearly_as_fast_as_any_cuts_make_it(seed):
    seconds = np.random.default_rng(seed).random(9) + 0.1

    def slowest(borders):
        return max(part.sum() for part in np.split(seconds, borders))

    best = min(map(slowest, itertools.combinations(range(1, 9), 3)))
    assert slowest(even_borders(seconds, 4)) <= 1.05 * best


def test_a_constant_that_an_early_chunk_shares_does_not_draw_gradients_there():
    b = parcomp.Builder()
    x, w = (b.input(parcomp.Spec((8, 8), "f32")) for _ in range(2))
    early = b.add(b.matmul(x, x, chunk=0), 1.0, chunk=0)
    late = b.matmul(early, w, chunk=1)
    seed = b.broadcast(b.scalar(1.0, "f32"), dims=(), shape=(8, 8), phase="backward")
    gradient = b.mul(seed, late, phase="backward")
    module = parcomp.build(b, [parcomp.Argument("x"), parcomp.Argument("w")], [gradient])
    assert Chunks(Function(module)).of_op[gradient.owner] == 1


def test_cuts_are_unequal_where_layers_are():
    b = parcomp.Builder()
    x, arguments = b.input(parcomp.Spec((64, 64), "f32")), [parcomp.Argument("x", "batch")]
    for n, (rows, columns) in enumerate(itertools.pairwise([64, 64, 64, 64, 64, 320])):
        arguments.append(parcomp.Argument(f"w{n}", "parameter"))
        x = b.matmul(x, b.input(parcomp.Spec((rows, columns), "f32")))
    plan = parcomp.parallelize(parcomp.build(b, arguments, [x]), cluster=slow(2), stages=2).plan
    assert [plan.argument_stages[f"w{n}"] for n in range(5)] == [0, 0, 0, 0, 1]


@pytest.mark.parametrize("schedule", ["1f1b", "interleaved", "zero-bubble"])
def test_the_order_that_runs_takes_the_predicted_time(schedule):
    plan = planned(schedule=schedule, micro_batches=4, mode="data-parallel").plan
    pipeline, stages = plan.rows.pipeline, plan.rows.timing.stages
    for number, stage in enumerate(stages):
        own = [job for job in pipeline.jobs if pipeline.tasks.tasks[job.task].stage == number]
        starts = [job.start / 1e9 for job in own if job.end > job.start]
        simulated = [run.start for run in stage.repeats]
        assert simulated == pytest.approx(starts, abs=1e-3 * plan.step_seconds)
    assert makespan(pipeline.jobs) / 1e9 == pytest.approx(plan.step_seconds, rel=1e-3)
    assert plan.lower_bound < plan.step_seconds < 2 * plan.lower_bound
    assert sum(plan.memory_by_kind.values()) == plan.peak_memory
    assert plan.summary.startswith(f"a pipeline of 2 stages of 2 devices, {schedule} schedule")
    assert "stage 1</text>" in plan_page(plan, "model")


def test_more_micro_batches_shrink_the_bubble_and_1f1b_bounds_their_memory():
    few, many = (planned(schedule="1f1b", micro_batches=n, mode="data-parallel") for n in (2, 8))
    assert many.plan.rows.timing.bubble < 0.6 * few.plan.rows.timing.bubble
    activations = [x.plan.memory_by_kind["activations"] for x in (few, many)]
    assert activations[1] < activations[0] / 3


def test_weight_gradients_wait_only_as_far_as_memory_allows():
    options = {"schedule": "zero-bubble", "micro_batches": 4, "recompute": "full"}
    free = planned(mode="data-parallel", **options).plan
    tight = planned(mode="data-parallel", memory_limit=free.peak_memory - 1, **options).plan
    assert tight.peak_memory < free.peak_memory and tight.step_seconds >= free.step_seconds


def test_stages_are_chosen_where_the_links_between_hosts_are_slow():
    network = Transformer(4, 64, 4, 256, 16, 8, gated=True, dtype="f32")
    options = {"cluster": slow(1, 2, bandwidth=1e7), "train": True}
    plain, chosen = (
        parcomp.parallelize(network.build(8), stages=stages, **options).plan
        for stages in (None, "auto")
    )
    assert "--stages auto may be faster" in plan_text(plain)
    assert "--stages" not in plan_text(chosen)
    assert chosen.stages == 2 and chosen.step_seconds < 0.7 * plain.step_seconds


def test_stages_by_default_give_way_to_stablehlo(tmp_path):
    (cluster := tmp_path / "slow.toml").write_text(slow(1, 2, bandwidth=1e7).to_toml())
    module = Transformer(2, 64, 4, 256, 16, 8, gated=True, dtype="f32").build(8)
    Function(module).set("parcomp.options", {"stages": "auto", "train": True})
    (path := tmp_path / "model.mlir").write_text(parcomp.to_text(module))
    command = f"parcomp-opt {path} --auto-parallel --cluster {cluster} --micro-batches 4"
    assert "dist.stages = 2" in call(command).out
    assert "stablehlo." in call(f"{command} --emit stablehlo").out


def test_stages_are_not_chosen_for_a_result_that_is_pinned_to_all_devices():
    function = Function(chain("abcd", width=256))
    pinned = replace(function.results[0], pin=Layout(grid((1, 2))))
    function.annotate(function.arguments, [pinned])
    cluster = slow(1, 2, bandwidth=1e5)
    assert parcomp.parallelize(function.module, cluster=cluster, stages="auto").plan.stages == 1


def test_a_search_for_stages_implies_the_time_model():
    assert parcomp.parallelize(chain("ab"), devices=2, stages="auto").plan.step_seconds


@pytest.mark.parametrize("options", [{}, {"mode": "data-parallel"}, {"cost_model": "classic"}])
def test_a_schedule_that_ends_up_unused_is_pointed_out(options):
    with pytest.warns(parcomp.ParcompWarning, match="ignores the schedule 1f1b"):
        parcomp.parallelize(chain("ab"), devices=2, stages="auto", schedule="1f1b", **options)


def test_stages_are_not_chosen_where_there_is_little_to_gain():
    options = {"cluster": slow(1, 2, bandwidth=1e12), "train": True, "stages": "auto"}
    plan = parcomp.parallelize(DEEP.build(2), **options).plan
    assert (plan.stages, plan.schedule) == (1, None)


def test_micro_batches_are_not_chosen_where_batch_norms_would_repeat_the_work():
    net = nn.Sequential(*(x for _ in range(6) for x in (nn.Dense(4, 4), nn.BatchNorm(4))))
    module = nn.trace(lambda x: net(x).mean(), nn.Batch((8, 4)))
    plan = parcomp.parallelize(module, devices=2, stages=2, train=True).plan
    assert (plan.stages, plan.micro_batches) == (2, 1)


def test_a_module_that_has_micro_batches_keeps_them_when_it_is_planned_again(tmp_path):
    flags = "--devices 4 --stages 2 --micro-batches 2 --train --stop-after search-strategies"
    call(f"parcomp-opt {MLP} --auto-parallel {flags} -o {tmp_path}/placed.mlir")
    report = call(f"parcomp plan {tmp_path}/placed.mlir --json").json
    assert (report["stages"], report["micro_batches"]) == (2, 2)


def test_a_plan_file_and_printed_ir_keep_the_pipeline(tmp_path):
    program = planned(schedule="interleaved", micro_batches=4, mode="data-parallel")
    program.plan.save(path := tmp_path / "plan.json")
    again = parcomp.parallelize(DEEP.build(16), plan=path)
    assert again.plan.collectives == program.plan.collectives
    assert again.plan.step_seconds == program.plan.step_seconds
    read = parcomp.PassManager("verify-lowered").run(parcomp.parse(parcomp.to_text(again.lowered)))
    assert read.devices == 4 and parcomp.to_text(read.lowered) == parcomp.to_text(again.lowered)
    for option in ({"stages": 1}, {"schedule": "1f1b"}):
        with pytest.raises(parcomp.ParcompError, match="this plan was made with s"):
            parcomp.parallelize(DEEP.build(16), plan=path, **option)


def test_the_json_of_both_commands_names_stages_schedule_and_sends():
    flags = f"{MLP} --devices 4 --train --stages 2 --schedule 1f1b --micro-batches 2 --json"
    report = call(f"parcomp plan {flags}").json
    assert (report["devices"], report["stages"], report["schedule"]) == (4, 2, "1f1b")
    assert "send" in {collective["kind"] for collective in report["collectives"]}
    plain = call(f"parcomp plan {MLP} --devices 4 --json").json
    assert (plain["stages"], plain["schedule"]) == (1, None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stages": 3}, "4 devices cannot form 3 equal stages"),
        ({"stages": 4, "schedule": "interleaved"}, "need 8 forward ops, and this model has 4"),
        ({"schedule": "1f1b"}, "the schedule 1f1b needs stages"),
        ({"stages": 2, "schedule": "gpipe"}, "use one of auto, 1f1b"),
        ({"stages": 2, "cost_model": "classic"}, "nor stages"),
        ({"stages": 2, "pins": {"w": (4, 1)}}, "2 devices; .* the devices of one stage"),
        ({"stages": 2, "pins": {"fc": ((4, 1), (1, 1))}}, "the devices of one stage"),
        ({"stages": 2, "rank": 1}, "cannot be specialised to one rank"),
    ],
)
def test_what_cannot_be_done_is_refused(options, message):
    with pytest.raises(parcomp.ParcompError, match=message):
        parcomp.parallelize(parcomp.parse(SMALL), devices=4, **options)


def test_chunks_without_stages_are_not_ignored_silently():
    module = parcomp.parse(SMALL.replace("nn.relu %fc", "nn.relu %fc chunk 1"))
    with pytest.warns(parcomp.ParcompWarning, match="have chunks, but the plan has no stages"):
        parcomp.parallelize(module, devices=2)


def test_a_baseline_that_is_the_plan_estimates_its_memory():
    plan = planned(schedule="1f1b", micro_batches=4, mode="data-parallel").plan
    assert plan.baselines["data-parallel"].peak_memory == pytest.approx(plan.peak_memory, rel=0.03)


@pytest.mark.parametrize("schedule", ["1f1b", "zero-bubble"])
def test_a_searched_pipeline_is_no_slower_than_a_recipe_in_the_same_stages(schedule):
    plan = planned(schedule=schedule, micro_batches=4).plan
    assert plan.step_seconds <= min(x.step_seconds for x in plan.baselines.values())


def test_no_update_waits_for_another_stage_without_clipping():
    tasks = planned(schedule="1f1b", micro_batches=4, mode="data-parallel").plan.rows.pipeline.tasks
    for update in (task for task in tasks.tasks if task.section == len(tasks.sections) - 1):
        assert all(x.section == 0 or x.stage == update.stage for x, _ in tasks.needs(update))


def test_the_steps_of_a_decomposed_op_keep_its_chunk():
    marked = SMALL.replace("%x, %w :", "%x, %w chunk 0 :").replace("[0, 1] :", "[0, 1] chunk 1 :")
    plan = parcomp.parallelize(parcomp.parse(marked), devices=2, stages=2, precision="f32").plan
    assert [(c.kind, c.stage) for c in plan.collectives] == [("send", 0)]


def test_one_stablehlo_program_cannot_hold_stages():
    program = parcomp.parallelize(chain(["a", "b"]), devices=2, stages=2)
    with pytest.raises(parcomp.ParcompError, match="this program has stages"):
        program.emit("stablehlo")


def cut_by_hand(fc, act, **options):
    text = SMALL.replace("%x, %w :", f"%x, %w chunk {fc} :").replace("%fc :", f"%fc chunk {act} :")
    return parcomp.parallelize(parcomp.parse(text), devices=2, stages=2, train=True, **options)


def test_chunks_that_are_marked_by_hand_are_kept():
    program = cut_by_hand(1, 0, micro_batches=4)
    assert program.plan.argument_stages["w"] == 1 and program.plan.schedule != "interleaved"
    assert program.verify().ok


@pytest.mark.parametrize(
    ("chunks", "schedule", "message"),
    [
        ((0, -1), "auto", '"act": its chunk is -1'),
        ((0, 2), "auto", "leave stage 1 of 2 empty"),
        ((0, 1), "interleaved", "needs more chunks than the 2"),
    ],
)
def test_chunks_that_make_no_pipeline_are_refused(chunks, schedule, message):
    with pytest.raises(parcomp.ParcompError, match=message):
        cut_by_hand(*chunks, schedule=schedule)


@pytest.mark.parametrize("before", ["deferred = ", r"_forward = \["])
def test_a_negative_number_in_the_record_is_refused(before):
    text = parcomp.to_text(cut_by_hand(0, 1, micro_batches=2).lowered)
    damaged = parcomp.parse(re.sub(rf"({before})\d+", r"\1-1", text))
    with pytest.raises(parcomp.ParcompError, match="pipeline is damaged"):
        Pipeline(damaged)


def test_a_refusal_blames_the_stages_and_not_the_micro_batches_that_the_search_chose():
    with pytest.raises(parcomp.ParcompError, match="it may fit without stages=2; else"):
        parcomp.parallelize(chain("ab"), devices=2, stages=2, memory_limit=100)
    flags = "--devices 2 --stages 2 --micro-batches 1 --memory-limit 7MiB"
    assert "--stages auto" in call(f"parcomp verify {MLP} {flags}").error
