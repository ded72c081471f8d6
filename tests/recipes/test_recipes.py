"""A recipe is a real plan, with the memory and the traffic that the textbooks give its layout."""

import itertools
import json
from dataclasses import replace
from random import Random

import pytest

import parcomp
from benchmarks.networks import Perceptron, Transformer
from parcomp import ParcompError
from parcomp.api.recipe import Recipe
from parcomp.api.tool_settings import megatron, torchtitan
from parcomp.ir.function import Function
from tests.commands import MLP, call
from tests.search.test_timed import slow

LLAMA = Transformer(4, 16, 4, 32, 32, 8, gated=True, key_heads=2, dtype="f32")
WIDE = Transformer(3, 256, 8, 1024, 256, 16, gated=True, dtype="f32")


def follow(recipe, network=LLAMA, batch=16, cluster=None, **options):
    options = {"optimizer": "adamw", "cluster": cluster or slow(4, 2)} | options
    return parcomp.parallelize(network.build(batch), recipe=recipe, **options)


def parameters(network):
    function = Function(network.build(1))
    pairs = zip(function.arguments, function.input_specs)
    return sum(spec.size for argument, spec in pairs if argument.role == "parameter")


def random_recipe(rng):
    degrees = rng.choice(list(itertools.product((1, 2), repeat=3)))
    knobs = dict(zip(("tp", "pp", "cp"), degrees), zero=rng.randrange(4), sp=rng.randrange(2))
    knobs |= {"micro_batch": rng.choice((1, 2)), "flash": rng.randrange(2)}
    knobs["recompute"] = rng.choice(("none", "selective", "full"))
    if knobs["pp"] > 1:
        knobs["schedule"] = rng.choice(("1f1b", "interleaved", "zero-bubble", "zb-2p"))
    return knobs


@pytest.mark.parametrize("seed", range(8))
def test_any_recipe_gives_the_result_of_one_device(seed):
    knobs = random_recipe(Random(seed))
    program = follow(knobs)
    dp = 8 // (knobs["tp"] * knobs["pp"] * knobs["cp"])
    assert program.verify().ok
    assert program.plan.stages == knobs["pp"]
    assert program.plan.micro_batches == 16 // (dp * knobs["micro_batch"])
    assert program.plan.recompute == knobs["recompute"]
    assert ("tensor parallel 2" in program.plan.summary) == (knobs["tp"] == 2)
    assert ("recomputed" in program.plan.summary) == (knobs["recompute"] != "none")


@pytest.mark.parametrize("engine", ["torch", "xla"])
def test_a_recipe_runs_on_the_real_engines(engine):
    recipe = "tp=2,pp=2,zero=1,sp=1,micro_batch=2,recompute=selective,schedule=zero-bubble-2p"
    assert follow(recipe, batch=8, cluster=slow(4)).verify(engine=engine).ok


@pytest.mark.parametrize(
    ("zero", "whole", "sharded"), [(0, 18, 0), (1, 6, 12), (2, 2, 16), (3, 0, 18)]
)
def test_the_stages_of_zero_hold_the_bytes_of_the_paper(zero, whole, sharded):
    deep = replace(WIDE, layers=12, sequence=2)
    plan = follow(f"zero={zero},micro_batch=1", deep, precision="bf16-mixed", fusion_bytes=1).plan
    expected = (whole + sharded / 8) * parameters(deep)
    assert 0.98 * expected <= plan.peak_memory <= 1.25 * expected


@pytest.mark.parametrize(
    ("knobs", "bytes_a_parameter"),
    [("zero=0", 8), ("zero=1", 6), ("zero=2", 2 + 4 * 4), ("zero=3", 4 * (2 + 2 + 4))],
)
def test_the_stages_of_zero_send_the_bytes_of_the_paper(knobs, bytes_a_parameter):
    plan = follow(f"{knobs},micro_batch=1", WIDE, batch=32, precision="bf16-mixed").plan
    assert plan.bytes_sent == pytest.approx(bytes_a_parameter * parameters(WIDE) * 7 / 8, rel=0.04)


@pytest.mark.parametrize(("sp", "halves_a_layer"), [(0, 8), (1, 10)])
def test_tensor_parallelism_sends_what_megatron_does(sp, halves_a_layer):
    """Four all-reduces a layer. With a split sequence, two inputs are gathered again."""
    sent = [follow(f"tp=8,sp={sp}", replace(WIDE, layers=n)).plan.bytes_sent for n in (3, 4)]
    stream = 16 * WIDE.sequence * WIDE.width * 4
    assert sent[1] - sent[0] == pytest.approx(halves_a_layer * stream * 7 / 8, rel=0.01)


