"""Tiny Hugging Face configs, with three layers or more so that some are copied."""

import json

import parcomp

VOCABULARY = 50
_DECODER = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 4,
    "pad_token_id": None,
    "initializer_range": 0.2,
}
_GPT2 = {"n_embd": 16, "n_layer": 3, "n_head": 4, "n_positions": 32}
_GPT2 |= {"attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0}
_LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 16}
_LLAMA3_ROPE |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LONG_ROPE = {"type": "longrope", "short_factor": [1.0, 1.5], "long_factor": [2.0, 3.0]}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 8}
_LATENT_ATTENTION = {"q_lora_rank": 8, "kv_lora_rank": 8, "num_key_value_heads": 4}
_LATENT_ATTENTION |= {"qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 4}
_GROUPED_ROUTING = {"n_routed_experts": 8, "n_group": 4, "topk_group": 2}
_GROUPED_ROUTING |= {"n_shared_experts": 1, "first_k_dense_replace": 1}

CONFIGS = {
    "llama": _DECODER | {"rope_scaling": _LLAMA3_ROPE, "torch_dtype": "bfloat16"},
    "llama tied": _DECODER | {"tie_word_embeddings": True, "pad_token_id": 3},
    "mistral": _DECODER | {"sliding_window": 4},
    "qwen2": _DECODER,
    "qwen3": _DECODER,
    "gemma2": _DECODER | {"num_hidden_layers": 4, "sliding_window": 4},
    "phi3": _DECODER | {"original_max_position_embeddings": 4, "rope_scaling": _LONG_ROPE},
    "gpt_neox": _DECODER | {"rotary_pct": 0.5},
    "gpt2": _GPT2,
    "gpt2 scaled by layer": _GPT2 | {"scale_attn_by_inverse_layer_idx": True},
    "opt": _DECODER | {"ffn_dim": 24, "word_embed_proj_dim": 16, "dropout": 0.0},
    "mixtral": _DECODER | _EXPERTS | {"num_local_experts": 4},
    "qwen3_moe": _DECODER | _EXPERTS | {"num_experts": 4, "mlp_only_layers": [1]},
    "deepseek_v3": _DECODER | _EXPERTS | _LATENT_ATTENTION | _GROUPED_ROUTING,
    "gpt_oss": _DECODER | _EXPERTS | {"num_local_experts": 4, "num_hidden_layers": 4},
    "llama4_text": _DECODER | {"num_local_experts": 2, "intermediate_size_mlp": 24},
    "bert": _DECODER | {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
    "t5": {"d_model": 16, "d_ff": 24, "d_kv": 4, "num_layers": 3, "num_heads": 4}
    | {"dropout_rate": 0.0, "decoder_start_token_id": 0},
}


def fields_of(name, **changes):
    return {"model_type": name.split()[0], "vocab_size": VOCABULARY} | CONFIGS[name] | changes


def write_config(folder, name, **changes):
    path = folder / "model.json"
    path.write_text(json.dumps(fields_of(name, **changes)))
    return path


def load_config(folder, name, batch=4, seq=8, **changes):
    return parcomp.load(write_config(folder, name, **changes), batch=batch, seq=seq)
