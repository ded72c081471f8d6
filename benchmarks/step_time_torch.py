"""The PyTorch half of step_time.py: parcomp with no annotation, beside DDP and FSDP2.

Bytes are what a rank really writes to its sockets, and memory is its heap. Both need Linux.
"""

import argparse
import copy
import ctypes
import gc
import json
import statistics
import time
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import parcomp.torch
from parcomp.engines.torch.ranks import LocalRanks

HEADS = 8


class Model(NamedTuple):
    """A stack of transformer blocks, trained with SGD on a squared error."""

    batch: int
    context: int
    width: int
    layers: int


MODELS = {"batch-heavy": Model(128, 32, 128, 2), "weight-heavy": Model(8, 16, 1024, 2)}


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.q, self.k, self.v, self.out = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        h = self.norm1(x)
        qkv = (f(h).unflatten(-1, (HEADS, -1)).transpose(1, 2) for f in (self.q, self.k, self.v))
        mixed = F.scaled_dot_product_attention(*qkv, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


class Stack(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.blocks = nn.Sequential(*(Block(model.width) for _ in range(model.layers)))

    def forward(self, x, y):
        return F.mse_loss(self.blocks(x), y)


def fully_sharded(module):
    from torch.distributed.fsdp import fully_shard

    for block in module.blocks:
        fully_shard(block)
    return fully_shard(module)


def trainer(module, inputs):
    optimizer = torch.optim.SGD(module.parameters(), 0.01)

    def step():
        optimizer.zero_grad()
        loss = module(*inputs)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def bytes_written():
    return int(Path("/proc/self/io").read_text().split("wchar:")[1].split()[0])


class HeapWatch(TorchDispatchMode):
    """The most bytes that malloc has handed out, looked at after every op."""

    def __init__(self):
        super().__init__()
        fields = {"_fields_": [("sizes", ctypes.c_size_t * 10)]}
        self.mallinfo = ctypes.CDLL(None).mallinfo2
        self.mallinfo.restype = type("Mallinfo", (ctypes.Structure,), fields)
        self.peak = 0

    def now(self):
        sizes = self.mallinfo().sizes
        return sizes[4] + sizes[7]  # In blocks of their own, and in the arenas.

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        self.peak = max(self.peak, self.now())
        return result


def compare_on_rank(name, steps, cluster):
    model, ranks = MODELS[name], dist.get_world_size()
    torch.manual_seed(0)
    module, batch = Stack(model), tuple(torch.randn(2, *model[:3]))
    own = [x.chunk(ranks)[dist.get_rank()] for x in batch]
    ddp = nn.parallel.DistributedDataParallel(copy.deepcopy(module), gradient_as_bucket_view=True)
    trainers = {
        "parcomp": trainer(parcomp.torch.parallelize(module, batch, cluster=cluster), batch),
        "DDP": trainer(ddp, own),
        "FSDP2": trainer(fully_sharded(copy.deepcopy(module)), own),
    }
    del ddp
    seconds, sent, losses = ({plan: [] for plan in trainers} for _ in range(3))
    for _ in range(steps + 3):
        for plan in trainers:
            dist.barrier()
            start, written = time.perf_counter(), bytes_written()
            losses[plan] = trainers[plan]()
            dist.barrier()
            seconds[plan].append(time.perf_counter() - start)
            sent[plan].append(bytes_written() - written)
    for loss in losses.values():
        dist.all_reduce(loss)
        torch.testing.assert_close(loss, losses["parcomp"], rtol=1e-3, atol=0)

    rows = []
    for plan in list(trainers):
        gc.collect()
        with HeapWatch() as watch:
            trainers.pop(plan)()
        gc.collect()
        row = {"model": name, "plan": plan, "seconds": statistics.median(seconds[plan][3:])}
        rows.append(row | {"bytes_sent": sent[plan][-1], "memory": watch.peak - watch.now()})
    return rows


def measure(ranks=4, steps=20, cluster=None):
    """A row for each model and plan. Of the ranks' figures, the greatest is given."""
    from step_time_torch import compare_on_rank  # By a name that the ranks can import.

    with LocalRanks(ranks, preload=["step_time_torch", "torch._dynamo"]) as started:
        return [
            {key: max(row[key] for row in rows) for key in rows[0]}
            for name in MODELS
            for rows in zip(*started.call(compare_on_rank, name, steps, cluster))
        ]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--cluster", help="plan with this file from parcomp calibrate")
    parser.add_argument("--json", action="store_true", help="print the rows as JSON")
    args = parser.parse_args()
    rows = measure(args.ranks, args.steps, args.cluster)
    if args.json:
        print(json.dumps(rows))
        return
    from step_time import report

    for name in MODELS:
        report("torch", name, [row for row in rows if row["model"] == name])


if __name__ == "__main__":
    main()
