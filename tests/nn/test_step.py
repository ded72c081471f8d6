from typing import NamedTuple

import numpy as np
import pytest

import parcomp
from parcomp import nn
from parcomp.initializers import Zeros
from parcomp.nn import parameter
from tests.training.support import Mlp, X, Y, assert_close


def forward(net, x):
    w1, b1, w2, b2 = (p.numpy() for p in net.parameters().values())
    return np.tanh(x @ w1.T + b1) @ w2.T + b2


def initial_bytes(**options):
    net = Mlp()
    nn.parallelize(net, X, **options)
    return b"".join(p.numpy().tobytes() for p in net.parameters().values())


def test_initial_values_depend_on_the_seed_and_not_on_the_plan():
    alone = initial_bytes(devices=1)
    assert all(initial_bytes(devices=n, random_plan=n) == alone for n in (2, 5, 8, 12))
    assert initial_bytes(devices=1, seed=1) != alone


def test_the_ir_alone_starts_from_the_same_values():
    step = nn.parallelize(Mlp(), X, seed=3)
    program = parcomp.parallelize(parcomp.parse(parcomp.to_text(step.module)), devices=2)
    assert_close(step(X), program.run([X], seed=3)[0], 1e-6)


def test_planning_a_huge_model_allocates_nothing():
    net = nn.Dense(2**20, 2**20, bias=False)
    step = nn.parallelize(net, nn.Batch((1024, 2**20)), devices=1024)
    assert np.prod(step.plan.slices["weight"]) * 4 < 16 * 2**30
    with pytest.raises(parcomp.ParcompError, match="smaller size"):
        step(np.broadcast_to(np.float32(0), (1024, 2**20)))


def test_state_stays_in_pieces_between_calls(monkeypatch):
    step = nn.parallelize(Mlp().loss, X, Y, optimizer="adam", random_plan=0)
    monkeypatch.setattr(nn.Parameter, "numpy", None)
    monkeypatch.setattr(parameter, "cut", None)
    assert step(X, Y) > step(X, Y) > step(X, Y)


def test_steps_with_different_plans_share_the_parameters():
    net, alone = Mlp(), Mlp()
    steps = [nn.parallelize(net.loss, X, Y, train=True, devices=n, random_plan=n) for n in (6, 8)]
    evaluate = nn.parallelize(net, X[:5], devices=4)
    expected = nn.parallelize(alone.loss, X, Y, train=True, devices=1)
    for step in steps * 2:
        assert_close(step(X, Y), expected(X, Y))
        assert_close(evaluate(X[:5]), forward(alone, X[:5]))


def test_assignments_reach_a_live_step():
    net = Mlp()
    step = nn.parallelize(net, X, random_plan=2)
    step(X)
    net.fc2.weight.assign(Zeros())
    net.fc2.bias.assign(Y[0])
    np.testing.assert_array_equal(step(X), np.broadcast_to(Y[0], Y.shape))


class Pair(NamedTuple):
    first: object
    second: object


def test_results_keep_their_structure():
    w = nn.Parameter(2, "ones")
    found = nn.parallelize(lambda x: {"a": [x], "b": Pair(-x, w)}, X)(X)
    np.testing.assert_equal(found, {"a": [X], "b": Pair(-X, np.ones(2))})
    assert isinstance(found["b"], Pair)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ((X,), "takes logits, labels"),
        ((X[:5], np.zeros(24)), r"planned for \[24, 12\]"),
        ((X, np.full(24, 0.5)), "cannot hold"),
        ((X, np.full(24, 2**40)), "cannot hold"),
        ((X, ["a"] * 24), "give numbers"),
        ((X, [[1], [2, 3]]), "give an array"),
    ],
)
def test_bad_call(arrays, message):
    step = nn.parallelize(nn.cross_entropy, X, nn.Batch((24,), "i32"))
    with pytest.raises(parcomp.ParcompError, match=rf"test_step.py:\d+:1: .*{message}"):
        step(*arrays)
