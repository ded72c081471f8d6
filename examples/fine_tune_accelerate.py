"""Trains LoRA adapters in a loop with Accelerate: it evaluates, saves and resumes.

torchrun --nproc-per-node 2 examples/fine_tune_accelerate.py [--resume]
"""

import itertools

import torch
from accelerate import Accelerator
from fine_tuning import datasets, flags, pretrained
from torch.utils.data import DataLoader

import parcomp.torch

ACCUMULATION = 2


def main():
    parser = flags(__doc__)
    parser.add_argument("--mixed-precision", default="no", choices=["no", "bf16"])
    args = parser.parse_args()
    accelerator = Accelerator(
        mixed_precision=args.mixed_precision,
        gradient_accumulation_steps=ACCUMULATION,
        cpu=not torch.cuda.is_available(),
    )
    plain, tokenizer = pretrained(args, lora=True)
    training, held_out = (DataLoader(rows, args.batch) for rows in datasets(args, tokenizer))
    if args.ddp:
        model = accelerator.prepare(plain)
    else:
        parcomp.torch.auto_shard(plain, next(iter(training)))
        # This mode adds mixed precision, and leaves out DDP.
        model = accelerator.prepare_model(plain, evaluation_mode=True)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, args.learning_rate)
    optimizer, training, held_out = accelerator.prepare(optimizer, training, held_out)
    checkpoint = args.output / "checkpoint"
    done = parcomp.torch.load(checkpoint, model, optimizer)["step"] if args.resume else 0

    for batch in itertools.islice(training, done * ACCUMULATION, args.steps * ACCUMULATION):
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch).loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(trained, 1.0)
            optimizer.step()
            optimizer.zero_grad()

    model.eval()
    with torch.no_grad():
        losses = torch.stack([model(**batch).loss for batch in held_out])
    accelerator.print(f"held-out loss {accelerator.gather(losses).mean().item():.5f}")
    plain.save_pretrained(args.output, is_main_process=accelerator.is_main_process)
    if not args.ddp:
        parcomp.torch.save(checkpoint, model, optimizer, {"step": args.steps})


if __name__ == "__main__":
    main()
    torch.distributed.destroy_process_group()
