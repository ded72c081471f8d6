"""The `Trainer` of transformers, for a model that `auto_shard` has sharded."""

from __future__ import annotations

import functools
import os
from typing import Any

import torch

from parcomp.support.extras import require
from parcomp.torch.checkpoint import load_optimizer, save_optimizer
from parcomp.torch.runner import runner_of
from parcomp.torch.state_dicts import whole_state
from parcomp.torch.together import on_first

require("transformers", "trainers")

import transformers  # noqa: E402
from transformers.trainer import SCHEDULER_NAME  # noqa: E402

_OPTIMIZER_FOLDER = "optimizer"


class Trainer(transformers.Trainer):
    """It leaves out DDP, saves whole weights, and saves every rank's part of the optimizer."""

    model: Any
    optimizer: Any
    lr_scheduler: Any

    def __init__(self, model: Any = None, *args: Any, **kwargs: Any) -> None:
        runner_of(model)
        super().__init__(model, *args, **kwargs)

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        prepare = self.accelerator.prepare_model

        @functools.wraps(prepare)
        def prepare_model(model: Any, *_: Any, **__: Any) -> Any:
            # In this mode Accelerate adds autocast and compilation, and nothing else.
            return prepare(model, device_placement=False, evaluation_mode=True)

        self.accelerator.prepare_model = prepare_model

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        """All ranks come here, and the first one writes."""
        state, save = whole_state(self.model.state_dict(keep_vars=True)), super()._save
        on_first(lambda: save(output_dir, state))

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        save_optimizer(os.path.join(output_dir, _OPTIMIZER_FOLDER), self.model, self.optimizer)
        if self.args.should_save:
            torch.save(self.lr_scheduler.state_dict(), os.path.join(output_dir, SCHEDULER_NAME))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None or not os.path.isfile(
            path := os.path.join(checkpoint, SCHEDULER_NAME)
        ):
            return
        load_optimizer(os.path.join(checkpoint, _OPTIMIZER_FOLDER), self.model, self.optimizer)
        self.lr_scheduler.load_state_dict(torch.load(path, weights_only=True))
