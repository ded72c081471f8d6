"""One way through PyTorch, in and out. `.ci/versions` runs it on other releases."""

import numpy as np
import torch

import parcomp


def test_an_imported_model_runs_on_torch_ranks():
    torch.manual_seed(0)
    model = torch.nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True)
    x = torch.randn(4, 6, 16)
    program = parcomp.parallelize(parcomp.from_torch(model, (x,)), devices=2)
    (found,) = program.run({"src": x.numpy()}, "torch")
    np.testing.assert_allclose(found, model(x).detach(), atol=1e-5)
