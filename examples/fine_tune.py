"""Fine-tunes a pretrained language model, generates from it, and saves it for plain transformers.

    torchrun --nproc-per-node 2 examples/fine_tune.py

It is an ordinary DDP script, in which one line wraps the model.
"""

import itertools

import torch
import torch.distributed as dist
from fine_tuning import datasets, flags, pretrained
from torch.utils.data import DataLoader, DistributedSampler

import parcomp.torch

ACCUMULATION = 2


def evaluate(model, loader, device):
    model.eval()
    with torch.no_grad():
        losses = [model(**{k: x.to(device) for k, x in batch.items()}).loss for batch in loader]
    model.train()
    dist.all_reduce(loss := torch.stack(losses).mean())
    return loss.item() / dist.get_world_size()


def main():
    parser = flags(__doc__)
    parser.add_argument("--prompt", default="A class definition")
    args = parser.parse_args()
    if not dist.is_initialized():
        dist.init_process_group()
    rank = dist.get_rank()
    device = (
        torch.device("cuda", dist.get_node_local_rank()) if torch.cuda.is_available() else "cpu"
    )
    say = print if rank == 0 else lambda *_: None

    plain, tokenizer = pretrained(args)
    training, held_out = (
        DataLoader(rows, args.batch, sampler=DistributedSampler(rows, shuffle=False))
        for rows in datasets(args, tokenizer)
    )
    if args.ddp:
        model = torch.nn.parallel.DistributedDataParallel(plain.to(device))
    else:
        model = parcomp.torch.auto_shard(plain, next(iter(training)))
        if plan := parcomp.torch.plan_of(model):
            peak, sent = plan.peak_memory >> 20, plan.bytes_sent >> 20
            say(f"planned for {plan.devices} ranks; each holds {peak} MiB and sends {sent} MiB")
    optimizer = torch.optim.AdamW(model.parameters(), args.learning_rate)
    checkpoint = args.output / "checkpoint"
    done = parcomp.torch.load(checkpoint, model, optimizer)["step"] if args.resume else 0

    say(f"before training, held-out loss {evaluate(model, held_out, device):.5f}")
    batches = itertools.islice(itertools.cycle(training), done * ACCUMULATION, None)
    for step in range(done, args.steps):
        with model.no_sync():
            for batch in itertools.islice(batches, ACCUMULATION - 1):
                (
                    model(**{k: x.to(device) for k, x in batch.items()}).loss / ACCUMULATION
                ).backward()
        loss = model(**{k: x.to(device) for k, x in next(batches).items()}).loss
        (loss / ACCUMULATION).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        say(f"step {step + 1} loss {loss.item():.5f} gradient norm {norm.item():.5f}")
    say(f"after training, held-out loss {evaluate(model, held_out, device):.5f}")

    prompt = tokenizer(args.prompt, return_tensors="pt").to(device)
    generated = plain.eval().generate(**prompt, max_new_tokens=20, do_sample=False)
    say(repr(tokenizer.decode(generated[0])))
    plain.save_pretrained(args.output, is_main_process=rank == 0)
    if rank == 0:
        tokenizer.save_pretrained(args.output)
    if not args.ddp:
        parcomp.torch.save(checkpoint, model, optimizer, {"step": args.steps})


if __name__ == "__main__":
    main()
    dist.destroy_process_group()
