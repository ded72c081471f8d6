"""`auto_shard` means what DDP means, with PyTorch's own tools around it."""

import copy
import io
import time
from datetime import timedelta
from unittest import mock

import pytest

torch = pytest.importorskip("torch")
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.tensor import DTensor
from torch.optim.swa_utils import AveragedModel
from torch.testing import assert_close

import parcomp.torch
from parcomp.errors import ParcompError, ParcompWarning
from parcomp.torch import auto_shard, plan_of
from parcomp.torch.together import from_all, vote
from tests.torch.beside_ddp import (
    Net,
    all_planned,
    assert_same_gradients,
    assert_same_step,
    assert_same_weights,
    built,
    fallbacks,
    own_loss,
    pair,
    rows,
    under_ddp,
    whole,
)
from tests.torch.models import Language, Vision, batch
from tests.torch.ranks import on_ranks

MIXED = {"pins": {"first.weight": (1, 1), "second.weight": (1, 2), "last.weight": (2, 1)}}
"""The first parameter is whole, and others are cut along either dim, one of them unevenly."""


def own_batch(kind, step):
    return batch(kind, 10 * step + dist.get_rank())


def train_beside_ddp(kind, **options):
    with all_planned():
        model, reference = pair(kind, *own_batch(kind, 0), **options)
        optimizers = [torch.optim.AdamW(m.parameters(), 0.01, eps=1e-4) for m in (model, reference)]
        for step, order in enumerate((2, 1, float("inf"))):
            inputs = own_batch(kind, step), own_batch(kind, step)
            outputs = [each(*x) for each, x in zip((model, reference), inputs)]
            assert_close(*outputs)
            for output in outputs:
                own_loss(output).backward()
            assert_same_gradients(model, reference)
            assert_close(inputs[0][0].grad, inputs[1][0].grad)
            norms = [
                nn.utils.clip_grad_norm_(m.parameters(), 0.05, order) for m in (model, reference)
            ]
            assert type(norms[0]) is torch.Tensor
            assert_close(*norms)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        assert_same_weights(model, reference)
        with torch.inference_mode():
            assert_close(model.eval()(*own_batch(kind, 9)), reference.eval()(*own_batch(kind, 9)))
    assert all(isinstance(parameter, DTensor) for parameter in model.parameters())


@pytest.mark.parametrize("kind", [Language, Vision])
@on_ranks(2)
def test_training_on_two_ranks(kind):
    train_beside_ddp(kind)


@pytest.mark.parametrize(("kind", "seed"), [(Language, None), (Language, 1), (Vision, 2)])
@on_ranks(4)
def test_training_on_four_ranks_under_any_plan(kind, seed):
    train_beside_ddp(kind, random_plan=seed)


class Marked(Net):
    def encode(self, x):
        return self.second(self.first(x))


@on_ranks(2)
def test_the_model_keeps_its_class_hooks_ties_and_marks():
    original, seen = built(Marked), []
    original.last.tied = original.second.weight
    original.first.bias._no_weight_decay = True
    handle = original.last.weight.register_hook(lambda gradient: gradient * 0)
    original.last.bias.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.shape))
    original.register_forward_hook(lambda _, inputs, loss: seen.append("called"))
    too_early = torch.optim.SGD(original.parameters(), 0.1)
    with all_planned():
        model = auto_shard(original, rows(), **MIXED)
        model(rows()).backward()
    assert model is original and isinstance(model, Marked) and type(model).__name__ == "Marked"
    assert model.last.tied is model.second.weight and model.first.bias._no_weight_decay
    assert seen == ["called", (3,)] and not whole(model.last.weight.grad).any()
    handle.remove()
    model(rows()).backward()
    assert whole(model.last.weight.grad).all()
    with pytest.raises(ParcompError, match=r"make the optimizer, .* after that call"):
        too_early.step()
    with pytest.raises(ParcompError, match="cannot be wrapped in DistributedDataParallel"):
        under_ddp(model)
    with pytest.raises(ParcompError, match="is sharded already"):
        auto_shard(model)


