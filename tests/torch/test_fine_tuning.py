"""The fine-tuning examples on a tiny model, each beside the same script under DDP."""

import contextlib
import io
import os
import re
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
import safetensors.torch
import tokenizers
import torch.distributed as dist
from torch.testing import assert_close

from tests.torch.ranks import call, torchrun_on_two_nodes

EXAMPLES = Path(__file__).parents[2] / "examples"
SMALL = "--length", 8, "--learning-rate", 0.003


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    """The folder of a model that reads bytes."""
    folder, alphabet = (
        tmp_path_factory.mktemp("model"),
        tokenizers.pre_tokenizers.ByteLevel.alphabet(),
    )
    bytewise = tokenizers.Tokenizer(
        tokenizers.models.BPE({x: i for i, x in enumerate(sorted(alphabet))}, [])
    )
    bytewise.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=bytewise).save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=len(alphabet), num_hidden_layers=1, initializer_range=0.3, **sizes
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    (folder / "text.txt").write_text(Path(__file__).read_text())
    return "--model", folder, "--text", folder / "text.txt", *SMALL


def run_example(name, *arguments):
    """On ranks that are up already, as torchrun would have started it."""
    rank, world = str(dist.get_rank()), str(dist.get_world_size())
    job = {"RANK": rank, "WORLD_SIZE": world, "LOCAL_WORLD_SIZE": world, "GROUP_RANK": "0"}
    job |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", "TORCHELASTIC_RUN_ID": "test"}
    with (
        mock.patch.dict(os.environ, job),
        mock.patch.object(sys, "argv", [name, *map(str, arguments)]),
        mock.patch.object(sys, "path", [str(EXAMPLES), *sys.path]),
        mock.patch("torch.distributed.destroy_process_group"),
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
    return printed.getvalue()


def held_out_loss(printed):
    return float(re.findall(r"held-out loss (\S+)", printed)[-1])


def weights_in(folder):
    (path,) = folder.glob("*.safetensors")
    return safetensors.torch.load_file(path)


def test_a_script_on_two_nodes_matches_ddp_and_saves_for_plain_transformers(pretrained, tmp_path):
    flags = *pretrained, "--steps", 3, "--output"
    ours = torchrun_on_two_nodes(EXAMPLES / "fine_tune.py", *flags, tmp_path / "ours")
    theirs = call(2, run_example, "fine_tune.py", *flags, tmp_path / "ddp", "--ddp")[0]
    numbers = ([float(x) for x in re.findall(r"\d+\.\d{5}", text)] for text in (ours, theirs))
    assert next(numbers) == pytest.approx(expected := next(numbers), abs=1e-3)
    assert len(expected) == 8 and ours.splitlines()[-1] == theirs.splitlines()[-1]
    models = (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / x) for x in ("ours", "ddp")
    )
    assert_close(*(model.state_dict() for model in models), rtol=0, atol=2e-4)


@pytest.mark.parametrize("trainer", ["trainer", "accelerate", "lightning"])
def test_a_trainer_with_lora_matches_ddp_across_a_resume(trainer, pretrained, tmp_path):
    for library in ("peft", "lightning" if trainer == "lightning" else "accelerate"):
        pytest.importorskip(library)

    def run(folder, steps, *more):
        flags = *pretrained, "--output", tmp_path / folder, "--steps", steps, *more
        return held_out_loss(call(2, run_example, f"fine_tune_{trainer}.py", *flags)[0])

    halfway, resumed, expected = run("ours", 2), run("ours", 4, "--resume"), run("ddp", 4, "--ddp")
    assert resumed == pytest.approx(expected, abs=1e-4) and abs(halfway - expected) > 1e-3
    assert_close(weights_in(tmp_path / "ours"), weights_in(tmp_path / "ddp"), rtol=0, atol=2e-4)