@pytest.mark.parametrize(("recipe", "words"), [("tp=4", "tensor"), ("cp=4,zero=3", "context")])
def test_one_sequence_is_told_from_the_weights(recipe, words):
    program = follow(recipe, WIDE, batch=1, cluster=slow(4))
    assert program.plan.summary.startswith(f"{words} parallel 4 ways;")


def test_zero1_without_micro_batches_gathers_once():
    plan = follow("zero=1", WIDE, precision="bf16-mixed").plan
    assert "once a step (ZeRO)" in plan.summary and "FSDP" not in plan.summary
    assert "--bf16" in plan.best_recipe_settings["megatron"].flags


def test_fsdp_in_groups_gathers_only_inside_them():
    plan = follow("zero=3,fsdp_group=4", WIDE).plan
    assert {c.group_size for c in plan.collectives if c.kind == "all_gather"} == {4}
    assert plan.slices["layers.0.up.weight"] in ((64, 1024), (256, 256))


def test_each_kind_of_recomputation_holds_less_and_takes_longer():
    long = replace(WIDE, sequence=256)
    plans = [follow(f"recompute={x},flash=0", long).plan for x in ("none", "selective", "full")]
    assert plans[0].peak_memory > plans[1].peak_memory > plans[2].peak_memory
    assert plans[0].step_seconds < plans[1].step_seconds < plans[2].step_seconds


def test_stages_get_equal_layers_unless_they_are_balanced():
    heavy_head = replace(LLAMA, layers=8, vocabulary=1024)

    def layers_of_first_stage(recipe):
        stages = follow(recipe, heavy_head).plan.argument_stages
        return [stages[f"layers.{n}.{x}.weight"] for n in range(8) for x in "qv"].count(0) / 2

    assert layers_of_first_stage("pp=2") == 4 < layers_of_first_stage("pp=2,balance=1")


def test_a_plan_file_repeats_a_recipe(tmp_path):
    first = follow("tp=2,pp=2,micro_batch=2,recompute=selective,virtual_stages=2,flash=0")
    first.plan.save(tmp_path / "plan.json")
    again = parcomp.parallelize(LLAMA.build(16), plan=tmp_path / "plan.json")
    assert again.plan.strategies == first.plan.strategies
    assert again.plan.step_seconds == pytest.approx(first.plan.step_seconds)


def test_the_search_stands_beside_a_recipe_and_the_difference_adds_up():
    plan = follow("tp=2,pp=2,recompute=full").plan
    searched = plan.to_json()["searched"]
    saved = searched["seconds_saved"]
    assert sum(saved.values()) == pytest.approx(plan.step_seconds - searched["step_seconds"])
    assert saved["recomputation"] > 0 and saved["bubble"] > 0
    assert plan.searched.recipe is None and plan.searched.searched is None


def test_repeated_flags_add_to_the_recipe():
    line = f"parcomp plan {MLP} --train --cluster h100:1x4 --json --recipe tp=2 --recipe"
    assert json.loads(call(f"{line} micro_batch=2").out)["recipe"] == "dp=2,tp=2,micro_batch=2"
    assert "the recipe gives tp twice" in call(f"{line} tp=4").err


def test_the_command_prints_both_plans(tmp_path):
    line = f"parcomp plan {MLP} --train --cluster h100:1x4 --recipe 'tp = 2, Micro-Batch=2'"
    text = call(f"{line} --report {tmp_path / 'plan.html'}").out
    assert "dp=2,tp=2,micro_batch=2" in text and "The searched plan has" in text
    assert "Beside the searched plan" in (tmp_path / "plan.html").read_text()
    assert json.loads(call(f"{line} --json").out)["recipe"] == "dp=2,tp=2,micro_batch=2"


