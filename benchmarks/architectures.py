"""Tiny models of many architectures under `auto_shard`, each beside DDP on two ranks.

It prints for each whether its step is planned or falls back, and how far its gradients are from
DDP's. It exits with 1 if any differ. Dropout is off, since its masks are not PyTorch's.
"""

import argparse
import copy
import random
import sys
import warnings

import diffusers
import numpy as np
import torch
import torch.distributed as dist
import transformers as hf

import parcomp.torch
from parcomp.engines.torch.ranks import LocalRanks

MOST_ERROR = 1e-4
WORDS, ROWS, LENGTH = 50, 2, 8
ENCODER = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
TEXT = ENCODER | {"vocab_size": WORDS, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
GROUPED = TEXT | {"num_key_value_heads": 1, "head_dim": 8}
PATCHES = ENCODER | {"image_size": 16, "patch_size": 8}
T5 = {"vocab_size": WORDS, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2}
T5 |= {"decoder_start_token_id": 0}
BART = {
    f"{side}_{key}": n
    for side in ("encoder", "decoder")
    for key, n in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 24))
}
BART |= {
    "vocab_size": WORDS,
    "d_model": 16,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
BART |= {"decoder_start_token_id": 1}
AUDIO = TEXT | {
    "conv_dim": (8, 8),
    "conv_stride": (4, 2),
    "conv_kernel": (4, 2),
    "num_hidden_layers": 3,
}
AUDIO |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2, "mask_time_length": 2}


def text():
    """Each rank pads another number of tokens."""
    ids = torch.randint(3, WORDS, (ROWS, LENGTH))
    mask = torch.ones_like(ids)
    mask[0, LENGTH - 1 - dist.get_rank() :] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def images():
    return {"pixel_values": torch.randn(ROWS, 3, 16, 16), "labels": torch.randint(2, (ROWS,))}


def captions():
    return {
        "pixel_values": images()["pixel_values"],
        "input_ids": text()["input_ids"],
        "return_loss": True,
    }


def waves():
    return {"input_values": torch.randn(ROWS, 160), "labels": torch.randint(3, WORDS, (ROWS, 4))}


def spectra():
    return {"input_features": torch.randn(ROWS, 8, 16), "labels": text()["input_ids"]}


def noisy(**more):
    return {"sample": torch.randn(ROWS, 4, 8, 8), "timestep": torch.randint(100, (ROWS,))} | more


def of(auto, kind, inputs, settings):
    def make():
        config = hf.AutoConfig.for_model(kind, **settings)
        return auto.from_config(config)

    return make, inputs


def causal(kind, settings=GROUPED, **more):
    return of(hf.AutoModelForCausalLM, kind, text, settings | more)


def masked(kind, settings=TEXT, **more):
    return of(hf.AutoModelForMaskedLM, kind, text, settings | more)


def seq2seq(kind, settings, **more):
    return of(hf.AutoModelForSeq2SeqLM, kind, text, settings | more)


def vision(kind, settings=PATCHES, **more):
    return of(hf.AutoModelForImageClassification, kind, images, settings | more)


