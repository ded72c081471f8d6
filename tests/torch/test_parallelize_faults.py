"""Training loops in which `parallelize` once went wrong without a word."""

import copy
import io

import pytest

torch = pytest.importorskip("torch")
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.testing import assert_close

from parcomp.errors import ParcompError
from parcomp.torch import parallelize
from parcomp.torch.together import from_all
from tests.torch.beside_ddp import Net, fallbacks, rows, under_ddp
from tests.torch.models import made
from tests.torch.ranks import on_ranks
from tests.torch.test_auto_shard import MIXED, Counted, TwoHeads, with_backward_hook
from tests.torch.test_dynamic import counting, reversing, straight_through
from tests.torch.test_module import assert_same_gradients

X = torch.linspace(-2, 2, 24, dtype=torch.float64).view(4, 6).sin()


def assert_same_step(model, plain, loss_of=lambda output: output):
    losses = []
    for each in (model, plain):
        each.zero_grad()
        losses.append(loss_of(each(X)))
        losses[-1].backward()
    assert_close(*losses)
    assert_same_gradients(model, plain)


@on_ranks(2)
def test_an_unused_head_has_no_gradient_and_a_logged_output_spoils_none():
    model, plain = parallelize(made(TwoHeads), X, **MIXED), made(TwoHeads)
    for heads in ("a", "ab", "a"):
        assert_same_step(
            model, plain, lambda output, used=heads: sum(output[x].sum() for x in used)
        )


@pytest.mark.parametrize("body", [straight_through, reversing, counting])
@on_ranks(2)
def test_custom_gradients_and_side_effects_act(body):
    with fallbacks() as texts:
        model, plain = parallelize(made(Net, body), X, **MIXED), made(Net, body)
        for _ in range(2):
            assert_same_step(model, plain)
    assert len(texts) == 1


@on_ranks(2)
def test_hooks_marks_and_later_changes_act():
    plain = made(Net)
    plain.second.weight.register_hook(lambda gradient: gradient / gradient.norm())
    plain.first.bias._no_weight_decay = True
    model = parallelize(plain, X, **MIXED)
    assert model.first.bias._no_weight_decay
    assert_same_step(model, plain)
    model.scale = plain.scale = 3.0
    assert_same_step(model, plain)
    for each in (model, plain):
        with_backward_hook(each)
    with fallbacks():
        assert_same_step(model, plain)


@on_ranks(2)
def test_a_backward_hook_from_before_the_copy_acts():
    plain = with_backward_hook(made(Net))
    with fallbacks():
        assert_same_step(parallelize(plain, X, **MIXED), plain)


@pytest.mark.parametrize("padding", [6, 1])
@on_ranks(2)
def test_only_the_padding_row_of_a_split_table_has_no_gradient(padding):
    table, ids = nn.Sequential(nn.Embedding(8, 4, padding_idx=padding)), torch.arange(8)
    model = parallelize(table, ids, pins={"0.weight": (2, 1)})
    model(ids).sum().backward()
    (shard,) = model.parameters()
    assert shard.shape == (4, 4)
    assert_close(model.whole("0.weight", shard.grad), (ids != padding)[:, None] * torch.ones(4))


@on_ranks(2)
def test_torchs_own_clip_and_scaler_see_all_shards():
    plain = made(Net).float()
    model = parallelize(plain, X.float(), **MIXED)
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu", 1024)
    for each in (model, plain):
        scaler.scale(each(X.float())).backward()
    assert_close(*(nn.utils.clip_grad_norm_(each.parameters(), 1.0) for each in (model, plain)))
    assert_same_gradients(model, plain)
    if dist.get_rank():
        model.second.weight.grad[0, 0] = torch.inf
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 512


class Normalised(torch.optim.Optimizer):
    def __init__(self, parameters, by_element):
        super().__init__(parameters, {"lr": 0.1, "by_element": by_element})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                p -= group["lr"] * (
                    p.grad.sign() if group["by_element"] else p.grad / p.grad.norm()
                )


@on_ranks(2)
def test_what_cannot_be_right_is_refused(tmp_path):
    plain = made(Net)
    too_early = torch.optim.SGD(plain.parameters(), 0.1)
    model = parallelize(plain, X, **MIXED)
    model(X).backward()
    Normalised(model.parameters(), by_element=True).step()
    torch.save(model.state_dict(), saved := io.BytesIO())
    states = [torch.load(io.BytesIO(data)) for data in from_all(saved.getvalue())]
    model.load_state_dict(states[dist.get_rank()])
    for attempt, message in [
        (too_early.step, "has the parameters of the original model"),
        (Normalised(model.parameters(), by_element=False).step, "needs whole tensors"),
        (lambda: model(rows()), "the ranks pass different batches"),
        (lambda: (model(X) * (1 + dist.get_rank())).backward(), "the ranks take different losses"),
        (lambda: model.load_state_dict(states[1 - dist.get_rank()]), "holds only the shard of"),
        (lambda: under_ddp(model)(X), "cannot be wrapped in DistributedDataParallel"),
    ]:
        with pytest.raises(ParcompError, match=message):
            attempt()
    with pytest.raises(dcp.CheckpointException, match="is one rank's shard"):
        dcp.save(model.state_dict(), checkpoint_id=tmp_path)
    plain(X).backward()
    too_early.step()


@on_ranks(2)
def test_local_batches_refuse_a_scalar_of_each_ranks_own_and_can_fall_back():
    own, count = X.chunk(2)[dist.get_rank()], torch.tensor(3.0)
    model = parallelize(made(Counted), (own, count), local_batch=True)
    with pytest.raises(ParcompError, match="the ranks pass different shapes or scalars"):
        model(own, count + dist.get_rank())
    with pytest.raises(ParcompError, match="the ranks take different losses"):
        (model(own, count) * (1 + dist.get_rank())).backward()
    plain = made(Net, straight_through)
    with fallbacks():
        model = parallelize(copy.deepcopy(plain), own, local_batch=True, **MIXED)
        losses = model(own), plain(X)
    assert_close(*losses)
    for loss in losses:
        loss.backward()
    assert_same_gradients(model, plain)


@pytest.mark.parametrize(("dtype", "size"), [(torch.float16, 2.0**13), (torch.bfloat16, 2.0**10)])
@on_ranks(2)
def test_large_parts_of_a_split_product_keep_their_difference(dtype, size):
    layer = nn.Linear(4, 2, bias=False).to(dtype)
    layer.weight.data[:] = torch.tensor([size, 1, -size, 0])
    x, options = torch.full((2, 4), 64, dtype=dtype), {"f32_sums": dtype is torch.bfloat16}
    model = parallelize(nn.Sequential(layer), x, pins={"0.matmul": ((1, 2), (1, 2))}, **options)
    assert (model(x) == 64).all() and "all_reduce" in model.source
