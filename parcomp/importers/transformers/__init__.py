"""Takes in Hugging Face configs, as the loss of the language model that they describe.

`configs` finds a config, and `models` builds its model without weights. That is exported as any
PyTorch module is, except that `masks` keeps masks out of plain attention and `layers` traces equal
layers once. `starting_values` notes how the model would fill its tensors, and `finishing` writes
that into the IR.
"""

from __future__ import annotations

from numbers import Integral
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from parcomp.errors import ParcompError
from parcomp.ir.builder import paused_collector
from parcomp.support.extras import require

__all__ = ["from_config"]

_LARGEST_SIZE = 1 << 30
"""Positions and rows are counted in 32 bits."""


def from_config(fields: dict[str, Any], name: str, batch: Any, seq: Any) -> ModuleOp:
    """The loss of a step on `batch` sequences of `seq` tokens. `name` is that of the config."""
    _check_size("batch", batch, 1, "the number of sequences in a whole step, such as 512", name)
    # The first token has no label, so a shorter sequence has no loss.
    _check_size("seq", seq, 2, "the number of tokens in a sequence, such as 8192", name)
    # Importing the frameworks makes a million objects and no garbage.
    with paused_collector():
        require("torch", "transformers")
        require("transformers")
        from parcomp.importers.transformers.models import import_model, warn_of_ignored_keys

        warn_of_ignored_keys(fields, name)
        try:
            return import_model(fields, int(batch), int(seq))
        except ParcompError as error:
            # A line of the model's code is a clue, but the config is what the user can change.
            line = f" (in {error.place.rpartition('site-packages/')[2]})" if error.place else ""
            raise ParcompError(error.message + line, name) from None


def _check_size(flag: str, size: Any, least: int, meaning: str, name: str) -> None:
    if size is None:
        raise ParcompError(f"a Hugging Face config needs --{flag}; give {meaning}", name)
    whole = isinstance(size, Integral) and not isinstance(size, bool)
    if not (whole and least <= size <= _LARGEST_SIZE):
        raise ParcompError(
            f"--{flag} must be a whole number from {least} to {_LARGEST_SIZE}, not {size!r}; "
            f"give {meaning}",
            name,
        )
