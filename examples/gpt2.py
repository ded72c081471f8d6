"""Splits the pretrained GPT-2 over 4 simulated devices, and checks its greedy text against PyTorch.

    python examples/gpt2.py --prompt "The meaning of life is" --tokens 12

The first run downloads openai-community/gpt2 (550 MB) from the Hugging Face Hub. Needs
`pip install parcomp[torch,examples]`.
"""

import argparse
import sys

import numpy as np

import parcomp

try:
    import torch
    from tqdm import trange
    from transformers import AutoModelForCausalLM, AutoTokenizer
except ImportError as missing:
    sys.exit(f"error: {missing}; run: pip install 'parcomp[torch,examples]'")


def split(model, length, devices):
    """A program for `length` tokens, in too little memory for a device to hold all weights."""
    module = parcomp.from_torch(model, torch.zeros(1, length, dtype=torch.long))
    weights = sum(parameter.nbytes for parameter in model.parameters())
    activations = 16 * length * model.config.vocab_size
    limit = int(1.5 * weights / devices) + activations
    program = parcomp.parallelize(module, devices=devices, memory_limit=limit)
    print(
        f"{weights / 1e6:.0f} MB of weights on {devices} devices: at most "
        f"{program.plan.peak_memory / 1e6:.0f} MB on each, "
        f"{len(program.plan.collectives)} collectives"
    )
    return program


def generate(program, prompt, length, end):
    """Shapes are fixed, so the text grows into padding, which no earlier token can see."""
    ids = np.zeros((1, length), np.int64)
    ids[0, : len(prompt)] = prompt
    for position in trange(len(prompt), length, unit="token", leave=False, disable=None):
        (logits,) = program.run({"input_ids": ids})
        ids[0, position] = logits[0, position - 1].argmax()
        if ids[0, position] == end:
            return ids[0, : position + 1].tolist()
    return ids[0].tolist()


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="openai-community/gpt2", help="a Hub name or a folder")
    parser.add_argument("--prompt", default="The meaning of life is")
    parser.add_argument("--tokens", type=int, default=12, help="how many to generate")
    parser.add_argument("--devices", type=int, default=4)
    args = parser.parse_args()
    if min(args.tokens, args.devices, len(args.prompt)) < 1:
        parser.error("give a prompt, and at least 1 token and 1 device")
    try:
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        model = AutoModelForCausalLM.from_pretrained(args.model).eval()
    except (OSError, ValueError) as error:
        sys.exit(f"error: cannot load {args.model}: {str(error).splitlines()[0]}")

    prompt, end = tokenizer(args.prompt, return_tensors="pt"), tokenizer.eos_token_id
    length = prompt.input_ids.shape[1] + args.tokens
    if length > (longest := model.config.max_position_embeddings):
        parser.error(f"the model reads at most {longest} tokens, not {length}")
    found = generate(split(model, length, args.devices), prompt.input_ids[0].tolist(), length, end)
    (wanted,) = model.generate(**prompt, max_length=length, do_sample=False, pad_token_id=end)
    print(f"parcomp: {tokenizer.decode(found)!r}\nPyTorch: {tokenizer.decode(wanted)!r}")
    if found != wanted.tolist():
        sys.exit("error: the texts differ")
    print("the texts are the same")


if __name__ == "__main__":
    try:
        main()
    except parcomp.ParcompError as error:
        sys.exit(str(error))
