"""Trains LoRA adapters with Lightning: it evaluates, saves and resumes.

torchrun --nproc-per-node 2 examples/fine_tune_lightning.py [--resume]
"""

import os

import lightning
import torch
from fine_tuning import datasets, flags, pretrained
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.utils.data import DataLoader

import parcomp.torch


class FineTuning(lightning.LightningModule):
    def __init__(self, model, example, learning_rate):
        """Without an `example`, the model is left to the strategy."""
        super().__init__()
        self.model, self.example, self.learning_rate = model, example, learning_rate

    def configure_model(self):
        # Lightning calls this before fitting, and again before each validation of its own.
        if self.example is not None:
            parcomp.torch.auto_shard(self.model, self.example)
            self.example = None

    def configure_optimizers(self):
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        return torch.optim.AdamW(trained, self.learning_rate)

    def training_step(self, batch):
        return self.model(**batch).loss

    def validation_step(self, batch):
        self.log("loss", self.model(**batch).loss, sync_dist=True, batch_size=len(batch["labels"]))


def main():
    args = flags(__doc__).parse_args()
    model, tokenizer = pretrained(args, lora=True)
    rows, held_out = datasets(args, tokenizer)
    ranks, devices = int(os.environ["WORLD_SIZE"]), int(os.environ["LOCAL_WORLD_SIZE"])
    # Lightning starts an epoch from its first row when it resumes, so each one here is two steps.
    training = DataLoader(rows[: 4 * ranks * args.batch], args.batch)
    # This strategy leaves the sharding to `configure_model`, and saves DTensors rightly.
    strategy = ModelParallelStrategy(data_parallel_size=ranks, tensor_parallel_size=1)
    trainer = lightning.Trainer(
        strategy="ddp" if args.ddp else strategy,
        devices=devices,
        num_nodes=ranks // devices,
        max_epochs=args.steps // 2,
        accumulate_grad_batches=2,
        gradient_clip_val=1.0,
        limit_val_batches=0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    module = FineTuning(model, None if args.ddp else next(iter(training)), args.learning_rate)
    checkpoint = args.output / "last.ckpt"
    trainer.fit(module, training, ckpt_path=checkpoint if args.resume else None)
    trainer.save_checkpoint(checkpoint)
    trainer.limit_val_batches = 1.0
    (metrics,) = trainer.validate(module, DataLoader(held_out, args.batch), verbose=False)
    model.save_pretrained(args.output, is_main_process=trainer.is_global_zero)
    if trainer.is_global_zero:
        print(f"held-out loss {metrics['loss']:.5f}")


if __name__ == "__main__":
    main()
    torch.distributed.destroy_process_group()
