"""Imported before the ranks fork, so that what torch loads on first use is loaded once."""

import torch.distributed.tensor  # noqa: F401

import parcomp.torch.storage
from tests.torch.models import Language, batch, made

parcomp.from_torch(made(Language), batch(Language))
