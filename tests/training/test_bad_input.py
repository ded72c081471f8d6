import numpy as np
import pytest

from parcomp import Objective, ParcompError, nn
from parcomp.dialects.nn.activations import TanhOp
from tests.training.support import Mlp, X, Y

W = nn.Parameter((12, 4), "normal")


def line_of(function):
    return f"{__file__}:{function.__code__.co_firstlineno}:1"


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (lambda x: x @ W, {}, r"tensor<24x4xf32>, and must be a float scalar; reduce it"),
        (lambda x: nn.argmax((x @ W).sum(0), dim=0), {}, "must be a float scalar"),
        (lambda x: (x @ W).shard([[5, 1], [1, 1]]).sum(), {}, "multiply to one of 1, 2, 4, 8"),
        (lambda x: (x @ W).shard([[8, 1], [1, 2]]).sum(), {}, "16 pieces, and there are 8 devices"),
    ],
)
def test_errors_of_the_compiler_point_at_the_users_line(model, options, message):
    with pytest.raises(ParcompError, match=message) as caught:
        nn.parallelize(model, X, train=True, **options)
    assert caught.value.place == line_of(model)


def test_a_gradient_through_an_op_that_has_none(monkeypatch):
    monkeypatch.setattr(TanhOp, "vjp", None)
    with pytest.raises(ParcompError, match=r"test_bad_input.py:\d+.*nn.tanh.*no gradient; put"):
        nn.parallelize(lambda x: nn.tanh(x @ W).sum(), X, train=True)
    assert nn.parallelize(lambda x: (nn.tanh(x) @ W).sum(), X, train=True).program.verify().ok


def test_a_batch_is_padded_unless_it_cannot_be_split():
    def step(rows):
        batch = nn.Batch((rows, 12))
        return nn.parallelize(lambda x: (x @ W).mean(), batch, mode="data-parallel", train=True)

    assert step(30).plan.strategies["matmul_0"] == [[8, 1], [1, 1]]
    assert step(30).program.verify().ok
    with pytest.raises(ParcompError, match=r"test_bad_input.py:\d+.*one row.*use a larger batch"):
        step(1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fusion_algorithm": 1, "fusion_times": 2, "fusion_tail_percent": 1.5}, "from 0 to 1"),
        ({"fusion_algorithm": 1, "fusion_times": -1}, "fusion_times must be"),
        ({"fusion_algorithm": 2}, "fusion_tail_time above fusion_inherent_time"),
        ({"fusion_algorithm": 2, "fusion_tail_time": 1, "fusion_bandwidth": 0}, "above 0"),
        ({"fusion_algorithm": 2, "fusion_tail_time": np.nan}, "must be a number"),
        ({"fusion_bytes": -1}, "fusion_bytes"),
        ({"fusion_distance": "shortest"}, "use one of longest_path, wave_sum"),
        ({"optimizer": "adagrad"}, "use one of sgd"),
        ({"learning_rate": -1}, "from 0"),
        ({"objectives": [Objective(loss=1)]}, "no result 1"),
        ({"objectives": [Objective(wrt="fc1.wieght")]}, "did you mean 'fc1.weight'"),
        ({"objectives": [Objective(optimizer="sgd")] * 2}, "give each its own wrt"),
    ],
    ids=str,
)
def test_bad_options(options, message):
    with pytest.raises(ParcompError, match=rf"test_bad_input.py:\d+.*{message}"):
        nn.parallelize(Mlp().loss, X, Y, **{"train": True} | options)


def test_nothing_to_train():
    with pytest.raises(ParcompError, match="no parameter to train"):
        nn.parallelize(lambda x: x.sum(), X, train=True)