def with_backward_hook(net):
    net.last.register_full_backward_hook(lambda _, old, new: (-old[0],))
    return net


@on_ranks(2)
def test_a_backward_hook_from_before_sharding_acts():
    with fallbacks():
        assert_same_step(*pair(lambda: with_backward_hook(Net()), rows(), **MIXED), rows())


class Counted(Net):
    def forward(self, x, count):
        return super().forward(x) / count


@on_ranks(2)
def test_each_rank_may_divide_by_its_own_count_of_tokens():
    count = torch.tensor(3 + dist.get_rank())
    with all_planned():
        model, reference = pair(Counted, rows(), count, **MIXED)
        for loss_of in (lambda loss: loss, lambda loss: loss * count / 7):
            assert_same_step(model, reference, rows(), count, loss_of=loss_of)


@on_ranks(2)
def test_accumulation_retained_graphs_and_a_penalty_on_the_parameters():
    model, reference = pair(Net, rows(), **MIXED)
    for each in (model, reference):
        with each.no_sync():
            each(rows(1)).backward()
        loss = each(rows(2))
        loss /= 2
        (loss + 0.1 * sum(p.square().sum() for p in each.parameters())).backward()
    assert_same_gradients(model, reference)
    model.zero_grad()
    loss = model(rows())
    (once,) = torch.autograd.grad(loss, model.last.weight, retain_graph=True)
    loss.backward()
    assert_close(whole(model.last.weight.grad), whole(once))
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


class Scaled(Net):
    def __init__(self):
        super().__init__()
        self.log_scale = nn.Parameter(torch.tensor(0.5))


@on_ranks(2)
def test_the_loop_may_compute_with_parameters_and_assign_to_them():
    model = built(Scaled)
    reference = nn.parallel.DistributedDataParallel(copy.deepcopy(model))
    auto_shard(model, rows(), gradients_mean=True, **MIXED)
    logs = []
    for each in (model, reference):
        net = each.module
        loss = each(rows()) * net.log_scale.exp() + (rows() @ net.first.weight.T).mean()
        loss += torch.norm(net.second.weight)
        loss = (loss + net.last.weight.abs().sum()) * (1 + dist.get_rank())
        loss.backward()
        norms = [p.grad.data.norm(2) for p in each.parameters()]
        if dist.get_rank() == 0:
            logs.append([f"{loss:.8f}", *(f"{x:.8f} {x.item():.8f}" for x in norms)])
        for p in each.parameters():
            p.data = p.data - 0.1 * p.grad
        net.last.weight.data = torch.arange(30.0).double().view(3, 10)
    assert logs[:1] == logs[1:]
    assert_same_gradients(model, reference)
    assert_same_weights(model, reference)
    assert_close(model(rows()), reference(rows()))


@on_ranks(2)
def test_a_script_may_compile_first_and_reach_the_model_as_module():
    plain = built(Net)
    reference = under_ddp(copy.deepcopy(plain))
    model = auto_shard(torch.compile(plain, backend="eager"), pins={"second.weight": (1, 2)})
    assert [p.placements[0].dim for p in (plain.first.weight, plain.second.weight)] == [0, 1]
    assert isinstance(model.module, Net) and not hasattr(model.module, "module")
    model.module.scale = reference.module.scale = 2.0
    with all_planned():
        assert_same_step(model, reference, rows())
    twin = copy.deepcopy(model.module)
    twin.scale = reference.module.scale = 3.0
    twin.last.load_state_dict(reference.module.last.state_dict())
    with torch.no_grad():
        assert_close(twin(rows()), reference(rows()))
    assert plain.scale == 2
    assert auto_shard(built(Net), mode="data-parallel").last.weight.placements[0].is_replicate()


