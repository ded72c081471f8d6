"""Models from Hugging Face configs, against transformers run eagerly."""

import contextlib
import json
import warnings

import numpy as np
import pytest
import torch
import transformers

import parcomp
from parcomp.importers.torch.exporting import exported
from parcomp.importers.torch.program import convert
from parcomp.importers.transformers import layers, models
from parcomp.importers.transformers.in_place import without_private_writes
from parcomp.ir.function import Function
from tests.commands import MLP, call
from tests.configs import CONFIGS, VOCABULARY, fields_of, load_config, write_config

pytestmark = pytest.mark.filterwarnings("ignore::parcomp.ParcompWarning")

HEADS = {"bert": "AutoModelForMaskedLM", "t5": "AutoModelForSeq2SeqLM"}


def eager(name, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**fields_of(name, **changes))
    factory = getattr(transformers, HEADS.get(name, "AutoModelForCausalLM"))
    return factory.from_config(config, dtype=torch.float32).train()


def step_inputs():
    rng = np.random.default_rng(0)
    tokens, labels = rng.integers(0, VOCABULARY, (2, 4, 8))
    labels[rng.random(labels.shape) < 0.3] = -100
    return {"input_ids": tokens, "labels": labels}


def assert_matches_eager(module, model):
    inputs = step_inputs()
    parameters = dict(model.named_parameters())
    with torch.no_grad():
        for parameter in parameters.values():
            parameter += torch.randn_like(parameter) / 10
    loss = model(**{key: torch.tensor(array) for key, array in inputs.items()}).loss
    loss.backward()
    options = {"devices": 1, "precision": "f32", "objectives": parcomp.Objective()}
    program = parcomp.parallelize(module, cost_model="classic", mode="data-parallel", **options)
    own = dict(model.named_parameters(remove_duplicate=False))
    names = [a.name for a in Function(module).arguments if a.role == "parameter"]
    assert len(names) == len(parameters)
    results = program.run(inputs | {name: own[name].detach().numpy() for name in names})
    ours, gradients = results[0], results[-len(names) :]
    np.testing.assert_allclose(ours, loss.item(), rtol=1e-5)
    for name, gradient in zip(names, gradients, strict=True):
        np.testing.assert_allclose(gradient, own[name].grad, atol=2e-5, rtol=1e-3, err_msg=name)


@pytest.fixture
def copies(monkeypatch):
    """The paths of the layers that were copied rather than traced."""
    paths, copy = [], layers._copy

    def counted(graph, body, mark, state):
        paths.append(mark.args[0])
        return copy(graph, body, mark, state)

    monkeypatch.setattr(layers, "_copy", counted)
    return paths


COPIED = {"gpt2 scaled by layer": 0, "qwen3_moe": 1, "deepseek_v3": 1}


@pytest.mark.parametrize("name", CONFIGS)
def test_loss_and_gradients_match_eager_transformers(name, tmp_path, copies):
    assert_matches_eager(load_config(tmp_path, name), eager(name))
    assert len(copies) == COPIED.get(name, 2)


@pytest.mark.parametrize(
    "name, changes", [("gemma2", {}), ("gpt2", {"resid_pdrop": 0.1}), ("t5", {}), ("opt", {})]
)
def test_copied_layers_give_the_module_of_a_full_export(name, changes, tmp_path, monkeypatch):
    quick = parcomp.to_text(load_config(tmp_path, name, **changes), locations=True)
    monkeypatch.setattr(models, "skipping_equal_layers", lambda model: contextlib.nullcontext())
    assert quick == parcomp.to_text(load_config(tmp_path, name, **changes), locations=True)


def test_a_config_with_checkpoints_keeps_only_what_passes_between_layers(tmp_path):
    ops = Function(load_config(tmp_path, "llama", gradient_checkpointing=True)).ops
    kept = [op.label for op in ops if ".layers." in op.label and not op.attribute("recompute")]
    assert kept == [f"model.layers.{layer}.add_1" for layer in range(3)]


