"""The PyTorch half of step_time.py: parcomp with no annotation, beside DDP, FSDP2 and DTensor.

The row "parcomp" is `parallelize`, and "fallback" is `auto_shard` on a model that it cannot plan.
Bytes are what a rank really writes to its sockets, and memory is its heap. Both need Linux.
"""

import argparse
import copy
import ctypes
import gc
import json
import random
import statistics
import time
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from llama_blocks import Model, made
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import parcomp.torch
from parcomp.engines.torch.ranks import LocalRanks

MODELS = {"batch-heavy": Model(128, 32, 128, 2), "weight-heavy": Model(8, 16, 1024, 2)}
PADDED = {f"{name}, dynamic padding": model for name, model in MODELS.items()}
"""Each rank cuts its batch to a length of its own, which changes with every step."""
WARM_UP_STEPS = 3


def data_parallel(module):
    return nn.parallel.DistributedDataParallel(module, gradient_as_bucket_view=True)


def fully_sharded(module):
    """At its fastest: a weight stays gathered from the forward pass to the backward one."""
    from torch.distributed.fsdp import fully_shard

    for block in module.blocks:
        fully_shard(block, reshard_after_forward=False)
    return fully_shard(module, reshard_after_forward=False)


def tensor_parallel(module):
    """Megatron's plan, with one all-reduce in each direction for each half of a block."""
    from torch.distributed.tensor import Replicate, init_device_mesh, parallel

    # As one DTensor, an input has its gradients summed before they are reduced.
    shared = {"input_layouts": Replicate(), "desired_input_layouts": Replicate()}
    columns = "attention.q", "attention.k", "attention.v", "mlp.gate", "mlp.up"
    plan = {name: parallel.PrepareModuleInput(**shared) for name in ("attention", "mlp")}
    plan |= {name: parallel.ColwiseParallel() for name in columns}
    plan |= {name: parallel.RowwiseParallel() for name in ("attention.out", "mlp.down")}
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for block in module.blocks:
        parallel.parallelize_module(block, mesh, plan)
    return module


def auto_sharded(module, example, cluster):
    return parcomp.torch.auto_shard(module, tuple(example), cluster=cluster, optimizer="sgd")


def falling_back(module, example, cluster):
    """Its control flow depends on the data, so its own code runs on gathered weights."""
    module.blocks.register_forward_pre_hook(
        lambda _, inputs: None if inputs[0][0, 0, 0] else inputs
    )
    return auto_sharded(module, example, cluster)


def trainer(module, inputs, pads=False):
    optimizer = torch.optim.SGD(module.parameters(), 0.01)
    context, lengths = inputs[0].shape[1], random.Random(dist.get_rank())

    def step():
        length = lengths.randint(context // 2, context) if pads else context
        optimizer.zero_grad()
        loss = module(*(x[:, :length] for x in inputs))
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


def trainers_of(name, cluster):
    module, *batch = made((MODELS | PADDED)[name])
    own, pads = [x.chunk(dist.get_world_size())[dist.get_rank()] for x in batch], name in PADDED
    trainers = {
        "auto_shard": trainer(auto_sharded(copy.deepcopy(module), own, cluster), own, pads),
        "DDP": trainer(data_parallel(copy.deepcopy(module)), own, pads),
        "FSDP2": trainer(fully_sharded(copy.deepcopy(module)), own, pads),
    }
    if pads:
        return trainers
    return trainers | {
        "fallback": trainer(falling_back(copy.deepcopy(module), own, cluster), own),
        "parcomp": trainer(parcomp.torch.parallelize(module, tuple(batch), cluster=cluster), batch),
        "DTensor TP": trainer(tensor_parallel(copy.deepcopy(module)), batch),
    }


def compare_on_rank(name, steps, cluster, clock):
    warnings.simplefilter("ignore", parcomp.torch.FallbackWarning)
    trainers = trainers_of(name, cluster)
    seconds, sent, losses = ({plan: [] for plan in trainers} for _ in range(3))
    for step in range(WARM_UP_STEPS + steps):
        # A plan finds the heap and the caches as the last one left them, so the order varies.
        for plan in random.Random(step).sample(list(trainers), len(trainers)):
            dist.barrier()
            start, written = clock(), bytes_written()
            losses[plan] = trainers[plan]()
            dist.barrier()
            seconds[plan].append(clock() - start)
            sent[plan].append(bytes_written() - written)
    for loss in losses.values():
        dist.all_reduce(loss)
        torch.testing.assert_close(loss, losses["auto_shard"], rtol=1e-3, atol=0)

    rows = []
    for plan in list(trainers):
        gc.collect()
        with HeapWatch() as watch:
            trainers.pop(plan)()
        gc.collect()
        median = statistics.median(seconds[plan][WARM_UP_STEPS:])
        row = {"model": name, "plan": plan, "seconds": median}
        rows.append(row | {"bytes_sent": sent[plan][-1], "memory": watch.peak - watch.now()})
    return rows


def measure(ranks=4, steps=20, cluster=None, models=(*MODELS, *PADDED), clock=time.perf_counter):
    """A row for each model and plan. Of the ranks' figures, the greatest is given."""
    from step_time_torch import compare_on_rank  # By a name that the ranks can import.

    with LocalRanks(ranks, preload=["step_time_torch", "torch._dynamo"]) as started:
        return [
            {key: max(row[key] for row in rows) for key in rows[0]}
            for name in models
            for rows in zip(*started.call(compare_on_rank, name, steps, cluster, clock))
        ]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--cluster", help="plan with this file from parcomp calibrate")
    parser.add_argument("--json", action="store_true", help="print the rows as JSON")
    parser.add_argument("--model", choices=[*MODELS, *PADDED], help="only this one")
    parser.add_argument("--cpu-time", action="store_true", help="time by CPU time, if busy")
    args = parser.parse_args()
    models = [args.model] if args.model else [*MODELS, *PADDED]
    clock = time.process_time if args.cpu_time else time.perf_counter
    rows = measure(args.ranks, args.steps, args.cluster, models, clock)
    if args.json:
        print(json.dumps(rows))
        return
    from step_time import report

    for name in models:
        report("torch", name, [row for row in rows if row["model"] == name])


if __name__ == "__main__":
    main()
