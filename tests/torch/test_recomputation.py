"""A parallel module keeps a user's `torch.utils.checkpoint`."""

import pytest

torch = pytest.importorskip("torch")
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from parcomp.torch import parallelize
from tests.torch.ranks import on_ranks

RATE = 0.25


class Blocks(nn.Module):
    """It returns its dropout masks, and takes them to repeat a call in plain PyTorch."""

    def __init__(self, reentrant=None):
        super().__init__()
        torch.manual_seed(0)
        self.reentrant = reentrant
        self.ups = nn.ModuleList(nn.Linear(8, 128) for _ in range(3))
        self.downs = nn.ModuleList(nn.Linear(128, 8) for _ in range(3))

    def block(self, i, x, masks):
        hidden = nn.functional.layer_norm(self.ups[i](x), (128,)).sigmoid()
        kept = hidden * masks[i] / (1 - RATE) if masks else nn.functional.dropout(hidden, RATE)
        return x + self.downs[i](kept), kept != 0

    def forward(self, x, masks=None):
        drawn = []
        for i in range(3):
            if self.reentrant is None:
                x, mask = self.block(i, x, masks)
            else:
                x, mask = checkpoint(self.block, i, x, masks, use_reentrant=self.reentrant)
            drawn.append(mask)
        return x.square().mean(), drawn


def run_counting_saved_bytes(model, x):
    sizes = []

    def pack(tensor):
        sizes.append(tensor.nbytes)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        return model(x), sum(sizes)


@pytest.mark.parametrize("reentrant", [False, True])
@on_ranks(2)
def test_a_checkpoint_saves_less_and_replays_its_dropout(reentrant):
    x = torch.linspace(-1, 1, 512 * 8).reshape(512, 8)
    _, all_bytes = run_counting_saved_bytes(parallelize(Blocks(), (x,)), x)
    model, plain = parallelize(Blocks(reentrant), (x,)), Blocks()
    (loss, masks), saved_bytes = run_counting_saved_bytes(model, x)
    assert 0 < saved_bytes < all_bytes / 10
    assert not masks[0].all()
    loss.backward()
    plain(x, masks)[0].backward()
    for (name, shard), whole in zip(model.named_parameters(), plain.parameters(), strict=True):
        assert_close(model.whole(name, shard.grad), whole.grad)
