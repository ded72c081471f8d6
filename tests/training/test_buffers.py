"""Dropout's key and batch norm's statistics advance in the same way under every plan."""

import numpy as np
import pytest

from parcomp import SGD, Momentum, nn
from tests.training.support import X, assert_close

PLANS = [{"devices": 1}, {"mode": "data-parallel"}]
PLANS += [{"devices": devices, "random_plan": devices} for devices in (4, 5, 6, 8, 12)]
under_every_plan = pytest.mark.parametrize("plan", PLANS, ids=str)


def dropped(seed=0, **plan):
    """The masks of two calls of one layer in each of two steps, and the last gradient."""
    dropout, scale = nn.Dropout(0.25), nn.Parameter(X.shape, "ones")

    def model(x):
        first = dropout(x * scale)
        return first.sum(), first, dropout(x)

    step = nn.parallelize(model, X, optimizer=Momentum(0, momentum=0), seed=seed, **plan)
    masks = np.array([step(np.ones_like(X))[1:] for _ in range(2)]).reshape(4, -1)
    return masks, step.state["scale.velocity"].numpy()


@under_every_plan
def test_dropout_draws_the_same_masks_under_every_plan(plan):
    masks, gradient = dropped(**plan)
    np.testing.assert_array_equal(masks, dropped(devices=1)[0])
    np.testing.assert_array_equal(gradient.ravel(), masks[2])


def test_each_call_step_and_seed_has_its_own_mask():
    masks = np.concatenate([dropped()[0], dropped(seed=1)[0]])
    assert set(masks.ravel()) == {0, np.float32(4 / 3)}
    assert masks.mean() == pytest.approx(1, abs=0.05)
    assert np.abs(np.corrcoef(masks) - np.eye(8)).max() < 0.2


@under_every_plan
def test_batch_norm_keeps_the_whole_batchs_statistics(plan):
    norm, images = nn.BatchNorm(3, momentum=0.25), X.reshape(24, 3, 2, 2)
    # Each device's part of the batch has another mean.
    images = images + np.arange(24, dtype=np.float32).reshape(-1, 1, 1, 1)
    step = nn.parallelize(
        lambda x: nn.l2_loss(norm(x) + norm(2 * x)), images, optimizer=SGD(0), **plan
    )
    mean, variance = 0, 1
    for _ in range(2):
        step(images)
        for batch in images, 2 * images:
            mean += 0.25 * (batch.mean((0, 2, 3)) - mean)
            variance += 0.25 * (batch.var((0, 2, 3), ddof=1) - variance)
    assert_close(norm.moving_mean.numpy(), mean)
    assert_close(norm.moving_variance.numpy(), variance)
    expected = (images - mean[:, None, None]) / np.sqrt(variance[:, None, None] + 1e-5)
    assert_close(nn.parallelize(norm, images, **plan)(images), expected)
    assert_close(norm.moving_mean.numpy(), mean)