@on_ranks(2)
def test_a_rank_that_waits_long_says_where_and_goes_on():
    vote("the start")
    if dist.get_rank():
        time.sleep(0.5)
        vote("a save")
        return
    with (
        mock.patch("parcomp.torch.together._PATIENCE", timedelta(milliseconds=1)),
        pytest.warns(ParcompWarning, match="still waiting for the others at a save"),
    ):
        vote("a save")


@on_ranks(2)
def test_muon_an_averaged_copy_and_torch_compile():
    model, reference = pair(Net, rows(dtype=torch.float32), dtype=torch.float32, **MIXED)
    averages = []
    for each, plain in (
        (torch.compile(model, backend="eager"), model),
        (reference, reference.module),
    ):
        optimizer = torch.optim.Muon([p for p in each.parameters() if p.ndim == 2], 0.01)
        averages.append(AveragedModel(plain))
        with all_planned():
            for step in range(2):
                optimizer.zero_grad()
                each(rows(step, dtype=torch.float32)).backward()
                optimizer.step()
                averages[-1].update_parameters(plain)
    assert_same_weights(model, reference, rtol=0, atol=1e-3)
    assert_same_weights(*averages, rtol=0, atol=1e-3)
    with all_planned(), torch.no_grad():
        x, twin = rows(dtype=torch.float32), copy.deepcopy(model)
        assert_close(averages[0](x), averages[1](x), rtol=0, atol=1e-3)
        twin.last.bias.add_(1)
        assert twin(x) != model(x)
        assert_close(model(x), reference(x), rtol=0, atol=1e-3)


@on_ranks(2)
def test_all_ranks_skip_a_step_with_an_infinity_in_one_piece():
    x = rows(dtype=torch.float32)
    model = auto_shard(built(Net, torch.float32), x, **MIXED)
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu", 1024)
    before = whole(model.first.weight).clone()
    scaler.scale(model(x)).backward()
    if dist.get_rank():
        model.second.weight.grad.to_local()[0, 0] = torch.inf
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 512 and torch.equal(whole(model.first.weight), before)


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        model(rows(step)).backward()
        optimizer.step()


@on_ranks(2)
def test_checkpoints_resume_under_another_plan(tmp_path):
    model, reference = pair(Net, rows(), **MIXED)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    train(model, optimizer, range(2))
    train(reference, torch.optim.AdamW(reference.parameters(), 0.01), range(4))
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer)))
    dcp.save(state, checkpoint_id=tmp_path / "torch")
    parcomp.torch.save(tmp_path / "ours", model, optimizer)
    for folder in ("torch", "ours"):
        resumed = auto_shard(built(Net))
        fresh = torch.optim.AdamW(resumed.parameters(), 0.01)
        if folder == "torch":
            state = dict(zip(("model", "optimizer"), get_state_dict(resumed, fresh)))
            dcp.load(state, checkpoint_id=tmp_path / folder)
            set_state_dict(
                resumed, fresh, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
            )
        else:
            parcomp.torch.load(tmp_path / folder, resumed, fresh)
        train(resumed, fresh, range(2, 4))
        assert_same_weights(resumed, reference)

    resumed.load_state_dict(model.state_dict())
    assert_close(whole(resumed.last.weight), whole(model.last.weight))
    model.load_state_dict(reference.module.state_dict())
    assert_same_weights(model, reference)
    torch.save(model.state_dict(), saved := io.BytesIO())
    others = torch.load(io.BytesIO(from_all(saved.getvalue())[1 - dist.get_rank()]))
    with pytest.raises(ParcompError, match=r"holds only rank \d's piece"):
        model.load_state_dict(others)