def test_a_loss_that_reaches_into_the_layers_sees_them_all(tmp_path):
    changes = {"output_router_logits": True, "router_aux_loss_coef": 1.0, "num_hidden_layers": 2}
    assert_matches_eager(load_config(tmp_path, "mixtral", **changes), eager("mixtral", **changes))


class Leaky(torch.nn.Module):
    """Layers that also hand a value to the model on the side."""

    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Sequential(torch.nn.Linear(4, 4)) for _ in "ab")

    def forward(self, x):
        seen = []
        for layer in self.layers:
            with layer[0].register_forward_hook(lambda module, inputs, y: seen.append(y)):
                x = layer(x)
        return x + sum(seen)


def test_a_layer_with_a_side_channel_is_not_copied(monkeypatch):
    monkeypatch.setattr(layers._Trace, "stands_for", lambda *arguments: True)
    model = Leaky()
    with layers.skipping_equal_layers(model):
        program = exported(model, torch.zeros(2, 4), None)
    with pytest.raises(layers.EntangledLayers):
        convert(program, complete=layers.copy_layers)


class Writes(torch.nn.Module):
    def forward(self, x):
        private, viewed, base, narrow = x + 1, x + 2, x + 3, x.half()
        private /= private.sum()
        view = viewed.reshape(-1)
        viewed *= 2
        row = base[0]
        row += 1
        narrow += x
        return private, view, base, narrow


def test_only_a_write_that_nothing_else_sees_is_taken_out():
    graph = exported(Writes(), torch.ones(2, 2), None).graph
    without_private_writes(graph)
    writes = [node.target.__name__ for node in graph.nodes if "_." in str(node.target)]
    assert writes == ["mul_.Tensor", "add_.Tensor", "add_.Tensor"]


@pytest.mark.parametrize("name", ["llama", "mistral", "opt"])
def test_attention_is_causal_and_has_no_mask_at_any_length(name, tmp_path):
    seq = 131072
    with warnings.catch_warnings(action="error", category=parcomp.ParcompWarning):
        module = load_config(
            tmp_path, name, 64, seq, max_position_embeddings=seq, sliding_window=seq
        )
    ops = Function(module).ops
    attention = [op for op in ops if op.name == "nn.attention"]
    assert len(attention) == 3
    assert all(len(op.inputs) == 3 and op.signature.attrs["causal"] for op in attention)
    assert not any(op.signature.spec.shape.count(seq) > 1 for op in ops)


@pytest.mark.parametrize(
    "name, changes, words",
    [
        ("llama4_text", {}, "experts interface"),
    ],
)
def test_what_is_imported_at_a_higher_cost_is_said(name, changes, words, tmp_path):
    with pytest.warns(parcomp.ParcompWarning, match=words):
        load_config(tmp_path, name, num_hidden_layers=1, **changes)


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return write_config(tmp_path_factory.mktemp("llama"), "llama", num_hidden_layers=2)


@pytest.fixture(scope="module")
def llama(config):
    return parcomp.load(config, batch=4, seq=8)


def test_ops_are_named_and_placed_by_the_models_modules(llama):
    ops = {op.label: op for op in Function(llama).ops}
    assert "modeling_llama.py" in str(ops["model.layers.1.mlp.up_proj.matmul"].location)
    assert ops["model.layers.1.input_layernorm.rms_norm"].signature.attrs["epsilon"] == 1e-6
    assert not any(op.name == "nn.rsqrt" for op in ops.values())


def test_parameters_start_as_transformers_starts_them(tmp_path):
    module = load_config(tmp_path, "gpt2", n_embd=64)
    parameters = dict(eager("gpt2", n_embd=64).named_parameters())
    function = Function(module)
    for argument, spec in list(zip(function.arguments, function.input_specs))[2:]:
        ours = parcomp.initializers.parse(argument.init).whole(spec)
        theirs = parameters[argument.name].detach().numpy()
        moments = [[array.mean(), array.std()] for array in (ours, theirs)]
        np.testing.assert_allclose(*moments, atol=2e-3, err_msg=argument.name)


