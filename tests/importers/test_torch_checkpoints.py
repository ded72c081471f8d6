"""`torch.utils.checkpoint` becomes marks on the ops, and leaves gradients as in eager PyTorch."""

from functools import partial

import numpy as np
import pytest

import parcomp
from parcomp.api.options import Objective
from parcomp.errors import ParcompWarning
from parcomp.ir.function import Function

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.utils.checkpoint import (  # noqa: E402
    CheckpointPolicy,
    checkpoint,
    checkpoint_sequential,
    create_selective_checkpoint_contexts,
)

X = torch.linspace(-1, 1, 32).reshape(8, 4)


class Net(nn.Module):
    """`run(blocks, x)` runs the blocks, each of which ends in `down`."""

    def __init__(self, run, activation=nn.Tanh):
        super().__init__()
        torch.manual_seed(0)
        self.run, self.first, self.last = run, nn.Linear(4, 4), nn.Linear(4, 1)
        self.blocks = nn.Sequential(*(Block(activation()) for _ in range(2)))

    def forward(self, x):
        return self.last(self.run(self.blocks, self.first(x))).square().mean()


class Block(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.up, self.act = nn.Linear(4, 16, bias=False), activation
        self.down = nn.Linear(16, 4, bias=False)

    def forward(self, x):
        return self.down(self.act(self.up(x)))


def each(blocks, x, **options):
    for block in blocks:
        x = checkpoint(block, x, **options)
    return x


def plain(blocks, x):
    return blocks(x)


def marked(module):
    """The submodules whose ops are marked."""
    ops = Function(module).ops
    return {op.label.rpartition(".")[0] for op in ops if op.attribute("recompute")}


def inside(*blocks):
    return {f"blocks.{block}.{part}" for block in blocks for part in ("up", "act")}


def assert_eager_gradients(module, model):
    _, *gradients = parcomp.parallelize(module, devices=2, objectives=Objective()).run([X.numpy()])
    model(X).backward()
    for gradient, parameter in zip(gradients, model.parameters(), strict=True):
        assert parameter.grad.any()
        np.testing.assert_allclose(gradient, parameter.grad, atol=1e-6)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("form", ["each", "sequential", "nested"])
def test_ops_inside_a_checkpoint_are_marked_and_nothing_else_changes(form, reentrant):
    options = {"use_reentrant": reentrant}
    run, wanted = {
        "each": (partial(each, **options), inside(0, 1)),
        "sequential": (lambda blocks, x: checkpoint_sequential(blocks, 2, x, **options), inside(0)),
        "nested": (
            lambda blocks, x: checkpoint(partial(each, blocks, **options), x, **options),
            inside(0, 1) | {"blocks.0.down"},
        ),
    }[form]
    module = parcomp.from_torch(model := Net(run), X)
    assert marked(module) == wanted
    same = Function(parcomp.from_torch(Net(plain), X)).ops
    outline = lambda ops: [(op.label, op.signature) for op in ops]  # noqa: E731
    assert outline(Function(module).ops) == outline(same)
    assert_eager_gradients(module, model)


def test_marks_survive_the_decomposition_of_ops():
    model = Net(partial(each, use_reentrant=False), partial(nn.ELU, inplace=True))
    assert marked(parcomp.from_torch(model, X)) == inside(0, 1)


def test_marks_pass_to_the_casts_and_primitives_that_passes_make():
    module = parcomp.from_torch(
        Net(partial(each, use_reentrant=False), partial(nn.LayerNorm, 16)), X
    )
    passes = parcomp.PassManager("set-precision{precision=bf16-mixed},decompose")
    ops = Function(passes.run(module).lowered).ops
    wide = [op for op in ops if op.inputs and op.signature.spec.shape == (8, 16)]
    assert len(wide) > 4 and all(op.attribute("recompute") for op in wide)


def selective(policy):
    context_fn = partial(create_selective_checkpoint_contexts, policy)
    return Net(partial(each, use_reentrant=False, context_fn=context_fn))


def test_a_selective_checkpoint_saves_what_its_policy_says():
    module = parcomp.from_torch(model := selective([torch.ops.aten.mm.default]), X)
    assert marked(module) == {"blocks.0.act", "blocks.1.act"}
    assert_eager_gradients(module, model)


def test_what_a_context_asks_in_vain_is_named():
    with pytest.warns(ParcompWarning, match="MUST_CPU_OFFLOAD"):
        parcomp.from_torch(selective(lambda *_, **__: CheckpointPolicy.MUST_CPU_OFFLOAD), X)
    contexts = lambda: (torch.enable_grad(), torch.enable_grad())  # noqa: E731
    with pytest.warns(ParcompWarning, match="recompute context enable_grad"):
        parcomp.from_torch(Net(partial(each, use_reentrant=False, context_fn=contexts)), X)


def test_an_archive_keeps_a_reentrant_checkpoint(tmp_path):
    model = Net(partial(each, use_reentrant=True))
    torch.export.save(torch.export.export(model, (X,), strict=False), tmp_path / "net.pt2")
    with pytest.warns(ParcompWarning, match="use_reentrant=True"):
        module = parcomp.load(tmp_path / "net.pt2")
    assert marked(module) == inside(0, 1)
    assert_eager_gradients(module, model)


@pytest.mark.filterwarnings("ignore:.gradient_checkpointing_enable. is deprecated")
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_of_transformers(reentrant):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=16, num_hidden_layers=1, **sizes)
    model = transformers.LlamaForCausalLM(config).train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    tokens = torch.arange(12).reshape(2, 6)
    module = parcomp.from_torch(model, {"input_ids": tokens, "labels": tokens})
    assert "model.layers.0.mlp.up_proj" in marked(module)
    assert all(name.startswith("model.layers.0") for name in marked(module))
    results = parcomp.parallelize(module, devices=2, objectives=Objective()).run(
        [tokens.numpy()] * 2
    )
    model(input_ids=tokens, labels=tokens).loss.backward()
    for gradient, parameter in zip(results[2:], model.parameters(), strict=True):
        np.testing.assert_allclose(gradient, parameter.grad, atol=1e-5)