BLOCKS = {"block_out_channels": (8, 8), "layers_per_block": 1, "norm_num_groups": 2}
UNET = BLOCKS | {"sample_size": 8, "in_channels": 4, "out_channels": 4, "attention_head_dim": 4}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 8}
ARCHITECTURES = {
    "Llama": causal("llama"),
    "Mistral": causal("mistral", sliding_window=4),
    "Qwen2": causal("qwen2"),
    "Qwen3": causal("qwen3"),
    "Gemma 2": causal("gemma2", sliding_window=4),
    "Phi-3": causal("phi3"),
    "OLMo 2": causal("olmo2"),
    "GPT-2": causal("gpt2", {"vocab_size": WORDS, "n_embd": 16, "n_layer": 1, "n_head": 2}),
    "GPT-NeoX": causal("gpt_neox", TEXT),
    "OPT": causal("opt", TEXT, ffn_dim=24, word_embed_proj_dim=16),
    "BLOOM": causal("bloom", {"vocab_size": WORDS, "hidden_size": 16, "n_layer": 1, "n_head": 2}),
    "Falcon": causal("falcon", TEXT),
    "Mamba": causal("mamba", TEXT, state_size=4),
    "Mixtral": causal("mixtral", num_local_experts=4, output_router_logits=True),
    "Qwen3-MoE": causal("qwen3_moe", GROUPED | EXPERTS, num_experts=4),
    "BERT": masked("bert"),
    "RoBERTa": masked("roberta"),
    "ALBERT": masked("albert", embedding_size=8),
    "ELECTRA": masked("electra", embedding_size=8),
    "ModernBERT": masked("modernbert", cls_token_id=1, sep_token_id=2),
    "DeBERTa-v2": masked(
        "deberta-v2", relative_attention=True, position_buckets=4, pos_att_type=["p2c", "c2p"]
    ),
    "T5": seq2seq("t5", T5),
    "BART": seq2seq("bart", BART),
    "Switch Transformers": seq2seq(
        "switch_transformers",
        T5,
        num_layers=2,
        num_decoder_layers=2,
        num_sparse_encoder_layers=1,
        num_sparse_decoder_layers=1,
        num_experts=4,
        expert_capacity=3,
        router_jitter_noise=0.0,
    ),
    "Whisper": of(
        hf.AutoModelForSpeechSeq2Seq,
        "whisper",
        spectra,
        BART | {"num_mel_bins": 8, "max_source_positions": 8},
    ),
    "wav2vec2 with LayerDrop": of(
        hf.AutoModelForCTC, "wav2vec2", waves, AUDIO | {"layerdrop": 0.5}
    ),
    "ViT": vision("vit"),
    "DINOv2": vision("dinov2"),
    "Swin": vision(
        "swin",
        {
            "image_size": 16,
            "patch_size": 2,
            "embed_dim": 8,
            "depths": [2],
            "num_heads": [2],
            "window_size": 4,
            "drop_path_rate": 0.0,
        },
    ),
    "ResNet": vision("resnet", {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}),
    "ConvNeXt": vision("convnext", {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1]}),
    "CLIP": of(hf.AutoModel, "clip", captions, {"text_config": TEXT, "vision_config": PATCHES}),
    "UNet2D": (
        lambda: diffusers.UNet2DModel(
            **UNET, down_block_types=("DownBlock2D",) * 2, up_block_types=("UpBlock2D",) * 2
        ),
        noisy,
    ),
    "UNet2DCondition": (
        lambda: diffusers.UNet2DConditionModel(
            **UNET,
            cross_attention_dim=8,
            down_block_types=("DownBlock2D",) * 2,
            up_block_types=("UpBlock2D",) * 2,
        ),
        lambda: noisy(encoder_hidden_states=torch.randn(ROWS, 3, 8)),
    ),
    "AutoencoderKL": (
        lambda: diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=2),
        lambda: {"sample": torch.randn(ROWS, 3, 8, 8)},
    ),
    "PixArt": (
        lambda: diffusers.PixArtTransformer2DModel(
            num_attention_heads=2,
            attention_head_dim=8,
            num_layers=1,
            sample_size=8,
            cross_attention_dim=16,
            use_additional_conditions=False,
        ),
        lambda: {
            "hidden_states": torch.randn(ROWS, 4, 8, 8),
            "timestep": torch.randint(100, (ROWS,)),
            "encoder_hidden_states": torch.randn(ROWS, 3, 16),
        },
    ),
}


def without_dropout(model):
    for part in model.modules():
        for key, rate in vars(part).items():
            is_rate = "dropout" in key or (key == "p" and isinstance(part, torch.nn.Dropout))
            if is_rate and isinstance(rate, float):
                setattr(part, key, 0.0)
    return model


def seed(number):
    for each in (torch.manual_seed, np.random.seed, random.seed):
        each(number)


def compare_on_rank(name):
    """Why it fell back, if it did, and the largest error as a share of the largest gradient."""
    make, inputs = ARCHITECTURES[name]
    seed(0)
    model = without_dropout(make()).train()
    reference = torch.nn.parallel.DistributedDataParallel(
        copy.deepcopy(model), find_unused_parameters=True
    )
    seed(dist.get_rank())
    batch = inputs()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        parcomp.torch.auto_shard(model, batch)
        for each in (model, reference):
            seed(dist.get_rank())
            output = each(**batch)
            (output["loss"] if "loss" in output else output["sample"].square().mean()).backward()
    pairs = list(zip(model.parameters(), reference.parameters()))
    if any((ours.grad is None) != (theirs.grad is None) for ours, theirs in pairs):
        error = float("inf")
    else:
        both = [
            (ours.grad.full_tensor(), theirs.grad)
            for ours, theirs in pairs
            if ours.grad is not None
        ]
        ours, theirs = (torch.cat([x.flatten() for x in side]) for side in zip(*both))
        error = float((ours - theirs).abs().max() / theirs.abs().max())
    causes = [str(x.message) for x in caught if x.category is parcomp.torch.FallbackWarning]
    return None if parcomp.torch.plan_of(model) else causes[0].partition("because ")[2], error


def main():
    from architectures import compare_on_rank  # By a name that the ranks can import.

    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", help="only these")
    parser.add_argument("--ranks", type=int, default=2)
    args, errors = parser.parse_args(), []
    if unknown := set(args.names) - ARCHITECTURES.keys():
        parser.error(f"there is no {unknown.pop()}; choose among {', '.join(ARCHITECTURES)}")
    with LocalRanks(args.ranks, preload=["architectures"]) as ranks:
        for name in args.names or ARCHITECTURES:
            cause, error = ranks.call(compare_on_rank, name)[0]
            path = f"falls back, because {cause}" if cause else "planned"
            print(f"{name:26}{error:8.0e}  {path}", flush=True)
            errors.append(error)
    return int(not all(error <= MOST_ERROR for error in errors))


if __name__ == "__main__":
    sys.exit(main())
