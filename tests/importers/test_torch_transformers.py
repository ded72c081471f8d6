"""Unmodified models of the transformers package, from small configs, against eager PyTorch."""

import pytest
import torch
import transformers as hf

from tests.torch_models import assert_agrees, shaken

_LAYERS = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
_WIDE = _LAYERS | {"intermediate_size": 48}
_WORDS = {"vocab_size": 50, "bos_token_id": 1, "eos_token_id": 2}


def text():
    ids = torch.randint(50, (8, 8))
    mask = torch.arange(8) < torch.randint(4, 9, (8, 1))
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.where(mask, -100)}


def images():
    return {"pixel_values": torch.randn(8, 3, 16, 16), "labels": torch.randint(2, (8,))}


MODELS = {
    "gpt2": (lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**_LAYERS, **_WORDS)).eval(), text),
    "bert": (lambda: hf.BertForMaskedLM(hf.BertConfig(**_WIDE, **_WORDS)).eval(), text),
    "llama": (
        lambda: hf.LlamaForCausalLM(hf.LlamaConfig(num_key_value_heads=2, **_WIDE, **_WORDS)),
        text,
    ),
    "t5": (
        lambda: hf.T5ForConditionalGeneration(
            hf.T5Config(d_kv=8, d_ff=48, decoder_start_token_id=0, **_LAYERS, **_WORDS)
        ).eval(),
        text,
    ),
    "vit": (
        lambda: hf.ViTForImageClassification(hf.ViTConfig(image_size=16, patch_size=4, **_WIDE)),
        images,
    ),
    "resnet": (
        lambda: hf.ResNetForImageClassification(
            hf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1])
        ),
        images,
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_outputs_and_gradients_on_8_devices_agree_with_eager(name):
    torch.manual_seed(0)
    model, inputs = MODELS[name]
    assert_agrees(shaken(model()), (), inputs(), devices=8)
