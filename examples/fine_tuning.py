"""What the fine-tuning examples share: their flags, a small pretrained model, and real text."""

import argparse
import random
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def flags(description):
    parser = argparse.ArgumentParser(description=description.partition("\n")[0])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="its name or its folder")
    parser.add_argument("--text", type=Path, help="a file; by default Python's language reference")
    parser.add_argument("--output", type=Path, default=Path("fine-tuned"), help="a shared folder")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch", type=int, default=2, help="the rows of one rank")
    parser.add_argument("--length", type=int, default=64, help="the tokens of one row")
    parser.add_argument("--learning-rate", type=float, default=2e-4)
    parser.add_argument("--ddp", action="store_true", help="use DDP instead, to compare")
    parser.add_argument("--resume", action="store_true", help="go on from the last checkpoint")
    return parser


def pretrained(args, lora=False):
    """The model in training mode, and its tokenizer."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    model.config.use_cache = False
    if lora:
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(r=8, task_type="CAUSAL_LM"))
    return model.train(), AutoTokenizer.from_pretrained(args.model)


def datasets(args, tokenizer, held_out=8):
    """Rows of equal length in a fixed random order: those to train on, and those to evaluate."""
    text = args.text.read_text("utf-8") if args.text else "\n".join(topics.values())[:200_000]
    paragraphs = [" ".join(each.split()) + "\n" for each in text.split("\n\n")]
    encoded = tokenizer(paragraphs, verbose=False).input_ids
    tokens = torch.tensor([token for ids in encoded for token in ids])
    rows = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, args.length, args.length)]
    random.Random(0).shuffle(rows)
    return rows[held_out:], rows[:held_out]
