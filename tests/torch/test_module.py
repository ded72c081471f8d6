"""Parallel modules against the same model in plain PyTorch."""

import gc
import weakref

import pytest

torch = pytest.importorskip("torch")
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

from parcomp.errors import ParcompError
from parcomp.torch import parallelize
from parcomp.torch.together import from_all
from tests.torch.models import Language, Perceptron, Vision, batch, loss_of, made, train
from tests.torch.ranks import on_ranks

MEGATRON = {"0.weight": (2, 1), "3.weight": (1, 2)}


def assert_same_gradients(model, plain):
    for (name, shard), whole in zip(model.named_parameters(), plain.parameters(), strict=True):
        assert (shard.grad is None) == (whole.grad is None), name
        if whole.grad is not None:
            assert_close(model.whole(name, shard.grad), whole.grad)


@pytest.mark.parametrize("kind", [Language, Vision])
@pytest.mark.parametrize("options", [{}, {"random_plan": 1}, {"random_plan": 2}], ids=str)
@on_ranks(4)
def test_training_matches_one_device(kind, options):
    plain = made(kind)
    model = parallelize(made(kind, seed=dist.get_rank()), batch(kind), **options)
    optimizers = [torch.optim.AdamW(m.parameters(), 0.01, eps=1e-4) for m in (model, plain)]
    for step in range(3):
        inputs = [batch(kind, step), batch(kind, step)]
        outputs = [m(*x) for m, x in zip((model, plain), inputs)]
        assert_close(*outputs)
        for optimizer, output in zip(optimizers, outputs):
            optimizer.zero_grad()
            loss_of(output).backward()
        assert_same_gradients(model, plain)
        assert_close(inputs[0][0].grad, inputs[1][0].grad)
        order = (2, 1, float("inf"))[step]
        norm = nn.utils.clip_grad_norm_(plain.parameters(), 0.05, order)
        assert_close(model.clip_grad_norm_(0.05, order), norm)
        for optimizer in optimizers:
            optimizer.step()
    assert_close(model.full_state_dict(), dict(plain.state_dict()))


@on_ranks(4)
def test_a_rank_holds_only_its_shards_with_zeros_as_padding():
    original = made(Perceptron)
    whole = weakref.ref(original[0].weight)
    model = parallelize(original, batch(Perceptron), pins={"0.weight": (4, 1)})
    del original
    gc.collect()
    assert whole() is None
    train(model, torch.optim.Adam(model.parameters()), Perceptron, range(2))
    shard = model.get_parameter("0.weight")
    assert shard.shape == (3, 6) and shard.untyped_storage().nbytes() == 3 * 6 * 8
    assert int(shard.any(1).sum()) == (3, 3, 3, 1)[dist.get_rank()]


@on_ranks(2)
def test_eval_mode_and_other_shapes_use_the_same_shards():
    plain, model = made(Vision), parallelize(made(Vision), batch(Vision), random_plan=3)
    (images,) = batch(Vision)
    model.also_accept(images[:3])
    for training, x in ((True, images), (False, images[:3]), (True, images)):
        with torch.inference_mode(not training):
            assert_close(model.train(training)(x), plain.train(training)(x))


@on_ranks(2)
def test_local_batches_act_as_under_ddp():
    plain, (x,) = made(Perceptron), batch(Perceptron)
    rows = x.chunk(2)[dist.get_rank()].clone().requires_grad_()
    model = parallelize(plain, rows, local_batch=True, pins=MEGATRON)
    output, expected = model(rows), plain(x.requires_grad_())
    assert_close(output, expected.chunk(2)[dist.get_rank()])
    loss_of(output).backward()
    loss_of(expected).backward()
    assert_same_gradients(model, plain)
    assert_close(rows.grad, 2 * x.grad.chunk(2)[dist.get_rank()])


@on_ranks(2)
def test_gradients_accumulate_and_a_graph_can_be_retained():
    plain, model = made(Language), parallelize(made(Language), batch(Language))
    for m in (model, plain):
        first, second = m(*batch(Language, 1)), m(*batch(Language, 2))
        first.backward(retain_graph=True)
        first *= 3
        (first + second).backward()
    assert_same_gradients(model, plain)
    with torch.inference_mode():
        assert_close(model(*batch(Language)), plain(*batch(Language)))


