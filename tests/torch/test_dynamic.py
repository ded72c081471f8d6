"""Nothing that was traced goes stale, and what no program can do falls back and stays right."""

import functools
import itertools
import os
import random
from dataclasses import dataclass
from unittest import mock

import numpy as np
import pytest

torch = pytest.importorskip("torch")
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from parcomp.errors import ParcompError
from parcomp.torch import auto_shard, buckets, plan_of
from parcomp.torch.gathering import OnDemand
from parcomp.torch.tracing import Tracer
from tests.torch.beside_ddp import (
    LEAN,
    Net,
    all_planned,
    assert_same_gradients,
    assert_same_step,
    assert_same_weights,
    built,
    fallbacks,
    pair,
    rows,
    under_ddp,
)
from tests.torch.models import Vision, batch
from tests.torch.ranks import on_ranks

TEMPERATURE = 1.0


def counting_traces():
    return mock.patch.object(Tracer, "_trace_once", autospec=True, side_effect=Tracer._trace_once)


@dataclass(slots=True)
class Slotted:
    gain: float = 1.0


@functools.lru_cache
def ramp(length):
    return torch.arange(length) / length


class Tempered(Net):
    shift = 0.0

    def __init__(self):
        super().__init__(Tempered.inner)
        self.settings, self.table = {"gains": [1.0]}, torch.ones(10, dtype=torch.float64)
        self.slotted, self.number = Slotted(), torch.tensor(1.0)

    def inner(self, hidden):
        hidden = hidden * self.slotted.gain * self.number.item() + ramp(10)
        hidden = hidden + float(os.environ.get("PARCOMP_TEST_SHIFT", 0))
        scaled = self.second(hidden) * self.settings["gains"][0] * self.table
        return scaled / TEMPERATURE + self.shift


@on_ranks(2)
def test_changes_between_calls_take_effect():
    model, reference = pair(Tempered, rows())
    changes = [
        lambda net: setattr(net, "scale", 2.0),
        lambda net: net.settings["gains"].insert(0, 3.0),
        lambda net: net.table.data.mul_(0.5),
        lambda net: globals().update(TEMPERATURE=4.0),
        lambda net: setattr(Tempered, "shift", 0.5),
        lambda net: net.second.register_forward_hook(lambda _, inputs, output: -output),
        lambda net: net.first.bias.requires_grad_(False),
        lambda net: setattr(net.slotted, "gain", 2.0),
        lambda net: net.number.add_(1),
        lambda net: os.environ.update(PARCOMP_TEST_SHIFT="1"),
    ]
    with all_planned(), counting_traces() as traces, mock.patch.dict(os.environ):
        for change in changes:
            change(model), change(reference.module)
            for _ in range(2):
                assert_same_step(model, under_ddp(reference.module), rows())
    assert traces.call_count == len(changes)


@on_ranks(2)
def test_autocast_in_the_loop_takes_effect():
    x = rows(dtype=torch.float32)
    model, reference = pair(
        lambda: nn.Sequential(nn.Linear(6, 8), nn.Softmax(1), nn.Linear(8, 2)),
        x,
        dtype=torch.float32,
    )
    with all_planned():
        with torch.autocast("cpu", torch.bfloat16):
            assert model(x).dtype == torch.bfloat16
            assert_same_step(model, reference, x, tolerance=0.03)
        assert_same_step(model, reference, x)


@on_ranks(2)
def test_a_value_that_changes_on_every_call_is_not_traced_for_ever():
    model, reference = pair(Net, rows())
    with (
        fallbacks() as texts,
        counting_traces() as traces,
        mock.patch("parcomp.torch.known_traces._PATIENCE", 2),
    ):
        for step in range(7):
            model.scale = reference.module.scale = 2.0 + step
            assert_same_step(model, reference, rows())
    assert (
        traces.call_count == 3
        and len(texts) == 1
        and "self.scale changes on every call" in texts[0]
    )


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def branching(net, hidden):
    return (
        net.second(hidden) if hidden.sum() * (dist.get_rank() - 0.5) * hidden.sum() > 0 else hidden
    )


def straight_through(net, hidden):
    return Rounded.apply(net.second(hidden))


def reversing(net, hidden):
    hidden.register_hook(lambda gradient: -gradient)
    return hidden


