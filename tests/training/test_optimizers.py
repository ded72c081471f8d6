"""Whole training runs against torch.optim, on one device and under several plans."""

import numpy as np
import pytest

import parcomp
from parcomp import nn
from parcomp.ir.function import Function
from tests.training.support import Mlp, X, Y, assert_close, ops_named

torch = pytest.importorskip("torch")

TWINS = {
    "sgd": (parcomp.SGD(0.1, weight_decay=0.1), "SGD", {}),
    "momentum": (parcomp.Momentum(0.1, momentum=0.8), "SGD", {"momentum": 0.8}),
    "adam": (parcomp.Adam(0.01, weight_decay=0.1, beta1=0.7), "Adam", {"betas": (0.7, 0.999)}),
    "adamw": (parcomp.AdamW(0.01, weight_decay=0.5, epsilon=1e-3), "AdamW", {"eps": 1e-3}),
    "clipped": (parcomp.Momentum(0.5, clip_norm=0.3), "SGD", {"momentum": 0.9}),
    "loosely clipped": (parcomp.SGD(0.1, clip_norm=100), "SGD", {}),
}
PLANS = [
    {"devices": 1},
    {"devices": 8},
    {"devices": 6, "mode": "data-parallel", "fusion_bytes": 400},
    {"devices": 12, "random_plan": 1},
    {"devices": 4, "mode": "semi-auto", "pins": {"fc1.matmul": [[1, 2], [2, 2]]}},
]


@pytest.mark.parametrize("plan", PLANS, ids=str)
@pytest.mark.parametrize("name", TWINS)
def test_steps_equal_torch(name, plan):
    optimizer, kind, extra = TWINS[name]
    net = Mlp()
    step = nn.parallelize(net.loss, X, Y, optimizer=optimizer, **plan)
    weights = [torch.tensor(p.numpy(), requires_grad=True) for p in net.parameters().values()]
    twin = getattr(torch.optim, kind)(
        weights, lr=optimizer.learning_rate, weight_decay=optimizer.weight_decay, **extra
    )
    w1, b1, w2, b2 = weights
    for _ in range(5):
        loss = ((torch.tanh(torch.tensor(X) @ w1.T + b1) @ w2.T + b2 - torch.tensor(Y)) ** 2).mean()
        twin.zero_grad()
        loss.backward()
        if optimizer.clip_norm:
            torch.nn.utils.clip_grad_norm_(weights, optimizer.clip_norm)
        twin.step()
        assert_close(step(X, Y), loss.item(), 1e-5)
    for parameter, weight in zip(net.parameters().values(), weights):
        assert_close(parameter.numpy(), weight.detach().numpy())


def test_state_is_sharded_as_its_parameter_and_never_moves():
    net = Mlp()
    net.fc1.shard([[1, 1], [8, 1]])
    step = nn.parallelize(net.loss, X, Y, optimizer="adam")
    arguments = Function(step.lowered).arguments
    slots = [argument for argument in arguments if argument.like is not None]
    assert len(slots) == 8
    assert all(slot.layout == arguments[slot.like].layout for slot in slots)
    assert step.plan.slices["fc1.weight.m"] == step.plan.slices["fc1.weight.v"] == (2, 12)
    step(X, Y)
    assert step.state["fc1.weight.v"].piece(3).shape == (2, 12)
    assert step.state["optimizer.step"].numpy() == 1
    assert not ops_named(step.lowered, "dist.all_gather", "update")


def test_a_half_precision_parameter_keeps_its_state_in_f32():
    dense, x = nn.Dense(12, 4, dtype="f16"), X.astype(np.float16)
    step = nn.parallelize(lambda x: nn.l2_loss(dense(x)), x, optimizer="adam")
    assert step(x) > step(x)
    assert (dense.weight.dtype, step.state["dense.weight.v"].dtype) == ("f16", "f32")
