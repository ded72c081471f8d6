"""A sharded model beside the same model under DistributedDataParallel, which is the oracle."""

import contextlib
import copy
import warnings

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor
from torch.testing import assert_close
from torch.utils import _pytree as pytree

from parcomp.torch import FallbackWarning, auto_shard

LEAN = {"memory_limit": 1}
"""With this, a model that falls back gathers its weights a few at a time."""


class Net(nn.Module):
    """Sizes that do not divide, and a `body` that tests replace."""

    def __init__(self, body=None):
        super().__init__()
        self.first, self.second, self.last = nn.Linear(6, 10), nn.Linear(10, 10), nn.Linear(10, 3)
        self.body, self.scale = body, 1.0

    def forward(self, x):
        hidden = self.first(x).tanh()
        hidden = self.body(self, hidden) if self.body else self.second(hidden).sigmoid()
        return F.mse_loss(self.last(hidden * self.scale), x[:, :3])


def rows(seed=0, count=4, dtype=torch.float64):
    """This rank's own batch for a `Net`."""
    generator = torch.Generator().manual_seed(100 * seed + dist.get_rank())
    return torch.randn(count, 6, generator=generator, dtype=dtype)


def built(make, dtype=torch.float64):
    """Each rank starts from other weights, and rank 0's must win."""
    torch.manual_seed(dist.get_rank())
    return make().to(dtype)


def under_ddp(model):
    return nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)


def pair(make, *example, dtype=torch.float64, **options):
    model = built(make, dtype)
    reference = under_ddp(copy.deepcopy(model))
    return auto_shard(model, example, **options), reference


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def assert_same_gradients(model, reference, **tolerance):
    for (name, ours), theirs in zip(model.named_parameters(), reference.parameters(), strict=True):
        assert (ours.grad is None) == (theirs.grad is None), name
        if theirs.grad is not None:
            assert_close(
                whole(ours.grad), theirs.grad, msg=lambda text, n=name: f"{n}: {text}", **tolerance
            )


def assert_same_weights(model, reference, **tolerance):
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        assert_close(whole(ours), theirs, **tolerance)


def own_loss(output):
    """Each rank weighs it differently, as one does that counts its own tokens."""
    floats = [x for x in pytree.tree_leaves(output) if torch.is_tensor(x) and x.requires_grad]
    return sum((x + 1).square().mean() for x in floats) * (1 + dist.get_rank())


def assert_same_step(model, reference, *args, loss_of=own_loss, tolerance=None, **kwargs):
    tolerance = {"rtol": tolerance, "atol": tolerance}
    outputs = []
    for each in (model, reference):
        each.zero_grad()
        outputs.append(each(*args, **kwargs))
        loss_of(outputs[-1]).backward()
    assert_close(*outputs, **tolerance)
    assert_same_gradients(model, reference, **tolerance)


@contextlib.contextmanager
def fallbacks():
    """The texts of the warnings that calls fell back."""
    texts = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield texts
    texts += [str(each.message) for each in caught if each.category is FallbackWarning]


@contextlib.contextmanager
def all_planned():
    with fallbacks() as texts:
        yield
    assert not texts, texts
