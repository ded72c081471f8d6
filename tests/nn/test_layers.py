"""Layers and losses against PyTorch's."""

import numpy as np
import pytest

from parcomp import nn
from parcomp.engines.interpreter import interpret
from parcomp.ir.function import Function
from parcomp.sharding.spec import numpy_dtype

torch = pytest.importorskip("torch")
F = torch.nn.functional

IMAGES = nn.Batch((4, 3, 8, 7))
ROWS, LABELS = nn.Batch((4, 5)), nn.Batch((4,), "i64")

TWINS = {
    "dense": (nn.Dense(7, 2), [IMAGES], F.linear),
    "conv": (nn.Conv2d(3, 2, (3, 2), (2, 1)), [IMAGES], lambda *a: F.conv2d(*a, (2, 1))),
    "conv same": (nn.Conv2d(3, 2, 3, 1, "same"), [IMAGES], lambda *a: F.conv2d(*a, 1, "same")),
    "conv padded": (nn.Conv2d(3, 2, 3, 2, (1, 2)), [IMAGES], lambda *a: F.conv2d(*a, 2, (1, 2))),
    "batch norm": (nn.BatchNorm(3), [IMAGES], lambda x, g, b, m, v: F.batch_norm(x, m, v, g, b)),
    "layer norm": (nn.LayerNorm(7), [IMAGES], lambda x, g, b: F.layer_norm(x, (7,), g, b)),
    "embedding": (nn.Embedding(5, 3), [LABELS], F.embedding),
    "prelu": (nn.PReLU(3), [IMAGES], F.prelu),
    "max pool": (nn.MaxPool(2), [IMAGES], lambda x: F.max_pool2d(x, 2)),
    "avg pool": (nn.AvgPool(3, 2), [IMAGES], lambda x: F.avg_pool2d(x, 3, 2)),
    "dropout": (nn.Dropout(), [ROWS], lambda x: x),
    "classes": (nn.cross_entropy, [ROWS, LABELS], F.cross_entropy),
    "probabilities": (nn.cross_entropy, [ROWS, ROWS], F.cross_entropy),
    "binary": (nn.binary_cross_entropy, [ROWS, ROWS], F.binary_cross_entropy_with_logits),
    "squares": (nn.mean_squared_error, [ROWS, ROWS], F.mse_loss),
}


@pytest.mark.parametrize("name", TWINS)
def test_equals_torch_in_evaluation(name):
    layer, inputs, twin = TWINS[name]
    module, rng = nn.trace(layer, *inputs, training=False), np.random.default_rng(0)
    arrays = [
        rng.uniform(-4 if spec.ndim > 1 else 0.5, 4, spec.shape).astype(numpy_dtype(spec.dtype))
        for spec in Function(module).input_specs
    ]
    expected = twin(*map(torch.from_numpy, arrays)).numpy()
    np.testing.assert_allclose(interpret(module, arrays)[0], expected, rtol=1e-4, atol=1e-4)
