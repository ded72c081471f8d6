"""Trains LoRA adapters with the Trainer of transformers: it evaluates, saves and resumes.

torchrun --nproc-per-node 2 examples/fine_tune_trainer.py [--resume]
"""

import torch
import transformers
from fine_tuning import datasets, flags, pretrained

import parcomp.torch
import parcomp.torch.trainer


def main():
    args = flags(__doc__).parse_args()
    settings = transformers.TrainingArguments(
        args.output,
        max_steps=args.steps,
        learning_rate=args.learning_rate,
        lr_scheduler_type="constant",
        per_device_train_batch_size=args.batch,
        per_device_eval_batch_size=args.batch,
        gradient_accumulation_steps=2,
        use_cpu=not torch.cuda.is_available(),
        disable_tqdm=True,
    )
    model, tokenizer = pretrained(args, lora=True)
    training, held_out = datasets(args, tokenizer)
    if args.ddp:
        kind = transformers.Trainer
    else:
        parcomp.torch.auto_shard(model, torch.utils.data.default_collate(training[: args.batch]))
        kind = parcomp.torch.trainer.Trainer
    trainer = kind(model, settings, train_dataset=training, eval_dataset=held_out)
    trainer.train(resume_from_checkpoint=args.resume)
    loss = trainer.evaluate()["eval_loss"]
    trainer.save_model()
    if trainer.is_world_process_zero():
        print(f"held-out loss {loss:.5f}")


if __name__ == "__main__":
    main()
    torch.distributed.destroy_process_group()