class Twins(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Parameter(torch.ones(4)), nn.Parameter(torch.ones(2, 2))

    def forward(self, x):
        return ((self.a + self.b.flatten()) * x).sum()


@on_ranks(2)
def test_equal_gradients_do_not_share_memory():
    model = parallelize(Twins(), torch.ones(4), pins={"a": (1,), "b": (1, 1)})
    for _ in range(2):
        model(torch.ones(4)).backward()
    assert model.a.grad.tolist() == model.b.grad.flatten().tolist() == [2] * 4


@on_ranks(2)
def test_dropout_draws_a_new_mask_each_step_and_the_backward_pass_uses_it():
    layers = nn.Sequential(nn.Linear(64, 64, bias=False), nn.Dropout(0.5))
    model, x = parallelize(layers, torch.eye(64)), torch.eye(64)
    first, second = model(x), model(x)
    assert 0.4 < (first == 0).float().mean() < 0.6 and ((first == 0) != (second == 0)).any()
    first.sum().backward()
    assert_close(
        model.whole("0.weight", model.get_parameter("0.weight").grad).T, 2.0 * (first != 0)
    )
    assert_close(model.eval()(x), model.full_state_dict()["0.weight"].T)


@on_ranks(2)
def test_a_meta_module_gets_the_values_that_its_constructor_would_give():
    with torch.device("meta"):
        empty = Perceptron()
    x = batch(Perceptron)[0].float()
    model = parallelize(
        empty, x, pins=MEGATRON, init=lambda part: [p.fill_(2) for p in part.parameters()]
    )
    assert all((whole == 2).all() for whole in model.full_state_dict().values())
    torch.manual_seed(dist.get_rank())
    model = parallelize(empty, x, pins=MEGATRON)
    torch.manual_seed(0)
    assert_close(model(x), Perceptron()(x))
    with torch.device("meta"):
        empty = Twins()
    with pytest.raises(ParcompError, match="a is on the meta device and nothing fills it"):
        parallelize(empty, torch.ones(4))


@on_ranks(4)
def test_placements_cut_as_the_plan_does():
    from torch.distributed.tensor import distribute_tensor

    from parcomp.sharding.layout import Axis, Layout
    from parcomp.sharding.shards import cut, trimmed
    from parcomp.torch.placements import placements_of

    outer, inner, both, thirds = Axis(2, 2), Axis(2, 1), Axis(4, 1), Axis(3, 0)
    dims = [((), ()), ((both,), ()), ((inner,), (outer,)), ((inner, outer), ()), ((), (both,))]
    dims += [((thirds, both), ()), ((outer, thirds, inner), ())]
    layouts = {str(i): Layout(each) for i, each in enumerate(dims)}
    whole, rank = torch.arange(24 * 5).view(24, 5), dist.get_rank()
    for name, placed in placements_of(layouts, dict.fromkeys(layouts, (24, 5)), "cpu").items():
        piece = trimmed(cut(whole.numpy(), layouts[name], rank), layouts[name], (24, 5), rank)
        assert distribute_tensor(whole, *placed).to_local().tolist() == piece.tolist(), name
    with pytest.raises(ParcompError, match="plain_boundaries=True"):
        placements_of({"w": Layout(((inner, outer),))}, {"w": (5,)}, "cpu")

    plain = made(Perceptron)
    model = parallelize(plain, batch(Perceptron), pins={"0.weight": (2, 2)})
    for name, placed in model.placements().items():
        local = distribute_tensor(plain.get_parameter(name).detach(), *placed).to_local()
        assert_close(model.get_parameter(name)[tuple(map(slice, local.shape))], local)


@on_ranks(2)
def test_all_ranks_hold_the_plan_of_rank_zero():
    model = parallelize(made(Perceptron), batch(Perceptron), random_plan=dist.get_rank())
    assert len(set(from_all((model.source, str(model.plan.strategies))))) == 1


@on_ranks(2)
def test_bad_setups_fail_on_every_rank():
    plain, (x,) = made(Perceptron), batch(Perceptron)
    for example, options, message in [
        (x, {"devices": 8}, "for 8 devices, but the job has 2 ranks"),
        (x, {"optimizer": "adam"}, "optimizer has no meaning here"),
        (x, {"pins": {"0.wieght": (2, 1)}}, r"did you mean '0\.weight'"),
        (x[: 4 + dist.get_rank()], {}, "ranks 0 and 1 differ in the model"),
        ((x,) * (1 + dist.get_rank()), {}, "cannot trace"),
    ]:
        with pytest.raises(ParcompError, match=message):
            parallelize(plain, example, **options)


@on_ranks(2)
def test_misuse_is_refused_before_any_collective():
    (x,) = batch(Perceptron)
    model = parallelize(made(Perceptron), x, pins=MEGATRON)
    # Only one rank tries, so a collective would hang.
    for attempt, message in [
        (lambda: model(x[:3]), r"input \[0\] is torch.float64 \[3, 6\], but the plan is for"),
        (lambda: model(x.numpy()), "is a NumPy array"),
        (lambda: model(x.float()), "is torch.float32"),
        (lambda: model(x, x), "not arranged as the example's 1 by position"),
        (lambda: model.get_submodule("0")(x), "this Linear holds only shards"),
        (lambda: torch.optim.Adafactor(model.parameters()).step(), "needs whole tensors"),
        (lambda: model.float()(x), "do that before parallelize"),
    ] * dist.get_rank():
        with pytest.raises(ParcompError, match=message):
            attempt()


@on_ranks(4)
def test_mixed_precision_keeps_the_models_own_dtypes():
    plain, inputs = made(Perceptron).float(), [x.float() for x in batch(Perceptron)]
    model = parallelize(made(Perceptron).float(), inputs, precision="bf16-mixed")
    outputs = [m(*inputs) for m in (model, plain)]
    assert not torch.equal(*outputs)
    assert_close(*outputs, atol=0.03, rtol=0.03)
    for output in outputs:
        loss_of(output).backward()
    for (name, shard), whole in zip(model.named_parameters(), plain.parameters(), strict=True):
        assert_close(model.whole(name, shard.grad), whole.grad, atol=0.03, rtol=0.03)
    with pytest.raises(ParcompError, match="precision bf16 holds weights in bf16"):
        parallelize(plain, inputs, precision="bf16")