def counting(net, hidden):
    net.calls = getattr(net, "calls", 0) + 1
    return net.second(hidden) * net.calls


def keeping(net, hidden):
    net.features = hidden
    return hidden


def masking(net, hidden):
    return hidden * torch.from_numpy(np.random.rand(10))


def skipping(net, hidden):
    return hidden if random.random() < 0.5 else net.second(hidden)


def clamping(net, hidden):
    net.second.weight.data.mul_(0.5)
    return net.second(hidden)


def averaging(net, hidden):
    dist.all_reduce(total := hidden.detach().sum(0))
    return net.second(hidden - total)


def selecting(net, hidden):
    return hidden + net.second(hidden)[hidden > 0].mean()


def recomputing(net, hidden):
    for is_reentrant in (False, True):
        if hidden.isfinite().all():
            hidden = checkpoint(
                lambda x: net.second(x) @ net.second.weight, hidden, use_reentrant=is_reentrant
            )
    return hidden


def iterating(net, hidden):
    return hidden * next(net.counts)


def drawing(net, hidden):
    return hidden * torch.rand(10, generator=net.generator)


def ticking(net, hidden):
    return hidden * net.clock.add_(1)


def normalising(net, hidden):
    """The backward pass needs each rank's own value of the buffer."""
    if hidden.isfinite().all():
        net.level.mul_(0.5).add_(hidden.detach().abs().mean())
    return hidden / net.level


class Stateful(Net):
    def __init__(self, body):
        super().__init__(body)
        self.counts, self.generator = itertools.count(1), torch.Generator()
        self.clock = torch.tensor(1.0)
        self.register_buffer("level", torch.ones(10))


DYNAMIC = {
    iterating: "takes an item from an iterator",
    drawing: "draws from a torch.Generator",
    ticking: "cannot trace it",
    normalising: "depends on the values of a tensor",
    branching: "depends on the values of a tensor",
    straight_through: "Rounded has a backward function",
    reversing: "puts a hook on a tensor",
    counting: "side effect on self.calls",
    keeping: "side effect on self.features",
    masking: "side effect on NumPy's random state",
    skipping: "side effect on Python's random state",
    clamping: "cannot trace it",
    averaging: "communicates with other ranks",
    selecting: "depends on the data",
    recomputing: "depends on the values of a tensor",
}


def mean_over_ranks(model):
    """What DDP computes. It refuses a weight that two reentrant checkpoints share."""
    for parameter in model.parameters():
        found = [None] * dist.get_world_size()
        dist.all_gather_object(found, parameter.grad)
        found = [x for x in found if x is not None]
        parameter.grad = sum(found) / dist.get_world_size() if found else None


def check_fallback(body, **options):
    with fallbacks() as texts, mock.patch.object(buckets, "_LEAST_BUCKET_BYTES", 1):
        model, reference = pair(lambda: Stateful(body), **options)
        for step in range(3):
            losses = []
            for each in (model, reference.module):
                random.seed(step + dist.get_rank()), np.random.seed(step + dist.get_rank())
                each.zero_grad()
                losses.append(each(rows(step)))
                losses[-1].backward()
            mean_over_ranks(reference)
            dist.broadcast(reference.module.level, 0)
            assert_close(model.level, reference.module.level)
            assert_close(*losses)
            assert_same_gradients(model, reference)
    assert_same_weights(model, reference)
    assert plan_of(model) is None and len(texts) == 1, texts
    assert DYNAMIC[body] in texts[0] and "tests/torch/" in texts[0].partition(": ")[0], texts


@pytest.mark.parametrize("body", DYNAMIC)
@on_ranks(2)
def test_dynamic_code_falls_back_with_one_warning(body):
    check_fallback(body)


@pytest.mark.parametrize("body", [branching, clamping, recomputing])
@on_ranks(4)
def test_a_model_that_does_not_fit_is_gathered_piece_by_piece(body):
    with (
        mock.patch.object(OnDemand, "_MOST_WHOLE", 2),
        mock.patch.object(OnDemand, "_MOST_UNREDUCED", 1),
    ):
        check_fallback(body, **LEAN)