@pytest.mark.parametrize(
    ("recipe", "options", "message"),
    [
        ("dp=4", {}, "is 4 x 1 x 1 x 1 = 4, but there are 8 devices"),
        ("tp=3", {}, "there are 8 devices"),
        ("dp", {}, "cannot read the recipe"),
        ("tpp=2", {}, "no knob 'tpp'; did you mean"),
        ("tp=2,tp=4", {}, "gives tp twice"),
        ("zero=4", {}, "the recipe's zero must be a whole number from 0 to 3"),
        ("micro_batch=3", {}, "does not divide the batch of 16"),
        ("virtual_stages=2", {}, "needs a pipeline"),
        ("pp=2,schedule=1f1b,virtual_stages=2", {}, "only interleaved has several"),
        ("pp=8,virtual_stages=8", {}, "too few for 64 chunks"),
        ("fsdp_group=4", {}, "needs zero"),
        ("ep=2", {}, "no layer with that many routed experts"),
        ("pp=2", {"stages": 4}, "has pp=2, but stages is 4"),
        ("recompute=full", {"recompute": "none"}, "has recompute=full, but recompute is none"),
        ("micro_batch=1", {"micro_batches": 4}, "makes 2 micro-batches, not 4"),
        ("dp=8", {"pins": {"tokens": [8, 1]}}, "recipe and pins both decide"),
        ("dp=8", {"mode": "data-parallel"}, "recipe and mode both decide"),
        ("dp=8", {"cost_model": "classic"}, "nor a recipe"),
        ("dp=8", {"memory_limit": 1000}, "this plan needs"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(recipe, options, message):
    with pytest.raises(ParcompError, match=message):
        follow(recipe, **options)


def test_a_model_without_a_sequence_refuses_to_split_one():
    with pytest.raises(ParcompError, match="cp=2, as the data have no sequence"):
        follow("cp=2", Perceptron((16, 32, 8), "f32"))


def test_a_recipe_that_does_not_fit_is_still_priced():
    with pytest.warns(parcomp.ParcompWarning, match="this plan needs"):
        plan = follow("dp=8", cluster=replace(slow(8), memory=1000)).plan
    assert not plan.fits and plan.step_seconds > 0 and plan.searched is None


def torchtitan_values(*parts):
    flags = torchtitan(*parts).flags.split()
    return {key.partition(".")[2]: value for key, value in zip(flags[::2], flags[1::2])}


def test_the_settings_of_both_tools():
    recipe = Recipe.read("tp=4,pp=2,sp=1,zero=1,micro_batch=2,virtual_stages=3,recompute=full")
    parts = recipe.on(64), 256, [3, 3, 3, 3, 2, 0]
    assert str(megatron(*parts)) == (
        "--tensor-model-parallel-size 4 --sequence-parallel --pipeline-model-parallel-size 2 "
        "--pipeline-model-parallel-layout 'Et*3|(t*3|)*3t*2|L' --micro-batch-size 2 "
        "--global-batch-size 256 --use-distributed-optimizer --recompute-granularity full "
        "--recompute-method uniform --recompute-num-layers 1"
    )
    values = torchtitan_values(*parts)
    assert (values["data_parallel_shard_degree"], values["local_batch_size"]) == ("8", "32")
    assert values["pipeline_parallel_schedule"] == "Interleaved1F1B"
    zero_bubble = Recipe.read("pp=2,schedule=zero-bubble").on(2)
    assert "no zero-bubble schedule" in str(megatron(zero_bubble, 8, [1, 1]))


@pytest.mark.parametrize("knobs", ["tp=2", "pp=2", "ep=8", "tp=2,ep=16,zero=3,fsdp_group=2"])
def test_the_settings_pass_the_checks_of_the_tools(knobs):
    recipe = Recipe.read(f"{knobs},recompute=selective").on(16)
    shards = int(torchtitan_values(recipe, 64, [])["data_parallel_shard_degree"])
    assert shards > 1 and shards * recipe.tp % recipe.ep == 0
    flags = megatron(recipe, 64, []).flags
    assert ("moe_act" in flags) == ("--moe-grouped-gemm" in flags)
    assert ("--use-megatron-fsdp" in flags) == ("--ckpt-format fsdp_dtensor" in flags)


@pytest.mark.parametrize(
    ("layers", "size"), [([2, 3, 3, 3, 3, 1], "3"), ([3, 2, 2, 2, 2, 2], None)]
)
def test_torchtitan_gets_a_size_of_chunks_only_if_that_gives_their_number(layers, size):
    parts = Recipe.read("pp=2,virtual_stages=3").on(2), 8, layers
    assert torchtitan_values(*parts).get("pipeline_parallel_layers_per_stage") == size
    assert ("module_fqns_per_model_part" in str(torchtitan(*parts))) == (size is None)


def test_the_settings_keep_attention_unfused():
    options = {"cluster": slow(2), "fused_attention": False}
    plan = parcomp.parallelize(replace(LLAMA, layers=1).build(2), **options).plan
    assert "--attention-backend unfused" in plan.best_recipe_settings["megatron"].flags


def test_tensor_parallelism_splits_the_hidden_layer_between_two_matrices():
    module = parcomp.load(MLP.with_name("two_layers.mlir"))
    slices = parcomp.parallelize(module, cluster="h100:1x4", recipe="tp=4").plan.slices
    assert slices["w1"] == (1024, 2048) and slices["w2"] in ((2048, 1024), (8192, 256))


def test_a_recipe_in_the_module_is_followed_unless_the_caller_decides_otherwise(tmp_path):
    module, model, saved = parcomp.load(MLP), tmp_path / "model.mlir", tmp_path / "plan.json"
    Function(module).set(
        "parcomp.options", {"recipe": "tp=2", "cluster": "h100:1x4", "train": True}
    )
    model.write_text(str(module))
    first = call(f"parcomp plan {model} --json -o {saved}").json
    assert first["recipe"] == "dp=2,tp=2" and first["searched"]
    assert call(f"parcomp plan {model} --json --plan {saved}").json["slices"] == first["slices"]


def test_the_search_beside_a_recipe_has_the_same_passes_and_options():
    module, options = parcomp.load(MLP), {"cluster": "v100:1x4", "train": True}
    expected = parcomp.parallelize(module, **options).plan.step_seconds
    in_braces = parcomp.PassManager("auto-parallel{cluster=v100:1x4 train recipe=tp=2}").run(module)
    step = parcomp.parallelize(module, stop_after="infer-batch", **options).lowered
    resumed = parcomp.parallelize(step, start_after="infer-batch", recipe="tp=2", **options)
    assert in_braces.plan.searched.step_seconds == resumed.plan.searched.step_seconds == expected
    by_name = parcomp.PassManager("follow-recipe{cluster=v100:1x4 recipe=tp=2}").run(step)
    assert by_name.plan.searched.cluster.name == "v100:1x4" and not by_name.plan.searched.recipe


@pytest.mark.parametrize(
    ("passes", "message"),
    [("search-strategies", "ignores the recipe"), ("follow-recipe", "sp does nothing")],
)
def test_a_knob_without_effect_gets_a_warning(passes, message):
    module = parcomp.load(MLP.with_name("two_layers.mlir"))
    with pytest.warns(parcomp.ParcompWarning, match=message):
        parcomp.PassManager(passes, devices=4, recipe="tp=2,sp=1").run(module)


@pytest.mark.filterwarnings("ignore::parcomp.ParcompWarning")
def test_no_best_recipe_is_named_that_would_be_refused():
    plan = parcomp.parallelize(parcomp.load(MLP), cluster="h100:16x8").plan
    assert plan.baselines["best-recipe"] == plan.baselines["data-parallel"]
    assert plan.best_recipe is None and plan.best_recipe_settings == {}


def test_the_gradients_of_a_deep_model_are_reduced_once_a_step():
    """The casts that micro-batches add to the folded step take names that the whole one has."""
    deep = Transformer(7, 1024, 8, 4096, 32000, 1024)
    plan = follow("pp=2,zero=1,micro_batch=1", deep, batch=8, cluster="v100:4x1").plan
    assert {c.runs for c in plan.collectives if c.kind != "send"} == {1}


def test_a_recipe_for_a_device_count_alone_is_compared_with_a_search_by_time():
    plan = parcomp.parallelize(LLAMA.build(16), devices=2, recipe="dp=2").plan
    assert plan.searched.step_seconds <= plan.step_seconds
    json.dumps(plan.to_json())


@pytest.mark.parametrize("layers", [2, 8], ids=["whole", "folded"])
def test_a_baseline_counts_what_its_stages_send_each_other(layers):
    """With one device in a stage, each activation at the cut goes there, and its gradient back."""
    network = Perceptron((512,) * (layers + 1), "f32")
    options = {"cluster": "h100:1x2", "stages": 2, "schedule": "1f1b", "micro_batches": 4}
    plan = parcomp.parallelize(network.build(64), optimizer="sgd", **options).plan
    assert plan.baselines["data-parallel"].bytes_sent == pytest.approx(64 * 512 * 4, rel=0.01)