@on_ranks(2)
def test_an_optimizer_takes_whole_state_and_refuses_another_ranks_pieces():
    model, reference = pair(Net, rows(), **MIXED)
    ours, theirs = (torch.optim.AdamW(each.parameters(), 0.01) for each in (model, reference))
    train(reference, theirs, range(2))
    model.load_state_dict(reference.module.state_dict())
    ours.load_state_dict(copy.deepcopy(theirs.state_dict()))
    train(model, ours, range(2, 4))
    train(reference, theirs, range(2, 4))
    assert_same_weights(model, reference)
    torch.save(ours.state_dict(), saved := io.BytesIO())
    files = from_all(saved.getvalue())
    ours.load_state_dict(torch.load(io.BytesIO(files[dist.get_rank()])))
    with pytest.raises(ParcompError, match=r"only rank \d's piece of the optimizer's exp_avg"):
        ours.load_state_dict(torch.load(io.BytesIO(files[1 - dist.get_rank()])))


@on_ranks(2)
def test_dropout_follows_the_random_state_of_each_rank():
    layers = nn.Sequential(nn.Linear(64, 64, bias=False), nn.Dropout(0.5))
    x = torch.eye(64)
    model = auto_shard(layers, x)
    torch.manual_seed(dist.get_rank())
    first, second = model(x), model(x)
    torch.manual_seed(dist.get_rank())
    assert plan_of(model) and torch.equal(model(x), first) and not torch.equal(first, second)
    masks = from_all(first != 0)
    assert (
        0.45 < masks[0].float().mean() < 0.55
        and 0.45 < (masks[0] == masks[1]).float().mean() < 0.55
    )
    first.sum().backward()
    assert_close(whole(model[0].weight.grad).T, masks[0].float() + masks[1])


class TwoHeads(Net):
    def __init__(self):
        super().__init__()
        self.other = nn.Linear(10, 2)

    def forward(self, x):
        hidden = self.first(x).tanh()
        only_logged = (hidden - hidden.detach()).square().mean().sqrt()
        return {"a": self.last(hidden), "b": self.other(hidden), "logged": only_logged}


@on_ranks(2)
def test_an_output_that_the_loss_leaves_out_gives_no_gradient():
    model, reference = pair(TwoHeads, rows(), **MIXED)
    for heads in ("a", "a", "ab", "b" if dist.get_rank() else "a"):
        for each in (model, reference.module):
            each.zero_grad()
            output = each(rows())
            own_loss([output[head] for head in heads]).backward()
        for parameter in reference.parameters():
            found = [x for x in from_all(parameter.grad) if x is not None]
            parameter.grad = sum(found) / 2 if found else None
        assert_same_gradients(model, reference)


@on_ranks(2)
def test_a_parameter_that_is_added_later_is_shared_too():
    def scaled(net, hidden):
        return hidden * getattr(net, "gain", 1)

    model, reference = pair(lambda: Net(scaled), rows())
    reference = reference.module
    for each in (model, reference):
        each.gain = nn.Parameter(torch.full((10,), 2.0 + dist.get_rank(), dtype=torch.float64))
    with all_planned():
        assert_same_step(model, under_ddp(reference), rows())


@on_ranks(2)
def test_bad_setups_fail_on_every_rank():
    for make, options, message in [
        (Net, {"devices": 8}, "for 8 devices, but the job has 2 ranks"),
        (Net, {"learning_rate": 0.1}, "learning_rate has no meaning here"),
        (Net, {"cost_model": "classic"}, "classic cost model cannot plan a whole job"),
        (Net, {"outputs": ["logits"]}, r"lacks a part of \['logits'\]"),
        (Net, {"stop_after": "shard"}, "runs all passes"),
        (Net, {"outputs": 1.5}, "outputs must list names"),
        (Net, {"pins": {"first.wieght": (2, 1)}}, r"did you mean 'first\.weight'"),
        (lambda: nn.Linear(6, 2 + dist.get_rank()), {}, "ranks 0 and 1 differ in the model's"),
        (lambda: nn.LazyLinear(2), {}, "has no shape yet"),
    ]:
        with pytest.raises(ParcompError, match=message):
            auto_shard(built(make), rows(), **options)
    with pytest.raises(ParcompError, match="this Net is not sharded"):
        plan_of(Net())