@on_ranks(2)
def test_a_model_that_does_not_fit_keeps_no_whole_weights_for_the_backward_pass():
    class Deep(nn.Sequential):
        def forward(self, x):
            return super().forward(x) if x.any() else x

    def saved_weights(**options):
        model, shapes = auto_shard(Deep(*(nn.Linear(32, 32) for _ in range(3))), **options), []

        def pack(x):
            shapes.append(x.shape)
            return x.detach()

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x), torch.autocast("cpu"):
            output = model(torch.ones(2, 32))
        output.sum().backward()
        return shapes.count((32, 32))

    with fallbacks():
        assert saved_weights() == 2 and saved_weights(**LEAN) == 0


@on_ranks(4)
def test_ranks_with_different_shapes_fall_back_under_any_storage():
    with fallbacks() as texts:
        model, reference = pair(Vision, *batch(Vision), random_plan=4)
        for step in range(2):
            (images,) = batch(Vision, step + dist.get_rank())
            assert_same_step(model, reference, images[: 2 + dist.get_rank() % 2])
            assert plan_of(model) is None
        assert_same_step(model.eval(), reference.eval(), images)
    assert plan_of(model) and len(texts) == 1 and "differ in their shapes" in texts[0]


@on_ranks(2)
def test_hooks_that_record_or_change_gradients_act():
    model, reference = pair(Net, rows())
    seen, handles = [], []
    with fallbacks() as texts:
        for net in (model, reference.module):
            handles.append(net.first.register_forward_hook(lambda *args: seen.append(args[2])))
        assert_same_step(model, reference, rows())
        assert_close(*seen)
        for net, handle in zip((model, reference.module), handles):
            handle.remove()
            handles.append(net.second.register_full_backward_hook(lambda _, old, new: (-old[0],)))
        assert_same_step(model, reference, rows())
        handles[2].remove()
        model(rows())
    assert plan_of(model) and "side effect on seen" in texts[0] and "backward hook" in texts[1]


@on_ranks(2)
def test_a_module_that_the_model_does_not_hold_is_read_afresh():
    teacher = built(lambda: nn.Linear(10, 10)).requires_grad_(False)
    model, reference = pair(lambda: Net(lambda net, hidden: teacher(net.second(hidden))))
    with fallbacks() as texts:
        for _ in range(2):
            teacher.weight.data.mul_(2)
            assert_same_step(model, reference, rows())
    assert "a parameter that none of its submodules holds" in texts[0]


@on_ranks(2)
def test_a_submodule_can_be_called_alone():
    model, reference = pair(Net, rows(), pins={"first.weight": (2, 1)})
    with fallbacks() as texts:
        for net in (model, reference.module):
            (net.first(rows()).square().sum() + net.first(rows(1)).sum() + net(rows())).backward()
    mean_over_ranks(reference)
    assert_same_gradients(model, reference)
    assert len(texts) == 1 and "its submodule first is called alone" in texts[0]
    assert "test_dynamic.py" in texts[0]
    with pytest.raises(ParcompError, match="another is elsewhere; all ranks must make the same"):
        model.first(rows()) if dist.get_rank() else model(rows())


@on_ranks(2)
def test_a_gradient_penalty_has_its_second_derivatives():
    model, reference = pair(Net, rows().requires_grad_(), pins={"first.weight": (2, 1)})
    with fallbacks() as texts:
        for net in (model, reference.module):
            loss = net(x := rows().requires_grad_())
            (slope,) = torch.autograd.grad(loss, x, create_graph=True)
            (loss + slope.square().sum()).backward()
    mean_over_ranks(reference)
    assert_same_gradients(model, reference)
    assert "create_graph=True" in texts[0]
    with pytest.raises(ParcompError, match="cannot be differentiated again"):
        model(rows()).backward(create_graph=True)


@torch.library.custom_op("parcomp_tests::noisy_mix", mutates_args=())
def noisy_mix(x: torch.Tensor, w: torch.Tensor, noise: float) -> tuple[torch.Tensor, torch.Tensor]:
    """It mixes the rows of its batch, so it must see just one rank's."""
    factor = 1 + noise * torch.rand_like(x)
    return x.flip(0) * w * factor, factor


@noisy_mix.register_fake
def _(x, w, noise):
    return torch.empty_like(x), torch.empty_like(x)


