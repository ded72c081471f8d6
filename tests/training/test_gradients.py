"""What is differentiated, and who adds the gradients up. The twins are worked out by hand."""

import numpy as np
import pytest

import parcomp
from parcomp import SGD, Objective, nn
from tests.training.support import X, Y, assert_close, ops_named

GRADIENTS = {"objectives": (Objective(),)}
PLANS = [{"devices": 1}, {"mode": "data-parallel"}, {}, {"devices": 6, "random_plan": 3}]
under_every_plan = pytest.mark.parametrize("plan", PLANS, ids=str)


def regression():
    w = nn.Parameter((12, 4), "normal")
    return w, lambda x, y: nn.l2_loss(x @ w - y)


@under_every_plan
def test_gradients_of_inputs_and_parameters(plan):
    w, loss = regression()
    step = nn.parallelize(loss, X, Y, objectives=[Objective(wrt=("y", "w", "x"))], **plan)
    step(X, Y)
    error = X @ w.numpy() - Y
    for name, expected in {"x": error @ w.numpy().T, "y": -error, "w": X.T @ error}.items():
        assert_close(step.gradients[name], expected)


@under_every_plan
def test_vector_jacobian_product(plan):
    w = nn.Parameter((12, 4), "normal")
    step = nn.parallelize(lambda x: x @ w, X, objectives=[Objective(loss=None)], **plan)
    step(X, Y)
    assert_close(step.gradients["w"], X.T @ Y)


@under_every_plan
def test_gradients_mean_divides_by_the_device_count(plan):
    w, loss = regression()
    step = nn.parallelize(loss, X, Y, gradients_mean=True, **GRADIENTS, **plan)
    found, error = step(X, Y), X @ w.numpy() - Y
    assert_close(found, (error**2).sum() / 2)
    assert_close(step.gradients["w"], X.T @ error / step.program.devices)


@pytest.mark.parametrize(
    ("strategy", "summed_over"),
    [
        ([[8, 1], [1, 1]], [8]),
        ([[2, 1], [1, 4]], [2]),
        ([[2, 1], [1, 1]], [2]),
        ([[1, 1], [1, 4]], []),
    ],
)
def test_a_gradient_is_summed_once_for_each_part_of_the_batch(strategy, summed_over):
    w = nn.Parameter((12, 4), "normal")
    step = nn.parallelize(
        lambda x: (x @ w).shard(strategy), X, mode="semi-auto", objectives=[Objective(loss=None)]
    )
    step(X, Y)
    assert_close(step.gradients["w"], X.T @ Y)
    assert [collective.group_size for collective in step.plan.collectives] == summed_over


@pytest.mark.parametrize(
    "use", [lambda w: w, lambda w: w.T, lambda w: w.astype("f64").astype("f32")]
)
@pytest.mark.parametrize("optimizer", [None, "momentum"])
def test_a_weight_used_twice_is_all_reduced_once(use, optimizer):
    w = nn.Parameter((12, 12), "xavier")

    def loss(x):
        return nn.l2_loss(nn.tanh(nn.tanh(x @ use(w)) @ w) @ use(w))

    pins = {f"{kind}_{i}": [[1, 1]] for kind in ("cast", "transpose") for i in range(4)}
    module = nn.trace(loss, nn.Batch(X.shape))
    pins = {name: pin for name, pin in pins.items() if f"%{name} " in parcomp.to_text(module)}
    objective = Objective(optimizer=optimizer)
    program = parcomp.parallelize(module, mode="semi-auto", pins=pins, objectives=[objective])
    assert [c.kind for c in program.plan.collectives if c.phase != "forward"] == ["all_reduce"]
    assert program.verify().ok


@under_every_plan
def test_each_loss_trains_its_own_parameters_with_its_own_optimizer(plan):
    u, v = nn.Parameter((12, 4), "normal"), nn.Parameter((4, 4), "normal")

    def losses(x, y):
        hidden = x @ u
        return nn.l2_loss(hidden @ v - y), nn.l2_loss(hidden @ v)

    objectives = Objective(0, ["u"], SGD(1e-3)), Objective(1, ["v"], parcomp.Momentum(1e-4))
    step = nn.parallelize(losses, X, Y, objectives=objectives, **plan)
    first, second, velocity = u.numpy(), v.numpy(), 0
    for _ in range(3):
        hidden = X @ first
        output = hidden @ second
        assert_close(step(X, Y), [((output - Y) ** 2).sum() / 2, (output**2).sum() / 2])
        velocity = 0.9 * velocity + hidden.T @ output
        first, second = first - 1e-3 * X.T @ (output - Y) @ second.T, second - 1e-4 * velocity
    assert_close(u.numpy(), first)
    assert_close(v.numpy(), second)
    assert set(step.state) == {"u", "v", "v.velocity"}


def test_frozen_and_stopped_parameters_stay():
    frozen = nn.Parameter((12, 4), "normal", trainable=False)
    stopped, bias = nn.Parameter(4, "ones"), nn.Parameter(4)
    step = nn.parallelize(
        lambda x: nn.l2_loss(x @ frozen * nn.stop_gradient(stopped) + bias), X, train=True
    )
    before = frozen.numpy()
    step(X)
    np.testing.assert_array_equal(frozen.numpy(), before)
    assert (stopped.numpy() == 1).all()
    assert_close(bias.numpy(), -0.01 * (X @ before).sum(0))


def test_backward_products_are_split_as_their_forward_one():
    w = nn.Parameter((12, 4), "normal")
    step = nn.parallelize(
        lambda x: (x @ w).shard([[2, 2], [2, 2]]), X, objectives=[Objective(None, ["x", "w"])]
    )
    products = ops_named(step.lowered, "nn.dot", "backward")
    assert sorted(op.signature.rule.flops for op in products) == [2 * 24 * 12 * 4 // 8] * 2