def test_imported_text_keeps_the_buffers_and_the_defaults(config, tmp_path):
    text = tmp_path / "llama.mlir"
    assert call(f"parcomp import {config} --batch 4 --seq 8 -o {text}").code == 0
    module = parcomp.load(text, batch=4)
    assert Function(module).setting("parcomp.tokens") == 32
    assert Function(module).setting("parcomp.source") == "transformers"
    assert_matches_eager(module, eager("llama", num_hidden_layers=2))
    assert "--seq 8, not 16" in call(f"parcomp plan {text} --seq 16").error


def test_the_default_is_adamw_and_the_users_options_win(llama):
    def state(**options):
        lowered = parcomp.parallelize(llama, devices=1, **options).lowered
        return [a.name for a in Function(lowered).arguments if a.role == "state"]

    parameters = sum(a.role == "parameter" for a in Function(llama).arguments)
    assert len(state()) == 2 * parameters + 1
    assert not state(optimizer="sgd")
    assert not state(train=False)


def test_every_command_takes_a_config(config, tmp_path):
    model = f"{config} --batch 4 --seq 8 --devices 2"
    np.savez(tmp_path / "in.npz", **step_inputs())
    assert call(f"parcomp verify {model} --json").json["ok"]
    ran = call(f"parcomp run {model} --inputs {tmp_path / 'in.npz'}")
    assert 3 < float(ran.out.split("out0: ")[1].split()[0]) < 5
    assert call(f"parcomp explain {model} lm_head.matmul --json").json["alternatives"]
    assert "dist.local" in call(f"parcomp-opt {model} --auto-parallel").out


def test_a_plan_file_keeps_the_sizes_and_the_precision(config, llama, tmp_path):
    plan = tmp_path / "plan.json"
    made = call(
        f"parcomp plan {config} --batch 2 --seq 6 --precision bf16 --devices 2 -o {plan} --json"
    )
    assert call(f"parcomp plan {config} --plan {plan} --json").json["cost"] == made.json["cost"]
    assert "--batch 2, not 4" in call(f"parcomp plan {config} --plan {plan} --batch 4").error
    with pytest.raises(parcomp.ParcompError, match="--batch 2, not 4"):
        parcomp.parallelize(llama, plan=plan)
    with pytest.raises(parcomp.ParcompError, match="precision bf16, not precision f32"):
        parcomp.parallelize(llama, plan=plan, precision="f32")