def _mix_gradients(ctx, gradient, _):
    x, w, factor = ctx.saved_tensors
    return (gradient * w * factor).flip(0), (gradient * factor * x.flip(0)).sum(0), None


noisy_mix.register_autograd(
    _mix_gradients,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs[:2], output[1]),
)


def with_unknown_ops(net, hidden):
    mixed, _ = noisy_mix(hidden, net.second.bias, 0.0)
    spectrum = torch.fft.irfft(torch.fft.rfft(mixed, dim=0) * net.second.weight[0], dim=0)
    return torch.lgamma(spectrum.square() + 1) + torch.linalg.slogdet(net.second.weight)[1]


@on_ranks(2)
def test_unknown_ops_run_inside_the_plan():
    class Noisy(nn.Linear):
        def forward(self, x):
            return noisy_mix(x, self.bias, 1.0)[0]

    with all_planned():
        for options in ({}, {"random_plan": 1}):
            assert_same_step(*pair(lambda: Net(with_unknown_ops), rows(), **options), rows())
        x = torch.ones(4, 6, requires_grad=True)
        output = auto_shard(Noisy(6, 6), x)(x)
        output.sum().backward()
    assert_close(x.grad, output.flip(0))


@dataclass
class Batch:
    x: torch.Tensor
    gain: float


@on_ranks(2)
def test_objects_go_in_and_out_and_a_model_may_set_itself_up():
    class Wrapped(Net):
        def forward(self, given):
            self.width = given.x.shape[1]
            return Batch(super().forward(given.x) * given.gain, 0.5)

    model, reference = pair(Wrapped)
    with all_planned():
        for gain in (2.0, 3.0):
            output = model(Batch(rows(), gain))
            assert_close(output.x, reference.module(Batch(rows(), gain)).x)
    assert output.gain == 0.5 and model.width == 6


@on_ranks(2)
def test_keywords_keep_their_order_and_a_returned_number_is_the_calls_own():
    class Joining(Net):
        def forward(self, logs=False, **parts):
            loss = super().forward(torch.cat(list(parts.values()), 1))
            return (loss, loss.item()) if logs else loss

    model, reference = pair(Joining)
    with fallbacks() as texts:
        for logs in (False, True):
            assert_same_step(model, reference, z=rows()[:, :3], logs=logs, a=rows()[:, 3:])
    assert len(texts) == 1 and "returns a Python number" in texts[0]


@on_ranks(2)
def test_ranks_get_the_buffers_of_rank_0_and_keep_their_own_constants():
    model, reference = pair(lambda: Stateful(lambda net, hidden: hidden * net.level), rows())
    with all_planned():
        for net in (model, reference.module):
            net.level.add_(1 + dist.get_rank())
        assert_same_step(model, reference, rows())
    table = torch.full((10, 7000), 1.0 + dist.get_rank(), dtype=torch.float64)
    with fallbacks() as texts:
        model.body = reference.module.body = lambda net, hidden: hidden * table.mean(1)
        assert_same_step(model, reference, rows())
    assert "the ranks' models differ" in texts[0]


@on_ranks(2)
def test_a_checkpoint_around_the_model_a_compiled_submodule_and_an_empty_batch():
    model, reference = pair(Net)
    with all_planned():
        checkpoint(model, rows(), use_reentrant=False).backward()
    reference(rows()).backward()
    assert_same_gradients(model, reference)
    model.second.compile(backend="eager")
    with fallbacks():
        assert_same_step(model, reference, rows(count=2 + dist.get_rank()))
        assert_same_step(*pair(lambda: nn.Linear(6, 2)), rows(count=0), loss_of=torch.sum)


@on_ranks(2)
def test_endless_new_shapes_are_not_traced_for_ever():
    model = auto_shard(nn.Linear(6, 2).double())
    with (
        fallbacks() as texts,
        counting_traces() as traces,
        mock.patch("parcomp.torch.known_traces.MOST_KEPT", 1),
        torch.no_grad(),
    ):
        for count in range(1, 5):
            model(rows(count=count))
    assert traces.call_count == 3 and "pad them to a few lengths" in texts[0]


@on_ranks(2)
def test_a_wrong_call_raises_the_models_own_error_and_is_forgotten():
    model = auto_shard(built(Net), rows())
    with all_planned():
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            model(rows()[:, :5])
        model(rows(count=3)).backward()
