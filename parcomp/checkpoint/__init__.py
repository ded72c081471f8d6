"""Safetensors checkpoints, read and written shard by shard under any layout.

A saved folder holds `checkpoint.json` and `save-N/rank-R.safetensors`. Each save fills a new
`save-N` and only then replaces `checkpoint.json`, so a save that fails changes nothing.
"""

from parcomp.checkpoint.reading import Checkpoint
from parcomp.checkpoint.saving import Sharded, save

__all__ = ["Sharded", "save", "Checkpoint"]  # noqa: RUF022