def test_a_folder_and_a_hub_name_stand_for_their_config(config, llama, tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(config.read_text())
    asked = []

    def download(*arguments):
        asked.append(arguments)
        return config

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    for path in (tmp_path, "someone/tiny-llama-3.1"):
        assert parcomp.to_text(parcomp.load(path, batch=4, seq=8)) == parcomp.to_text(llama)
    assert asked == [("someone/tiny-llama-3.1", "config.json")]


@pytest.mark.parametrize("path", ["llama.json", "llama.jsn", "nowhere/a.json", "here/x", "./x"])
def test_a_mistyped_path_never_reaches_the_hub(path, tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_: pytest.fail("asked the hub"))
    assert "no such file" in call(f"parcomp plan {path} --batch 4 --seq 8").error


def test_a_name_that_the_hub_lacks_is_one_line(monkeypatch):
    def download(*_):
        raise OSError("404 Client Error\n\nRepository Not Found")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert "check the name" in call("parcomp plan someone/nothing --batch 4 --seq 8").error
    assert "--batch and --seq" in call("parcomp plan someone/nothing").error


def test_a_config_cannot_ask_for_kernels_from_the_hub(llama, tmp_path):
    kernels = dict.fromkeys(["attn_implementation", "_attn_implementation"], "flash_attention_2")
    module = load_config(tmp_path, "llama", num_hidden_layers=2, **kernels)
    assert parcomp.to_text(module) == parcomp.to_text(llama)


SIZES = "--batch 4 --seq 8"


@pytest.mark.parametrize(
    "fields, words",
    [
        ({"quantization_config": {"bits": 4}}, '"quantization_config" is ignored'),
        ({"num_hiden_layers": 2}, '"num_hiden_layers" .* "num_hidden_layers" takes its default'),
        ({"model_type": "gpt2", "n_layers": 2}, '"n_layer" takes'),
        ({"model_type": "gemma3", "text_config": {"hiden_size": 8}}, '"hidden_size" takes'),
    ],
)
def test_a_key_that_is_ignored_is_named(fields, words):
    with pytest.warns(parcomp.ParcompWarning, match=f"model.json: .*{words}"):
        models.warn_of_ignored_keys({"model_type": "llama"} | fields, "model.json")


@pytest.mark.filterwarnings("error::parcomp.ParcompWarning")
def test_usual_keys_give_no_warning():
    real = json.loads(MLP.with_name("llama-3-8b.json").read_text())
    for fields in (real, real | {"num_hiden_layers": 1}, *map(fields_of, CONFIGS)):
        models.warn_of_ignored_keys(fields, "model.json")


def test_the_header_says_what_was_planned(config, tmp_path):
    size = sum(p.numel() for p in eager("llama", num_hidden_layers=2).parameters())
    line = f"{size:,} parameters, 4 sequences x 8 tokens a step, "
    command = f"parcomp plan {config} {SIZES} --devices 1"
    text = call(f"{command} --report {tmp_path}/p.html").out
    assert f"{line}trained with AdamW" in text and line in (tmp_path / "p.html").read_text()
    assert f"{line}no training" in call(f"{command} --no-train").out


@pytest.mark.parametrize(
    "name, token", [("input_ids", VOCABULARY), ("input_ids", -100), ("labels", VOCABULARY)]
)
def test_a_token_outside_the_vocabulary_is_refused(llama, name, token):
    inputs = step_inputs()
    inputs[name][1, 2] = token
    with pytest.raises(parcomp.ParcompError, match=f"'{name}' holds {token}, outside"):
        parcomp.parallelize(llama, devices=1, train=False).run(inputs)


@pytest.mark.parametrize(
    "fields, flags, words",
    [
        (fields_of("llama"), "--seq 8", "needs --batch"),
        (fields_of("llama"), "--batch 4", "needs --seq"),
        (fields_of("llama"), "--batch 0 --seq 8", "--batch must be"),
        (fields_of("llama"), "--batch 4 --seq 1", "--seq must be"),
        (fields_of("llama"), "--batch 4 --seq 8k", "whole number"),
        (fields_of("gpt2"), "--batch 4 --seq 33", "32 positions, not 33"),
        (
            fields_of("bert", model_type="roberta", max_position_embeddings=9, pad_token_id=1),
            SIZES,
            "7 positions",
        ),
        (fields_of("llama", num_hidden_layers=0), SIZES, "0 layers"),
        (
            fields_of("llama", rope_scaling={"rope_type": "dynamic", "factor": 2.0}),
            SIZES,
            "modeling_rope_utils.py",
        ),
        (fields_of("llama", hidden_size="wide"), SIZES, "cannot build"),
        (
            fields_of("llama", num_key_value_heads=3),
            SIZES,
            'model.json: error: "num_key_value_heads"',
        ),
        (fields_of("bert", architectures=["BertForTokenClassification"]), SIZES, "BertForToken"),
        ({"model_type": "vit"}, SIZES, "'vit' model is no causal"),
        ({"model_type": "lama"}, SIZES, "did you mean 'llama'"),
        ({"model_type": "own", "auto_map": {"AutoConfig": "a.B"}}, SIZES, "runs no code"),
        ({"hidden_size": 8}, SIZES, '"model_type"'),
        ('{"model_type": "llama",\n}', SIZES, "model.json:2:1: error: this is not JSON"),
    ],
)
def test_bad_input_is_refused_by_name(fields, flags, words, tmp_path):
    path = tmp_path / "model.json"
    path.write_text(fields if isinstance(fields, str) else json.dumps(fields))
    assert words in call(f"parcomp plan {path} {flags}").error


@pytest.mark.parametrize("command", ["parcomp plan", "parcomp import", "parcomp-opt"])
def test_sizes_are_refused_for_a_model_that_has_its_shapes(command):
    assert "--batch is for Hugging Face configs" in call(f"{command} {MLP} --batch 4").error
