"""Trains a small GPT on Python's language reference, with no sharding annotation.

    torchrun --nproc-per-node 4 examples/train_gpt_torch.py --steps 25 --checkpoint run --compare
    torchrun --nproc-per-node 2 examples/train_gpt_torch.py --steps 50 --checkpoint run --compare

The second command resumes the first on fewer ranks.
"""

import argparse
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import parcomp.torch

TEXT = torch.tensor(list("\n".join(topics.values()).encode()))
VOCABULARY, WIDTH, HEADS, LAYERS, CONTEXT, BATCH = 256, 64, 4, 2, 32, 16
RATE, MOST_NORM, TOLERANCE = 3e-3, 1.0, 1e-3


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Parameter(0.02 * torch.randn(CONTEXT, WIDTH))
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)), nn.LayerNorm(WIDTH))
        nn.init.normal_(self.tokens.weight, std=0.02)

    def forward(self, tokens, targets):
        x = self.blocks(self.tokens(tokens) + self.positions)
        return F.cross_entropy(F.linear(x, self.tokens.weight).flatten(0, 1), targets.flatten())


def new_model():
    torch.manual_seed(0)
    return GPT()


def batch(number):
    seeded = torch.Generator().manual_seed(number)
    starts = torch.randint(len(TEXT) - CONTEXT, (BATCH, 1), generator=seeded)
    window = TEXT[starts + torch.arange(CONTEXT + 1)]
    return window[:, :-1], window[:, 1:]


def losses(model, optimizer, clip, steps):
    """The same loop trains the plain model and the parallel one."""
    for number in steps:
        optimizer.zero_grad()
        loss = model(*batch(number))
        loss.backward()
        clip(MOST_NORM)
        optimizer.step()
        yield loss.item()


def single_device_losses(steps):
    model = new_model()
    optimizer = torch.optim.AdamW(model.parameters(), RATE)

    def clip(most):
        nn.utils.clip_grad_norm_(model.parameters(), most)

    return list(losses(model, optimizer, clip, range(steps)))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=50, help="the step to stop at")
    parser.add_argument("--checkpoint", type=Path, help="a folder to resume from and save to")
    parser.add_argument("--compare", action="store_true", help="check each loss on one device")
    parser.add_argument("--memory-limit", help="for each rank, such as 4MiB")
    args = parser.parse_args()

    model = parcomp.torch.parallelize(new_model(), batch(0), memory_limit=args.memory_limit)
    optimizer = torch.optim.AdamW(model.parameters(), RATE)
    first, speaks = 0, dist.get_rank() == 0
    if args.checkpoint and (args.checkpoint / ".metadata").exists():
        first = parcomp.torch.load(args.checkpoint, model, optimizer)["steps"]

    expected = single_device_losses(args.steps) if args.compare and speaks else []
    steps = range(first, args.steps)
    for number, loss in zip(steps, losses(model, optimizer, model.clip_grad_norm_, steps)):
        if speaks:
            beside = f"  one device {expected[number]:.6f}" if expected else ""
            print(f"step {number + 1:3}  loss {loss:.6f}{beside}")
        if expected and not abs(loss - expected[number]) <= TOLERANCE:
            sys.exit(f"the losses differ by more than {TOLERANCE}")
    if args.checkpoint:
        parcomp.torch.save(args.checkpoint, model, optimizer, {"steps": max(first, args.steps)})
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
