"""Small models, seeded values and look-ups that the training tests share."""

import math

import numpy as np

from parcomp import nn
from parcomp.ir.function import Function
from parcomp.sharding.spec import FLOATS, numpy_dtype

RNG = np.random.default_rng(0)
X = RNG.standard_normal((24, 12)).astype(np.float32)
Y = RNG.standard_normal((24, 4)).astype(np.float32)


class Mlp(nn.Layer):
    def __init__(self):
        self.fc1, self.fc2 = nn.Dense(12, 16), nn.Dense(16, 4)

    def forward(self, x):
        return self.fc2(nn.tanh(self.fc1(x)))

    def loss(self, x, y):
        return nn.mean_squared_error(self(x), y)


def arrays_for(module):
    """One for each argument. Vectors are positive, since they may be variances."""
    rng = np.random.default_rng(1)

    def draw(shape, dtype):
        if dtype not in FLOATS:
            return rng.integers(0, 8, shape)
        if len(shape) < 2:
            return rng.uniform(0.5, 1.5, shape)
        return rng.standard_normal(shape) / math.sqrt(math.prod(shape[1:]))

    specs = Function(module).input_specs
    return [np.asarray(draw(*spec), numpy_dtype(spec.dtype)) for spec in specs]


def assert_close(found, expected, tolerance=1e-4):
    """Within a share of the expected tensor's scale."""
    expected = np.asarray(expected, np.float64)
    assert np.isfinite(expected).all()
    assert np.shape(found) == expected.shape
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * np.abs(expected).max())


def ops_named(module, name, phase=None):
    return [op for op in Function(module).ops if op.name == name and phase in (None, op.phase)]
